//go:build cluster

package cluster

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

// newApprovers returns three brokers with a node whose "wait" is open, and at each a client that needs approval.
func newApprovers(t *testing.T) (all []*testbed.Broker, careful []testbed.Client, g *mock.Gate) {
	all, g = testbed.NewCluster(t, 3, recordAtOnce), mock.NewGate()
	g.Release()
	all[0].NewNode("n", testbed.WithTools(g.Tool()))
	token := all[0].NewApprovalToken("careful").Token
	for _, b := range all {
		careful = append(careful, b.WithToken(token))
	}
	return all, careful, g
}

func decideAt(b *testbed.Broker, id, decision string) error {
	return b.TryManage(http.MethodPost, "/v1/approvals/"+id+"/"+decision, nil, nil)
}

func allowancesAt(b *testbed.Broker) []approval.Allowance {
	var list api.AllowanceList
	b.Manage(http.MethodGet, "/v1/allowances", nil, &list)
	return list.Allowances
}

// awaitRequest waits until a broker lists just one request, whose client has left or has not.
func awaitRequest(b *testbed.Broker, left bool) (listed approval.Call) {
	b.T.Helper()
	check.Eventually(b.T, fmt.Sprint("a request with client_left ", left), func() bool {
		listed = b.AwaitApprovals(1)[0]
		return listed.ClientLeft == left
	})
	return listed
}

func callAndGiveUp(c testbed.Client, watcher *testbed.Broker) approval.Call {
	c.T.Helper()
	ctx, leave := context.WithCancel(c.T.Context())
	defer leave()
	gone := testbed.Async(func() testbed.Response { return c.CallModern(ctx, "wait", "{}") })
	awaitRequest(watcher, false)
	leave()
	check.Receive(c.T, gone)
	return awaitRequest(watcher, true)
}

func TestADecisionIsTakenOnceThroughAnyBroker(t *testing.T) {
	t.Parallel()
	all, careful, g := newApprovers(t)
	for _, size := range []int{1, 50_000} {
		arguments := `{"text":"` + strings.Repeat("<", size) + `"}`
		call := careful[0].CallAsync("wait", arguments)
		listed := all[1].AwaitApprovals(1)[0]
		check.Equal(
			t,
			"as its own broker lists it",
			fmt.Sprint(listed) == fmt.Sprint(all[0].AwaitApprovals(1)[0]),
			true,
		)
		var decisions []<-chan error
		for _, b := range all {
			decisions = append(decisions, testbed.Async(func() error { return decideAt(b, listed.ID, "allow") }))
		}
		taken := 0
		for _, decision := range decisions {
			if check.Receive(t, decision) == nil {
				taken++
			}
		}
		check.Equal(t, "decisions taken", taken, 1)
		check.Equal(t, "the result", check.Receive(t, call).Text(t), arguments)
	}
	check.Equal(t, "runs", len(g.Started), 2)

	member, other := all[0].NewUser("ada", authz.Member), all[0].NewUser("bob", authz.Member)
	all[0].SetReach("ada", admin.ScopeChange{Nodes: []string{"n"}})
	token := member.NewToken(admin.TokenRequest{Name: "own", ScopeSpec: authz.ScopeSpec{Approve: true}}).Token
	call := all[1].WithToken(token).CallAsync("wait", `{"secret":"of ada"}`)
	listed := all[2].AwaitApprovals(1)[0]
	check.Equal(t, "for an admin", fmt.Sprint(listed.User, listed.Withheld, string(listed.Arguments)), "adatrue{}")
	check.Lacks(t, other.API(http.MethodGet, "/v1/approvals", nil).Body, listed.ID)
	other.API(http.MethodPost, "/v1/approvals/"+listed.ID+"/allow", nil).Contains(t, http.StatusNotFound)
	member.Get("/console/activity").Contains(t, http.StatusOK, listed.ID, "of ada")
	member.Manage(http.MethodPost, "/v1/approvals/"+listed.ID+"/deny", nil, nil)
	check.Receive(t, call).Fails(t, "denied")
	check.Equal(t, "who denied", all[2].AuditRecords("action=approval.deny")[0].User, "ada")
}

func TestARetryFindsItsRequestAndItsAllowanceOnAnotherBroker(t *testing.T) {
	t.Parallel()
	all, careful, g := newApprovers(t)
	left := callAndGiveUp(careful[0], all[2])
	check.Equal(t, "the retry's request", callAndGiveUp(careful[1], all[2]).ID, left.ID)
	check.Equal(t, "allowing", decideAt(all[0], left.ID, "allow"), nil)
	var calls []<-chan testbed.CallResult
	for _, c := range []testbed.Client{careful[0], careful[2], careful[2]} {
		calls = append(calls, c.CallAsync("wait", "{}"))
	}
	check.Receive(t, g.Started)
	waiting := all[1].AwaitApprovals(2)
	check.Equal(t, "further runs, and allowances", len(g.Started)+len(allowancesAt(all[0])), 0)

	calls = append(calls, careful[1].CallAsync("wait", `{"other":1}`))
	all[0].AwaitApprovals(3)
	check.Equal(t, "allowing the tool", decideAt(all[1], waiting[0].ID, "allow-tool"), nil)
	for _, call := range calls {
		check.Receive(t, call).Text(t)
	}
	for _, c := range careful {
		c.Call("wait", "{}").Text(t)
	}
	check.Equal(t, "uses", allowancesAt(all[1])[0].Uses, 5)
	all[1].Manage(http.MethodDelete, "/v1/allowances/"+waiting[0].ID, nil, nil)
	callAndGiveUp(careful[2], all[0])
}

func TestARollingRestartKeepsRequestsAndAllowances(t *testing.T) {
	t.Parallel()
	all, careful, g := newApprovers(t)
	roll := func() {
		for _, b := range all {
			b.Restart()
		}
	}
	handle := newHandle(careful[0], "wait", "held")
	id := awaitRequest(all[1], false).ID
	roll()
	check.Equal(t, "the request", awaitRequest(all[1], false).ID, id)
	all[0].AwaitOnline("n", true)
	check.Equal(t, "allowing the tool", decideAt(all[2], id, "allow-tool"), nil)
	check.Contains(t, resultOf(careful[1], handle, 60).Text(t), "held", `"ok":1`)
	roll()
	all[0].AwaitOnline("n", true)
	careful[0].Call("wait", "{}").Text(t)
	check.Equal(t, "runs", len(g.Started), 2)
}

func TestAnAllowanceCoversCallsWhileItsBrokerStops(t *testing.T) {
	t.Parallel()
	all := testbed.NewCluster(t, 3, func(c *broker.Config) { c.Timing.Drain = time.Minute })
	stopping, other := all[0], all[1]
	other.NewNode("n", testbed.WithTools(mock.Renamed(mock.Echo, "change", false)))
	stopping.AwaitTools(other.ToolNames())
	token := other.NewApprovalToken("careful").Token
	first := stopping.WithToken(token).CallAsync("change", "{}")
	check.Equal(t, "allowing the tool", decideAt(other, other.AwaitApprovals(1)[0].ID, "allow-tool"), nil)
	check.Receive(t, first).Text(t)

	body, upload := io.Pipe()
	request := must.Get(http.NewRequestWithContext(t.Context(), http.MethodPost, stopping.URL+"/mcp", body))
	request.Header.Set("Content-Type", "application/json")
	late := testbed.Async(func() string {
		response, err := stopping.WithToken(token).RoundTrip(request)
		must.Do(err)
		defer response.Body.Close()
		return string(must.Get(io.ReadAll(response.Body)))
	})
	must.Get(io.WriteString(upload, " "))
	uncovered := stopping.WithToken(other.NewApprovalToken("uncovered").Token).CallAsync("change", "{}")
	other.AwaitApprovals(1)

	var callers sync.WaitGroup
	var stopped atomic.Bool
	for range 4 { // some look for the allowance while it is on its way
		callers.Go(func() {
			for !stopped.Load() {
				if got := other.WithToken(token).Call("change", "{}"); !got.Succeeded() {
					t.Errorf("a call at another broker got %s %v", got.Body, got.Err)
				}
			}
		})
	}
	defer callers.Wait()
	defer stopped.Store(true)
	callers.Go(stopping.Stop)
	check.Receive(t, uncovered).Fails(t, "The broker is stopping")
	must.Get(io.WriteString(upload, testbed.ToolCall("1", "change", `{"mark":"came late"}`)))
	must.Do(upload.Close())
	check.Contains(t, check.Receive(t, late), "came late")
}
