//go:build linux

package chaos

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"time"

	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/scripts/internal/client"
	"github.com/nexusd/nexusd/scripts/internal/origin"
)

const (
	callersPerView = 12
	longestCall    = 10 * time.Second
	// largePadding makes a result travel in pieces.
	largePadding = 300 << 10
	retryEvery   = 300 * time.Millisecond
	// pollTimeout is how long a client keeps asking for a recorded call's outcome.
	pollTimeout = 90 * time.Second
)

type object = map[string]any

// view is one way for a client to follow a call.
type view struct {
	kind     kind
	nodes    int
	shortest time.Duration
	// follow makes the call, and returns an outcome for each of its nodes, or else one for all.
	follow func(*caller, context.Context, *longCall) []client.Result
}

var views = []view{
	{"Resumed streams", 1, 0, (*caller).resumeStream},
	// A result that is written just as its connection breaks counts as delivered, and is not listed.
	{"Broken connections", 1, recordAfter + 2*time.Second, (*caller).fetchFromList},
	{"Handles on one node", 1, 0, (*caller).useHandle},
	{"Handles on three nodes", 3, 0, (*caller).useHandle},
	{"Tasks of 2025-11-25", 1, 0, (*caller).useLegacyTask},
	{"Tasks of the extension", 1, 0, (*caller).useExtensionTask},
}

// longCall is a call that may be recorded.
type longCall struct {
	kind    kind
	mark    string
	host    *host
	nodes   []string
	length  time.Duration
	padding int
	// recordedAt is when the client learnt that the call is recorded. It is zero until then.
	began, recordedAt time.Time
	cancel            cancelState
}

func (c *longCall) isRecorded() bool { return !c.recordedAt.IsZero() }

func (c *longCall) markRecorded() {
	if !c.isRecorded() {
		c.recordedAt = time.Now()
	}
}

func (c *longCall) arguments() object {
	return object{"text": "", "mark": c.mark, "sleep": c.length, "padding": c.padding}
}

// params are those of a direct call.
func (c *longCall) params() object {
	arguments := c.arguments()
	arguments["node_id"] = c.nodes[0]
	return object{"name": origin.Tool, "arguments": arguments}
}

// caller makes one long call at a time. It has a credential of its own, so its newest job is its current call, and only
// results that it has fetched make room for new ones.
type caller struct {
	*killRun
	view
	client *client.Client
	random *rand.Rand
	// session has the headers of a legacy session.
	session  []string
	requests int
}

func (r *killRun) newCallers(ctx context.Context) (callers []*caller, err error) {
	for i := range callersPerView * len(views) {
		var created struct{ Token string }
		request := fmt.Sprintf(`{"name":"caller-%d"}`, i)
		if err := r.Client(0).Do(ctx, http.MethodPost, "/v1/tokens", request).Decode(&created); err != nil {
			return nil, err
		}
		c := &caller{killRun: r, view: views[i/callersPerView], random: r.random()}
		c.client = r.Client(i).WithMCPToken(created.Token)
		if err := c.initialize(ctx); err != nil {
			return nil, err
		}
		callers = append(callers, c)
	}
	return callers, nil
}

func (c *caller) initialize(ctx context.Context) error {
	request := c.message("initialize", object{"protocolVersion": mcp.LatestLegacy, "capabilities": object{}})
	response, result := c.client.Open(ctx, http.MethodPost, "/mcp", request)
	if response == nil {
		return result.Err()
	}
	c.session = []string{mcp.HeaderSession, response.Header.Get(mcp.HeaderSession), mcp.HeaderVersion, mcp.LatestLegacy}
	return response.Body.Close()
}

// run makes calls until running ends, and follows the last to its end.
func (c *caller) run(ctx, running context.Context) {
	for clock.Sleep(running, jitter(c.random, retryEvery)) {
		call := c.draw()
		disturbed := c.faults.brokerEpoch.watch()
		results := c.follow(c, ctx, call)
		delivered := true
		for i, node := range call.nodes {
			result := results[min(i, len(results)-1)]
			delivered = delivered && result.Code == client.OK
			c.ledger.record(operation{
				kind: c.kind, mark: call.mark, target: node, siblings: slices.Delete(slices.Clone(call.nodes), i, i+1),
				result: result, recorded: call.isRecorded(), cancel: call.cancel, disturbed: disturbed(),
				wrong: result.Text != paddedText(call.mark, node, call.padding),
			})
		}
		if call.isRecorded() {
			c.count(call, delivered)
		}
	}
}

func (c *caller) draw() *longCall {
	hosts := c.fleet.hosts()
	if c.nodes > 1 {
		hosts = c.fleet.nodeGroups
	}
	call := &longCall{
		kind: c.kind, mark: c.ledger.newMark(), host: hosts[c.random.IntN(len(hosts))], began: time.Now(),
		length: c.shortest + time.Duration(c.random.Int64N(int64(longestCall-c.shortest))), padding: 1,
	}
	for _, i := range c.random.Perm(len(call.host.nodes))[:c.nodes] {
		call.nodes = append(call.nodes, call.host.nodes[i])
	}
	if c.random.IntN(5) == 0 {
		call.padding = largePadding
	}
	if c.random.IntN(4) == 0 && c.shortest == 0 { // a handle or a task may also end at once
		call.length /= 100
	}
	return call
}

func (c *caller) message(method string, params object) string {
	c.requests++
	return string(mcp.Encode(object{"jsonrpc": "2.0", "id": c.requests, "method": method, "params": params}))
}

func (c *caller) legacy(ctx context.Context, method string, params object) client.Result {
	return c.client.Exchange(ctx, http.MethodPost, c.message(method, params), nil, c.session...)
}

func (c *caller) modern(ctx context.Context, method, name string, params object) client.Result {
	params["_meta"] = object{
		mcp.MetaVersion: mcp.Modern, mcp.MetaCapabilities: object{"extensions": object{mcp.TasksExtension: object{}}},
	}
	return c.client.Exchange(ctx, http.MethodPost, c.message(method, params), nil,
		mcp.HeaderVersion, mcp.Modern, mcp.HeaderMethod, method, mcp.HeaderName, name)
}

func (c *caller) callTool(ctx context.Context, tool string, arguments object) client.Result {
	return client.ParseToolResult(c.legacy(ctx, mcp.CallTool, object{"name": tool, "arguments": arguments}))
}

// stillRuns is the outcome of a request after which the client must ask again.
var stillRuns = client.Result{Code: fault.Unavailable, Text: "the call still runs"}

// insist repeats a request while the broker is away or stopping.
func (c *caller) insist(ctx context.Context, request func() client.Result) client.Result {
	for deadline := time.Now().Add(pollTimeout); ; {
		result := request()
		if result.Code != client.NoAnswer && result.Code != fault.Unavailable {
			return result
		}
		if !clock.Sleep(ctx, jitter(c.random, retryEvery)) || time.Now().After(deadline) {
			return client.Result{Code: client.Hung, Text: result.String()}
		}
	}
}

// mayCancel cancels one recorded call in six, at some time in its run. The call's outcome shows what came of it.
func (c *caller) mayCancel(ctx context.Context, call *longCall, cancel func() client.Result) {
	if c.random.IntN(6) > 0 {
		return
	}
	clock.Sleep(ctx, time.Duration(c.random.Float64()*float64(call.length)/2))
	c.insist(ctx, func() client.Result {
		call.cancel = min(call.cancel+1, cancelRepeated)
		return cancel()
	})
}

func one(result client.Result) []client.Result { return []client.Result{result} }

// resumeStream takes the first response that a stream has as the outcome, as the official clients do.
func (c *caller) resumeStream(ctx context.Context, call *longCall) []client.Result {
	var lastID string
	onEvent := func(event client.Event) bool {
		if lastID = cmp.Or(event.ID, lastID); event.Data == "" {
			call.markRecorded()
		}
		return c.random.IntN(5) > 0 // some connections break while the broker lives
	}
	result := c.client.Exchange(ctx, http.MethodPost, c.message(mcp.CallTool, call.params()), onEvent, c.session...)
	if result.Code == client.NoAnswer && call.isRecorded() {
		result = c.insist(ctx, func() client.Result {
			return c.client.Exchange(ctx, http.MethodGet, "", onEvent, append([]string{"Last-Event-ID", lastID},
				c.session...)...)
		})
	}
	return one(client.ParseToolResult(result))
}

// fetchFromList breaks its connection once the call is recorded, unless the record has had to wait for so long that the
// result may be on its way.
func (c *caller) fetchFromList(ctx context.Context, call *longCall) []client.Result {
	onEvent := func(event client.Event) bool {
		if event.Data == "" && time.Since(call.began) < call.length-time.Second {
			call.markRecorded()
		}
		return !call.isRecorded()
	}
	result := c.client.Exchange(ctx, http.MethodPost, c.message(mcp.CallTool, call.params()), onEvent, c.session...)
	if !call.isRecorded() {
		return one(client.ParseToolResult(result))
	}
	result = c.insist(ctx, func() client.Result { return c.callTool(ctx, "fleet_result", object{}) })
	var list struct{ Jobs []struct{ Handle string } }
	if json.Unmarshal(result.Structured, &list) != nil || len(list.Jobs) == 0 {
		return one(client.Result{Code: fault.NotFound, Text: "no job is listed: " + result.String()})
	}
	return c.fetch(ctx, call, list.Jobs[0].Handle)
}

// fleetReport is the result of fleet_call and fleet_result.
type fleetReport struct {
	Handle  string
	Done    bool
	Results []struct {
		Name   string
		Result json.RawMessage
		Error  *fault.Error
	}
}

// parseReport leaves the report empty for a failure.
func parseReport(result client.Result) (report fleetReport) {
	_ = json.Unmarshal(result.Structured, &report) // the caller then finds no rows
	return report
}

// rowsOf returns the outcome on each of the call's nodes.
func rowsOf(result client.Result, call *longCall) []client.Result {
	if result.Code != client.OK {
		return one(result)
	}
	outcomes := slices.Repeat(one(client.Result{Code: client.Uncoded, Text: "no row: " + result.Text}), len(call.nodes))
	for _, row := range parseReport(result).Results {
		switch i := slices.Index(call.nodes, row.Name); {
		case i < 0:
		case row.Error != nil:
			outcomes[i] = client.Result{Code: row.Error.Code, Text: row.Error.Message}
		default:
			outcomes[i] = parseToolResult(row.Result)
		}
	}
	return outcomes
}

func parseToolResult(result json.RawMessage) client.Result {
	return client.ParseToolResult(client.Result{Code: client.OK, Text: `{"result":` + string(result) + `}`})
}

func (c *caller) useHandle(ctx context.Context, call *longCall) []client.Result {
	result := c.callTool(ctx, "fleet_call",
		object{"tool": origin.Tool, "arguments": call.arguments(), "nodes": call.nodes, "wait_seconds": 0})
	handle := parseReport(result).Handle
	if handle == "" {
		return rowsOf(result, call)
	}
	call.markRecorded()
	return c.fetch(ctx, call, handle)
}

func (c *caller) fetch(ctx context.Context, call *longCall, handle string) []client.Result {
	c.mayCancel(ctx, call, func() client.Result {
		return c.callTool(ctx, "fleet_result", object{"handle": handle, "cancel": true})
	})
	return rowsOf(c.insist(ctx, func() client.Result {
		result := c.callTool(ctx, "fleet_result", object{"handle": handle})
		if result.Code == client.OK && !parseReport(result).Done {
			return stillRuns
		}
		return result
	}), call)
}

func (c *caller) useLegacyTask(ctx context.Context, call *longCall) []client.Result {
	params := call.params()
	params["task"] = object{}
	result := client.ParseResult(c.legacy(ctx, mcp.CallTool, params))
	if result.Code != client.OK {
		return one(result)
	}
	call.markRecorded()
	task := object{"taskId": mcp.AsObject(result.Structured).Object("task").Text("taskId")}
	c.mayCancel(ctx, call, func() client.Result { return client.ParseResult(c.legacy(ctx, mcp.CancelTask, task)) })
	return one(c.insist(ctx, func() client.Result {
		return client.ParseToolResult(c.legacy(ctx, mcp.TaskResult, task))
	}))
}

func (c *caller) useExtensionTask(ctx context.Context, call *longCall) []client.Result {
	result := client.ParseResult(c.modern(ctx, mcp.CallTool, origin.Tool, call.params()))
	id := mcp.AsObject(result.Structured).Text("taskId")
	if id == "" {
		return one(client.ParseToolResult(result))
	}
	call.markRecorded()
	request := func(method string) client.Result {
		return client.ParseResult(c.modern(ctx, method, id, object{"taskId": id}))
	}
	c.mayCancel(ctx, call, func() client.Result { return request(mcp.CancelTask) })
	return one(c.insist(ctx, func() client.Result {
		result := request(mcp.GetTask)
		switch task := mcp.AsObject(result.Structured); {
		case result.Code != client.OK:
			return result
		case task.Text("status") == mcp.TaskWorking:
			return stillRuns
		case task.Text("status") == mcp.TaskCancelled:
			return client.Result{Code: fault.Cancelled}
		default:
			return parseToolResult(task.Get("result"))
		}
	}))
}
