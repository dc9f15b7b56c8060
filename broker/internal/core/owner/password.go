package owner

import (
	"context"
	"crypto/rand"
	"crypto/subtle"
	"unicode/utf8"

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
		return hash, fault.New(fault.InvalidArgument,
			"A password must have %d to %d characters.", MinPassword, maxPassword)
	}
	hash = passwordHash{Salt: []byte(rand.Text()), Time: 3, KiB: 64 << 10, Threads: 2}
	hash.Sum, err = a.passwordSum(ctx, password, hash, true)
	return hash, err
}

func (a *Account) checkPassword(ctx context.Context, password string, hash passwordHash, known bool) (bool, error) {
	sum, err := a.passwordSum(ctx, password, hash, known)
	return err == nil && subtle.ConstantTimeCompare(sum, hash.Sum) == 1, err
}
