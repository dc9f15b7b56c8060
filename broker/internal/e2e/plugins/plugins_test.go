package plugins

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/fixture"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

// alive is false for a process that has ended, even if nobody has collected it.
func alive(pid int) bool {
	state, err := exec.Command("ps", "-o", "stat=", "-p", strconv.Itoa(pid)).Output()
	return err == nil && !strings.HasPrefix(strings.TrimSpace(string(state)), "Z")
}

// withNeighbours runs a test beside a node's call and another plugin, which must not notice it.
func withNeighbours(t *testing.T, test func(*testbed.Broker), changes ...func(*broker.Config)) {
	t.Parallel()
	b := testbed.NewBroker(t, changes...)
	g := mock.NewGate()
	b.NewNode("n", testbed.WithTools(g.Tool()))
	b.Install(testbed.Alpha, fixture.Options{Name: "beta"})
	called := b.StartGatedCall(g)
	neighbour := b.Plugin("beta").PID
	test(b)
	g.Release()
	check.Receive(t, called).Text(t)
	b.Call("beta_sum", `{"a":1}`).Text(t)
	check.Equal(t, "the other plugin's process", b.Plugin("beta").PID, neighbour)
}

func TestAKilledPluginRestartsAndItsCallIsNotReplayed(t *testing.T) {
	withNeighbours(t, func(b *testbed.Broker) {
		b.CallAlpha("count and exit").Fails(t, "OUTCOME_UNKNOWN", "may have run")
		check.Eventually(t, "a new process", func() bool { return b.Plugin("alpha").Restarts == 1 })
		check.Equal(t, "runs", b.CallAlpha("get", "runs").Text(t), "1")
		check.Contains(t, b.Plugin("alpha").LastError, "exit status 3")

		waiting := testbed.Async(func() testbed.CallResult { return b.CallAlpha("wait") })
		check.Eventually(t, "the call to start", func() bool { return b.CallAlpha("waits").Text(t) == "1 0" })
		must.Do(syscall.Kill(b.Plugin("alpha").PID, syscall.SIGKILL))
		check.Receive(t, waiting).Fails(t, "OUTCOME_UNKNOWN")
		check.Eventually(t, "a new process", func() bool { return b.Plugin("alpha").Restarts == 2 })
		check.Equal(t, "calls in the new process", b.CallAlpha("waits").Text(t), "0 0")
	})
}

func TestAFrozenPluginIsKilled(t *testing.T) {
	withNeighbours(t, func(b *testbed.Broker) {
		frozen := b.Plugin("alpha").PID
		testbed.Freeze(t, frozen)
		check.Contains(t, b.Call("agentdock_context", "{}").Text(t), `"source":"alpha"`, "A rule of beta")
		b.CallAlpha("version").Fails(t, "OUTCOME_UNKNOWN")
		check.Eventually(t, "a new process", func() bool { return b.Plugin("alpha").Restarts == 1 })
		check.Equal(t, "version", b.CallAlpha("version").Text(t), "1")
		check.Contains(t, b.Plugin("alpha").LastError, "no health check")
		check.Equal(t, "the frozen process", alive(frozen), false)

		frozen = b.Plugin("alpha").PID
		testbed.Freeze(t, frozen)
		b.Manage(http.MethodPost, "/v1/plugins/alpha/disable", nil, nil)
		check.Equal(t, "a frozen process that is disabled", alive(frozen), false)
	})
}

func TestACrashLoopShowsItsLastLines(t *testing.T) {
	withNeighbours(t, func(b *testbed.Broker) {
		broken := filepath.Join(t.TempDir(), "broken")
		check.Equal(t, "install", b.TryInstallProgram(testbed.FixtureScript(testbed.Alpha,
			"if [ -e "+broken+" ]; then printf 'the disk is on fire' >&2; exit 7; fi")), "")
		must.Do(os.WriteFile(broken, nil, 0o600))
		must.Do(syscall.Kill(b.Plugin("alpha").PID, syscall.SIGKILL))
		check.Eventually(t, "a crash loop", func() bool { return b.Plugin("alpha").State == "crash_loop" })
		check.Contains(t, must.Encode(b.Plugin("alpha")), "exit status 7", "the disk is on fire")
		b.CallAlpha("version").Fails(t, "PLUGIN_UNAVAILABLE", "nothing was run")
		check.Equal(t, "a route", b.Get("/alpha/public").Status, 503)
		check.Equal(t, "a route without its credential", b.Get("/alpha/agent").Status, 401)
		check.Contains(t, b.ToolNames(), "alpha_do")

		must.Do(os.Remove(broken))
		b.Manage(http.MethodPost, "/v1/plugins/alpha/restart", nil, nil)
		check.Equal(t, "after a restart", b.Plugin("alpha").State+b.CallAlpha("version").Text(t), "running1")
	})
}

func TestFloodedAndMalformedLogsHarmNothing(t *testing.T) {
	withNeighbours(t, func(b *testbed.Broker) {
		pid := b.Plugin("alpha").PID
		emit := func(text string, count int) {
			b.Call("alpha_do", must.Encode(fixture.Request{Do: "print", Args: []string{text}, Count: count})).Text(t)
		}
		for _, line := range []string{
			`{"@timestamp":1,"@level":2,"@message":3}`, `{"msg":7,"level":"fatal"}`, `{"msg":"x","plugin":"beta","a":`,
			"\x00\x1b[2J", "1|1|tcp|127.0.0.1:1|grpc",
		} {
			emit(line+"\n", 1)
		}
		emit(`{"level":"WARN","msg":"kept as it is","n":1}`+"\n", 1)
		kept := regexp.MustCompile(
			`"level":"warn",("member":\d,)?"plugin":"alpha","fields":{"n":1},"says":"kept as it is"`)
		check.Eventually(t, "the line as it is", func() bool { return kept.MatchString(b.Log.String()) })
		emit(strings.Repeat("no line break ", 1000), 1000)
		emit("flood\n", 30_000)
		check.Eventually(t, "a count of what was dropped", func() bool {
			emit("after\n", 1)
			return strings.Contains(b.Log.String(), "lines_dropped")
		})
		log := b.Log.String()
		for line := range strings.Lines(log) {
			must.Decode[map[string]any](line)
		}
		check.Equal(t, "the log stayed small", len(log) < 1<<20, true)
		check.Equal(t, "its process", b.Plugin("alpha").PID, pid)
	})
}

func TestAnOversizedReplyFailsOnlyItsCall(t *testing.T) {
	withNeighbours(t, func(b *testbed.Broker) {
		pid := b.Plugin("alpha").PID
		for _, size := range []int{1 << 20, 8 << 20} {
			b.Call("alpha_do", fmt.Sprintf(`{"do":"large","count":%d}`, size)).Fails(t, "RESULT_TOO_LARGE")
		}
		b.Call("alpha_do", `{"do":"large","count":1000000}`).Text(t)
		b.CallAlpha("version", strings.Repeat("x", 5<<20)).Text(t) // past gRPC's own default
		check.Equal(t, "its process", b.Plugin("alpha").PID, pid)
	}, func(c *broker.Config) { c.Limits.ResultBytes = 1 << 20 })
}

func TestASwapUnderLoadFailsNoCall(t *testing.T) {
	withNeighbours(t, func(b *testbed.Broker) {
		var stop atomic.Bool
		var increments atomic.Int64
		var callers sync.WaitGroup
		for _, step := range []func() bool{
			func() bool { return b.Call("alpha_do", `{"do":"version","count":30}`).Succeeded() },
			func() bool { return b.Call("alpha_sum", `{"a":1}`).Succeeded() },
			func() bool { return b.Get("/alpha/public").Status == 202 },
			func() bool {
				increments.Add(1)
				return b.CallAlpha("increment", "count").Succeeded()
			},
		} {
			for range 2 {
				callers.Go(func() {
					for ; !stop.Load(); time.Sleep(time.Millisecond) {
						if !step() {
							t.Error("a call failed")
							return
						}
					}
				})
			}
		}
		first := b.Plugin("alpha").PID
		b.Install(fixture.Options{Name: "alpha", Version: "2"},
			fixture.Options{Name: "alpha", Version: "3", Migrations: 1})
		for _, migrations := range []int{1, 2} {
			check.Contains(t, b.TryInstall(fixture.Options{
				Name: "alpha", Version: "bad", Migrations: migrations, Start: "fail",
			}), "nothing was changed", "no licence file")
		}
		b.Manage(http.MethodPost, "/v1/plugins/alpha/restart", nil, nil)
		stop.Store(true)
		callers.Wait()
		check.Equal(t, "version", b.CallAlpha("version").Text(t), "3")
		check.Equal(t, "increments", b.CallAlpha("get", "count").Text(t), fmt.Sprint(increments.Load()))
		check.Equal(t, "the first process", alive(first), false)
	})
}

func TestASlowStartHoldsUpNoOtherPlugin(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, func(c *broker.Config) { c.Timing.PluginTimeout = time.Minute })
	b.Install(testbed.Alpha, fixture.Options{Name: "beta"})
	slow := testbed.Async(func() string {
		return b.TryInstall(fixture.Options{Name: "alpha", Version: "2", Start: "hang", Tool: "wanted"})
	})
	b.Log.Await(t, "hanging in Start")

	b.Manage(http.MethodPost, "/v1/plugins/beta/disable", nil, nil)
	check.Equal(t, "files", len(must.Get(os.ReadDir(filepath.Join(b.Config.DataDir, "plugins")))), 3)
	check.Contains(t, b.TryInstall(fixture.Options{Name: "gamma", Tool: "wanted"}),
		"which the plugin alpha already has")
	check.Contains(t, b.TryInstall(testbed.Alpha), "is starting")
	check.Contains(t, b.WithToken(testbed.APIToken).Do(http.MethodDelete, "/v1/plugins/alpha", "").Body, "is starting")

	must.Do(syscall.Kill(
		must.Decode[int](regexp.MustCompile(`"pid":(\d+)[^\n]*hanging in Start`).FindStringSubmatch(b.Log.String())[1]),
		syscall.SIGKILL))
	check.Contains(t, check.Receive(t, slow), "nothing was changed")
	check.Equal(t, "the old version, and how often its Run began",
		b.CallAlpha("version").Text(t)+" "+b.CallAlpha("runs").Text(t), "1 1")
}

func TestAPluginIsAskedToExitThroughItsInput(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	said := filepath.Join(t.TempDir(), "said")
	// The script outlives the fixture, and knows nothing of go-plugin.
	script := strings.Replace(testbed.FixtureScript(testbed.Alpha, ""), "exec ", "", 1) + "\ncat; touch " + said
	check.Equal(t, "install", b.TryInstallProgram(script), "")
	b.Manage(http.MethodPost, "/v1/plugins/alpha/disable", nil, nil)
	must.Get(os.Stat(said))
}

func TestAnOldProcessFinishesItsCalls(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.Install(testbed.Alpha)
	old := b.Plugin("alpha").PID
	session := b.NewSession()
	waiting := testbed.Async(func() testbed.Response {
		return b.PostMCP(testbed.ToolCall("1", "alpha_do", `{"do":"wait"}`), session...)
	})
	poll := startPoll(b.Client)
	defer poll.Close()
	check.Eventually(t, "both to start", func() bool { return b.CallAlpha("waits").Text(t) == "2 0" })

	b.Install(fixture.Options{Name: "alpha", Version: "2"})
	check.Equal(t, "new calls", b.CallAlpha("version").Text(t), "2")
	_, err := io.ReadAll(poll)
	check.Equal(t, "a long-poll is cut after a while", err != nil, true)
	check.Equal(t, "the call goes on", alive(old) && len(waiting) == 0, true)
	b.PostMCP(testbed.CancelFirst, session...)
	check.Receive(t, waiting)
	check.Eventually(t, "the old process to end", func() bool { return !alive(old) })
}

func TestWhatCannotBeInstalledSaysWhy(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.Install(testbed.Alpha)
	beta := func(tool, route string) string {
		return testbed.FixtureScript(fixture.Options{Name: "beta", Tool: tool, Route: route}, "")
	}
	for program, want := range map[string]string{
		"package main":                      "not a program that runs on this",
		"":                                  "not a program that runs on this",
		"#!/bin/sh\necho usage: ls; exit 2": "exit status 2. Its last output:\nusage: ls",
		"#!/bin/sh\necho '1|2|unix|/none|grpc|'; sleep 100": "built for version 2 of the plugin contract, and " +
			"this broker speaks version 1",
		"#!/bin/sh\necho '1|1|tcp|127.0.0.1:1|grpc'; sleep 9":    "must listen on a Unix socket",
		"#!/bin/sh\necho '1|1|unix|/none|grpc|MIIB'; sleep 9":    "more than five fields",
		testbed.FixtureScript(fixture.Options{Name: "Beta"}, ""): "must be a small letter",

		beta("ALPHA_sum", ""):         "the tool name alpha_sum, which the plugin alpha already has",
		beta("agentdock_context", ""): "which the broker already has",
		beta("agentdock_context", ""): "which the broker already has",
		beta("beta_do", ""):           "a name of its own",
		beta("", "/alpha/more"):       "the route /alpha, which the plugin alpha already has",
		beta("", "POST /mcp"):         "the route /mcp, which the broker",
		beta("", "/v1/tokens/x"):      "the route /v1/tokens, which the broker",
		beta("", "/v1/{any}"):         "a fixed place of its own",
		beta("", "/"):                 "a fixed place of its own",
	} {
		check.Contains(t, b.TryInstallProgram(program), want)
	}
	check.Contains(t, b.WithToken(testbed.APIToken).Do(http.MethodPost, "/v1/plugins", beta("", "")).Body, "host only")
	check.Equal(t, "plugins",
		len(must.Decode[api.PluginList](b.WithToken(testbed.APIToken).Get("/v1/plugins").Body).Plugins), 1)
	check.Equal(t, "files", len(must.Get(os.ReadDir(filepath.Join(b.Config.DataDir, "plugins")))), 1)

	impatient := testbed.NewBroker(t, func(c *broker.Config) { c.Timing.PluginTimeout = 200 * time.Millisecond })
	check.Contains(t, impatient.TryInstallProgram("#!/bin/sh\nsleep 100"), "not ready within 200ms")
}

func TestAPluginsToolsAreCentral(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewNode("n",
		testbed.WithTools(mock.Echo, mock.Renamed(mock.Echo, "Alpha_Sum", true), mock.Renamed(mock.Echo, "send", true)))
	b.NewNode("m", testbed.WithTools(mock.Echo))
	b.Install(testbed.Alpha)
	check.Equal(t, "tools", b.ToolNames(), "agentdock_context alpha_do alpha_sum echo send")
	check.Lacks(t, b.Call("agentdock_context", "{}").Text(t), "Alpha_Sum")
	check.Equal(t, "the node's tool of that name", b.Call("Alpha_Sum", `{"node_id":"n"}`).Error.Code, -32602)
	check.Contains(t, string(b.ToolDefinitions()["alpha_sum"]), `"description":"the first"`, `"required":["a"]`,
		`"readOnlyHint":true`, `"notes":{"type":["object","null"]`)
	for _, revision := range testbed.Revisions {
		check.Contains(t, testbed.SDKText(t, b.SDKSession(revision, nil),
			&sdk.CallToolParams{Name: "alpha_sum", Arguments: map[string]int{"a": 1, "b": 2}}), `"total":3`)
	}

	narrow := b.ScopedToken("narrow", authz.ScopeSpec{Nodes: []string{"n"}, Tools: []string{"alpha_do", "echo"}})
	check.Equal(t, "its nodes", narrow.CallAlpha("nodes").Text(t), "[ntrue [echo]]")
	narrow.CallAlpha("call", "echo", `{"node_id":"m"}`).Fails(t, "UNKNOWN_NODE")
	narrow.CallAlpha("request", "n", "/internal/runtime/status").Fails(t, "FORBIDDEN")
	b.CallAlpha("request", "n", "/files/status").Fails(t, "FORBIDDEN", "only through the links")
	narrow.CallAlpha("call", "echo", `{"node_id":"n"}`).Text(t)
	record := b.AuditRecords("tool=echo&limit=1")[0]
	check.Equal(t, "audit", record.Who+" "+record.Via+" "+record.Node, "narrow alpha n")
	elsewhere := b.ScopedToken("elsewhere", authz.ScopeSpec{Tools: []string{"echo"}})
	check.Lacks(t, elsewhere.ListTools()+elsewhere.Call("agentdock_context", "{}").Text(t), "alpha")
	check.Contains(t, fmt.Sprint(b.TryManage(http.MethodPost, "/v1/tokens",
		map[string]any{"name": "x", "permissions": []string{"alpha.typo"}}, nil)), "No plugin has")

	b.Manage(http.MethodPost, "/v1/plugins/alpha/disable", nil, nil)
	check.Equal(t, "disabled, it keeps its names", b.ToolNames(), "agentdock_context echo send")
	b.Manage(http.MethodDelete, "/v1/plugins/alpha", nil, nil)
	check.Equal(t, "removed", b.ToolNames(), "agentdock_context Alpha_Sum echo send")
}

func TestAPluginsRoutesTakeOnlyTheirOwnCredentials(t *testing.T) {
	t.Parallel()
	b := &brokerHost{Broker: testbed.NewBroker(t)}
	b.Install(testbed.Alpha)
	agentlink := b.NewNode("n", testbed.WithTools(mock.Echo))
	dock := must.Decode[struct {
		Token string `json:"device_token"`
	}](b.Do(http.MethodPost, "/v1/nodes/pair", testbed.PairRequest(b.NewPairingCode().Code, "dock")).Body)
	agent := strings.Fields(contract{pluginHost: b, t: t}.do("issue", "agent", "bot"))[1]
	for path, opener := range map[string]string{
		"/alpha/owner/x": testbed.APIToken, "/v1/alpha": dock.Token, "/alpha/mcp": agent, "/mcp": b.Token,
		"/v1/plugins": testbed.APIToken,
	} {
		for _, secret := range []string{"", testbed.APIToken, b.Token, agentlink.Token, dock.Token, agent} {
			check.Equal(t, path+" refuses "+secret, b.WithToken(secret).Get(path).Status == 401, secret != opener)
		}
	}
	b.WithToken(dock.Token).Get("/v1/alpha").Equals(t, 202, "node:dock:false:[]:   FORBIDDEN")

	endpoint := b.WithToken(agent)
	endpoint.URL += "/alpha"
	check.Equal(t, "the endpoint's tools", endpoint.ToolNames(), "send")
	for _, revision := range []string{"2025-11-25", "2026-07-28"} {
		check.Equal(t, "caller",
			testbed.SDKText(t, endpoint.SDKSession(revision, nil), &sdk.CallToolParams{Name: "send"}),
			"credential:bot:false:[]:agent")
	}
	for _, tool := range []string{"echo", "alpha_sum", "agentdock_context"} {
		check.Equal(t, tool+" there", endpoint.Call(tool, `{"node_id":"n"}`).Error.Code, -32602)
	}
}

func TestAPluginKeepsItsDataAndItsFileIsPinned(t *testing.T) {
	t.Parallel()
	b := &brokerHost{Broker: testbed.NewBroker(t)}
	owner := contract{pluginHost: b, t: t}
	b.Install(testbed.Alpha)
	b.CallAlpha("apply", "put k plain-value", "seal s sealed-value").Text(t)
	b.ConfigureAlpha(`{"key":"secret-setting"}`)
	secret := strings.Fields(owner.do("issue", "agent", "bot"))[1]
	state := func() string {
		return owner.do("get", "s") + " " + owner.do("settings") + " " + owner.do("check", secret)
	}
	const whole = "sealed-value {blue map[a:1] secret-setting} bot"
	check.Lacks(t, owner.do("env"), "AGENTLINK_CODE", "PEBBLE", b.Config.DataDir)

	b.Stop()
	for text, want := range map[string]bool{
		"plain-value": true, "sealed-value": false, "secret-setting": false, secret: false,
	} {
		found := len(testbed.FilesContaining(b.Config.DataDir, text)) > 0 || strings.Contains(b.Log.String(), text)
		check.Equal(t, text+" on disk or in the log", found, want)
	}
	b.Start()
	check.Equal(t, "after a restart", state(), whole)
	b.Manage(http.MethodDelete, "/v1/plugins/alpha", nil, nil)
	b.Install(testbed.Alpha)
	check.Equal(t, "after removal", state(), whole)

	if !testbed.Balanced() { // a cluster fetches the program again, which package cluster tests
		program := filepath.Join(b.Config.DataDir, "plugins", b.Plugin("alpha").SHA256)
		must.Do(os.Remove(program))
		must.Do(os.WriteFile(program,
			[]byte(testbed.FixtureScript(fixture.Options{Name: "alpha", Version: "tampered"}, "")), 0o700))
		check.Contains(t, fmt.Sprint(b.TryManage(http.MethodPost, "/v1/plugins/alpha/restart", nil, nil)), "SHA-256")
	}

	b.Manage(http.MethodDelete, "/v1/plugins/alpha", nil, nil)
	b.Manage(http.MethodDelete, "/v1/plugins/alpha?purge=true", nil, nil)
	b.Install(testbed.Alpha)
	check.Contains(t, state(), "NOT_FOUND: Nothing is stored", "{blue map[a:1] }", "no such credential")
}

func TestPluginsDieWithAKilledBrokerWhoseMigrationIsUndone(t *testing.T) {
	t.Parallel()
	m := testbed.NewMachine(t)
	for name, opts := range map[string]fixture.Options{
		"one": testbed.Alpha, "two": {Name: "alpha", Migrations: 1, Start: "hang"}, "beta": {Name: "beta"},
	} {
		m.WriteFile(name, testbed.FixtureScript(opts, ""))
	}
	broker, _ := m.Serve("--listen 127.0.0.1:0")
	m.Sh(`nexusd plugin install one && nexusd call alpha_do '{"do":"apply","args":["put m/a a"]}'`)
	pid := must.Decode[pluginhost.Info](m.Sh("nexusd plugin install beta --json")).PID
	m.Start("nexusd plugin install two")
	broker.Output.Await(t, "hanging in Start")
	check.Contains(t, m.Sh("nexusd plugin list"), "migrating")
	sockets := must.Get(os.Readlink(filepath.Join(m.DataDir, "run", "plugins")))

	broker.Stop(syscall.SIGKILL)
	check.Eventually(t, "the plugin to end", func() bool { return !alive(pid) })
	broker, _ = m.Serve("--listen 127.0.0.1:0")
	check.Equal(t, "the data", m.Sh(`nexusd call alpha_do '{"do":"scan","args":["m"]}'`), "[m/a=a]\n")
	_, err := os.Stat(sockets)
	check.Equal(t, "the old sockets are gone", os.IsNotExist(err), true)

	check.Contains(t, m.Sh(`printf 'two words\r\n' | nexusd plugin config alpha colour=123 key=- 'limits={"b":2}'`),
		`"123"`, "(secret, set)", "any but brown")
	check.Equal(t, "settings", m.Sh(`nexusd call alpha_do '{"do":"settings"}'`), "{123 map[b:2] two words}\n")
	check.Contains(t, m.Sh("nexusd plugin config alpha --unset key --json"), `"key": false`)
	check.Contains(t, m.Sh("nexusd plugin disable alpha && nexusd plugin enable alpha && nexusd plugin restart alpha"),
		"is disabled", "is running")
	check.Contains(t, m.Sh("nexusd token create t --permission alpha.secrets && nexusd token list"), "+alpha.secrets")
	pid = must.Decode[[]pluginhost.Info](m.Sh("nexusd plugin list --json"))[0].PID
	check.Equal(t, "exit status", broker.Stop(syscall.SIGTERM), 0)
	check.Equal(t, "after SIGTERM", alive(pid), false)
}

func TestTheHelloExampleBuildsAsAModuleOfItsOwn(t *testing.T) {
	t.Parallel()
	const modulePath = "github.com/nexusd/nexusd"
	m := testbed.NewMachine(t)
	dir := t.TempDir()
	root := testbed.ModuleRoot()
	// The requirements are this module's, so that the build needs nothing that is not here already.
	goMod := strings.Replace(string(must.Get(os.ReadFile(root+"/go.mod"))), modulePath, "example.com/hello", 1)
	goMod += fmt.Sprintf("require %[1]s v0.0.0\nreplace %[1]s => %q\n", modulePath, root)
	must.Do(os.WriteFile(dir+"/go.mod", []byte(goMod), 0o600))
	must.Do(os.WriteFile(dir+"/go.sum", must.Get(os.ReadFile(root+"/go.sum")), 0o600))
	must.Do(os.WriteFile(dir+"/main.go", must.Get(os.ReadFile(root+"/examples/hello-plugin/main.go")), 0o600))
	build := exec.Command("sh", "-c", "go build -o hello . && go list -deps .")
	build.Dir = dir
	build.Env = append(os.Environ(), "CGO_ENABLED=0", "GOWORK=off")
	dependencies, err := build.CombinedOutput()
	check.Equal(t, "build: "+string(dependencies), err, nil)
	check.Lacks(t, string(dependencies),
		"badger", "certmagic", "quic-go", modulePath+"/broker", modulePath+"/agentlink")

	check.Contains(t, m.ShFails(dir+"/hello"), "nexusd plugin install")
	broker, _ := m.Serve("--listen 127.0.0.1:0")
	check.Contains(t, m.Sh("nexusd plugin install "+dir+"/hello"), "Installed hello")
	must.Do(os.Remove(dir + "/hello"))
	check.Contains(t, m.Sh(`nexusd plugin restart hello && nexusd call hello '{"name":"Ada"}'`), "Hello, Ada!")
	check.Contains(t, m.ShFails(`nexusd call hello '{}'`), "INVALID_ARGUMENT", "name")
	check.Contains(t, m.Sh("nexusd plugin remove hello"), "data is kept")
	check.Lacks(t, m.Sh("nexusd plugin list"), "hello")
	check.Equal(t, "exit status", broker.Stop(syscall.SIGTERM), 0)
}

func TestAnInstalledPluginKeepsWhatANewlyBundledOneWants(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.Install(testbed.Alpha)
	for _, opts := range []fixture.Options{{Name: "alpha"}, {Name: "beta", Route: "GET /alpha/x"}, {Name: "gamma"}} {
		b.Config.Bundled = append(b.Config.Bundled, broker.Bundled{
			Manifest: fixture.New(opts).Manifest(), Path: testbed.FixturePlugin(),
			Args: []string{"p", must.Encode(opts)},
		})
	}
	b.Restart()
	check.Equal(t, "the installed version", b.CallAlphaAsOwner("version"), "1")
	check.Contains(t, fmt.Sprint(b.TryManage(http.MethodGet, "/v1/plugins/beta", nil, nil)), "NOT_FOUND")
	check.Equal(t, "one that fits", b.Plugin("gamma").Bundled, true)
}
