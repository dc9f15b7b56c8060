// Package build keeps a source's vectors up with its changes, in storage and in memory.
package build

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/plugins/vector/internal/endpoint"
	"github.com/nexusd/nexusd/plugins/vector/internal/flat"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/vectors"
	"github.com/nexusd/nexusd/sdk/wakeup"
)

const (
	pollInterval = 500 * time.Millisecond
	// maxPrefix is the length of the longest ID.
	maxPrefix       = 400
	maxRefusedShown = 20

	reasonWorking = "Changes are being embedded."
	reasonStopped = "The vector plugin is restarting."
)

// Builder follows one source, with one endpoint.
type Builder struct {
	// Index has the items that are embedded so far.
	Index flat.Index

	source       string
	client       *endpoint.Client
	maxBatchSize int
	// posted is written only by Run. Others wake it to check the source, since only background work may read changes.
	posted atomic.Pointer[snapshot]
	wake   wakeup.Signal
	// keepingOld is set while storage holds the vectors of other settings.
	keepingOld atomic.Bool
	// indexed is set while Index has all that is stored.
	indexed atomic.Bool

	// The rest belongs to Run.
	store         store
	queue         []change // those after the cursor that have been read
	total         int
	batchSize     int
	failures      int
	unsaved       map[string][]float32
	deletionsRead uint64 // how far applyDeletionsEarly has read
	logged        string
}

// New does nothing until Run.
func New(source string, client *endpoint.Client, batchSize int) *Builder {
	b := &Builder{
		source: source, client: client, wake: wakeup.New(),
		maxBatchSize: batchSize, batchSize: batchSize, unsaved: map[string][]float32{},
	}
	b.store = store{keys: keyspace(source), space: digest(client.Space()...), index: &b.Index}
	b.posted.Store(&snapshot{checked: wakeup.New()})
	b.announce("The stored vectors are being loaded.")
	return b
}

// Run works until ctx ends. After a failure it reports that in Progress, and retries.
func (b *Builder) Run(ctx context.Context) {
	defer b.announce(reasonStopped)
	retry := endpoint.NewBackoff()
	for ctx.Err() == nil {
		idle, err := b.step(ctx)
		if err == nil {
			retry.Reset()
		} else {
			b.queue = nil // the item that failed may have changed by now
		}
		if idle {
			b.wake.WaitFor(ctx, pollInterval)
		} else if err != nil {
			wakeup.Sleep(ctx, retry.After(err))
		}
	}
}

// step looks for work and does one batch of it, so that a rebuild never waits long.
func (b *Builder) step(ctx context.Context) (idle bool, err error) {
	last := b.posted.Load()
	b.posted.Store(&snapshot{last.Progress, last.idle, wakeup.New()})
	err = b.refresh(ctx)
	idle = err == nil && len(b.queue) == 0 || sdk.Code(err) == codeSourceSilent
	if idle || err != nil {
		b.report(ctx, idle, err)
		close(last.checked)
		return idle, err
	}
	b.post(b.counts().building(reasonWorking), false)
	close(last.checked)
	err = b.advance(ctx)
	b.report(ctx, false, err)
	return false, err
}

// refresh checks that the vectors in memory are still valid, and reads the source's changes.
func (b *Builder) refresh(ctx context.Context) error {
	if !b.store.loaded {
		b.queue = nil
		b.indexed.Store(false)
		if err := b.load(ctx); err != nil {
			return err
		}
		b.indexed.Store(true)
		b.total = len(b.store.records) // until the source says
	}
	if b.client.Outdates(b.store.generation.Dimension) {
		b.restart(sdk.Message(errDimensionChanged))
		if err := b.store.startGeneration(ctx); err != nil {
			return err
		}
	}
	if err := b.takeRebuilds(ctx); err != nil {
		return err
	}
	if err := b.fill(ctx); err != nil {
		return err
	}
	return b.store.sweep(ctx, b.queue)
}

// load discards the vectors of other settings only after the new settings have worked once, so a typo loses nothing.
func (b *Builder) load(ctx context.Context) error {
	if err := b.store.load(ctx); !errors.Is(err, errOtherSpace) {
		return err
	}
	b.keepingOld.Store(true)
	b.announce("The model has yet to answer.")
	if _, err := b.client.Probe(ctx); err != nil {
		return err
	}
	b.keepingOld.Store(false)
	b.announce("The settings have changed, so everything is embedded again.")
	return b.store.startGeneration(ctx)
}

func (b *Builder) restart(reason string) {
	b.announce(reason)
	b.queue, b.deletionsRead = nil, 0
	clear(b.unsaved)
}

func (b *Builder) advance(ctx context.Context) error {
	err := b.commitFinished(ctx) // deletions need no endpoint
	if err == nil {
		err = b.embedBatch(ctx)
	}
	if err == nil {
		err = b.commitFinished(ctx)
	}
	if sdk.Code(err) == sdk.QuotaExceeded {
		return cmp.Or(b.applyDeletionsEarly(ctx), err)
	}
	return err
}

func (b *Builder) commitFinished(ctx context.Context) error {
	ready, _ := commitSize(b.queue)
	count := 0
	for count < ready && b.store.complete(b.queue[count].record) {
		count++
	}
	if count == 0 {
		return nil
	}
	if err := b.store.commit(ctx, b.queue[:count]); err != nil {
		return err
	}
	b.queue = slices.Delete(b.queue, 0, count)
	return nil
}

// MayHave is false if it is certain that no embedded item's ID starts with prefix.
func (b *Builder) MayHave(prefix string) bool { return !b.indexed.Load() || b.Index.Has(prefix) }

// RequestRebuild puts on record, as ctx's caller, that the items under prefix are
// to be embedded again. Whichever process runs next finds it there.
func (b *Builder) RequestRebuild(ctx context.Context, prefix string) error {
	if len(prefix) > maxPrefix {
		return sdk.Invalidf("The prefix has %d bytes, and no ID has more than %d.", len(prefix), maxPrefix)
	}
	_, err := sdk.Apply(ctx, sdk.Put(keyspace(b.source).rebuilds()+digest(prefix), []byte(prefix)))
	return err
}

func (b *Builder) takeRebuilds(ctx context.Context) error {
	for request, err := range sdk.Scan(ctx, sdk.Range{Prefix: b.store.keys.rebuilds()}) {
		if err != nil {
			return err
		}
		b.restart("A rebuild is starting.")
		if err := b.store.discard(ctx, string(request.Value)); err != nil {
			return err
		}
		// The same request, made again meanwhile, is met too: nothing has been embedded since.
		if err := b.store.apply(ctx, sdk.Delete(request.Key)); err != nil {
			return err
		}
	}
	return nil
}

// Progress is a source's status, and what only the owner is told.
type Progress struct {
	vectors.Status
	// Stalled is set while waiting is of no use: the source is stopped, or storage is full.
	Stalled bool `json:"stalled,omitempty"`
	// Refused counts the items with a section that the endpoint would not take. Items leaves them out.
	Refused    int      `json:"refused"`
	RefusedIDs []string `json:"refused_ids,omitempty"`
}

func (p Progress) building(reason string) Progress {
	p.State, p.Reason = vectors.Building, reason
	return p
}

// snapshot is what Run last posted. It never changes.
type snapshot struct {
	Progress
	idle    bool
	checked wakeup.Signal // closed when the next check to begin has been posted
}

func (b *Builder) post(progress Progress, idle bool) {
	b.posted.Store(&snapshot{progress, idle, b.posted.Load().checked})
}

func (b *Builder) announce(reason string) { b.post(b.posted.Load().building(reason), false) }

// Check has an idle builder look at its source now. The function that it returns
// waits for that, so Ready means that no change from before the Check is left.
func (b *Builder) Check(ctx context.Context) func(timeout time.Duration) Progress {
	last := b.posted.Load()
	if last.idle {
		b.wake.Notify()
	}
	return func(timeout time.Duration) Progress {
		if last.idle {
			last.checked.WaitFor(ctx, timeout)
		}
		select {
		case <-last.checked:
			return b.progress(true)
		default:
			return b.progress(false)
		}
	}
}

// progress is what Run last posted, with what calls to the endpoint have shown since.
func (b *Builder) progress(checked bool) Progress {
	progress := b.posted.Load().Progress
	if progress.State == vectors.Ready && !checked {
		progress = progress.building("The plugin " + b.source + " has yet to say whether anything has changed.")
	}
	progress.Model = b.client.Model
	if err := b.client.Outage(); err != nil {
		progress.State = vectors.Unavailable
		progress.Reason = err.Error()
	} else if b.client.Outdates(progress.Dimension) {
		progress = progress.building(sdk.Message(errDimensionChanged))
	}
	if b.keepingOld.Load() {
		progress.Reason += " The vectors of the earlier settings are kept until these work."
	}
	return progress
}

func (b *Builder) counts() Progress {
	refused := slices.Sorted(maps.Keys(b.store.refused))
	status := vectors.Status{
		State: vectors.Ready, Dimension: b.store.generation.Dimension, UpdatedAt: b.store.generation.UpdatedAt,
		Items: min(len(b.store.records)-len(refused), b.total), Total: b.total,
	}
	return Progress{Status: status, Refused: len(refused), RefusedIDs: refused[:min(len(refused), maxRefusedShown)]}
}

// report posts how a step ended, and logs a failure unless it is the last one again.
func (b *Builder) report(ctx context.Context, idle bool, err error) {
	if ctx.Err() != nil {
		b.announce(reasonStopped)
		return
	}
	progress := b.counts()
	reason := ""
	if err != nil {
		reason = sdk.Message(err)
		progress = progress.building(reason)
		progress.Stalled = sdk.Code(err) == codeSourceSilent || isStorageFull(err)
	} else if !idle {
		progress = progress.building(reasonWorking)
	}
	if reason != "" && reason != b.logged {
		sdk.Log(ctx).Warn("embedding is held up, and will be tried again", "source", b.source, "cause", reason)
	}
	b.logged = reason
	b.post(progress, idle)
}
