package access

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

func TestHealthNeedsNoCredential(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	for _, path := range []string{"/health", "/healthz", "/readyz"} {
		check.Equal(t, path, b.WithToken("").Get(path).Body, "{\"ok\":true}\n")
	}
}

func TestWithoutAnAPITokenManagementIsClosed(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, func(c *broker.Config) { c.AuthToken = "" })
	for _, header := range []string{"", "Bearer", "Bearer  ", "Bearer " + testbed.APIToken} {
		check.Equal(t, header, b.WithToken("").Get("/v1/nodes", "Authorization", header).Status, 401)
	}
}

func TestWhatACallerMayNotUseItDoesNotSee(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	marked := mock.Echo
	marked.InputSchema = []byte(`{"type":"object","properties":{"vault_only":{}}}`)
	home := testbed.WithTools(mock.Echo,
		mock.Renamed(mock.Echo, "read_notes", true), mock.Renamed(mock.Echo, "wipe", false))
	home.Servers = append(home.Servers,
		mock.LegacyServer("shell_server", mock.Definition("shell_run"), `{"name":"shell_broken"}`))
	b.NewNode("home", home)
	vault := b.NewNode("vault", testbed.WithTools(marked,
		mock.Renamed(mock.Echo, "launch", true), mock.Renamed(mock.Echo, "read_notes", false)))
	b.AwaitTools("agentdock_context echo launch read_notes shell_run wipe")

	for name, c := range map[string]struct {
		scope            authz.ScopeSpec
		tools            string
		allowed, refused []string // "tool node"
		hidden           []string
	}{
		"one node": {
			authz.ScopeSpec{Nodes: []string{"home"}}, "agentdock_context echo read_notes shell_run wipe",
			[]string{"wipe home"}, []string{"echo vault", "launch vault"}, []string{"vault", vault.NodeID, "launch"},
		},
		"some tools": {
			authz.ScopeSpec{Tools: []string{"read_*", "echo"}}, "agentdock_context echo read_notes",
			[]string{"read_notes vault"}, []string{"wipe home", "launch vault"}, []string{"wipe", "launch", "shell"},
		},
		"read-only": {
			authz.ScopeSpec{ReadOnly: true}, "agentdock_context echo launch read_notes",
			[]string{"read_notes home"}, []string{"read_notes vault", "wipe home", "shell_run home"},
			[]string{"wipe", "shell"},
		},
	} {
		caller := b.ScopedToken(name, c.scope)
		check.Equal(t, name, caller.ToolNames(), c.tools)
		call := func(pair string) testbed.CallResult {
			tool, node, _ := strings.Cut(pair, " ")
			return caller.Call(tool, `{"node_id":"`+node+`"}`)
		}
		for _, pair := range c.allowed {
			call(pair).Text(t)
		}
		for _, pair := range c.refused {
			check.Equal(t, name+" calls "+pair, call(pair).Succeeded(), false)
		}
		seen := caller.ListTools() +
			call("agentdock_context ").Text(t) + call("echo nowhere").Body + call("read_notes ").Body
		check.Lacks(t, name+": "+seen, c.hidden...)
	}

	// A refusal reads the same whether the thing is forbidden or does not exist.
	caller := b.ScopedToken("prober", authz.ScopeSpec{Nodes: []string{"home"}})
	check.Equal(t, "node", strings.ReplaceAll(caller.Call("echo", `{"node_id":"vault"}`).Body, "vault", "nowhere"),
		caller.Call("echo", `{"node_id":"nowhere"}`).Body)
	check.Equal(t, "tool", strings.ReplaceAll(caller.Call("launch", `{"node_id":"home"}`).Body, "launch", "nothing"),
		caller.Call("nothing", `{"node_id":"home"}`).Body)
	check.Contains(t, caller.Call("agentdock_context", `{"filter":"tool:launch"}`).Text(t), `"total_nodes":0`)
}

func TestScopesFollowIdsAndTagsNotNames(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewNode("public", testbed.WithTools(mock.Echo))
	b.NewNode("private", testbed.WithTools(mock.Echo))
	byName := b.ScopedToken("by name", authz.ScopeSpec{Nodes: []string{"public"}})
	byTag := b.ScopedToken("by tag", authz.ScopeSpec{Nodes: []string{"tag:Lab"}})
	check.Equal(t, "no node has the tag", byTag.ToolNames(), "agentdock_context")

	b.ChangeNode("public", fleet.Change{Name: new("old")})
	b.ChangeNode("private", fleet.Change{Name: new("public"), AddTags: []string{"lab"}})
	byName.Call("echo", `{"node_id":"public"}`).Fails(t, "UNKNOWN_NODE")
	byName.Call("echo", `{"node_id":"old"}`).Text(t)
	byTag.Call("echo", `{"node_id":"public"}`).Text(t)
	b.ChangeNode("public", fleet.Change{RemoveTags: []string{"LAB"}})
	check.Equal(t, "tag removed", byTag.ToolNames(), "agentdock_context")
}

func TestMistakesNeverMakeAWiderToken(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	for body, want := range map[string]string{
		`{"name":"a","nodes":["typo"]}`:                    "UNKNOWN_NODE",
		`{"name":"a","nodes":[""]}`:                        "UNKNOWN_NODE",
		`{"name":"a","nodes":[]}`:                          "empty list",
		`{"name":"a","readonly":true}`:                     "unknown field",
		`{"name":"a","tools":["["]}`:                       "not a tool name",
		`{"name":"a","expires_at":"2001-01-01T00:00:00Z"}`: "not in the future",
		`{"name":"Everything"}`:                            "already named",
		`{"name":"a\nb"}`:                                  "control character",
		`{}`:                                               "1 to 100 characters",
	} {
		resp := b.WithToken(testbed.APIToken).Do(http.MethodPost, "/v1/tokens", body)
		check.Equal(t, body, resp.Status/100, 4)
		check.Contains(t, resp.Body, want)
	}
	check.Equal(t, "tokens",
		len(must.Decode[api.TokenList](b.WithToken(testbed.APIToken).Get("/v1/tokens").Body).Tokens), 1)
}

func TestATokenEndsByRevocationOrExpiry(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	g := mock.NewGate()
	b.NewNodeWithFile(b.URL, "f", 10, g.Tool())
	revoked := b.NamedToken("revoked")
	link := revoked.Publish("f").URL
	open := revoked.CallAsync("wait", `{"node_id":"n"}`)
	check.Receive(t, g.Started)
	b.Manage(http.MethodDelete, "/v1/tokens/revoked", nil, nil)
	check.Receive(t, open).Fails(t, "UNAUTHORIZED", "revoked")
	check.Receive(t, g.Cancelled)
	check.Equal(t, "call", revoked.Call("wait", "{}").Status, 401)
	check.Equal(t, "link", b.Get(link).Status, 410)

	brief := b.NewToken(admin.TokenRequest{Name: "brief", ExpiresAt: time.Now().Add(2 * time.Second)})
	check.Eventually(t, "expiry", func() bool { return strings.Contains(brief.ListTools(), "This token has expired") })
}

func TestAuditHasEveryCall(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	n, _ := b.NewNodeWithFile(b.URL, "f", 10, mock.Echo, mock.Mirror)
	reader := b.ScopedToken("reader", authz.ScopeSpec{ReadOnly: true})
	const arguments = `{"node_id":"n","password":"planted-argument"}`
	reader.Call("echo", arguments).Text(t)
	b.KeepAuditOrder()
	reader.Call("mirror", arguments)
	b.KeepAuditOrder()
	b.Call("mirror", `{"node_id":"n","result":"{\"isError\":true}"}`)
	b.KeepAuditOrder()
	link := reader.Publish("f").URL
	b.KeepAuditOrder()
	b.Get(link)
	check.Eventually(t, "the download's record", func() bool { return len(b.AuditRecords("who=reader")) == 4 })

	b.Restart()
	var rows []string
	for _, r := range b.AuditRecords("node=n") {
		rows = append(rows, strings.Join(strings.Fields(r.Who+" "+r.Action+" "+r.Tool+" "+r.Outcome), " "))
	}
	check.Equal(t, "records", strings.Join(rows, "; "),
		"pairing code node.pair ok; reader call echo ok; reader call mirror UNKNOWN_TOOL; "+
			"everything call mirror tool_error; reader call file_publish ok; reader download ok")
	first := b.AuditRecords("tool=echo")[0]
	check.Equal(t, "sizes",
		fmt.Sprint(first.RequestBytes, first.ResultBytes, first.DurationMS > 0, first.NodeID == n.NodeID),
		fmt.Sprint(len(arguments), 74, true, true))
}

func TestAPairingCodeWorksOnceAndExpires(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	pair := func(code, name string) testbed.Response {
		return b.Do(http.MethodPost, "/v1/nodes/pair", testbed.PairRequest(code, name))
	}
	code := b.NewPairingCode()
	check.Equal(t, "life", time.Until(code.ExpiresAt).Round(time.Minute), 10*time.Minute)
	check.Equal(t, "a bad name", pair(code.Code, "a/b").Status, 400)
	var racers []<-chan testbed.Response
	for range 5 {
		racers = append(racers, testbed.Async(func() testbed.Response { return pair(" "+code.Code+"\r\n", "Laptop") }))
	}
	statuses := map[int]int{}
	for _, racer := range racers {
		statuses[check.Receive(t, racer).Status]++
	}
	check.Equal(t, "outcomes", fmt.Sprint(statuses), "map[201:1 401:4]")
	check.Equal(t, "second of a name", b.Pair("laptop", b.URL).Name, "laptop-2")
	check.Equal(t, "third", b.Pair("laptop", b.URL).Name, "laptop-3")
	check.Contains(t,
		fmt.Sprint(b.TryManage(http.MethodPatch, "/v1/nodes/laptop-3", fleet.Change{Name: new("LAPTOP")}, nil)),
		"CONFLICT")

	b.Stop()
	b.Config.Timing.PairingTTL = time.Millisecond
	b.Start()
	code = b.NewPairingCode()
	time.Sleep(time.Until(code.ExpiresAt) + time.Millisecond)
	check.Contains(t, pair(code.Code, "late").Body, "PAIRING_CODE_INVALID")
}

func TestFailedPairingsAreLimitedWithoutLockingTheOwnerOut(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	guess := func(forged int) int {
		return b.Do(http.MethodPost, "/v1/nodes/pair", testbed.PairRequest("pair_guess", "x"), "X-Forwarded-For",
			fmt.Sprintf("192.0.2.%d", forged)).Status
	}
	tries := 1
	for guess(tries) == 401 && tries < 50 {
		tries++
	}
	check.Equal(t, "limited despite the forged header", tries > 10 && tries < 50, true)
	check.Equal(t, "the owner's code", b.Pair("mine", b.URL).Name, "mine")
}

func TestPairingKeepsTheTokenSafe(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	code := b.NewPairingCode()
	opts := agentlink.PairOptions{StateDir: filepath.Join(t.TempDir(), "state"), Code: code.Code}
	for _, c := range [][3]string{
		{"http://192.0.2.1:18777", "", "would expose the device token"},
		{"http://localhost.example", "", "would expose the device token"},
		{"nexus.example.com", "", "must be a URL"},
		{b.URL + "/mcp", "", "address for MCP clients"},
		{b.URL, "", "--ca-pin"},
		{b.URL, "sha256:" + strings.Repeat("0", 64), "does not match the CA pin"},
	} {
		opts.Endpoint = c[0]
		opts.CAPin = c[1]
		_, err := agentlink.Pair(context.Background(), opts)
		check.Contains(t, fmt.Sprint(err), c[2])
	}
	opts.Endpoint = b.URL + "/"
	opts.CAPin = strings.ToUpper(code.CAPin)
	must.Get(agentlink.Pair(context.Background(), opts)) // none of those spent the code
	check.Equal(t, "files", len(must.Get(os.ReadDir(opts.StateDir))), 1)
	check.Equal(t, "folder mode", must.Get(os.Stat(opts.StateDir)).Mode().Perm(), 0o700)
	check.Equal(t, "file mode", must.Get(os.Stat(filepath.Join(opts.StateDir, "identity.json"))).Mode().Perm(), 0o600)
}
