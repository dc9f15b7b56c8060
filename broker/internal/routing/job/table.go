package job

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fair"
	"github.com/nexusd/nexusd/internal/fault"
)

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
