package cluster

import (
	"cmp"
	"context"
	"net/http"
	"slices"

	"github.com/nexusd/nexusd/broker/internal/platform/store/postgres"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/internal/clock"
)

// touch is one stretch of time in which the broker's caches can be trusted.
type touch struct {
	ctx context.Context
	end context.CancelCauseFunc
}

// Err is not nil while the broker has not reached the database for so long that it must refuse calls.
func (c *Cluster) Err() error {
	if c != nil && c.opts.Store.Lag() > cmp.Or(c.opts.MaxLag, postgres.OutageTimeout) {
		return postgres.ErrUnreachable
	}
	return nil
}

// InTouch returns a context that ends soon after Err is set, with that as its cause. Once Err is nil again, InTouch
// returns a new one.
func (c *Cluster) InTouch() context.Context {
	if c == nil {
		return context.Background()
	}
	for {
		last := c.touch.Load()
		if last != nil && (last.ctx.Err() == nil || c.Err() != nil) {
			return last.ctx
		}
		next := &touch{}
		next.ctx, next.end = context.WithCancelCause(context.Background())
		c.touch.CompareAndSwap(last, next)
	}
}

// WhileInTouch has work cancelled when InTouch ends, unless stop has been called.
func (c *Cluster) WhileInTouch(cancel context.CancelCauseFunc) (stop func() bool) {
	if c == nil {
		return func() bool { return false }
	}
	return context.AfterFunc(c.InTouch(), func() { cancel(postgres.ErrUnreachable) })
}

// watchTouch is apart from keepUp, which may be waiting for the database.
func (c *Cluster) watchTouch() {
	for clock.Sleep(c.ctx, pollInterval) {
		if current, err := c.touch.Load(), c.Err(); err != nil && current != nil && current.ctx.Err() == nil {
			c.opts.Log.Error().Msg("refusing calls until the database is back")
			current.end(err)
		}
	}
}

// Routes returns a broker's public routes. While Err is set, they are refused, and their open requests end. Only the
// paths in always are served regardless.
func (c *Cluster) Routes(routes http.Handler, always ...string) http.Handler {
	if c == nil {
		return routes
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if slices.Contains(always, r.URL.Path) {
			routes.ServeHTTP(w, r)
			return
		}
		if err := c.Err(); err != nil {
			web.Error(w, r, err)
			return
		}
		ctx, cancel := context.WithCancelCause(r.Context())
		defer cancel(nil)
		defer c.WhileInTouch(cancel)()
		routes.ServeHTTP(w, r.WithContext(ctx))
	})
}
