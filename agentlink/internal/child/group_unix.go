//go:build unix

package child

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"sync"
	"syscall"
)

const shell = "/bin/sh"

// watchdogScript outlives agentlink, however that ends, and then ends the server. It reads the group's id, and waits
// for a second line, which means "kill now", or for the end of its input, which means that agentlink has died.
// On Linux it also finds a server that has left its group, by the standard input that it has as descriptor 3.
const watchdogScript = `trap '' HUP INT QUIT TERM
read -r group || exit 0
signal() {
	kill -s "$1" -- "-$group"
	for dir in /proc/[0-9]*; do
		[ "$dir/fd/0" -ef /proc/self/fd/3 ] && kill -s "$1" "${dir#/proc/}"
	done
}
read -r _ || { signal TERM; sleep 1; }
signal KILL`

// Group is a process and all that it starts.
type Group struct {
	id       int
	watchdog *exec.Cmd // nil without a shell, as in a minimal container, whose processes end together anyway
	orders   io.WriteCloser
	killed   sync.Once
}

// Start starts cmd in a group of its own. Its Stdin must be a pipe.
func Start(cmd *exec.Cmd) (*Group, error) {
	g := &Group{}
	if err := g.startWatchdog(cmd.Stdin.(*os.File)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		cmd.Err = fmt.Errorf("cannot start its watchdog: %w", err) // Start reports it, and closes the pipes
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if err := cmd.Start(); err != nil {
		g.stopWatchdog("")
		return nil, err
	}
	g.id = cmd.Process.Pid
	if g.watchdog != nil {
		fmt.Fprintln(g.orders, g.id)
	}
	return g, nil
}

func (g *Group) startWatchdog(serverInput *os.File) (err error) {
	cmd := exec.Command(shell, "-c", watchdogScript, "agentlink-watchdog")
	cmd.Dir = "/"
	cmd.Env = []string{"PATH=/usr/bin:/bin:" + os.Getenv("PATH")}
	cmd.ExtraFiles = []*os.File{serverInput}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true} // a signal to agentlink's group must miss it
	if g.orders, err = cmd.StdinPipe(); err == nil {
		err = cmd.Start()
	}
	if err == nil {
		g.watchdog = cmd
	}
	return err
}

func (g *Group) stopWatchdog(order string) {
	if g.watchdog != nil {
		_, _ = io.WriteString(g.orders, order) // someone may have killed it
		_ = g.orders.Close()
		_ = g.watchdog.Wait() // its status is that of its last test
	}
}

// Interrupt asks the group to end. It may be gone.
func (g *Group) Interrupt() { _ = syscall.Kill(-g.id, syscall.SIGTERM) }

// Kill ends what is left of the group. It must be called at least once.
func (g *Group) Kill() {
	g.killed.Do(func() {
		_ = syscall.Kill(-g.id, syscall.SIGKILL)
		g.stopWatchdog("kill\n")
	})
}
