package authn

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/clock"
)

const (
	// saveUsageInterval is how much of the counting a crash can lose.
	saveUsageInterval = 5 * time.Second
	// usageBatch records fit in one transaction.
	usageBatch = 100

	userUsageKeyPrefix = "usage/"
)

// RateUse is how much of a rate limit is used.
type RateUse struct {
	Rate  string `json:"rate"`
	Limit int    `json:"limit"`
	// Used is the calls of the last period. It is over Limit if an edit has lowered that.
	Used int `json:"used"`
}

func ratesOf(user authz.User) (rates []authz.Rate) {
	if user.Role.HasReach() {
		rates, _ = authz.ParseRates(user.Reach.Rates) // checked when they were set
	}
	return rates
}

// HasRates reports whether the credential or its user has a rate limit.
func (p *Principal) HasRates() bool {
	current := p.limits.Load()
	return len(current.rates) > 0 || len(current.userRates) > 0
}

// Charge counts calls against the rate limits of the credential and of its user. If they do not all fit in both, it
// counts none, and says when to try again.
func (p *Principal) Charge(calls int) error {
	current := p.limits.Load()
	chargeOwn := func() error {
		if len(current.rates) == 0 {
			return nil
		}
		return p.meter.charge(time.Now(), current.rates, calls)
	}
	shared := current.userMeter
	if len(current.userRates) == 0 || shared == nil {
		return chargeOwn()
	}
	shared.mu.Lock()
	defer shared.mu.Unlock()
	now := time.Now().UnixMilli()
	if err := shared.refusal(now, current.userRates, calls); err != nil {
		return err
	}
	if err := chargeOwn(); err != nil {
		return err
	}
	shared.add(now, calls)
	return nil
}

// CheckRoom returns what Charge would for one call, and counts nothing.
func (p *Principal) CheckRoom() error {
	current := p.limits.Load()
	return cmp.Or(current.userMeter.checkRoom(current.userRates), p.meter.checkRoom(current.rates))
}

// checkRoom takes a nil meter for one that is empty.
func (m *meter) checkRoom(rates []authz.Rate) error {
	if m == nil {
		return nil
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.refusal(time.Now().UnixMilli(), rates, 1)
}

func (m *meter) use(rates []authz.Rate) (use []RateUse) {
	if len(rates) == 0 {
		return nil
	}
	used := m.snapshot(time.Now())
	for _, rate := range rates {
		use = append(use, RateUse{rate.String(), rate.Calls, used[rate.Unit].calls()})
	}
	return use
}

// describe returns the credential with its present use. It needs one of the Registry's locks.
func (c *credential) describe() Grant {
	grant := c.Grant
	grant.User = c.principal.User().Name
	rates, _ := authz.ParseRates(c.Rates) // checked when they were set
	grant.RateUse = c.principal.meter.use(rates)
	return grant
}

// UserRateUse returns how much of each of a user's rate limits their credentials have used together.
func (r *Registry) UserRateUse(id string) []RateUse {
	r.users.mu.Lock()
	defer r.users.mu.Unlock()
	return r.users.meters[id].use(ratesOf(r.users.byID[id]))
}

func (u *users) loadUsage(tx store.Tx) error {
	return store.EachJSON(tx, userUsageKeyPrefix, func(key string, used usage) error {
		u.meters[strings.TrimPrefix(key, userUsageKeyPrefix)] = &meter{ofUser: true, usage: used}
		return nil
	})
}

// KeepUsage stores the counts of rate limits from time to time, so that no call waits for the disk. Once ctx has ended,
// it stores them a last time and returns.
func (r *Registry) KeepUsage(ctx context.Context, log zerolog.Logger) {
	for more, failing := true, false; more; {
		more = clock.Sleep(ctx, saveUsageInterval)
		err := r.saveUsage()
		if err != nil && !failing {
			log.Error().Err(err).Msg("cannot store the use of rate limits; a restart would forget the latest calls")
		}
		failing = err != nil
	}
}

func (r *Registry) saveUsage() error {
	r.changing.Lock()
	defer r.changing.Unlock()
	type change struct {
		meter *meter
		key   string
		value any
	}
	var changed []change
	for _, c := range r.byID {
		if m := &c.principal.meter; m.unsaved.Swap(false) {
			next := c.record
			next.Usage = c.usage()
			key, value := next.stored()
			changed = append(changed, change{m, key, value})
		}
	}
	for id, m := range r.users.meters { // only a holder of r.changing writes to the map
		if m.unsaved.Swap(false) {
			changed = append(changed, change{m, userUsageKeyPrefix + id, m.snapshot(time.Now())})
		}
	}
	for batch := range slices.Chunk(changed, usageBatch) {
		err := r.unaudited(func(tx store.Tx) (err error) {
			for _, c := range batch {
				err = cmp.Or(err, store.SetJSON(tx, c.key, c.value))
			}
			return err
		})
		if err != nil {
			for _, c := range changed {
				c.meter.unsaved.Store(true)
			}
			return err
		}
	}
	return nil
}
