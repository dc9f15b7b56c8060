package storage

import (
	"bytes"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/platform/store/storetest"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/fixture"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// auditedTransactions asks the database itself. It returns "ACTION: KEY KEY" for each record, with the other
// keys that its transaction wrote or deleted.
func auditedTransactions(dataDir string) (transactions []string) {
	for _, written := range must.Get(storetest.Transactions(dataDir)) {
		var keys []string
		var lines []byte
		for key, stored := range written {
			if strings.HasPrefix(key, "audit/") {
				lines = append(lines, stored...)
			} else {
				keys = append(keys, key)
			}
		}
		slices.Sort(keys)
		for line := range bytes.Lines(lines) {
			transactions = append(transactions,
				must.Decode[audit.Record](string(line)).Action+": "+strings.Join(keys, " "))
		}
	}
	return transactions
}

func TestEachChangeSharesATransactionWithItsRecord(t *testing.T) {
	testbed.NeedsOneBroker(t, "it reads badger's own record of transactions")
	t.Parallel()
	b := testbed.NewBroker(t)
	b.Pair("n", b.URL)
	b.ChangeNode("n", fleet.Change{AddTags: []string{"lab"}})
	b.Manage(http.MethodDelete, "/v1/nodes/n", nil, nil)

	web := b.SignInOwner()
	app := b.NewOAuthClient("app")
	app.PostForm("/oauth/revoke", testbed.Form("client_id", app.ID, "token", web.Grant(app).Refresh))
	var account user.Summary
	b.Manage(http.MethodGet, "/v1/owner", nil, &account)
	b.Manage(http.MethodDelete, "/v1/owner/sign-ins/"+account.SignIns[0].ID, nil, nil)
	b.Manage(http.MethodPut, "/v1/owner", user.Reset{Recover: true}, nil)
	b.Manage(http.MethodPut, "/v1/owner", user.Reset{Recover: true, Password: testbed.OwnerPassword}, nil)

	b.Install(testbed.Alpha, fixture.Options{Name: "beta"})
	b.CallAlpha("apply", "put m/a 1").Text(t)
	b.Install(fixture.Options{Name: "alpha", Version: "2", Migrations: 1})
	check.Contains(t, b.ConfigureAlpha(`{"colour":"red"}`), "red")
	b.CallAlphaAsOwner("revoke", strings.Fields(b.CallAlphaAsOwner("issue", "agent", "ada"))[0])
	for _, action := range []string{"restart", "disable", "enable"} {
		b.Manage(http.MethodPost, "/v1/plugins/alpha/"+action, nil, nil)
	}
	b.Manage(http.MethodDelete, "/v1/plugins/beta", nil, nil)
	b.Manage(http.MethodDelete, "/v1/plugins/alpha?purge=true", nil, nil)
	b.Manage(http.MethodDelete, "/v1/tokens/everything", nil, nil)
	b.Invite("ada", authz.Member)
	b.SetReach("ada", admin.ScopeChange{AllNodes: true})
	b.EditUser("ada", admin.UserChange{Disabled: new(true)})
	b.Manage(http.MethodDelete, "/v1/users/ada", nil, nil)
	b.Stop()

	transactions := auditedTransactions(b.Config.DataDir)
	for pattern, count := range map[string]int{
		"token.create: token/": 1, "token.revoke: token/": 1, "pairing.create: pairing/": 1,
		"node.pair: node/.* pairing/": 1, "node.change: node/": 1,
		"node.remove: bindings/.* manifest/.* node/": 1,

		"owner.init: user/": 1, "owner.sign_in: user/": 1, "owner.sign_out: user/": 1, "owner.link: user/": 1,
		"owner.recover: user/": 1, "grant.consent: client/": 1, "grant.create: grant/": 1, "grant.revoke: grant/": 1,
		"plugin.install: plugin/": 2, "plugin.config: plugin-data/alpha/settings": 1, "plugin.restart: plugin/alpha": 1,
		"plugin.disable: plugin/alpha": 1, "plugin.enable: plugin/alpha": 1, "plugin.remove: plugin/beta": 1,
		"plugin.purge: plugin/alpha": 1, "alpha.credential.(issue|revoke): plugin-data/alpha/credential/": 2,
		"user.(invite|edit|disable): user/": 3, "user.remove: .*user-removal/.* user/": 1,
		// The end of a migration, which leaves no moment with the old program on the new data.
		"plugin.install: plugin-data/alpha/state plugin/alpha": 1,
	} {
		matches := regexp.MustCompile("^" + pattern).MatchString
		found := slices.DeleteFunc(slices.Clone(transactions), func(text string) bool { return !matches(text) })
		if len(found) != count {
			t.Errorf("%d transactions like %q, want %d", len(found), pattern, count)
		}
	}
}

func TestAPurgeThatWasCutShortFinishesAtTheNextStart(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.Install(testbed.Alpha)
	b.CallAlpha("apply", "put k purged").Text(t)
	b.RestartAfterWriting("plugin/alpha", `{"purging":true}`)
	check.Contains(t, fmt.Sprint(b.TryManage(http.MethodDelete, "/v1/plugins/alpha?purge=true", nil, nil)), "NOT_FOUND")
	b.Install(testbed.Alpha)
	b.CallAlpha("get", "k").Fails(t, "NOT_FOUND")
}
