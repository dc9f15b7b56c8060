package user

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"strings"
	"time"

	"github.com/pquerna/otp"
	"github.com/pquerna/otp/hotp"
	"github.com/pquerna/otp/totp"

	"github.com/nexusd/nexusd/broker/internal/platform/keyring"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/fault"
)

const (
	stepSeconds = 30
	secretBytes = 20
	// wrongCode is the outcome of a sign-in that had the right password.
	wrongCode        = "WRONG_CODE"
	codesBeforePause = 5
)

// codeGuard doubles a pause with each wrong code past the first few, from wherever it comes.
// A code has only six digits, and whoever gets this far has the password.
type codeGuard struct {
	Wrong int       `json:"wrong"`
	Until time.Time `json:"until,omitzero"`
}

func (g *codeGuard) try(right func() bool) bool {
	if time.Now().Before(g.Until) {
		return false
	}
	if right() {
		*g = codeGuard{}
		return true
	}
	g.Wrong++
	if g.Wrong >= codesBeforePause {
		const maxDoublings = 11 // 17 hours
		g.Until = time.Now().Add(stepSeconds * time.Second << min(g.Wrong-codesBeforePause, maxDoublings))
	}
	return false
}

// NewSecondFactor returns a TOTP key to show. It counts once EnableSecondFactor has had a code of it. Until then a
// sign-in gets the same one, from any broker, since a phone may load the page again on the way back
// from the app.
func (a *Accounts) NewSecondFactor(s *SignIn) (*otp.Key, error) {
	public, err := url.Parse(a.opts.PublicURL)
	if err != nil {
		return nil, err
	}
	label := s.User().Name + "@" + public.Hostname()
	secret := keyring.Sign(a.key, fmt.Sprint("second factor ", s.hash, " ", a.get(s.userID).Factors))[:secretBytes]
	return totp.Generate(totp.GenerateOpts{Issuer: "Nexusd", AccountName: label, Secret: secret})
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
	if r.Codes.try(func() bool { return r.consumeCode(string(secret), code) }) {
		return true, nil
	}
	// The count is stored before the answer is given, so that guesses at several brokers at once each count. The pause
	// bounds these writes.
	if counted := a.get(r.ID); counted.Codes != r.Codes {
		counted.Codes = r.Codes
		if err := a.save(counted, nil); errors.Is(err, store.ErrStale) {
			return false, err
		} else if err != nil { // a full disk must not allow more guesses
			a.apply(counted)
		}
	}
	return false, nil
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
		r.Factors++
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
