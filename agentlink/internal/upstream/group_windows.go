package upstream

import "os/exec"

func ownGroup(*exec.Cmd) {}

// signalGroup ends the process itself. What it started ends when stdin closes.
func signalGroup(cmd *exec.Cmd, _ bool) { _ = cmd.Process.Kill() }
