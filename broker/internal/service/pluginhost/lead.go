package pluginhost

import (
	"context"
	"errors"
	"reflect"
	"slices"
	"time"

	"google.golang.org/grpc"

	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
)

// In a cluster, the broker that holds the lease is the leader. It runs and manages the plugins as a single broker does,
// which always leads. The others mirror its records, and send it their calls and orders.
const (
	leaseName = "plugins"
	// retryPause is between two tries to reach the leader, or the store.
	retryPause = 100 * time.Millisecond
)

var (
	// errNotLeading says that nothing was done, and that the next leader can be asked.
	errNotLeading = errors.New("this broker does not run the plugins")
	errNoLeader   = fault.New(fault.PluginUnavailable,
		"The broker that runs the plugins cannot be reached, and no other has taken over yet, so nothing was run. "+
			"Try again shortly.")
)

// bulletin is what the leader tells the others beyond the plugins' records.
type bulletin struct {
	Leader  cluster.ID            `json:"leader"`
	Plugins map[string]pluginNews `json:"plugins"`
}

type pluginNews struct {
	// Events are the patterns to which its process has narrowed them, if it has.
	Events    *[]string `json:"events"`
	Migrating bool      `json:"migrating"`
}

func (h *Host) leads() bool { return h.term.Load() != nil }

// atLeader calls here or there, depending on who leads, and again for as long as they give errNotLeading.
func (h *Host) atLeader(ctx context.Context, here func() error, there func(*grpc.ClientConn) error) error {
	if h.opts.Cluster == nil {
		return here()
	}
	// A silent leader is removed, and then the next one has to load the plugins.
	for deadline := time.Now().Add(2*h.opts.PeerSilence + h.opts.Timeout); ; {
		changed, err := h.leaderChanged.Next(), errNotLeading
		if h.leads() {
			err = here()
		} else if id := h.bulletin.Load().Leader; id != h.opts.Cluster.Self() && h.opts.Cluster.Has(id) {
			if leader, failed := h.peers.to(id); failed == nil {
				err = there(leader)
			}
		}
		switch {
		case !errors.Is(err, errNotLeading):
			return err
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case time.Now().After(deadline) || h.ctx.Err() != nil:
			return errNoLeader
		}
		select {
		case <-changed:
		case <-time.After(retryPause):
		}
	}
}

// lead runs the plugins until the lease ends. When it returns, this broker manages and migrates nothing any more.
func (h *Host) lead(lease context.Context) {
	term, end := context.WithCancel(lease)
	err := h.stepUp(term)
	if err == nil {
		h.opts.Log.Info().Msg("this broker runs the plugins")
		clock.Wake(h.wake.events)
		<-term.Done()
	}
	end()
	h.stepDown()
	if err != nil && lease.Err() == nil {
		h.opts.Log.Error().Err(err).Msg("cannot take over the plugins")
		clock.Sleep(lease, time.Second)
	}
}

func (h *Host) stepUp(term context.Context) error {
	release, err := h.HoldFiles(term)
	if err != nil {
		return err
	}
	defer release()
	purging, err := h.mirror(term)
	for _, name := range purging {
		err = errors.Join(err, h.finishPurge(name))
	}
	for _, p := range h.sorted() {
		err = errors.Join(err, p.state.TakeOver())
	}
	if err == nil {
		err = h.takeCaches()
	}
	if err != nil {
		return err
	}
	h.term.Store(&term)
	if _, err := h.post(); err != nil {
		return err
	}
	h.leaderChanged.Broadcast()
	// Each gets a new process, which has missed nothing of what the last leader's did.
	h.superviseEnabled()
	return nil
}

// stepDown ends the background work at once, and lets the processes finish their calls, as a restart does.
func (h *Host) stepDown() {
	h.term.Store(nil)
	h.changes.Lock()
	defer h.changes.Unlock()
	h.managing <- struct{}{}
	defer func() { <-h.managing }()
	h.collecting.Lock()
	defer h.collecting.Unlock()
	for _, p := range h.sorted() {
		p.stopSupervising()
		old := p.running()
		p.update(func() { p.current, p.failures = nil, 0 })
		p.retire(old)
		p.state.Yield()
	}
}

func (p *plugin) news() pluginNews {
	p.mu.Lock()
	defer p.mu.Unlock()
	news := pluginNews{Migrating: p.migrating}
	if p.current != nil {
		news.Events = p.current.instance.Subscription()
	}
	return news
}

// post stores the bulletin, and reports whether it has changed.
func (h *Host) post() (changed bool, err error) {
	h.posting.Lock()
	defer h.posting.Unlock()
	term := h.term.Load()
	if term == nil {
		return false, nil
	}
	next := &bulletin{h.opts.Cluster.Self(), map[string]pluginNews{}}
	for _, p := range h.sorted() {
		next.Plugins[p.name] = p.news()
	}
	if reflect.DeepEqual(next, h.bulletin.Load()) {
		return false, nil
	}
	// The read keeps a write that is late from replacing the next leader's.
	err = h.opts.Store.Update(*term, func(tx store.Tx) error {
		if _, err := tx.Get(bulletinKey); err != nil && !errors.Is(err, store.ErrNotFound) {
			return err
		}
		return store.SetJSON(tx, bulletinKey, next)
	})
	if err == nil {
		h.bulletin.Store(next)
		h.publishGuardTargets()
	}
	return err == nil, err
}

// share returns when the brokers that answer have all that the leader has changed. The rest find it in the store.
func (h *Host) share() error {
	if h.opts.Cluster == nil {
		return nil
	}
	_, err := h.post()
	if err != nil {
		clock.Wake(h.wake.bulletin)
	}
	h.publishGuardTargets() // a migration may have ended that no bulletin told of
	refreshMethod.Gather(h.ctx, h.opts.Cluster, struct{}{})
	return err
}

// Subscribed implements hostcore.Sharing.
func (b brokerView) Subscribed() {
	if changed, err := b.host.post(); changed {
		refreshMethod.Gather(b.host.ctx, b.host.opts.Cluster, struct{}{})
	} else if err != nil {
		clock.Wake(b.host.wake.bulletin)
	}
}

// CredentialsChanged implements hostcore.Sharing.
func (b brokerView) CredentialsChanged() {
	credentialsMethod.Gather(b.host.ctx, b.host.opts.Cluster, struct{}{})
}

// handOver gives up the lease for good, if another broker can take it.
func (h *Host) handOver() {
	ready := func(m cluster.Member) bool { return m.State == cluster.Ready }
	if slices.ContainsFunc(h.opts.Cluster.Peers(), ready) {
		h.resigned.Store(true)
		h.resign()
	}
}
