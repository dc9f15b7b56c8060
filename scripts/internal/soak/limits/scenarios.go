//go:build linux

package limits

import (
	"encoding/json"
	"fmt"
	"net/http/httptest"
	"strings"
	"sync"
	"time"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/scripts/internal/client"
	"github.com/nexusd/nexusd/scripts/internal/origin"
)

// The limits as the documentation states them, so that a broker with others fails.
const (
	maxRequest         = 16 * mib
	maxResult          = 32 * mib
	maxDepth           = 256
	maxMembers         = 50_000
	maxBatch           = 64
	maxTools           = 2_000
	maxListed          = 100
	maxServers         = 256
	maxDefinition      = 512 * kib
	maxDefinitionDepth = 64
	maxManifest        = 16 * mib
	maxCalls           = 256
	maxDownloads       = 16
	maxAllDownloads    = 64 * mib / (64 * kib)
	maxDocument        = mib
	maxNote            = mib
	maxMessage         = 256 * kib
	maxCodes           = 1_000
	maxTries           = 10
	maxRegistrations   = 30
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
			t.expectAll("1,040 stalled", t.stallDownloads(t.nodes*maxDownloads, func() {}), fault.RateLimited,
				client.OK)
		}},
		{"Edge: documents", 1, func(t *trial) {
			t.expect("1 MiB in Recall", client.OK, t.writeDocument(0, maxDocument))
			t.expect("a byte more", fault.RequestTooLarge, t.writeDocument(1, maxDocument+1))
			t.expect("a private note of 1 MiB", client.OK, t.writeNote(0, maxNote))
			t.expect("a byte more", fault.RequestTooLarge, t.writeNote(1, maxNote+1))
		}},
		{"Edge: a live message", 1, func(t *trial) {
			var agent struct{ Key string }
			t.fail(t.Manage(t.ctx, &agent, "agent", "create", "writer"))
			send := func(size int) client.Result {
				message := client.CallMessage("send_message", fmt.Sprintf(`{"to":"owner","text":%q}`, prose(size)))
				return client.ParseToolResult(t.post(0, "/api/mcp", message, "Authorization", "Bearer "+agent.Key))
			}
			t.expect("256 KiB", client.OK, send(maxMessage))
			t.expect("a byte more", fault.RequestTooLarge, send(maxMessage+1))
		}},
		{"Edge: pairing", 1, tryPairing},
		{"Edge: sign-ins and registrations", 1, func(t *trial) {
			t.fail(t.CreateOwner(t.ctx))
			t.expectAll("12 wrong passwords", concurrently(maxTries+2, t.signInWrongly), tooManyRequests, wrongPassword)
			t.expectAll("32 registrations", concurrently(maxRegistrations+2, func(i int) client.Result {
				return t.post(i, "/oauth/register", `{"redirect_uris":["http://127.0.0.1/callback"]}`)
			}), tooManyRequests, client.OK)
		}},
	}
}

func tryShapes(t *trial) {
	call := func(members string) client.Result { return t.call(0, "make", t.argumentsFor(0, members)) }
	const envelope = 3 // the message, its params and its arguments
	t.expect("256 levels in", client.OK, call(`"a":`+nested(maxDepth-envelope)+","))
	t.expect("one more", fault.InvalidArgument, call(`"a":`+nested(maxDepth-envelope+1)+","))
	t.expect("256 levels out", client.OK, call(fmt.Sprintf(`"depth":%d,`, maxDepth)))
	t.expect("one more", fault.ResultTooLarge, call(fmt.Sprintf(`"depth":%d,`, maxDepth+1)))
	t.expect("50,000 members", client.OK, call(strings.Repeat(`"a":0,`, maxMembers-1)))
	t.expect("one more", fault.RequestTooLarge, call(strings.Repeat(`"a":0,`, maxMembers)))
	message := client.CallMessage("make", t.argumentsFor(0, ""))
	t.expect("a batch of 64", client.OK, t.post(0, "/mcp", batch(maxBatch, message)))
	t.expect("one more", invalidRequest, t.post(0, "/mcp", batch(maxBatch+1, message)))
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
		t.expect(c.what, client.OK, t.call(0, c.tool, fmt.Sprintf(`{"node_id":%q}`, group.Node(c.node))))
		// A tool that any node had would fail otherwise.
		t.expect("more", fault.UnknownTool, t.call(0, c.over, "{}"))
	}
	list := t.post(0, "/mcp", listTools)
	var listed struct{ Result struct{ Tools []struct{} } }
	if list.Decode(&listed) != nil || len(listed.Result.Tools) > maxListed {
		list.Code = "too long"
	}
	t.expect(fmt.Sprint(len(listed.Result.Tools), " listed"), client.OK, list)
}

const listTools = `{"jsonrpc":"2.0","id":1,"method":"tools/list"}`

func tryServers(t *trial) {
	server := httptest.NewServer(origin.Handler(t.Env.Dir))
	defer server.Close()
	urls := map[string]string{}
	for i := range maxServers + 1 {
		urls[fmt.Sprintf("s%03d", i+1)] = server.URL + "/mcp"
	}
	config, err := t.Env.WriteMCPConfig(urls)
	t.fail(err)
	_, err = t.StartAgentlink(t.ctx, "servers", t.Endpoint(), "--mcp-config", config)
	t.fail(err)
	list := func(number int) client.Result {
		return t.post(0, fmt.Sprintf("/nodes/servers/s%03d/mcp", number), listTools)
	}
	t.fail(t.Env.Await(t.ctx, "the servers", time.Minute, func() error { return list(maxServers).Err() }))
	t.expect("the 256th", client.OK, list(maxServers))
	t.expect("the next", fault.NotFound, list(maxServers+1))
}

func tryPairing(t *trial) {
	issue := func(i int) client.Result { return t.post(i, "/v1/pairing-codes", "") }
	codes := sequentially(maxCodes, issue)
	t.expectAll("1,000 open codes", codes, client.OK)
	t.expect("one more", fault.RateLimited, issue(0))
	spend := func(issued client.Result, i int) client.Result {
		var pairing struct{ Code string }
		_ = issued.Decode(&pairing) // pairing would fail
		return t.post(i, "/v1/nodes/pair",
			fmt.Sprintf(`{"code":%q,"device_id":"device_of_limit_%d","name":"paired-%[2]d"}`, pairing.Code, i))
	}
	t.expect("a code", client.OK, spend(codes[0], 0))
	t.expectAll("the same 10 times more", sequentially(maxTries, func(i int) client.Result {
		return spend(codes[0], 1+i)
	}), fault.PairingCodeInvalid)
	t.expect("once more", fault.RateLimited, spend(codes[0], 20))
	t.expect("a new one", client.OK, spend(codes[1], 21))
}

const (
	// A slow client leaves its answer unread for readDelay.
	readDelay = 500 * time.Millisecond
	// readDocument is the number of one that no flood writes.
	readDocument = 1000
)

// floods make many requests at once, each within its limit, that together need several times the memory.
func floods() []scenario {
	return []scenario{
		{"Flood: largest requests", 8, floodRequests},
		{"Flood: largest results", 8, floodResults},
		{"Flood: middling results", 8, func(t *trial) {
			t.expectAll("1,024 of 512 KiB", concurrently(1024, func(i int) client.Result {
				return t.result(2*i+1, 512*kib, readDelay/4)
			}), client.OK)
		}},
		{"Flood: a batch", 1, func(t *trial) {
			const size = maxResult / 4
			message := client.CallMessage("make", t.argumentsFor(0, fmt.Sprintf(`"size":%d,`, size)))
			t.expect("64 results of 8 MiB", client.OK, t.fetch(0, batch(maxBatch, message), maxBatch*size, 0))
		}},
		{"Flood: fleet calls", 32, floodFleet},
		{"Flood: tool lists", 1, func(t *trial) {
			_, err := t.addNodes(catalogNodes, 3)
			t.fail(err)
			t.expectAll("32 of 16 MiB", concurrently(32, func(i int) client.Result {
				return t.fetch(i, listTools, maxManifest/2, readDelay)
			}), client.OK)
		}},
		{"Flood: documents", 1, func(t *trial) {
			t.fail(t.writeDocument(readDocument, maxDocument).Err())
			floodDocuments(t)
		}},
		{"Flood: all at once", 8, floodAll},
	}
}

func floodRequests(t *trial) {
	t.expectAll("48 requests of 16 MiB", concurrently(48, func(i int) client.Result {
		return t.request(i, maxRequest)
	}), client.OK, fault.RateLimited)
}

func floodResults(t *trial) {
	t.expectAll("24 results of 32 MiB", concurrently(24, func(i int) client.Result {
		return t.result(i, maxResult, readDelay)
	}), client.OK)
}

func floodFleet(t *trial) {
	const form = `{"tool":"make","nodes":"*","wait_seconds":100,"arguments":%s}`
	everywhere := func(i int, arguments string) client.Result {
		result := t.call(i, "fleet_call", fmt.Sprintf(form, arguments))
		var report struct{ Counts struct{ OK int } }
		if result.Code == client.OK && (json.Unmarshal(result.Structured, &report) != nil || report.Counts.OK == 0) {
			result.Code = "no node succeeded"
		}
		return result
	}
	t.expect("16 MiB to 33 nodes", client.OK, everywhere(0, padded(`{"pad":"%s"}`, maxRequest-kib)))
	t.expectAll("16 that each bring 8 MiB", concurrently(16, func(i int) client.Result {
		return everywhere(i, fmt.Sprintf(`{"size":%d}`, 256*kib))
	}), client.OK)
}

func floodDocuments(t *trial) {
	t.expectAll("32 writes of 1 MiB", concurrently(32, func(i int) client.Result {
		return t.writeDocument(i, maxDocument)
	}), client.OK, fault.RateLimited, fault.ResultLost)
	read := client.CallMessage("recall_read", fmt.Sprintf(`{"path":%q,"include_raw":true}`, documentPath(readDocument)))
	t.expectAll("128 reads of 4 MiB", concurrently(128, func(i int) client.Result {
		return t.fetch(i, read, 4*maxDocument-kib, readDelay)
	}), client.OK, fault.ResultLost)
}

func floodAll(t *trial) {
	t.fail(t.CreateOwner(t.ctx))
	t.fail(t.writeDocument(readDocument, maxDocument).Err())
	t.mayStarve = true
	t.whileHeld(t.nodes*maxCalls/2, func() {
		t.expectAll("128 stalled downloads", t.stallDownloads(t.nodes*maxDownloads, func() {
			var floods sync.WaitGroup
			defer floods.Wait()
			for _, flood := range []func(*trial){floodRequests, floodResults, floodDocuments} {
				floods.Go(func() { flood(t) })
			}
			t.expectAll("10 wrong passwords", concurrently(maxTries, t.signInWrongly), wrongPassword)
			t.expectAll("100 small calls", sequentially(100, func(i int) client.Result {
				return t.request(i, 0)
			}), client.OK)
		}), client.OK)
	})
}
