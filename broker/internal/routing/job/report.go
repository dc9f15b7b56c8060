package job

import (
	"context"
	"errors"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

// Status is the state of a row or a job.
type Status string

// The states. Only a job is Cancelled.
const (
	Running   Status = "running"
	Succeeded Status = "ok"
	Failed    Status = "error"
	Cancelled Status = "cancelled"
)

// The Report of one result is at most this many bytes larger, and this many levels deeper.
const (
	ReportOverhead = 2 << 10
	ReportDepth    = 4
)

var (
	errWithheld = fault.New(fault.Forbidden,
		"The credential no longer allows this call, so its outcome is withheld. The call may have run.")
	errEvicted = fault.New(fault.ResultLost, "The call ran, but its result is no longer stored.")
)

// shownRow is a row as its caller may see it now.
type shownRow struct {
	NodeID   string       `json:"node_id,omitempty"`
	Name     string       `json:"name,omitempty"`
	Status   Status       `json:"status"`
	Progress *Progress    `json:"progress,omitempty"`
	Result   mcp.Raw      `json:"result,omitempty"`
	Error    *fault.Error `json:"error,omitempty"`

	stored  location
	refused bool
	target  Target
	guards  []string
}

// withheld reports whether the caller's scope has lost the call. It needs table.mu.
func (r *Row) withheld() bool { return r.permit != nil && !r.permit() }

// show needs table.mu.
func (r *Row) show() shownRow {
	shown := shownRow{NodeID: r.NodeID, Name: r.Name}
	switch {
	case !r.ended:
		shown.Status, shown.Progress = Running, r.latestProgress()
	case r.withheld():
		shown.Status, shown.Error = Failed, errWithheld
	default:
		shown.Status, shown.Result, shown.Error = r.Status, r.result, r.Error
		shown.stored, shown.refused, shown.target, shown.guards = r.Result, r.Refused, r.Target, r.Guards
	}
	return shown
}

// Reserve waits for the memory that a response of so many bytes needs.
type Reserve func(size int64) error

// showRows returns the rows with their results, as the guards let the caller see them now.
func (j *Job) showRows(ctx context.Context, reserve Reserve, copies int64) ([]shownRow, error) {
	rows, err := j.loadRows(reserve, copies)
	unlock := j.lock()
	call, runner, limit := j.Call, j.table.runner, j.errorLimit()
	unlock()
	review := runner.Reviewer(ctx, j.caller, call)
	if err != nil || review == nil {
		return rows, err
	}
	for i := range rows {
		r := &rows[i]
		if r.Result == nil || r.target.Tool == "" {
			continue
		}
		switch r.Result, err = review(Stored{r.target, r.Result, r.refused, r.guards}); {
		case err != nil:
			*r = shownRow{NodeID: r.NodeID, Name: r.Name, Status: Failed, Error: fault.Public(ctx, err)}
		case r.refused:
			r.Error = describeRefusal(mcp.ParseError(r.Result), limit)
		}
	}
	return rows, nil
}

// loadRows returns the rows with their results, once it has reserved the memory for so many copies of them.
func (j *Job) loadRows(reserve Reserve, copies int64) ([]shownRow, error) {
	unlock := j.lock()
	rows := make([]shownRow, len(j.allRows()))
	var size int64
	for i, r := range j.allRows() {
		rows[i] = r.show()
		size += r.size()
	}
	unlock()
	if err := reserve(copies * size); err != nil {
		return nil, err
	}
	return rows, j.table.opts.Store.View(context.Background(), func(tx store.Tx) (err error) {
		results := map[int][]byte{} // by entry
		for i, r := range rows {
			at := r.stored
			if at.Entry == 0 {
				continue
			}
			if results[at.Entry] == nil {
				results[at.Entry], err = j.read(tx, entryName(at.Entry)+resultsSuffix)
			}
			switch {
			case errors.Is(err, store.ErrNotFound):
				rows[i], err = shownRow{NodeID: r.NodeID, Name: r.Name, Status: Failed, Error: errEvicted}, nil
			case err != nil:
				return err
			default:
				rows[i].Result = results[at.Entry][at.Offset : at.Offset+at.Size]
			}
		}
		return nil
	})
}

// Report returns the result of fleet_call, or byHandle that of fleet_result. If calls still run, the first gives the
// job its handle.
func (j *Job) Report(ctx context.Context, byHandle bool, reserve Reserve) (mcp.Raw, error) {
	if !byHandle {
		j.keepRunningRows() // the rows may take long to show, and those shown as running must go on
	}
	rows, err := j.showRows(ctx, reserve, 3) // each row is there twice, once escaped
	if err != nil {
		return nil, err
	}
	if !byHandle && rows[0].Status != Running && j.answersPlainly() {
		if rows[0].Error != nil {
			return nil, rows[0].Error
		}
		return rows[0].Result, nil
	}
	counts := map[Status]int{Succeeded: 0, Failed: 0, Running: 0}
	for i, row := range rows {
		counts[row.Status]++
		if row.refused { // its error says as much
			rows[i].Result = nil
		}
	}
	output := map[string]any{"results": rows, "counts": counts, "done": counts[Running] == 0}
	if counts[Running] > 0 {
		if !byHandle && !j.Suspended() { // the client of a suspended job may rather resume its stream
			j.giveHandle()
		}
		if j.isDoomed() {
			return nil, errRestarted
		}
		output["note"] = "Some calls are still running. " +
			"Pass the handle to fleet_result to wait for them, or to cancel them."
	}
	unlock := j.lock()
	if output["tool"] = j.Call.Tool; byHandle || j.Kind != "" || counts[Running] > 0 {
		output["handle"] = j.id
	}
	tooLargeToRepeat := j.resultSize > j.table.opts.MaxResult/4
	unlock()
	if tooLargeToRepeat {
		result := mcp.AsObject(mcp.TextResult("The result is large, so it is only in structuredContent."))
		result.Set("structuredContent", mcp.Encode(output))
		return result.JSON(), nil
	}
	return mcp.StructuredResult(mcp.Encode(output)), nil
}

// answersPlainly reports whether the first response is that of a Single call, and has not promised a handle.
func (j *Job) answersPlainly() bool {
	defer j.lock()()
	return j.Call.Single && j.Kind != Handle
}

// keepRunningRows records a job that is in the table, unless it has ended.
func (j *Job) keepRunningRows() {
	unlock := j.lock()
	if j.running > 0 {
		_ = j.record() // it is in the table, so it fits
	}
	unlock()
	j.save()
}

// Outcome returns what the job's first response would have carried: the result of its call, or a fleet call's Report.
// An error is an *mcp.Error, or one for fault.Public.
func (j *Job) Outcome(ctx context.Context, reserve Reserve) (mcp.Object, error) {
	unlock := j.lock()
	isFleet, id := j.isFleet(), j.id
	unlock()
	if isFleet {
		report, err := j.Report(ctx, false, reserve)
		return mcp.AsObject(report), err
	}
	rows, err := j.showRows(ctx, reserve, 1)
	switch {
	case err != nil:
		return nil, err
	case rows[0].Status == Running:
		return nil, errAway(id, rows[0].Name, linkLost)
	case rows[0].refused:
		return nil, mcp.ParseError(rows[0].Result)
	case rows[0].Error != nil:
		return nil, rows[0].Error
	}
	return mcp.AsObject(rows[0].Result), nil
}
