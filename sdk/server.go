package sdk

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"math"
	"net/http"
	"os"
	"runtime/debug"
	"sync"
	"sync/atomic"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/go-plugin"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/openapi"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// server turns the contract's calls into calls of a Plugin's handlers.
type server struct {
	pb.UnimplementedPluginServer
	plugin  *Plugin
	host    pb.HostClient
	log     *slog.Logger
	started atomic.Pointer[pb.StartRequest]
}

// Service returns the plugin as a gRPC service. It is for hosts such as sdktest; a plugin calls Serve.
func (p *Plugin) Service(host grpc.ClientConnInterface, log *slog.Logger) pb.PluginServer {
	return &server{plugin: p, host: pb.NewHostClient(host), log: log}
}

// serve runs a handler for c. A panic fails only this call.
func (s *server) serve(ctx context.Context, c call, handler func(context.Context) error) (err error) {
	defer func() {
		value := recover()
		if value == nil {
			return
		}
		id := fault.NewID()
		if value != http.ErrAbortHandler { //nolint:errorlint // a panic's value, compared as net/http does
			s.log.Error("a handler panicked", "error_id", id, "panic", fault.DescribePanic(value), "stack",
				string(debug.Stack()))
		}
		err = protocol.Encode(fault.New(fault.Internal,
			"The plugin %s failed unexpectedly, and may have done part of its work. The log has the cause under %s.",
			s.plugin.manifest.GetName(), id))
	}()
	c.server = s
	if err := handler(context.WithValue(ctx, callKey{}, &c)); err != nil {
		return protocol.Encode(asFault(err))
	}
	return nil
}

func (s *server) serveJSON(ctx context.Context, c call, handler func(context.Context) (any, error)) (*pb.Json, error) {
	answer := &pb.Json{}
	return answer, s.serve(ctx, c, func(ctx context.Context) error {
		value, err := handler(ctx)
		if err == nil {
			answer.ValueJson, err = marshal(value)
		}
		return err
	})
}

func (s *server) Describe(context.Context, *pb.Empty) (*pb.Manifest, error) {
	return s.plugin.Manifest(), nil
}

// Manifest returns what the plugin tells a host of itself.
func (p *Plugin) Manifest() *pb.Manifest {
	manifest := proto.CloneOf(p.manifest)
	manifest.Version = p.Version
	manifest.Description = p.Description
	manifest.PerUser = p.PerUser
	manifest.OpenapiJson = openapi.Fragment(p.operations)
	manifest.SharesContext = p.SharedContext != nil
	manifest.StorageFormat = uint32(len(p.Migrations))
	manifest.Uses = &pb.Uses{Tools: p.Uses.Tools, Plugins: p.Uses.Plugins, NodeRequests: p.Uses.NodeRequests}
	for _, handler := range p.eventHandlers {
		manifest.Uses.Events = append(manifest.Uses.Events, handler.pattern)
	}
	return manifest
}

func (s *server) Start(ctx context.Context, request *pb.StartRequest) (*pb.Empty, error) {
	s.started.Store(request)
	if _, err := s.Configure(ctx, &pb.Json{ValueJson: request.GetSettingsJson()}); err != nil {
		return nil, err
	}
	return &pb.Empty{}, s.serve(ctx, call{caller: request.GetCaller()}, func(ctx context.Context) error {
		if err := s.plugin.migrate(ctx, s.plugin.Migrations[request.GetStoredFormat():]); err != nil {
			return err
		}
		if s.plugin.Start == nil {
			return nil
		}
		return s.plugin.Start(ctx)
	})
}

func (s *server) Run(ctx context.Context, caller *pb.Caller) (*pb.Empty, error) {
	if s.plugin.Run == nil {
		return &pb.Empty{}, nil
	}
	return &pb.Empty{}, s.serve(ctx, call{caller: caller}, s.plugin.Run)
}

func (s *server) Configure(ctx context.Context, settings *pb.Json) (*pb.Empty, error) {
	return &pb.Empty{}, s.serve(ctx, call{}, func(context.Context) error {
		return s.plugin.configure(settings.GetValueJson())
	})
}

func (s *server) CallTool(request *pb.ToolCall, stream grpc.ServerStreamingServer[pb.ToolEvent]) error {
	var mu sync.Mutex // a handler may report progress from several goroutines, and after it has returned
	open := true
	send := func(event *pb.ToolEvent, last bool) error {
		mu.Lock()
		defer mu.Unlock()
		wasOpen := open
		open = open && !last
		if !wasOpen || event == nil {
			return nil
		}
		return stream.Send(event)
	}
	defer send(nil, true)

	c := call{caller: request.GetCaller()}
	if request.GetWantsProgress() {
		c.progress = func(params []byte) {
			// If the stream has failed, the handler's context ends too.
			_ = send(&pb.ToolEvent{Event: &pb.ToolEvent_ProgressJson{ProgressJson: params}}, false)
		}
	}
	tool := s.plugin.tools[request.GetTool()]
	answer := func(ctx context.Context) error {
		result, err := tool.run(ctx, request.GetArgumentsJson())
		if err != nil {
			return err
		}
		encoded, err := marshal(result)
		if err != nil {
			return err
		}
		err = send(&pb.ToolEvent{Event: &pb.ToolEvent_ResultJson{ResultJson: encoded}}, true)
		if err != nil || len(encoded) <= protocol.BodyPart {
			return err
		}
		// Send only queues, but a second Send waits for the queue. So the call holds its slot
		// until its result has been sent.
		return stream.Send(&pb.ToolEvent{})
	}
	return s.serve(stream.Context(), c, func(ctx context.Context) error { return tool.limiter.do(ctx, answer) })
}

func (s *server) Inspect(ctx context.Context, request *pb.ToolCall) (*pb.Inspection, error) {
	inspection := &pb.Inspection{}
	return inspection, s.serve(ctx, call{}, func(context.Context) (err error) {
		inspection.OnlyReads, err = s.plugin.tools[request.GetTool()].onlyReads(request.GetArgumentsJson())
		return err
	})
}

func (s *server) SharedContext(ctx context.Context, caller *pb.Caller) (*pb.Json, error) {
	return s.serveJSON(ctx, call{caller: caller}, s.plugin.SharedContext)
}

func (s *server) Invoke(ctx context.Context, request *pb.Invocation) (*pb.Json, error) {
	return s.serveJSON(ctx, call{caller: request.GetCaller()}, func(ctx context.Context) (any, error) {
		return s.plugin.methods[request.GetMethod()](ctx, request.GetInputJson())
	})
}

// Serve runs the plugin until the broker stops it, or is gone. It does not return.
func (p *Plugin) Serve() {
	socket := os.Getenv(protocol.HostSocketVariable)
	if socket == "" {
		fmt.Fprintf(os.Stderr, "This is a Nexusd plugin. Install it with: nexusd plugin install %s\n", os.Args[0])
		os.Exit(1)
	}
	// The broker has the limits, so this end has none.
	host, err := grpc.NewClient("unix:"+socket, protocol.DialOptions(math.MaxInt32)...)
	panicIf(err, "the host's socket")

	// The broker holds stdin open until it stops the plugin, or dies.
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(0)
	}()
	// This is the real stderr, which go-plugin is about to replace.
	log := slog.New(slog.NewJSONHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelDebug}))
	slog.SetDefault(log)
	plugin.Serve(&plugin.ServeConfig{
		HandshakeConfig: protocol.Handshake(),
		Plugins:         plugin.PluginSet{protocol.Name: &protocol.GoPlugin{Service: p.Service(host, log)}},
		Logger:          hclog.New(&hclog.LoggerOptions{Level: hclog.Error}),
		GRPCServer: func(opts []grpc.ServerOption) *grpc.Server {
			return grpc.NewServer(append(opts, protocol.ServerOptions(math.MaxInt32)...)...)
		},
	})
	os.Exit(0)
}
