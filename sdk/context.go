package sdk

import (
	"context"
	"log/slog"
	"slices"

	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// CallerKind is the kind of credential that a caller used.
type CallerKind string

// The kinds of caller.
const (
	OwnerCaller      CallerKind = protocol.Owner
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
}

// Has reports whether the caller has one of this plugin's permissions.
func (c Caller) Has(permission string) bool { return slices.Contains(c.Permissions, permission) }

// call is what a handler's context carries.
type call struct {
	server   *server
	caller   *pb.Caller
	progress func([]byte)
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
func CallerOf(ctx context.Context) Caller {
	c := callOf(ctx).caller
	return Caller{
		CallerKind(c.GetKind()), c.GetId(), c.GetName(), c.GetReadOnly(), c.GetPermissions(), c.GetCredentialKind(),
	}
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

// Log returns a logger that writes to the broker's log. Keep secrets and tool
// arguments out of it.
func Log(ctx context.Context) *slog.Logger { return callOf(ctx).server.log }

// CacheDir is a folder of the plugin's own, for what it can build again. It is
// not backed up, and during an upgrade two versions use it.
func CacheDir(ctx context.Context) string { return callOf(ctx).server.started.Load().GetCacheDir() }

// PublicURL is the broker's address, with no trailing slash.
func PublicURL(ctx context.Context) string { return callOf(ctx).server.started.Load().GetPublicUrl() }

// OwnCA is the certificate, as PEM, that a client must trust to reach a
// self-signed broker at its PublicURL. For any other broker it is empty.
func OwnCA(ctx context.Context) string { return callOf(ctx).server.started.Load().GetOwnCaPem() }
