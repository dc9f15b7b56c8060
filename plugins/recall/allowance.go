package recall

import (
	"context"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/nexusd/nexusd/sdk"
)

// dailyBytes is what a node without writePermission may write. A small write counts as leastBytes.
const dailyBytes, leastBytes = 8 << 20, 4 << 10

// allowances keep one node from using up everyone's storage through the inbox.
type allowances struct{ byNode sync.Map }

func (a *allowances) of(ctx context.Context) *rate.Limiter {
	limiter, _ := a.byNode.LoadOrStore(sdk.CallerOf(ctx).ID,
		rate.NewLimiter(rate.Limit(dailyBytes/(24*time.Hour).Seconds()), dailyBytes))
	return limiter.(*rate.Limiter)
}

func (a *allowances) check(ctx context.Context) error {
	if a.of(ctx).Tokens() > 0 {
		return nil
	}
	return sdk.RequireOfNode(ctx, writePermission, "write over 8 MiB a day")
}

// spend may leave a debt, which delays the next write.
func (a *allowances) spend(ctx context.Context, size int) {
	a.of(ctx).ReserveN(time.Now(), max(size, leastBytes))
}
