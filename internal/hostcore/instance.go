package hostcore

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/tracecontext"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

const (
	// maxDepth stops plugins that call each other, or themselves, in a circle.
	maxDepth = 8
	// maxShared bounds one plugin's part of the shared context.
	maxShared = 16 << 10
)

// Instance is one running process of a plugin. A call to it is never repeated.
type Instance struct {
	*Declaration
	state  *State
	client pb.PluginClient
	// subscription is nil until the process narrows the events that it has declared.
	subscription atomic.Pointer[[]string]
	// starting is set during Start, which alone may use data of another format.
	starting atomic.Bool
	// borrowers has a connection for each handle that is lent, and borrowedAs is the handle of a borrowed Instance.
	borrowers  sync.Map
	borrowedAs uint64

	mu    sync.RWMutex
	calls map[uint64]*activeCall // by handle
}

// activeCall is a call in progress, which the plugin refers to by its handle.
type activeCall struct {
	Caller
	ctx context.Context // ends with the call that brought the handle
	// chain is that of the calls which the plugin makes with the handle.
	chain chain
}

// chain is the calls of plugins that have led to a call.
type chain struct {
	depth int
	// actors are the plugins that made one of them as themselves. Their guards do not see what follows.
	actors []string
}

type chainKey struct{}

func chainOf(ctx context.Context) chain {
	c, _ := ctx.Value(chainKey{}).(chain)
	return c
}

// Describe asks the plugin on conn what it is.
func Describe(ctx context.Context, conn grpc.ClientConnInterface) (*Declaration, error) {
	manifest, err := pb.NewPluginClient(conn).Describe(ctx, &pb.Empty{})
	if err != nil {
		return nil, protocol.Decode(ctx, err)
	}
	return Declare(manifest)
}

// NewInstance binds the plugin on conn to its state. Serve its Host before Start.
func NewInstance(state *State, d *Declaration, conn grpc.ClientConnInterface) *Instance {
	return &Instance{Declaration: d, state: state, client: pb.NewPluginClient(conn), calls: map[uint64]*activeCall{}}
}

// withHandle runs call with a handle for caller, which expires when call returns.
func (in *Instance) withHandle(ctx context.Context, caller Caller, call func(context.Context, *pb.Caller) error) error {
	if caller.Barred {
		return in.errBarred(caller)
	}
	chain := chainOf(ctx)
	if chain.depth > maxDepth {
		return fault.New(fault.Forbidden, "Plugins have called each other %d deep, which is the limit.", maxDepth)
	}
	if chain.depth++; in.isSelf(caller) {
		chain.actors = append(slices.Clip(chain.actors), in.GetName())
	}
	handle := cmp.Or(in.borrowedAs, rand.Uint64()) //nolint:gosec // it only must not repeat
	sent := in.describeCaller(caller)
	trace := tracecontext.From(ctx)
	sent.Handle, sent.Traceparent, sent.Tracestate = handle, trace.Parent, trace.State

	callCtx, end := context.WithCancel(ctx)
	caller.IsPrivate = in.GetPerUser()
	in.mu.Lock()
	in.calls[handle] = &activeCall{caller, callCtx, chain}
	in.mu.Unlock()
	defer func() {
		end()
		in.mu.Lock()
		defer in.mu.Unlock()
		delete(in.calls, handle)
	}()
	return protocol.Decode(ctx, call(callCtx, sent))
}

// describeCaller returns what the plugin may know of a caller.
func (in *Instance) describeCaller(caller Caller) *pb.Caller {
	sent := &pb.Caller{
		Kind: caller.Kind, Id: caller.ID, Name: caller.Name, ReadOnly: caller.ReadOnly, User: caller.User,
		Delegated: caller.Delegated,
	}
	if caller.Issuer == in.GetName() {
		sent.CredentialKind = caller.CredentialKind
	}
	sent.Permissions = slices.DeleteFunc(in.permissionNames(), func(p string) bool { return !in.granted(caller, p) })
	return sent
}

// Start has the plugin migrate its data, if need be, and get ready. If that succeeds it calls commit, once:
// whatever the host writes there is stored together with the migration, or neither is.
func (in *Instance) Start(ctx context.Context, commit Updater) error {
	settings, err := in.startSettings()
	if err != nil {
		return err
	}
	err = in.state.migrate(in.GetStorageFormat(), commit, func(format uint32) error {
		in.starting.Store(true)
		defer in.starting.Store(false)
		return in.start(ctx, settings, in.state.CacheDir, format)
	})
	if err == nil {
		_ = in.state.notePerUser(in.GetPerUser()) // the start is committed, and the next batch notes it too
	}
	return err
}

func (in *Instance) startSettings() ([]byte, error) {
	stored, err := in.state.storedSettings()
	settings, encodeErr := json.Marshal(stored.Values)
	return settings, cmp.Or(err, encodeErr, in.state.checkStaysPrivate(in.Declaration))
}

func (in *Instance) start(ctx context.Context, settings []byte, cacheDir string, storedFormat uint32) error {
	return in.withHandle(ctx, in.state.Self, func(ctx context.Context, self *pb.Caller) error {
		_, err := in.client.Start(ctx, &pb.StartRequest{
			Caller: self, SettingsJson: settings, CacheDir: cacheDir, PublicUrl: in.state.PublicURL,
			StoredFormat: storedFormat, OwnCaPem: in.state.OwnCA,
		})
		return optional(err)
	})
}

// Run lets the plugin do its background work until ctx ends.
func (in *Instance) Run(ctx context.Context) error {
	return in.withHandle(ctx, in.state.Self, func(ctx context.Context, self *pb.Caller) error {
		_, err := in.client.Run(ctx, self)
		return optional(err)
	})
}

// Configure gives the plugin new settings, which it may refuse.
func (in *Instance) Configure(ctx context.Context, settings []byte) error {
	_, err := in.client.Configure(ctx, &pb.Json{ValueJson: settings})
	return protocol.Decode(ctx, err)
}

// OnlyReads asks whether one call, of a tool whose access is per call, would change nothing.
func (in *Instance) OnlyReads(ctx context.Context, name string, arguments []byte) (bool, error) {
	inspection, err := in.client.Inspect(ctx, &pb.ToolCall{Tool: name, ArgumentsJson: arguments})
	return inspection.GetOnlyReads(), protocol.Decode(ctx, err)
}

// CallTool returns an MCP result. It calls progress, unless that is nil, on the caller's goroutine.
func (in *Instance) CallTool(
	ctx context.Context, caller Caller, name string, arguments []byte, progress func([]byte),
) (result []byte, err error) {
	tool := in.tools[name]
	if tool == nil || !in.Allows(caller, tool) {
		return nil, fault.New(fault.UnknownTool, "There is no tool named %.128q. List the tools again.", name)
	}
	request := &pb.ToolCall{Tool: name, ArgumentsJson: arguments, WantsProgress: progress != nil}
	if caller.ReadOnly && tool.GetAccess() == pb.Access_ACCESS_PER_CALL {
		onlyReads, err := in.OnlyReads(ctx, name, arguments)
		if err != nil {
			return nil, err
		}
		if !onlyReads {
			return nil, fault.New(fault.Forbidden,
				"This call of %s would change something, and the credential is read-only for this plugin. "+
					"It did not run.", name)
		}
	}
	err = in.withHandle(ctx, caller, func(ctx context.Context, pbCaller *pb.Caller) error {
		request.Caller = pbCaller
		events, err := in.client.CallTool(ctx, request)
		for err == nil {
			var event *pb.ToolEvent
			event, err = events.Recv()
			if event.GetResultJson() != nil {
				result = event.GetResultJson()
			} else if err == nil && result == nil && progress != nil &&
				len(event.GetProgressJson()) <= protocol.BodyPart {
				progress(event.GetProgressJson())
			}
		}
		switch {
		case result != nil: // whatever became of the plugin afterwards
			return nil
		case errors.Is(err, io.EOF):
			return fault.New(fault.InvalidResult, "The call ran, but the plugin %s sent no result.", in.GetName())
		}
		return err
	})
	return result, err
}

// SharedContext returns the plugin's part of the shared context, a JSON object.
func (in *Instance) SharedContext(ctx context.Context, caller Caller) (part []byte, err error) {
	err = in.withHandle(ctx, caller, func(ctx context.Context, pbCaller *pb.Caller) error {
		answer, err := in.client.SharedContext(ctx, pbCaller)
		part = answer.GetValueJson()
		return err
	})
	if err == nil && (len(part) > maxShared || !isJSON(part) ||
		json.Unmarshal(part, new(map[string]json.RawMessage)) != nil) {
		return nil, fault.New(fault.InvalidResult,
			"A plugin's shared context must be an object of at most %d KiB.", maxShared>>10)
	}
	return part, err
}

// Invoke calls one of the plugin's methods.
func (in *Instance) Invoke(ctx context.Context, caller Caller, method string, input []byte) (output []byte, err error) {
	if !slices.Contains(in.GetMethods(), method) {
		return nil, fault.New(fault.NotFound, "The plugin %s has no method %.64q.", in.GetName(), method)
	}
	err = in.withHandle(ctx, caller, func(ctx context.Context, pbCaller *pb.Caller) error {
		answer, err := in.client.Invoke(ctx, &pb.Invocation{Caller: pbCaller, Method: method, InputJson: input})
		output = answer.GetValueJson()
		return err
	})
	if err == nil && !isJSON(output) {
		return nil, fault.New(fault.InvalidResult,
			"The method ran, but the plugin %s did not answer with JSON in UTF-8.", in.GetName())
	}
	return output, err
}

// optional lets a plugin leave a method out.
func optional(err error) error {
	if status.Code(err) == codes.Unimplemented {
		return nil
	}
	return err
}
