package upstream

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nexusd/nexusd/internal/lazyregexp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	// LogSize is how much of a server's stderr its owner can read.
	LogSize = 64 << 10
	// Shorter values, such as "1" or "true", are no secrets and would mask ordinary text.
	minSecretLength = 6

	// A crash is recent until the server has run for recoveryTime without another.
	recoveryTime = 5 * time.Minute
	// A server with unstableAfter recent crashes is not shown as ready.
	unstableAfter = 3
)

// Failures counts a server's restarts, and describes the last.
type Failures struct {
	Restarts int       `json:"restarts"`
	Last     string    `json:"last_failure,omitempty"`
	LastAt   time.Time `json:"last_failure_at,omitzero"`
	// ExitStatus is set if the last failure was a process's own exit.
	ExitStatus *int `json:"exit_status,omitempty"`
}

// History is what the processes or sessions of one server have left behind. It is kept in memory only.
type History struct {
	env     map[string]string
	changed func()

	mu            sync.Mutex
	stderr        []byte
	failures      Failures
	recentCrashes int
	recovery      *time.Timer
	unresponsive  int // sessions
}

// Write takes stderr.
func (h *History) Write(p []byte) (int, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.stderr = append(h.stderr, p...)
	// More than is shown stays, so that a secret at the cut is still recognised.
	if len(h.stderr) > 3*LogSize {
		h.stderr = slices.Delete(h.stderr, 0, len(h.stderr)-2*LogSize)
	}
	return len(p), nil
}

// colourCode would be shown as stray characters, and may stand in the middle of a secret.
var colourCode = lazyregexp.New(`\x1b\[[\d;]*m`)

// Log returns the end of the server's stderr, with the values of its variables replaced by their names.
func (h *History) Log() (text string, truncated bool) {
	h.mu.Lock()
	text = string(h.stderr)
	h.mu.Unlock()
	// Replacing shortens the text, so it must not decide where that is cut.
	start := max(len(text)-LogSize, 0)
	longestFirst := func(a, b string) int { return cmp.Or(len(h.env[b])-len(h.env[a]), cmp.Compare(a, b)) }
	var pairs []string
	for _, name := range slices.SortedFunc(maps.Keys(h.env), longestFirst) {
		value := h.env[name]
		if len(value) < minSecretLength {
			continue
		}
		pairs = append(pairs, value, "$"+name)
		from := max(start-len(value)+1, 0)
		if at := strings.Index(text[from:], value); at >= 0 && from+at < start {
			start = from + at
		}
	}
	return strings.NewReplacer(pairs...).Replace(colourCode.ReplaceAllString(text[start:], "")), start > 0
}

// Failures returns the count so far.
func (h *History) Failures() Failures {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.failures
}

// addFailure records a process that has ended, or a session that had been ready, which is a crash.
func (h *History) addFailure(err error, crashed bool) {
	exit, exited := errors.AsType[exitError](err)
	if !crashed && !exited || NeedsSignIn(err) {
		return
	}
	now := time.Now().UTC().Truncate(time.Second)
	fmt.Fprintf(h, "\n[agentlink, %s] %v\n", now.Format(time.RFC3339), err)
	h.mu.Lock()
	defer h.mu.Unlock()
	h.failures = Failures{Restarts: h.failures.Restarts + 1, Last: err.Error(), LastAt: now}
	if exited && exit.state.Exited() {
		h.failures.ExitStatus = new(exit.state.ExitCode())
	}
	if crashed {
		h.recentCrashes++
		h.stopTimer()
		h.recovery = time.AfterFunc(recoveryTime, h.forgetCrashes)
	}
}

func (h *History) forgetCrashes() {
	h.mu.Lock()
	h.recentCrashes = 0
	h.mu.Unlock()
	h.changed()
}

// stopTimer needs h.mu.
func (h *History) stopTimer() {
	if h.recovery != nil {
		h.recovery.Stop()
	}
}

func (h *History) close() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.stopTimer()
}

func (h *History) markUnresponsive() (unmark func()) {
	add := func(sessions int) {
		h.mu.Lock()
		h.unresponsive += sessions
		h.mu.Unlock()
		h.changed()
	}
	add(1)
	return func() { add(-1) }
}

// condition returns the status of a server that has a session, and a warning if it is not well.
func (h *History) condition() (status, warning string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	switch {
	case h.unresponsive > 0:
		return wire.ServerUnresponsive,
			"It answers no ping. It may be busy with a long call; if not, it is restarted once no caller waits."
	case h.recentCrashes == 0:
		return wire.ServerReady, ""
	}
	warning = fmt.Sprintf("It was restarted because %s (%d in all).", h.failures.Last, h.failures.Restarts)
	if h.recentCrashes >= unstableAfter {
		return wire.ServerUnstable, warning
	}
	return wire.ServerReady, warning
}
