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
		code          fault.Code
		deed          deed
		traces, found string
	}{
		{client.OK, deed{}, "here", ""},
		{client.OK, deed{}, "", "an acknowledged request left nothing"},
		{client.OK, deed{}, "here here", "a request ran twice"},
		{client.OK, deed{}, "there", "a request ran in the wrong place"},
		{client.OK, deed{wrong: true}, "here", "an answer is wrong"},
		{fault.NodeOffline, deed{}, "", ""},
		{fault.NodeOffline, deed{}, "here", "a request ran that was reported as not run"},
		{fault.PluginUnavailable, deed{}, "here", "a request ran that was reported as not run"},
		{fault.OutcomeUnknown, deed{disturbed: true}, "", ""},
		{fault.OutcomeUnknown, deed{disturbed: true}, "here here", "a request ran twice"},
		{fault.OutcomeUnknown, deed{kind: recallWrite}, "here", ""},
		{fault.OutcomeUnknown, deed{kind: libraryCall}, "here", "a request failed although the broker lived"},
		{client.NoAnswer, deed{kind: recallWrite}, "", "a request failed although the broker lived"},
		{fault.Internal, deed{disturbed: true}, "", "a failure has no known code"},
		{client.Uncoded, deed{disturbed: true}, "here", "a failure has no known code"},
		{client.Hung, deed{disturbed: true}, "", "a failure has no known code"},
	} {
		l := newLedger()
		c.deed.mark, c.deed.place, c.deed.answer.Code = "mark", "here", c.code
		l.record(c.deed)
		l.reconcile(map[string][]string{"mark": strings.Fields(c.traces)})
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
		s.judge(l)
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
		if answer, wrong := compare(c.body, file, 0); answer.Code != c.code || wrong != c.wrong {
			t.Errorf("%s: %v, %v", name, answer, wrong)
		}
	}
}
