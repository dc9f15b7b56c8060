package vectors

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/sdk"
)

const (
	// QueryTimeout is how long the vector plugin waits for a query's embedding.
	QueryTimeout = 1500 * time.Millisecond
	// A vector plugin that is frozen or restarting delays one search in each pause, and by searchTimeout.
	searchTimeout = QueryTimeout + 500*time.Millisecond
	pause         = 5 * time.Second
)

// Client is a source's way to the vector plugin.
type Client struct {
	// Source is the name of the plugin that asks.
	Source string

	pausedUntil atomic.Pointer[time.Time]
}

func unavailable(reason string) Status { return Status{State: Unavailable, Reason: reason} }

var errSilent = sdk.Errorf(sdk.Unavailable, "The vector plugin does not answer.")

// Search never fails: without hits, the answer's Status says why.
func (c *Client) Search(ctx context.Context, query Query) (answer Answer) {
	if until := c.pausedUntil.Load(); until != nil && time.Now().Before(*until) {
		return Answer{Status: unavailable(sdk.Message(errSilent))}
	}
	// A timer, not a deadline: gRPC would pass that on, and the host could end the call first.
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	timer := time.AfterFunc(searchTimeout, func() {
		c.pausedUntil.Store(new(time.Now().Add(pause)))
		cancel(errSilent)
	})
	defer timer.Stop()
	query.Source = c.Source
	if err := sdk.Invoke(ctx, Plugin, SearchMethod, query, &answer); err != nil {
		return Answer{Status: unavailable(sdk.Message(err))}
	}
	return answer
}

// Status never fails either.
func (c *Client) Status(ctx context.Context, probe bool) (status Status) {
	if err := sdk.Invoke(ctx, Plugin, StatusMethod, StatusRequest{c.Source, probe}, &status); err != nil {
		return unavailable(sdk.Message(err))
	}
	return status
}

// Rebuild has the items under prefix embedded again, in the background.
func (c *Client) Rebuild(ctx context.Context, prefix string) (status Status, err error) {
	err = sdk.Invoke(ctx, Plugin, RebuildMethod, RebuildRequest{c.Source, prefix}, &status)
	return status, err
}
