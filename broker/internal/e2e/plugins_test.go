package e2e

import (
	"fmt"
	"io"
	"io/fs"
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
	"github.com/nexusd/nexusd/broker/internal/e2e/fixture"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

var alpha = fixture.Options{Name: "alpha", Version: "1"}

func (w *world) mustInstall(opts ...fixture.Options) {
	w.t.Helper()
	for _, o := range opts {
		equal(w.t, "install", w.install(o), "")
	}
}

func (w *world) plugin(name string) (info pluginhost.Info) {
	w.t.Helper()
	w.manage(http.MethodGet, "/v1/plugins/"+name, nil, &info)
	return info
}

func (c client) ask(what string, args ...string) outcome {
	return c.call("alpha_do", encode(fixture.Request{Do: what, Args: args}))
}

// alive is false for a process that has ended, even if nobody has collected it.
func alive(pid int) bool {
	state, err := exec.Command("ps", "-o", "stat=", "-p", strconv.Itoa(pid)).Output()
	return err == nil && !strings.HasPrefix(strings.TrimSpace(string(state)), "Z")
}

// withNeighbours runs a test beside a node's call and another plugin, which must not notice it.
func withNeighbours(t *testing.T, test func(*world), changes ...func(*broker.Config)) {
	t.Parallel()
	w, g := newWorld(t, changes...), newGate()
	w.newNode("n", serving(g.tool()))
	w.mustInstall(alpha, fixture.Options{Name: "beta"})
	called, neighbour := w.startWait(g), w.plugin("beta").PID
	test(w)
	g.release()
	receive(t, called).text(t)
	w.call("beta_sum", `{"a":1}`).text(t)
	equal(t, "the other plugin's process", w.plugin("beta").PID, neighbour)
}

func TestAKilledPluginRestartsAndItsCallIsNotReplayed(t *testing.T) {
	withNeighbours(t, func(w *world) {
		w.ask("count and exit").fails(t, "OUTCOME_UNKNOWN", "may have run")
		eventually(t, "a new process", func() bool { return w.plugin("alpha").Restarts == 1 })
		equal(t, "runs", w.ask("get", "runs").text(t), "1")
		contains(t, w.plugin("alpha").LastError, "exit status 3")

		waiting := async(func() outcome { return w.ask("wait") })
		eventually(t, "the call to start", func() bool { return w.ask("waits").text(t) == "1 0" })
		must(syscall.Kill(w.plugin("alpha").PID, syscall.SIGKILL))
		receive(t, waiting).fails(t, "OUTCOME_UNKNOWN")
		eventually(t, "a new process", func() bool { return w.plugin("alpha").Restarts == 2 })
		equal(t, "calls in the new process", w.ask("waits").text(t), "0 0")
	})
}

func TestAFrozenPluginIsKilled(t *testing.T) {
	withNeighbours(t, func(w *world) {
		frozen := w.plugin("alpha").PID
		must(syscall.Kill(frozen, syscall.SIGSTOP))
		contains(t, w.call("agentdock_context", "{}").text(t), `"source":"alpha"`, "A rule of beta")
		w.ask("version").fails(t, "OUTCOME_UNKNOWN")
		eventually(t, "a new process", func() bool { return w.plugin("alpha").Restarts == 1 })
		equal(t, "version", w.ask("version").text(t), "1")
		contains(t, w.plugin("alpha").LastError, "no health check")
		equal(t, "the frozen process", alive(frozen), false)

		frozen = w.plugin("alpha").PID
		must(syscall.Kill(frozen, syscall.SIGSTOP))
		w.manage(http.MethodPost, "/v1/plugins/alpha/disable", nil, nil)
		equal(t, "a frozen process that is disabled", alive(frozen), false)
	})
}

func TestACrashLoopShowsItsLastLines(t *testing.T) {
	withNeighbours(t, func(w *world) {
		broken := filepath.Join(t.TempDir(), "broken")
		equal(t, "install",
			w.installProgram(fixtureScript(alpha,
				"if [ -e "+broken+" ]; then printf 'the disk is on fire' >&2; exit 7; fi")), "")
		must(os.WriteFile(broken, nil, 0o600))
		must(syscall.Kill(w.plugin("alpha").PID, syscall.SIGKILL))
		eventually(t, "a crash loop", func() bool { return w.plugin("alpha").State == "crash_loop" })
		contains(t, encode(w.plugin("alpha")), "exit status 7", "the disk is on fire")
		w.ask("version").fails(t, "PLUGIN_UNAVAILABLE", "nothing was run")
		equal(t, "a route", w.get("/alpha/public").status, 503)
		equal(t, "a route without its credential", w.get("/alpha/agent").status, 401)
		contains(t, w.names(), "alpha_do")

		must(os.Remove(broken))
		w.manage(http.MethodPost, "/v1/plugins/alpha/restart", nil, nil)
		equal(t, "after a restart", w.plugin("alpha").State+w.ask("version").text(t), "running1")
	})
}

func TestFloodedAndMalformedLogsHarmNothing(t *testing.T) {
	withNeighbours(t, func(w *world) {
		pid := w.plugin("alpha").PID
		emit := func(text string, count int) {
			w.call("alpha_do", encode(fixture.Request{Do: "print", Args: []string{text}, Count: count})).text(t)
		}
		for _, line := range []string{
			`{"@timestamp":1,"@level":2,"@message":3}`, `{"msg":7,"level":"fatal"}`, `{"msg":"x","plugin":"beta","a":`,
			"\x00\x1b[2J", "1|1|tcp|127.0.0.1:1|grpc",
		} {
			emit(line+"\n", 1)
		}
		emit(`{"level":"WARN","msg":"kept as it is","n":1}`+"\n", 1)
		w.log.await(t, `"level":"warn","plugin":"alpha","fields":{"n":1},"says":"kept as it is"`)
		emit(strings.Repeat("no line break ", 1000), 1000)
		emit("flood\n", 30_000)
		eventually(t, "a count of what was dropped", func() bool {
			emit("after\n", 1)
			return strings.Contains(w.log.String(), "lines_dropped")
		})
		log := w.log.String()
		for line := range strings.Lines(log) {
			decode[map[string]any](line)
		}
		equal(t, "the log stayed small", len(log) < 1<<20, true)
		equal(t, "its process", w.plugin("alpha").PID, pid)
	})
}

func TestAnOversizedReplyFailsOnlyItsCall(t *testing.T) {
	withNeighbours(t, func(w *world) {
		pid := w.plugin("alpha").PID
		for _, size := range []int{1 << 20, 8 << 20} {
			w.call("alpha_do", fmt.Sprintf(`{"do":"large","count":%d}`, size)).fails(t, "RESULT_TOO_LARGE")
		}
		w.call("alpha_do", `{"do":"large","count":1000000}`).text(t)
		w.ask("version", strings.Repeat("x", 5<<20)).text(t) // past gRPC's own default
		equal(t, "its process", w.plugin("alpha").PID, pid)
	}, func(c *broker.Config) { c.Limits.ResultBytes = 1 << 20 })
}

func TestASwapUnderLoadFailsNoCall(t *testing.T) {
	withNeighbours(t, func(w *world) {
		var stop atomic.Bool
		var increments atomic.Int64
		var callers sync.WaitGroup
		for _, step := range []func() bool{
			func() bool { return w.call("alpha_do", `{"do":"version","count":30}`).succeeded() },
			func() bool { return w.call("alpha_sum", `{"a":1}`).succeeded() },
			func() bool { return w.get("/alpha/public").status == 202 },
			func() bool { increments.Add(1); return w.ask("increment", "count").succeeded() },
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
		first := w.plugin("alpha").PID
		w.mustInstall(fixture.Options{Name: "alpha", Version: "2"},
			fixture.Options{Name: "alpha", Version: "3", Migrations: 1})
		for _, migrations := range []int{1, 2} {
			contains(t, w.install(fixture.Options{
				Name: "alpha", Version: "bad", Migrations: migrations, Start: "fail",
			}), "nothing was changed", "no licence file")
		}
		w.manage(http.MethodPost, "/v1/plugins/alpha/restart", nil, nil)
		stop.Store(true)
		callers.Wait()
		equal(t, "version", w.ask("version").text(t), "3")
		equal(t, "increments", w.ask("get", "count").text(t), fmt.Sprint(increments.Load()))
		equal(t, "the first process", alive(first), false)
	})
}

func TestASlowStartHoldsUpNoOtherPlugin(t *testing.T) {
	t.Parallel()
	w := newWorld(t, func(c *broker.Config) { c.Timing.PluginTimeout = time.Minute })
	w.mustInstall(alpha, fixture.Options{Name: "beta"})
	slow := async(func() string {
		return w.install(fixture.Options{Name: "alpha", Version: "2", Start: "hang", Tool: "wanted"})
	})
	w.log.await(t, "hanging in Start")

	w.manage(http.MethodPost, "/v1/plugins/beta/disable", nil, nil)
	equal(t, "files", len(value(os.ReadDir(filepath.Join(w.config.DataDir, "plugins")))), 3)
	contains(t, w.install(fixture.Options{Name: "gamma", Tool: "wanted"}), "which the plugin alpha already has")
	contains(t, w.install(alpha), "is starting")
	contains(t, w.as(apiToken).do(http.MethodDelete, "/v1/plugins/alpha", "").body, "is starting")

	must(syscall.Kill(
		decode[int](regexp.MustCompile(`"pid":(\d+)[^\n]*hanging in Start`).FindStringSubmatch(w.log.String())[1]),
		syscall.SIGKILL))
	contains(t, receive(t, slow), "nothing was changed")
	equal(t, "the old version, and how often its Run began", w.ask("version").text(t)+" "+w.ask("runs").text(t), "1 1")
}

func TestAPluginIsAskedToExitThroughItsInput(t *testing.T) {
	t.Parallel()
	w, said := newWorld(t), filepath.Join(t.TempDir(), "said")
	// The script outlives the fixture, and knows nothing of go-plugin.
	script := strings.Replace(fixtureScript(alpha, ""), "exec ", "", 1) + "\ncat; touch " + said
	equal(t, "install", w.installProgram(script), "")
	w.manage(http.MethodPost, "/v1/plugins/alpha/disable", nil, nil)
	value(os.Stat(said))
}

func TestAnOldProcessFinishesItsCalls(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.mustInstall(alpha)
	old, session := w.plugin("alpha").PID, w.beginSession()
	waiting := async(func() response { return w.post(toolCall("1", "alpha_do", `{"do":"wait"}`), session...) })
	poll := startPoll(w.client)
	defer poll.Close()
	eventually(t, "both to start", func() bool { return w.ask("waits").text(t) == "2 0" })

	w.mustInstall(fixture.Options{Name: "alpha", Version: "2"})
	equal(t, "new calls", w.ask("version").text(t), "2")
	_, err := io.ReadAll(poll)
	equal(t, "a long-poll is cut after a while", err != nil, true)
	equal(t, "the call goes on", alive(old) && len(waiting) == 0, true)
	w.post(cancelFirst, session...)
	receive(t, waiting)
	eventually(t, "the old process to end", func() bool { return !alive(old) })
}

func TestWhatCannotBeInstalledSaysWhy(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.mustInstall(alpha)
	beta := func(tool, route string) string {
		return fixtureScript(fixture.Options{Name: "beta", Tool: tool, Route: route}, "")
	}
	for program, want := range map[string]string{
		"package main":                      "not a program that runs on this",
		"":                                  "not a program that runs on this",
		"#!/bin/sh\necho usage: ls; exit 2": "exit status 2. Its last output:\nusage: ls",
		"#!/bin/sh\necho '1|2|unix|/none|grpc|'; sleep 100": "built for version 2 of the plugin contract, and " +
			"this broker speaks version 1",
		"#!/bin/sh\necho '1|1|tcp|127.0.0.1:1|grpc'; sleep 9": "must listen on a Unix socket",
		"#!/bin/sh\necho '1|1|unix|/none|grpc|MIIB'; sleep 9": "more than five fields",
		fixtureScript(fixture.Options{Name: "Beta"}, ""):      "must be a small letter",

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
		contains(t, w.installProgram(program), want)
	}
	contains(t, w.as(apiToken).do(http.MethodPost, "/v1/plugins", beta("", "")).body, "host only")
	equal(t, "plugins", len(decode[api.PluginList](w.as(apiToken).get("/v1/plugins").body).Plugins), 1)
	equal(t, "files", len(value(os.ReadDir(filepath.Join(w.config.DataDir, "plugins")))), 1)

	impatient := newWorld(t, func(c *broker.Config) { c.Timing.PluginTimeout = 200 * time.Millisecond })
	contains(t, impatient.installProgram("#!/bin/sh\nsleep 100"), "not ready within 200ms")
}

func TestAPluginsToolsAreCentral(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.newNode("n", serving(echo, renamed(echo, "Alpha_Sum", true), renamed(echo, "send", true)))
	w.newNode("m", serving(echo))
	w.mustInstall(alpha)
	equal(t, "tools", w.names(), "agentdock_context alpha_do alpha_sum echo send")
	lacks(t, w.call("agentdock_context", "{}").text(t), "Alpha_Sum")
	equal(t, "the node's tool of that name", w.call("Alpha_Sum", `{"node_id":"n"}`).Error.Code, -32602)
	contains(t, string(w.definitions()["alpha_sum"]), `"description":"the first"`, `"required":["a"]`,
		`"readOnlyHint":true`, `"notes":{"type":["object","null"]`)
	for _, revision := range revisions {
		contains(t, sdkText(t, w.sdkSession(revision, nil),
			&sdk.CallToolParams{Name: "alpha_sum", Arguments: map[string]int{"a": 1, "b": 2}}), `"total":3`)
	}

	narrow := w.newToken(api.TokenRequest{
		Name: "narrow", ScopeSpec: authz.ScopeSpec{Nodes: []string{"n"}, Tools: []string{"alpha_do", "echo"}},
	})
	equal(t, "its nodes", narrow.ask("nodes").text(t), "[ntrue [echo]]")
	narrow.ask("call", "echo", `{"node_id":"m"}`).fails(t, "UNKNOWN_NODE")
	narrow.ask("request", "n", "/internal/runtime/status").fails(t, "FORBIDDEN")
	narrow.ask("call", "echo", `{"node_id":"n"}`).text(t)
	record := w.audited("tool=echo&limit=1")[0]
	equal(t, "audit", record.Who+" "+record.Via+" "+record.Node, "narrow alpha n")
	elsewhere := w.newToken(api.TokenRequest{Name: "elsewhere", ScopeSpec: authz.ScopeSpec{Tools: []string{"echo"}}})
	lacks(t, elsewhere.list()+elsewhere.call("agentdock_context", "{}").text(t), "alpha")
	contains(t,
		fmt.Sprint(w.tryManage(http.MethodPost, "/v1/tokens",
			map[string]any{"name": "x", "permissions": []string{"alpha.typo"}}, nil)), "No plugin has")

	w.manage(http.MethodPost, "/v1/plugins/alpha/disable", nil, nil)
	equal(t, "disabled, it keeps its names", w.names(), "agentdock_context echo send")
	w.manage(http.MethodDelete, "/v1/plugins/alpha", nil, nil)
	equal(t, "removed", w.names(), "agentdock_context Alpha_Sum echo send")
}

func TestAPluginsDoorsTakeOnlyTheirOwnCredentials(t *testing.T) {
	t.Parallel()
	w := &realHost{world: newWorld(t)}
	w.mustInstall(alpha)
	agentlink := w.newNode("n", serving(echo))
	dock := decode[struct {
		Token string `json:"device_token"`
	}](w.do(http.MethodPost, "/v1/nodes/pair", pairBody(w.newCode().Code, "dock")).body)
	agent := strings.Fields(contract{pluginHost: w, t: t}.do("issue", "agent", "bot"))[1]
	for path, opener := range map[string]string{
		"/alpha/owner/x": apiToken, "/v1/alpha": dock.Token, "/alpha/mcp": agent, "/mcp": w.token,
		"/v1/plugins": apiToken,
	} {
		for _, secret := range []string{"", apiToken, w.token, agentlink.Token, dock.Token, agent} {
			equal(t, path+" refuses "+secret, w.as(secret).get(path).status == 401, secret != opener)
		}
	}
	w.as(dock.Token).get("/v1/alpha").is(t, 202, "node:dock:false:[]:   FORBIDDEN")

	endpoint := w.as(agent)
	endpoint.url += "/alpha"
	equal(t, "the endpoint's tools", endpoint.names(), "send")
	for _, revision := range []string{"2025-11-25", "2026-07-28"} {
		equal(t, "caller", sdkText(t, endpoint.sdkSession(revision, nil), &sdk.CallToolParams{Name: "send"}),
			"credential:bot:false:[]:agent")
	}
	for _, tool := range []string{"echo", "alpha_sum", "agentdock_context"} {
		equal(t, tool+" there", endpoint.call(tool, `{"node_id":"n"}`).Error.Code, -32602)
	}
}

func TestAPluginKeepsItsDataAndItsFileIsPinned(t *testing.T) {
	t.Parallel()
	w := &realHost{world: newWorld(t)}
	owner := contract{pluginHost: w, t: t}
	w.mustInstall(alpha)
	w.ask("apply", "put k plain-value", "seal s sealed-value").text(t)
	w.configure(`{"key":"secret-setting"}`)
	secret := strings.Fields(owner.do("issue", "agent", "bot"))[1]
	state := func() string {
		return owner.do("get", "s") + " " + owner.do("settings") + " " + owner.do("check", secret)
	}
	const whole = "sealed-value {blue map[a:1] secret-setting} bot"
	lacks(t, owner.do("env"), "AGENTLINK_CODE", "PEBBLE", w.config.DataDir)

	w.stop()
	var onDisk string
	must(filepath.WalkDir(w.config.DataDir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			onDisk += string(value(os.ReadFile(path)))
		}
		return err
	}))
	for text, want := range map[string]bool{
		"plain-value": true, "sealed-value": false, "secret-setting": false, secret: false,
	} {
		equal(t, text+" on disk or in the log", strings.Contains(onDisk+w.log.String(), text), want)
	}
	w.start()
	equal(t, "after a restart", state(), whole)
	w.manage(http.MethodDelete, "/v1/plugins/alpha", nil, nil)
	w.mustInstall(alpha)
	equal(t, "after removal", state(), whole)

	program := filepath.Join(w.config.DataDir, "plugins", w.plugin("alpha").SHA256)
	must(os.Remove(program))
	must(os.WriteFile(program, []byte(fixtureScript(fixture.Options{Name: "alpha", Version: "tampered"}, "")), 0o700))
	contains(t, fmt.Sprint(w.tryManage(http.MethodPost, "/v1/plugins/alpha/restart", nil, nil)), "SHA-256")

	w.manage(http.MethodDelete, "/v1/plugins/alpha", nil, nil)
	w.manage(http.MethodDelete, "/v1/plugins/alpha?purge=true", nil, nil)
	w.mustInstall(alpha)
	contains(t, state(), "NOT_FOUND: Nothing is stored", "{blue map[a:1] }", "no such credential")
}

func TestPluginsDieWithAKilledBrokerWhoseMigrationIsUndone(t *testing.T) {
	t.Parallel()
	m := newMachine(t)
	for name, opts := range map[string]fixture.Options{
		"one": alpha, "two": {Name: "alpha", Migrations: 1, Start: "hang"}, "beta": {Name: "beta"},
	} {
		must(os.WriteFile(filepath.Join(m.stateDir, "..", name), []byte(fixtureScript(opts, "")), 0o600))
	}
	broker, _ := m.serve("--listen 127.0.0.1:0")
	m.sh(`nexusd plugin install one && nexusd call alpha_do '{"do":"apply","args":["put m/a a"]}'`)
	pid := decode[pluginhost.Info](m.sh("nexusd plugin install beta --json")).PID
	m.start("nexusd plugin install two")
	broker.output.await(t, "hanging in Start")
	contains(t, m.sh("nexusd plugin list"), "migrating")
	sockets := value(os.Readlink(filepath.Join(m.dataDir, "run", "plugins")))

	broker.end(syscall.SIGKILL)
	eventually(t, "the plugin to end", func() bool { return !alive(pid) })
	broker, _ = m.serve("--listen 127.0.0.1:0")
	equal(t, "the data", m.sh(`nexusd call alpha_do '{"do":"scan","args":["m"]}'`), "[m/a=a]\n")
	_, err := os.Stat(sockets)
	equal(t, "the old sockets are gone", os.IsNotExist(err), true)

	contains(t, m.sh(`printf 'two words\r\n' | nexusd plugin config alpha colour=123 key=- 'limits={"b":2}'`), `"123"`,
		"(secret, set)", "any but brown")
	equal(t, "settings", m.sh(`nexusd call alpha_do '{"do":"settings"}'`), "{123 map[b:2] two words}\n")
	contains(t, m.sh("nexusd plugin config alpha --unset key --json"), `"key": false`)
	contains(t, m.sh("nexusd plugin disable alpha && nexusd plugin enable alpha && nexusd plugin restart alpha"),
		"is disabled", "is running")
	contains(t, m.sh("nexusd token create t --permission alpha.secrets && nexusd token list"), "+alpha.secrets")
	pid = decode[[]pluginhost.Info](m.sh("nexusd plugin list --json"))[0].PID
	equal(t, "exit status", broker.end(syscall.SIGTERM), 0)
	equal(t, "after SIGTERM", alive(pid), false)
}

func TestTheHelloExampleBuildsAsAModuleOfItsOwn(t *testing.T) {
	t.Parallel()
	m, dir, root := newMachine(t), t.TempDir(), value(filepath.Abs(moduleRoot))
	// The requirements are this module's, so that the build needs nothing that is not here already.
	goMod := strings.Replace(string(value(os.ReadFile(root+"/go.mod"))), strings.TrimSuffix(module, "/"),
		"example.com/hello", 1)
	goMod += fmt.Sprintf("require %[1]s v0.0.0\nreplace %[1]s => %q\n", strings.TrimSuffix(module, "/"), root)
	must(os.WriteFile(dir+"/go.mod", []byte(goMod), 0o600))
	must(os.WriteFile(dir+"/go.sum", value(os.ReadFile(root+"/go.sum")), 0o600))
	must(os.WriteFile(dir+"/main.go", value(os.ReadFile(root+"/examples/hello-plugin/main.go")), 0o600))
	build := exec.Command("sh", "-c", "go build -o hello . && go list -deps .")
	build.Dir, build.Env = dir, append(os.Environ(), "CGO_ENABLED=0", "GOWORK=off")
	dependencies, err := build.CombinedOutput()
	equal(t, "build: "+string(dependencies), err, nil)
	lacks(t, string(dependencies), "badger", "certmagic", "quic-go", module+"broker", module+"agentlink")

	contains(t, m.refused(dir+"/hello"), "nexusd plugin install")
	broker, _ := m.serve("--listen 127.0.0.1:0")
	contains(t, m.sh("nexusd plugin install "+dir+"/hello"), "Installed hello")
	must(os.Remove(dir + "/hello"))
	contains(t, m.sh(`nexusd plugin restart hello && nexusd call hello '{"name":"Ada"}'`), "Hello, Ada!")
	contains(t, m.refused(`nexusd call hello '{}'`), "INVALID_ARGUMENT", "name")
	contains(t, m.sh("nexusd plugin remove hello"), "data is kept")
	lacks(t, m.sh("nexusd plugin list"), "hello")
	equal(t, "exit status", broker.end(syscall.SIGTERM), 0)
}
