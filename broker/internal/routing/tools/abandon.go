package tools

import (
	"context"
	"sync"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/fair"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	abandonTimeout = 2 * time.Second
	// Past its share of maxAsked, a revoked credential's question is left to expire.
	maxAsked = 4096
)

// abandon spares a server the wait for an answer that will not come.
func abandon(ctx context.Context, caller *authn.Principal, node *fleet.Node, server string, state mcp.Raw) {
	if isParked(state) {
		sendAbandon(ctx, askedAt{caller, node, server}, state)
	}
}

// sendAbandon gives up all of the caller's questions there if state is nil.
func sendAbandon(ctx context.Context, at askedAt, state mcp.Raw) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), abandonTimeout)
	defer cancel()
	defer fault.LogPanic(ctx)
	call := wire.Call{
		Server: at.server, Method: wire.Abandon, Extra: withInput(nil, state, nil),
		Client: wire.Client{Credential: at.caller.ID},
	}
	_, _ = at.node.Link.Call(ctx, call, fleet.Caller{}) // if this does not arrive, the question expires
}

type askedAt struct {
	caller *authn.Principal
	node   *fleet.Node
	server string
}

// asked remembers who was handed a question. Between rounds such a caller has no request for a revocation to cancel.
type asked struct {
	ctx     context.Context
	stop    context.CancelFunc
	workers sync.WaitGroup

	mu       sync.Mutex
	expiries map[askedAt]*time.Timer
	usage    fair.Usage
}

func newAsked(ctx context.Context) *asked {
	a := &asked{expiries: map[askedAt]*time.Timer{}}
	a.ctx, a.stop = context.WithCancel(ctx)
	return a
}

func (a *asked) close() {
	a.mu.Lock()
	a.stop()
	a.mu.Unlock()
	a.workers.Wait()
}

func (a *asked) note(caller *authn.Principal, node *fleet.Node, server string) {
	at := askedAt{caller, node, server}
	a.mu.Lock()
	defer a.mu.Unlock()
	if expiry := a.expiries[at]; expiry != nil {
		expiry.Reset(wire.QuestionTimeout)
		return
	}
	if a.ctx.Err() != nil || !a.usage.Take(maxAsked, caller.ID, 1) {
		return
	}
	expiry := time.NewTimer(wire.QuestionTimeout)
	a.expiries[at] = expiry
	a.workers.Go(func() {
		valid, release := caller.Bind(a.ctx)
		defer release()
		select {
		case <-expiry.C:
		case <-valid.Done():
			if a.ctx.Err() == nil {
				sendAbandon(a.ctx, at, nil)
			}
		}
		a.mu.Lock()
		defer a.mu.Unlock()
		delete(a.expiries, at)
		a.usage.Release(caller.ID, 1)
	})
}
