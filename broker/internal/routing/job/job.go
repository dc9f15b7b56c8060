// Package job runs the calls of a fleet_call side by side, and keeps their results for its handle.
package job

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/broker/internal/platform/signal"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fair"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

const (
	maxParallel = 64 // calls of one job
	maxRowError = 500
	rowOverhead = 200 // bytes
)

// The states of a row.
const (
	Succeeded = "ok"
	Failed    = "error"
	Running   = "running"
)

var (
	errCancelled = fault.New(fault.Cancelled, "The call was cancelled by its handle. It may have run in part.")
	errWithheld  = fault.New(fault.Forbidden,
		"The credential no longer allows this call, so its outcome is withheld. The call may have run.")
)

// Row is the call on one node. A row that has Failed before its job starts is not run.
type Row struct {
	NodeID string       `json:"node_id,omitempty"`
	Name   string       `json:"name,omitempty"`
	Status string       `json:"status"`
	Result mcp.Raw      `json:"result,omitempty"`
	Error  *fault.Error `json:"error,omitempty"`

	// Node is nil for a plugin's tool.
	Node *fleet.Node `json:"-"`
	// Permit is set while the call runs, if it was authorized. Once it is false, the outcome is withheld.
	Permit call.Permit `json:"-"`
}

// size is about what the row takes, in memory and in a report.
func (r *Row) size() int64 {
	size := rowOverhead + len(r.NodeID) + len(r.Name) + len(r.Result)
	if r.Error != nil {
		size += len(r.Error.Code) + len(r.Error.Message)
	}
	return int64(size)
}

// Func makes one row's call, and reserves the result's memory in reserved.
type Func func(ctx context.Context, row *Row, reserved *memory.Reservation) (mcp.Object, error)

// Job is one fleet_call.
type Job struct {
	Handle, Tool string

	table   *Table
	owner   string
	cancel  context.CancelCauseFunc
	changed signal.Signal

	// Guarded by table.mu.
	rows       []*Row
	running    int
	size       int64 // of the rows
	resultSize int64 // of the results in them
	ended      time.Time
}

func (j *Job) run(ctx context.Context, rows []*Row, run Func) {
	var calls errgroup.Group
	calls.SetLimit(maxParallel)
	for _, row := range rows {
		if ctx.Err() != nil {
			j.finish(row, nil, call.ErrNotStarted)
			continue
		}
		calls.Go(func() error {
			var reserved memory.Reservation
			defer reserved.Release()
			result, err := run(ctx, row, &reserved)
			j.finish(row, result, err)
			return nil
		})
	}
	_ = calls.Wait() // each failure is in its row
}

func (j *Job) finish(row *Row, result mcp.Object, err error) {
	if refusal, refused := errors.AsType[*mcp.Error](err); refused {
		err = fault.New("FAILED", "%s", refusal.Error())
	}
	raw := result.JSON()
	size := int64(len(raw))
	t := j.table
	defer j.changed.Broadcast()
	t.mu.Lock()
	defer t.mu.Unlock()
	if err == nil && (j.resultSize+size > t.maxResults || !t.evictFor(j.owner, 0, size)) {
		err = fault.New(fault.ResultTooLarge, "The call ran, but its result does not fit: "+
			"those of one fleet call may have %d bytes together. Call the tool by itself.", t.maxResults)
	}
	before := row.size()
	row.Status = Failed
	if err != nil {
		failure := fault.Public(t.ctx, err)
		code := fault.Code(catalog.Clip(string(failure.Code), maxRowError))
		row.Error = &fault.Error{Code: code, Message: catalog.Clip(failure.Message, maxRowError)}
	} else {
		row.Result = raw
		j.resultSize += size
		if !result.Flag("isError") {
			row.Status = Succeeded
		}
	}
	j.size += row.size() - before
	t.sizes.Add(j.owner, row.size()-before)
	j.running--
	j.ended = time.Now()
}

// Wait returns when the job or ctx has ended. progress may be nil.
func (j *Job) Wait(ctx context.Context, progress func(params mcp.Raw)) {
	for ctx.Err() == nil {
		changed := j.changed.Next()
		j.table.mu.Lock()
		running := j.running
		j.table.mu.Unlock()
		if running == 0 {
			return
		}
		if progress != nil {
			progress(mcp.Encode(map[string]int{"progress": len(j.rows) - running, "total": len(j.rows)}))
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
}

// Size is about the size of the Rows as JSON.
func (j *Job) Size() int64 {
	j.table.mu.Lock()
	defer j.table.mu.Unlock()
	return j.size
}

// Rows returns the rows as their caller may see them now.
func (j *Job) Rows() []Row {
	j.table.mu.Lock()
	defer j.table.mu.Unlock()
	rows := make([]Row, len(j.rows))
	for i, r := range j.rows {
		rows[i] = Row{NodeID: r.NodeID, Name: r.Name, Status: r.Status, Result: r.Result, Error: r.Error}
		if r.Status != Running && r.Permit != nil && !r.Permit() {
			rows[i] = Row{NodeID: r.NodeID, Name: r.Name, Status: Failed, Error: errWithheld}
		}
	}
	return rows
}

// Cancel stops the calls that still run.
func (j *Job) Cancel() { j.cancel(errCancelled) }

// Discard cancels a job whose handle nobody has, and forgets it once its calls have ended.
func (j *Job) Discard() {
	j.Cancel()
	j.Wait(context.Background(), nil)
	j.table.mu.Lock()
	defer j.table.mu.Unlock()
	j.table.forget(func(other *Job) bool { return other == j })
}

// Retention is how long a job is kept after its last call has ended.
const Retention = time.Hour

// The limits for one credential.
const (
	maxRunning = 32
	maxKept    = 256
)

// Table holds the jobs that run, and those whose results wait for their handle.
type Table struct {
	maxResults int64 // bytes of one job's results
	maxSize    int64 // bytes that are held for one credential
	ctx        context.Context
	stop       context.CancelCauseFunc
	workers    sync.WaitGroup
	sweeping   sync.Once

	mu     sync.Mutex
	jobs   []*Job     // the oldest first
	counts fair.Usage // of jobs, by credential
	sizes  fair.Usage // of their arguments and rows
}

// NewTable returns a Table whose reports fit in maxResult bytes. It must be closed.
func NewTable(ctx context.Context, maxResult, maxSize int64) *Table {
	ctx, stop := context.WithCancelCause(ctx)
	// A report holds each row twice, once as escaped text.
	return &Table{maxResults: maxResult / 4, maxSize: maxSize, ctx: ctx, stop: stop}
}

// Close cancels the jobs that run, and waits for them.
func (t *Table) Close() {
	t.mu.Lock()
	t.stop(fault.New(fault.Unavailable, "The broker is stopping. The call may have run."))
	t.mu.Unlock()
	t.workers.Wait()
}

// Start runs the rows' calls for the credential owner. argsSize is the size of the arguments that they share.
func (t *Table) Start(ctx context.Context, owner, tool string, argsSize int64, rows []*Row, run Func) (*Job, error) {
	j := &Job{Handle: authn.NewID("job_"), Tool: tool, table: t, owner: owner, rows: rows, ended: time.Now()}
	// Offline nodes go last, since each may hold its slot until its call gives up.
	var online, offline []*Row
	for _, row := range rows {
		j.size += row.size()
		switch {
		case row.Status == Failed:
			continue
		case row.Node == nil || row.Node.Link.Status().Online:
			online = append(online, row)
		default:
			offline = append(offline, row)
		}
		row.Status = Running
		j.running++
	}

	t.mu.Lock()
	defer t.mu.Unlock()
	if t.ctx.Err() != nil {
		return nil, context.Cause(t.ctx)
	}
	running := 0
	for _, other := range t.jobs {
		if other.owner == owner && other.running > 0 {
			running++
		}
	}
	if running >= maxRunning || !t.evictFor(owner, 1, argsSize+j.size) {
		return nil, fault.New(fault.RateLimited, "Too many fleet calls are running; one caller may have %d. "+
			"Nothing was run. Wait for one, or cancel it with %s.", maxRunning, toolset.ResultTool)
	}
	t.jobs = append(t.jobs, j)
	t.counts.Add(owner, 1)
	t.sizes.Add(owner, argsSize+j.size)
	t.sweeping.Do(func() { t.workers.Go(t.sweep) })

	// The job outlives the request, but keeps its values, such as how deep plugins have called each other.
	ctx, j.cancel = context.WithCancelCause(context.WithoutCancel(ctx))
	detach := context.AfterFunc(t.ctx, func() { j.cancel(context.Cause(t.ctx)) })
	t.workers.Go(func() {
		defer j.cancel(nil)
		defer detach()
		j.run(ctx, append(online, offline...), run)
		t.mu.Lock()
		defer t.mu.Unlock()
		t.sizes.Release(owner, argsSize)
	})
	return j, nil
}

// Find returns nil for another credential's job too.
func (t *Table) Find(owner, handle string) *Job {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.forget(expired)
	if at := slices.IndexFunc(t.jobs, func(j *Job) bool { return j.Handle == handle && j.owner == owner }); at >= 0 {
		return t.jobs[at]
	}
	return nil
}

// sweep frees old results also when no further job comes.
func (t *Table) sweep() {
	for clock.Sleep(t.ctx, time.Minute) {
		t.mu.Lock()
		t.forget(expired)
		t.mu.Unlock()
	}
}

func expired(j *Job) bool { return time.Since(j.ended) > Retention }

// forget drops the ended jobs that unwanted picks, looking at the oldest first. It needs t.mu.
func (t *Table) forget(unwanted func(*Job) bool) {
	t.jobs = slices.DeleteFunc(t.jobs, func(j *Job) bool {
		if j.running > 0 || !unwanted(j) {
			return false
		}
		t.counts.Release(j.owner, 1)
		t.sizes.Release(j.owner, j.size)
		return true
	})
}

// evictFor forgets the credential's own ended jobs, and no other's, until it may have this much more. It needs t.mu.
func (t *Table) evictFor(owner string, count, size int64) bool {
	fits := func() bool {
		return (count == 0 || t.counts.Allows(maxKept, owner, count)) && t.sizes.Allows(t.maxSize, owner, size)
	}
	t.forget(expired)
	t.forget(func(j *Job) bool { return j.owner == owner && !fits() })
	return fits()
}
