package pluginhost

import (
	"context"
	"errors"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/signal"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/group"
)

const (
	newsPrefix  = store.TransientPrefix + "plugins/"
	bulletinKey = newsPrefix + "bulletin"
	// These are written with a change to some plugin's data, so that the others need not follow all of that.
	settingsMark    = newsPrefix + "settings"
	credentialsMark = newsPrefix + "credentials"
	eventsMark      = newsPrefix + "events"

	refreshMethod     cluster.Method[struct{}, struct{}] = "plugins/refresh"
	credentialsMethod cluster.Method[struct{}, struct{}] = "plugins/credentials" //nolint:gosec // a name
)

// membership is a Host's part in a cluster.
type membership struct {
	peers   *peers
	started atomic.Bool
	// resign stops this broker from leading, for good. retired is set once that has taken effect.
	resign            context.CancelFunc
	resigned, retired atomic.Bool

	bulletin      atomic.Pointer[bulletin]
	leaderChanged signal.Signal
	wake          struct{ records, bulletin, credentials, events, files chan struct{} }
	workers       group.Group
	unpublished   bool // needs Host.managing
	// posting orders the bulletins, collecting keeps events from a broker that has stepped down, and caching keeps a
	// sweep from a program that is being fetched.
	posting, collecting, caching sync.Mutex

	// lent has the connection to the process of each turn that another broker has, and borrowed each borrowedTurn.
	lent, borrowed sync.Map
	// switching names the plugins whose new version the others may find in the store before the leader serves it.
	switching sync.Map
	lending   atomic.Int32
	relaying  group.Group
}

// join has the host follow the others, and compete for the lease.
func (h *Host) join() error {
	c := h.opts.Cluster
	h.peers = openPeers(c, h.servePeer)
	for wake, work := range map[*chan struct{}]func() error{
		&h.wake.records: func() error { return h.refresh(h.ctx) }, &h.wake.credentials: h.reloadCredentials,
		&h.wake.events: h.collectEvents, &h.wake.files: h.tidyFiles,
		&h.wake.bulletin: func() error {
			_, err := h.post()
			return err
		},
	} {
		*wake = make(chan struct{}, 1)
		defer h.workers.Go(func() { h.onWake(*wake, work) })
	}
	refreshMethod.Handle(c, func(ctx context.Context, none struct{}) (struct{}, error) {
		err := h.refresh(ctx)
		h.awaitPausedGuards(ctx)
		return none, err
	})
	failuresMethod.Handle(c, h.guardFailures)
	credentialsMethod.Handle(c, func(_ context.Context, none struct{}) (struct{}, error) {
		return none, h.reloadCredentials()
	})
	// Reading takes locks that are held across writes, so it is left to the workers.
	err := h.opts.Store.Follow(store.Follower{
		Prefixes: []string{keyPrefix, guardsKey, newsPrefix}, Unguarded: true,
		Apply: func(_ store.Tx, keys []string) error {
			for _, key := range keys {
				switch key {
				case credentialsMark:
					clock.Wake(h.wake.credentials)
				case eventsMark:
					clock.Wake(h.wake.events)
				default:
					clock.Wake(h.wake.records)
				}
			}
			return nil
		},
	})
	if err != nil {
		return err
	}
	return h.refresh(h.ctx)
}

// onWake runs work after each wake, until it succeeds.
func (h *Host) onWake(wake chan struct{}, work func() error) {
	for failing := false; ; {
		select {
		case <-wake:
		case <-h.ctx.Done():
			return
		}
		err := work()
		if err != nil && clock.Sleep(h.ctx, retryPause) {
			if clock.Wake(wake); !failing {
				h.opts.Log.Warn().Err(err).Msg("cannot keep up with the other brokers' plugins; trying again")
			}
		}
		failing = err != nil
	}
}

// marking adds a mark to a change, in a cluster.
func (h *Host) marking(mark string, change func(store.Tx) error) func(store.Tx) error {
	if h.opts.Cluster == nil || change == nil {
		return change
	}
	return func(tx store.Tx) error { return errors.Join(change(tx), tx.Set(mark, nil)) }
}

// reloadCredentials lets no plugin's long write, such as the end of a migration, delay another's revocation.
func (h *Host) reloadCredentials() error {
	plugins := h.sorted()
	errs := make([]error, len(plugins))
	var reloading sync.WaitGroup
	for i, p := range plugins {
		if len(p.version.Load().GetCredentialKinds()) > 0 {
			reloading.Go(func() { errs[i] = p.state.ReloadCredentials() })
		}
	}
	reloading.Wait()
	return errors.Join(errs...)
}

// refresh mirrors what the leader has stored. The leader itself is the only writer, and so is never behind.
func (h *Host) refresh(ctx context.Context) error {
	if h.leads() {
		return nil
	}
	release, err := h.HoldFiles(ctx)
	if err != nil {
		return err
	}
	defer release()
	if h.leads() || len(h.deploying) > 0 || h.ctx.Err() != nil { // a deployment ends before its leader's lease
		return nil
	}
	_, err = h.mirror(ctx)
	return err
}

// mirror makes the plugins those of the store, and names those whose purge is unfinished. After Open, it needs
// h.managing.
func (h *Host) mirror(ctx context.Context) (purging []string, err error) {
	var records map[string]record
	var policies []GuardPolicy
	var posted bulletin
	if err := h.opts.Store.View(ctx, func(tx store.Tx) error {
		var errs [3]error
		records, purging, errs[0] = readRecords(tx)
		policies, errs[1] = store.GetJSON[[]GuardPolicy](tx, guardsKey)
		posted, errs[2] = store.GetJSON[bulletin](tx, bulletinKey)
		return errors.Join(slices.DeleteFunc(errs[:], func(err error) bool {
			return errors.Is(err, store.ErrNotFound)
		})...)
	}); err != nil {
		return nil, err
	}
	if err := h.addBundled(records); err != nil {
		return nil, err
	}
	before, plugins := *h.plugins.Load(), map[string]*plugin{}
	// The versions change one by one, so after a failure they are still to be published.
	h.unpublished = h.unpublished || len(before) != len(records)
	for name, r := range records {
		p, known := before[name]
		if !known {
			if p, err = h.newPlugin(name); err != nil {
				p.uninstall()
				return nil, err
			}
		}
		v, err := h.versionOf(r, p.version.Load())
		if err != nil {
			return nil, err
		}
		h.unpublished = h.unpublished || v != p.version.Load()
		p.update(func() { p.version.Store(v) })
		plugins[name] = p
	}
	h.guardPolicies.Store(&policies)
	h.bulletin.Store(&posted)
	if h.unpublished {
		h.publish(plugins)
	} else {
		h.publishGuards()
	}
	if posted.Leader != h.opts.Cluster.Self() && h.opts.Cluster.Has(posted.Leader) {
		h.served.Store(true)
	}
	h.leaderChanged.Broadcast()
	for p := range maps.Values(before) {
		if plugins[p.name] == nil {
			p.endGuarding()
			_ = os.RemoveAll(h.cacheDir(p.name)) // it is only a cache
		}
		if plugins[p.name] == nil || !p.version.Load().enabled {
			p.stopProcesses() // those that are left from when this broker led
		}
	}
	h.unpublished = false
	clock.Wake(h.wake.files)
	return purging, h.reloadCredentials()
}

func readRecords(tx store.Tx) (records map[string]record, purging []string, err error) {
	records = map[string]record{}
	err = store.EachJSON(tx, keyPrefix, func(key string, r record) error {
		if name := strings.TrimPrefix(key, keyPrefix); r.Purging {
			purging = append(purging, name)
		} else {
			records[name] = r
		}
		return nil
	})
	return records, purging, err
}
