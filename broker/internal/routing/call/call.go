package call

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"
	"go.opentelemetry.io/otel/trace"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/routing/directory"
	"github.com/nexusd/nexusd/broker/internal/routing/job"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/broker/internal/routing/transfer"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/seal"
	"github.com/nexusd/nexusd/internal/wire"
)

// Options are a Pipeline's parts and limits.
type Options struct {
	Fleet     *fleet.Fleet
	Tools     *toolset.Registry
	Approvals *approval.Queue
	Transfers *transfer.Service
	Jobs      *job.Table
	Audit     *audit.Log
	Cluster   *cluster.Cluster
	// Results is the memory for results on their way to clients.
	Results *memory.Pool
	// ArgumentCopies is the memory for a fleet_call's arguments on their way to nodes.
	ArgumentCopies *memory.Pool
	MaxResult      int64
	MaxDepth       int
	// Sealer seals the state that a client gets with a question, which is valid for StateTTL.
	Sealer   seal.Sealer
	StateTTL time.Duration
	// LinkKey signs the resource links of a caller that may read no others.
	LinkKey []byte
	// Tracer is nil for no traces.
	Tracer trace.Tracer
	Log    zerolog.Logger
}

// Pipeline runs calls.
type Pipeline struct {
	Options
	// Directory has the prompts and resources of /mcp.
	Directory *directory.Directory

	unchangedLinks unchangedLinks
	builtins       map[string]Builtin
	guards         atomic.Pointer[[]*Guard]
	questions      openQuestions
	dueAnswers     dueAnswers
}

// New returns a Pipeline, which must be closed.
func New(opts Options) *Pipeline {
	p := &Pipeline{Options: opts, Directory: directory.New(opts.Fleet, opts.Log), builtins: map[string]Builtin{}}
	p.questions.ctx, p.questions.stop = context.WithCancel(opts.Log.WithContext(context.Background()))
	p.dueAnswers.byCaller = map[string][]dueAnswer{}
	p.questions.expiries = map[questioner]*time.Timer{}
	p.servePeers()
	return p
}

// Close ends the pipeline's background work, and waits for it.
func (p *Pipeline) Close() {
	p.Directory.Close()
	p.questions.stop()
	p.questions.workers.Wait()
}

// Request is a call of a tool, an MCP request about prompts or resources, or a request to a node's runtime API.
type Request struct {
	Endpoint toolset.Endpoint
	// Method is empty for a tool.
	Method    string
	Tool      string
	Arguments mcp.Raw
	// Extra holds further params for the server, such as _meta.
	Extra        mcp.Raw
	WantProgress bool
	Client       wire.Client
	Questions    Questions
	// Job is set by a caller that shows the call's progress and questions, or needs its id. Otherwise the pipeline
	// makes one. A built-in tool always gets it.
	Job *job.Job
	// Connection is for a call that runs on when its client has gone.
	Connection context.Context
	// Memory gets the result's reservation, for the caller to release when it has passed that on.
	Memory *memory.Reservation
	// ReadsLinks is set for an MCP client, which can read a result's resource links at the Endpoint.
	ReadsLinks bool
	Inbound    Inbound

	// Runtime is set for a request to a node's runtime API.
	Runtime *RuntimeRequest

	// Via names the plugin or built-in tool that makes the call on the caller's behalf, if one does.
	Via string
	// Declares is set for a plugin's call. It limits the tools that fleet_call runs for that plugin.
	Declares func(tool string) bool

	// The rest is set for a job's call that no request runs. Node stands in for the argument node_id.
	Node *fleet.Node
	// SharesArguments says that other calls run with the same Arguments.
	SharesArguments bool
}

// A Permit reports whether the caller's scope still allows a call that it allowed once. It must not block.
type Permit = func() bool

func permitAlways() bool { return true }

// Progress returns the function by which a built-in tool reports progress, or nil if the client wants none.
func (r Request) Progress() func(params mcp.Raw) {
	if !r.WantProgress {
		return nil
	}
	return func(params mcp.Raw) { r.Job.First().Notify(mcp.Progress, params) }
}

var errNotAnObject = fault.New(fault.InvalidArgument, "The arguments must be a JSON object.")

func parseArguments(raw mcp.Raw) (mcp.Object, error) {
	args, err := mcp.ParseObject(raw)
	switch {
	case errors.Is(err, mcp.ErrTooMany):
		return nil, fault.New(fault.RequestTooLarge, "The arguments have %v. Nothing was run.", err)
	case err != nil && !mcp.Absent(raw):
		return nil, errNotAnObject
	}
	return args, nil
}

// parseResult trusts no target to have kept the limits.
func (p *Pipeline) parseResult(raw mcp.Raw) (mcp.Object, error) { return p.parseWrapped(raw, 0, 0) }

// parseWrapped is parseResult for one that may wrap others in so many more bytes and levels.
func (p *Pipeline) parseWrapped(raw mcp.Raw, size int64, depth int) (mcp.Object, error) {
	if int64(len(raw)) > p.MaxResult+size {
		return nil, wire.ResultTooLarge(p.MaxResult)
	}
	result, err := mcp.ParseResult(mcp.ValidUTF8(raw), p.MaxDepth+depth)
	switch _, longList := errors.AsType[mcp.LongListError](err); {
	case errors.Is(err, mcp.ErrTooDeep):
		return nil, fault.New(fault.ResultTooLarge,
			"The call ran, but its result is nested deeper than the limit of %d levels.", p.MaxDepth)
	case errors.Is(err, mcp.ErrTooMany):
		return nil, fault.New(fault.ResultTooLarge, "The call ran, but its result has %v.", err)
	case longList:
		return nil, fault.New(fault.ResultTooLarge, "The call ran, but %v.", err)
	case err != nil:
		return nil, fault.New(fault.InvalidResult,
			"The call ran, but its result is not a JSON object. That is a fault of the tool's server.")
	}
	return result, nil
}

// ReserveResult waits for the memory that a response of size bytes needs, and puts the reservation in into.
func (p *Pipeline) ReserveResult(
	ctx context.Context, caller *authn.Principal, into *memory.Reservation, size int64,
) error {
	reserved, err := p.Results.Wait(ctx, caller.Share(), size)
	into.Replace(&reserved)
	return err
}
