//go:build linux

package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"time"

	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/scripts/internal/bench/corpus"
	"github.com/nexusd/nexusd/scripts/internal/client"
	"github.com/nexusd/nexusd/scripts/internal/origin"
	"github.com/nexusd/nexusd/scripts/internal/proc"
)

const (
	groupSize = 100
	// listeners have a token each, and listen to all three lists.
	listeners = 50
	// betweenChanges is longer than the pause in which a broker gathers changes.
	betweenChanges = 300 * time.Millisecond
)

// timeGrowth has the same requests timed as the fleet grows. A node brings two tools, prompts and resources of its own.
func timeGrowth(ctx context.Context, s *site) error {
	tokens := make([][]string, listeners)
	for i := range tokens {
		var err error
		if tokens[i], err = s.bearer(ctx, fmt.Sprintf(`{"name":"listener-%d"}`, i)); err != nil {
			return err
		}
	}
	for _, step := range []struct {
		label  string
		groups int
		timed  bool
	}{
		{"the first 100 nodes, one at a time", 1, true},
		{"the next 800, eight at a time", 8, false},
		{"the last 100, one at a time", 1, true},
	} {
		before := s.cpu()
		took, err := s.addNodes(ctx, step.groups, groupSize)
		if err != nil {
			return err
		}
		added := float64(step.groups * groupSize)
		s.record("pairing and linking "+step.label+", nodes/s", added/took.Seconds())
		s.record("pairing and linking "+step.label+", brokers' CPU ms a node", millis(s.cpu()-before)/added)
		if step.timed {
			size := fmt.Sprint(len(s.nodes), " nodes: ")
			for _, timePart := range []func() error{
				func() error { return s.timeFleet(ctx, size) },
				func() error { return s.timeChanges(ctx, size, tokens) },
				func() error { return s.timeJobs(ctx, size) },
			} {
				if err := timePart(); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

func (s *site) timeFleet(ctx context.Context, size string) error {
	probes, err := s.serverRequests(ctx)
	if err != nil {
		return err
	}
	first, last, own := s.nodes[0], s.nodes[len(s.nodes)-1], ownTool(len(s.nodes)-1, 0).Name
	get := func(path string) sender { return s.route(ctx, http.MethodGet, path, "") }
	onOne := fmt.Sprintf(`{"tool":"say","nodes":[%q],"arguments":%s}`, last, echoArguments)
	return s.timeProbes(size+"%s, ms", millis, append(probes, []probe{
		s.listTools(ctx),
		s.search(ctx),
		{"agentdock_context", fmt.Sprintf(`"total_nodes":%d`, len(s.nodes)), s.tool(ctx, "agentdock_context", "{}")},
		{"fleet_call on one node", greeting, s.tool(ctx, "fleet_call", onOne)},
		s.onAllNodes(ctx, origin.Tool),
		{"fleet_call on all nodes, by a handle", s.allSucceeded(), s.byHandle(ctx)},
		{"GET /v1/nodes", last, get("/v1/nodes")},
		{"GET /v1/tools/catalog", own, get("/v1/tools/catalog")},
		{"nexusd node list", last, s.command(ctx, "node", "list")},
		{"console, overview", first, s.page("")},
		{"console, nodes", first, s.page("/nodes")},
		{"console, one node", last, s.page("/nodes/" + last)},
		{"console, tools", "fleet_call", s.page("/tools")},
		{"console, one tool", own, s.page("/tools/" + own)},
		{"console, new token", "<form", s.page("/access/token")},
	}...))
}

func (s *site) listTools(ctx context.Context, header ...string) probe {
	return probe{"tools/list", `"inputSchema"`, s.rpc(ctx, "tools/list", "{}", header...)}
}

func (s *site) search(ctx context.Context, header ...string) probe {
	query := fmt.Sprintf(`{"query":%q}`, corpus.ToolRequests()[0])
	return probe{"fleet_tools", "inputSchema", s.tool(ctx, "fleet_tools", query, header...)}
}

// byHandle has every row stored, as those of a slow fleet_call are.
func (s *site) byHandle(ctx context.Context) sender {
	start := s.tool(ctx, "fleet_call", `{"tool":"echo","nodes":["*"],"wait_seconds":0,"arguments":`+echoArguments+`}`)
	return func() (string, error) {
		var started struct {
			Result struct{ StructuredContent struct{ Handle string } }
		}
		if err := start.decode(&started); err != nil {
			return "", err
		}
		return s.tool(ctx, "fleet_result", fmt.Sprintf(`{"handle":%q}`, started.Result.StructuredContent.Handle))()
	}
}

// timeJobs starts a job that runs on for every other node, and lists them.
func (s *site) timeJobs(ctx context.Context, size string) error {
	var id string
	var err error
	for i := 0; i < len(s.nodes) && err == nil; i += 2 {
		id, err = s.startTask(ctx, "wait", fmt.Sprintf(`{"node_id":%q}`, s.nodes[i]))
	}
	return cmp.Or(err, s.timeProbes(size+"a job on every other node: %s, ms", millis, []probe{
		{"GET /v1/jobs", id, s.route(ctx, http.MethodGet, "/v1/jobs", "")},
		{"tasks/list", id, s.rpc(ctx, mcp.ListTasks, "{}")},
		{"fleet_result's list", id, s.tool(ctx, "fleet_result", "{}")},
		{"console, activity", id, s.page("/activity")},
	}))
}

// timeChanges changes one node while clients listen. Each of them then lists the tools again.
func (s *site) timeChanges(ctx context.Context, size string, tokens [][]string) (err error) {
	listening, stop := context.WithCancel(ctx)
	var streams sync.WaitGroup
	defer streams.Wait()
	defer stop()
	heard := make([]chan struct{}, len(tokens))
	for i, token := range tokens {
		heard[i] = make(chan struct{}, 1)
		streams.Go(func() { s.listen(listening, token, heard[i]) })
	}
	awaitAll := func() error {
		for i, token := range tokens {
			select {
			case <-heard[i]:
			case <-time.After(time.Minute):
				return errors.New("a listener was told nothing")
			}
			if err := s.listTools(ctx, token...).check(); err != nil {
				return err
			}
		}
		return nil
	}
	if err := cmp.Or(awaitAll(), proc.Sleep(ctx, betweenChanges)); err != nil {
		return err
	}
	const repeats = 3
	changes := []string{"joins", "changes its tools", "is removed"}
	took, used := make([]time.Duration, len(changes)), make([]time.Duration, len(changes))
	for turn := 0; turn < repeats*len(changes) && err == nil; turn++ {
		i, before, start := turn%len(changes), s.cpu(), time.Now()
		if err = s.changeNode(ctx, i); err == nil {
			err = awaitAll()
		}
		took[i] += time.Since(start) / repeats
		err = cmp.Or(err, proc.Sleep(ctx, betweenChanges))
		used[i] += (s.cpu() - before) / repeats
		for _, told := range heard { // a node that joins may change the list twice
			if len(told) > 0 {
				<-told
			}
		}
		if turn == len(changes) && err == nil {
			err = s.timeFirstSearches(ctx, size, tokens)
		}
	}
	for i, change := range changes {
		s.record(fmt.Sprintf("%sa node %s: %d clients have the new list, ms", size, change, listeners), millis(took[i]))
		s.record(fmt.Sprintf("%sa node %s: brokers' CPU, ms", size, change), millis(used[i]))
	}
	return err
}

// listen wakes heard when its stream is open, and at each change of the tools.
func (s *site) listen(ctx context.Context, token []string, heard chan struct{}) {
	const lists = `{"toolsListChanged":true,"promptsListChanged":true,"resourcesListChanged":true}`
	onEvent := func(event client.Event) bool {
		method := mcp.AsObject(mcp.Raw(event.Data)).Text("method")
		if method == mcp.Acknowledged || method == mcp.ToolsChanged {
			clock.Wake(heard)
		}
		return true
	}
	header := append([]string{mcp.HeaderVersion, mcp.Modern, mcp.HeaderMethod, mcp.Listen}, token...)
	body := request(mcp.Listen, `{"notifications":`+lists+","+modernMeta+"}")
	s.Client(0).Exchange(ctx, http.MethodPost, body, onEvent, header...) // a stream that fails shows as silence
}

// changeNode takes one step in the life of a further node: it joins, stops its server, and is removed.
func (s *site) changeNode(ctx context.Context, step int) (err error) {
	switch step {
	case 0:
		s.visits++
		s.visitor, err = s.startGroup(fmt.Sprint("visitor", s.visits), 1, len(s.nodes), commonTools)
	case 1:
		_, err = s.route(ctx, http.MethodPost, fmt.Sprintf("/v1/nodes/visitor%d-0/mcp/shop/disable", s.visits), "")()
	default:
		s.Env.Kill(s.visitor)
		_, err = s.route(ctx, http.MethodDelete, fmt.Sprintf("/v1/nodes/visitor%d-0", s.visits), "")()
	}
	return err
}

// timeFirstSearches follows the arrival of new tools, for which a search needs a new index.
func (s *site) timeFirstSearches(ctx context.Context, size string, tokens [][]string) error {
	start := time.Now()
	for _, token := range tokens {
		if err := s.search(ctx, token...).check(); err != nil {
			return err
		}
	}
	s.record(size+"a node has joined: one search by each client, ms in all", millis(time.Since(start)))
	memory, err := proc.MemoryOf(s.brokers[0].Process.PID())
	s.record(size+"after those, a broker's RssAnon, MiB", memory.Anonymous/1024)
	return err
}
