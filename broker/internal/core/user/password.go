package user

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/subtle"
	"net/http"
	"slices"
	"sync"
	"time"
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

	// stranger stands for a user's id where a request has not shown whose it is.
	stranger = ""
)

// passwordHash is Argon2id, with its costs, so that they can rise later.
type passwordHash struct {
	Salt    []byte `json:"salt"`
	Sum     []byte `json:"sum"`
	Time    uint32 `json:"time"`
	KiB     uint32 `json:"kib"`
	Threads uint8  `json:"threads"`
}

// newHash has no Sum yet, so no password matches it.
func (h *hasher) newHash() passwordHash {
	return passwordHash{Salt: []byte(rand.Text()), Time: 3, KiB: h.kib, Threads: 2}
}

// hasher bounds the memory that passwords take. Strangers share one short queue. Each user has one place of their own,
// so that no flood, a stranger's or another user's, locks them out.
type hasher struct {
	kib              uint32
	slots, strangers chan struct{}
	places           sync.Map // from a user's id to a channel with room for one
}

func newHasher(memory int64, kib uint32) *hasher {
	return &hasher{
		kib:       cmp.Or(kib, 64<<10),
		slots:     make(chan struct{}, min(max(memory/memoryPerHash, 1), maxHashing)),
		strangers: make(chan struct{}, maxHashing+maxWaiting),
	}
}

func (h *hasher) sum(ctx context.Context, asker, password string, params passwordHash) ([]byte, error) {
	queues := []chan struct{}{h.slots}
	if asker == stranger {
		select {
		case h.strangers <- struct{}{}:
			defer func() { <-h.strangers }()
		default:
			return nil, fault.New(fault.RateLimited, "Too many sign-ins are being checked. Try again in a moment.")
		}
	} else {
		place, _ := h.places.LoadOrStore(asker, make(chan struct{}, 1))
		queues = []chan struct{}{place.(chan struct{}), h.slots}
	}
	for _, queue := range queues {
		select {
		case queue <- struct{}{}:
			defer func() { <-queue }()
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	// Keyboards differ in how they spell the same letters.
	normalized := norm.NFKC.Bytes([]byte(password))
	return argon2.IDKey(normalized, params.Salt, params.Time, params.KiB, params.Threads, 32), nil
}

func (h *hasher) hash(ctx context.Context, asker, password string) (hash passwordHash, err error) {
	if length := utf8.RuneCountInString(password); length < MinPassword || length > maxPassword {
		return hash, fault.At("new_password", fault.New(fault.InvalidArgument,
			"A password must have %d to %d characters.", MinPassword, maxPassword))
	}
	hash = h.newHash()
	hash.Sum, err = h.sum(ctx, asker, password, hash)
	return hash, err
}

// check does the same work where there is no password, so that its time does not tell which names exist.
func (h *hasher) check(ctx context.Context, asker, password string, hash passwordHash) (bool, error) {
	if hash.Sum == nil {
		hash = h.newHash()
	}
	sum, err := h.sum(ctx, asker, password, hash)
	return err == nil && subtle.ConstantTimeCompare(sum, hash.Sum) == 1, err
}

// reauthorize checks the password that a sign-in gives again. The function that it returns makes a change, unless the
// password has changed since.
func (a *Accounts) reauthorize(
	ctx context.Context, s *SignIn, password, action string,
) (change func(edit func(*record) error) error, err error) {
	checked := a.get(s.userID)
	if !checked.hasPassword() {
		return nil, fault.New(fault.Conflict, "This account has no password, so nothing was changed.")
	}
	if !a.guesses.Allow(s.ID) {
		return nil, errThrottled
	}
	audited := s.AuditRecord(action, "")
	if right, err := a.hasher.check(ctx, s.userID, password, checked.Password); !right {
		audited.Time, audited.Outcome = time.Now(), string(fault.Unauthorized)
		a.opts.Audit.Add(audited)
		return nil, cmp.Or(err, fault.At("password",
			fault.New(fault.InvalidArgument, "The current password is wrong, so nothing was changed.")))
	}
	a.guesses.Reset(s.ID)
	return func(edit func(*record) error) error {
		return a.change(s.userID, &audited, func(r *record) error {
			if !slices.Equal(r.Password.Sum, checked.Password.Sum) {
				return fault.New(fault.Conflict, "The password has just been changed.")
			} else if !s.Valid() {
				return ErrSignedOut
			}
			return edit(r)
		})
	}, nil
}

// ChangePassword also ends the user's other sign-ins, and their links.
func (a *Accounts) ChangePassword(w http.ResponseWriter, request *http.Request, s *SignIn, old, password string) error {
	change, err := a.reauthorize(request.Context(), s, old, "owner.password")
	if err != nil {
		return err
	}
	hash, err := a.hasher.hash(request.Context(), s.userID, password)
	if err != nil {
		return err
	}
	defer a.rememberBrowser(w, request, s.userID)
	return change(func(r *record) error {
		r.SignIns = slices.DeleteFunc(r.SignIns, func(other signInRecord) bool { return other.ID != s.ID })
		r.Password, r.Codes, r.Links = hash, codeGuard{}, nil
		return nil
	})
}
