package e2e

import (
	"bytes"
	"context"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/core/owner"
	"github.com/nexusd/nexusd/broker/internal/e2e/fixture"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/badger"
	"github.com/nexusd/nexusd/broker/internal/platform/store/storetest"
)

// auditedTransactions asks the database itself. It returns "ACTION: KEY KEY" for each record, with the other
// keys that its transaction wrote or deleted.
func auditedTransactions(dataDir string) (transactions []string) {
	for _, written := range value(storetest.Transactions(dataDir)) {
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
			transactions = append(transactions, decode[audit.Record](string(line)).Action+": "+strings.Join(keys, " "))
		}
	}
	return transactions
}

func TestEachChangeSharesATransactionWithItsRecord(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.pair("n", w.url)
	w.change("n", fleet.Change{AddTags: []string{"lab"}})
	w.manage(http.MethodDelete, "/v1/nodes/n", nil, nil)

	v, a := w.newOwner(), w.newApp("app")
	a.postForm("/oauth/revoke", form("client_id", a.ID, "token", v.grant(a).Refresh))
	var account owner.Summary
	w.manage(http.MethodGet, "/v1/owner", nil, &account)
	w.manage(http.MethodDelete, "/v1/owner/sign-ins/"+account.SignIns[0].ID, nil, nil)
	w.manage(http.MethodPut, "/v1/owner", owner.Reset{Recover: true}, nil)
	w.manage(http.MethodPut, "/v1/owner", owner.Reset{Recover: true, Password: ownerPassword}, nil)

	w.mustInstall(alpha, fixture.Options{Name: "beta"})
	w.ask("apply", "put m/a 1").text(t)
	w.mustInstall(fixture.Options{Name: "alpha", Version: "2", Migrations: 1})
	contains(t, w.configure(`{"colour":"red"}`), "red")
	asOwner := func(what string, args ...string) string {
		var result struct{ Content []struct{ Text string } }
		w.manage(http.MethodPost, "/v1/tools/alpha_do/call", fixture.Request{Do: what, Args: args}, &result)
		return result.Content[0].Text
	}
	asOwner("revoke", strings.Fields(asOwner("issue", "agent", "ada"))[0])
	for _, action := range []string{"restart", "disable", "enable"} {
		w.manage(http.MethodPost, "/v1/plugins/alpha/"+action, nil, nil)
	}
	w.manage(http.MethodDelete, "/v1/plugins/beta", nil, nil)
	w.manage(http.MethodDelete, "/v1/plugins/alpha?purge=true", nil, nil)
	w.manage(http.MethodDelete, "/v1/tokens/everything", nil, nil)
	w.stop()

	transactions := auditedTransactions(w.config.DataDir)
	for pattern, count := range map[string]int{
		"token.create: token/": 1, "token.revoke: token/": 1, "pairing.create: pairing/": 1,
		"node.pair: node/.* pairing/": 1, "node.change: node/": 1, "node.remove: manifest/.* node/": 1,
		"owner.init: owner": 1, "owner.sign_in: owner": 1, "owner.sign_out: owner": 1, "owner.link: owner": 1,
		"owner.recover: owner": 1, "grant.consent: client/": 1, "grant.create: grant/": 1, "grant.revoke: grant/": 1,
		"plugin.install: plugin/": 2, "plugin.config: plugin-data/alpha/settings": 1, "plugin.restart: plugin/alpha": 1,
		"plugin.disable: plugin/alpha": 1, "plugin.enable: plugin/alpha": 1, "plugin.remove: plugin/beta": 1,
		"plugin.purge: plugin/alpha": 1, "alpha.credential.(issue|revoke): plugin-data/alpha/credential/": 2,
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
	w := newWorld(t)
	w.mustInstall(alpha)
	w.ask("apply", "put k purged").text(t)
	w.stop()
	db := value(badger.Open(w.config.DataDir, zerolog.Nop()))
	must(db.Update(context.Background(), func(tx store.Tx) error {
		return tx.Set("plugin/alpha", []byte(`{"purging":true}`))
	}))
	must(db.Close())

	w.start()
	contains(t, fmt.Sprint(w.tryManage(http.MethodDelete, "/v1/plugins/alpha?purge=true", nil, nil)), "NOT_FOUND")
	w.mustInstall(alpha)
	w.ask("get", "k").fails(t, "NOT_FOUND")
}
