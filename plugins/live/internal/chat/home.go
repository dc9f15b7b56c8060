package chat

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/nexusd/nexusd/sdk"
)

// home is all that memory holds of one user's chat. The host keeps their storage apart.
type home struct {
	presence *presenceTracker
	// limiters has a *rate.Limiter for each agent, by id, and one for all that goes to other people.
	limiters sync.Map
	// overLimits asks for a trim before the next hour.
	overLimits atomic.Bool
	// writing serializes this process's changes, so that they do not conflict with each other.
	writing sync.Mutex
}

// home returns that of the user whose storage ctx has.
func (s *Service) home(ctx context.Context) *home { return s.homeOf(sdk.UserID(ctx)) }

func (s *Service) homeOf(user string) *home {
	h, known := s.homes.Load(user)
	if !known {
		h, _ = s.homes.LoadOrStore(user, &home{presence: newPresenceTracker()})
	}
	return h.(*home)
}

// lock takes the users' writing locks, always in the same order.
func (s *Service) lock(users []string) (unlock func()) {
	var held []*home
	for _, user := range slices.Sorted(slices.Values(users)) {
		h := s.homeOf(user)
		h.writing.Lock()
		held = append(held, h)
	}
	return func() {
		for _, h := range held {
			h.writing.Unlock()
		}
	}
}

// allow counts one request against the limiter of this name.
func (h *home) allow(name string, perMinute int, now time.Time) bool {
	limiter := rate.NewLimiter(rate.Limit(perMinute)/60, perMinute)
	if known, found := h.limiters.LoadOrStore(name, limiter); found && known.(*rate.Limiter).Burst() == perMinute {
		limiter = known.(*rate.Limiter)
	} else if found { // the setting has changed
		h.limiters.Store(name, limiter)
	}
	return limiter.AllowN(now, 1)
}

// run deletes old messages until another process takes over.
func (s *Service) run(ctx context.Context) error {
	defer close(s.replaced)
	for next := time.Now(); ctx.Err() == nil; s.trimDue.WaitFor(ctx, time.Until(next)) {
		everyone := !time.Now().Before(next)
		if everyone {
			next = time.Now().Add(trimInterval)
		}
		people, err := loadDirectory(ctx)
		logTrim(ctx, err)
		for user := range people.users {
			if s.homeOf(user).overLimits.Swap(false) || everyone {
				logTrim(ctx, s.trim(sdk.ForUser(ctx, user)))
			}
		}
		for user := range s.homes.Range {
			// Whether a user is removed is asked of storage, since one may have been added after the list was read.
			if _, listed := people.users[user.(string)]; !listed && isRemoved(ctx, user.(string)) {
				s.homes.Delete(user)
			}
		}
	}
	return nil
}

func isRemoved(ctx context.Context, user string) bool {
	_, err := sdk.Get(sdk.ForUser(ctx, user), headKey)
	return sdk.Code(err) == sdk.UnknownUser
}

func logTrim(ctx context.Context, err error) {
	if err != nil && ctx.Err() == nil && sdk.Code(err) != sdk.UnknownUser {
		sdk.Log(ctx).Error("cannot delete old messages", "error", err)
	}
}
