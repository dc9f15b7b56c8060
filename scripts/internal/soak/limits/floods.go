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
	// A slow client leaves its answer unread for dawdle.
	dawdle = 500 * time.Millisecond
	// readDocument is the number of one that no flood writes.
	readDocument = 1000
)

// floods make many requests at once, each within its limit, that together need several times the memory.
func floods() []limit {
	return []limit{
		{"Flood: largest requests", 8, floodRequests},
		{"Flood: largest results", 8, floodResults},
		{"Flood: middling results", 8, func(t *trial) {
			t.expectAll("1,024 of 512 KiB", atOnce(1024, func(i int) client.Answer {
				return t.result(2*i+1, 512*kib, dawdle/4)
			}), client.OK)
		}},
		{"Flood: a batch", 1, func(t *trial) {
			const size = maxResult / 4
			message := client.CallMessage("make", t.on(0, fmt.Sprintf(`"size":%d,`, size)))
			t.expect("64 results of 8 MiB", client.OK, t.fetch(0, batch(maxBatch, message), maxBatch*size, 0))
		}},
		{"Flood: fleet calls", 32, floodFleet},
		{"Flood: tool lists", 1, func(t *trial) {
			_, err := t.addNodes(catalogueNodes, 3)
			t.fail(err)
			t.expectAll("32 of 16 MiB", atOnce(32, func(i int) client.Answer {
				return t.fetch(i, listTools, maxManifest/2, dawdle)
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
	t.expectAll("48 requests of 16 MiB", atOnce(48, func(i int) client.Answer {
		return t.request(i, maxRequest)
	}), client.OK, fault.RateLimited)
}

func floodResults(t *trial) {
	t.expectAll("24 results of 32 MiB", atOnce(24, func(i int) client.Answer {
		return t.result(i, maxResult, dawdle)
	}), client.OK)
}

func floodFleet(t *trial) {
	const form = `{"tool":"make","nodes":"*","wait_seconds":100,"arguments":%s}`
	everywhere := func(i int, arguments string) client.Answer {
		answer := t.Client(i).Call(t.ctx, "fleet_call", fmt.Sprintf(form, arguments))
		var report struct{ Counts struct{ OK int } }
		if answer.Code == client.OK && (json.Unmarshal(answer.Structured, &report) != nil || report.Counts.OK == 0) {
			answer.Code = "no node succeeded"
		}
		return answer
	}
	t.expect("16 MiB to 33 nodes", client.OK, everywhere(0, padded(`{"pad":"%s"}`, maxRequest-kib)))
	t.expectAll("16 that each bring 8 MiB", atOnce(16, func(i int) client.Answer {
		return everywhere(i, fmt.Sprintf(`{"size":%d}`, 256*kib))
	}), client.OK)
}

func floodDocuments(t *trial) {
	t.expectAll("32 writes of 1 MiB", atOnce(32, func(i int) client.Answer {
		return t.writeDocument(i, maxDocument)
	}), client.OK, fault.RateLimited, fault.ResultLost)
	read := client.CallMessage("recall_read", fmt.Sprintf(`{"path":%q,"include_raw":true}`, documentPath(readDocument)))
	t.expectAll("128 reads of 4 MiB", atOnce(128, func(i int) client.Answer {
		return t.fetch(i, read, 4*maxDocument-kib, dawdle)
	}), client.OK, fault.ResultLost)
}

func floodAll(t *trial) {
	t.makeOwner()
	t.fail(t.writeDocument(readDocument, maxDocument).Err())
	t.crowded = true
	t.whileHeld(t.nodes*maxCalls/2, func() {
		t.expectAll("128 stalled downloads", t.stallDownloads(t.nodes*maxDownloads, func() {
			var floods sync.WaitGroup
			defer floods.Wait()
			for _, flood := range []func(*trial){floodRequests, floodResults, floodDocuments} {
				floods.Go(func() { flood(t) })
			}
			t.expectAll("10 wrong passwords", atOnce(maxTries, t.mistypePassword), wrongPassword)
			t.expectAll("100 small calls", inTurn(100, func(i int) client.Answer { return t.request(i, 0) }), client.OK)
		}), client.OK)
	})
}
