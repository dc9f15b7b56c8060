package evolution

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"strings"
	"sync"

	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"github.com/nexusd/nexusd/plugins/evolution/internal/lifecycle"
	"github.com/nexusd/nexusd/sdk"
)

const maxCallback = 2 << 20

// callbackStatuses is complete: any other code is a 500.
var callbackStatuses = map[string]int{
	lifecycle.RevisionConflict:  http.StatusConflict,
	lifecycle.PolicyConflict:    http.StatusConflict,
	lifecycle.OperationConflict: http.StatusConflict,
	lifecycle.TransitionFailed:  http.StatusBadRequest,
	sdk.InvalidArgument:         http.StatusBadRequest,
	sdk.Forbidden:               http.StatusForbidden,
	sdk.TooLarge:                http.StatusRequestEntityTooLarge,
	sdk.RateLimited:             http.StatusTooManyRequests,
	sdk.QuotaExceeded:           http.StatusInsufficientStorage,
	sdk.DiskFull:                http.StatusInsufficientStorage,
}

func addCallbacks(p *sdk.Plugin) {
	limiters := &nodeLimiters{}
	p.Handle("POST /internal/recall/lifecycle/query", callback(limiters, lifecycle.Find), sdk.AgentDockNodes, sdk.Owner)
	p.Handle("POST /internal/recall/lifecycle/transition", callback(limiters, lifecycle.Transition), sdk.AgentDockNodes,
		sdk.Owner)
}

// callback is sdk.JSON with flat errors: older nodes see a code only at the top level.
func callback[In, Out any](limiters *nodeLimiters, handler func(context.Context, In) (Out, error)) http.Handler {
	serve := func(w http.ResponseWriter, r *http.Request) (any, error) {
		release, err := limiters.acquire(r.Context())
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

// nodeLimiters keep one node from monopolising the store. Only paired nodes get one, which bounds their number.
type nodeLimiters struct{ byNode sync.Map }

type nodeLimiter struct {
	rate          *rate.Limiter
	open, running *semaphore.Weighted
}

func newNodeLimiter(limiter *rate.Limiter) *nodeLimiter {
	return &nodeLimiter{limiter, semaphore.NewWeighted(maxOpenPerNode), semaphore.NewWeighted(1)}
}

var errBusy = sdk.Errorf(sdk.RateLimited,
	"A node may make %d Evolution requests a second, and have %d open. Try again shortly.", perSecond, maxOpenPerNode)

// acquire waits until the calling node's earlier requests have ended.
func (l *nodeLimiters) acquire(ctx context.Context) (release func(), err error) {
	caller := sdk.CallerOf(ctx)
	if caller.Kind != sdk.NodeCaller {
		return func() {}, nil
	}
	stored, _ := l.byNode.LoadOrStore(caller.ID, newNodeLimiter(rate.NewLimiter(perSecond, burst)))
	own := stored.(*nodeLimiter)
	if !own.rate.Allow() || !own.open.TryAcquire(1) {
		return nil, errBusy
	}
	if err := own.running.Acquire(ctx, 1); err != nil {
		own.open.Release(1)
		return nil, err
	}
	return func() {
		own.running.Release(1)
		own.open.Release(1)
	}, nil
}
