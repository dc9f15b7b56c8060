package e2e

import (
	"bytes"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
)

const moduleRoot = "../../.."

var binDir string

// built compiles the real commands, once.
var built = sync.OnceFunc(func() {
	commands := []string{
		"./broker/cmd/nexusd", "./agentlink/cmd/agentlink", "./broker/internal/e2e/fixture/fixture-plugin",
		"./examples/embedded-node",
	}
	// Reading their source makes go test's cache notice a change to it.
	for _, tree := range append(commands, "agentlink", "plugins", "sdk") {
		filesWith(filepath.Join(moduleRoot, tree), "")
	}
	build := exec.Command("go", append([]string{"build", "-o", binDir}, commands...)...)
	build.Dir, build.Env = moduleRoot, append(os.Environ(), "CGO_ENABLED=0")
	if output, err := build.CombinedOutput(); err != nil {
		panic(fmt.Sprintf("%v: %s", err, output))
	}
})

// machine runs the commands as one user on one host would.
type machine struct {
	t                 *testing.T
	dataDir, stateDir string
	env               []string
	credential        *syscall.Credential // of another user than ours
}

func newMachine(t *testing.T, env ...string) *machine {
	built()
	home := t.TempDir()
	// The data directory is too long for a socket's address.
	m := &machine{
		t: t, dataDir: filepath.Join(home, strings.Repeat("data", 25)), stateDir: filepath.Join(home, "state"),
	}
	m.env = append([]string{
		"PATH=" + binDir + ":" + os.Getenv("PATH"), "HOME=" + home, "NEXUS_DATA_DIR=" + m.dataDir,
		"AGENTLINK_STATE_DIR=" + m.stateDir,
	}, env...)
	return m
}

func (m *machine) command(script string) *exec.Cmd {
	cmd := exec.Command("sh", "-c", script)
	cmd.Env, cmd.Dir = m.env, filepath.Dir(m.stateDir)
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: m.credential}
	return cmd
}

// sh runs a command line that must succeed, and returns its standard output.
func (m *machine) sh(script string) string {
	m.t.Helper()
	cmd, stderr := m.command(script), &bytes.Buffer{}
	cmd.Stderr = stderr
	output, err := cmd.Output()
	if err != nil {
		m.t.Fatalf("%s: %v\n%s%s", script, err, output, stderr)
	}
	return string(output)
}

// refused runs a command line that must fail, and returns all its output.
func (m *machine) refused(script string) string {
	m.t.Helper()
	p := m.start(script)
	if p.wait() != 1 {
		m.t.Fatalf("%s did not exit with status 1:\n%s", script, p.output)
	}
	return p.output.String()
}

type process struct {
	*os.Process
	output *transcript
	wait   func() int
}

func (m *machine) start(script string) *process { return m.launch(m.command("exec "+script), script) }

func (m *machine) launch(cmd *exec.Cmd, script string) *process {
	p := &process{output: newTranscript(m.t, script)}
	cmd.Stdout, cmd.Stderr = p.output, p.output
	must(cmd.Start())
	exited := async(cmd.Wait)
	p.Process, p.wait = cmd.Process, sync.OnceValue(func() int {
		_ = receive(m.t, exited) // the status says more
		return cmd.ProcessState.ExitCode()
	})
	m.t.Cleanup(func() { p.end(syscall.SIGKILL) })
	return p
}

func (p *process) end(signal syscall.Signal) int {
	_ = p.Signal(signal) // it may have ended
	return p.wait()
}

func (p *process) find(t *testing.T, pattern string) string {
	t.Helper()
	expression := regexp.MustCompile(pattern)
	eventually(t, "output with "+pattern, func() bool { return expression.MatchString(p.output.String()) })
	return expression.FindStringSubmatch(p.output.String())[1]
}

// serve starts a broker, and returns the address that it listens on.
func (m *machine) serve(flags string) (*process, string) {
	m.t.Helper()
	p := m.start("nexusd serve " + flags)
	return p, p.find(m.t, `"listen":"([^"]+)".*broker is ready`)
}

// pair runs the command that "nexusd pair" prints for people.
func (m *machine) pair(name string) {
	m.t.Helper()
	m.sh(regexp.MustCompile(`agentlink pair .*`).FindString(m.sh("nexusd pair")) + " --name " + name)
}

func (m *machine) awaitOnline() {
	m.t.Helper()
	eventually(m.t, "a node that is online", func() bool {
		return strings.Contains(m.sh("nexusd node list"), "online")
	})
}

func (m *machine) client(address, token string) client {
	return client{
		m.t, newHTTPClient(m.t, value(os.ReadFile(filepath.Join(m.dataDir, "tls", "ca.pem")))), "https://" + address,
		token,
	}
}

func (m *machine) newToken(arguments string) string {
	return decode[struct{ Token string }](m.sh("nexusd token create --json " + arguments)).Token
}

// serverCommand starts the official SDK's server.
func serverCommand() string {
	return fmt.Sprintf("env %s=sdk GORACE=atexit_sleep_ms=0 %q", roleVariable, value(os.Executable()))
}

var ports struct {
	sync.Mutex
	given []int
}

// freePort is for a port that must be known before its listener exists. It lies
// below the range from which the system hands ports to the other tests.
func freePort() int {
	ports.Lock()
	defer ports.Unlock()
	for port := 20_000 + os.Getpid()%10_000; ; port++ {
		if listener, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", port)); err == nil {
			must(listener.Close())
			if !slices.Contains(ports.given, port) {
				ports.given = append(ports.given, port)
				return port
			}
		}
	}
}
