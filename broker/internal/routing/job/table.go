package job

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/event"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fair"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/group"
	"github.com/nexusd/nexusd/internal/seal"
)

const (
	// Retention is how long a job is kept after its last call has ended.
	Retention = 24 * time.Hour
	// shortRetention is that of a job which is kept only so that its stream can be resumed.
	shortRetention = 5 * time.Minute
	// maxJobs is the fair limit on the jobs in the table.
	maxJobs    = 1024
	sweepEvery = time.Minute
)

var (
	errStopping = fault.New(fault.Unavailable, "The broker is stopping. The call may have run.")
	errTooMany  = fault.New(fault.RateLimited,
		"This credential has too many long calls running, or too large ones. "+
			"Nothing was run. Wait for one, or cancel it.")
)

// Options are a Table's parts and limits.
type Options struct {
	Store       store.Store
	Cluster     *cluster.Cluster
	Credentials *authn.Registry
	Fleet       *fleet.Fleet
	// Results is the memory for results on their way to other brokers.
	Results *memory.Pool
	// MaxResult bounds a report, and MaxSize is the fair limit on the bytes of arguments, rows and results.
	MaxResult, MaxSize int64
	// RecordAfter is how long a call runs before it is recorded.
	RecordAfter time.Duration
	// ResumeWithin is how long a question waits for a client whose stream has broken.
	ResumeWithin time.Duration
	// Events is told of each job that ends while no request waits for it.
	Events *event.Bus
	Log    zerolog.Logger
}

// Table holds the jobs that have an id.
type Table struct {
	opts    Options
	sealer  seal.Sealer
	runner  Runner
	ctx     context.Context
	stop    context.CancelCauseFunc
	workers group.Group
	wake    chan struct{} // there is something to delete
	// linked is ended by EndQuestions.
	linked context.Context
	unlink context.CancelFunc
	adoption

	mu            sync.Mutex // never held across I/O
	byID          map[string]*Job
	byShare       map[string][]*Job // the oldest first
	counts, sizes fair.Usage
	forgotten     []*Job // those that are still on disk
	stopping      bool
}

// Open returns a Table that must be closed. Start must come before its first job.
func Open(opts Options) *Table {
	t := &Table{
		opts: opts, sealer: opts.Store.Keyring().Sealer("jobs"), wake: make(chan struct{}, 1),
		byID: map[string]*Job{}, byShare: map[string][]*Job{},
		adoption: adoption{claimed: map[string]bool{}, unfinished: make(chan struct{}, 1)},
	}
	t.linked, t.unlink = context.WithCancel(context.Background())
	t.ctx, t.stop = context.WithCancelCause(opts.Log.WithContext(context.Background()))
	return t
}

// Start loads the stored jobs that no other broker has, and goes on with those that had not ended. It must come after
// all credentials are known, and before any node can link.
func (t *Table) Start(runner Runner) error {
	t.runner = runner
	var err error
	if t.opts.Cluster == nil {
		err = t.load(nil)
	} else {
		err = t.join()
	}
	t.workers.Go(t.sweep)
	return err
}

// Go runs a call on a goroutine of the table's, so that its request can be answered before it ends. The call's context
// has the values of ctx.
func (t *Table) Go(ctx context.Context, call func(context.Context)) context.CancelCauseFunc {
	ctx, cancel := t.detach(ctx)
	t.workers.Go(func() {
		defer cancel(nil)
		call(ctx)
	})
	return cancel
}

// detach returns a context that ends with the table, and not with ctx. The values stay, such as how deep plugins have
// called each other.
func (t *Table) detach(ctx context.Context) (context.Context, context.CancelCauseFunc) {
	ctx, cancel := context.WithCancelCause(context.WithoutCancel(ctx))
	stop := context.AfterFunc(t.ctx, func() { cancel(context.Cause(t.ctx)) })
	return ctx, func(cause error) {
		stop()
		cancel(cause)
	}
}

// Drain is for a broker that begins to stop. From now on, a recorded call that its stop cuts off is left to the next
// process.
func (t *Table) Drain() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.stopping = true
}

// EndQuestions is for a stopping broker whose links have closed. No answer could reach its server, so the calls that
// wait for one stop waiting, and so do the requests that wait for another broker's job.
func (t *Table) EndQuestions() { t.unlink() }

// Close cancels the calls that run, and waits for them. The links must be closed first, or nodes would get the cancels.
func (t *Table) Close() {
	t.Drain()
	t.stop(errStopping)
	t.workers.Wait()
	t.deleteForgotten()
}

// add puts a job in the table, unless it is there. It needs t.mu.
func (t *Table) add(j *Job) error {
	if j.id != "" {
		return nil
	}
	size := j.Call.size() + j.first.size()
	if !t.evictFor(j.caller.Share(), 1, size) {
		return errTooMany
	}
	j.id = t.newID()
	_, j.storage.hasOwner = t.opts.Credentials.Lookup(j.Owner)
	t.insert(j, size)
	return nil
}

// insert needs t.mu.
func (t *Table) insert(j *Job, size int64) {
	t.byID[j.id], j.share = j, j.caller.Share()
	t.byShare[j.share] = append(t.byShare[j.share], j)
	t.counts.Add(j.share, 1)
	t.resize(j, size)
}

// resize needs t.mu.
func (t *Table) resize(j *Job, more int64) {
	if j.id != "" && t.byID[j.id] == j {
		j.size += more
		t.sizes.Add(j.share, more)
	}
}

// listed reports whether the job is more than a stream that might be resumed. It needs t.mu.
func (j *Job) listed() bool { return j.storage.recorded && !j.Delivered }

// forget takes an ended job out of the table, and soon off the disk. It needs t.mu.
func (t *Table) forget(j *Job) {
	if t.byID[j.id] != j {
		return
	}
	t.resize(j, -j.size)
	t.counts.Release(j.share, 1)
	delete(t.byID, j.id)
	t.byShare[j.share] = slices.DeleteFunc(t.byShare[j.share], func(other *Job) bool { return other == j })
	if len(t.byShare[j.share]) == 0 {
		delete(t.byShare, j.share)
	}
	if j.storage.recorded {
		t.forgotten = append(t.forgotten, j)
		clock.Wake(t.wake)
	}
}

// expire forgets the jobs that are too old, or whose credential is gone. It needs t.mu.
func (t *Table) expire() {
	for _, j := range t.byID {
		if j.expired() {
			t.forget(j)
		} else if j.running == 0 && time.Since(j.updated) > shortRetention {
			j.events.recent = nil // no quota counts them
		}
	}
}

// expired needs t.mu.
func (j *Job) expired() bool {
	if j.running > 0 {
		return false
	}
	_, valid := j.table.opts.Credentials.Lookup(j.Owner)
	valid = valid && j.caller.Valid() // its permits ask that principal, which enabling its user does not restore
	age := time.Since(j.updated)
	return j.storage.hasOwner && !valid || age > Retention || age > shortRetention && !j.listed()
}

func (t *Table) sweep() {
	ticker := time.NewTicker(sweepEvery)
	defer ticker.Stop()
	for {
		t.deleteForgotten()
		select {
		case <-ticker.C:
			t.mu.Lock()
			t.expire()
			t.mu.Unlock()
		case <-t.wake:
		case <-t.ctx.Done():
			return
		}
	}
}

// Anyone stands for every credential, in Find, Reach and a Query.
const Anyone = "*"

// Find looks among this broker's jobs. It returns nil for another credential's job too.
func (t *Table) Find(owner, id string) *Job {
	t.mu.Lock()
	defer t.mu.Unlock()
	if j := t.byID[id]; j != nil && (owner == Anyone || j.Owner == owner) && !j.expired() {
		return j
	}
	return nil
}

func (t *Table) isStopping() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.stopping
}
