//go:build linux

package proc

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"
)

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
		roots = append(roots, p.cmd.Process.Pid)
	}
	var total time.Duration
	for _, process := range processTree(roots...) {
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
