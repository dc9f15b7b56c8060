package job

import (
	"errors"
	"slices"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/event"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

// A fleet call's report may repeat an error thousands of times.
const maxError, maxFleetError = 4_000, 500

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
	if err == nil && !gone && j.deliversFirst(result) {
		j.undelivered, j.Client.Tasks = slices.Clone(result), NeverTask // the response edits its own
		t.mu.Unlock()
		return true, nil
	}
	t.mu.Unlock()
	j.end([]*Row{r}, result, err)
	if err != nil && j.isCutOff() {
		err = errLeftOnRecord(j.id)
	}
	return true, err
}

// maxResent bounds the results that are stored though a stream is about to deliver them.
const maxResent = 4 << 20

// deliversFirst reports whether a result is stored only if the response that waits for it fails. Storing takes several
// times its size in memory, and until then its node keeps it. A stream's small result is stored anyway, since it can be
// lost after a write that has succeeded. It needs table.mu.
func (j *Job) deliversFirst(result mcp.Object) bool {
	size := 0
	for _, member := range result {
		size += len(member.Value)
	}
	resumable := j.Client.RequestID != nil && j.Client.Listener != nil
	return size > 0 && j.background == nil && j.Kind == "" && (!resumable || size > maxResent)
}

// settleUndelivered ends a job that deliversFirst, once its response has.
func (j *Job) settleUndelivered(delivered bool) {
	unlock := j.lock()
	result := j.undelivered
	j.undelivered = nil
	needless := result != nil && delivered && j.followers.Load() == 0
	if needless {
		j.first.setOutcome(rowState{Status: Failed, Error: errEvicted}, nil) // for one who has found it just now
		j.first.ended, j.running = true, 0
		j.finish()
		j.table.forget(j)
	}
	unlock()
	if needless {
		j.save() // which lets its node forget it
	} else if result != nil {
		j.end([]*Row{&j.first}, result, nil)
	}
}

// outlivesStop reports whether err only says that the broker is stopping, and its next process can go on. The first
// response still waits for a call that has not begun, and gets the error. It needs table.mu.
func (r *Row) outlivesStop(err error) bool {
	j := r.job
	if err == nil || !j.table.stopping || !j.storage.survives() || j.Cancelled {
		return false
	}
	if r.Rounds == 0 {
		return (j.Kind != "" || j.isFleet()) && !j.Call.Private
	}
	// A round that found the link gone was not sent. The claim then shows that it never arrived, or brings back the
	// question that it was to answer.
	unsent := fault.Is(err, fault.NodeOffline)
	return r.Claim != nil && (unsent || errors.Is(err, errStopping) || errors.Is(err, fleet.ErrAway))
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

// errLeftOnRecord replaces a failure that could not be stored. "It did not run" would invite a second run.
func errLeftOnRecord(id string) *fault.Error {
	return fault.New(fault.OutcomeUnknown, "This broker has lost its place in the cluster, and another may yet run "+
		"or finish the call. Before repeating it, ask fleet_result for the handle %s.", id)
}

// end gives rows one outcome, stores it, and then shows it.
func (j *Job) end(rows []*Row, result mcp.Object, err error) {
	t := j.table
	outcome := rowState{Status: Failed}
	var raw mcp.Raw
	if refusal, refused := errors.AsType[*mcp.Error](err); refused {
		raw, outcome.Refused, outcome.Error = refusal.JSON(), true, describeRefusal(refusal, maxError)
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
		if raw == nil && j.storage.cutOff {
			r.Error = errLeftOnRecord(j.id)
		}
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
		if s.Kind == "" && s.Failure == fault.NotApproved && s.Counts[Succeeded] == 0 {
			return // nothing ran, and the request can still be allowed
		}
		call := event.CallBy(s.Caller, s.Handle, s.Tool, s.Node)
		t.opts.Events.Publish(event.JobFinished(call, string(s.Failure)))
	}
}

// errorLimit needs table.mu.
func (j *Job) errorLimit() int {
	if j.isFleet() && !j.Call.Single {
		return maxFleetError
	}
	return maxError
}

func describeRefusal(refusal *mcp.Error, limit int) *fault.Error {
	return fault.New(fault.Failed, "%s", catalog.Clip(refusal.Error(), limit))
}

// setOutcome needs table.mu.
func (r *Row) setOutcome(outcome rowState, raw mcp.Raw) {
	j := r.job
	t := j.table
	limit := j.errorLimit()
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
		if t.opts.Cluster != nil && raw == nil && !t.isOnline(r.NodeID) {
			r.Unwanted = r.Claim
		}
	}
	r.sent, r.Claim = nil, nil
	j.outcomes++
	j.resultSize += int64(len(raw))
	t.resize(j, r.size()-before)
	j.markChanged(r)
}

// finish is for when the last row has its outcome. It needs table.mu.
func (j *Job) finish() {
	if j.timer != nil {
		j.timer.Stop()
	}
	if j.cancelBackground != nil {
		j.cancelBackground(nil)
	}
	j.table.resize(j, -j.Call.size())
	j.Call.Input, j.cancelFirst = Input{}, nil
	j.changed.Broadcast()
}
