//go:build linux

package limits

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/scripts/internal/client"
	"github.com/nexusd/nexusd/scripts/internal/origin"
	"github.com/nexusd/nexusd/scripts/internal/proc"
)

// The limits as the documentation states them, so that a broker with others fails.
const (
	maxRequest, maxResult                          = 16 * mib, 32 * mib
	maxDepth, maxMembers, maxBatch                 = 256, 50_000, 64
	maxTools, maxListed, maxServers                = 2_000, 100, 256
	maxDefinition, maxDefinitionDepth, maxManifest = 512 * kib, 64, 16 * mib
	maxCalls, maxDownloads, maxAllDownloads        = 256, 16, 64 * mib / (64 * kib)
	maxDocument, maxNote, maxMessage               = mib, mib, 256 * kib
	maxCodes, maxTries, maxRegistrations           = 1_000, 10, 30
)

// These refusals have another form than a code.
const (
	invalidRequest  fault.Code = "-32600"
	wrongPassword   fault.Code = "HTTP 401"
	tooManyRequests fault.Code = "HTTP 429"
)

// edges try one limit each: at it, and one past it.
func edges() []scenario {
	return []scenario{
		{"Edge: request and result", 1, func(t *trial) {
			t.expect("16 MiB in", client.OK, t.request(0, maxRequest))
			t.expect("a byte more", fault.RequestTooLarge, t.request(0, maxRequest+1))
			t.expect("32 MiB out", client.OK, t.result(0, maxResult, 0))
			t.expect("a byte more", fault.ResultTooLarge, t.result(0, maxResult+1, 0))
		}},
		{"Edge: shape of JSON", 1, tryShapes},
		{"Edge: tools of a node", 1, tryTools},
		{"Edge: servers of a node", 1, tryServers},
		{"Edge: calls on a node", 1, func(t *trial) {
			t.whileHeld(maxCalls, func() { t.expect("one more", fault.NodeBusy, t.request(0, 0)) })
		}},
		{"Edge: downloads from a node", 1, func(t *trial) {
			t.expectAll("16 stalled", t.stallDownloads(maxDownloads, func() {
				t.expectAll("one more", t.stallDownloads(1, func() {}), fault.NodeBusy)
			}), client.OK)
		}},
		{"Edge: memory of all downloads", maxAllDownloads/maxDownloads + 1, func(t *trial) {
			t.expectAll("1,040 stalled", t.stallDownloads(t.nodes*maxDownloads, func() {}), fault.RateLimited, client.OK)
		}},
		{"Edge: documents", 1, func(t *trial) {
			t.expect("1 MiB in Recall", client.OK, t.writeDocument(0, maxDocument))
			t.expect("a byte more", fault.RequestTooLarge, t.writeDocument(1, maxDocument+1))
			t.expect("a private note of 1 MiB", client.OK, t.writeNote(0, maxNote))
			t.expect("a byte more", fault.RequestTooLarge, t.writeNote(1, maxNote+1))
		}},
		{"Edge: a live message", 1, func(t *trial) {
			var agent struct{ Key string }
			t.fail(t.Broker.Manage(t.ctx, &agent, "agent", "create", "writer"))
			send := func(size int) client.Result {
				message := client.CallMessage("send_message", fmt.Sprintf(`{"to":"owner","text":%q}`, prose(size)))
				return client.ParseToolResult(t.Client(0).Do(t.ctx, http.MethodPost, "/api/mcp", message, "Authorization",
					"Bearer "+agent.Key))
			}
			t.expect("256 KiB", client.OK, send(maxMessage))
			t.expect("a byte more", fault.RequestTooLarge, send(maxMessage+1))
		}},
		{"Edge: pairing", 1, tryPairing},
		{"Edge: sign-ins and registrations", 1, func(t *trial) {
			t.makeOwner()
			t.expectAll("12 wrong passwords", concurrently(maxTries+2, t.signInWrongly), tooManyRequests, wrongPassword)
			t.expectAll("32 registrations", concurrently(maxRegistrations+2, func(i int) client.Result {
				return t.Client(i).Do(t.ctx, http.MethodPost, "/oauth/register",
					`{"redirect_uris":["http://127.0.0.1/callback"]}`)
			}), tooManyRequests, client.OK)
		}},
	}
}

func tryShapes(t *trial) {
	call := func(members string) client.Result { return t.Client(0).Call(t.ctx, "make", t.argumentsFor(0, members)) }
	const envelope = 3 // the message, its params and its arguments
	t.expect("256 levels in", client.OK, call(`"a":`+nested(maxDepth-envelope)+","))
	t.expect("one more", fault.InvalidArgument, call(`"a":`+nested(maxDepth-envelope+1)+","))
	t.expect("256 levels out", client.OK, call(fmt.Sprintf(`"depth":%d,`, maxDepth)))
	t.expect("one more", fault.ResultTooLarge, call(fmt.Sprintf(`"depth":%d,`, maxDepth+1)))
	t.expect("50,000 members", client.OK, call(strings.Repeat(`"a":0,`, maxMembers-1)))
	t.expect("one more", fault.RequestTooLarge, call(strings.Repeat(`"a":0,`, maxMembers)))
	message := client.CallMessage("make", t.argumentsFor(0, ""))
	t.expect("a batch of 64", client.OK, t.post(0, batch(maxBatch, message)))
	t.expect("one more", invalidRequest, t.post(0, batch(maxBatch+1, message)))
}

func tryTools(t *trial) {
	group, err := t.addNodes(catalogNodes, 4)
	t.fail(err)
	for _, c := range []struct {
		what, tool, over string
		node             int
	}{
		{"2,000 tools", "many2000", "over_count", 0}, {"a definition of 512 KiB", "large", "over_size", 1},
		{"one of 64 levels", "deep", "over_depth", 1}, {"16 MiB of them", "bulk32", "over_bulk1", 2},
	} {
		t.expect(c.what, client.OK, t.Client(0).Call(t.ctx, c.tool, fmt.Sprintf(`{"node_id":%q}`, group.Node(c.node))))
		// A tool that any node had would fail otherwise.
		t.expect("more", fault.UnknownTool, t.Client(0).Call(t.ctx, c.over, "{}"))
	}
	list := t.post(0, listTools)
	var listed struct{ Result struct{ Tools []struct{} } }
	if json.Unmarshal([]byte(list.Text), &listed) != nil || len(listed.Result.Tools) > maxListed {
		list.Code = "too long"
	}
	t.expect(fmt.Sprint(len(listed.Result.Tools), " listed"), client.OK, list)
}

const listTools = `{"jsonrpc":"2.0","id":1,"method":"tools/list"}`

func tryServers(t *trial) {
	server := httptest.NewServer(origin.Handler(t.Env.Dir))
	defer server.Close()
	servers := map[string]any{}
	for i := range maxServers + 1 {
		servers[fmt.Sprintf("s%03d", i+1)] = map[string]string{"url": server.URL + "/mcp"}
	}
	config, err := json.Marshal(map[string]any{"mcpServers": servers})
	stateDir, file := filepath.Join(t.Env.Dir, "servers"), filepath.Join(t.Env.Dir, "mcp.json")
	t.fail(cmp.Or(err, os.WriteFile(file, config, 0o600),
		t.Broker.Pair(t.ctx, "servers", stateDir, t.Broker.Endpoint())))
	_, err = t.Env.Start(proc.Spec{
		Name: "agentlink", Enter: t.Env.Network.Node.Enter,
		Argv: []string{t.Env.Programs.Agentlink, "run", "--state-dir", stateDir, "--mcp-config", file},
	})
	t.fail(err)
	list := func(number int) client.Result {
		return t.Client(0).Do(t.ctx, http.MethodPost, fmt.Sprintf("/nodes/servers/s%03d/mcp", number), listTools)
	}
	t.fail(t.Env.Await(t.ctx, "the servers", time.Minute, func() error { return list(maxServers).Err() }))
	t.expect("the 256th", client.OK, list(maxServers))
	t.expect("the next", fault.NotFound, list(maxServers+1))
}

func tryPairing(t *trial) {
	issue := func(i int) client.Result { return t.Client(i).Do(t.ctx, http.MethodPost, "/v1/pairing-codes", "") }
	codes := sequentially(maxCodes, issue)
	t.expectAll("1,000 open codes", codes, client.OK)
	t.expect("one more", fault.RateLimited, issue(0))
	spend := func(issued client.Result, i int) client.Result {
		var pairing struct{ Code string }
		_ = json.Unmarshal([]byte(issued.Text), &pairing) // pairing would fail
		return t.Client(i).Do(t.ctx, http.MethodPost, "/v1/nodes/pair",
			fmt.Sprintf(`{"code":%q,"device_id":"device_of_limit_%d","name":"paired-%[2]d"}`, pairing.Code, i))
	}
	t.expect("a code", client.OK, spend(codes[0], 0))
	t.expectAll("the same 10 times more", sequentially(maxTries, func(i int) client.Result {
		return spend(codes[0], 1+i)
	}), fault.PairingCodeInvalid)
	t.expect("once more", fault.RateLimited, spend(codes[0], 20))
	t.expect("a new one", client.OK, spend(codes[1], 21))
}
