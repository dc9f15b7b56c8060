package authn

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/fault"
)

var sharedNode = authz.Node{ID: "n", UserID: authz.FirstUser}

func ada(allNodes bool, rates ...string) authz.User {
	reach := authz.Reach{AllNodes: allNodes, ScopeSpec: authz.ScopeSpec{Rates: rates}}
	return authz.User{ID: "user_ada", Name: "ada", Role: authz.Member, Reach: reach}
}

func disabled(user authz.User) authz.User {
	user.Disabled = true
	return user
}

func (f *fixture) adasToken(name string, rates ...string) (secret string) {
	_, secret, err := f.CreateFor(f.Local(), "user_ada", name, authz.ScopeSpec{Rates: rates}, time.Time{})
	return must.Get(secret, err)
}

func (f *fixture) holderOf(secret string) *Principal { return must.Get(f.AuthenticateMCP(secret)) }

func TestAChangeOfAUserCancelsTheirWorkBeforeItReturns(t *testing.T) {
	auditor := ada(true)
	auditor.Role = authz.Auditor
	for name, c := range map[string]struct {
		change func(*fixture)
		want   error
	}{
		"rates":    {func(f *fixture) { f.SetUser(ada(true, "1/m")) }, nil},
		"narrowed": {func(f *fixture) { f.SetUser(ada(false)) }, errEdited},
		"demoted":  {func(f *fixture) { f.SetUser(auditor) }, errEdited},
		"disabled": {func(f *fixture) { f.SetUser(disabled(ada(true))) }, errRevoked},
		"removed":  {func(f *fixture) { must.Do(f.RemoveUser("user_ada", f.unaudited)) }, errRevoked},
	} {
		withRegistry(t, func(t *testing.T, f *fixture) {
			f.SetUser(ada(true))
			p := f.holderOf(f.adasToken("t"))
			ctx, release := p.BindWhile(t.Context(), func() bool { return p.Scope().AllowsNode(sharedNode) })
			defer release()
			c.change(f)
			check.Equal(t, name, context.Cause(ctx), c.want)
			check.Equal(t, name+": the name for the audit log", p.User().Name, "ada")
		})
	}
}

func TestEnablingRestoresATokenButNotItsOldPrincipal(t *testing.T) {
	withRegistry(t, func(t *testing.T, f *fixture) {
		f.SetUser(ada(true))
		secret := f.adasToken("t", "2/m")
		old := f.holderOf(secret)
		must.Do(old.Charge(2))
		f.SetUser(disabled(ada(true)))
		_, err := f.AuthenticateMCP(secret)
		_, found := f.Lookup(old.ID)
		check.Equal(t, "while disabled", fmt.Sprint(fault.CodeOf(err), " ", found), "UNAUTHORIZED false")
		f.SetUser(ada(true))
		check.Equal(t, "the old principal", old.Valid() || old.Scope().AllowsNode(sharedNode), false)
		check.Equal(t, "the new one", f.holderOf(secret).Scope().AllowsNode(sharedNode), true)
		must.Do(f.counter.save())
		f.restart()
		f.SetUser(ada(true))
		check.Equal(t, "a call past its rate", fault.CodeOf(f.holderOf(secret).Charge(1)), fault.RateLimited)
	})
}

func TestNoPrincipalMissesAChangeOfItsUser(t *testing.T) {
	withRegistry(t, func(t *testing.T, f *fixture) {
		for round := range 100 {
			f.SetUser(ada(true))
			valid, end := context.WithCancel(t.Context())
			attached := make([]*Principal, 8)
			var all sync.WaitGroup
			for i := range attached {
				all.Go(func() {
					attached[i] = f.Attach(
						NewPrincipal(valid, Owner, "p", "p", authz.FullScope()),
						Holder{UserID: "user_ada"},
					)
				})
			}
			all.Go(f.Recheck)
			all.Go([]func(){
				func() { f.SetUser(ada(false)) },
				func() { f.SetUser(disabled(ada(true))) },
				func() { must.Do(f.RemoveUser("user_ada", f.unaudited)) },
			}[round%3])
			all.Wait()
			for _, p := range attached {
				if p.Scope().AllowsNode(sharedNode) || p.Valid() != (round%3 == 0) {
					t.Fatalf("round %d left a principal with its rights", round)
				}
			}
			end()
		}
		synctest.Wait()
		check.Equal(t, "the users with principals", len(f.users.attached), 0)
	})
}

func TestAMembersRatesCountForAllOfTheirCredentials(t *testing.T) {
	withRegistry(t, func(t *testing.T, f *fixture) {
		f.SetUser(ada(true, "5/h"))
		narrow, wide := f.adasToken("narrow", "2/h"), f.adasToken("wide")
		check.Equal(t, "their shares", f.holderOf(narrow).Share(), f.holderOf(wide).Share())
		must.Do(f.holderOf(narrow).Charge(2))
		check.Contains(t, f.holderOf(narrow).Charge(1).Error(), "This credential has reached", "2/h")
		must.Do(f.holderOf(wide).Charge(3)) // the refused call has not counted
		must.Do(f.counter.save())
		f.restart()
		f.SetUser(ada(true, "5/h"))
		fresh := f.holderOf(f.adasToken("fresh", "1/d"))
		check.Contains(t, fresh.CheckRoom().Error()+fresh.Charge(1).Error(), "This user has reached", "5/h")
		check.Equal(t, "the use", fmt.Sprint(f.UserRateUse("user_ada")), "[{5/h 5 5}]")
		time.Sleep(time.Hour)
		must.Do(fresh.Charge(1)) // nor has that one, for the token
		must.Do(f.RemoveUser("user_ada", f.unaudited))
		must.Do(f.counter.save())
		f.restart()
		check.Equal(t, "what is left of her use", f.counter.byID["user_ada"], nil)
	})
}

func TestWhatOthersMakeForAUserIsDelegated(t *testing.T) {
	withRegistry(t, func(t *testing.T, f *fixture) {
		f.SetUser(ada(true))
		nobody := NewPrincipal(t.Context(), "plugin", "plugin_x", "x", authz.FullScope())
		delegated := f.holderOf(f.adasToken("t"))
		makers := map[string]*Principal{"an admin": f.Local(), "nobody": nobody, "delegated": delegated}
		for name, maker := range makers {
			check.Equal(t, name, maker.HolderFor("user_ada").MadeBy != "", true)
		}
		check.Equal(t, "her own", f.Local().HolderFor(authz.FirstUser).MadeBy, "")
	})
}

func TestTheHostActsAsTheOldestAdminOnceTheFirstIsNone(t *testing.T) {
	withRegistry(t, func(t *testing.T, f *fixture) {
		f.SetUser(authz.User{ID: "user_a", Role: authz.Admin, CreatedAt: time.Now()})
		f.SetUser(authz.User{ID: "user_b", Role: authz.Admin, CreatedAt: time.Now().Add(-time.Hour)})
		for role, want := range map[authz.Role]string{authz.Admin: "user_first false", authz.Member: "user_b true"} {
			f.SetUser(authz.User{ID: authz.FirstUser, Role: role})
			for _, p := range []*Principal{f.local, f.api} {
				check.Equal(t, p.Name, fmt.Sprint(p.User().ID, " ", p.Actor().Delegated), want)
			}
		}
	})
}

func TestAShareFollowsTheRole(t *testing.T) {
	withRegistry(t, func(t *testing.T, f *fixture) {
		user := ada(true)
		user.Role = authz.Admin
		f.SetUser(user)
		p := f.holderOf(f.adasToken("t"))
		check.Equal(t, "an admin's", p.Share(), p.ID)
		f.SetUser(ada(true))
		check.Equal(t, "after a demotion", p.Share(), user.ID)
		f.SetUser(user)
		check.Equal(t, "after a promotion", p.Share(), p.ID)
	})
}

func TestAMembersCredentialsAreBoundedInNumberAndSize(t *testing.T) {
	withRegistry(t, func(t *testing.T, f *fixture) {
		f.SetUser(ada(true))
		large := authz.ScopeSpec{Tools: []string{strings.Repeat("a", maxScopeBytes)}}
		create := func(userID string, scope authz.ScopeSpec) error {
			_, _, err := f.CreateFor(f.Local(), userID, "last", scope, time.Time{})
			return err
		}
		check.Contains(t, fmt.Sprint(create("user_ada", large)), "8 KiB")
		grant := Grant{Token: Token{Holder: Holder{UserID: "user_ada"}, ScopeSpec: large}}
		_, err := f.CreateGrant(grant, TokenTTLs{}, nil)
		check.Contains(t, fmt.Sprint(err), "8 KiB")
		first := f.holderOf(f.adasToken("first"))
		_, err = f.EditToken(f.Local(), first.ID, func(s *authz.ScopeSpec, _ *time.Time) error {
			*s = large
			return nil
		})
		check.Contains(t, fmt.Sprint(err), "8 KiB")
		for n := range maxHeldInShare - 1 {
			f.adasToken(fmt.Sprint(n))
		}
		check.Contains(t, fmt.Sprint(create("user_ada", authz.ScopeSpec{})), "500 tokens")
		check.Equal(t, "an admin's", create(authz.FirstUser, large), nil)
	})
}
