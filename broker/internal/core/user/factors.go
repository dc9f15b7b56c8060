package user

import (
	"cmp"
	"context"
	"net/url"
	"strings"
	"time"

	"github.com/pquerna/otp"
	"github.com/pquerna/otp/hotp"
	"github.com/pquerna/otp/totp"

	"github.com/nexusd/nexusd/internal/fault"
)

const (
	stepSeconds = 30
	// wrongCode is the outcome of a sign-in that had the right password.
	wrongCode        = "WRONG_CODE"
	codesBeforePause = 5
)

// codeGuard doubles a pause with each wrong code past the first few, from wherever it comes.
// A code has only six digits, and whoever gets this far has the password.
type codeGuard struct {
	wrong int
	until time.Time
}

func (g *codeGuard) try(right func() bool) bool {
	if time.Now().Before(g.until) {
		return false
	}
	if right() {
		g.wrong = 0
		return true
	}
	g.wrong++
	if g.wrong >= codesBeforePause {
		const maxDoublings = 11 // 17 hours
		g.until = time.Now().Add(stepSeconds * time.Second << min(g.wrong-codesBeforePause, maxDoublings))
	}
	return false
}

// NewSecondFactor returns a TOTP key to show. It counts once EnableSecondFactor has had a code of it. Until then a
// sign-in gets the same one, since a phone may load the page again on the way back from the app.
func (a *Accounts) NewSecondFactor(s *SignIn) (*otp.Key, error) {
	public, err := url.Parse(a.opts.PublicURL)
	if err != nil {
		return nil, err
	}
	label := s.User().Name + "@" + public.Hostname()
	key, err := totp.Generate(totp.GenerateOpts{Issuer: "Nexusd", AccountName: label})
	if err != nil {
		return nil, err
	}
	s.offeredKey.CompareAndSwap(nil, key)
	return cmp.Or(s.offeredKey.Load(), key), nil
}

// consumeCode takes a code of this time step or the one on either side, and each only once.
func (r *record) consumeCode(secret, code string) bool {
	now := time.Now().Unix() / stepSeconds
	for step := max(now-1, r.LastStep+1); step <= now+1; step++ {
		if hotp.Validate(strings.ReplaceAll(code, " ", ""), uint64(step), secret) {
			r.LastStep = step
			return true
		}
	}
	return false
}

// checkCode is true for a user who has no second factor. It needs a.changing.
func (a *Accounts) checkCode(r *record, code string) (bool, error) {
	if r.SecondFactor == nil {
		return true, nil
	}
	secret, err := a.sealer.Open(r.SecondFactor, r.key())
	if err != nil {
		return false, err
	}
	guard := a.codes[r.ID]
	right := guard.try(func() bool { return r.consumeCode(string(secret), code) })
	a.codes[r.ID] = guard
	return right, nil
}

// EnableSecondFactor demands a code at every later sign-in.
func (a *Accounts) EnableSecondFactor(ctx context.Context, s *SignIn, password, secret, code string) error {
	change, err := a.reauthorize(ctx, s, password, "owner.second_factor.on")
	if err != nil {
		return err
	}
	return change(func(r *record) error {
		const minSecret = 32
		r.LastStep = 0
		if len(secret) < minSecret || !r.consumeCode(secret, code) {
			return fault.At("code", fault.New(fault.InvalidArgument,
				"That is not the app's present code, so nothing was changed. Check the clock of both machines."))
		}
		r.SecondFactor = a.sealer.Seal([]byte(secret), r.key())
		s.offeredKey.Store(nil)
		return nil
	})
}

// DisableSecondFactor undoes EnableSecondFactor.
func (a *Accounts) DisableSecondFactor(ctx context.Context, s *SignIn, password string) error {
	change, err := a.reauthorize(ctx, s, password, "owner.second_factor.off")
	if err != nil {
		return err
	}
	return change(func(r *record) error {
		r.SecondFactor = nil
		return nil
	})
}
