package sdk

import (
	"context"

	"golang.org/x/sync/semaphore"

	"github.com/nexusd/nexusd/internal/percaller"
)

// places bounds the calls of a tool that run at once. One caller's further calls wait in a queue of
// its own, so that they are never ahead of another's. A nil places has no bound.
type places struct {
	all       *semaphore.Weighted
	own       percaller.Semaphore
	perCaller int
}

// newPlaces leaves a place that one caller cannot take, since a call keeps its own until its result has left.
func newPlaces(atOnce int) *places {
	if atOnce <= 0 {
		return nil
	}
	return &places{all: semaphore.NewWeighted(int64(atOnce)), perCaller: max(atOnce-1, 1)}
}

// acquire waits for a place.
func (p *places) acquire(ctx context.Context) (release func(), err error) {
	if p == nil {
		return func() {}, nil
	}
	releaseOwn, err := p.own.Acquire(ctx, CallerOf(ctx).ID, p.perCaller)
	if err != nil {
		return nil, err
	}
	if err := p.all.Acquire(ctx, 1); err != nil {
		releaseOwn()
		return nil, err
	}
	return func() {
		p.all.Release(1)
		releaseOwn()
	}, nil
}
