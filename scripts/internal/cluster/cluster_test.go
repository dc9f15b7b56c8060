package main

import (
	"slices"
	"strings"
	"testing"
)

func expect(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("missing %q in:\n%s", part, text)
		}
	}
}

func TestAReportCountsFunctionsAndShowsOnlyFailures(t *testing.T) {
	var out strings.Builder
	r := newReport(&out, false)
	err := r.read(strings.NewReader(`
		{"Action":"output","Package":"e2e/a","Test":"TestOnThree","Output":"quiet\n"}
		{"Action":"attr","Package":"e2e/a","Test":"TestOnThree/tcp","Key":"balanced","Value":"true"}
		{"Action":"pass","Package":"e2e/a","Test":"TestOnThree/tcp"}
		{"Action":"pass","Package":"e2e/a","Test":"TestOnThree"}
		{"Action":"pass","Package":"e2e/a","Test":"TestOnNone"}
		{"Action":"attr","Package":"e2e/a","Test":"TestOnOne","Key":"one-broker","Value":"its disk"}
		{"Action":"skip","Package":"e2e/a","Test":"TestOnOne"}
		{"Action":"output","Package":"e2e/a","Test":"TestWrong/quic","Output":"got 1, want 2\n"}
		{"Action":"fail","Package":"e2e/a","Test":"TestWrong"}
		{"Action":"output","Package":"e2e/a","Test":"TestCutOff","Output":"panic: timed out\n"}
		{"Action":"fail","Package":"e2e/a"}`))
	if err != nil {
		t.Fatal(err)
	}
	r.summarize(true)
	expect(t, out.String(), "got 1, want 2", "panic: timed out", "a.TestOnOne: its disk",
		"timeout (1):\n  a.TestCutOff\nFailed (1):\n  a.TestWrong",
		"2 passed (1 on three brokers; 1 start none, or their own), 1 skipped, 1 failed")
	if strings.Contains(out.String(), "quiet") {
		t.Error("it shows the output of a test that passed")
	}
}

func TestTheShortRunHasTheTaggedTestsAndAllOfItsList(t *testing.T) {
	t.Chdir("../../..")
	o, err := parse([]string{"--short"})
	if err != nil {
		t.Fatal(err)
	}
	parts, err := selectTests(t.Context(), o)
	if err != nil || len(parts) != 2 {
		t.Fatal(parts, err)
	}
	expect(t, strings.Join(parts[0].args, " "), "/internal/testservers ", "TestEveryMemberShowsAllTheMembers")
	chosen := listedNames(parts[1].args[len(parts[1].args)-1])
	for _, name := range listedTest.FindAllString(shortList, -1) {
		if !slices.Contains(chosen, name) {
			t.Errorf("short.txt names %s, which is no end-to-end test", name)
		}
	}
}

func listedNames(pattern string) []string { return strings.Split(strings.Trim(pattern, "^()$"), "|") }
