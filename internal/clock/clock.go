// Package clock has the wait that the node and the broker both use.
package clock

import (
	"context"
	"time"
)

// Sleep reports whether ctx outlasted d.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
