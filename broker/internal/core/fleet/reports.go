package fleet

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	// One transaction has up to maxBatch nodes, and takes no more once it has maxBatchBytes of manifests.
	maxBatch      = 64
	maxBatchBytes = 512 << 10

	// A hello waits up to maxSaveWait for its manifest to be saved, and not while the database has been silent for
	// maxLag.
	maxSaveWait = 5 * time.Second
	maxLag      = time.Second
	// maxAskedWait is shorter than a Gather, which would take this broker for silent.
	maxAskedWait = time.Second
	retryDelay   = 250 * time.Millisecond
)

// report is what a node has said that the store has yet to get. It never changes: a newer one replaces it.
type report struct {
	manifest *wire.Manifest // nil if it has sent none
	parsed   any
	expected *bool
	// reconfigured is set after a change of its runtime.
	reconfigured bool
	movedOn      func() bool // nil on a single broker
	// saved is shared with the reports that it has replaced.
	saved *outcome
}

type outcome struct {
	done chan struct{}
	err  error
}

// reports queues the nodes that have an unsaved report. Saving them together spares a fleet that links at once a commit
// for each node, and each commit its race with other brokers.
type reports struct {
	reportMu sync.Mutex
	queue    []*Node
	wake     chan struct{} // has Run look for work
}

// askToSave has a broker answer once it has saved what a node has told it. It carries the node's id.
const askToSave cluster.Method[string, struct{}] = "fleet/save"

func (f *Fleet) openReports() {
	f.wake = make(chan struct{}, 1)
	askToSave.Handle(f.opts.Cluster, func(_ context.Context, id string) (struct{}, error) {
		if node := f.Node(id); node != nil {
			if said := node.unsaved.Load(); said != nil {
				_ = f.await(said.saved, maxAskedWait)
			}
		}
		return struct{}{}, nil
	})
}

// Announce applies what a node says of itself, and keeps it for when the node is offline. If nothing has changed it
// touches no store. A cluster shows a change once that is saved: if that takes long, Announce returns before.
func (n *Node) Announce(manifest wire.Manifest) error { return n.announce(manifest, maxSaveWait) }

// Reannounce is Announce for a link that carries calls. In a cluster it does not wait, or their results would.
func (n *Node) Reannounce(manifest wire.Manifest) error { return n.announce(manifest, 0) }

func (n *Node) announce(manifest wire.Manifest, wait time.Duration) error {
	f := n.fleet
	// A broker that is behind may not know the stored manifest, and so looks again later.
	if n.unsaved.Load() == nil && n.Offer().has(manifest) && f.opts.Cluster.Lag() < maxLag {
		return nil
	}
	parsed := f.opts.Catalog.Parse(manifest.Servers)
	return f.await(n.report(func(r *report) { r.manifest, r.parsed = &manifest, parsed }), wait)
}

// Reconfigured must follow each change that is sent to the node's runtime. When it returns, every broker shows the
// manifest that the node sent before its answer.
func (n *Node) Reconfigured() {
	f := n.fleet
	askToSave.Gather(context.Background(), f.opts.Cluster, n.ID)
	// It shows also if it cannot be saved.
	_ = f.await(n.report(func(r *report) { r.reconfigured = true }), maxSaveWait)
}

// await returns when every broker shows a report. In a cluster it returns after limit at the latest, with no error.
func (f *Fleet) await(saved *outcome, limit time.Duration) error {
	if f.alone() {
		return f.saveNow(saved)
	}
	for began := time.Now(); time.Since(began) < limit && f.opts.Cluster.Lag() < maxLag; {
		select {
		case <-saved.done:
			return nil
		case <-time.After(maxLag / 10):
		}
	}
	return nil
}

// SetExpected records whether the node means to come back by itself. In a cluster it does not wait for the store.
func (n *Node) SetExpected(expected bool) error {
	if n.Expected() == expected {
		return nil
	}
	return n.fleet.await(n.report(func(r *report) { r.expected = &expected }), 0)
}

// current leaves out what the node may have said otherwise to another broker since.
func (r report) current() report {
	if r.movedOn != nil && r.movedOn() {
		r.manifest, r.parsed, r.expected = nil, nil, nil
	}
	return r
}

func (n *Node) report(edit func(*report)) *outcome {
	f := n.fleet
	f.reportMu.Lock()
	defer f.reportMu.Unlock()
	var next report
	if last := n.unsaved.Load(); last != nil {
		next = last.current()
	} else {
		next.saved = &outcome{done: make(chan struct{})}
		f.queue = append(f.queue, n)
	}
	if edit(&next); !f.alone() {
		next.movedOn = f.opts.Mark(n.ID)
	}
	n.unsaved.Store(&next)
	clock.Wake(f.wake)
	return next.saved
}

// saveNow saves reports until one of them is done. Another caller may get there first.
func (f *Fleet) saveNow(saved *outcome) error {
	for {
		select {
		case <-saved.done:
			return saved.err
		default:
			_ = f.saveBatch() // each report gets the error
		}
	}
}

// Run saves what nodes report to a broker of a cluster, and has tools give way, until ctx ends.
func (f *Fleet) Run(ctx context.Context) {
	for failing := false; !f.alone(); {
		select {
		case <-f.wake:
		case <-ctx.Done():
			return
		}
		err := fault.Contain(f.opts.Log.WithContext(ctx), func() error { return f.work(ctx) })
		if err != nil && !failing && ctx.Err() == nil {
			f.opts.Log.Warn().Err(err).Msg("cannot save the tools of nodes yet; trying again")
		}
		if failing = err != nil; failing && clock.Sleep(ctx, retryDelay) {
			clock.Wake(f.wake)
		}
	}
}

func (f *Fleet) work(ctx context.Context) error {
	for len(f.nextBatch()) > 0 {
		// This does not wait for a database that is away, as a write would while it holds up all other changes.
		if err := cmp.Or(ctx.Err(), f.opts.Cluster.CatchUp(ctx)); err != nil {
			return err
		}
		if err := f.saveBatch(); err != nil {
			return err
		}
	}
	if !f.knowsReach.Load() {
		return nil
	}
	return f.change(func() error { return f.renameClashing("") })
}

func (f *Fleet) nextBatch() []*Node {
	f.reportMu.Lock()
	defer f.reportMu.Unlock()
	return slices.Clone(f.queue[:min(len(f.queue), maxBatch)])
}

// update is what a commit does to one node.
type update struct {
	node     *Node
	report   *report
	record   *storedNode // nil if it stays
	offer    *Offer      // nil if it stays
	manifest []byte      // nil if it stays
}

// saveBatch saves the first reports of the queue. In a cluster they stay there if it fails.
func (f *Fleet) saveBatch() error {
	var finished []*outcome
	spaces := map[string]bool{}
	err := f.change(func() error {
		batch, err := f.prepare(f.nextBatch())
		if err == nil {
			err = f.commit(batch)
		} else {
			f.abandon(batch)
		}
		if err != nil && !f.alone() {
			return err
		}
		for _, u := range batch {
			if u.offer != nil {
				spaces[u.node.Record().Space()] = true
			}
		}
		finished = f.dequeue(batch)
		return err
	})
	if spaces[""] {
		spaces = map[string]bool{"": true}
	}
	for space := range spaces {
		f.GiveWay(space)
	}
	for _, saved := range finished {
		saved.err = err
		close(saved.done)
	}
	return err
}

// prepare names the tools of some of the nodes. commit or abandon must follow.
func (f *Fleet) prepare(nodes []*Node) (batch []update, err error) {
	err = f.opts.Store.View(context.Background(), func(tx store.Tx) error {
		size := 0
		for _, node := range nodes {
			u := update{node: node, report: node.unsaved.Load()}
			var err error
			if !node.contain(func() { err = u.prepare(tx) }) {
				u = update{node: node, report: u.report}
			}
			batch, size = append(batch, u), size+len(u.manifest)
			if err != nil || size >= maxBatchBytes {
				return err
			}
		}
		return nil
	})
	if len(batch) == 0 && len(nodes) > 0 { // the store is closed, and the queue must move on all the same
		batch = []update{{node: nodes[0], report: nodes[0].unsaved.Load()}}
	}
	return batch, err
}

// contain runs work on what the node has said, and reports whether that ended without a panic. A panic ends the link of
// this node, and not that of whoever saves the batch.
func (n *Node) contain(work func()) bool {
	ctx := n.fleet.opts.Log.With().Str("node", n.Record().Name).Logger().WithContext(context.Background())
	err := fault.Contain(ctx, func() error {
		work()
		return nil
	})
	if err != nil {
		n.Link.Drop(fault.Public(ctx, err))
	}
	return err == nil
}

func (u *update) prepare(tx store.Tx) error {
	stored, said, earlier := *u.node.stored.Load(), u.report.current(), u.node.Offer()
	if stored.removed {
		return nil
	}
	if said.expected != nil && *said.expected != stored.Expected {
		stored.Expected, u.record = *said.expected, &stored
	}
	if said.reconfigured {
		stored.Reconfigured, u.record = stored.Reconfigured+1, &stored
	}
	if said.manifest == nil {
		return nil
	}
	manifest := *said.manifest
	if err := keepUnlistedTools(tx, manifestKeyPrefix+stored.ID, &manifest); err != nil {
		return err
	}
	if offer := newOffer(manifest, nil); offer.stored.whole != earlier.stored.whole {
		offer.Set = u.node.fleet.opts.Catalog.Succeed(manifest.Servers, earlier.Set)
		u.offer, u.manifest = offer, mcp.Encode(manifest)
	}
	return nil
}

func (f *Fleet) abandon(batch []update) {
	for _, u := range batch {
		if u.offer != nil {
			f.opts.Catalog.Release(u.offer.Set)
		}
	}
}

// commit writes a batch, and then shows it. A single broker also shows it after a failure: if the disk is full, its
// nodes work all the same.
func (f *Fleet) commit(batch []update) (err error) {
	hasTools := slices.ContainsFunc(batch, func(u update) bool { return u.offer != nil })
	if !hasTools && !slices.ContainsFunc(batch, func(u update) bool { return u.record != nil }) {
		return nil
	}
	write := store.Detached(f.opts.Store)
	if hasTools { // a name is on disk before anyone sees it
		err = f.opts.Catalog.Save(write)
	}
	if err == nil {
		err = write(func(tx store.Tx) (err error) {
			for _, u := range batch {
				err = cmp.Or(err, u.save(tx))
			}
			return err
		})
	}
	if err != nil && !f.alone() {
		f.abandon(batch)
		return err
	}
	for _, u := range batch {
		u.node.contain(func() { u.show(err == nil) })
	}
	if hasTools {
		if f.opts.Catalog.Evict(); err == nil {
			_ = f.saveNames() // the next commit evicts them again
		}
	}
	return err
}

func (u *update) save(tx store.Tx) (err error) {
	if u.record != nil {
		err = u.record.save(tx)
	}
	if u.manifest != nil {
		err = errors.Join(err, tx.Set(manifestKeyPrefix+u.node.ID, u.manifest))
	}
	if u.offer != nil {
		err = errors.Join(err, tx.Set(bindingsKeyPrefix+u.node.ID, u.offer.Bindings()))
	}
	return err
}

func (u *update) show(saved bool) {
	n, earlier := u.node, u.node.Offer()
	if u.record != nil {
		n.stored.Store(u.record)
	}
	if u.offer == nil {
		return
	}
	if !saved {
		u.offer.stored = digest{} // so that the next link tries again
	}
	n.unnamed = false
	n.setOffer(u.offer)
	for _, tool := range u.offer.Rejected {
		if u.report != nil && !tool.Central && !slices.Contains(earlier.Rejected, tool) {
			n.fleet.opts.Log.Warn().Str("node", n.Label()).Str("server", tool.Server).Str("tool", tool.Tool).
				Str("reason", tool.Reason).Msg("tool set aside")
		}
	}
}

// dequeue returns the outcomes that the batch decides. A node that has said more meanwhile goes to the queue's end.
func (f *Fleet) dequeue(batch []update) (finished []*outcome) {
	f.reportMu.Lock()
	defer f.reportMu.Unlock()
	f.queue = f.queue[len(batch):]
	for _, u := range batch {
		if u.node.unsaved.CompareAndSwap(u.report, nil) {
			finished = append(finished, u.report.saved)
		} else {
			f.queue = append(f.queue, u.node)
		}
	}
	return finished
}
