package directory

import (
	"bytes"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/nexusd/nexusd/internal/fault"
)

const (
	// answerTimeout is how long clients wait for a server. Followers are told when it answers later.
	answerTimeout = 5 * time.Second
	// maxAsking servers are asked at a time. One that is slow gives up its turn after turnLength.
	maxAsking  = 256
	turnLength = 500 * time.Millisecond
	// A request that concerns more than fewServers takes answers that are younger than maxAge.
	fewServers = 64
	maxAge     = 30 * time.Second
	// maxKept bytes of listings are shared among the nodes, by the rule of package fair.
	maxKept = 64 << 20
)

var (
	errSlow   = fault.New(fault.ServerUnavailable, "The server has not answered yet.")
	errGone   = fault.New(fault.ServerUnavailable, "The server has been removed or replaced.")
	errNoRoom = fault.New(fault.ResultTooLarge,
		"The broker has no room left for this list. The server's own endpoint has it.")
)

// list is one list of one server. It is guarded by Directory.mu.
type list struct {
	listing Listing
	// expires is zero if the listing may be out of date.
	expires time.Time
	refresh *refresh
	// share is the one for which the listing is counted.
	share string
}

// refresh is a request for a list, which all who want that list share.
type refresh struct {
	began time.Time
	done  chan struct{}
	// announce says that clients have the earlier listing, and must be told if this one differs.
	announce bool
	// outdated says that the list changed meanwhile, so the answer may lack that change.
	outdated bool
}

// Lists returns the start of a list of each server. Where a server does not answer in time, it is the last one known.
func (d *Directory) Lists(ctx context.Context, method string, servers []Server) []Listing {
	d.await(ctx, d.refreshAll(method, servers))
	d.mu.Lock()
	defer d.mu.Unlock()
	listings := make([]Listing, len(servers))
	for i, server := range servers {
		state := d.states[server]
		if state == nil || state.lists[method] == nil {
			listings[i].Problem = errGone
			continue
		}
		l := state.lists[method]
		listings[i] = l.listing
		if l.refresh != nil {
			l.refresh.announce = true
			if !l.listing.Known {
				listings[i].Problem = errSlow
			}
		}
	}
	return listings
}

func (d *Directory) refreshAll(method string, servers []Server) (running []*refresh) {
	d.mu.Lock()
	defer d.mu.Unlock()
	now := time.Now()
	for _, server := range servers {
		state := d.states[server]
		if state == nil {
			continue
		}
		if state.lists[method] == nil {
			state.lists[method] = &list{}
		}
		if l := state.lists[method]; len(servers) <= fewServers || !now.Before(l.expires) {
			running = append(running, d.startRefresh(server, method, l))
		}
	}
	return running
}

// await counts answerTimeout from each request's start, so that a server that hangs delays only the first clients.
func (d *Directory) await(ctx context.Context, running []*refresh) {
	for _, r := range running {
		select {
		case <-r.done:
		case <-time.After(time.Until(r.began.Add(answerTimeout))):
		case <-ctx.Done():
			return
		}
	}
}

// startRefresh needs d.mu.
func (d *Directory) startRefresh(server Server, method string, l *list) *refresh {
	if l.refresh != nil {
		return l.refresh
	}
	r := &refresh{began: time.Now(), done: make(chan struct{})}
	l.refresh = r
	space := server.Node.Record().Space()
	if d.turns[space] == nil {
		d.turns[space] = make(chan struct{}, maxAsking)
	}
	turns := d.turns[space]
	started := d.workers.Go(func() {
		defer close(r.done)
		endTurn := sync.OnceFunc(func() { <-turns })
		turns <- struct{}{}
		timer := time.AfterFunc(turnLength, endTurn)
		defer timer.Stop()
		defer endTurn()
		d.keep(server, method, l, Fetch(d.ctx, server, method, nil))
	})
	if !started {
		close(r.done)
	}
	return r
}

// keep ends a list's refresh.
func (d *Directory) keep(server Server, method string, l *list, fetched Listing) {
	d.mu.Lock()
	defer d.mu.Unlock()
	r, earlier := l.refresh, l.listing
	l.refresh, l.expires = nil, time.Time{}
	if state := d.states[server]; state == nil || state.lists[method] != l {
		return
	}
	l.listing.Problem = fetched.Problem
	if fetched.Known {
		d.kept.Release(l.share, earlier.size)
		if l.share = server.Node.Share(); !d.kept.Take(maxKept, l.share, fetched.size) {
			fetched = Listing{Problem: errNoRoom}
		}
		l.listing = fetched
		if !r.outdated {
			l.expires = time.Now().Add(maxAge)
		}
	}
	same := slices.EqualFunc(earlier.Entries, l.listing.Entries, func(a, b Entry) bool {
		return bytes.Equal(a.JSON, b.JSON)
	})
	if r.outdated || r.announce && !same {
		d.announce(server, kinds[method].changed)
	}
}
