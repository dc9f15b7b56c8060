//go:build cluster

package authn

import (
	"fmt"
	"testing"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/storetest"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/fault"
)

// openUntold returns a Registry that nobody tells of changes, so it learns of them only when a write of its is refused.
func openUntold(t *testing.T, db storetest.Database) *fixture {
	s := db.Open(t)
	log := must.Get(audit.Open(s, audit.Retention{Age: time.Hour, ManagementBytes: 1 << 30}, zerolog.Nop()))
	t.Cleanup(log.Close)
	return &fixture{Registry: must.Get(Open(s, log, ""))}
}

func TestABackgroundWriteUndoesNothingThatAnotherBrokerChanged(t *testing.T) {
	t.Parallel()
	db := storetest.NewDatabase(t)
	behind := openUntold(t, db)
	revoked, edited := behind.grant("/mcp"), behind.grant("/mcp")
	other := openUntold(t, db)
	must.Get(other.RevokeGrant(other.Local(), revoked.ID))
	must.Get(other.EditGrant(other.Local(), edited.ID, makeReadOnly))

	later := time.Now().Add(2 * saveUseInterval).Unix()
	for _, c := range behind.byID {
		c.used.Store(later)
	}
	behind.useIsDue.Store(true)
	must.Do(behind.saveLastUse())
	for _, f := range []*fixture{behind, openUntold(t, db)} {
		grants := f.Grants()
		check.Equal(t, "the grants", fmt.Sprint(len(grants), grants[0].ReadOnly, grants[0].LastUsed.Unix()),
			fmt.Sprint(1, true, later))
	}
}

func TestBrokersThatCountApartAddUpWhatTheyStore(t *testing.T) {
	t.Parallel()
	db := storetest.NewDatabase(t)
	a := openUntold(t, db)
	_, secret, err := a.Create(a.Local(), "t", authz.ScopeSpec{Rates: []string{"9/h"}}, time.Time{})
	must.Do(err)
	all := []*fixture{a, openUntold(t, db), openUntold(t, db)}
	for _, f := range all {
		must.Do(f.holderOf(secret).Charge(2))
		must.Do(f.counter.save())
	}
	check.Equal(t, "the use", fmt.Sprint(openUntold(t, db).Tokens()[0].RateUse), "[{9/h 9 6}]")
}

func TestNoTokenIsMadeForAUserWhomAnotherBrokerHasRemoved(t *testing.T) {
	t.Parallel()
	db := storetest.NewDatabase(t)
	behind := openUntold(t, db)
	behind.SetUser(ada(true))
	must.Do(store.Detached(db.Open(t))(func(tx store.Tx) error { return tx.Delete(UserKeyPrefix + "user_ada") }))
	_, _, err := behind.CreateFor(behind.Local(), "user_ada", "t", authz.ScopeSpec{}, time.Time{})
	check.Equal(t, "the refusal", fault.CodeOf(err), fault.NotFound)
}
