package call

import (
	"context"
	"sync"
	"time"

	"github.com/nexusd/nexusd/internal/fair"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/group"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	abandonTimeout = 2 * time.Second
	// Past its share of maxOpenQuestions, a revoked credential's question is left to expire.
	maxOpenQuestions = 4096
)

// abandon spares a server the wait for an answer that will not come. It gives up one question, or with a nil state
// all that the server has asked this caller.
func (q questioner) abandon(ctx context.Context, requestState mcp.Raw) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), abandonTimeout)
	defer cancel()
	defer fault.LogPanic(ctx)
	_ = q.send(ctx, wire.Abandon, requestState) // if this does not arrive, the question expires
}

// openQuestions abandons the questions of a credential that is revoked between two rounds, when it has no request
// that could be cancelled.
type openQuestions struct {
	ctx     context.Context
	stop    context.CancelFunc
	workers group.Group

	mu       sync.Mutex
	expiries map[questioner]*time.Timer
	usage    fair.Usage
}

func (o *openQuestions) add(q questioner, requestState mcp.Raw) {
	if !isParked(requestState) {
		return
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if expiry := o.expiries[q]; expiry != nil {
		expiry.Reset(wire.QuestionTimeout)
		return
	}
	if !o.usage.Take(maxOpenQuestions, q.caller.ID, 1) {
		return
	}
	expiry := time.NewTimer(wire.QuestionTimeout)
	o.expiries[q] = expiry
	o.workers.Go(func() {
		valid, release := q.caller.Bind(o.ctx)
		defer release()
		select {
		case <-expiry.C:
		case <-valid.Done():
			if o.ctx.Err() == nil {
				q.abandon(o.ctx, nil)
			}
		}
		o.mu.Lock()
		defer o.mu.Unlock()
		delete(o.expiries, q)
		o.usage.Release(q.caller.ID, 1)
	})
}
