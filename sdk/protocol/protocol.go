// Package protocol holds what both ends of the plugin contract need beyond its
// generated code. Plugin authors use package sdk instead.
package protocol

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"strings"
	"unicode/utf8"

	"github.com/hashicorp/go-plugin"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/lazyregexp"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
)

const (
	// Version is the contract's major version.
	Version = 1
	// Name is the one go-plugin plugin that a process serves.
	Name = "nexusd"
	// HostSocketVariable holds the path of the Unix socket that serves Host.
	HostSocketVariable = "NEXUS_HOST_SOCKET"
	// BodyPart is the most that one message carries of an HTTP body.
	BodyPart = 32 << 10
	// NoticeHeader holds, on a redirect, URL-escaped words that the next page shows once.
	NoticeHeader = "Nexus-Notice"
	// SettingsWarningMethod is the method that a plugin may offer the host. It takes the settings as
	// Configure would, and answers with a string: what they would delete or give away, or "".
	SettingsWarningMethod = "nexus-settings-warning"
	// SettingsTestMethod is another such method. It tries settings without applying them, and answers with a sentence
	// about what worked, or fails.
	SettingsTestMethod = "nexus-settings-test"
	// TagPrefix marks a node selector that names a tag.
	TagPrefix = "tag:"
	// UnknownUser is the code of a request for the data of a user who has been removed.
	UnknownUser = "UNKNOWN_USER"
	// FirstUser is the id of the user that every broker starts with.
	FirstUser = "user_first"
	// Both ends are on one machine, so a fixed window is enough, and avoids gRPC's pings to estimate bandwidth.
	window = 1 << 20
	// maxErrorMessage bounds an error's message. A status travels in a header, and the peer hangs up on a huge one.
	maxErrorMessage = 4 << 10
)

// Handshake returns go-plugin's handshake. The cookie is no secret.
func Handshake() plugin.HandshakeConfig {
	return plugin.HandshakeConfig{ProtocolVersion: Version, MagicCookieKey: "NEXUS_PLUGIN", MagicCookieValue: "nexusd"}
}

// The kinds of Caller.
const (
	Owner      = "owner"
	Member     = "member"
	Token      = "token"
	Node       = "node"
	Credential = "credential"
	Public     = "public"
	Plugin     = "plugin"
)

// GoPlugin is the contract in go-plugin's terms. Only a plugin sets Service; the host gets the connection.
type GoPlugin struct {
	plugin.NetRPCUnsupportedPlugin
	Service pb.PluginServer
}

// GRPCServer implements plugin.GRPCPlugin.
func (p *GoPlugin) GRPCServer(_ *plugin.GRPCBroker, server *grpc.Server) error {
	pb.RegisterPluginServer(server, p.Service)
	return nil
}

// GRPCClient implements plugin.GRPCPlugin.
func (*GoPlugin) GRPCClient(_ context.Context, _ *plugin.GRPCBroker, conn *grpc.ClientConn) (any, error) {
	return conn, nil
}

// Headers turns HTTP headers into messages.
func Headers(header http.Header) (headers []*pb.Header) {
	for name, values := range header {
		for _, value := range values {
			headers = append(headers, &pb.Header{Name: name, Value: []byte(value)})
		}
	}
	return headers
}

// AddHeaders undoes Headers.
func AddHeaders(into http.Header, headers []*pb.Header) {
	for _, header := range headers {
		into.Add(header.GetName(), string(header.GetValue()))
	}
}

// ServerOptions are those of both ends' gRPC servers.
func ServerOptions(maxMessage int) []grpc.ServerOption {
	return []grpc.ServerOption{
		grpc.MaxRecvMsgSize(maxMessage), grpc.StaticStreamWindowSize(window / 8), grpc.StaticConnWindowSize(window),
		grpc.WaitForHandlers(true),
	}
}

// DialOptions are those of both ends' gRPC clients.
func DialOptions(maxMessage int) []grpc.DialOption {
	return []grpc.DialOption{
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxMessage)),
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithStaticStreamWindowSize(window / 8),
		grpc.WithStaticConnWindowSize(window),
	}
}

// The limits of storage.
const (
	MaxKey        = 512
	MaxValue      = 4 << 20
	MaxOperations = 256
	MaxBatch      = 16 << 20
)

// CheckKeys refuses what cannot be a key, or the start of one.
func CheckKeys(keys ...string) error {
	for _, key := range keys {
		if len(key) > MaxKey || !utf8.ValidString(key) {
			return fault.New(fault.InvalidArgument, "A storage key must be UTF-8 text of at most %d bytes.", MaxKey)
		}
	}
	return nil
}

// CheckBatch refuses a batch that is past a limit, or names a key twice.
func CheckBatch(batch *pb.Batch) error {
	seen, size := map[[2]string]bool{}, 0
	for _, op := range batch.GetOperations() {
		if err := CheckKeys(op.GetKey()); err != nil {
			return err
		}
		place := [2]string{op.GetUserId(), op.GetKey()}
		if op.GetKey() == "" || seen[place] || pb.Operation_Kind_name[int32(op.GetKind())] == "" {
			return fault.New(fault.InvalidArgument,
				"Each operation of a batch needs a known kind, and a key of its own that is not empty.")
		}
		seen[place] = true
		size += len(op.GetValue())
		if len(op.GetValue()) > MaxValue || size > MaxBatch || len(seen) > MaxOperations {
			return fault.New(fault.RequestTooLarge,
				"A value may be %d MiB, and a batch %d MiB in %d operations. Nothing was written.",
				MaxValue>>20, MaxBatch>>20, MaxOperations)
		}
	}
	return nil
}

var codePattern = lazyregexp.New(`^[A-Z][A-Z0-9_]{0,63}$`)

func clip(message string) string {
	return strings.ToValidUTF8(message[:min(len(message), maxErrorMessage)], "")
}

// Encode returns the gRPC status that carries err's code to the other process. An error without a code is unchanged.
func Encode(err error) error {
	coded, ok := errors.AsType[*fault.Error](err)
	if !ok {
		return err
	}
	plain := status.New(codes.Unknown, "")
	detailed, _ := plain.WithDetails(&pb.Error{Code: string(coded.Code), Message: clip(coded.Message)})
	return cmp.Or(detailed, plain).Err() // a code that is not UTF-8 cannot be a detail
}

// Decode returns the coded error for a failed gRPC call, or ctx's cause if ctx has ended.
func Decode(ctx context.Context, err error) error {
	if err == nil {
		return nil
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if coded, ok := errors.AsType[*fault.Error](err); ok {
		return coded
	}
	failure := status.Convert(err)
	for _, detail := range failure.Details() {
		if coded, ok := detail.(*pb.Error); ok {
			code := coded.GetCode()
			if !codePattern.MatchString(code) {
				code = fault.Failed
			}
			return &fault.Error{Code: fault.Code(code), Message: clip(coded.GetMessage())}
		}
	}
	switch failure.Code() {
	case codes.ResourceExhausted:
		return fault.New(fault.ResultTooLarge,
			"A message between the plugin and the broker is over the size limit. The call may have run.")
	case codes.Unavailable, codes.Canceled:
		return fault.New(fault.OutcomeUnknown,
			"The plugin ended during the call. It may have run: check before repeating it.")
	default:
		return fault.New(fault.Failed, "The plugin failed: %.1000s", failure.Message())
	}
}

// FirstUserKeyword is true in the schema of a setting that only the first user can change.
const FirstUserKeyword = "x-first-user"
