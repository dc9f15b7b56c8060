package testbed

import (
	"bytes"
	"cmp"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// Machine runs the real commands as one user on one host would.
type Machine struct {
	T                 *testing.T
	DataDir, StateDir string
	Env               []string
	Attributes        *syscall.SysProcAttr // of every command, such as another user

	balancer *balancer // of a Daemon that is three brokers
}

// NewMachine returns a machine with an empty home, and with these further variables.
func NewMachine(t *testing.T, env ...string) *Machine {
	Build("broker/cmd/nexusd")
	Build("agentlink/cmd/agentlink")
	home := t.TempDir()
	// The data directory is too long for a socket's address.
	m := &Machine{
		T: t, DataDir: filepath.Join(home, strings.Repeat("data", 25)), StateDir: filepath.Join(home, "state"),
	}
	m.Env = append([]string{
		"PATH=" + BinDir + ":" + os.Getenv("PATH"), "HOME=" + home, "NEXUS_DATA_DIR=" + m.DataDir,
		"AGENTLINK_STATE_DIR=" + m.StateDir,
	}, env...)
	return m
}

// Command prepares a shell script to run in Home.
func (m *Machine) Command(script string) *exec.Cmd {
	cmd := exec.Command("sh", "-c", script)
	cmd.Env = m.Env
	if i := slices.Index(m.Env, "NEXUS_DATA_DIR="+m.DataDir); i >= 0 && m.balancer != nil {
		cmd.Env = slices.Clone(m.Env)
		cmd.Env[i] = "NEXUS_DATA_DIR=" + m.balancer.nextDataDir()
	}
	cmd.Dir = m.Home()
	cmd.SysProcAttr = m.Attributes
	return cmd
}

// Sh runs a command line that must succeed, and returns its standard output.
func (m *Machine) Sh(script string) string {
	m.T.Helper()
	cmd := m.Command(script)
	stderr := &bytes.Buffer{}
	cmd.Stderr = stderr
	output, err := cmd.Output()
	if err != nil {
		m.T.Fatalf("%s: %v\n%s%s", script, err, output, stderr)
	}
	return string(output)
}

// ShFails runs a command line that must fail, and returns all its output.
func (m *Machine) ShFails(script string) string {
	m.T.Helper()
	p := m.Start(script)
	if p.ExitStatus() != 1 {
		m.T.Fatalf("%s did not exit with status 1:\n%s", script, p.Output)
	}
	return p.Output.String()
}

// Process is a running command, which is killed when the test ends.
type Process struct {
	*os.Process
	Output     *check.Transcript
	ExitStatus func() int // waits for the end

	others []*Process // that get its signals too
}

// Start starts a command line in the background.
func (m *Machine) Start(script string) *Process {
	return m.StartCommand(m.Command("exec "+script), script)
}

// StartCommand starts cmd in the background. script names its output in the log of a failed test.
func (m *Machine) StartCommand(cmd *exec.Cmd, script string) *Process {
	return m.startWithOutput(cmd, check.NewTranscript(m.T, script))
}

// startTogether starts command lines that act as one, with the first one's id and the worst exit status.
func (m *Machine) startTogether(scripts []string) *Process {
	output := check.NewTranscript(m.T, scripts[0])
	var all []*Process
	for _, script := range scripts {
		all = append(all, m.startWithOutput(m.Command("exec "+script), output))
	}
	return &Process{Process: all[0].Process, Output: output, others: all[1:], ExitStatus: func() (status int) {
		for _, p := range all {
			status = cmp.Or(status, p.ExitStatus())
		}
		return status
	}}
}

func (m *Machine) startWithOutput(cmd *exec.Cmd, output *check.Transcript) *Process {
	p := &Process{Output: output}
	cmd.Stdout = p.Output
	cmd.Stderr = p.Output
	must.Do(cmd.Start())
	exited := Async(cmd.Wait)
	p.Process = cmd.Process
	p.ExitStatus = sync.OnceValue(func() int {
		_ = check.Receive(m.T, exited) // the status says more
		return cmd.ProcessState.ExitCode()
	})
	m.T.Cleanup(func() { p.Stop(syscall.SIGKILL) })
	return p
}

// Stop sends a signal, and returns the exit status.
func (p *Process) Stop(signal syscall.Signal) int {
	for _, process := range append([]*Process{p}, p.others...) {
		_ = process.Signal(signal) // it may have ended
	}
	return p.ExitStatus()
}

// Find waits for output that matches pattern, and returns its first group.
func (p *Process) Find(t *testing.T, pattern string) string {
	t.Helper()
	expression := regexp.MustCompile(pattern)
	check.Eventually(t, "output with "+pattern, func() bool { return expression.MatchString(p.Output.String()) })
	return expression.FindStringSubmatch(p.Output.String())[1]
}

// Serve starts a broker, and returns the address that it listens on.
func (m *Machine) Serve(flags string) (*Process, string) {
	m.T.Helper()
	p := m.Start("nexusd serve " + flags)
	return p, p.Find(m.T, `"listen":"([^"]+)".*broker is ready`)
}

// Pair runs the command that "nexusd pair" prints for people.
func (m *Machine) Pair(name string) {
	m.T.Helper()
	m.Sh(regexp.MustCompile(`agentlink pair .*`).FindString(m.Sh("nexusd pair")) + " --name " + name)
}

// AwaitOnline waits until some node is online.
func (m *Machine) AwaitOnline() {
	m.T.Helper()
	check.Eventually(m.T, "a node that is online", func() bool {
		return strings.Contains(m.Sh("nexusd node list"), "online")
	})
}

// NewClient returns a client for this machine's self-signed broker.
func (m *Machine) NewClient(address, token string) Client {
	ca := must.Get(os.ReadFile(filepath.Join(m.DataDir, "tls", "ca.pem")))
	return Client{T: m.T, HTTP: NewHTTPClient(m.T, ca), URL: "https://" + address, Token: token}
}

// NewToken runs "nexusd token create" with these arguments, and returns the secret.
func (m *Machine) NewToken(arguments string) string {
	return must.Decode[struct{ Token string }](m.Sh("nexusd token create --json " + arguments)).Token
}

// Home is the user's home folder, where the commands run.
func (m *Machine) Home() string { return filepath.Dir(m.StateDir) }

// WriteFile writes a file below Home.
func (m *Machine) WriteFile(name, content string) {
	must.Do(os.WriteFile(filepath.Join(m.Home(), name), []byte(content), 0o600))
}
