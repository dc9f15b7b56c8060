// Package tools is the one path of every call: it authorizes, awaits approval,
// routes, signs download links and audits. Every door goes through it.
package tools

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"sync/atomic"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/broker/internal/platform/signal"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/routing/transfer"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// Options are a Service's parts and limits.
type Options struct {
	Fleet     *fleet.Fleet
	Downloads *transfer.Service
	Audit     *audit.Log
	Approvals *approval.Queue
	// Results has room for those on their way to clients, and Copies for a fleet call's arguments on their way to
	// nodes.
	Results, Copies *memory.Pool
	// MaxKept bounds the arguments and results that one credential's fleet calls keep.
	MaxKept   int64
	MaxResult int64
	MaxDepth  int
	// MaxListed is how many tools /mcp lists, unless the central ones are more.
	MaxListed int
	// Sealer seals the state that a client gets with a question, for StateLife.
	Sealer    store.Sealer
	StateLife time.Duration
	Log       zerolog.Logger
}

// Service lists and calls tools.
type Service struct {
	opts           Options
	views          *lru.Cache[string, *View] // by principal
	central        atomic.Pointer[central]
	centralChanged signal.Signal
	jobs           *jobs
	asked          *asked
}

// New returns a Service.
func New(opts Options) *Service {
	base := opts.Log.WithContext(context.Background())
	views, _ := lru.New[string, *View](128) // fails only for a size below 1
	s := &Service{opts: opts, views: views, asked: newAsked(base)}
	s.jobs = newJobs(base, opts.MaxResult, opts.MaxKept)
	s.SetCentral(nil, nil)
	return s
}

// Close cancels the fleet calls that still run, and waits for them.
func (s *Service) Close() {
	s.jobs.close()
	s.asked.close()
}

// Request is one call of a tool, or another request for a single server.
type Request struct {
	Place
	// Via names the plugin or fleet tool that makes the call on the caller's behalf, if one does.
	Via string
	// Declares is set for a plugin's call. It limits the tools that a fleet tool runs for that plugin.
	Declares func(tool string) bool
	// Method is empty for a tool.
	Method, Tool string
	Arguments    mcp.Raw
	// Extra holds further params for the server, such as _meta.
	Extra        mcp.Raw
	WantProgress bool
	Client       wire.Client
	Dialogue
	fleet.Caller

	// on stands in for the argument node_id.
	on *fleet.Node
	// permit, if set, receives the call's, by which a result that is kept can be judged later.
	permit *permit
}

func (r Request) progress() func(mcp.Raw) {
	if !r.WantProgress {
		return nil
	}
	return func(params mcp.Raw) { r.Notify(mcp.Progress, params) }
}

// Call runs a request and returns its result. An *mcp.Error is for the client as
// it is; for any other error, fault.Public says what happened.
func (s *Service) Call(ctx context.Context, caller *authn.Principal, request Request) (mcp.Object, error) {
	record := audit.Record{
		Time: time.Now(), Who: caller.Name, WhoID: caller.ID, Action: cmp.Or(request.Method, "call"), Via: request.Via,
		Tool: catalog.Clip(request.Tool, 128), Subject: request.Server, RequestBytes: int64(len(request.Arguments)),
	}
	ctx, release := caller.Bind(ctx)
	defer release()
	result, err := s.call(ctx, caller, request, &record)
	record.Finish(err)
	if _, refused := errors.AsType[*mcp.Error](err); refused || result.Flag("isError") {
		record.Outcome = audit.ToolError
	} else if asksForInput(result) {
		record.Outcome = audit.Asked
	}
	s.opts.Audit.Add(record)
	return result, err
}

func (s *Service) call(
	ctx context.Context, caller *authn.Principal, request Request, record *audit.Record,
) (_ mcp.Object, err error) {
	defer fault.Recover(ctx, &err)
	arguments, err := mcp.ParseObject(request.Arguments)
	if errors.Is(err, mcp.ErrTooMany) {
		return nil, fault.New(fault.RequestTooLarge, "The arguments have %v. Nothing was run.", err)
	}
	if err != nil && !mcp.Absent(request.Arguments) {
		return nil, fault.New(fault.InvalidArgument, "The arguments must be a JSON object.")
	}
	if request.Node == nil && request.Method == "" {
		if raw, isCentral, err := s.callCentral(ctx, caller, request, arguments, record); err != nil {
			return nil, err
		} else if isCentral {
			record.ResultBytes = int64(len(raw))
			return s.checkResult(raw)
		}
	}

	if request.Method != "" && s.isForApps(caller, request) {
		return s.serveApps(ctx, caller, request, record)
	}

	node, call, tool, err := s.address(caller, request, arguments)
	if node != nil {
		record.Node, record.NodeID = node.Record().Name, node.ID
	}
	if err != nil {
		return nil, err
	}
	ctx, release, err := s.admit(ctx, caller, request, node, tool, call)
	defer release()
	if err != nil {
		return nil, err
	}
	call.Extra, call.WantProgress, call.Client = request.Extra, request.WantProgress, request.Client
	defer s.opts.Audit.Begin(record).End()
	result, err := s.converse(ctx, caller, node, call, request, record)
	if fault.Is(err, fault.NodeOffline) && request.Node == nil && request.on == nil {
		err = s.suggestOthers(caller, request.Tool, fault.Public(ctx, err))
	}
	if err == nil && request.Method == "" {
		s.opts.Downloads.AddLink(ctx, caller, node, tool, &result)
	}
	return result, err
}

// checkResult trusts no node to have kept the limits.
func (s *Service) checkResult(raw mcp.Raw) (mcp.Object, error) {
	if int64(len(raw)) > s.opts.MaxResult {
		return nil, wire.ResultTooLarge(s.opts.MaxResult)
	}
	if mcp.DeeperThan(raw, s.opts.MaxDepth) {
		return nil, fault.New(fault.ResultTooLarge,
			"The call ran, but its result is nested deeper than the limit of %d levels.", s.opts.MaxDepth)
	}
	result, err := mcp.ParseObject(raw)
	if errors.Is(err, mcp.ErrTooMany) {
		return nil, fault.New(fault.ResultTooLarge, "The call ran, but its result has %v.", err)
	}
	if err != nil {
		return nil, fault.New(fault.InvalidResult,
			"The call ran, but its result is not a JSON object. That is a fault of the tool's server.")
	}
	// These are split to fit a client's revision, and to add a link.
	for _, name := range [...]string{"content", "messages"} {
		list := result.Get(name)
		if bytes.Count(list, []byte(",")) >= mcp.MaxElements && mcp.WiderThan(list, mcp.MaxElements) {
			return nil, fault.New(fault.ResultTooLarge,
				"The call ran, but its %s has over %d items.", name, mcp.MaxElements)
		}
	}
	return result, nil
}
