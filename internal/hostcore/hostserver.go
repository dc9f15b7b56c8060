package hostcore

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"unicode/utf8"

	"google.golang.org/grpc"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/lazyregexp"
	"github.com/nexusd/nexusd/internal/tracecontext"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

const (
	maxAuditText = 512
	maxToolName  = 256
	maxTarget    = 8 << 10

	// MaxOpen limits, separately, a caller's open calls to a plugin, its open requests, and the plugin's
	// outbound calls for it. The host applies it; all callers together may have twice as many.
	MaxOpen = 4096
)

var methodPattern = lazyregexp.New(`^[A-Za-z]{1,16}$`)

// hostServer serves the Host service to one Instance.
type hostServer struct {
	pb.UnimplementedHostServer
	*State
	in *Instance
}

// Interceptor runs one request of a plugin's. It must turn a panic, and any failure that is no *fault.Error, into
// one that says nothing of the cause, since the plugin would show that to its caller.
type Interceptor func(ctx context.Context, serve func(context.Context) error) error

func (in *Instance) intercept(interceptor Interceptor) grpc.UnaryServerInterceptor {
	return func(ctx context.Context, request any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
		var answer any
		err := interceptor(ctx, func(ctx context.Context) (err error) {
			answer, err = in.serveOrPass(ctx, info.FullMethod, request, next)
			if coded, ok := errors.AsType[*fault.Error](err); ok {
				return coded
			}
			if errors.Is(err, context.Canceled) {
				return errExpiredHandle
			}
			return err
		})
		if err != nil {
			return nil, protocol.Encode(err)
		}
		return answer, nil
	}
}

// NewHostServer returns a server for this instance alone.
func (in *Instance) NewHostServer(maxRequest int64, interceptor Interceptor) *grpc.Server {
	// There is a stream for each open call, each open request and each outbound call, so none waits for one.
	const maxStreams = 3 * 2 * MaxOpen
	const slack = 1 << 20
	server := grpc.NewServer(append(protocol.ServerOptions(int(max(maxRequest, protocol.MaxBatch))+slack),
		grpc.UnaryInterceptor(in.intercept(interceptor)), grpc.MaxConcurrentStreams(maxStreams))...)
	pb.RegisterHostServer(server, hostServer{State: in.state, in: in})
	return server
}

var errExpiredHandle = fault.New(fault.Forbidden,
	"The call that this context belongs to has ended. Work that outlasts a call belongs in Run.")

func (s hostServer) lookup(handle uint64) (*activeCall, error) {
	s.in.mu.RLock()
	defer s.in.mu.RUnlock()
	if active := s.in.calls[handle]; active != nil && active.ctx.Err() == nil {
		return active, nil
	}
	return nil, errExpiredHandle
}

// acquireWriter comes before a write. Each caller has one at a time, so that its backlog delays nobody else's.
func (s hostServer) acquireWriter(ctx context.Context, handle uint64) (active *activeCall, release func(), err error) {
	if active, err = s.lookup(handle); err != nil {
		return nil, nil, err
	}
	end := active.useStorage()
	free, err := s.writers.Acquire(ctx, active.ID, 1)
	if err != nil {
		end()
		return nil, nil, err
	}
	return active, func() {
		free()
		end()
	}, nil
}

func (s hostServer) Audit(ctx context.Context, request *pb.AuditRequest) (*pb.Empty, error) {
	active, release, err := s.acquireWriter(ctx, request.GetHandle())
	if err != nil {
		return nil, err
	}
	defer release()
	if !toolPattern.MatchString(request.GetAction()) || len(request.GetSubject()) > maxAuditText {
		return nil, fault.New(fault.InvalidArgument,
			"An audited action needs a name such as note.read, and a subject of at most %d bytes.", maxAuditText)
	}
	return &pb.Empty{}, s.Broker.Audit(active.Caller, request.GetAction(), request.GetSubject(), nil)
}

// reachesFleet tells the callers that have a scope from those whose credential opens only plugins' routes.
func (c *activeCall) reachesFleet() bool {
	return c.IsPerson() || c.Kind == protocol.Token || c.Kind == protocol.Plugin
}

func (s hostServer) ListNodes(_ context.Context, request *pb.Handle) (*pb.NodeList, error) {
	active, err := s.lookup(request.GetHandle())
	if err != nil {
		return nil, err
	}
	if uses := s.in.GetUses(); len(uses.GetTools()) == 0 && !uses.GetNodeRequests() {
		return nil, s.undeclared("any tool or node request")
	}
	list := &pb.NodeList{}
	if active.reachesFleet() {
		list.Nodes = s.Broker.Nodes(active.Caller)
	}
	undeclared := func(tool string) bool { return !s.in.usesTool(tool) }
	for _, node := range list.GetNodes() {
		node.Tools = slices.DeleteFunc(slices.Clone(node.GetTools()), undeclared)
	}
	return list, nil
}

func (s hostServer) undeclared(what string) error {
	return fault.New(fault.Forbidden,
		"The plugin %s does not declare in its Uses that it uses %.128s.", s.in.GetName(), what)
}

// outbound makes a call beyond the plugin, which ends when the handle's call does.
func (s hostServer) outbound(
	ctx context.Context, handle uint64, toFleet bool, do func(context.Context, Caller) ([]byte, error),
) (*pb.Json, error) {
	active, err := s.lookup(handle)
	if err != nil {
		return nil, err
	}
	if toFleet && !active.reachesFleet() {
		return nil, fault.New(fault.Forbidden, "This caller's credential opens no tool or node.")
	}
	ctx = tracecontext.With(ctx, tracecontext.From(active.ctx))
	ctx, cancel := context.WithCancel(context.WithValue(ctx, chainKey{}, active.chain))
	defer cancel()
	defer context.AfterFunc(active.ctx, cancel)()
	answer, err := do(ctx, active.Caller)
	return &pb.Json{ValueJson: answer}, err
}

// isJSON also takes a field that is left empty.
func isJSON(field []byte) bool { return len(field) == 0 || json.Valid(field) && utf8.Valid(field) }

func checkJSON(name string, field []byte) error {
	if isJSON(field) {
		return nil
	}
	return fault.New(fault.InvalidArgument, "The request's %s is not JSON in UTF-8. Nothing was sent.", name)
}

func (s hostServer) CallTool(ctx context.Context, request *pb.HostToolCall) (*pb.Json, error) {
	if len(request.GetTool()) > maxToolName {
		return nil, fault.New(fault.InvalidArgument, "A tool's name has at most %d bytes.", maxToolName)
	}
	if err := checkJSON("arguments_json", request.GetArgumentsJson()); err != nil {
		return nil, err
	}
	if !s.in.usesTool(request.GetTool()) {
		return nil, s.undeclared("the tool " + request.GetTool())
	}
	return s.outbound(ctx, request.GetHandle(), true, func(ctx context.Context, caller Caller) ([]byte, error) {
		caller.UsesTool = s.in.usesTool
		return s.Broker.CallTool(ctx, caller, request.GetTool(), request.GetArgumentsJson())
	})
}

func (s hostServer) RequestNode(ctx context.Context, request *pb.NodeRequest) (*pb.Json, error) {
	if !s.in.GetUses().GetNodeRequests() {
		return nil, s.undeclared("node requests")
	}
	if !methodPattern.MatchString(request.GetMethod()) || len(request.GetTarget()) > maxTarget {
		return nil, fault.New(fault.InvalidArgument,
			"A node request needs a method such as GET, and a target of at most %d KiB.", maxTarget>>10)
	}
	if err := checkJSON("body_json", request.GetBodyJson()); err != nil {
		return nil, err
	}
	return s.outbound(ctx, request.GetHandle(), true, func(ctx context.Context, caller Caller) ([]byte, error) {
		return s.Broker.RequestNode(ctx, caller, request)
	})
}

func (s hostServer) Invoke(ctx context.Context, request *pb.HostInvocation) (*pb.Json, error) {
	if !slices.Contains(s.in.GetUses().GetPlugins(), request.GetPlugin()) {
		return nil, s.undeclared("the plugin " + request.GetPlugin())
	}
	if err := checkJSON("input_json", request.GetInputJson()); err != nil {
		return nil, err
	}
	return s.outbound(ctx, request.GetHandle(), false, func(ctx context.Context, caller Caller) ([]byte, error) {
		return s.Broker.Invoke(ctx, caller, request.GetPlugin(), request.GetMethod(), request.GetInputJson())
	})
}
