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

	"github.com/nexusd/nexusd/scripts/internal/client"
	"github.com/nexusd/nexusd/scripts/internal/origin"
	"github.com/nexusd/nexusd/scripts/internal/proc"
	"github.com/nexusd/nexusd/scripts/internal/stack"
)

// diaries are the documents that Recall writes are appended to.
const diaries = 100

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
				for proc.Sleep(running, around(w.random, pause)) == nil {
					era := s.faults.era.Load()
					// An absent broker is tried less often, or its refused connections would swamp the figures.
					step(w, ctx)
					if era%2 == 1 {
						_ = proc.Sleep(running, around(w.random, 500*time.Millisecond)) // the loop asks again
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
	h := w.fleet.crowds[w.random.IntN(5)/4] // a fifth go over QUIC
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
	text, disturbed := mark+strings.Repeat(".", size), w.faults.watch()
	answer := w.client.Call(ctx, origin.Tool,
		fmt.Sprintf(`{"node_id":%q,"mark":%q,"sleep":%d,"text":"%s"}`, node, mark, around(w.random, work), text))
	w.ledger.record(deed{
		kind: kind, mark: mark, place: node, answer: answer, disturbed: disturbed(), wrong: answer.Text != text,
	})
}

func diary(n int) string { return fmt.Sprintf("recall/docs/soak/diary-%d.md", n) }

func writeArguments(action, path, field, text string) string {
	return fmt.Sprintf(`{"target":"markdown","confirmed":true,"action":%q,"path":%q,%q:%q}`, action, path, field, text)
}

func (s *soak) seedRecall(ctx context.Context) error {
	for n := range diaries {
		if err := s.Client(0).Call(ctx, "recall_write", writeArguments("create", diary(n), "content", "# A diary\n")).Err(); err != nil {
			return err
		}
	}
	return nil
}

// write mostly appends, so that Recall's index, which is in memory, grows little.
func (w *worker) write(ctx context.Context) {
	mark := w.ledger.newMark()
	action, path, field := "append", diary(w.random.IntN(diaries)), "append"
	if w.random.IntN(20) == 0 {
		action, path, field = "create", "recall/docs/soak/"+mark+".md", "content"
	}
	disturbed := w.faults.watch()
	answer := w.client.Call(ctx, "recall_write", writeArguments(action, path, field, mark))
	w.ledger.record(deed{kind: recallWrite, mark: mark, place: path, answer: answer, disturbed: disturbed()})
}

func (w *worker) callPlugin(ctx context.Context) {
	calls := [][3]string{
		{"hello", `{"name":"Ada"}`, "Hello, Ada!"},
		{"recall_search", `{"query":"diary"}`, "matched_terms"},
		{"workflow_template_manage", `{"action":"list"}`, "templates"},
		{"private_note_manage", `{"action":"status"}`, "notes_count"},
		{"agentdock_context", `{}`, "shared"},
	}
	call, disturbed := calls[w.random.IntN(len(calls))], w.faults.watch()
	answer := w.client.Call(ctx, call[0], call[1])
	w.ledger.record(deed{
		kind: pluginCall, place: call[0], answer: answer, disturbed: disturbed(),
		wrong: !strings.Contains(answer.Text, call[2]),
	})
}

func (w *worker) download(ctx context.Context, node string) {
	d, disturbed := deed{kind: download, place: node}, w.faults.watch()
	if time.Now().After(w.renewal) {
		d.answer = w.client.Publish(ctx, "file_publish",
			fmt.Sprintf(`{"node_id":%q,"path":%q,"retention_seconds":300}`, node, stack.FileName))
		if d.answer.Code == client.OK {
			w.file, w.renewal = d.answer.Text, time.Now().Add(time.Minute)
		}
	}
	if time.Now().Before(w.renewal) {
		first := w.random.IntN(2) * w.random.IntN(fileSize)
		var response *http.Response
		response, d.answer = w.client.Open(ctx, http.MethodGet, w.file, "", "Range", fmt.Sprintf("bytes=%d-", first))
		if response != nil {
			defer response.Body.Close()
			d.answer, d.wrong = compare(response.Body, w.fleet.file[first:], 5*time.Millisecond)
		}
	}
	d.disturbed = disturbed()
	w.ledger.record(d)
}

// compare reads slowly, so that faults find downloads under way.
func compare(body io.Reader, wanted []byte, pause time.Duration) (answer client.Answer, wrong bool) {
	for block := make([]byte, 64<<10); ; time.Sleep(pause) {
		n, err := 0, error(nil)
		for n < len(block) && err == nil { // io.ReadFull would take a cut body for a short one
			var more int
			more, err = body.Read(block[n:])
			n += more
		}
		rest, right := bytes.CutPrefix(wanted, block[:n])
		if !right || errors.Is(err, io.EOF) {
			return client.Answer{
				Code: client.OK, Text: fmt.Sprintf("the bytes up to %d before the end", len(rest)),
			}, !right || len(rest) > 0
		}
		wanted = rest
		if err != nil {
			return client.Broken(err), false
		}
	}
}
