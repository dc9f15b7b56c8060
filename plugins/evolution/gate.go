package evolution

import (
	"context"
	"sync"

	"golang.org/x/time/rate"

	"github.com/nexusd/nexusd/sdk"
)

const (
	perSecond, burst  = 10, 200
	maxOpenForOneNode = 32
)

// gates keep one node from taking the store's time from the others. Only paired
// nodes get one, which bounds their number.
type gates struct {
	mu     sync.Mutex
	byNode map[string]*gate
}

type gate struct {
	rate       *rate.Limiter
	open, turn chan struct{}
}

func (g *gates) of(node string) *gate {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.byNode[node] == nil {
		g.byNode[node] = &gate{
			rate.NewLimiter(perSecond, burst), make(chan struct{}, maxOpenForOneNode), make(chan struct{}, 1),
		}
	}
	return g.byNode[node]
}

var errBusy = sdk.Errorf(sdk.RateLimited,
	"A node may make %d Evolution requests a second, and have %d open. Try again shortly.", perSecond,
	maxOpenForOneNode)

// enter waits until the caller's earlier requests have ended.
func (g *gates) enter(ctx context.Context) (leave func(), err error) {
	caller := sdk.CallerOf(ctx)
	if caller.Kind != sdk.NodeCaller {
		return func() {}, nil
	}
	own := g.of(caller.ID)
	if !own.rate.Allow() {
		return nil, errBusy
	}
	select {
	case own.open <- struct{}{}:
	default:
		return nil, errBusy
	}
	select {
	case own.turn <- struct{}{}:
		return func() { <-own.turn; <-own.open }, nil
	case <-ctx.Done():
		<-own.open
		return nil, ctx.Err()
	}
}
