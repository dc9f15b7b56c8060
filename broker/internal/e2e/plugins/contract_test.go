package plugins

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/fixture"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

// pluginHost is what the contract suite needs of a host. A failure is returned as
// "CODE: message", in place of the answer.
type pluginHost interface {
	TryInstall(fixture.Options) string
	callAs(ctx context.Context, caller sdktest.Caller, tool, arguments string) string
	ConfigureAlpha(changes string) string
	shared(caller sdktest.Caller) string
	// addNode adds the node "n", with a read-only echo, and echo_write and other.
	addNode()
	audit() string
	// routes has the owner's token.
	routes() testbed.Client
	people
}

const contractQuota = 5 << 20

// onBothHosts holds sdktest's host and the real one to the same behaviour.
func onBothHosts(t *testing.T, test func(*testing.T, contract)) {
	t.Parallel()
	for name, open := range map[string]func(*testing.T) pluginHost{
		"sdktest": func(t *testing.T) pluginHost {
			host := sdktest.New(t)
			host.Quota = contractQuota
			return memoryHost{t, host}
		},
		"broker": func(t *testing.T) pluginHost {
			return &brokerHost{Broker: testbed.NewBroker(t, func(c *broker.Config) {
				c.Limits.PluginBytes = contractQuota
			})}
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := contract{open(t), t, sdktest.Owner}
			check.Equal(t, "install", c.TryInstall(fixture.Options{Name: "alpha", Version: "1"}), "")
			test(t, c)
		})
	}
}

type contract struct {
	pluginHost
	t      *testing.T
	caller sdktest.Caller
}

func (c contract) as(caller sdktest.Caller) contract {
	c.caller = caller
	return c
}

func (c contract) call(tool, arguments string) string {
	return c.callAs(c.t.Context(), c.caller, tool, arguments)
}

func (c contract) do(what string, args ...string) string {
	return c.call("alpha_do", must.Encode(fixture.Request{Do: what, Args: args}))
}

func (c contract) fill(prefix string, count, size int) string {
	return c.call("alpha_do",
		must.Encode(fixture.Request{Do: "fill", Args: []string{prefix, fmt.Sprint(size)}, Count: count}))
}

// gives compares an answer, or only the code of a failure if want ends in a colon.
func (c contract) gives(got, want string) {
	c.t.Helper()
	if strings.HasSuffix(want, ":") && strings.ToUpper(want) == want {
		got = got[:min(len(got), len(want))]
	}
	check.Equal(c.t, "answer", got, want)
}

func (c contract) awaitWaits(want string) {
	c.t.Helper()
	check.Eventually(c.t, "waits begun and ended: "+want, func() bool { return c.do("waits") == want })
}

var (
	reader  = sdktest.Caller{Token: "reader", ReadOnly: true}
	regular = sdktest.Caller{Token: "regular"}
	trusted = sdktest.Caller{Token: "trusted", Permissions: []string{"alpha.secrets"}}
)

func TestContractTools(t *testing.T) {
	onBothHosts(t, func(t *testing.T, c contract) {
		c.gives(c.call("alpha_sum", `{"a":9007199254740993,"b":2}`), `{"total":9007199254740995,"notes":null}`)
		for arguments, cause := range map[string]string{
			`{}`: "a is required", `{"a":"1"}`: "a must be a whole number", `{"a":1.5}`: "a must be a whole number",
			`{"a":1,"c":2}`: "c is not a known name", `{"a":1e30}`: "int64",
		} {
			check.Contains(t, c.call("alpha_sum", arguments), "INVALID_ARGUMENT: ", cause)
		}
		c.gives(c.call("nothing", `{}`), "UNKNOWN_TOOL:")
		c.gives(c.do("fail", "NO_LUCK", "It said <no>."), "NO_LUCK: It said <no>.")
		c.gives(c.do("fail", "not a code", "Still told."), "FAILED: Still told.")
		c.gives(c.call("alpha_do", `{"do":"fail plainly","args":["é"],"count":1000000}`),
			"FAILED: "+strings.Repeat("é", 2048))
		check.Lacks(t, c.do("panic", "an argument"), "an argument")
		c.gives(c.do("panic", "x"), "INTERNAL:")
		c.gives(c.call("alpha_do", fmt.Sprintf(`{"do":"large","count":%d}`, 34<<20)), "RESULT_TOO_LARGE:")

		var progress []string
		watcher := regular
		watcher.Progress = func(done, total float64, message string) {
			progress = append(progress, fmt.Sprint(done, total, message))
		}
		c.gives(c.as(watcher).do("progress")+fmt.Sprint(progress), "done[1 2half 2 2all]")

		ctx, cancel := context.WithCancel(t.Context())
		done := testbed.Async(func() string { return c.callAs(ctx, regular, "alpha_do", `{"do":"wait"}`) })
		c.awaitWaits("1 0")
		cancel()
		check.Receive(t, done)
		c.awaitWaits("1 1")
	})
}

func TestContractCallers(t *testing.T) {
	onBothHosts(t, func(t *testing.T, c contract) {
		c.gives(c.do("whoami"), "owner::false:[secrets]:")
		c.gives(c.as(reader).do("whoami"), "token:reader:true:[]:")
		c.gives(c.as(trusted).call("alpha_secret", "{}"), "token:trusted:false:[secrets]:")
		c.gives(c.as(regular).call("alpha_secret", "{}"), "UNKNOWN_TOOL:")
		c.gives(c.as(regular).do("write"), "token:regular:false:[]:")
		c.gives(c.as(reader).do("write"), "FORBIDDEN:")
		c.gives(c.as(reader).do("apply", "put k v"), "FORBIDDEN:")
		check.Contains(t, c.shared(reader), `"alpha":"token:reader:true:[]:"`, "A rule of alpha")
		check.Eventually(t, "background work", func() bool {
			return c.do("get", "background") == "plugin:alpha:false:[secrets]:"
		})

		c.gives(c.do("keep"), "kept")
		check.Contains(t, c.do("use kept"), "FORBIDDEN: ", "has ended")
		c.gives(c.as(regular).do("audit", "note.read", "n1"), "audited")
		check.Contains(t, c.audit(), "alpha.note.read n1")
	})
}

func TestContractStorage(t *testing.T) {
	onBothHosts(t, func(t *testing.T, c contract) {
		c.gives(c.do("get", "k"), "NOT_FOUND:")
		c.gives(c.do("apply", "put k one@0", "put empty", "seal s hidden"), "applied")
		c.gives(c.do("get", "k")+c.do("get", "s")+c.do("scan", "empty"), "onehidden[empty=]")
		first := c.do("version of", "k")
		for _, stale := range []string{"put k two@0", "check k@99999", "delete absent@1"} {
			c.gives(c.do("apply", "put other x", stale), "CONFLICT:")
		}
		c.gives(c.do("get", "other"), "NOT_FOUND:")
		c.gives(c.do("apply", "delete k@"+first, "check other@0"), "applied")
		c.gives(c.do("apply", "put k one"), "applied")
		c.gives(c.do("apply", "put k two@"+first), "CONFLICT:") // the same value again is another version
		c.gives(c.do("apply", "put k a", "put k b"), "INVALID_ARGUMENT:")
		c.gives(c.do("apply", "put "+strings.Repeat("k", 513)), "INVALID_ARGUMENT:")

		c.gives(c.do("apply", "put d/b 2", "put d/a 1", "put d/é 3", "put d x", "put d0 x"), "applied")
		for _, scan := range [][4]string{
			{"d/", "", "", "[d/a=1 d/b=2 d/é=3]"}, {"d/", "", "reverse keys", "[d/é= d/b= d/a=]"},
			{"d/", "d/a", "", "[d/b=2 d/é=3]"}, {"d/", "d/b", "reverse", "[d/a=1]"},
			{"d/", "d/aa", "reverse", "[d/a=1]"},
			{"d/", "a", "keys", "[d/a= d/b= d/é=]"}, {"d/", "z", "", "[]"},
			{"d/", "z", "reverse keys", "[d/é= d/b= d/a=]"}, {"d/", "a", "reverse", "[]"},
		} {
			c.gives(c.do("scan", scan[:3]...), scan[3])
		}

		var writers sync.WaitGroup
		for range 8 {
			writers.Go(func() {
				for range 5 {
					c.do("increment", "count")
				}
			})
		}
		writers.Wait()
		c.gives(c.do("get", "count"), "40")

		check.Equal(t, "install", c.TryInstall(fixture.Options{Name: "beta"}), "")
		c.gives(c.call("beta_do", `{"do":"get","args":["../alpha/data/k"]}`), "NOT_FOUND:")
		check.Lacks(t, c.call("beta_do", `{"do":"scan"}`), "d/a")
	})
}

func TestContractStorageLimits(t *testing.T) {
	onBothHosts(t, func(t *testing.T, c contract) {
		c.gives(c.fill("many/", 257, 1), "REQUEST_TOO_LARGE:")
		c.gives(c.fill("big/", 1, 4<<20+1), "REQUEST_TOO_LARGE:")
		// The batch that is hardest for the store, which a migration then writes twice over.
		longest := "m/" + strings.Repeat("k", 506)
		c.gives(c.fill(longest, 256, 1000), "applied")
		check.Equal(t, "entries over several pages", strings.Count(c.do("scan", "m/", "", "reverse"), "="), 256)
		c.gives(c.fill("big/", 1, 4<<20), "applied")
		c.gives(c.fill("more/", 2, 1<<19), "QUOTA_EXCEEDED:")
		c.gives(c.do("scan", "more/"), "[]")
		c.gives(c.do("apply", "delete big/0000"), "applied")
		c.gives(c.fill("more/", 2, 1<<19), "applied")
	})
}

func TestContractMigrations(t *testing.T) {
	onBothHosts(t, func(t *testing.T, c contract) {
		c.gives(c.do("apply", "put m/a a", "seal m/b b"), "applied")
		check.Contains(t, c.TryInstall(fixture.Options{Name: "alpha", Version: "2", Migrations: 2, Start: "fail"}),
			"this version cannot start")
		c.gives(c.do("version")+c.do("scan", "m"), "1[m/a=a m/b=b]")

		check.Equal(t, "upgrade", c.TryInstall(fixture.Options{Name: "alpha", Version: "3", Migrations: 2}), "")
		check.Equal(t, "upgrade", c.TryInstall(fixture.Options{Name: "alpha", Version: "4", Migrations: 3}), "")
		c.gives(c.do("version")+c.do("scan", "m"), "4[m/a=a012 m/b=b012 migrated=]")
		check.Contains(t, c.TryInstall(fixture.Options{Name: "alpha", Version: "5", Migrations: 1}), "has format 3")

		check.Equal(t, "a fresh install", c.TryInstall(fixture.Options{Name: "beta", Migrations: 2}), "")
		c.gives(c.call("beta_do", `{"do":"scan","args":["m"]}`), "[]")
	})
}

func TestContractSettings(t *testing.T) {
	onBothHosts(t, func(t *testing.T, c contract) {
		c.gives(c.ConfigureAlpha(`{}`), `{"colour":"blue","key":false,"limits":{"a":1}}`)
		c.gives(c.ConfigureAlpha(`{"colour":"red","key":"s3cret","limits":{"b":2}}`),
			`{"colour":"red","key":true,"limits":{"b":2}}`)
		c.gives(c.do("settings"), "{red map[b:2] s3cret}")
		c.gives(c.ConfigureAlpha(`{"colour":"brown","key":"other"}`), "BAD_COLOUR: Not brown.")
		check.Contains(t, c.ConfigureAlpha(`{"color":"red"}`), "INVALID_ARGUMENT", "It has: colour, key, limits")
		check.Contains(t, c.ConfigureAlpha(`{"colour":7}`), "INVALID_ARGUMENT", "colour must be text")
		check.Lacks(t, c.ConfigureAlpha(`{"key":["s3cret"]}`), "s3cret", "colour")
		c.gives(c.ConfigureAlpha(`{"colour":null}`), `{"colour":"blue","key":true,"limits":{"b":2}}`)
		check.Equal(t, "upgrade", c.TryInstall(fixture.Options{Name: "alpha", Version: "2"}), "")
		c.gives(c.do("settings"), "{blue map[b:2] s3cret}")
	})
}

func TestContractCallsToNodesAndPlugins(t *testing.T) {
	onBothHosts(t, func(t *testing.T, c contract) {
		c.addNode()
		const onNode = `{"node_id":"n","x":1}`
		c.gives(c.do("nodes"), "[ntrue [echo echo_write]]")
		c.gives(c.as(reader).do("nodes"), "[ntrue [echo]]")
		c.gives(c.as(reader).do("call", "echo", onNode), `{"x":1}`)
		c.gives(c.as(reader).do("call", "echo_write", onNode), "UNKNOWN_TOOL:")
		c.gives(c.do("call", "echo", `{"node_id":"nowhere"}`), "UNKNOWN_NODE:")
		check.Contains(t, c.do("call", "other", onNode), "FORBIDDEN: ", "does not declare")
		c.gives(c.as(reader).do("call", "alpha_do", `{"do":"write"}`), "FORBIDDEN:")
		check.Contains(t, c.do("recurse"), "FORBIDDEN: ", "8 deep")

		c.gives(c.do("request", "n", "/internal/runtime/status"), "agentlink")
		c.gives(c.do("request", "n", "/internal/runtime/tasks"), "NOT_FOUND:")
		c.gives(c.as(reader).do("request", "n", "/internal/runtime/status"), "FORBIDDEN:")

		check.Equal(t, "install", c.TryInstall(fixture.Options{Name: "beta"}), "")
		c.gives(c.as(trusted).do("invoke", "beta", "whoami"), "mark token:trusted:false:[]:")
		c.gives(c.do("invoke", "beta", "nothing"), "NOT_FOUND:")
		c.gives(c.do("invoke", "absent", "whoami"), "PLUGIN_UNAVAILABLE:")
		c.gives(c.call("beta_do", `{"do":"invoke","args":["alpha","whoami"]}`), "FORBIDDEN:")
	})
}

func TestContractNodePermissions(t *testing.T) {
	onBothHosts(t, func(t *testing.T, c contract) {
		c.gives(c.TryInstall(fixture.Options{Name: "beta", NodePermissions: []string{"secrets", "docked"}}), "")
		var callBack func(path string) string
		switch host := c.pluginHost.(type) {
		case memoryHost:
			callBack = func(path string) string {
				_, answer := host.CallBack("GET "+path, "", "beta.secrets", "beta.docked")
				return answer
			}
		case *brokerHost:
			ad := host.PairAgentDock(host.NewPairingCode().Code, "dock").Client
			host.ChangeNode("dock", fleet.Change{AllowAll: true})
			callBack = func(path string) string { return ad.Get(path).Body }
		}
		check.Contains(t, callBack("/v1/beta"), "node:dock:false:[secrets docked]:")
		check.Contains(t, callBack("/v1/alpha"), "node:dock:false:[]:")

		// A grant counts only while the plugin offers it to that kind of caller.
		c.gives(c.TryInstall(fixture.Options{Name: "beta", Version: "2"}), "")
		check.Contains(t, callBack("/v1/beta"), "node:dock:false:[]:")
	})
}

func TestContractRoutes(t *testing.T) {
	onBothHosts(t, func(t *testing.T, c contract) {
		owner := c.routes()
		nobody := c.routes().WithToken("")
		resp := owner.Get("/alpha/owner/a%2Fb/c?q=%C3%A9", "X-Sent", "mine", "Cookie", "session=1")
		resp.Equals(t, 202, "owner::false:[secrets]: a/b/c é ")
		check.Equal(t, "headers that reached it", resp.Header.Get("X-Seen"), "mine")
		nobody.Get("/alpha/public").Equals(t, 202, "public:public:false:[]:   FORBIDDEN")
		for path, status := range map[string]int{
			"/alpha/owner/x": 401, "/alpha/none": 404, "/alpha/copy": 405, "/alpha/public/../owner/x": 307,
		} {
			check.Equal(t, path, nobody.Get(path).Status, status)
		}

		body := string(testbed.RandomBytes(3 << 20))
		resp = nobody.Do(http.MethodPost, "/alpha/copy", "<html>"+body)
		resp.Equals(t, 200, "<html>"+body)
		check.Equal(t, "type", resp.Header.Get("Content-Type"), "text/plain; charset=utf-8")
		check.Equal(t, "over the limit",
			nobody.Do(http.MethodPost, "/alpha/copy", strings.Repeat("x", 16<<20+1)).Status, 413)

		poll := startPoll(nobody)
		c.awaitWaits("1 0")
		must.Do(poll.Close())
		c.awaitWaits("1 1")
		check.Equal(t, "a panic aborts the response", nobody.Get("/alpha/poll?panic").Err != nil, true)
	})
}

// startPoll returns the rest of a response whose first part has arrived.
func startPoll(c testbed.Client) io.ReadCloser {
	resp := must.Get(c.Open(c.T.Context(), http.MethodGet, "/alpha/poll", "")) //nolint:bodyclose // the caller's
	must.Get(io.ReadFull(resp.Body, make([]byte, len("first"))))
	return resp.Body
}

func TestContractCredentials(t *testing.T) {
	onBothHosts(t, func(t *testing.T, c contract) {
		check.Equal(t, "install", c.TryInstall(fixture.Options{Name: "beta"}), "")
		id, secret, _ := strings.Cut(c.do("issue", "agent", "bot"), " ")
		c.gives(c.as(trusted).do("issue", "agent", "mine"), "FORBIDDEN:")
		c.gives(c.do("issue", "undeclared", "bot"), "FORBIDDEN:")
		c.gives(c.do("check", secret)+c.do("credentials"), "botbot;")
		c.gives(c.do("check", "nxp_guess"), "NOT_FOUND:")

		agent := c.routes().WithToken(secret)
		agent.Get("/alpha/agent").Equals(t, 202, "credential:bot:false:[]:agent   FORBIDDEN")
		for _, path := range []string{"/alpha/owner/x", "/beta/agent", "/v1/alpha"} {
			check.Equal(t, path, agent.Get(path).Status, 401)
		}
		poll := startPoll(agent)
		defer poll.Close()
		c.gives(c.as(regular).do("revoke", id), "FORBIDDEN:")
		c.gives(c.do("revoke", id), "revoked")
		_, err := io.ReadAll(poll)
		check.Equal(t, "its open request was cut", err != nil, true)
		check.Equal(t, "afterwards", agent.Get("/alpha/agent").Status, 401)
		check.Contains(t, c.audit(), "alpha.credential.issue bot "+id, "alpha.credential.revoke bot")
	})
}

// memoryHost is sdktest's.
type memoryHost struct {
	t *testing.T
	*sdktest.Host
}

func orFailure(answer string, err error) string {
	if err != nil {
		return err.Error()
	}
	return answer
}

func (h memoryHost) TryInstall(opts fixture.Options) string {
	return orFailure("", h.Install(fixture.New(opts)))
}

func (h memoryHost) callAs(ctx context.Context, caller sdktest.Caller, tool, arguments string) string {
	result, err := h.CallContext(ctx, caller, tool, json.RawMessage(arguments))
	return orFailure(result.Text(), err)
}

func (h memoryHost) ConfigureAlpha(changes string) string {
	shown, err := h.Configure("alpha", must.Decode[map[string]any](changes))
	return orFailure(must.Encode(shown), err)
}

func (h memoryHost) shared(caller sdktest.Caller) string {
	return string(must.Get(h.SharedContext(caller, "alpha")))
}

func (h memoryHost) addNode() {
	run := func(_ context.Context, arguments json.RawMessage) sdk.Result {
		return sdk.TextResult(string(arguments))
	}
	h.AddNode(sdktest.Node{
		Name: "n",
		Tools: map[string]sdktest.NodeTool{
			"echo": {ReadOnly: true, Run: run}, "echo_write": {Run: run}, "other": {Run: run},
		},
		Runtime: func(_, target string, _ json.RawMessage) (any, error) {
			if target != "/internal/runtime/status" {
				return nil, sdk.Errorf(sdk.NotFound, "No such route.")
			}
			return map[string]string{"service": "agentlink"}, nil
		},
	})
}

func (h memoryHost) audit() string { return strings.Join(h.Audited(), "\n") }

func (h memoryHost) routes() testbed.Client {
	return testbed.Client{T: h.t, HTTP: testbed.NewHTTPClient(h.t, nil), URL: h.URL, Token: sdktest.OwnerToken}
}
