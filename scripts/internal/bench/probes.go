//go:build linux

package main

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/scripts/internal/client"
	"github.com/nexusd/nexusd/scripts/internal/load"
	"github.com/nexusd/nexusd/scripts/internal/proc"
	"github.com/nexusd/nexusd/scripts/internal/stack"
)

// wideMeasures time many requests once each, on a single broker and on three. They use net/http's client, so their
// figures compare only with each other.
func wideMeasures() (all []measure) {
	for _, m := range []struct {
		name, title string
		run         func(context.Context, *site) error
	}{
		{"interfaces", "One call through each interface", timeInterfaces},
		{"growth", "A fleet of 100 nodes, and of 1,000", timeGrowth},
		{"long-list", "One node with 200 tools, and one with 2,000", timeLongLists},
	} {
		all = append(all, measure{
			name: m.name, title: m.title, noTransport: true, once: true, run: onSite(singleSite, m.run),
		}, measure{
			name: m.name + "-cluster", title: m.title + ", through three brokers", noTransport: true, once: true,
			needs: clusterNeeds(), run: onSite(clusterSite, m.run),
		})
	}
	return all
}

// site is a broker or a cluster, with its nodes and clients.
type site struct {
	*trial
	*stack.Broker
	// brokers have the processes.
	brokers   []*stack.Broker
	timeLinks func(ctx context.Context, count int, cause func() error) (time.Duration, error)
	browser   *stack.Browser
	nodes     []string
	// visitor is the latest of so many visits: nodes that come and go.
	visitor *proc.Process
	visits  int
}

func singleSite(ctx context.Context, t *trial) (*site, error) {
	env, err := t.newEnv()
	if err != nil {
		return nil, err
	}
	broker, err := env.StartBroker(ctx)
	return &site{trial: t, Broker: broker, brokers: []*stack.Broker{broker}, timeLinks: broker.TimeLinks}, err
}

func clusterSite(ctx context.Context, t *trial) (*site, error) {
	cluster, err := t.startCluster(ctx, false)
	if err != nil {
		return nil, err
	}
	return &site{trial: t, Broker: cluster.Broker, brokers: cluster.Members, timeLinks: cluster.TimeLinks}, nil
}

func onSite(
	start func(context.Context, *trial) (*site, error), run func(context.Context, *site) error,
) func(context.Context, *trial) error {
	return func(ctx context.Context, t *trial) error {
		s, err := start(ctx, t)
		if err != nil {
			return err
		}
		if err := s.AwaitReady(ctx); err != nil {
			return err
		}
		if s.browser, err = s.SignIn(ctx); err != nil {
			return err
		}
		return run(ctx, s)
	}
}

// cpu is that of the brokers and their plugins so far.
func (s *site) cpu() time.Duration {
	var pids []int
	for _, broker := range s.brokers {
		pids = append(pids, broker.Process.PID())
	}
	return proc.CPUOf(pids...)
}

// addNodes starts groups of so many nodes each. A group pairs one node at a time. It returns how long all took to link,
// once their shops answer.
func (s *site) addNodes(ctx context.Context, groups, each int) (time.Duration, error) {
	took, err := s.timeLinks(ctx, groups*each, func() error {
		for range groups {
			group := stack.NodeGroup{Name: fmt.Sprint("n", len(s.nodes))}
			if _, err := s.startGroup(group.Name, each, len(s.nodes), commonTools); err != nil {
				return err
			}
			for i := range each {
				s.nodes = append(s.nodes, group.Node(i))
			}
		}
		return nil
	})
	if err != nil {
		return 0, err
	}
	return took, s.Env.Await(ctx, "the nodes' servers", time.Minute, s.onAllNodes(ctx, "say").check)
}

func (s *site) startGroup(name string, count, firstShop, common int) (*proc.Process, error) {
	group := stack.NodeGroup{Name: name, Count: count, Endpoint: s.Endpoint()}
	return s.StartNodeGroup(shopNodesRole, group, fmt.Sprint(firstShop, common))
}

const greeting = "good morning"

func (s *site) onAllNodes(ctx context.Context, tool string) probe {
	arguments := fmt.Sprintf(`{"tool":%q,"nodes":["*"],"arguments":{"text":%q}}`, tool, greeting)
	return probe{"fleet_call on all nodes", s.allSucceeded(), s.tool(ctx, "fleet_call", arguments)}
}

func (s *site) allSucceeded() string { return fmt.Sprintf(`"error":0,"ok":%d,`, len(s.nodes)) }

// probe is a request, with what its reply must hold.
type probe struct {
	label, want string
	send        sender
}

type sender func() (reply string, err error)

func (p probe) check() error {
	reply, err := p.send()
	if err == nil && !strings.Contains(reply, p.want) {
		err = fmt.Errorf("the reply lacks %s: %.400s", p.want, reply)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", p.label, err)
	}
	return nil
}

// timeProbes records median times. The probes take turns, so that noise falls on all alike.
func (s *site) timeProbes(format string, unit func(time.Duration) float64, probes []probe) error {
	const rounds, turnsPerWindow = 5, 40
	timings := make([]load.Timings, len(probes))
	for turn := range rounds * len(probes) {
		i := turn % len(probes)
		for end := time.Now().Add(s.window() / turnsPerWindow); time.Now().Before(end); {
			start := time.Now()
			if err := probes[i].check(); err != nil {
				return err
			}
			timings[i] = append(timings[i], time.Since(start))
		}
	}
	for i, p := range probes {
		s.record(fmt.Sprintf(format, p.label), unit(timings[i].Percentile(50)))
	}
	return nil
}

// route sends a request. header has names and values in turn.
func (s *site) route(ctx context.Context, method, path, body string, header ...string) sender {
	return func() (string, error) {
		result := s.Client(0).Do(ctx, method, path, body, header...)
		return result.Text, result.Err()
	}
}

// decode reads the JSON of the reply.
func (send sender) decode(into any) error {
	reply, err := send()
	return cmp.Or(err, client.Result{Code: client.OK, Text: reply}.Decode(into))
}

func request(method, params string) string {
	return fmt.Sprintf(`{"jsonrpc":"2.0","id":1,"method":%q,"params":%s}`, method, params)
}

// rpc is a request of the legacy era on /mcp.
func (s *site) rpc(ctx context.Context, method, params string, header ...string) sender {
	return s.route(ctx, http.MethodPost, "/mcp", request(method, params),
		append([]string{mcp.HeaderVersion, mcp.LatestLegacy}, header...)...)
}

func (s *site) tool(ctx context.Context, name, arguments string, header ...string) sender {
	return s.rpc(ctx, mcp.CallTool, fmt.Sprintf(`{"name":%q,"arguments":%s}`, name, arguments), header...)
}

// modernMeta is the member of params that each request of the modern era has.
const modernMeta = `"_meta":{"` + mcp.MetaVersion + `":"` + mcp.Modern + `","` + mcp.MetaCapabilities + `":{}}`

func (s *site) page(path string) sender {
	return func() (string, error) { return s.browser.Get("/console" + path) }
}

func (s *site) command(ctx context.Context, args ...string) sender {
	return func() (string, error) {
		var printed mcp.Raw
		err := s.Manage(ctx, &printed, args...)
		return string(printed), err
	}
}

// bearer makes a token, and returns its header.
func (s *site) bearer(ctx context.Context, settings string) ([]string, error) {
	var created struct{ Token string }
	err := s.route(ctx, http.MethodPost, "/v1/tokens", settings).decode(&created)
	return []string{"Authorization", "Bearer " + created.Token}, err
}

// startTask returns the id of a call that runs as a task.
func (s *site) startTask(ctx context.Context, tool, arguments string) (string, error) {
	var created struct {
		Result struct{ Task struct{ TaskID string } }
	}
	params := fmt.Sprintf(`{"name":%q,"arguments":%s,"task":{}}`, tool, arguments)
	err := s.rpc(ctx, mcp.CallTool, params).decode(&created)
	if err == nil && created.Result.Task.TaskID == "" {
		err = fmt.Errorf("the call of %s became no task", tool)
	}
	return created.Result.Task.TaskID, err
}

// diskSync is the limit of whatever must be stored before it is answered.
func diskSync(file *os.File) probe {
	block := make([]byte, 4<<10)
	return probe{label: "the limit: a write and sync of 4 KiB", send: func() (string, error) {
		_, err := file.Write(block)
		return "", cmp.Or(err, file.Sync())
	}}
}
