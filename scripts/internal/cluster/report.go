package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path"
	"slices"
	"strings"
	"syscall"

	"github.com/nexusd/nexusd/internal/testservers"
)

// event is a line of "go test -json".
type event struct{ Action, Package, Test, Output, Key, Value string }

// cutOff is our own Action, for a test whose process ended before it.
const cutOff = "cut off"

// result is what is known of a test function, with its subtests.
type result struct {
	output   strings.Builder
	balanced bool
}

// report prints failures as they come, and counts the test functions.
type report struct {
	out     io.Writer
	verbose bool
	running map[string]*result

	passed, passedBalanced, skipped   int
	failed, unfinished, needOneBroker []string
}

func newReport(out io.Writer, verbose bool) *report {
	return &report{out: out, verbose: verbose, running: map[string]*result{}}
}

// follow runs go test.
func (r *report) follow(ctx context.Context, env, args []string) error {
	cmd := exec.CommandContext(ctx, "go", append([]string{"test", "-json", "-count=1"}, args...)...)
	cmd.Env, cmd.Stderr = env, os.Stderr
	// go test passes no signal on to the tests.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGINT) }
	events, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return err
	}
	readErr := r.read(events)
	_, _ = io.Copy(r.out, events) // what is left after a line that is no event
	if err := errors.Join(readErr, cmd.Wait()); err != nil {
		return fmt.Errorf("go test: %w", err)
	}
	return nil
}

func (r *report) read(events io.Reader) error {
	for decoder := json.NewDecoder(events); decoder.More(); {
		var e event
		if err := decoder.Decode(&e); err != nil {
			return err
		}
		if e.Test != "" {
			r.add(e)
			continue
		}
		if e.Action == "fail" {
			for name := range r.running {
				if function, ours := strings.CutPrefix(name, path.Base(e.Package)+"."); ours {
					r.add(event{Action: cutOff, Package: e.Package, Test: function})
				}
			}
		}
		if e.Output != "PASS\n" && e.Output != "FAIL\n" {
			fmt.Fprint(r.out, e.Output)
		}
	}
	return nil
}

func (r *report) add(e event) {
	function, _, isSubtest := strings.Cut(e.Test, "/")
	name := path.Base(e.Package) + "." + function
	test := r.running[name]
	if test == nil {
		test = &result{}
		r.running[name] = test
	}
	switch {
	case r.verbose:
		fmt.Fprint(r.out, e.Output)
	case !strings.HasPrefix(e.Output, "=== "):
		test.output.WriteString(e.Output)
	}
	switch e.Key {
	case testservers.BalancedAttribute:
		test.balanced = true
	case testservers.OneBrokerAttribute:
		r.needOneBroker = append(r.needOneBroker, path.Base(e.Package)+"."+e.Test+": "+e.Value)
	}
	if isSubtest {
		return
	}
	switch e.Action {
	case "pass":
		r.passed++
		if test.balanced {
			r.passedBalanced++
		}
	case "skip":
		r.skipped++
	case cutOff:
		r.unfinished = append(r.unfinished, name)
		fmt.Fprint(r.out, test.output.String())
	case "fail":
		r.failed = append(r.failed, name)
		fmt.Fprint(r.out, test.output.String())
	default:
		return
	}
	delete(r.running, name)
}

func (r *report) summarize(balanced bool) {
	fmt.Fprintf(r.out, "%d passed", r.passed)
	if balanced {
		fmt.Fprintf(r.out, " (%d on three brokers; %d start none, or their own)", r.passedBalanced,
			r.passed-r.passedBalanced)
	}
	fmt.Fprintf(r.out, ", %d skipped, %d failed\n", r.skipped, len(r.failed))
	list := func(title string, names []string) {
		if slices.Sort(names); names != nil {
			fmt.Fprintf(r.out, "%s (%d):\n  %s\n", title, len(names), strings.Join(names, "\n  "))
		}
	}
	list("Tests and subtests that need one broker", r.needOneBroker)
	list("Cut off by a panic or a timeout", r.unfinished)
	list("Failed", r.failed)
}
