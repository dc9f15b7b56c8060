package tools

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
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fair"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

const (
	// sideBySide is how many of a job's calls run at once.
	sideBySide = 64
	// One credential may have runningJobs that run, and keptJobs in all.
	runningJobs, keptJobs        = 32, 256
	jobMemory                    = time.Hour
	maxRowError                  = 500
	succeeded, failed, isRunning = "ok", "error", "running"
)

var (
	errJobCancelled  = fault.New(fault.Cancelled, "The call was cancelled by its handle. It may have run in part.")
	errBeforeItsTurn = fault.New(fault.Cancelled, "The call was cancelled before its turn. It did not run.")
)

// row is the call on one node.
type row struct {
	NodeID string       `json:"node_id,omitempty"`
	Name   string       `json:"name,omitempty"`
	Status string       `json:"status"`
	Result mcp.Raw      `json:"result,omitempty"`
	Error  *fault.Error `json:"error,omitempty"`

	node   *fleet.Node
	permit permit // set before its call ends, if that was allowed
}

// size is about what the row takes, in memory and in an answer.
func (r *row) size() int64 {
	const fixed = 200
	size := fixed + len(r.NodeID) + len(r.Name) + len(r.Result)
	if r.Error != nil {
		size += len(r.Error.Code) + len(r.Error.Message)
	}
	return int64(size)
}

// job is one fleet_call.
type job struct {
	table               *jobs
	handle, owner, tool string
	cancel              context.CancelCauseFunc
	changed             signal.Signal

	// Guarded by table.mu.
	rows []*row
	left int
	// size is that of its rows, and results that of the results in them.
	size, results int64
	ended         time.Time
}

// jobs holds the fleet calls that run, and those whose results wait for their handle.
type jobs struct {
	// maxResults bounds the results of one job, and maxSize all that is held for one credential.
	maxResults, maxSize int64
	ctx                 context.Context
	stop                context.CancelCauseFunc
	workers             sync.WaitGroup
	sweeping            sync.Once

	mu  sync.Mutex
	all []*job // the oldest first
	// counts has the jobs of each credential, and sizes the bytes of their arguments and rows.
	counts, sizes fair.Usage
}

func newJobs(ctx context.Context, maxResult, maxSize int64) *jobs {
	// An answer holds each row twice, once as escaped text.
	t := &jobs{maxResults: maxResult / 4, maxSize: maxSize}
	t.ctx, t.stop = context.WithCancelCause(ctx)
	return t
}

func (t *jobs) close() {
	t.mu.Lock()
	t.stop(fault.New(fault.Unavailable, "The broker is stopping. The call may have run."))
	t.mu.Unlock()
	t.workers.Wait()
}

// sweep frees old results also when no further fleet call comes.
func (t *jobs) sweep() {
	for clock.Sleep(t.ctx, time.Minute) {
		t.mu.Lock()
		t.forgetOld()
		t.mu.Unlock()
	}
}

// forget drops the ended jobs that unwanted picks, looking at the oldest first. It needs t.mu, as do the next two.
func (t *jobs) forget(unwanted func(*job) bool) {
	t.all = slices.DeleteFunc(t.all, func(j *job) bool {
		if j.left > 0 || !unwanted(j) {
			return false
		}
		t.counts.Release(j.owner, 1)
		t.sizes.Release(j.owner, j.size)
		return true
	})
}

func (t *jobs) forgetOld() {
	t.forget(func(j *job) bool { return time.Since(j.ended) > jobMemory })
}

// makeRoom forgets the credential's own ended jobs, and no other's, until it may have this much more.
func (t *jobs) makeRoom(credential string, count, size int64) bool {
	fits := func() bool {
		return (count == 0 || t.counts.Allows(keptJobs, credential, count)) &&
			t.sizes.Allows(t.maxSize, credential, size)
	}
	t.forgetOld()
	t.forget(func(j *job) bool { return j.owner == credential && !fits() })
	return fits()
}

func (t *jobs) releaseArguments(j *job, size int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.sizes.Release(j.owner, size)
}

func (t *jobs) start(
	ctx context.Context, caller *authn.Principal, tool string, size int, rows []*row,
	run func(context.Context, *row, *memory.Reservation) (mcp.Object, error),
) (*job, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	running := 0
	for _, other := range t.all {
		if other.owner == caller.ID && other.left > 0 {
			running++
		}
	}
	if t.ctx.Err() != nil {
		return nil, context.Cause(t.ctx)
	}
	var rowsSize int64
	for _, r := range rows {
		rowsSize += r.size()
	}
	if running >= runningJobs || !t.makeRoom(caller.ID, 1, int64(size)+rowsSize) {
		return nil, fault.New(fault.RateLimited,
			"Too many fleet calls are running; one caller may have %d. Nothing was run. "+
				"Wait for one, or cancel it with %s.", runningJobs, resultTool)
	}
	t.sweeping.Do(func() { t.workers.Go(t.sweep) })
	// The job outlives the request, but keeps its values, such as how deep plugins have called each other.
	ctx, cancel := context.WithCancelCause(context.WithoutCancel(ctx))
	detach := context.AfterFunc(t.ctx, func() { cancel(context.Cause(t.ctx)) })
	j := &job{
		table: t, handle: authn.NewID("job_"), owner: caller.ID, tool: tool, cancel: cancel, rows: rows, size: rowsSize,
	}
	// Nodes that are away go last, since each may hold its place until its call gives up.
	var here, away []*row
	for _, r := range rows {
		switch {
		case r.Status == failed:
			continue
		case r.node == nil || r.node.Link.Status().Online:
			here = append(here, r)
		default:
			away = append(away, r)
		}
		r.Status = isRunning
	}
	j.left, j.ended, t.all = len(here)+len(away), time.Now(), append(t.all, j)
	t.counts.Add(j.owner, 1)
	t.sizes.Add(j.owner, int64(size)+rowsSize)
	t.workers.Go(func() {
		defer cancel(nil)
		defer detach()
		defer t.releaseArguments(j, int64(size))
		var calls errgroup.Group
		calls.SetLimit(sideBySide)
		for _, r := range append(here, away...) {
			if ctx.Err() != nil {
				j.finish(r, nil, errBeforeItsTurn)
				continue
			}
			calls.Go(func() error {
				var room memory.Reservation
				defer room.Release()
				result, err := run(ctx, r, &room)
				j.finish(r, result, err)
				return nil
			})
		}
		_ = calls.Wait() // each failure is in its row
	})
	return j, nil
}

func (j *job) finish(r *row, result mcp.Object, err error) {
	var raw mcp.Raw
	if refused, isRefusal := errors.AsType[*mcp.Error](err); isRefusal {
		err = fault.New("FAILED", "%s", refused.Error())
	} else if err == nil {
		raw = result.JSON()
	}
	t, size := j.table, int64(len(raw))
	defer j.changed.Broadcast()
	t.mu.Lock()
	defer t.mu.Unlock()
	if err == nil && (j.results+size > t.maxResults || !t.makeRoom(j.owner, 0, size)) {
		err = fault.New(fault.ResultTooLarge,
			"The call ran, but its result does not fit: those of one fleet call may have %d bytes together. "+
				"Call the tool by itself.", t.maxResults)
	}
	before := r.size()
	r.Status = failed
	if err != nil {
		failure := fault.Public(t.ctx, err)
		r.Error = &fault.Error{
			Code:    fault.Code(catalog.Clip(string(failure.Code), maxRowError)),
			Message: catalog.Clip(failure.Message, maxRowError),
		}
	} else {
		r.Result, j.results = raw, j.results+size
		if !result.Flag("isError") {
			r.Status = succeeded
		}
	}
	j.size += r.size() - before
	t.sizes.Add(j.owner, r.size()-before)
	j.left, j.ended = j.left-1, time.Now()
}

// wait returns when the job has ended, or after timeout.
func (j *job) wait(ctx context.Context, timeout time.Duration, progress func(mcp.Raw)) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	for ctx.Err() == nil {
		changed := j.changed.Next()
		j.table.mu.Lock()
		left := j.left
		j.table.mu.Unlock()
		if left == 0 {
			return
		}
		if progress != nil {
			progress(mcp.Encode(map[string]int{"progress": len(j.rows) - left, "total": len(j.rows)}))
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
}

// answerSize is about that of a report, which has each row twice, and once escaped.
func (j *job) answerSize() int64 {
	j.table.mu.Lock()
	defer j.table.mu.Unlock()
	return 3 * j.size
}

// report returns the tool's result. It has a handle if calls still run, or if one was given before.
func (j *job) report(handedOut bool) (result mcp.Raw, done bool) {
	j.table.mu.Lock()
	rows, counts := make([]row, len(j.rows)), map[string]int{succeeded: 0, failed: 0, isRunning: 0}
	for i, r := range j.rows {
		rows[i] = r.visible()
		counts[rows[i].Status]++
	}
	j.table.mu.Unlock()
	answer := map[string]any{"tool": j.tool, "results": rows, "counts": counts, "done": counts[isRunning] == 0}
	done = counts[isRunning] == 0
	if handedOut || !done {
		answer["handle"] = j.handle
	}
	if !done {
		answer["note"] = "Some calls are still running. Pass the handle to " + resultTool +
			" to wait for them, or to cancel them."
	}
	return mcp.StructuredResult(mcp.Encode(answer)), done
}

// find returns nil for another caller's job too.
func (t *jobs) find(caller *authn.Principal, handle string) *job {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.forgetOld()
	if at := slices.IndexFunc(t.all, func(j *job) bool { return j.handle == handle && j.owner == caller.ID }); at >= 0 {
		return t.all[at]
	}
	return nil
}

// drop cancels a job whose handle nobody has, and forgets it once its calls have ended.
func (t *jobs) drop(j *job) {
	j.cancel(errJobCancelled)
	j.wait(context.Background(), maxWait, nil)
	t.mu.Lock()
	defer t.mu.Unlock()
	j.ended = time.Time{}
	t.forgetOld()
}
