package job

import (
	"context"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

const (
	maxParallel = 64 // calls of one job
	// maxFleetCalls is how many jobs of FanOut one credential may have running.
	maxFleetCalls = 32
)

// ErrNotStarted is the outcome of a call that was cancelled while it waited for its turn.
var ErrNotStarted = fault.New(fault.Cancelled, "The call was cancelled before its turn. It did not run.")

var (
	errRestarted = fault.New(fault.OutcomeUnknown, "The broker restarted while the call ran, and cannot get its "+
		"result. It may have run: check before repeating it.")
	errArgumentsLost = fault.New(fault.Unavailable,
		"The broker restarted before the call began, and does not store this tool's arguments. It did not run.")
	errAnswersLost = fault.New(fault.OutcomeUnknown,
		"The broker restarted before the client's answers reached the server. The call may have run in part.")
)

// Work is a row's call, for a Runner.
type Work struct {
	Row    *Row
	Caller *authn.Principal
	Began  time.Time
	Call   Call
	Target Target
	// Fleet says that other rows share the Call.
	Fleet bool
	// Resumed says that the job began in another process.
	Resumed bool
	// Connection, if set, ends when the client has left without the job's handle.
	Connection context.Context
	// Sent is set if the call is on its node already.
	Sent fleet.SentCall
}

// Runner makes the calls that no request runs.
type Runner interface {
	// Run makes the call, and gives its outcome to Row.End.
	Run(context.Context, Work)
	// Permit returns the check that Row.Authorized would have had before a restart.
	Permit(Work) func() bool
	// Reviewer returns the Review for one fetch of a job's results, or nil if they need none.
	Reviewer(ctx context.Context, caller *authn.Principal, call Call) Review
}

// Stored is the result of a row.
type Stored struct {
	Target
	// Result is a JSON-RPC error if Refused is set.
	Result  mcp.Raw
	Refused bool
	Guards  []string
}

// Review shows a result to the guards that have not passed it, and returns what they make of it.
type Review func(Stored) (mcp.Raw, error)

// work needs table.mu.
func (r *Row) work() Work {
	j := r.job
	w := Work{Row: r, Caller: j.caller, Began: j.Created, Call: j.Call, Target: r.Target, Fleet: j.isFleet()}
	w.Connection, w.Resumed = j.connection, j.storage.loaded
	if r.Claim != nil {
		w.Sent = r.sent
	}
	return w
}

// FanOut turns the job of a built-in tool into that of rows, which all make one call, and runs them. The tool's own
// outcome then no longer counts. wait is how long the first response waits for the rows.
func (j *Job) FanOut(ctx context.Context, call Call, rows []*Row, wait time.Duration) error {
	t := j.table
	// Offline nodes go last, since each may hold its slot until its call gives up.
	var online, offline []*Row
	size := call.size()
	for i, r := range rows {
		r.job, r.index = j, i
		size += r.size()
		switch {
		case r.ended:
		case r.NodeID == "" || t.isOnline(r.NodeID):
			online = append(online, r)
		default:
			offline = append(offline, r)
		}
	}

	unlock := j.lock()
	running := 0
	for _, other := range t.byShare[j.caller.Share()] {
		if other.isFleet() && other.running > 0 {
			running++
		}
	}
	if running >= maxFleetCalls || t.add(j) != nil || !t.evictFor(j.share, 0, size) {
		unlock()
		return fault.New(fault.RateLimited, "Too many fleet calls are running; one caller may have %d. "+
			"Nothing was run. Wait for one, or cancel it with fleet_result.", maxFleetCalls)
	}
	t.resize(j, size-j.size)
	j.Call, j.rows, j.running, j.ReportAt = call, rows, len(online)+len(offline), time.Now().Add(wait)
	j.outcomes = len(rows) - j.running
	j.cancelFirst = nil // the tool reports the rows that a cancel ends
	j.connection, j.depart = context.WithCancel(context.Background())
	j.detach(ctx)
	if j.storage.recorded {
		j.markAllChanged()
	} else if wait == 0 && j.running > 0 { // its handle is certain, so no row may begin that a stop would end
		_ = j.record() // it is in the table, so it fits
	}
	if j.running == 0 {
		j.finish()
	} else {
		j.startTimer()
	}
	unlock()
	j.save()
	j.start(append(online, offline...)...)
	return nil
}

func (t *Table) isOnline(nodeID string) bool {
	node, _ := t.opts.Fleet.Find(nodeID)
	return node != nil && node.Link.Status().Online
}

// start runs rows in the background. Those that are not on their node yet take turns.
func (j *Job) start(rows ...*Row) {
	t := j.table
	defer j.lock()()
	if len(rows) == 0 {
		return
	}
	ctx := j.detach(t.ctx)
	var waiting []Work
	for _, r := range rows {
		if w := r.work(); w.Sent == nil {
			waiting = append(waiting, w)
		} else {
			t.workers.Go(func() { t.runner.Run(ctx, w) })
		}
	}
	if waiting != nil {
		t.workers.Go(func() { j.runInTurns(ctx, waiting) })
	}
}

func (j *Job) runInTurns(ctx context.Context, waiting []Work) {
	t := j.table
	slots := semaphore.NewWeighted(maxParallel)
	for len(waiting) > 0 && slots.Acquire(ctx, 1) == nil {
		w := waiting[0]
		if !t.workers.Go(func() {
			defer slots.Release(1)
			t.runner.Run(ctx, w)
		}) {
			break
		}
		waiting = waiting[1:]
	}
	var cancelled []*Row
	unlock := j.lock()
	for _, w := range waiting {
		if w.Row.outlivesStop(ErrNotStarted) {
			j.suspend()
		} else {
			cancelled = append(cancelled, w.Row)
		}
	}
	unlock()
	if cancelled != nil {
		j.end(cancelled, nil, ErrNotStarted)
	}
}

// resume goes on with a job that was loaded.
func (j *Job) resume() {
	var again, unknown, unstartable []*Row
	unlock := j.lock()
	for _, r := range j.rows {
		switch {
		case r.ended:
			r.cancelOnNode(r.Unwanted)
		case r.Rounds == 0 && j.Call.Private:
			unstartable = append(unstartable, r)
		case r.Rounds == 0 || r.reclaim():
			again = append(again, r)
		default:
			unknown = append(unknown, r)
		}
	}
	unlock()
	for failure, rows := range map[error][]*Row{errRestarted: unknown, errArgumentsLost: unstartable} {
		if rows != nil {
			j.end(rows, nil, failure)
		}
	}
	j.start(again...)
}

// reclaim needs table.mu.
func (r *Row) reclaim() bool {
	if r.sent = r.takeUp(r.Claim, r.job.caller.Share()); r.sent == nil {
		r.Claim = nil
	}
	return r.sent != nil
}

// cancelOnNode ends a call that another broker has sent, and for which nobody waits. claim may be nil.
func (r *Row) cancelOnNode(claim *fleet.Claim) {
	if sent := r.takeUp(claim, r.job.Owner); sent != nil {
		sent.Release()
	}
}

// takeUp returns nil without a claim, or a node that could have kept the call.
func (r *Row) takeUp(claim *fleet.Claim, share string) fleet.SentCall {
	if claim == nil {
		return nil
	}
	if node, _ := r.job.table.opts.Fleet.Find(r.NodeID); node != nil {
		if link, keeps := node.Link.(fleet.Keeping); keeps {
			return link.Reclaim(*claim, share)
		}
	}
	return nil
}
