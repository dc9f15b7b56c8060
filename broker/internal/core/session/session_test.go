package session

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/storetest"
	"github.com/nexusd/nexusd/internal/mcp"
)

func orPanic[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func ownShare(credential string) (share string, gone bool) { return credential, false }

func countKeys(t *testing.T, db store.Store, prefix string) (count int) {
	err := db.View(context.Background(), func(tx store.Tx) error {
		return tx.ScanKeys(prefix, "", store.Ascending, func(string) (bool, error) {
			count++
			return true, nil
		})
	})
	if err != nil {
		t.Fatal(err)
	}
	return count
}

func TestNoDeletedSessionComesBackAndNoneInUseEnds(t *testing.T) {
	const limit = 16
	db, random := storetest.New(t), rand.New(rand.NewPCG(3, 4))
	callers := []*authn.Principal{{ID: "a"}, {ID: "a2"}, {ID: ""}}
	var s *Table
	restart := func() {
		s = orPanic(Open(db, nil, ownShare))
		s.deleted.limit = limit
	}
	restart()
	// Format 1 gave out ids with no time in their tag.
	earlier := func(tag string) *Session {
		return s.verify(callers[0], s.sign(callers[0], mcp.March2025+"."+tag+".e30"))
	}
	open, deleted := []*Session{earlier("A"), earlier("B")}, []*Session{}
	for step := range 600 {
		for _, one := range open {
			if s.Find(one.Caller, one.ID) == nil {
				t.Fatalf("step %d: the session %s has ended", step, one.Tag)
			}
		}
		switch action := random.IntN(20); {
		case action == 0:
			restart()
		case action < 11 || len(open) < 2:
			open = append(open, s.Begin(callers[random.IntN(4)%3], mcp.March2025, nil))
		default:
			at := 1 + random.IntN(len(open)-1) // the first stays open
			if err := s.Delete(open[at]); err != nil {
				t.Fatal(err)
			}
			deleted = append(deleted, open[at])
			open = slices.Delete(open, at, at+1)
		}
		for _, one := range deleted {
			if s.Find(one.Caller, one.ID) != nil {
				t.Fatalf("step %d: the deleted session %s works", step, one.Tag)
			}
		}
		if keys := countKeys(t, db, deletedKeyPrefix); keys > 2*limit+len(callers) {
			t.Fatalf("step %d: %d keys", step, keys)
		}
	}
}

func TestAFloodOfSessionsLeavesAnothersAlone(t *testing.T) {
	db, noisy, quiet := storetest.New(t), &authn.Principal{ID: "noisy"}, &authn.Principal{ID: "quiet"}
	s := orPanic(Open(db, nil, ownShare))
	idle, deleted := s.Begin(quiet, mcp.March2025, nil), s.Begin(quiet, mcp.March2025, nil)
	orPanic(0, s.Delete(deleted))
	s = orPanic(Open(db, nil, ownShare))
	s.deleted.limit = 16
	cached := s.Begin(quiet, mcp.March2025, nil)
	for i := range 3 * maxCached {
		if begun := s.Begin(noisy, mcp.March2025, nil); i%64 == 0 {
			orPanic(0, s.Delete(begun))
		}
	}
	if s.Find(quiet, idle.ID) == nil || s.Find(quiet, deleted.ID) != nil || s.Find(quiet, cached.ID) != cached {
		t.Error("the other credential's sessions have changed")
	}
	if s.usage.Held(noisy.ID) > maxCached {
		t.Errorf("%d sessions are in memory", s.usage.Held(noisy.ID))
	}
}

func TestACredentialReplacesOnlyItsOwnPreferencesAndThoseOfTheRevoked(t *testing.T) {
	const limit = 8
	db := storetest.New(t)
	credentials := openCredentials(t, db)
	newToken := func(name string) string {
		token, _, err := credentials.Create(credentials.Local(), name, authz.ScopeSpec{}, time.Time{})
		return orPanic(token.ID, err)
	}
	var p *Preferences
	// fill returns how many of count sessions keep their level, through a restart.
	fill := func(id string, count int) int {
		p = orPanic(OpenPreferences(db, credentials))
		p.limit = limit
		for i := range count {
			key := fmt.Sprint(preferenceKeyPrefix, id, "/", i)
			orPanic(0, p.Change(id, key, func(asked *Preference) { asked.LogLevel = "debug" }))
			if p.Get(key).LogLevel != "debug" {
				t.Fatalf("%s was not kept", key)
			}
		}
		return countKeys(t, db, preferenceKeyPrefix+id)
	}
	first, second := newToken("first"), newToken("second")
	got := []int{fill(first, 30), fill(second, 30), fill(newToken("third"), 1), fill(first, 0)}
	orPanic(credentials.Revoke(credentials.Local(), first))
	got = append(got, fill(second, 60), fill(first, 0))
	if want := []int{limit, limit / 2, 1, limit, limit - 1, 0}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func openCredentials(t *testing.T, db store.Store) *authn.Registry {
	log := orPanic(audit.Open(db, audit.Retention{Age: time.Hour, ManagementBytes: math.MaxInt32}, zerolog.Nop()))
	t.Cleanup(log.Close)
	return orPanic(authn.Open(db, log, ""))
}

func TestAMembersTokensHaveOneShareAndLeaveNothingBehind(t *testing.T) {
	const limit = 8
	db := storetest.New(t)
	credentials := openCredentials(t, db)
	credentials.SetUser(authz.User{ID: "user_ada", Name: "ada", Role: authz.Member})
	newToken := func(user string, n int) *authn.Principal {
		name := fmt.Sprint(n)
		_, secret, err := credentials.CreateFor(credentials.Local(), user, name, authz.ScopeSpec{}, time.Time{})
		return orPanic(credentials.AuthenticateMCP(orPanic(secret, err)))
	}
	s, p := orPanic(Open(db, nil, credentials.ShareOf)), orPanic(OpenPreferences(db, credentials))
	s.deleted.limit, p.limit = limit, limit
	setLevel := func(open *Session) error {
		return p.Change(open.Caller.ID, open.Key(""), func(asked *Preference) { asked.LogLevel = "debug" })
	}
	quiet := newToken(authz.FirstUser, 0)
	var idle []*Session
	for range 200 {
		idle = append(idle, s.Begin(quiet, mcp.March2025, nil))
	}
	orPanic(0, s.Delete(s.Begin(quiet, mcp.March2025, nil)))
	for n := range 40 {
		noisy := newToken("user_ada", n)
		for range 200 {
			s.Begin(noisy, mcp.March2025, nil)
		}
		orPanic(0, setLevel(s.Begin(noisy, mcp.March2025, nil)))
		orPanic(0, s.Delete(s.Begin(noisy, mcp.March2025, nil)))
	}
	if slices.ContainsFunc(idle, func(open *Session) bool { return s.Find(quiet, open.ID) != open }) {
		t.Error("another user's sessions were pushed out")
	}
	if err := setLevel(idle[0]); err != nil || s.deleted.minStartTime(quiet.ID) != 0 {
		t.Errorf("another user has no room for a preference (%v), or has lost a deletion", err)
	}

	orPanic(0, credentials.RemoveUser("user_ada", store.Detached(db)))
	orPanic(0, s.Delete(idle[1]))
	if keys := countKeys(t, db, deletedKeyPrefix); keys != 2 || len(s.deleted.byCredential) != 1 {
		t.Errorf("%d keys of %d credentials are left", keys, len(s.deleted.byCredential))
	}
}
