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

const (
	callbackRoute = "POST /internal/recall/lifecycle/"
	maxCallback   = 2 << 20
	// The limits of one node's requests.
	perSecond      = 10
	burst          = 200
	maxOpenPerNode = 32
)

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

// callback is sdk.JSON with flat errors: older nodes see a code only at the top level.
func callback[In, Out any](limiters *nodeLimiters, handler func(context.Context, In) (Out, error)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		answer, err := limiters.serve(r.Context(), func() (any, error) {
			var in In
			err := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxCallback)).Decode(&in)
			if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
				return nil, sdk.Errorf(sdk.TooLarge, "A request may take %d MiB.", maxCallback>>20)
			} else if err != nil {
				return nil, sdk.Invalidf("The request's JSON is not what this route takes: %.200s.",
					strings.TrimPrefix(err.Error(), "json: "))
			}
			return handler(r.Context(), in)
		})
		w.Header().Set("Content-Type", "application/json")
		if err != nil {
			w.WriteHeader(cmp.Or(callbackStatuses[sdk.Code(err)], http.StatusInternalServerError))
			answer = map[string]string{"code": sdk.Code(err), "error": sdk.Message(err)}
		}
		_ = json.NewEncoder(w).Encode(answer) // the node has left
	})
}

// nodeLimiters keep one node from monopolising the store. Only paired nodes get one, which bounds their number.
type nodeLimiters struct{ byNode sync.Map }

type nodeLimiter struct {
	rate          *rate.Limiter
	open, running *semaphore.Weighted
}

func newNodeLimiter(limiter *rate.Limiter) *nodeLimiter {
	return &nodeLimiter{limiter, semaphore.NewWeighted(maxOpenPerNode), semaphore.NewWeighted(1)}
}

// serve runs handler once the calling node's earlier requests have ended.
func (l *nodeLimiters) serve(ctx context.Context, handler func() (any, error)) (any, error) {
	caller := sdk.CallerOf(ctx)
	if caller.Kind != sdk.NodeCaller {
		return handler()
	}
	stored, _ := l.byNode.LoadOrStore(caller.ID, newNodeLimiter(rate.NewLimiter(perSecond, burst)))
	own := stored.(*nodeLimiter)
	if !own.rate.Allow() || !own.open.TryAcquire(1) {
		return nil, sdk.Errorf(sdk.RateLimited,
			"A node may make %d Evolution requests a second, and have %d open. Try again shortly.",
			perSecond, maxOpenPerNode)
	}
	defer own.open.Release(1)
	if err := own.running.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer own.running.Release(1)
	return handler()
}
