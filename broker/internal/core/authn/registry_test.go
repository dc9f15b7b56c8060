package authn

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/storetest"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/fault"
)

var ttls = TokenTTLs{Access: 5 * time.Second, Grace: 2 * time.Second}

// failingStore refuses every write while err is set.
type failingStore struct {
	store.Store
	err error
}

func (s *failingStore) Update(ctx context.Context, change func(store.Tx) error) error {
	if s.err != nil {
		return s.err
	}
	return s.Store.Update(ctx, change)
}

type fixture struct {
	*Registry
	db *failingStore
}

// withRegistry runs test on a fake clock, which time.Sleep advances at once.
func withRegistry(t *testing.T, test func(*testing.T, *fixture)) {
	db := &failingStore{Store: storetest.New(t)}
	// The store's own goroutines keep the real clock, so each transaction leaves the bubble.
	calls, results := make(chan func() error), make(chan error)
	defer close(calls)
	go func() {
		for call := range calls {
			results <- call()
		}
	}()
	db.Store = outsideBubble{db.Store, calls, results}
	synctest.Test(t, func(t *testing.T) {
		log := must.Get(audit.Open(db, audit.Retention{Age: 1000 * time.Hour, ManagementBytes: 1 << 30}, zerolog.Nop()))
		defer log.Close()
		test(t, &fixture{must.Get(Open(db, log, "api secret")), db})
	})
}

type outsideBubble struct {
	store.Store
	calls   chan func() error
	results chan error
}

func (s outsideBubble) View(ctx context.Context, read func(store.Tx) error) error {
	s.calls <- func() error { return s.Store.View(ctx, read) }
	return <-s.results
}

func (s outsideBubble) Update(ctx context.Context, change func(store.Tx) error) error {
	s.calls <- func() error { return s.Store.Update(ctx, change) }
	return <-s.results
}

func (s outsideBubble) Follow(f store.Follower) error { return s.View(context.Background(), f.Load) }

func (f *fixture) restart() { f.Registry = must.Get(Open(f.db, f.audit, "api secret")) }

func (f *fixture) token(name string, expires time.Time) (id, secret string) {
	token, secret, err := f.Create(f.Local(), name, authz.ScopeSpec{}, expires)
	return must.Get(token.ID, err), secret
}

func (f *fixture) grant(resource string) Issued {
	return must.Get(f.CreateGrant(Grant{Token: Token{Name: "app"}, ClientID: "client", Resource: resource}, ttls, nil))
}

func (f *fixture) refresh(token string) (Issued, error) {
	return f.Refresh("client", token, ttls, func(Grant) error { return nil })
}

func (f *fixture) accepts(secret string) bool {
	_, err := f.AuthenticateMCP(secret)
	return err == nil
}

func makeReadOnly(scope *authz.ScopeSpec, _ *time.Time) error {
	scope.ReadOnly = true
	return nil
}

func TestASecretOpensOnlyItsOwnRoutes(t *testing.T) {
	withRegistry(t, func(t *testing.T, f *fixture) {
		_, token := f.token("t", time.Time{})
		grant := f.grant("/mcp")
		family, _, _ := strings.Cut(grant.RefreshToken, ".")
		for secret, want := range map[string][2]bool{
			token: {true, false}, grant.AccessToken: {true, false}, "api secret": {false, true},
			grant.RefreshToken: {}, family: {}, string(HashOf(token)): {}, "": {},
		} {
			_, err := f.AuthenticateAPI(secret)
			if got := [2]bool{f.accepts(secret), err == nil}; got != want {
				t.Errorf("%q opens MCP and the API: %v", secret, got)
			}
		}
		if _, err := must.Get(Open(f.db, f.audit, "")).AuthenticateAPI(""); err == nil {
			t.Error("without an API token, the empty one opens the API")
		}
	})
}

func TestTokensAndGrantsAreNotMistakenForEachOther(t *testing.T) {
	withRegistry(t, func(t *testing.T, f *fixture) {
		grant := f.grant("/mcp")
		id, secret := f.token("t", time.Time{})
		_, a := f.Revoke(f.Local(), grant.ID)
		_, b := f.EditToken(f.Local(), grant.Name, makeReadOnly)
		_, c := f.RevokeGrant(f.Local(), id)
		_, d := f.EditGrant(f.Local(), id, makeReadOnly)
		for i, err := range []error{a, b, c, d} {
			if !fault.Is(err, fault.NotFound) {
				t.Errorf("%d: got %v", i, err)
			}
		}
		must.Do(errors.Join(f.RevokeByToken("", secret), f.RevokeMisused(id, "")))
		if !f.accepts(secret) || len(f.Tokens()) != 1 || len(f.Grants()) != 1 {
			t.Errorf("left are %v and %v", f.Tokens(), f.Grants())
		}
		f.token(grant.Name, time.Time{})
		if _, _, err := f.Create(f.Local(), " T ", authz.ScopeSpec{}, time.Time{}); !fault.Is(err, fault.Conflict) {
			t.Errorf("a second token of one name: %v", err)
		}
	})
}

func TestEachKindIsStoredWithItsOwnFieldsAndNoSecret(t *testing.T) {
	withRegistry(t, func(t *testing.T, f *fixture) {
		id, secret := f.token("t", time.Time{})
		grant := f.grant("/mcp")
		for key, want := range map[string]string{
			"token/" + id: "approve created_at hash id name read_only user_id",
			"grant/" + grant.ID: "access approve client_id created_at family generation id last_used name " +
				"read_only redirect_uri resource user_id",
		} {
			fields := must.Get(store.ReadJSON[map[string]any](context.Background(), f.db, key))
			text := string(must.Get(json.Marshal(fields)))
			got := strings.Join(slices.Sorted(maps.Keys(fields)), " ")
			if got != want || strings.Contains(text, secret[:4]) || strings.Contains(text, "nx") {
				t.Errorf("%s holds %s", key, text)
			}
		}
	})
}

// Whatever fails or restarts, a credential works exactly as its last acknowledged change says.
func TestMemoryAndDiskAgreeWithWhatWasAcknowledged(t *testing.T) {
	withRegistry(t, func(t *testing.T, f *fixture) {
		type expected struct {
			id, secret        string
			revoked, readOnly bool
		}
		var all []*expected
		random := rand.New(rand.NewPCG(1, 5))
		for step := range 200 {
			if step%8 == 0 {
				id, secret := f.token(strconv.Itoa(step), time.Time{})
				grant := f.grant("/mcp")
				all = append(all, &expected{id: id, secret: secret}, &expected{id: grant.ID, secret: grant.AccessToken})
			}
			if random.IntN(3) == 0 {
				f.db.err = errors.New("the disk has failed")
			}
			var asToken, asGrant error
			switch e := all[random.IntN(len(all))]; random.IntN(3) {
			case 0:
				_, asToken = f.Revoke(f.Local(), e.id)
				_, asGrant = f.RevokeGrant(f.Local(), e.id)
				e.revoked = e.revoked || asToken == nil || asGrant == nil
			case 1:
				_, asToken = f.EditToken(f.Local(), e.id, makeReadOnly)
				_, asGrant = f.EditGrant(f.Local(), e.id, makeReadOnly)
				e.readOnly = e.readOnly || asToken == nil || asGrant == nil
			default:
				f.restart()
			}
			f.db.err = nil
			for _, e := range all {
				p, err := f.AuthenticateMCP(e.secret)
				_, found := f.Lookup(e.id)
				if (err != nil) != e.revoked || found == e.revoked || err == nil && p.Scope().ReadOnly != e.readOnly {
					t.Fatalf("step %d: %+v: %v", step, e, err)
				}
			}
		}
	})
}

func TestRevokingCancelsOpenWork(t *testing.T) {
	withRegistry(t, func(t *testing.T, f *fixture) {
		id, secret := f.token("t", time.Time{})
		ctx, release := must.Get(f.AuthenticateMCP(secret)).Bind(t.Context())
		defer release()
		must.Get(f.Revoke(f.Local(), id))
		<-ctx.Done()
		if !errors.Is(context.Cause(ctx), errRevoked) {
			t.Errorf("got %v", context.Cause(ctx))
		}
	})
}

func TestCredentialsExpire(t *testing.T) {
	withRegistry(t, func(t *testing.T, f *fixture) {
		_, token := f.token("t", time.Now().Add(ttls.Access))
		grant := f.grant("/mcp")
		time.Sleep(ttls.Access - time.Nanosecond)
		if !f.accepts(token) || !f.accepts(grant.AccessToken) {
			t.Error("one has expired early")
		}
		time.Sleep(time.Nanosecond)
		if f.accepts(token) || f.accepts(grant.AccessToken) {
			t.Error("one has not expired")
		}
		renewed := must.Get(f.refresh(grant.RefreshToken))
		time.Sleep(grantIdleTimeout + time.Second)
		if _, err := f.refresh(renewed.RefreshToken); !errors.Is(err, ErrNoGrant) || len(f.Grants()) > 0 {
			t.Errorf("an idle grant: %v", err)
		}
		f.grant("/mcp")
		if len(f.byID) != 2 || len(f.Tokens()) != 1 {
			t.Error("a new grant must delete expired grants, and no token")
		}
	})
}

func TestAReplacedRefreshTokenWorksForItsGraceAndThenEndsTheGrant(t *testing.T) {
	withRegistry(t, func(t *testing.T, f *fixture) {
		first := f.grant("/mcp")
		if _, err := f.Refresh("other", first.RefreshToken, ttls, nil); !errors.Is(err, ErrNoGrant) {
			t.Errorf("another client: %v", err)
		}
		second := must.Get(f.refresh(first.RefreshToken))
		f.restart()
		again := must.Get(f.refresh(first.RefreshToken))
		if second.RefreshToken == first.RefreshToken || again.RefreshToken != second.RefreshToken {
			t.Error("processes that share a refresh token must all get its successor")
		}
		time.Sleep(ttls.Grace)
		if _, err := f.refresh(first.RefreshToken); !errors.Is(err, ErrReused) || f.accepts(second.AccessToken) {
			t.Errorf("after the grace: %v", err)
		}
	})
}

func TestAGrantKeepsOnlyItsNewestAccessTokens(t *testing.T) {
	withRegistry(t, func(t *testing.T, f *fixture) {
		issued := []Issued{f.grant("/mcp")}
		for i := range maxGrantTokens {
			issued = append(issued, must.Get(f.refresh(issued[i].RefreshToken)))
		}
		if f.accepts(issued[0].AccessToken) || !f.accepts(issued[1].AccessToken) || len(f.byHash) != maxGrantTokens+1 {
			t.Errorf("%d hashes are indexed", len(f.byHash))
		}
	})
}

func TestAnEditCannotWidenAGrantForOneServerOrExpireItInThePast(t *testing.T) {
	withRegistry(t, func(t *testing.T, f *fixture) {
		grant := f.grant("/nodes/n/s/mcp")
		for _, next := range []Token{
			{ScopeSpec: authz.ScopeSpec{Nodes: []string{"m"}}},
			{ScopeSpec: authz.ScopeSpec{Permissions: []string{"p.read"}}},
			{ExpiresAt: time.Now()},
		} {
			_, err := f.EditGrant(f.Local(), grant.ID, func(scope *authz.ScopeSpec, expires *time.Time) error {
				*scope, *expires = next.ScopeSpec, next.ExpiresAt
				return nil
			})
			if !fault.Is(err, fault.InvalidArgument) {
				t.Errorf("%+v: got %v", next, err)
			}
		}
	})
}

func TestANameCannotPassForAnIDATagOrAPath(t *testing.T) {
	for _, name := range []string{
		" ", "..", "a/b", "a,b", "a*", "a\nb", "TAG:x", NewID("token_"), strings.Repeat("é", 101),
	} {
		if _, err := CleanName(name, "token_"); err == nil {
			t.Errorf("%q is accepted", name)
		}
	}
	if name, err := CleanName(" token_for CI ", "token_"); name != "token_for CI" {
		t.Errorf("got %q, %v", name, err)
	}
}

func TestFrequentRefreshesNeitherShortenTheGraceNorGrowTheGrant(t *testing.T) {
	withRegistry(t, func(t *testing.T, f *fixture) {
		ttls := TokenTTLs{Access: time.Hour, Grace: 2 * time.Hour}
		first := f.grant("/mcp")
		refresh := func(token string) (Issued, error) {
			return f.Refresh(first.ClientID, token, ttls, func(Grant) error { return nil })
		}
		const interval, inGrace = 20 * time.Second, 359
		tokens := []string{first.RefreshToken}
		for i := range 400 {
			tokens = append(tokens, must.Get(refresh(tokens[i])).RefreshToken)
			time.Sleep(interval)
		}
		f.restart()
		if kept := len(f.byID[first.ID].Replaced); kept > graceSteps+1 {
			t.Errorf("%d replacements are kept", kept)
		}
		for age := inGrace; age > 0; age -= 7 {
			if issued, err := refresh(tokens[400-age]); err != nil || issued.RefreshToken != tokens[400] {
				t.Fatalf("replaced %v ago: %v", time.Duration(age)*interval, err)
			}
		}
		if _, err := refresh(tokens[400-inGrace-4]); !errors.Is(err, ErrReused) {
			t.Errorf("a minute after the grace: %v", err)
		}
	})
}

func TestAGrantsLastUseIsStoredInTheBackground(t *testing.T) {
	withRegistry(t, func(t *testing.T, f *fixture) {
		grant := must.Get(f.CreateGrant(Grant{Token: Token{Name: "app"}}, TokenTTLs{Access: time.Hour}, nil))
		time.Sleep(saveUseInterval + time.Second)
		f.db.err = errors.New("the disk has failed")
		if !f.accepts(grant.AccessToken) || f.saveLastUse() == nil {
			t.Error("the call must work, and the save fail")
		}
		f.db.err = nil
		must.Do(f.saveLastUse())
		f.restart()
		if used := f.Grants()[0].LastUsed; !used.Equal(time.Now()) {
			t.Errorf("the last use is %v", used)
		}
	})
}
