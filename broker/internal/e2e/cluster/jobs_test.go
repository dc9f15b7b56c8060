//go:build cluster

package cluster

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

// recordAtOnce has calls recorded almost at once, and a stop wait for none.
func recordAtOnce(c *broker.Config) { c.Timing.RecordAfter, c.Timing.Drain = 20*time.Millisecond, 0 }

// lastMatch returns the group of a pattern's last match.
func lastMatch(t *testing.T, pattern, text string) string {
	t.Helper()
	found := regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1)
	if found == nil {
		t.Fatalf("no %s in %s", pattern, text)
	}
	return found[len(found)-1][1]
}

const (
	jobIDPattern   = `(job_[0-9a-f]+)`
	eventIDPattern = `(?m)^id: (.+)\n`
	adaAnswers     = `{"action":"accept","content":{"name":"Ada"}}`
)

// newHandle starts a tool through fleet_call, with a mark that its result repeats.
func newHandle(c testbed.Client, tool, mark string) string {
	c.T.Helper()
	arguments := fmt.Sprintf(`{"tool":%q,"arguments":{"mark":%q},"wait_seconds":0}`, tool, mark)
	return lastMatch(c.T, jobIDPattern, c.Call("fleet_call", arguments).Text(c.T))
}

func resultOf(c testbed.Client, handle string, seconds int) testbed.CallResult {
	return c.Call("fleet_result", fmt.Sprintf(`{"handle":%q,"wait_seconds":%d}`, handle, seconds))
}

func askTask(c testbed.Client, session []string, method, id string) string {
	return c.PostMCP(testbed.RPC("2", method, fmt.Sprintf(`{"taskId":%q}`, id)), session...).Body
}

func newTask(c testbed.Client, session []string, tool, mark string) string {
	c.T.Helper()
	params := fmt.Sprintf(`{"name":%q,"arguments":{"mark":%q},"task":{}}`, tool, mark)
	return lastMatch(c.T, jobIDPattern, c.PostMCP(testbed.RPC("1", "tools/call", params), session...).Body)
}

// brokenStream starts "wait", and breaks its stream once the call is recorded. It returns the headers that resume it.
func brokenStream(c testbed.Client, mark string) []string {
	c.T.Helper()
	session := c.Initialize("{}")
	ctx, cut := context.WithCancel(c.T.Context())
	defer cut()
	call := testbed.ToolCall("1", "wait", fmt.Sprintf(`{"mark":%q}`, mark))
	stream := c.OpenStreamContext(ctx, http.MethodPost, call, session...)
	stream.Await(c.T, "data: \n\n")
	return append(session, "Last-Event-ID", lastMatch(c.T, eventIDPattern, stream.String()))
}

func awaitStarts(t *testing.T, g *mock.Gate, count int) {
	t.Helper()
	for range count {
		check.Receive(t, g.Started)
	}
}

func noFurtherStarts(t *testing.T, g *mock.Gate) {
	t.Helper()
	check.Equal(t, "further starts and cancels", fmt.Sprint(len(g.Started), len(g.Cancelled)), "0 0")
}

func TestAnyBrokerServesAJob(t *testing.T) {
	t.Parallel()
	all := testbed.NewCluster(t, 3, recordAtOnce)
	a, b, c := all[0], all[1], all[2]
	g := mock.NewGate()
	a.NewNode("n", testbed.WithTools(g.Tool()))
	session := b.NewSession()
	large := strings.Repeat("<é>", 40_000)
	handle, task, resume := newHandle(a.Client, "wait", large), newTask(a.Client, session, "wait", "of the task"),
		brokenStream(a.Client, "of the stream")
	awaitStarts(t, g, 3)

	for _, cancel := range []func(id string){
		func(id string) { b.Call("fleet_result", `{"handle":"`+id+`","cancel":true}`).Text(t) },
		func(id string) { check.Contains(t, askTask(c.Client, session, "tasks/cancel", id), `"cancelled"`) },
		func(id string) { b.Manage(http.MethodPost, "/v1/jobs/"+id+"/cancel", nil, nil) },
	} {
		id := newHandle(a.Client, "wait", "cancelled")
		check.Receive(t, g.Started)
		cancel(id)
		check.Receive(t, g.Cancelled)
		check.Contains(t, resultOf(c.Client, id, 0).Text(t), "CANCELLED")
	}

	var running api.JobList
	c.Manage(http.MethodGet, "/v1/jobs", nil, &running)
	check.Equal(t, "running jobs", len(running.Jobs), 3)
	check.Equal(t, "the oldest", running.Jobs[2].Handle+" "+running.Jobs[2].Who, handle+" everything")
	check.Contains(t, b.Call("fleet_result", "{}").Text(t), handle, task, `"total":6`)
	check.Contains(t, c.PostMCP(testbed.RPC("1", "tasks/list", "{}"), session...).Body, handle, task)

	stranger := b.WithToken(c.NamedToken("stranger").Token)
	resultOf(stranger, handle, 0).Fails(t, "no such handle")
	check.Contains(t, stranger.Call("fleet_result", "{}").Text(t), `"total":0`)
	check.Contains(t, askTask(stranger, stranger.NewSession(), "tasks/cancel", task), "no such task")
	stranger.OpenStream(http.MethodGet, "", resume[2:]...).Await(t, "no record of this call")
	b.OpenStream(http.MethodGet, "", append(b.Initialize("{}"), resume[4:]...)...).Await(t, "no record of this call")
	for _, unknown := range []string{handle + "f", handle + "ffffffffffffffffff", "job_" + strings.Repeat("\x00", 20)} {
		check.Contains(t, b.Call("fleet_result", `{"handle":`+must.Encode(unknown)+`}`).Body, "no such handle")
	}

	fetched := testbed.Async(func() testbed.CallResult { return resultOf(b.Client, handle, 60) })
	outcome := testbed.Async(func() string { return askTask(c.Client, session, "tasks/result", task) })
	resumed := b.OpenStream(http.MethodGet, "", resume...)
	g.Release()
	report := check.Receive(t, fetched).Text(t)
	check.Equal(t, "the report is the owner's", report == resultOf(a.Client, handle, 0).Text(t), true)
	check.Contains(t, report, `"ok":1`)
	check.Contains(t, check.Receive(t, outcome), "of the task")
	resumed.Await(t, "of the stream")
	noFurtherStarts(t, g)
}

func TestAnyBrokerTakesTheAnswerToAQuestion(t *testing.T) {
	t.Parallel()
	all := testbed.NewCluster(t, 2, recordAtOnce)
	a, b := all[0], all[1]
	a.NewFullNode(mock.StdioServer("s", "full"))
	b.AwaitTools(a.ToolNames())

	session := b.Initialize(`{"elicitation":{}}`)
	stream := a.OpenStream(http.MethodPost, testbed.ToolCall("1", "ask", "{}"), session...)
	stream.Await(t, "elicitation/create")
	answer := `{"jsonrpc":"2.0","id":` + lastMatch(t, `"id":("job_[^"]+")`, stream.String()) + `,"result":%s}`
	b.PostMCP(fmt.Sprintf(answer, strings.Replace(adaAnswers, "Ada", "Eve", 1)), b.Initialize("{}")...)
	b.PostMCP(fmt.Sprintf(answer, adaAnswers), session...)
	stream.Await(t, "Hello, Ada")

	modern := func(c testbed.Client, capabilities, method, name, members string) string {
		params := "{" + members + "," + strings.Replace(testbed.ModernMeta, "{}", capabilities, 1) + "}"
		return c.PostMCP(testbed.RPC("1", method, params), testbed.ModernHeaders(method, name)...).Body
	}
	const answers, responses = `{"elicitation":{}}`, `"inputResponses":{"who":` + adaAnswers + `}`
	limited := a.ScopedToken("limited", authz.ScopeSpec{Rates: []string{"1/h"}})
	asked := modern(limited, answers, "tools/call", "ask", `"name":"ask"`)
	again := `"name":"ask",` + lastMatch(t, `("requestState":"[^"]+")`, asked) + "," + responses
	check.Contains(t, modern(b.WithToken(limited.Token), answers, "tools/call", "ask", again), "Hello, Ada")
	check.Contains(t, modern(limited, answers, "tools/call", "ask", again), "RATE_LIMITED") // it was free once

	const tasks = `{"elicitation":{},"extensions":{"io.modelcontextprotocol/tasks":{}}}`
	id := newTask(a.Client, session[:2], "ask", "")
	named := fmt.Sprintf(`"taskId":%q`, id)
	awaitTask := func(text string) {
		check.Eventually(t, "a task with "+text, func() bool {
			return strings.Contains(modern(b.Client, tasks, "tasks/get", id, named), text)
		})
	}
	awaitTask(`"inputRequests":{"who"`)
	modern(b.Client, tasks, "tasks/update", id, named+","+responses)
	awaitTask("Hello, Ada")
}

func TestJobsOutliveEachBrokerAndAllOfThem(t *testing.T) {
	t.Parallel()
	all := testbed.NewCluster(t, 3, recordAtOnce)
	g := mock.NewGate()
	all[0].NewNode("n", testbed.WithTools(g.Tool(), mock.Echo))
	session := all[0].NewSession()
	marks := map[string]string{newTask(all[1].Client, session, "echo", "ended"): "ended"}
	for i := range 6 {
		marks[newHandle(all[i%3].Client, "wait", fmt.Sprint("mark ", i))] = fmt.Sprint("mark ", i)
	}
	resume := brokenStream(all[1].Client, "of the stream")
	awaitStarts(t, g, 7)
	listsAll := func(b *testbed.Broker) {
		t.Helper()
		check.Contains(t, b.Call("fleet_result", "{}").Text(t), `"total":8`)
	}

	for i, b := range all {
		b.Stop()
		listsAll(all[(i+1)%3])
		b.Start()
		listsAll(b)
	}
	for _, b := range all {
		b.Stop()
	}
	all[2].Start()
	listsAll(all[2])
	all[0].Start()
	g.Release()
	for handle, mark := range marks {
		check.Contains(t, resultOf(all[0].Client, handle, 60).Text(t), mark, `"ok":1`)
	}
	all[0].OpenStream(http.MethodGet, "", resume...).Await(t, "of the stream")
	noFurtherStarts(t, g)
}

// throughRelays puts a relay between each broker of a cluster and the database, and notes them in order.
func throughRelays(t *testing.T, relays *[]*testbed.Relay) func(*broker.Config) {
	return func(c *broker.Config) {
		database := must.Get(url.Parse(c.Cluster.DatabaseURL))
		relay := testbed.NewRelayTo(t, database.Host)
		database.Host = strings.TrimPrefix(relay.URL, "https://")
		c.Cluster.DatabaseURL, *relays = database.String(), append(*relays, relay)
	}
}

func TestRecordingWaitsForTheDatabase(t *testing.T) {
	t.Parallel()
	var relays []*testbed.Relay
	all := testbed.NewCluster(t, 2, recordAtOnce, throughRelays(t, &relays))
	a, b := all[0], all[1]
	g := mock.NewGate()
	a.NewNode("n", testbed.WithTools(g.Tool(), mock.Echo))
	before := newHandle(a.Client, "wait", "before")
	check.Receive(t, g.Started)

	for _, relay := range relays {
		relay.Outage()
	}
	long := a.CallAsync("wait", `{"mark":"long"}`)
	check.Receive(t, g.Started)
	during := testbed.Async(func() string { return newHandle(a.Client, "wait", "during") })
	check.Contains(t, resultOf(b.Client, before, 0).Text(t), `"running":1`)
	g.Release()
	check.Receive(t, g.Finished)
	check.Receive(t, g.Finished)
	check.Equal(t, "handles given without a record", len(during), 0)
	for _, relay := range relays {
		relay.Restore()
	}
	check.Contains(t, check.Receive(t, long).Text(t), "long")
	handle := check.Receive(t, during)
	check.Receive(t, g.Started)
	a.Restart()
	check.Contains(t, resultOf(b.Client, before, 60).Text(t), "before", `"ok":1`)
	check.Contains(t, resultOf(b.Client, handle, 60).Text(t), "during", `"ok":1`)
	noFurtherStarts(t, g)
}

func TestTheSurvivorsAdoptTheJobsOfAFrozenBrokerWhichRunsNothingWhenItWakes(t *testing.T) {
	t.Parallel()
	all := testbed.NewCluster(t, 2, func(c *broker.Config) { c.Timing.PeerSilence = 3 * time.Second })
	g, ofRevoked := mock.NewGate(), mock.NewGate()
	all[0].NewNode("n", testbed.WithTools(g.Tool(), mock.Renamed(ofRevoked.Tool(), "other", false)))
	shared, address := all[0].Config.Cluster, freeAddress()
	process, _ := testbed.NewMachine(t).Serve(fmt.Sprintf(
		"--listen %s --public-url %s --peer-silence 3s --drain-delay 0s "+
			"--database-url '%s' --sealing-key-file %s --peer-url https://%s",
		address, all[0].Config.PublicURL, shared.DatabaseURL, shared.SealingKeyFile, freeAddress()))
	frozen := all[0].Client
	frozen.URL = "http://" + address
	var handles []string
	for i := range 8 {
		handles = append(handles, newHandle(frozen, "wait", fmt.Sprint("mark ", i)))
	}
	awaitStarts(t, g, len(handles))
	careful := all[1].NewApprovalToken("careful")
	held := newHandle(frozen.WithToken(careful.Token), "wait", "held")
	all[0].AwaitApprovals(1)

	newHandle(frozen.WithToken(all[0].NamedToken("revoked").Token), "other", "")
	check.Receive(t, ofRevoked.Started)

	testbed.Freeze(t, process.Pid)
	all[0].Manage(http.MethodDelete, "/v1/tokens/revoked", nil, nil)
	var results []<-chan testbed.CallResult
	for i, handle := range handles[:4] { // the others are adopted without being asked for
		fetch := func() testbed.CallResult { return resultOf(all[i%2].Client, handle, 60) }
		results = append(results, testbed.Async(fetch))
	}
	check.Contains(t, all[1].Call("fleet_result", "{}").Text(t), handles...)
	g.Release()
	for i, result := range results {
		check.Contains(t, check.Receive(t, result).Text(t), fmt.Sprint("mark ", i), `"ok":1`)
	}
	check.Equal(t, "allowing", decideAt(all[1], all[0].AwaitApprovals(1)[0].ID, "allow"), nil)
	check.Contains(t, resultOf(careful, held, 60).Text(t), "held", `"ok":1`)
	check.Receive(t, g.Started)
	check.Receive(t, ofRevoked.Cancelled)

	must.Do(process.Signal(syscall.SIGCONT))
	check.Eventually(t, "a new broker in its place", func() bool {
		return strings.Count(process.Output.String(), "broker is ready") == 2
	})
	for i, handle := range handles {
		check.Contains(t, resultOf(frozen, handle, 60).Text(t), fmt.Sprint("mark ", i), `"ok":1`)
	}
	all[0].AwaitApprovals(0)
	noFurtherStarts(t, g)
}
