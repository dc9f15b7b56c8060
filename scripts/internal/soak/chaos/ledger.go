//go:build linux

package chaos

import (
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/scripts/internal/client"
)

type kind string

const (
	libraryCall kind = "Calls to library nodes"
	serverCall  kind = "Calls to stdio servers"
	pluginCall  kind = "Calls to plugins"
	recallWrite kind = "Recall writes"
	download    kind = "Downloads"

	// maxExamples are kept of each finding.
	maxExamples = 3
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
	client.NoAnswer:         {maxRuns: 1, needsBroker: true},
}

// operation is one request and its outcome.
type operation struct {
	kind kind
	// A request that has a mark leaves it at target, a node or a document, each time that it runs.
	mark, target string
	result       client.Result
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
	case !known:
		l.addFinding("a failure has no known code", "%s, %s: %v", op.kind, op.target, op.result)
	case code == client.OK && op.wrong:
		l.addFinding("an answer is wrong", "%s, %s %s: %v", op.kind, op.target, op.mark, op.result)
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
		found := marks[op.mark]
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
