// Package check has the tests' assertions. Each ends the test when it fails.
package check

import (
	"bytes"
	"cmp"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"
	"time"
)

// Timeout only turns a hang into a failure. No test measures speed. To see a failure sooner, set NEXUSD_TEST_WAIT=10s.
var Timeout = func() time.Duration {
	wait, _ := time.ParseDuration(os.Getenv("NEXUSD_TEST_WAIT")) // 0 if it is not set
	return cmp.Or(wait, time.Minute)
}()

// Eventually waits until holds returns true. what names the condition in a failure.
func Eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(Timeout); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("still waiting for: %s", what)
		}
	}
}

// Receive waits for a value from c.
func Receive[T any](t *testing.T, c <-chan T) T {
	t.Helper()
	select {
	case v := <-c:
		return v
	case <-time.After(Timeout):
		t.Fatal("nothing arrived")
		panic("unreachable")
	}
}

// Equal checks that got is want.
func Equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %.600s, want %.600s", what, fmt.Sprint(got), fmt.Sprint(want))
	}
}

// Contains checks that text contains every part.
func Contains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Fatalf("missing %q in: %.3000s", part, text)
		}
	}
}

// Lacks checks that text contains none of the parts.
func Lacks(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if strings.Contains(text, part) {
			t.Fatalf("found %q in: %.3000s", part, text)
		}
	}
}

// Transcript collects output from several goroutines.
type Transcript struct {
	mu   sync.Mutex
	text bytes.Buffer
}

// NewTranscript returns a transcript whose end is logged if the test fails.
func NewTranscript(t *testing.T, name string) *Transcript {
	tr := &Transcript{}
	t.Cleanup(func() {
		if text := tr.String(); t.Failed() {
			t.Logf("%s:\n%s", name, text[max(len(text)-4000, 0):])
		}
	})
	return tr
}

// Write appends to the transcript.
func (tr *Transcript) Write(p []byte) (int, error) {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	return tr.text.Write(p)
}

// String returns all that was written.
func (tr *Transcript) String() string {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	return tr.text.String()
}

// Await waits until text has been written.
func (tr *Transcript) Await(t *testing.T, text string) {
	t.Helper()
	Eventually(t, "output with "+text, func() bool { return strings.Contains(tr.String(), text) })
}
