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

// meaning is what an outcome promises, and what may cause it here.
type guarantee struct {
	// A request ran from least to most times.
	minRuns, maxRuns int
	// A lost link alone must not bring about an outcome that needs a killed broker, or a killed plugin.
	needsBroker, orPlugin bool
}

// meanings has the outcomes that these faults explain. Any other is a finding.
var guarantees = map[fault.Code]guarantee{
	client.OK:               {minRuns: 1, maxRuns: 1},
	fault.NodeOffline:       {},
	fault.PluginUnavailable: {},
	fault.OutcomeUnknown:    {maxRuns: 1, needsBroker: true, orPlugin: true},
	fault.Unavailable:       {maxRuns: 1, needsBroker: true},
	client.NoAnswer:         {maxRuns: 1, needsBroker: true},
}

// deed is one request and its outcome.
type operation struct {
	kind kind
	// A request that has a mark leaves it at place each time that it runs.
	mark, target string
	result       client.Result
	// disturbed says that the broker was away meanwhile, and wrong that the answer is not the one that was due.
	disturbed, wrong bool
}

type finding struct {
	count    int
	examples []string
}

// ledger holds what the clients were told, and all that is amiss.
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

func (l *ledger) record(d operation) {
	code := d.result.Code
	switch m, known := guarantees[code]; {
	case !known:
		l.addFinding("a failure has no known code", "%s, %s: %v", d.kind, d.target, d.result)
	case code == client.OK && d.wrong:
		l.addFinding("an answer is wrong", "%s, %s %s: %v", d.kind, d.target, d.mark, d.result)
	case m.needsBroker && !d.disturbed && (!m.orPlugin || d.kind != pluginCall && d.kind != recallWrite):
		l.addFinding("a request failed although the broker lived", "%s, %s: %v", d.kind, d.target, d.result)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.outcomes[d.kind] == nil {
		l.outcomes[d.kind] = map[fault.Code]int{}
	}
	l.outcomes[d.kind][code]++
	d.result = (client.Result{Code: code})
	if d.mark != "" {
		l.marked = append(l.marked, d)
	}
}

// places returns where requests of a kind were to leave marks. The load must have ended.
func (l *ledger) targets(of kind) []string {
	targets := map[string]bool{}
	for _, d := range l.marked {
		if d.kind == of {
			targets[d.target] = true
		}
	}
	return slices.Sorted(maps.Keys(targets))
}

// reconcile holds each outcome against the places where its mark was found. The load must have ended.
func (l *ledger) reconcile(marks map[string][]string) {
	for _, d := range l.marked {
		var what string
		found := marks[d.mark]
		switch m, known := guarantees[d.result.Code]; {
		case len(found) > 1:
			what = "a request ran twice"
		case len(found) == 1 && found[0] != d.target:
			what = "a request ran in the wrong place"
		case len(found) < m.minRuns:
			what = "an acknowledged request left nothing"
		case known && len(found) > m.maxRuns:
			what = "a request ran that was reported as not run"
		default:
			continue
		}
		l.addFinding(what, "%s, %s %s: %s, found in %v", d.kind, d.target, d.mark, d.result.Code, found)
	}
}
