package job

import (
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

const rowOverhead = 200 // bytes

// Target is where a row's call goes.
type Target struct {
	// NodeID and Name are empty for a central tool.
	NodeID string `json:"node_id,omitempty"`
	Name   string `json:"name,omitempty"`
	// The rest is set once the call is authorized. Server and Tool are the node's own names.
	Server string `json:"server,omitempty"`
	Tool   string `json:"tool,omitempty"`
	// UserID is the node's.
	UserID string `json:"user_id,omitempty"`
	// Level and Permissions are what a plugin was told of the caller.
	Level       authz.Level `json:"level,omitempty"`
	Permissions []string    `json:"permissions,omitempty"`
	// Source is the other end of a copy.
	Source *Target `json:"source,omitempty"`
}

// rowState is what is stored of a row.
type rowState struct {
	Target
	// Rounds counts how often the call was sent: once, and again after each round of questions. At zero it has not run.
	Rounds int `json:"rounds,omitempty"`
	// Claim is set while the node keeps the latest round.
	Claim *fleet.Claim `json:"claim,omitempty"`
	// Unwanted is the Claim of a call that has ended here while its node was away, and may still run there. Only a
	// cluster needs it: a node cancels whatever a single broker's next process does not claim.
	Unwanted *fleet.Claim `json:"unwanted,omitempty"`
	// Status is empty until the call has ended.
	Status Status       `json:"status,omitempty"`
	Error  *fault.Error `json:"error,omitempty"`
	// Refused says that the result is a JSON-RPC error.
	Refused bool     `json:"refused,omitempty"`
	Result  location `json:"result,omitzero"`
	// Guards has the revisions of those that have passed the result.
	Guards []string `json:"guards,omitempty"`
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

// Runnable counts those of the rows for FanOut that have no failure.
func Runnable(rows []*Row) (count int) {
	for _, r := range rows {
		if !r.ended {
			count++
		}
	}
	return count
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

// Guarded notes the revisions of the guards that have passed the result which End is about to get.
func (r *Row) Guarded(revisions []string) {
	if revisions != nil {
		defer r.job.lock()()
		r.Guards = revisions
	}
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
	if r.Rounds == 0 && r.outlivesStop(errStopping) { // the stop might cut it off, so the next process begins it
		j.table.mu.Unlock()
		return errStopping
	}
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
		return fault.New(fault.OutcomeUnknown, "The broker cannot write to its disk, so the call was not sent. "+
			"It is still on record, so a restarted broker may yet run it: check before repeating it.")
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
