//go:build linux

package chaos

import (
	"fmt"
	"slices"
	"strings"
)

// The gauges of a process.
const (
	resident = iota
	liveHeap
	goroutines
	handles
)

type usage [4]float64

// gauges say how far each may rise and still be flat: by an amount, and a share of where it began.
var gauges = [len(usage{})]struct {
	name          string
	amount, share float64
}{
	// This swings with the room for garbage, so the live heap is the finer measure.
	resident:   {"resident memory", 32, 0.25},
	liveHeap:   {"live heap", 8, 0.05},
	goroutines: {"goroutines", 5, 0},
	handles:    {"file handles", 3, 0},
}

// series holds the quiet samples of one process. Those of its predecessors say nothing about it.
type series struct {
	name    string
	pid     int
	samples []usage
}

func (s *series) add(pid int, u usage) {
	if pid != s.pid {
		s.pid, s.samples = pid, nil
	}
	s.samples = append(s.samples, u)
}

func (s *series) values(gauge int) (values []float64) {
	for _, sample := range s.samples {
		values = append(values, sample[gauge])
	}
	return values
}

func (s *series) text(gauge int) string {
	return strings.Trim(fmt.Sprintf("%.0f", s.values(gauge)), "[]")
}

// judge compares the first two samples with the last two. The lower of each pair counts,
// since garbage and stragglers only ever add, and a leak raises both.
func (s *series) checkFlat(l *ledger) {
	if len(s.samples) <= rounds-firstStableRound {
		l.addFinding("a process has too few quiet samples", "%s has %d", s.name, len(s.samples))
		return
	}
	for g, gauge := range gauges {
		values := s.values(g)
		if before, after := slices.Min(values[:2]), slices.Min(values[len(values)-2:]); after > before+gauge.amount+gauge.share*before {
			l.addFinding("a process does not end flat", "%s, %s: %s", s.name, gauge.name, s.text(g))
		}
	}
}
