package sdk

import (
	"context"
	"encoding/json"
	"log/slog"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/internal/tracecontext"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// CallerKind is the kind of credential that a caller used.
type CallerKind string

// The kinds of caller.
const (
	// OwnerCaller is an admin in person: a sign-in, the API token or the local socket.
	OwnerCaller CallerKind = protocol.Owner
	// MemberCaller is a member's sign-in.
	MemberCaller     CallerKind = protocol.Member
	TokenCaller      CallerKind = protocol.Token
	NodeCaller       CallerKind = protocol.Node
	CredentialCaller CallerKind = protocol.Credential
	PublicCaller     CallerKind = protocol.Public
	// PluginCaller is a plugin's own background work.
	PluginCaller CallerKind = protocol.Plugin
)

// Caller is who is asking. The plugin never sees their credential.
type Caller struct {
	Kind     CallerKind
	ID, Name string
	ReadOnly bool
	// Permissions are those of this plugin that the caller has.
	Permissions []string
	// CredentialKind is set for a CredentialCaller.
	CredentialKind string
	// User is the person for whom the caller acts. It is zero for the public, for a plugin, and for a credential that
	// a plugin issued as itself.
	User User
	// Delegated is set if someone else made the credential for that user. It must learn nothing private to them.
	Delegated bool
}

// IsPerson reports whether an admin or a member asks in person.
func (c Caller) IsPerson() bool { return c.Kind == OwnerCaller || c.Kind == MemberCaller }

// Has reports whether the caller has one of this plugin's permissions.
func (c Caller) Has(permission string) bool { return slices.Contains(c.Permissions, permission) }

// call is what a handler's context carries.
type call struct {
	server   *server
	caller   *pb.Caller
	progress func([]byte)
	userID   string // set by ForUser
}

type callKey struct{}

func callOf(ctx context.Context) *call {
	c, ok := ctx.Value(callKey{}).(*call)
	if !ok {
		panic("sdk: this needs the context that a handler was given, or one made from it")
	}
	return c
}

// hostOf returns the host, and the handle by which it knows ctx's caller.
func hostOf(ctx context.Context) (pb.HostClient, uint64) {
	c := callOf(ctx)
	return c.server.host, c.caller.GetHandle()
}

// CallerOf returns who is asking.
func CallerOf(ctx context.Context) Caller { return callerFrom(callOf(ctx).caller) }

func callerFrom(c *pb.Caller) Caller {
	return Caller{
		CallerKind(c.GetKind()), c.GetId(), c.GetName(), c.GetReadOnly(), c.GetPermissions(), c.GetCredentialKind(),
		userFrom(c.GetUser()), c.GetDelegated(),
	}
}

// TraceContext returns the call's W3C "traceparent" and "tracestate", as HTTP headers or OpenTelemetry's
// propagation.MapCarrier take them. It is empty unless the broker exports traces. CallTool needs none of it.
func TraceContext(ctx context.Context) map[string]string {
	c := callOf(ctx).caller
	return tracecontext.Context{Parent: c.GetTraceparent(), State: c.GetTracestate()}.Map()
}

// Progress tells a tool's caller, if they asked, how far the call has come. done
// must rise each time; a total of zero means unknown.
func Progress(ctx context.Context, done, total float64, message string) {
	report := callOf(ctx).progress
	if report == nil {
		return
	}
	params, err := marshal(struct {
		Progress float64 `json:"progress"`
		Total    float64 `json:"total,omitempty"`
		Message  string  `json:"message,omitempty"`
	}{done, total, message})
	if err == nil {
		report(params)
	}
}

// Log returns a logger that writes to the broker's log. Keep secrets and tool arguments out of it.
func Log(ctx context.Context) *slog.Logger { return callOf(ctx).server.log }

// CacheDir is a folder of the plugin's own, for what it can build again. It is
// not backed up, and during an upgrade two versions use it.
func CacheDir(ctx context.Context) string { return callOf(ctx).server.started.Load().GetCacheDir() }

// PublicURL is the broker's address, with no trailing slash.
func PublicURL(ctx context.Context) string { return callOf(ctx).server.started.Load().GetPublicUrl() }

// OwnCA is the certificate, as PEM, that a client must trust to reach a
// self-signed broker at its PublicURL. For any other broker it is empty.
func OwnCA(ctx context.Context) string { return callOf(ctx).server.started.Load().GetOwnCaPem() }

// Audit records that the caller did something, and returns when that is on disk. Neither text may hold a secret.
func Audit(ctx context.Context, action, subject string) error {
	host, handle := hostOf(ctx)
	_, err := host.Audit(ctx,
		&pb.AuditRequest{Handle: handle, Action: action, Subject: strings.ToValidUTF8(subject, "\ufffd")})
	return protocol.Decode(ctx, err)
}

// Node is a machine of the fleet.
type Node struct {
	ID, Name string
	Online   bool
	OS, Arch string
	Tags     []string
	// Tools are those that the plugin may call there for this caller, by their servers' own names where those are
	// unambiguous on the node.
	Tools []string
}

func nodeFrom(n *pb.Node) Node {
	return Node{n.GetId(), n.GetName(), n.GetOnline(), n.GetOs(), n.GetArch(), n.GetTags(), n.GetTools()}
}

// Nodes lists the nodes that the caller sees, by name.
func Nodes(ctx context.Context) ([]Node, error) {
	host, handle := hostOf(ctx)
	list, err := host.ListNodes(ctx, &pb.Handle{Handle: handle})
	var nodes []Node
	for _, n := range list.GetNodes() {
		nodes = append(nodes, nodeFrom(n))
	}
	return nodes, protocol.Decode(ctx, err)
}

// roundTrip sends in as JSON, under the caller's handle, and reads the answer into out unless that is nil.
func roundTrip(ctx context.Context, in, out any, send func(pb.HostClient, uint64, []byte) (*pb.Json, error)) error {
	encoded, err := marshal(in)
	if err != nil {
		return err
	}
	host, handle := hostOf(ctx)
	answer, err := send(host, handle, encoded)
	if err != nil || out == nil {
		return protocol.Decode(ctx, err)
	}
	return json.Unmarshal(answer.GetValueJson(), out)
}

// CallTool calls a tool of /mcp as the caller, who must be allowed to, and which the plugin must name in its Uses. A
// node's tool needs node_id in its arguments. An error means that there is no result; a result can still have IsError.
func CallTool(ctx context.Context, name string, arguments any) (result Result, err error) {
	err = roundTrip(ctx, arguments, &result, func(host pb.HostClient, handle uint64, in []byte) (*pb.Json, error) {
		return host.CallTool(ctx, &pb.HostToolCall{Handle: handle, Tool: name, ArgumentsJson: in})
	})
	return result, err
}

// RequestNode sends a request to a node's runtime API, such as GET /internal/runtime/status.
func RequestNode(ctx context.Context, node, method, target string, body, answer any) error {
	return roundTrip(ctx, body, answer, func(host pb.HostClient, handle uint64, in []byte) (*pb.Json, error) {
		return host.RequestNode(ctx,
			&pb.NodeRequest{Handle: handle, Node: node, Method: method, Target: target, BodyJson: in})
	})
}

// Invoke calls a method of another plugin, which this one must name in its Uses.
func Invoke(ctx context.Context, plugin, method string, input, output any) error {
	return roundTrip(ctx, input, output, func(host pb.HostClient, handle uint64, in []byte) (*pb.Json, error) {
		return host.Invoke(ctx, &pb.HostInvocation{Handle: handle, Plugin: plugin, Method: method, InputJson: in})
	})
}

// Credential is one that the plugin issued. It opens that plugin's routes and endpoints, and nothing else.
type Credential struct {
	ID, Kind, Name string
	// Secret is set only by IssueCredential. The broker keeps a hash.
	Secret string
	// User is whose it is. It stops working while they are disabled, and ends when they are removed.
	User User
}

func credentialOf(c *pb.Credential) Credential {
	return Credential{c.GetId(), c.GetKind(), c.GetName(), c.GetSecret(), userFrom(c.GetUser())}
}

// IssueCredential makes a credential for the caller's user. The caller must be a person, or the plugin itself.
func IssueCredential(ctx context.Context, kind, name string) (Credential, error) {
	host, handle := hostOf(ctx)
	issued, err := host.IssueCredential(ctx, &pb.CredentialRequest{Handle: handle, Kind: kind, Name: name})
	return credentialOf(issued), protocol.Decode(ctx, err)
}

// CheckCredential returns the credential that has this secret, or a NotFound error.
func CheckCredential(ctx context.Context, kind, secret string) (Credential, error) {
	host, handle := hostOf(ctx)
	found, err := host.CheckCredential(ctx,
		&pb.CredentialRequest{Handle: handle, Kind: kind, Secret: strings.ToValidUTF8(secret, "?")})
	return credentialOf(found), protocol.Decode(ctx, err)
}

// RevokeCredential ends a credential and its open requests. The caller must be a person, or the plugin itself.
func RevokeCredential(ctx context.Context, kind, id string) error {
	host, handle := hostOf(ctx)
	_, err := host.RevokeCredential(ctx, &pb.CredentialRequest{Handle: handle, Kind: kind, Id: id})
	return protocol.Decode(ctx, err)
}

// Credentials lists those of one kind, by name. A member, and any user of a PerUser plugin, gets only their own.
func Credentials(ctx context.Context, kind string) ([]Credential, error) {
	host, handle := hostOf(ctx)
	list, err := host.ListCredentials(ctx, &pb.CredentialRequest{Handle: handle, Kind: kind})
	var credentials []Credential
	for _, credential := range list.GetCredentials() {
		credentials = append(credentials, credentialOf(credential))
	}
	return credentials, protocol.Decode(ctx, err)
}
