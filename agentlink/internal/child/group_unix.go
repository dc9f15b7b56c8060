//go:build unix

package child

import (
	"os/exec"
	"syscall"
)

// Group is a process and all that it starts.
type Group struct{ id int }

// Start starts cmd in a group of its own.
func Start(cmd *exec.Cmd) (*Group, error) {
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	return &Group{cmd.Process.Pid}, nil
}

// Interrupt asks the group to end. It may be gone.
func (g *Group) Interrupt() { _ = syscall.Kill(-g.id, syscall.SIGTERM) }

// Kill ends what is left of the group. It must be called at least once.
func (g *Group) Kill() { _ = syscall.Kill(-g.id, syscall.SIGKILL) }
