//go:build linux

package chaos

import (
	"bytes"
	"io"
	"maps"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/scripts/internal/client"
)

func found(l *ledger) string { return strings.Join(slices.Sorted(maps.Keys(l.findings)), "; ") }

func TestEachOutcomeIsHeldToItsPromise(t *testing.T) {
	for _, c := range []struct {
		code         fault.Code
		operation    operation
		marks, found string
	}{
		{client.OK, operation{}, "here", ""},
		{client.OK, operation{}, "", "an acknowledged request left nothing"},
		{client.OK, operation{}, "here here", "a request ran twice"},
		{client.OK, operation{}, "there", "a request ran in the wrong place"},
		{client.OK, operation{wrong: true}, "here", "an answer is wrong"},
		{fault.NodeOffline, operation{}, "", ""},
		{fault.NodeOffline, operation{}, "here", "a request ran that was reported as not run"},
		{fault.PluginUnavailable, operation{}, "here", "a request ran that was reported as not run"},
		{fault.OutcomeUnknown, operation{disturbed: true}, "", ""},
		{fault.OutcomeUnknown, operation{disturbed: true}, "here here", "a request ran twice"},
		{fault.OutcomeUnknown, operation{kind: recallWrite}, "here", ""},
		{fault.OutcomeUnknown, operation{kind: libraryCall}, "here", "a request failed although the broker lived"},
		{client.NoAnswer, operation{kind: recallWrite}, "", "a request failed although the broker lived"},
		{client.OK, operation{siblings: []string{"there"}}, "there here", ""},
		{client.OK, operation{siblings: []string{"there"}}, "there", "an acknowledged request left nothing"},
		{client.OK, operation{siblings: []string{"there"}}, "here there here", "a request ran twice"},
		{client.OK, operation{recorded: true, disturbed: true}, "here", ""},
		{fault.OutcomeUnknown, operation{recorded: true, disturbed: true}, "here", "a recorded call was lost"},
		{fault.NodeOffline, operation{recorded: true, disturbed: true}, "", "a recorded call was lost"},
		{fault.Cancelled, operation{recorded: true}, "here", "a recorded call was lost"},
		{fault.NotFound, operation{recorded: true, cancel: cancelAnswered}, "here", "a recorded call was lost"},
		{fault.Cancelled, operation{recorded: true, cancel: cancelAnswered}, "here", ""},
		{fault.Cancelled, operation{recorded: true, cancel: cancelAnswered}, "here here", "a request ran twice"},
		{fault.Cancelled, operation{disturbed: true}, "", "a call was cancelled unasked"},
		{fault.OutcomeUnknown, operation{recorded: true, cancel: cancelAnswered}, "", "a recorded call was lost"},
		{fault.OutcomeUnknown, operation{recorded: true, cancel: cancelRepeated, disturbed: true}, "here", ""},
		{fault.Internal, operation{disturbed: true}, "", "a failure has no known code"},
		{client.Uncoded, operation{disturbed: true}, "here", "a failure has no known code"},
		{client.Hung, operation{disturbed: true}, "", "a failure has no known code"},
	} {
		l := newLedger()
		c.operation.mark, c.operation.target, c.operation.result.Code = "mark", "here", c.code
		l.record(c.operation)
		l.reconcile(map[string][]string{"mark": strings.Fields(c.marks)})
		if found(l) != c.found {
			t.Errorf("%+v: %q", c, found(l))
		}
	}
}

func TestALeakIsToldFromNoise(t *testing.T) {
	const leak = "a process does not end flat"
	for _, c := range []struct {
		gauge  int
		values []float64
		found  string
	}{
		{resident, []float64{100, 120, 140, 160, 180, 200}, leak},
		{liveHeap, []float64{100, 130, 105, 140, 110, 135}, ""},
		{liveHeap, []float64{100, 105, 110, 115, 120, 125}, leak},
		{goroutines, []float64{3000, 3002, 3000, 3000, 3040, 3001}, ""},
		{goroutines, []float64{3000, 3002, 3004, 3006, 3008, 3010}, leak},
		{handles, []float64{20, 21, 22, 23, 24, 25}, leak},
		{handles, []float64{20, 20, 20, 20}, "a process has too few quiet samples"},
	} {
		l, s := newLedger(), &series{}
		s.add(1, usage{1e6, 1e6, 1e6, 1e6}) // a predecessor
		for _, value := range c.values {
			var u usage
			u[c.gauge] = value
			s.add(2, u)
		}
		s.checkFlat(l)
		if found(l) != c.found {
			t.Errorf("%+v: %q", c, found(l))
		}
	}
}

func TestADownloadIsComparedToItsLastByte(t *testing.T) {
	file := bytes.Repeat([]byte("0123456789"), 20_000)
	cut := func(data []byte) io.Reader {
		return io.MultiReader(bytes.NewReader(data), iotest.ErrReader(io.ErrUnexpectedEOF))
	}
	for name, c := range map[string]struct {
		body  io.Reader
		code  fault.Code
		wrong bool
	}{
		"whole":         {bytes.NewReader(file), client.OK, false},
		"short":         {bytes.NewReader(file[:len(file)-1]), client.OK, true},
		"long":          {bytes.NewReader(append(slices.Clone(file), 0)), client.OK, true},
		"altered":       {bytes.NewReader(append(slices.Clone(file[:len(file)-1]), 0)), client.OK, true},
		"cut":           {cut(file[:100]), client.NoAnswer, false},
		"cut and wrong": {cut(file[1:100]), client.OK, true},
	} {
		if result, wrong := compare(c.body, file, 0); result.Code != c.code || wrong != c.wrong {
			t.Errorf("%s: %v, %v", name, result, wrong)
		}
	}
}
