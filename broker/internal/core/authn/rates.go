package authn

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/clock"
)

// These are how much of the counting a crash can lose. A cluster is at work again at once, so there it matters more.
const (
	saveUsageInterval  = 5 * time.Second
	shareUsageInterval = time.Second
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
// counts none, and says when to try again. It may ask another broker, so the caller must hold no lock.
func (p *Principal) Charge(calls int) error { return p.charge(charge{Calls: calls}) }

// CheckRoom returns what Charge would for one call, and counts nothing.
func (p *Principal) CheckRoom() error { return p.charge(charge{Calls: 1, Dry: true}) }

func (p *Principal) charge(asked charge) error {
	current := p.limits.Load()
	if len(current.userRates) > 0 {
		asked.Limits = append(asked.Limits, limit{current.user.ID, "user", current.userRates})
	}
	if len(current.rates) > 0 {
		asked.Limits = append(asked.Limits, limit{p.ID, "credential", current.rates})
	}
	if asked.Limits == nil || current.counter == nil {
		return nil
	}
	return current.counter.charge(asked)
}

// describe returns the credential with its present use. It needs one of the Registry's locks.
func (c *credential) describe() Grant {
	grant, current := c.Grant, c.principal.limits.Load()
	grant.User = current.user.Name
	grant.RateUse = current.counter.use(c.ID, current.rates)
	return grant
}

// UserRateUse returns how much of each of a user's rate limits their credentials have used together.
func (r *Registry) UserRateUse(id string) []RateUse {
	user, _ := r.User(id)
	return r.counter.use(id, ratesOf(user))
}

// FetchUsage brings each RateUse up to date, which on a broker that does not count is up to a second old. The caller
// must hold no lock.
func (r *Registry) FetchUsage() {
	if r.cluster != nil && r.anyRates() {
		r.counter.fetch()
	}
}

func (r *Registry) anyRates() bool {
	if slices.ContainsFunc(r.Users(), func(user authz.User) bool { return len(user.Reach.Rates) > 0 }) {
		return true
	}
	return r.where(func(c *credential) bool { return len(c.Rates) > 0 }) != nil
}

func (r *Registry) where(matches func(*credential) bool) (found []*credential) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	for _, c := range r.byID {
		if matches(c) {
			found = append(found, c)
		}
	}
	return found
}

// exists reports whether a token, a grant or a user has this id.
func (r *Registry) exists(id string) bool {
	_, isUser := r.User(id)
	r.mu.RLock()
	defer r.mu.RUnlock()
	return isUser || r.byID[id] != nil
}

// KeepUsage stores the counts of rate limits and the last use of grants from time to time, so that no call waits for
// the disk. Once ctx has ended, it stores them a last time and returns.
func (r *Registry) KeepUsage(ctx context.Context, log zerolog.Logger) {
	interval := saveUsageInterval
	if r.cluster != nil {
		interval = shareUsageInterval
	}
	for more, failing := true, false; more; {
		save := r.counter.save
		if more = clock.Sleep(ctx, interval); !more {
			save = r.counter.handOver
		}
		err := errors.Join(save(), r.saveLastUse())
		if err != nil && !failing {
			log.Error().Err(err).Msg("cannot store the use of credentials; a restart would forget the latest calls")
		}
		failing = err != nil
	}
}

func (r *Registry) saveLastUse() error {
	if !r.useIsDue.Swap(false) {
		return nil
	}
	for batch := range slices.Chunk(r.where((*credential).useIsDue), usageBatch) {
		if err := r.change(func() error { return r.saveLastUseOf(batch) }); err != nil {
			r.useIsDue.Store(true)
			return err
		}
	}
	return nil
}

// saveLastUseOf needs r.changing.
func (r *Registry) saveLastUseOf(grants []*credential) error {
	records := map[*credential]record{}
	for _, c := range grants {
		if r.byID[c.ID] == c && c.useIsDue() {
			next := c.record
			next.LastUsed = c.usedAt()
			records[c] = next
		}
	}
	err := r.unaudited(func(tx store.Tx) (err error) {
		for _, next := range records {
			err = cmp.Or(err, next.write(tx))
		}
		return err
	})
	if err != nil {
		return err
	}
	for c, next := range records {
		r.index(c, &next)
	}
	return nil
}
