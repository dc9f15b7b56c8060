package owner

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/subtle"
	"net/url"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/pquerna/otp"
	"github.com/pquerna/otp/hotp"
	"github.com/pquerna/otp/totp"
	"golang.org/x/crypto/argon2"
	"golang.org/x/text/unicode/norm"

	"github.com/nexusd/nexusd/internal/fault"
)

// MinPassword is in characters.
const MinPassword = 10

const (
	maxPassword = 1024
	// Each hash takes 64 MiB, so few run at once, and few wait.
	maxHashing    = 2
	maxWaiting    = 16
	memoryPerHash = 384 << 20

	stepSeconds = 30
	// wrongCode is the outcome of a sign-in that had the right password.
	wrongCode        = "WRONG_CODE"
	codesBeforePause = 5
)

// passwordHash is Argon2id, with its costs, so that they can rise later.
type passwordHash struct {
	Salt    []byte `json:"salt"`
	Sum     []byte `json:"sum"`
	Time    uint32 `json:"time"`
	KiB     uint32 `json:"kib"`
	Threads uint8  `json:"threads"`
}

// passwordSum always queues a known browser, or a flood would lock the owner out.
func (a *Account) passwordSum(ctx context.Context, password string, params passwordHash, known bool) ([]byte, error) {
	select {
	case a.hashQueue <- struct{}{}:
		defer func() { <-a.hashQueue }()
	default:
		if !known {
			return nil, fault.New(fault.RateLimited, "Too many sign-ins are being checked. Try again in a moment.")
		}
	}
	select {
	case a.hashSlots <- struct{}{}:
		defer func() { <-a.hashSlots }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	// Keyboards differ in how they spell the same letters.
	normalized := norm.NFKC.Bytes([]byte(password))
	return argon2.IDKey(normalized, params.Salt, params.Time, params.KiB, params.Threads, 32), nil
}

func (a *Account) hashPassword(ctx context.Context, password string) (hash passwordHash, err error) {
	if length := utf8.RuneCountInString(password); length < MinPassword || length > maxPassword {
		return hash, fault.At("new_password", fault.New(fault.InvalidArgument,
			"A password must have %d to %d characters.", MinPassword, maxPassword))
	}
	hash = passwordHash{Salt: []byte(rand.Text()), Time: 3, KiB: 64 << 10, Threads: 2}
	hash.Sum, err = a.passwordSum(ctx, password, hash, true)
	return hash, err
}

func (a *Account) checkPassword(ctx context.Context, password string, hash passwordHash, known bool) (bool, error) {
	sum, err := a.passwordSum(ctx, password, hash, known)
	return err == nil && subtle.ConstantTimeCompare(sum, hash.Sum) == 1, err
}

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
func (a *Account) NewSecondFactor(s *SignIn) (*otp.Key, error) {
	r := a.current()
	public, err := url.Parse(r.PublicURL)
	if err != nil {
		return nil, err
	}
	key, err := totp.Generate(totp.GenerateOpts{Issuer: "Nexusd", AccountName: r.User + "@" + public.Hostname()})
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

// EnableSecondFactor demands a code at every later sign-in.
func (a *Account) EnableSecondFactor(ctx context.Context, s *SignIn, password, secret, code string) error {
	return a.reauthorized(ctx, s, password, "owner.second_factor.on", func(r *record) error {
		const minSecret = 32
		r.LastStep = 0
		if len(secret) < minSecret || !r.consumeCode(secret, code) {
			return fault.At("code", fault.New(fault.InvalidArgument,
				"That is not the app's present code, so nothing was changed. Check the clock of both machines."))
		}
		r.SecondFactor = a.sealer.Seal([]byte(secret), recordKey)
		s.offeredKey.Store(nil)
		return nil
	})
}

// DisableSecondFactor undoes EnableSecondFactor.
func (a *Account) DisableSecondFactor(ctx context.Context, s *SignIn, password string) error {
	return a.reauthorized(ctx, s, password, "owner.second_factor.off", func(r *record) error {
		r.SecondFactor = nil
		return nil
	})
}
