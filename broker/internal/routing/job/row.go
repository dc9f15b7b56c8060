package job

import (
	"context"
	"errors"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/event"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	rowOverhead = 200 // bytes
	// A fleet call's report may repeat an error thousands of times.
	maxError, maxFleetError = 4_000, 500
)

// Target is where a row's call goes.
type Target struct {
	// NodeID and Name are empty for a central tool.
	NodeID string `json:"node_id,omitempty"`
	Name   string `json:"name,omitempty"`
	// The rest is set once the call is authorized. Server and Tool are the node's own names.
	Server string `json:"server,omitempty"`
	Tool   string `json:"tool,omitempty"`
	// Level and Permissions are what a plugin was told of the caller.
	Level       authz.Level `json:"level,omitempty"`
	Permissions []string    `json:"permissions,omitempty"`
}

// rowState is what is stored of a row.
type rowState struct {
	Target
	// Rounds counts how often the call was sent: once, and again after each round of questions. At zero it has not run.
	Rounds int `json:"rounds,omitempty"`
	// Claim is set while the node keeps the latest round.
	Claim *fleet.Claim `json:"claim,omitempty"`
	// Status is empty until the call has ended.
	Status Status       `json:"status,omitempty"`
	Error  *fault.Error `json:"error,omitempty"`
	// Refused says that the result is a JSON-RPC error.
	Refused bool     `json:"refused,omitempty"`
	Result  location `json:"result,omitzero"`
}

// Row is one call of a job.
type Row struct {
	job   *Job
	index int

	// Guarded by table.mu.
	rowState
	permit   func() bool
	sent     fleet.SentCall // the latest round, until it is released
	result   mcp.Raw        // until it is on disk
	progress *Progress
	// ended is set when the outcome may be shown, which is after it is stored.
	ended   bool
	changed bool // since it was stored
}

// NewRow returns a row for FanOut. One with a failure is not run.
func NewRow(target Target, failure *fault.Error) *Row {
	r := &Row{rowState: rowState{Target: target, Error: failure}, ended: failure != nil}
	if r.ended {
		r.Status = Failed
	}
	return r
}

// Job returns the row's job.
func (r *Row) Job() *Job { return r.job }

// size is about what the row takes, in memory and in a report.
func (r *Row) size() int64 {
	size := rowOverhead + len(r.NodeID) + len(r.Name) + r.Result.Size
	if r.Error != nil {
		size += len(r.Error.Code) + len(r.Error.Message)
	}
	return int64(size)
}

// replaced reports whether this is the first row of a job that has fanned out. It needs table.mu.
func (r *Row) replaced() bool { return r == &r.job.first && r.job.isFleet() }

// Authorized notes where the call goes. Once permit is false, its outcome is withheld. permit must not block.
func (r *Row) Authorized(target Target, permit func() bool) {
	defer r.job.lock()()
	r.Target, r.permit = target, permit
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

// Patient reports whether the row's caller has a handle or a task, and so need not wait on a connection. A
// cancel of the job is no departure of its client either.
func (r *Row) Patient() bool {
	defer r.job.lock()()
	j := r.job
	departed := j.connection != nil && j.connection.Err() != nil
	return !departed && (j.Kind != "" || j.Cancelled)
}

// SetExtra replaces the stored params of the job's own call, before that is sent.
func (r *Row) SetExtra(extra mcp.Raw) {
	j := r.job
	defer j.lock()()
	if j.isFleet() || j.Call.Tool == "" { // the rows share one call, or it is never stored
		return
	}
	if j.id != "" {
		j.table.resize(j, int64(len(extra)-len(j.Call.Extra)))
	}
	j.Call.Extra, j.storage.inputChanged = extra, true
}

// AnswerInResponse reports whether the first response will carry the outcome. If so, the job becomes no task now.
func (r *Row) AnswerInResponse() bool {
	defer r.job.lock()()
	r.job.Client.Tasks = NeverTask
	return r.job.Kind == ""
}

// Sending implements fleet.Recorder. sent is nil for a target that cannot keep a call.
func (r *Row) Sending(sent fleet.SentCall) error {
	j := r.job
	j.table.mu.Lock()
	if r.Claim != nil {
		j.storage.superseded = append(j.storage.superseded, r.sent)
	}
	r.Rounds++
	r.sent, r.Claim, r.progress = sent, nil, nil
	recorded := j.storage.recorded
	if recorded {
		r.keep()
	}
	j.table.mu.Unlock()
	if !recorded {
		return nil
	}
	if j.save(); j.isStale() {
		return fault.New(fault.Unavailable, "The broker cannot write to its disk, so the call was not sent.")
	}
	return nil
}

// Followed implements fleet.Recorder.
func (r *Row) Followed() bool { return r.job.followers.Load() > 0 }

// keep has the node keep the row's call, and the row stored with the next write. It needs table.mu.
func (r *Row) keep() {
	if r.sent != nil && r.Claim == nil && r.Status == "" {
		if claim, kept := r.sent.Keep(); kept {
			r.Claim = &claim
		}
	}
	r.job.markChanged(r)
}

// Resend prepares a call that never arrived to be sent anew. It fails if what was sent is not stored.
func (r *Row) Resend() error {
	defer r.job.lock()()
	if r.Rounds > 1 {
		return errAnswersLost
	}
	if r.Rounds = 0; r.job.Call.Private {
		return errArgumentsLost
	}
	return nil
}

// End takes the outcome of the row's call, and returns the error for a caller that still waits. gone says that the
// client has left without cancelling. done is false if the call goes on, here or in the next broker process.
func (r *Row) End(result mcp.Object, err error, gone bool) (done bool, _ error) {
	j := r.job
	t := j.table
	t.mu.Lock()
	switch away := errors.Is(err, fleet.ErrAway); {
	case r.replaced():
		t.mu.Unlock()
		return true, err
	case r.outlivesStop(err):
		j.suspend()
		if r.Rounds > 0 {
			err = errAway(j.id, r.Name, "the broker stopped")
		}
		t.mu.Unlock()
		return false, err
	case away && !t.stopping:
		t.mu.Unlock()
		return false, r.awaitNode()
	case away:
		err = errRestarted
	case gone && j.Call.Tool != "":
		j.unattended = true
		_ = j.record() // over its quota, the outcome is lost
	}
	if j.id == "" {
		r.ended, j.running = true, 0
		j.finish()
		t.mu.Unlock()
		return true, err
	}
	t.mu.Unlock()
	j.end([]*Row{r}, result, err)
	return true, err
}

// outlivesStop reports whether err only says that the broker is stopping, and its next process can go on. The first
// response still waits for a call that has not begun, and gets the error. It needs table.mu.
func (r *Row) outlivesStop(err error) bool {
	j := r.job
	if err == nil || !j.table.stopping || !j.storage.onDisk() || j.Cancelled {
		return false
	}
	if r.Rounds > 0 {
		return r.Claim != nil && (errors.Is(err, errStopping) || errors.Is(err, fleet.ErrAway))
	}
	return (j.Kind != "" || j.isFleet()) && !j.Call.Private
}

// suspend needs table.mu.
func (j *Job) suspend() {
	j.suspended++
	j.changed.Broadcast()
}

// nodeAway is a row's progress from the end of its link's grace.
var nodeAway = &Progress{Message: "The node is offline. If it still has the call when it returns, it delivers."}

// awaitNode has the table wait for a call whose node cannot be reached, and returns what its caller is told.
func (r *Row) awaitNode() error {
	j := r.job
	unlock := j.lock()
	r.progress = nodeAway
	told, isFleet := errAway(j.id, r.Name, linkLost), j.isFleet()
	unlock()
	if !isFleet {
		j.giveHandle()
	}
	j.start(r)
	return told
}

// latestProgress needs table.mu.
func (r *Row) latestProgress() *Progress {
	if r.progress == nodeAway && r.job.table.isOnline(r.NodeID) {
		return nil
	}
	return r.progress
}

const linkLost = "its link was lost and has not returned"

func errAway(id, node, why string) error {
	return fault.New(fault.OutcomeUnknown, "The call went to the node %q, but %s. It may still be running there. "+
		"Do not repeat it: fleet_result with the handle %s gets its result.", node, why, id)
}

// end gives rows one outcome, stores it, and then shows it.
func (j *Job) end(rows []*Row, result mcp.Object, err error) {
	t := j.table
	outcome := rowState{Status: Failed}
	var raw mcp.Raw
	if refusal, refused := errors.AsType[*mcp.Error](err); refused {
		raw, outcome.Refused, outcome.Error = refusal.JSON(), true, fault.New(fault.Failed, "%s", refusal.Error())
	} else if err != nil {
		outcome.Error = fault.Public(t.ctx, err)
	} else if raw = result.JSON(); !result.Flag("isError") {
		outcome.Status = Succeeded
	}
	t.mu.Lock()
	for _, r := range rows {
		r.setOutcome(outcome, raw)
	}
	t.mu.Unlock()
	j.save()

	t.mu.Lock()
	for _, r := range rows {
		r.ended, r.progress = true, nil
	}
	j.running -= len(rows)
	j.updated = time.Now()
	unattended := j.running == 0 && (j.Kind != "" || j.unattended && j.followers.Load() == 0)
	if j.running == 0 {
		j.finish()
	} else {
		j.changed.Broadcast()
	}
	t.mu.Unlock()
	if unattended {
		s := j.State()
		call := event.Call{ID: s.Handle, Credential: s.Who, Tool: s.Tool, Node: s.Node}
		t.opts.Events.Publish(event.JobFinished(call, string(s.Failure)))
	}
}

// setOutcome needs table.mu.
func (r *Row) setOutcome(outcome rowState, raw mcp.Raw) {
	j := r.job
	t := j.table
	limit := maxError
	if j.isFleet() {
		if limit = maxFleetError; outcome.Refused {
			raw, outcome.Refused = nil, false
		}
	}
	size := int64(len(raw))
	if tooLarge := t.checkResult(j, size); tooLarge != nil {
		raw, outcome = nil, rowState{Status: Failed, Error: tooLarge}
	}
	before := r.size()
	r.Status, r.Refused, r.result, r.Result = outcome.Status, outcome.Refused, raw, location{Size: len(raw)}
	if failure := outcome.Error; failure != nil {
		r.Error = &fault.Error{
			Code: fault.Code(catalog.Clip(string(failure.Code), limit)), Message: catalog.Clip(failure.Message, limit),
		}
	}
	if r.Claim != nil {
		j.storage.superseded = append(j.storage.superseded, r.sent)
	}
	r.sent, r.Claim = nil, nil
	j.outcomes++
	j.resultSize += int64(len(raw))
	t.resize(j, r.size()-before)
	j.markChanged(r)
}

// Notify implements wire.Notify for the row's call.
func (r *Row) Notify(method string, params mcp.Raw) {
	j := r.job
	switch method {
	case wire.TaskStarted:
		unlock := j.lock()
		takesTask := j.Client.Tasks == TaskIfLong && !j.isFleet()
		unlock()
		if takesTask {
			_ = j.recordRunning() // over its quota, the call is answered plainly
		}
	case mcp.Progress:
		progress := parseProgress(params)
		unlock := j.lock()
		r.progress, j.updated = progress, time.Now()
		unlock()
		fallthrough
	case mcp.LogMessage:
		if r == &j.first { // a fleet call's client hears only how many rows have ended
			j.post(Event{Method: method, Params: params})
		}
	}
}
