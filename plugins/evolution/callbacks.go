package evolution

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"strings"
	"sync"

	"golang.org/x/time/rate"

	"github.com/nexusd/nexusd/plugins/evolution/internal/lifecycle"
	"github.com/nexusd/nexusd/sdk"
)

const maxCallback = 2 << 20

var callbackStatuses = map[string]int{
	lifecycle.RevisionConflict: http.StatusConflict, lifecycle.PolicyConflict: http.StatusConflict,
	lifecycle.OperationConflict: http.StatusConflict,
	lifecycle.TransitionFailed:  http.StatusBadRequest, sdk.InvalidArgument: http.StatusBadRequest,
	sdk.Forbidden: http.StatusForbidden,
	sdk.TooLarge:  http.StatusRequestEntityTooLarge, sdk.QuotaExceeded: http.StatusInsufficientStorage,
	sdk.RateLimited: http.StatusTooManyRequests, sdk.DiskFull: http.StatusInsufficientStorage,
}

func addCallbacks(p *sdk.Plugin) {
	g := &nodeLimiters{byNode: map[string]*nodeLimiter{}}
	p.Handle("POST /internal/recall/lifecycle/query", callback(g, lifecycle.Find), sdk.AgentDockNodes, sdk.Owner)
	p.Handle("POST /internal/recall/lifecycle/transition", callback(g, lifecycle.Transition), sdk.AgentDockNodes,
		sdk.Owner)
}

// callback is sdk.JSON with flat errors: older nodes see a code only at the top level.
func callback[In, Out any](g *nodeLimiters, handler func(context.Context, In) (Out, error)) http.Handler {
	serve := func(w http.ResponseWriter, r *http.Request) (any, error) {
		release, err := g.acquire(r.Context())
		if err != nil {
			return nil, err
		}
		defer release()
		var in In
		err = json.NewDecoder(http.MaxBytesReader(w, r.Body, maxCallback)).Decode(&in)
		if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
			return nil, sdk.Errorf(sdk.TooLarge, "A request may take %d MiB.", maxCallback>>20)
		} else if err != nil {
			return nil, sdk.Invalidf(
				"The request's JSON is not what this route takes: %.200s.", strings.TrimPrefix(err.Error(), "json: "))
		}
		return handler(r.Context(), in)
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		answer, err := serve(w, r)
		w.Header().Set("Content-Type", "application/json")
		if err != nil {
			w.WriteHeader(cmp.Or(callbackStatuses[sdk.Code(err)], http.StatusInternalServerError))
			answer = map[string]string{"code": sdk.Code(err), "error": sdk.Message(err)}
		}
		_ = json.NewEncoder(w).Encode(answer) // the node has left
	})
}

const (
	perSecond      = 10
	burst          = 200
	maxOpenPerNode = 32
)

// gates keep one node from taking the store's time from the others. Only paired
// nodes get one, which bounds their number.
type nodeLimiters struct {
	mu     sync.Mutex
	byNode map[string]*nodeLimiter
}

type nodeLimiter struct {
	rate          *rate.Limiter
	open, running chan struct{}
}

func (g *nodeLimiters) of(node string) *nodeLimiter {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.byNode[node] == nil {
		g.byNode[node] = &nodeLimiter{
			rate.NewLimiter(perSecond, burst), make(chan struct{}, maxOpenPerNode), make(chan struct{}, 1),
		}
	}
	return g.byNode[node]
}

var errBusy = sdk.Errorf(sdk.RateLimited,
	"A node may make %d Evolution requests a second, and have %d open. Try again shortly.", perSecond,
	maxOpenPerNode)

// enter waits until the caller's earlier requests have ended.
func (g *nodeLimiters) acquire(ctx context.Context) (release func(), err error) {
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
	case own.running <- struct{}{}:
		return func() { <-own.running; <-own.open }, nil
	case <-ctx.Done():
		<-own.open
		return nil, ctx.Err()
	}
}
