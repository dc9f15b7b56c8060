package tunnel

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fair"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/group"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	// maxOfflineResults is how many results of the largest size may wait for a link.
	maxOfflineResults = 2
	// With as much as maxUnsentResults of them still to deliver, a credential can start no call.
	maxUnsentResults = 4
	// minUnsentLimit is more than the small results that only wait for their Ack.
	minUnsentLimit = 64 << 20
)

var (
	errEvicted = fault.New(fault.ResultLost,
		"The call ran, but the node could not keep its result until the link returned. "+
			"Do not repeat it unless that is safe.")
	errAbandoned = fault.New(fault.OutcomeUnknown,
		"The node lost its link for too long and stopped the call. It may have run: check before repeating it.")
	errUnsent = fault.New(fault.NodeBusy,
		"The node holds too many results that this credential has yet to receive. "+
			"The call did not run; try again shortly.")
	errStopping = fault.New(fault.NodeOffline, "The node is shutting down. The call did not run.")
)

type executor func(ctx context.Context, call wire.Call, notify wire.Notify) (mcp.Raw, error)

// callTable remembers each call from its arrival until the broker says to forget
// it. That is what lets the broker tell "never received" from "may have run".
type callTable struct {
	execute   executor
	base      context.Context // has the logger, and never ends
	maxResult atomic.Int64
	running   group.Pool

	mu           sync.Mutex
	epoch        string
	conn         *wire.Conn // nil between links
	held         map[uint64]*heldCall
	outcomeBytes fair.Usage // bytes of outcomes, by credential
	// grace ends the calls when no link returns, and keptGrace those that the broker asked to keep.
	grace, keptGrace clock.Timer
	draining         bool
	// keptEarly has the ids whose Keep has overtaken their Call.
	keptEarly map[uint64]bool
	// lastForgotten is the highest id of this epoch that a broker may have recorded, and that is no longer held.
	lastForgotten uint64
	// epochs has those that a welcome or a claim has named.
	epochs map[string]bool
}

type heldCall struct {
	// id changes when another broker process claims the call, and origin never does.
	id                 uint64
	origin             wire.Origin
	cancel             context.CancelFunc
	server, credential string
	listener, kept     bool
	began              time.Time  // only if the broker wants its timing
	progress           []byte     // the latest notice of that kind
	outcome            wire.Frame // of kind zero while the call runs
}

func newCallTable(execute executor, log zerolog.Logger) *callTable {
	return &callTable{
		execute: execute, base: log.WithContext(context.Background()),
		held: map[uint64]*heldCall{}, keptEarly: map[uint64]bool{}, epochs: map[string]bool{},
	}
}

// snapshot is for a Hello. No link may be read while it is taken.
func (t *callTable) snapshot() (epoch string, held []uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.epoch, slices.Collect(maps.Keys(t.held))
}

func (t *callTable) setOutcome(call *heldCall, outcome wire.Frame) {
	outcome.ID = call.id
	t.outcomeBytes.Add(call.credential, int64(len(outcome.Payload)-len(call.outcome.Payload)))
	call.outcome = outcome
}

// drop forgets a call. recorded says that a broker may have a record of it, and so may claim it.
func (t *callTable) drop(call *heldCall, recorded bool) {
	call.cancel()
	t.setOutcome(call, wire.Frame{})
	delete(t.held, call.id)
	if recorded && call.origin.Epoch == t.epoch {
		t.lastForgotten = max(t.lastForgotten, call.origin.ID)
	}
}

// forget serves Ack and Cancel.
func (t *callTable) forget(conn *wire.Conn, id uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if call := t.held[id]; call != nil {
		t.drop(call, call.kept)
	}
	delete(t.keptEarly, id)
	conn.Abort(id)
}

// resend sends an outcome from its start, also one that is already on its way over a new link.
func (t *callTable) resend(conn *wire.Conn, id uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if call := t.held[id]; call != nil && call.outcome.Kind != 0 {
		conn.Abort(id)
		conn.SendFor(call.credential, call.outcome)
	}
}

// interrupt cancels the calls to one server. Each still reports its own outcome.
func (t *callTable) interrupt(server string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, call := range t.held {
		if call.server == server {
			call.cancel()
		}
	}
}

func (t *callTable) start(conn *wire.Conn, id uint64, request wire.Call) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.held[id] != nil {
		return
	}
	kept := t.keptEarly[id]
	delete(t.keptEarly, id)
	if t.draining {
		conn.Send(wire.FailureFrame(id, errStopping))
		return
	}
	ctx, cancel := context.WithCancel(t.base)
	call := &heldCall{
		id: id, origin: wire.Origin{Epoch: t.epoch, ID: id}, kept: kept,
		cancel: cancel, server: request.Server, credential: request.Credential, listener: request.Method == mcp.Listen,
	}
	t.held[id] = call
	// This refusal is held like any outcome, or the next link could run a call that was said not to have run.
	if t.outcomeBytes.Held(call.credential) >= max(maxUnsentResults*t.maxResult.Load(), minUnsentLimit) {
		t.complete(call, wire.FailureFrame(id, errUnsent))
		return
	}
	var notify wire.Notify
	if request.WantProgress || request.LogLevel != "" || request.Tasks || call.listener {
		notify = func(method string, params mcp.Raw) {
			t.sendNotice(call, method, wire.NoticeFrame(id, method, params))
		}
	}
	t.running.Go(func() {
		defer cancel()
		if request.WantTiming {
			call.began = time.Now()
		}
		result, err := t.run(ctx, request, notify)
		t.finish(call, t.outcome(id, result, err))
	})
}

func (t *callTable) run(ctx context.Context, request wire.Call, notify wire.Notify) (_ mcp.Raw, err error) {
	defer fault.Recover(ctx, &err)
	return t.execute(ctx, request, notify)
}

// isRunning reports whether the call runs and is wanted. Ids repeat across epochs.
func (t *callTable) isRunning(call *heldCall) bool {
	return t.held[call.id] == call && call.outcome.Kind == 0
}

func (t *callTable) sendNotice(call *heldCall, method string, notice wire.Frame) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.isRunning(call) || notice.Large() {
		return
	}
	notice.ID = call.id
	if method == mcp.Progress {
		call.progress = notice.Payload
	}
	switch {
	case t.conn == nil:
	case method == mcp.Acknowledged || method == wire.TaskStarted: // each comes once, and is waited for
		t.conn.Send(notice)
	default:
		t.conn.OfferFor(call.credential, notice)
	}
}

func (t *callTable) outcome(id uint64, result mcp.Raw, err error) wire.Frame {
	frame := wire.Frame{Kind: wire.KindResult, ID: id, Payload: result}
	if refusal, ok := errors.AsType[*mcp.Error](err); ok {
		frame = wire.Frame{Kind: wire.KindRPCError, ID: id, Payload: refusal.JSON()}
	} else if err != nil {
		return wire.FailureFrame(id, fault.Public(t.base, err))
	}
	if limit := t.maxResult.Load(); int64(len(frame.Payload)) > limit {
		return wire.FailureFrame(id, wire.ResultTooLarge(limit))
	}
	return frame
}

func (t *callTable) finish(call *heldCall, outcome wire.Frame) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.isRunning(call) {
		return
	}
	if !call.began.IsZero() && t.conn != nil && t.conn.Supports(wire.FeatureTimings) { // it is not kept for a new link
		t.conn.OfferFor(call.credential, wire.TimingFrame(call.id, time.Since(call.began)))
	}
	t.complete(call, outcome)
}

func (t *callTable) complete(call *heldCall, outcome wire.Frame) {
	t.setOutcome(call, outcome)
	if t.conn != nil {
		t.conn.SendFor(call.credential, call.outcome)
	} else {
		t.trim()
	}
}

// trim bounds what waits for a link. While there is one, every outcome will be delivered, and start
// refuses new calls instead. The largest outcome of the credential that has most goes first,
// which frees the most memory for the fewest lost results.
func (t *callTable) trim() {
	for t.outcomeBytes.Total() > maxOfflineResults*t.maxResult.Load() {
		tombstone := wire.FailureFrame(0, errEvicted)
		candidates := slices.DeleteFunc(slices.Collect(maps.Values(t.held)), func(call *heldCall) bool {
			return len(call.outcome.Payload) <= len(tombstone.Payload)
		})
		if len(candidates) == 0 {
			return
		}
		largest := slices.MaxFunc(candidates, func(a, b *heldCall) int {
			return cmp.Or(
				cmp.Compare(t.outcomeBytes.Held(a.credential), t.outcomeBytes.Held(b.credential)),
				cmp.Compare(len(a.outcome.Payload), len(b.outcome.Payload)))
		})
		t.setOutcome(largest, tombstone)
	}
}

// drain refuses new calls, and waits until the others have been answered or ctx ends.
func (t *callTable) drain(ctx context.Context) {
	for t.markDraining() {
		if !clock.Sleep(ctx, 10*time.Millisecond) {
			return
		}
	}
}

// markDraining reports whether a call has yet to be answered.
func (t *callTable) markDraining() (busy bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.draining = true
	for _, call := range t.held {
		// A Goodbye would overtake a large outcome; the broker acknowledges those at once.
		if call.outcome.Kind == 0 && !call.listener || call.outcome.Large() {
			return true
		}
	}
	return false
}

// close cancels every call and waits for its handler.
func (t *callTable) close() {
	t.mu.Lock()
	t.grace.Stop()
	t.keptGrace.Stop()
	t.abandon(true)
	t.mu.Unlock()
	t.running.Wait()
}
