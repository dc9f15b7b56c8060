package e2e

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
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

func pairBody(code, name string) string {
	return encode(map[string]string{"code": code, "device_id": authn.NewID("device_"), "name": name})
}

func TestHealthNeedsNoCredential(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	for _, path := range []string{"/health", "/healthz", "/readyz"} {
		equal(t, path, w.as("").get(path).body, "{\"ok\":true}\n")
	}
}

func TestWithoutAnAPITokenManagementIsClosed(t *testing.T) {
	t.Parallel()
	w := newWorld(t, func(c *broker.Config) { c.AuthToken = "" })
	for _, header := range []string{"", "Bearer", "Bearer  ", "Bearer " + apiToken} {
		equal(t, header, w.as("").get("/v1/nodes", "Authorization", header).status, 401)
	}
}

func TestWhatACallerMayNotUseItDoesNotSee(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	marked := echo
	marked.InputSchema = []byte(`{"type":"object","properties":{"vault_only":{}}}`)
	home := serving(echo, renamed(echo, "read_notes", true), renamed(echo, "wipe", false))
	home.Servers = append(home.Servers, legacy("shell_server", definition("shell_run"), `{"name":"shell_broken"}`))
	w.newNode("home", home)
	vault := w.newNode("vault", serving(marked, renamed(echo, "launch", true), renamed(echo, "read_notes", false)))
	w.awaitNames("agentdock_context echo launch read_notes shell_run wipe")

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
		caller := w.newToken(api.TokenRequest{Name: name, ScopeSpec: c.scope})
		equal(t, name, caller.names(), c.tools)
		call := func(pair string) outcome {
			tool, node, _ := strings.Cut(pair, " ")
			return caller.call(tool, `{"node_id":"`+node+`"}`)
		}
		for _, pair := range c.allowed {
			call(pair).text(t)
		}
		for _, pair := range c.refused {
			equal(t, name+" calls "+pair, call(pair).succeeded(), false)
		}
		seen := caller.list() + call("agentdock_context ").text(t) + call("echo nowhere").body + call("read_notes ").
			body
		lacks(t, name+": "+seen, c.hidden...)
	}

	// A refusal reads the same whether the thing is forbidden or does not exist.
	caller := w.newToken(api.TokenRequest{Name: "prober", ScopeSpec: authz.ScopeSpec{Nodes: []string{"home"}}})
	equal(t, "node", strings.ReplaceAll(caller.call("echo", `{"node_id":"vault"}`).body, "vault", "nowhere"),
		caller.call("echo", `{"node_id":"nowhere"}`).body)
	equal(t, "tool", strings.ReplaceAll(caller.call("launch", `{"node_id":"home"}`).body, "launch", "nothing"),
		caller.call("nothing", `{"node_id":"home"}`).body)
	contains(t, caller.call("agentdock_context", `{"filter":"tool:launch"}`).text(t), `"total_nodes":0`)
}

func TestScopesFollowIdsAndTagsNotNames(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.newNode("public", serving(echo))
	w.newNode("private", serving(echo))
	byName := w.newToken(api.TokenRequest{Name: "by name", ScopeSpec: authz.ScopeSpec{Nodes: []string{"public"}}})
	byTag := w.newToken(api.TokenRequest{Name: "by tag", ScopeSpec: authz.ScopeSpec{Nodes: []string{"tag:Lab"}}})
	equal(t, "no node has the tag", byTag.names(), "agentdock_context")

	w.change("public", fleet.Change{Name: new("old")})
	w.change("private", fleet.Change{Name: new("public"), AddTags: []string{"lab"}})
	byName.call("echo", `{"node_id":"public"}`).fails(t, "UNKNOWN_NODE")
	byName.call("echo", `{"node_id":"old"}`).text(t)
	byTag.call("echo", `{"node_id":"public"}`).text(t)
	w.change("public", fleet.Change{RemoveTags: []string{"LAB"}})
	equal(t, "tag removed", byTag.names(), "agentdock_context")
}

func TestMistakesNeverMakeAWiderToken(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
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
		resp := w.as(apiToken).do(http.MethodPost, "/v1/tokens", body)
		equal(t, body, resp.status/100, 4)
		contains(t, resp.body, want)
	}
	equal(t, "tokens", len(decode[api.TokenList](w.as(apiToken).get("/v1/tokens").body).Tokens), 1)
}

func TestATokenEndsByRevocationOrExpiry(t *testing.T) {
	t.Parallel()
	w, g := newWorld(t), newGate()
	w.nodeWithFile(w.url, "f", 10, g.tool())
	revoked := w.newToken(api.TokenRequest{Name: "revoked"})
	link := revoked.publish("f").URL
	open := revoked.callAsync("wait", `{"node_id":"n"}`)
	receive(t, g.started)
	w.manage(http.MethodDelete, "/v1/tokens/revoked", nil, nil)
	receive(t, open).fails(t, "UNAUTHORIZED", "revoked")
	receive(t, g.cancelled)
	equal(t, "call", revoked.call("wait", "{}").status, 401)
	equal(t, "link", w.get(link).status, 410)

	brief := w.newToken(api.TokenRequest{Name: "brief", ExpiresAt: time.Now().Add(2 * time.Second)})
	eventually(t, "expiry", func() bool { return strings.Contains(brief.list(), "This token has expired") })
}

func TestAuditHasEveryCall(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	n, _ := w.nodeWithFile(w.url, "f", 10, echo, mirror)
	reader := w.newToken(api.TokenRequest{Name: "reader", ScopeSpec: authz.ScopeSpec{ReadOnly: true}})
	const arguments = `{"node_id":"n","password":"planted-argument"}`
	reader.call("echo", arguments).text(t)
	reader.call("mirror", arguments)
	w.call("mirror", `{"node_id":"n","result":"{\"isError\":true}"}`)
	w.get(reader.publish("f").URL)
	eventually(t, "the download's record", func() bool { return len(w.audited("who=reader")) == 4 })

	w.stop()
	w.start()
	var rows []string
	for _, r := range w.audited("node=n") {
		rows = append(rows, strings.Join(strings.Fields(r.Who+" "+r.Action+" "+r.Tool+" "+r.Outcome), " "))
	}
	equal(t, "records", strings.Join(rows, "; "),
		"pairing code node.pair ok; reader call echo ok; reader call mirror UNKNOWN_TOOL; "+
			"everything call mirror tool_error; reader call file_publish ok; reader download ok")
	first := w.audited("tool=echo")[0]
	equal(t, "sizes", fmt.Sprint(first.RequestBytes, first.ResultBytes, first.DurationMS > 0, first.NodeID == n.NodeID),
		fmt.Sprint(len(arguments), 74, true, true))
}

func TestAPairingCodeWorksOnceAndExpires(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	pair := func(code, name string) response { return w.do(http.MethodPost, "/v1/nodes/pair", pairBody(code, name)) }
	code := w.newCode()
	equal(t, "life", time.Until(code.ExpiresAt).Round(time.Minute), 10*time.Minute)
	equal(t, "a bad name", pair(code.Code, "a/b").status, 400)
	var racers []<-chan response
	for range 5 {
		racers = append(racers, async(func() response { return pair(" "+code.Code+"\r\n", "Laptop") }))
	}
	statuses := map[int]int{}
	for _, racer := range racers {
		statuses[receive(t, racer).status]++
	}
	equal(t, "outcomes", fmt.Sprint(statuses), "map[201:1 401:4]")
	equal(t, "second of a name", w.pair("laptop", w.url).Name, "laptop-2")
	equal(t, "third", w.pair("laptop", w.url).Name, "laptop-3")
	contains(t, fmt.Sprint(w.tryManage(http.MethodPatch, "/v1/nodes/laptop-3", fleet.Change{Name: new("LAPTOP")}, nil)),
		"CONFLICT")

	w.stop()
	w.config.Timing.PairingTTL = time.Millisecond
	w.start()
	code = w.newCode()
	time.Sleep(time.Until(code.ExpiresAt) + time.Millisecond)
	contains(t, pair(code.Code, "late").body, "PAIRING_CODE_INVALID")
}

func TestFailedPairingsAreLimitedWithoutLockingTheOwnerOut(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	guess := func(forged int) int {
		return w.do(http.MethodPost, "/v1/nodes/pair", pairBody("pair_guess", "x"), "X-Forwarded-For",
			fmt.Sprintf("192.0.2.%d", forged)).status
	}
	tries := 1
	for guess(tries) == 401 && tries < 50 {
		tries++
	}
	equal(t, "limited despite the forged header", tries > 10 && tries < 50, true)
	equal(t, "the owner's code", w.pair("mine", w.url).Name, "mine")
}

func TestPairingKeepsTheTokenSafe(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	code := w.newCode()
	opts := agentlink.PairOptions{StateDir: filepath.Join(t.TempDir(), "state"), Code: code.Code}
	for _, c := range [][3]string{
		{"http://192.0.2.1:18777", "", "would expose the device token"},
		{"http://localhost.example", "", "would expose the device token"},
		{"nexus.example.com", "", "must be a URL"},
		{w.url + "/mcp", "", "address for MCP clients"},
		{w.url, "", "--ca-pin"},
		{w.url, "sha256:" + strings.Repeat("0", 64), "does not match the CA pin"},
	} {
		opts.Endpoint, opts.CAPin = c[0], c[1]
		_, err := agentlink.Pair(context.Background(), opts)
		contains(t, fmt.Sprint(err), c[2])
	}
	opts.Endpoint, opts.CAPin = w.url+"/", strings.ToUpper(code.CAPin)
	value(agentlink.Pair(context.Background(), opts)) // none of those spent the code
	equal(t, "files", len(value(os.ReadDir(opts.StateDir))), 1)
	equal(t, "folder mode", value(os.Stat(opts.StateDir)).Mode().Perm(), 0o700)
	equal(t, "file mode", value(os.Stat(filepath.Join(opts.StateDir, "identity.json"))).Mode().Perm(), 0o600)
}
