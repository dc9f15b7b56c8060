//go:build linux

package limits

import (
	"encoding/json"
	"fmt"
	"sync"
	"time"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/scripts/internal/client"
)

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
