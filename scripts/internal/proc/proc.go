//go:build linux

// Package proc starts the programs of one trial, reads what they cost, and ends them.
package proc

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/nexusd/nexusd/internal/clock"
)

const (
	pollEvery = 20 * time.Millisecond
	tailBytes = 1000
)

// Spec says what to start.
type Spec struct {
	Name string
	Argv []string
	Env  []string
	// Enter runs the start inside a network namespace.
	Enter func(func() error) error
	// Files become the descriptors from 3 up.
	Files []*os.File
	// Watch, if set, also receives the program's output.
	Watch io.Writer
}

// Process is a running program and its descendants.
type Process struct {
	name   string
	cmd    *exec.Cmd
	output tail
	exited chan struct{}
}

// Group owns processes. Its zero value is ready for use, by one goroutine.
type Group struct{ processes []*Process }

// Command returns a command with a bare environment, so that no proxy variable
// or product setting of the user's shell changes what is measured.
func Command(ctx context.Context, argv ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "HOME=" + os.Getenv("HOME")}
	return cmd
}

// Output runs cmd to its end, and puts its standard error in the error.
func Output(cmd *exec.Cmd) ([]byte, error) {
	out, err := cmd.Output()
	if failed, ok := errors.AsType[*exec.ExitError](err); ok {
		err = fmt.Errorf("%s: %w: %s", strings.Join(cmd.Args, " "), err, failed.Stderr)
	}
	return out, err
}

// Run is Output for a command whose output is not needed.
func Run(cmd *exec.Cmd) error {
	_, err := Output(cmd)
	return err
}

// Start starts a program, which runs until Kill or Close.
func (g *Group) Start(spec Spec) (*Process, error) {
	cmd := Command(context.Background(), spec.Argv...)
	p := &Process{name: spec.Name, cmd: cmd, exited: make(chan struct{})}
	cmd.Env = append(cmd.Env, spec.Env...)
	cmd.Stdout = &p.output
	if spec.Watch != nil {
		cmd.Stdout = io.MultiWriter(&p.output, spec.Watch)
	}
	cmd.Stderr = cmd.Stdout
	cmd.ExtraFiles = spec.Files
	cmd.WaitDelay = time.Second
	// Its own process group keeps Ctrl-C away, so that Kill still finds the whole tree.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGTERM}
	// Standard input stays open until Wait closes it.
	if _, err := cmd.StdinPipe(); err != nil {
		return nil, err
	}
	if err := spec.Enter(cmd.Start); err != nil {
		return nil, fmt.Errorf("cannot start %s: %w", spec.Name, err)
	}
	go func() {
		defer close(p.exited)
		_ = cmd.Wait() // Await reports an early exit, with the output
	}()
	g.processes = append(g.processes, p)
	return p, nil
}

// Kill sends SIGKILL to p and its descendants, and waits for p.
func (g *Group) Kill(p *Process) {
	g.processes = slices.DeleteFunc(g.processes, func(other *Process) bool { return other == p })
	if !p.hasExited() {
		for _, process := range processTree(p.PID()) {
			_ = syscall.Kill(process.pid, syscall.SIGKILL) // it may just have ended
		}
	}
	<-p.exited
}

// Stop signals p alone, waits for it, and returns its exit code, which is -1 after a fatal signal.
func (g *Group) Stop(ctx context.Context, p *Process, signal syscall.Signal, timeout time.Duration) (int, error) {
	defer g.Kill(p)
	if err := p.cmd.Process.Signal(signal); err != nil {
		return 0, fmt.Errorf("%s had exited: %s", p.name, p.output.String())
	}
	select {
	case <-p.exited:
		return p.cmd.ProcessState.ExitCode(), nil
	case <-time.After(timeout):
		return 0, fmt.Errorf("%s still ran %v after the signal %q", p.name, timeout, signal)
	case <-ctx.Done():
		return 0, ctx.Err()
	}
}

// Check fails if a process has exited by itself.
func (g *Group) Check() error {
	for _, p := range g.processes {
		if p.hasExited() {
			return fmt.Errorf("%s exited: %s", p.name, p.output.String())
		}
	}
	return nil
}

// Close kills every process, the youngest first.
func (g *Group) Close() {
	for len(g.processes) > 0 {
		g.Kill(g.processes[len(g.processes)-1])
	}
}

// Await repeats check until it passes, timeout ends or a process exits.
func (g *Group) Await(ctx context.Context, what string, timeout time.Duration, check func() error) error {
	deadline := time.Now().Add(timeout)
	for {
		start := time.Now()
		err := check()
		if err == nil {
			return nil
		}
		if err := g.Check(); err != nil {
			return err
		}
		if start.After(deadline) {
			return fmt.Errorf("waited %v for %s: %w", timeout, what, err)
		}
		// A costly check is made seldom, to leave the cores to what it awaits.
		if err := Sleep(ctx, max(pollEvery, 4*time.Since(start))); err != nil {
			return err
		}
	}
}

// Sleep waits for d, unless ctx ends first.
func Sleep(ctx context.Context, d time.Duration) error {
	clock.Sleep(ctx, d)
	return ctx.Err()
}

// PID is the id of the program itself.
func (p *Process) PID() int { return p.cmd.Process.Pid }

func (p *Process) hasExited() bool {
	select {
	case <-p.exited:
		return true
	default:
		return false
	}
}

// tail keeps the end of a program's output.
type tail struct {
	mu   sync.Mutex
	last []byte
}

func (t *tail) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.last = append(t.last, p...)
	t.last = t.last[max(len(t.last)-tailBytes, 0):]
	return len(p), nil
}

func (t *tail) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return strings.TrimSpace(string(t.last))
}

// tick is the unit of CPU time in /proc, whatever the kernel's own clock.
const tick = 10 * time.Millisecond

type status struct {
	pid, parent int
	cpu         time.Duration
}

func readStatus(pid int) (status, bool) {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	// The program's name, in brackets, may hold spaces.
	fields := strings.Fields(string(text[bytes.LastIndexByte(text, ')')+1:]))
	const (
		parentField = 1
		userField   = 11
		systemField = 12
	)
	if err != nil || len(fields) <= systemField {
		return status{}, false
	}
	number := func(field int) int {
		n, _ := strconv.Atoi(fields[field]) // the kernel writes digits
		return n
	}
	return status{pid, number(parentField), time.Duration(number(userField)+number(systemField)) * tick}, true
}

// processTree returns the given processes and their descendants, parents first.
func processTree(roots ...int) []status {
	children := map[int][]status{}
	entries, _ := os.ReadDir("/proc") // the roots are still found without it
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			if s, alive := readStatus(pid); alive {
				children[s.parent] = append(children[s.parent], s)
			}
		}
	}
	var found []status
	for _, pid := range roots {
		if s, alive := readStatus(pid); alive {
			found = append(found, s)
		}
	}
	for i := 0; i < len(found); i++ {
		found = append(found, children[found[i].pid]...)
	}
	return found
}

// Descendants returns the ids of the processes that p has started, and theirs.
func (p *Process) Descendants() (pids []int) {
	for _, process := range processTree(p.PID()) {
		if process.pid != p.PID() {
			pids = append(pids, process.pid)
		}
	}
	return pids
}

// CPU is the user and system time so far of the group's processes and their descendants.
func (g *Group) CPU() time.Duration {
	var roots []int
	for _, p := range g.processes {
		roots = append(roots, p.PID())
	}
	return CPUOf(roots...)
}

// CPUOf is the user and system time so far of any processes and their living descendants.
func CPUOf(pids ...int) (total time.Duration) {
	for _, process := range processTree(pids...) {
		total += process.cpu
	}
	return total
}

// Memory is resident memory in KiB. Total adds mapped files to Anonymous, and Peak is the highest Total so far.
type Memory struct{ Anonymous, Total, Peak float64 }

// MemoryOf reads the resident memory of any process. It fails for one that has ended.
func MemoryOf(pid int) (Memory, error) {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid)) // its fields are found missing below
	var memory Memory
	_, anonymousErr := fmt.Sscan(Field(status, "RssAnon"), &memory.Anonymous)
	_, totalErr := fmt.Sscan(Field(status, "VmRSS"), &memory.Total)
	_, peakErr := fmt.Sscan(Field(status, "VmHWM"), &memory.Peak)
	if err := errors.Join(anonymousErr, totalErr, peakErr); err != nil {
		return memory, fmt.Errorf("cannot read the memory of process %d: %w", pid, err)
	}
	return memory, nil
}

// Field returns the first value of name in a text of "name: value" lines, or "".
func Field(text []byte, name string) string {
	for line := range strings.Lines(string(text)) {
		if key, value, _ := strings.Cut(line, ":"); strings.TrimSpace(key) == name {
			return strings.TrimSpace(value)
		}
	}
	return ""
}
