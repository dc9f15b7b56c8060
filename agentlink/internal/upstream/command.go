package upstream

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/internal/home"
)

// Check says why a server could not be started, as far as that shows without trying.
func Check(config mcpconfig.Server) error {
	problem := cmp.Or(config.Problem, config.Isolation.Check())
	if problem != nil || config.Command == "" {
		return problem
	}
	cmd, err := command(config)
	if err == nil {
		_, err = exec.LookPath(cmd.Path)
	}
	return err
}

// command finds the server's program as its own environment would.
func command(config mcpconfig.Server) (*exec.Cmd, error) {
	if info, err := os.Stat(config.Dir); config.Dir != "" && os.IsPermission(err) {
		return nil, fmt.Errorf(`its "cwd": %w`, home.ExplainDenial(err))
	} else if config.Dir != "" && (err != nil || !info.IsDir()) {
		return nil, fmt.Errorf(`its "cwd", %s, is not a folder`, config.Dir)
	}
	program := config.Command
	if filepath.Base(program) == program {
		for _, dir := range filepath.SplitList(ownPath(config.Env)) {
			if found, err := exec.LookPath(filepath.Join(dir, config.Command)); err == nil && filepath.IsAbs(found) {
				program = found
				break
			}
		}
	} else if !filepath.IsAbs(program) && config.Dir != "" {
		program = filepath.Join(config.Dir, program)
	}
	// What follows a space may be a key, so it is not repeated.
	if _, err := exec.LookPath(program); err != nil && strings.Contains(config.Command, " ") {
		return nil, fmt.Errorf(
			`no program is named "%s ..."; "command" holds only the program, and the rest goes in "args"`,
			strings.Fields(config.Command + " _")[0])
	}
	cmd := exec.Command(program, config.Args...) //nolint:gosec // the owner's command
	cmd.Dir = config.Dir
	cmd.Env = childEnv(config.Env)
	return cmd, nil
}

// isText tells a script from a program for another system.
func isText(path string) bool {
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	head, err := io.ReadAll(io.LimitReader(file, 128))
	return err == nil && !slices.Contains(head, 0)
}

// ownPath is the server's PATH, if it has one. Windows spells it Path.
func ownPath(env map[string]string) string {
	for name, value := range env {
		if name == "PATH" || runtime.GOOS == "windows" && strings.EqualFold(name, "PATH") {
			return value
		}
	}
	return ""
}

// childEnv is our environment, less the variables of agentlink and nexusd.
func childEnv(extra map[string]string) []string {
	env := slices.DeleteFunc(os.Environ(), func(variable string) bool {
		variable = strings.ToUpper(variable)
		return strings.HasPrefix(variable, "AGENTLINK_") || strings.HasPrefix(variable, "NEXUS_")
	})
	for name, value := range extra {
		env = append(env, name+"="+value)
	}
	return env
}
