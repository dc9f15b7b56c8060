//go:build cluster

package cluster

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/storetest"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

func cheapPasswords(c *broker.Config) { c.PasswordKiB = 64 }

// inTurn returns a client of the public URL whose every request goes to the next broker.
func inTurn(brokers []*testbed.Broker) testbed.Client {
	var requests atomic.Int64
	client := brokers[0].Client
	balanced := *client.HTTP
	balanced.Transport = &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, network, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, network, brokers[int(requests.Add(1))%len(brokers)].Config.Listen)
		},
	}
	client.HTTP = &balanced
	return client
}

// together runs do so many times at once, and returns the results in order of their values.
func together(times int, do func(i int) string) []string {
	results := make([]string, times)
	var all sync.WaitGroup
	for i := range times {
		all.Go(func() { results[i] = do(i) })
	}
	all.Wait()
	slices.Sort(results)
	return results
}

func occurrences(results []string, of string) int {
	return len(slices.DeleteFunc(slices.Clone(results), func(result string) bool { return result != of }))
}

func databaseOf(b *testbed.Broker) storetest.Database {
	return storetest.Database{URL: b.Config.Cluster.DatabaseURL, KeyFile: b.Config.Cluster.SealingKeyFile}
}

func TestLostRightsEndCallsAndStreamsOnEveryBroker(t *testing.T) {
	t.Parallel()
	brokers := testbed.NewCluster(t, 3, cheapPasswords)
	home, other, third := brokers[0], brokers[1], brokers[2]
	gate := mock.NewGate()
	home.NewNode("n", testbed.WithTools(gate.Tool(), mock.Echo))
	for name, c := range map[string]struct {
		take func(holder *testbed.User, tokenID string)
		code string
	}{
		"revoked": {func(_ *testbed.User, id string) {
			other.Manage(http.MethodDelete, "/v1/tokens/"+id, nil, nil)
		}, "UNAUTHORIZED"},
		"narrowed": {func(_ *testbed.User, id string) {
			other.Manage(http.MethodPatch, "/v1/tokens/"+id, admin.ScopeChange{Tools: []string{"echo"}}, nil)
		}, "FORBIDDEN"},
		"disabled": {func(holder *testbed.User, _ string) {
			other.EditUser(holder.Name, admin.UserChange{Disabled: new(true)})
		}, "UNAUTHORIZED"},
		"removed": {func(holder *testbed.User, _ string) {
			other.Manage(http.MethodDelete, "/v1/users/"+holder.ID, nil, nil)
		}, "UNAUTHORIZED"},
	} {
		holder := inTurn(brokers).Accept(third.Invite(name, authz.Member))
		other.SetReach(name, admin.ScopeChange{AllNodes: true})
		var token admin.NewToken
		holder.Manage(http.MethodPost, "/v1/tokens", admin.TokenRequest{Name: "t"}, &token)
		stream := third.WithToken(token.Secret).Listen(`{"toolsListChanged":true}`)
		called := home.WithToken(token.Secret).CallAsync("wait", `{"node_id":"n"}`)
		check.Receive(t, gate.Started)

		c.take(holder, token.ID)
		for _, b := range brokers {
			check.Equal(t, name+": the token works", b.Accepts(token.Secret), name == "narrowed")
		}
		check.Receive(t, called).Fails(t, c.code)
		check.Receive(t, gate.Cancelled)
		if name != "narrowed" {
			check.Receive(t, stream.Ended)
		}
	}
}

// deafPair returns two brokers, of which the second hears no announcement.
func deafPair(t *testing.T) (home, deaf *testbed.Broker) {
	var relay *testbed.Relay // the last broker's
	brokers := testbed.NewCluster(t, 2, cheapPasswords, func(c *broker.Config) {
		c.Cluster.PeerListen = strings.TrimPrefix(c.Cluster.PeerURL, "https://")
		relay = testbed.NewRelayTo(t, c.Cluster.PeerListen)
		c.Cluster.PeerURL = relay.URL
	})
	relay.Outage()
	return brokers[0], brokers[1]
}

func TestARevocationHoldsWithinASecondWithoutItsAnnouncement(t *testing.T) {
	t.Parallel()
	home, deaf := deafPair(t)
	// Each revocation comes soon after a poll, which is the worst moment. One may still be quick by luck, or slow on a
	// busy machine.
	quick := 0
	check.Eventually(t, "four revocations in a row that hold within a second", func() bool {
		secret := home.NamedToken("doomed").Token
		check.Eventually(t, "the new token", func() bool { return deaf.Accepts(secret) })
		stream := deaf.WithToken(secret).Listen(`{"toolsListChanged":true}`)
		began := time.Now()
		home.Manage(http.MethodDelete, "/v1/tokens/doomed", nil, nil)
		check.Receive(t, stream.Ended)
		check.Equal(t, "the token works", deaf.Accepts(secret), false)
		if quick++; time.Since(began) >= time.Second {
			quick = 0
		}
		return quick == 4
	})
}

func TestAClientsRevocationCountsAtABrokerThatHasNotHeardOfTheGrant(t *testing.T) {
	t.Parallel()
	home, deaf := deafPair(t)
	ada, app := home.Accept(home.Invite("ada", authz.Member)), home.NewOAuthClient("app")
	revoke := func(token string) int {
		return deaf.WithToken("").PostForm("/oauth/revoke", testbed.Form("client_id", app.ID, "token", token)).Status
	}
	check.Eventually(t, "the client", func() bool { return revoke("unknown") == http.StatusOK })
	for range 3 { // a poll may come in between
		granted := ada.Grant(app)
		check.Equal(t, "the answer", revoke(granted.Refresh), http.StatusOK)
		check.Equal(t, "the grant works", home.Accepts(granted.Access), false)
	}
}

func TestANameIsTakenOnceAndEditsDoNotUndoEachOther(t *testing.T) {
	t.Parallel()
	brokers := testbed.NewCluster(t, 3)
	for _, path := range []string{"/v1/tokens", "/v1/users"} {
		together(6, func(i int) string {
			return fmt.Sprint(brokers[i%3].TryManage(http.MethodPost, path, map[string]string{"name": "twin"}, nil))
		})
		for _, b := range brokers {
			var list any
			b.Manage(http.MethodGet, path, nil, &list)
			check.Equal(t, "twins at "+path, strings.Count(must.Encode(list), `"name":"twin"`), 1)
		}
	}
	changes := []admin.ScopeChange{{ReadOnly: new(true)}, {Approve: new(true)}, {Tools: []string{"echo"}}}
	together(3, func(i int) string {
		brokers[i].Manage(http.MethodPatch, "/v1/tokens/twin", changes[i], nil)
		return ""
	})
	for _, b := range brokers {
		token := listedToken(b, "twin")
		check.Equal(t, "the scope", fmt.Sprint(token.ReadOnly, token.Approve, token.Tools), "true true [echo]")
	}
}

func listedToken(b *testbed.Broker, name string) authn.Token {
	var list struct{ Tokens []authn.Token }
	b.Manage(http.MethodGet, "/v1/tokens", nil, &list)
	return list.Tokens[slices.IndexFunc(list.Tokens, func(token authn.Token) bool { return token.Name == name })]
}

func TestARateLimitCountsForTheClusterAndOutlastsItsBrokers(t *testing.T) {
	t.Parallel()
	brokers := testbed.NewCluster(t, 3)
	limited := brokers[1].ScopedToken("limited", authz.ScopeSpec{Rates: []string{"20/h"}}).Token
	brokers[1].Invite("ada", authz.Member)
	brokers[1].SetReach("ada", admin.ScopeChange{Rates: []string{"7/h"}})
	var adas []string
	for _, name := range []string{"a", "b"} {
		adas = append(adas, brokers[2].NewToken(admin.TokenRequest{Name: name, User: "ada"}).Token)
	}
	admitted := func(calls int, tokens ...string) int {
		return occurrences(together(calls, func(i int) string {
			result := brokers[i%3].WithToken(tokens[i%len(tokens)]).Call("agentdock_context", `{}`)
			if !result.Succeeded() {
				result.Fails(t, "RATE_LIMITED", "Try again in")
			}
			return fmt.Sprint(result.Succeeded())
		}), "true")
	}
	check.Equal(t, "the calls of a user's two tokens", admitted(12, adas...), 7)
	for i, b := range brokers { // each is the oldest in its turn
		check.Equal(t, "the calls within the limit", admitted(5, limited), 5)
		check.Equal(t, "the use in a list", listedToken(brokers[(i+1)%3], "limited").RateUse[0].Used, 5*(i+1))
		b.Restart()
	}
	check.Equal(t, "the calls that were left", admitted(12, limited), 5)
	check.Equal(t, "those of the user", admitted(3, adas...), 0)

	brokers[2].Manage(http.MethodDelete, "/v1/tokens/limited", nil, nil)
	brokers[2].Manage(http.MethodDelete, "/v1/users/ada", nil, nil)
	for _, b := range brokers {
		b.Stop()
	}
	left := must.Get(store.ReadAllJSON[any](t.Context(), databaseOf(brokers[0]).Open(t), "usage/"))
	check.Equal(t, "the counts that are left", len(left), 0)
}

func TestASurvivorFinishesTheRemovalOfAUser(t *testing.T) {
	t.Parallel()
	brokers := testbed.NewCluster(t, 3, cheapPasswords)
	ada := inTurn(brokers).Accept(brokers[0].Invite("ada", authz.Member))
	brokers[0].PairWith(ada.NewPairingCode(), "laptop", brokers[0].URL)
	// This is all that a broker has written if it dies right after the removal's commit.
	db := databaseOf(brokers[0]).Open(t)
	must.Do(db.Update(t.Context(), func(tx store.Tx) error {
		must.Do(tx.Delete(authn.UserKeyPrefix + ada.ID))
		return store.SetJSON(tx, "user-removal/"+ada.ID, user.Removal{UserID: ada.ID, HeirID: authz.FirstUser})
	}))
	brokers[0].Stop()
	check.Eventually(t, "the end of the removal", func() bool {
		return len(must.Get(store.ReadAllJSON[user.Removal](t.Context(), db, "user-removal/"))) == 0
	})
	check.Equal(t, "the nodes that are left", len(must.Get(store.ReadAllJSON[any](t.Context(), db, "node/"))), 0)
	check.Equal(t, "the records of that", len(brokers[1].AuditRecords("action=node.remove")), 1)
}

func TestABrokerWithoutItsDatabaseRefusesCallsUntilThatIsBack(t *testing.T) {
	t.Parallel()
	var relay *testbed.Relay
	brokers := testbed.NewCluster(t, 2, func(c *broker.Config) {
		c.Timing.PeerSilence = time.Minute // so that it is not removed meanwhile
		if relay == nil {
			database := must.Get(url.Parse(c.Cluster.DatabaseURL))
			relay = testbed.NewRelayTo(t, database.Host)
			database.Host = strings.TrimPrefix(relay.URL, "https://")
			c.Cluster.DatabaseURL, c.Cluster.MaxLag = database.String(), 3*time.Second
		}
	})
	cut, other := brokers[0], brokers[1]
	gate := mock.NewGate()
	cut.NewNode("n", testbed.WithTools(gate.Tool(), mock.Echo, mock.Mirror))
	doomed, careful := other.NamedToken("doomed").Token, cut.WithToken(other.NewApprovalToken("careful").Token)
	stream := cut.Listen(`{"toolsListChanged":true}`)
	running, waiting := cut.StartGatedCall(gate), careful.CallAsync("mirror", `{"node_id":"n"}`)
	cut.AwaitApprovals(1)
	callLocally := func() error {
		return cut.TryManage(http.MethodPost, "/v1/tools/echo/call", map[string]any{"node_id": "n"}, nil)
	}
	must.Do(callLocally())
	cut.Install(testbed.Alpha)
	callAsPlugin := func() string { // the route calls a tool, and ends its answer with the error's code
		local := api.Client{DataDir: cut.Config.DataDir}
		answer := must.Get(local.Open(t.Context(), http.MethodGet, "/alpha/owner/x", nil))
		defer answer.Close()
		_, code, _ := strings.Cut(string(must.Get(io.ReadAll(answer))), " x ")
		return strings.TrimSpace(code)
	}
	check.Equal(t, "a plugin's call", callAsPlugin(), "")

	relay.Outage()
	other.Manage(http.MethodDelete, "/v1/tokens/doomed", nil, nil)
	const why = "cannot reach its database"
	check.Receive(t, stream.Ended)
	check.Receive(t, gate.Cancelled)
	cut.WithToken(doomed).PostMCP(testbed.RPC("1", "tools/list", "{}")).Contains(t, http.StatusServiceUnavailable, why)
	cut.Get("/readyz").Contains(t, http.StatusServiceUnavailable, why)
	cut.Get("/healthz").Contains(t, http.StatusOK)
	check.Contains(t, fmt.Sprint(callLocally()), why)
	check.Equal(t, "a plugin's call in the outage", callAsPlugin(), "UNAVAILABLE")
	check.Contains(t, fmt.Sprint(cut.TryManage(http.MethodGet, "/readyz", nil, nil)), why)
	other.Get("/readyz").Contains(t, http.StatusOK)

	relay.Restore()
	check.Receive(t, running).Fails(t, "UNAVAILABLE", why) // a job's end is stored before it is told
	check.Receive(t, waiting).Fails(t, "UNAVAILABLE", why)
	check.Eventually(t, "readiness", func() bool { return cut.Get("/readyz").Status == http.StatusOK })
	check.Equal(t, "the revoked token works", cut.Accepts(doomed), false)
	check.Eventually(t, "a call", func() bool { return cut.Call("echo", `{"node_id":"n"}`).Succeeded() })
	must.Do(callLocally())
	check.Equal(t, "a plugin's call after it", callAsPlugin(), "")
}
