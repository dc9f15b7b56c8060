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

func (a *allowances) spend(ctx context.Context, size int) error {
	limiter, _ := a.byNode.LoadOrStore(sdk.CallerOf(ctx).ID, rate.NewLimiter(rate.Limit(dailyBytes/(24*time.Hour).Seconds()), dailyBytes))
	if limiter.(*rate.Limiter).AllowN(time.Now(), max(size, leastBytes)) {
		return nil
	}
	return sdk.RequireOfNode(ctx, writePermission, "write over 8 MiB a day")
}
