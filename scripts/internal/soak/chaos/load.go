//go:build linux

package chaos

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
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
	// excuse is the disturbance during which its requests may fail.
	excuse *epoch
	random *rand.Rand
	// file is the path of a download, which is published anew at renewal.
	file    string
	renewal time.Time
}

// startLoad keeps requests going until running ends. Their pauses bound their number.
func (s *soak) startLoad(ctx, running context.Context, workers *sync.WaitGroup) {
	start := func(count int, pause time.Duration, step func(*worker, context.Context)) {
		s.startWorkers(ctx, running, workers, count, pause, step)
	}
	start(16, 40*time.Millisecond, (*worker).callLibrary)
	start(4, 40*time.Millisecond, (*worker).callServer)
	start(4, 150*time.Millisecond, (*worker).write)
	start(2, 100*time.Millisecond, (*worker).callPlugin)
	for _, h := range s.fleet.commands {
		start(2, 500*time.Millisecond, func(w *worker, ctx context.Context) { w.download(ctx, h.name) })
	}
}

func (s *soak) startWorkers(
	ctx, running context.Context, workers *sync.WaitGroup,
	count int, pause time.Duration, step func(*worker, context.Context),
) {
	for i := range count {
		w := &worker{soak: s, client: s.Client(i), excuse: &s.faults.brokerEpoch, random: s.random()}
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
	disturbed := w.excuse.watch()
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
	disturbed := w.excuse.watch()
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
	disturbed := w.excuse.watch()
	result := w.client.Call(ctx, call.tool, call.arguments)
	w.ledger.record(operation{
		kind: pluginCall, target: call.tool, result: result, disturbed: disturbed(),
		wrong: !strings.Contains(result.Text, call.want),
	})
}

func (w *worker) download(ctx context.Context, node string) {
	op := operation{kind: download, target: node}
	disturbed := w.excuse.watch()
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

type kind string

const (
	libraryCall kind = "Calls to library nodes"
	serverCall  kind = "Calls to stdio servers"
	pluginCall  kind = "Calls to plugins"
	recallWrite kind = "Recall writes"
	download    kind = "Downloads"

	// maxExamples are kept of each finding.
	maxExamples = 10
)

// guarantee is what an outcome promises, and what may cause it here.
type guarantee struct {
	// A request ran from minRuns to maxRuns times.
	minRuns, maxRuns int
	// A lost link alone must not bring about an outcome that needs a killed broker, or a killed plugin.
	needsBroker, orPlugin bool
}

// guarantees has the outcomes that these faults explain. Any other is a finding.
var guarantees = map[fault.Code]guarantee{
	client.OK:               {minRuns: 1, maxRuns: 1},
	fault.NodeOffline:       {},
	fault.PluginUnavailable: {},
	fault.OutcomeUnknown:    {maxRuns: 1, needsBroker: true, orPlugin: true},
	fault.Unavailable:       {maxRuns: 1, needsBroker: true},
	fault.Cancelled:         {maxRuns: 1},
	client.NoAnswer:         {maxRuns: 1, needsBroker: true},
}

// cancelState says whether a client has cancelled its call.
type cancelState int

const (
	notCancelled cancelState = iota
	cancelAnswered
	// cancelRepeated had no answer at first. Its broker may have died between telling the node and storing that.
	cancelRepeated
)

func (s cancelState) explains(code fault.Code) bool {
	return code == fault.Cancelled && s != notCancelled || code == fault.OutcomeUnknown && s == cancelRepeated
}

// operation is one request and its outcome.
type operation struct {
	kind kind
	// A request that has a mark leaves it at target, a node or a document, each time that it runs.
	mark, target string
	// siblings are the other nodes of a call that went to several.
	siblings []string
	result   client.Result
	// recorded says that the client knew its call to be recorded.
	recorded bool
	cancel   cancelState
	// disturbed says that the broker was away meanwhile, and wrong that the answer is not the one that was due.
	disturbed, wrong bool
}

type finding struct {
	count    int
	examples []string
}

// ledger holds what the clients were told, and every violation that was found.
type ledger struct {
	marks atomic.Int64
	// strict is for a cluster, in which only a lost broker excuses an offline node.
	strict bool

	mu       sync.Mutex
	marked   []operation
	outcomes map[kind]map[fault.Code]int
	findings map[string]finding
}

func newLedger() *ledger {
	return &ledger{outcomes: map[kind]map[fault.Code]int{}, findings: map[string]finding{}}
}

func (l *ledger) newMark() string { return fmt.Sprint("mark", l.marks.Add(1)) }

func (l *ledger) addFinding(what, format string, args ...any) {
	l.mu.Lock()
	defer l.mu.Unlock()
	f := l.findings[what]
	f.count++
	if f.count <= maxExamples {
		f.examples = append(f.examples, fmt.Sprintf(format, args...))
	}
	l.findings[what] = f
}

func (l *ledger) record(op operation) {
	code := op.result.Code
	switch m, known := guarantees[code]; {
	case op.recorded && code != client.OK && !op.cancel.explains(code):
		l.addFinding("a recorded call was lost", "%s, %s %s: %v", op.kind, op.target, op.mark, op.result)
	case code == fault.Cancelled && !op.cancel.explains(code):
		l.addFinding("a call was cancelled unasked", "%s, %s %s: %v", op.kind, op.target, op.mark, op.result)
	case !known:
		l.addFinding("a failure has no known code", "%s, %s: %v", op.kind, op.target, op.result)
	case code == client.OK && op.wrong:
		l.addFinding("an answer is wrong", "%s, %s %s: %v", op.kind, op.target, op.mark, op.result)
	case l.strict && code == fault.NodeOffline && !op.disturbed:
		l.addFinding("a node was offline although no broker was lost", "%s, %s: %v", op.kind, op.target, op.result)
	case m.needsBroker && !op.disturbed && (!m.orPlugin || op.kind != pluginCall && op.kind != recallWrite):
		l.addFinding("a request failed although the broker lived", "%s, %s: %v", op.kind, op.target, op.result)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.outcomes[op.kind] == nil {
		l.outcomes[op.kind] = map[fault.Code]int{}
	}
	l.outcomes[op.kind][code]++
	op.result = client.Result{Code: code}
	if op.mark != "" {
		l.marked = append(l.marked, op)
	}
}

// cancels counts the calls that a cancel has ended. The load must have ended.
func (l *ledger) cancels() (count int) {
	for _, outcomes := range l.outcomes {
		count += outcomes[fault.Cancelled]
	}
	return count
}

// targets returns where requests of a kind were to leave marks. The load must have ended.
func (l *ledger) targets(of kind) []string {
	targets := map[string]bool{}
	for _, op := range l.marked {
		if op.kind == of {
			targets[op.target] = true
		}
	}
	return slices.Sorted(maps.Keys(targets))
}

// reconcile compares each outcome with the targets at which its mark was found. The load must have ended.
func (l *ledger) reconcile(marks map[string][]string) {
	for _, op := range l.marked {
		var what string
		found := slices.DeleteFunc(slices.Clone(marks[op.mark]), func(at string) bool {
			return slices.Contains(op.siblings, at)
		})
		switch m, known := guarantees[op.result.Code]; {
		case len(found) > 1:
			what = "a request ran twice"
		case len(found) == 1 && found[0] != op.target:
			what = "a request ran in the wrong place"
		case len(found) < m.minRuns:
			what = "an acknowledged request left nothing"
		case known && len(found) > m.maxRuns:
			what = "a request ran that was reported as not run"
		default:
			continue
		}
		l.addFinding(what, "%s, %s %s: %s, found in %v", op.kind, op.target, op.mark, op.result.Code, found)
	}
}
