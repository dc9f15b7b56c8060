// Package job keeps long work. Every call has a Job, which costs a quick call no more than its memory. One that runs
// long, or whose id is given out, is recorded on disk and outlives the broker's process. A handle, an MCP task and a
// resumed stream are three views of a Job.
//
// A job takes these steps, each only if it must:
//
//	New     in memory, known only to its request
//	add     in the Table, with an id and a share of its credential's quota
//	record  its nodes keep its calls, and each save writes what has changed
//	finish  every Row has its outcome
//	forget  out of the Table, and soon off the disk
//
// A Row is Authorized, is Sending once for each round of questions, and comes to an End. If the broker stops first, the
// row is suspended, and the next process resumes it.
//
// In a cluster a job is in one broker's table. The others reach it through a Ref, and adopt it once that one is gone.
//
// The locks are taken in this order: a job's turn to save, Table.mu, and then a link's.
package job

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/platform/signal"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/tracecontext"
	"github.com/nexusd/nexusd/internal/wire"
)

var errCancelled = fault.New(fault.Cancelled, "The call was cancelled. It may have run in part.")

// Call is what a job runs: enough to start it again, or to finish it, after a restart.
type Call struct {
	Tool string `json:"tool"`
	Via  string `json:"via,omitempty"`
	// AtServer is set for a call at a server's own endpoint.
	AtServer     bool `json:"at_server,omitempty"`
	WantProgress bool `json:"want_progress,omitempty"`
	ReadsLinks   bool `json:"reads_links,omitempty"`
	// Private keeps what the call takes and returns off the disk.
	Private bool `json:"private,omitempty"`
	// Single marks a FanOut of one row, whose progress and outcome its client gets as those of a plain call.
	Single bool `json:"single,omitempty"`
	// Trace is the span that the job's calls are parts of, also after a restart.
	Trace tracecontext.Context `json:"trace,omitzero"`
	Input `json:"-"`
}

// Input is the part of a Call that is dropped when the job ends.
type Input struct {
	Arguments, Extra mcp.Raw
	// State and Responses continue a call whose server has asked a question.
	State, Responses mcp.Raw
	Client           wire.Client
}

func (in Input) size() int64 {
	return int64(len(in.Arguments) + len(in.Extra) + len(in.State) + len(in.Responses) + len(in.Client.Capabilities))
}

// Kind says how a job's id was given to its caller. It is empty while the caller expects the result in the response.
type Kind string

// The kinds.
const (
	Handle Kind = "handle"
	Task   Kind = "task"
)

// TaskPolicy says when a job becomes a Task.
type TaskPolicy int

// The policies.
const (
	NeverTask TaskPolicy = iota
	TaskIfLong
	TaskAtOnce
)

// Client is the MCP request that began a job. The zero Client is any other caller.
type Client struct {
	// Session and RequestID are set for a legacy client, which cancels by them, and can resume its stream.
	Session       string  `json:"session,omitempty"`
	RequestID     mcp.Raw `json:"request_id,omitempty"`
	ProgressToken mcp.Raw `json:"progress_token,omitempty"`

	Tasks TaskPolicy `json:"-"`
	// Listener gets the job's events until Leave.
	Listener Listener `json:"-"`
}

// header is what is stored of a job as a whole.
type header struct {
	Owner   string    `json:"owner"`
	Created time.Time `json:"created"`
	Call    Call      `json:"call"`
	Client  Client    `json:"client,omitzero"`
	Kind    Kind      `json:"kind,omitempty"`
	// ReportAt is set for a job of FanOut. It is when its first response stops waiting for the rows.
	ReportAt time.Time `json:"report_at,omitzero"`
	// Delivered says that the first response, or a resumed one, has carried the outcome.
	Delivered bool `json:"delivered,omitempty"`
	Cancelled bool `json:"cancelled,omitempty"`
}

// Job is one call of a tool, or the calls that one fleet_call makes.
type Job struct {
	table   *Table
	caller  *authn.Principal
	first   Row
	changed signal.Signal
	saved   signal.Signal // a save has ended
	// followers counts the calls of Follow. A link reads it under its own lock.
	followers atomic.Int32

	// Guarded by table.mu.
	header
	id string // empty until the job is in the table
	// share is the caller's at that time.
	share string
	rows  []*Row
	// running counts the rows that have no outcome, and suspended those of them that wait for the next broker process.
	running, suspended int
	outcomes           int // of rows, also those that are not yet stored and shown
	updated            time.Time
	size, resultSize   int64
	timer              *time.Timer
	// cancelFirst ends the first row's call, and cancelBackground the rows that the table runs.
	cancelFirst, cancelBackground context.CancelCauseFunc
	background                    context.Context
	// connection ends if the client of a fleet call leaves before it has the handle. It is nil for other jobs.
	connection context.Context
	depart     context.CancelFunc
	// unattended is set once no request waits for the job, though its client may resume.
	unattended bool
	// undelivered is the result that the first response is sending. See deliversFirst.
	undelivered mcp.Object
	events      events
	storage     storage
}

// New returns the job of a call that is about to begin. Leave must follow.
func (t *Table) New(caller *authn.Principal, client Client) *Job {
	j := &Job{table: t, caller: caller, running: 1, updated: time.Now()}
	j.header = header{Owner: caller.ID, Created: j.updated, Client: client}
	j.first.job = j
	return j
}

// First is the row of the job's own call.
func (j *Job) First() *Row { return &j.first }

func (j *Job) lock() (unlock func()) {
	j.table.mu.Lock()
	return j.table.mu.Unlock
}

func (j *Job) isFleet() bool { return !j.ReportAt.IsZero() }

// allRows needs table.mu. It spares a quick call the slice.
func (j *Job) allRows() []*Row {
	if j.rows == nil {
		j.rows = []*Row{&j.first}
	}
	return j.rows
}

// ID returns the id by which Find finds the job. It fails if the caller has too many jobs.
func (j *Job) ID() (string, error) {
	defer j.lock()()
	err := j.table.add(j)
	return j.id, err
}

// Begin lets the job record its first call, which is Authorized, and which cancel ends. Without Begin, a job is never
// stored or listed.
func (j *Job) Begin(call Call, cancel context.CancelCauseFunc) error {
	t := j.table
	t.mu.Lock()
	j.Call, j.cancelFirst = call, cancel
	j.applyCancel()
	atOnce := j.Client.Tasks == TaskAtOnce
	if !atOnce {
		j.startTimer()
	}
	t.mu.Unlock()
	if atOnce {
		return j.recordRunning()
	}
	return nil
}

// WantsTask reports whether the client has asked for a task, however quick the call.
func (j *Job) WantsTask() bool {
	defer j.lock()()
	return j.Client.Tasks == TaskAtOnce
}

// startTimer records the job if it runs long. It needs table.mu.
func (j *Job) startTimer() {
	if j.timer != nil {
		return
	}
	j.timer = time.AfterFunc(j.table.opts.RecordAfter, func() {
		j.table.workers.Go(func() { _ = j.recordRunning() }) // over its quota, a call goes on unrecorded
	})
}

// recordRunning records a job that has not ended, as a task if its client takes one.
func (j *Job) recordRunning() error {
	unlock := j.lock()
	var err error
	listener := j.Client.Listener
	if j.running > 0 {
		err = j.record()
		switch first := &j.first; {
		case j.table.stopping && first.sent != nil && first.Claim == nil:
			listener = nil // the stop ends this call, or just has, so its client is promised nothing
		case err == nil && j.Client.Tasks != NeverTask:
			j.setKind(Task)
		}
	} else {
		listener = nil
	}
	id := j.id
	unlock()
	if err != nil || id == "" {
		return err
	}
	j.save()
	j.changed.Broadcast()
	if listener != nil && !j.isDoomed() {
		listener.Recorded()
	}
	return nil
}

// setKind needs table.mu. The first kind stays.
func (j *Job) setKind(kind Kind) {
	if j.Kind == "" {
		j.Kind = kind
		j.storage.headerChanged = true
	}
}

// giveHandle records a job that is in the table, and whose first response will carry its id in place of its outcome.
func (j *Job) giveHandle() {
	unlock := j.lock()
	_ = j.record() // it is in the table, so it fits
	j.setKind(Handle)
	unlock()
	j.save()
	j.changed.Broadcast()
}

// IsTask reports whether the job has become a task. If it has, it is stored when this returns.
func (j *Job) IsTask() bool {
	unlock := j.lock()
	isTask := j.Kind == Task
	unlock()
	if isTask {
		j.save()
	}
	return isTask && !j.isDoomed()
}

func (j *Job) isCutOff() bool {
	defer j.lock()()
	return j.storage.cutOff
}

func (j *Job) isDoomed() bool {
	defer j.lock()()
	return j.storage.doomed()
}

// Changed returns a channel that is closed at the job's next change.
func (j *Job) Changed() <-chan struct{} { return j.changed.Next() }

// detach returns the context of the job's background work. It needs table.mu.
func (j *Job) detach(ctx context.Context) context.Context {
	if j.background == nil {
		j.background, j.cancelBackground = j.table.detach(ctx)
	}
	j.applyCancel()
	return j.background
}

// applyCancel ends the calls of a job that was cancelled. It needs table.mu.
func (j *Job) applyCancel() {
	if j.Cancelled {
		j.interrupt(errCancelled)
	}
}

// interrupt ends the contexts of the job's calls. It needs table.mu.
func (j *Job) interrupt(cause error) {
	for _, cancel := range [...]context.CancelCauseFunc{j.cancelFirst, j.cancelBackground} {
		if cancel != nil {
			cancel(cause)
		}
	}
}

// Cancel stops the calls that still run, and returns when they have ended, or ctx has. It reports whether there were
// any.
func (j *Job) Cancel(ctx context.Context) bool {
	unlock := j.lock()
	running := j.running > 0
	if running {
		j.Cancelled, j.storage.headerChanged = true, true
		j.applyCancel()
	}
	unlock()
	j.save() // for the rows that are left to the next process
	j.Wait(ctx, nil)
	return running
}

// Depart notes that the client of a fleet call has left. Unless it has the job's id, its calls then stop waiting for
// approval.
func (j *Job) Depart() {
	defer j.lock()()
	if j.Kind == "" && j.depart != nil {
		j.depart()
	}
}

// Abandon cancels a job whose first response has failed, unless its caller has its id, or the cause is the broker's
// stop.
func (j *Job) Abandon(cause error) {
	unlock := j.lock()
	wanted := j.Kind != "" || fault.Is(cause, fault.Unavailable) && j.storage.onDisk()
	unlock()
	if !wanted {
		j.Depart()
		j.Cancel(context.Background())
	}
}

// Wait returns when ctx has ended, or this process has nothing more to do for the job. progress may be nil.
func (j *Job) Wait(ctx context.Context, progress func(params mcp.Raw)) {
	for reported := -1; ctx.Err() == nil; {
		changed := j.changed.Next()
		unlock := j.lock()
		running, suspended, total, single := j.running, j.suspended, len(j.allRows()), j.Call.Single
		unlock()
		if running == suspended {
			return
		}
		if progress != nil && !single && running != reported { // reporting is itself a change
			reported = running
			progress(mcp.Encode(map[string]int{"progress": total - running, "total": total}))
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
}

// Suspended reports whether the broker is stopping, and has left the job to its next process.
func (j *Job) Suspended() bool {
	defer j.lock()()
	return j.suspended > 0
}

// Leave is for when a response to the job's client has ended. delivered says that it carried the answer, or that the
// client wants none.
func (j *Job) Leave(delivered bool) {
	t := j.table
	t.mu.Lock()
	j.Client.Listener = nil
	if j.undelivered != nil {
		t.mu.Unlock()
		j.settleUndelivered(delivered)
		t.mu.Lock()
	}
	switch {
	case j.id == "" || j.Kind != "" || j.running > 0 && !delivered:
		t.mu.Unlock()
		return
	case j.running > 0: // it is suspended, and the answer had its id
		j.setKind(Handle)
	case !delivered:
		_ = j.record() // it is in the table, so it fits
	case j.storage.recorded && j.Client.RequestID != nil && !j.Cancelled:
		// The answer may yet be lost on its way, and the client would then resume.
		j.Delivered, j.storage.headerChanged, j.updated = true, true, time.Now()
	default:
		t.forget(j)
	}
	t.mu.Unlock()
	j.save()
}
