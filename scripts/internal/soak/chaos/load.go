//go:build linux

package chaos

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/scripts/internal/client"
	"github.com/nexusd/nexusd/scripts/internal/origin"
	"github.com/nexusd/nexusd/scripts/internal/stack"
)

// documents is the number of documents that Recall writes are appended to.
const documents = 100

// worker makes one request at a time.
type worker struct {
	*soak
	client *client.Client
	random *rand.Rand
	// file is the path of a download, which is published anew at renewal.
	file    string
	renewal time.Time
}

// startLoad keeps requests going until running ends. Their pauses bound their number.
func (s *soak) startLoad(ctx, running context.Context, workers *sync.WaitGroup) {
	start := func(count int, pause time.Duration, step func(*worker, context.Context)) {
		for i := range count {
			w := &worker{soak: s, client: s.Client(i), random: s.random()}
			workers.Go(func() {
				for clock.Sleep(running, jitter(w.random, pause)) {
					brokerEpoch := s.faults.brokerEpoch.Load()
					step(w, ctx)
					// An absent broker is tried less often, or its refused connections would swamp the figures.
					if brokerEpoch%2 == 1 {
						clock.Sleep(running, jitter(w.random, 500*time.Millisecond)) // the loop asks again
					}
				}
			})
		}
	}
	start(16, 40*time.Millisecond, (*worker).callLibrary)
	start(4, 40*time.Millisecond, (*worker).callServer)
	start(4, 150*time.Millisecond, (*worker).write)
	start(2, 100*time.Millisecond, (*worker).callPlugin)
	for _, h := range s.fleet.commands {
		start(2, 500*time.Millisecond, func(w *worker, ctx context.Context) { w.download(ctx, h.name) })
	}
}

func (w *worker) callLibrary(ctx context.Context) {
	h := w.fleet.nodeGroups[w.random.IntN(5)/4] // a fifth go over QUIC
	size := 0
	if draw := w.random.IntN(200); draw == 0 {
		size = 1100 << 10
	} else if draw < 10 {
		size = 100 << 10
	}
	w.echo(ctx, libraryCall, h.nodes[w.random.IntN(len(h.nodes))], size, 50*time.Millisecond)
}

func (w *worker) callServer(ctx context.Context) {
	w.echo(ctx, serverCall, w.fleet.commands[w.random.IntN(len(w.fleet.commands))].name, w.random.IntN(4<<10),
		10*time.Millisecond)
}

func (w *worker) echo(ctx context.Context, kind kind, node string, size int, work time.Duration) {
	mark := w.ledger.newMark()
	text := mark + strings.Repeat(".", size)
	disturbed := w.faults.watch()
	result := w.client.Call(ctx, origin.Tool,
		fmt.Sprintf(`{"node_id":%q,"mark":%q,"sleep":%d,"text":"%s"}`, node, mark, jitter(w.random, work), text))
	w.ledger.record(operation{
		kind: kind, mark: mark, target: node, result: result, disturbed: disturbed(), wrong: result.Text != text,
	})
}

func documentPath(n int) string { return fmt.Sprintf("recall/docs/soak/diary-%d.md", n) }

func writeArguments(action, path, field, text string) string {
	return fmt.Sprintf(`{"target":"markdown","confirmed":true,"action":%q,"path":%q,%q:%q}`, action, path, field, text)
}

func (s *soak) seedRecall(ctx context.Context) error {
	for n := range documents {
		arguments := writeArguments("create", documentPath(n), "content", "# A diary\n")
		if err := s.Client(0).Call(ctx, "recall_write", arguments).Err(); err != nil {
			return err
		}
	}
	return nil
}

// write mostly appends, so that Recall's index, which is in memory, grows little.
func (w *worker) write(ctx context.Context) {
	mark := w.ledger.newMark()
	path := documentPath(w.random.IntN(documents))
	arguments := writeArguments("append", path, "append", mark)
	if w.random.IntN(20) == 0 {
		path = "recall/docs/soak/" + mark + ".md"
		arguments = writeArguments("create", path, "content", mark)
	}
	disturbed := w.faults.watch()
	result := w.client.Call(ctx, "recall_write", arguments)
	w.ledger.record(operation{kind: recallWrite, mark: mark, target: path, result: result, disturbed: disturbed()})
}

func (w *worker) callPlugin(ctx context.Context) {
	calls := []struct{ tool, arguments, want string }{
		{"hello", `{"name":"Ada"}`, "Hello, Ada!"},
		{"recall_search", `{"query":"diary"}`, "matched_terms"},
		{"workflow_template_manage", `{"action":"list"}`, "templates"},
		{"private_note_manage", `{"action":"status"}`, "notes_count"},
		{"agentdock_context", `{}`, "shared"},
	}
	call := calls[w.random.IntN(len(calls))]
	disturbed := w.faults.watch()
	result := w.client.Call(ctx, call.tool, call.arguments)
	w.ledger.record(operation{
		kind: pluginCall, target: call.tool, result: result, disturbed: disturbed(),
		wrong: !strings.Contains(result.Text, call.want),
	})
}

func (w *worker) download(ctx context.Context, node string) {
	op := operation{kind: download, target: node}
	disturbed := w.faults.watch()
	if time.Now().After(w.renewal) {
		op.result = w.client.Publish(ctx, "file_publish",
			fmt.Sprintf(`{"node_id":%q,"path":%q,"retention_seconds":300}`, node, stack.FileName))
		if op.result.Code == client.OK {
			w.file = op.result.Text
			w.renewal = time.Now().Add(time.Minute)
		}
	}
	if time.Now().Before(w.renewal) {
		first := w.random.IntN(2) * w.random.IntN(fileSize)
		var response *http.Response
		response, op.result = w.client.Open(ctx, http.MethodGet, w.file, "", "Range", fmt.Sprintf("bytes=%d-", first))
		if response != nil {
			defer response.Body.Close()
			op.result, op.wrong = compare(response.Body, w.fleet.file[first:], 5*time.Millisecond)
		}
	}
	op.disturbed = disturbed()
	w.ledger.record(op)
}

// compare reads slowly, so that faults find downloads under way.
func compare(body io.Reader, wanted []byte, pause time.Duration) (result client.Result, wrong bool) {
	for block := make([]byte, 64<<10); ; time.Sleep(pause) {
		var n int
		var err error
		for n < len(block) && err == nil { // io.ReadFull would take a cut body for a short one
			var more int
			more, err = body.Read(block[n:])
			n += more
		}
		rest, right := bytes.CutPrefix(wanted, block[:n])
		if !right || errors.Is(err, io.EOF) {
			text := fmt.Sprintf("the bytes up to %d before the end", len(rest))
			return client.Result{Code: client.OK, Text: text}, !right || len(rest) > 0
		}
		wanted = rest
		if err != nil {
			return client.ConnError(err), false
		}
	}
}
