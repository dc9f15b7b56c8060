package upstream

import (
	"strings"
	"testing"

	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

func TestEachServerIsOpenedInAWayThatItSurvives(t *testing.T) {
	for habits, want := range map[string]struct{ era, afterACrash string }{
		"old hangs-at-unknown": {"legacy", "initialize"},
		"old exits-at-unknown": {"legacy", "initialize"},
		"hangs-at-unknown":     {"legacy", "initialize"},
		"exits-at-unknown":     {"legacy", "initialize"},
		"":                     {"legacy", "initialize"},
		"strict":               {"legacy", "initialize"},
		"empty-cursor":         {"legacy", "initialize"},
		"both-eras":            {"modern", "server/discover"},
		"modern-only":          {"modern", "server/discover"},
	} {
		t.Run(habits, func(t *testing.T) {
			t.Parallel()
			s := attach(t, withHabits(habits))
			if era := s.mustCall("era"); era != want.era || s.History().Failures().Restarts != 0 {
				t.Errorf("the era is %s, after %+v", era, s.History().Failures())
			}
			s.awaitCalls(1)
			first := s.stderr()
			if !strings.HasPrefix(first, "initialize") ||
				strings.Contains(habits, "old") && strings.Contains(first, "discover") {
				t.Errorf("it was sent: %s", first)
			}
			<-s.start(t.Context(), "a", `{"do":"crash"}`)
			s.mustCall("era")
			s.awaitCalls(3)
			_, second, _ := strings.Cut(s.stderr(), "exit status 7\n")
			if !strings.HasPrefix(second, want.afterACrash) ||
				want.era == "legacy" && strings.Contains(second, "discover") {
				t.Errorf("what worked was not remembered: %s", second)
			}
		})
	}
}

func TestAServerWithoutToolsMayRefuseTheListInAnyWay(t *testing.T) {
	if state := attach(
		t,
		withHabits("prompts-only"),
	).State(); state.Status != wire.ServerReady ||
		len(state.Tools) > 0 {
		t.Errorf("%+v", state)
	}
}

func TestIDsAndProgressTokensAreMatchedHoweverTheyAreSpelt(t *testing.T) {
	for _, habit := range []string{"float-ids", "string-ids"} {
		s := attach(t, withHabits(habit))
		progress := 0
		call := wire.Call{Tool: "t", Arguments: mcp.Raw("{}"), WantProgress: true}
		if _, err := s.Call(t.Context(), call, func(string, mcp.Raw) { progress++ }); err != nil || progress != 1 {
			t.Errorf("%s: %v, and %d reports of progress", habit, err, progress)
		}
	}
	for id, want := range map[string]int64{
		`2`: 2, `2.0`: 2, `"2"`: 2, `2e0`: 2, `2.5`: 0, `-2`: 0, `"a"`: 0, `null`: 0, ``: 0, `"Inf"`: 0, `"NaN"`: 0,
	} {
		if got := requestID(mcp.Raw(id)); got != want {
			t.Errorf("%s is %d", id, got)
		}
	}
}
