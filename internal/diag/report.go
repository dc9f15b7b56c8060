// Package diag has what "nexusd doctor" and "agentlink status" share: findings, and the checks of the network path
// to a broker.
package diag

import (
	"fmt"
	"slices"
	"time"
)

const (
	// DefaultWait is how long a check waits where a fault shows only as silence.
	DefaultWait = 3 * time.Second
	// MaxWait bounds a wait that the user chooses.
	MaxWait = time.Minute
)

// StepTimeout bounds a step that ought to end by itself, well or badly.
func StepTimeout(wait time.Duration) time.Duration { return max(wait, 10*time.Second) }

// Level says how a check went.
type Level string

// The levels. Only Fail makes a report fail.
const (
	OK      Level = "ok"
	Skipped Level = "skipped"
	Warn    Level = "warn"
	Fail    Level = "fail"
)

// Finding is one thing that a check has found.
type Finding struct {
	Check   Check  `json:"check"`
	Level   Level  `json:"level"`
	Summary string `json:"summary"`
	// Fix comes with each warning and failure.
	Fix string `json:"fix,omitempty"`
	// Nodes names those that the finding is about, or the first of many.
	Nodes []string `json:"nodes,omitempty"`
}

// Check names a check. Scripts may rely on it; the sentences may change.
type Check string

// The checks that both commands make.
const (
	DNS       Check = "dns"
	Port      Check = "port"
	TLS       Check = "tls"
	WebSocket Check = "websocket"
	UDP       Check = "udp"
	Clock     Check = "clock"
)

// Passed finds nothing wrong.
func (c Check) Passed(format string, args ...any) Finding { return c.found(OK, "", format, args) }

// Skipped says why the check was not made.
func (c Check) Skipped(format string, args ...any) Finding { return c.found(Skipped, "", format, args) }

// Warned finds something that will fail later, or fails only some uses.
func (c Check) Warned(fix, format string, args ...any) Finding {
	return c.found(Warn, fix, format, args)
}

// Failed finds something that is broken now.
func (c Check) Failed(fix, format string, args ...any) Finding {
	return c.found(Fail, fix, format, args)
}

func (c Check) found(level Level, fix, format string, args []any) Finding {
	return Finding{Check: c, Level: level, Summary: fmt.Sprintf(format, args...), Fix: fix}
}

// Blocked skips checks that depend on one that has failed.
func Blocked(checks ...Check) (findings []Finding) {
	for _, check := range checks {
		findings = append(findings, check.Skipped("Mend the failure above first."))
	}
	return findings
}

// Report is all the findings of one run.
type Report struct {
	OK       bool      `json:"ok"`
	Findings []Finding `json:"findings"`
}

// NewReport joins findings, in their order.
func NewReport(parts ...[]Finding) Report {
	findings := slices.Concat(parts...)
	return Report{!slices.ContainsFunc(findings, func(f Finding) bool { return f.Level == Fail }), findings}
}
