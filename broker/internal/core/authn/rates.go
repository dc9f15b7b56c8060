package authn

import (
	"context"
	"slices"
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
)

// RateUse is how much of a rate limit is used.
type RateUse struct {
	Rate  string `json:"rate"`
	Limit int    `json:"limit"`
	// Used is the calls of the last period. It is over Limit if an edit has lowered that.
	Used int `json:"used"`
}

// HasRates reports whether the credential has a rate limit.
func (p *Principal) HasRates() bool { return len(p.limits.Load().rates) > 0 }

// Charge counts calls against the credential's rate limits. If they do not all fit, it counts none, and says when to
// try again.
func (p *Principal) Charge(calls int) error {
	rates := p.limits.Load().rates
	if len(rates) == 0 {
		return nil
	}
	return p.meter.charge(time.Now(), rates, calls)
}

// CheckRoom returns what Charge would for one call, and counts nothing.
func (p *Principal) CheckRoom() error {
	p.meter.mu.Lock()
	defer p.meter.mu.Unlock()
	return p.meter.refusal(time.Now().UnixMilli(), p.limits.Load().rates, 1)
}

// describe returns the credential with its present use. It needs one of the Registry's locks.
func (c *credential) describe() Grant {
	grant := c.Grant
	grant.User = c.principal.User().Name
	if rates, _ := authz.ParseRates(c.Rates); len(rates) > 0 { // checked when they were set
		used := c.principal.meter.snapshot(time.Now())
		for _, rate := range rates {
			grant.RateUse = append(grant.RateUse, RateUse{rate.String(), rate.Calls, used[rate.Unit].calls()})
		}
	}
	return grant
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
	var changed []*credential
	for _, c := range r.byID {
		if c.principal.meter.unsaved.Load() {
			changed = append(changed, c)
		}
	}
	for batch := range slices.Chunk(changed, usageBatch) {
		err := r.unaudited(func(tx store.Tx) error {
			for _, c := range batch {
				c.principal.meter.unsaved.Store(false)
				if err := c.write(tx, c.record); err != nil {
					return err
				}
			}
			return nil
		})
		if err != nil {
			for _, c := range batch {
				c.principal.meter.unsaved.Store(true)
			}
			return err
		}
	}
	return nil
}
