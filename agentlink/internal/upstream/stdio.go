package upstream

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/agentlink/internal/child"
	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// exitTimeout is how long a process has for each step of being stopped.
const exitTimeout = time.Second

var errExited = errors.New("its process ended")

// process is the transport to a child's stdin and stdout.
type process struct {
	session *session
	cmd     *exec.Cmd
	group   *child.Group
	stdin   io.WriteCloser
	stdout  *os.File
	stderr  *startupLog
	input   inputQueue
	drained chan struct{} // closed when stdout has ended
	exited  chan struct{}
	// lastAnswer is what we last answered to a request of the server's.
	lastAnswer atomic.Pointer[[]byte]
	workers    sync.WaitGroup
}

func startProcess(config mcpconfig.Server, s *session) (transport, error) {
	cmd, err := command(config)
	if err != nil {
		return nil, err
	}
	p := &process{
		session: s, cmd: cmd,
		stderr: &startupLog{env: config.Env, copyTo: s.opts.Stderr},
		input:  inputQueue{filled: make(chan struct{}, 1)}, drained: make(chan struct{}), exited: make(chan struct{}),
	}
	// With a pipe of our own, Wait does not cut off the process's final output.
	stdout, childStdout, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer childStdout.Close()
	p.stdout = stdout
	cmd.Stdout = childStdout
	cmd.Stderr = p.stderr
	cmd.WaitDelay = exitTimeout
	if p.stdin, err = p.cmd.StdinPipe(); err == nil {
		p.group, err = child.Start(p.cmd)
	}
	if err != nil {
		return nil, errors.Join(err, stdout.Close())
	}
	p.workers.Go(p.write)
	p.workers.Go(p.read)
	p.workers.Go(p.wait)
	return p, nil
}

func (p *process) send(_ context.Context, credential string, message mcp.Message, _ http.Header) error {
	switch {
	case message.Method == mcp.CallTool || mcp.IsRelayed(message.Method) || message.Method == "resources/subscribe":
		p.stderr.stop()
	case message.Method == "":
		p.lastAnswer.Store(new(message.JSON()))
	}
	line := queuedLine{text: append(message.JSON(), '\n')}
	if message.IsRequest() {
		line.request = message.ID
	}
	select {
	case <-p.drained:
		<-p.session.ctx.Done()
	case <-p.session.ctx.Done():
	default:
		return p.input.push(credential, line)
	}
	return notRunError{context.Cause(p.session.ctx)}
}

func (p *process) retract(credential string, id mcp.Raw) bool { return p.input.remove(credential, id) }

func (p *process) write() {
	out := bufio.NewWriterSize(p.stdin, 32<<10)
	for {
		select {
		case <-p.input.filled:
		case <-p.session.ctx.Done():
			return
		}
		var err error
		for line := p.input.pop(); line != nil && err == nil; line = p.input.pop() {
			_, err = out.Write(line)
		}
		if out.Flush() != nil { // it repeats a write's failure
			p.endUnlessExiting("it closed its standard input")
			return
		}
	}
}

func (p *process) read() {
	in := bufio.NewReaderSize(p.stdout, 64<<10)
	for {
		line, cut, err := readLine(in, p.session.lineLimit)
		p.handle(line, cut)
		if err != nil {
			close(p.drained)
			p.endUnlessExiting("it closed its standard output")
			return
		}
	}
}

// handle skips what is not a message, such as a banner or a debug print. A print
// without a line break puts its text before the next message.
func (p *process) handle(line []byte, cut bool) {
	if message, malformed := mcp.ParseMessage(line); malformed == nil && !cut {
		p.session.receive(message, nil)
		return
	}
	var brokenID string
	for rest, tries := line, 0; tries < maxStarts; rest, tries = rest[1:], tries+1 {
		start := objectStart.FindIndex(rest)
		if start == nil {
			break
		}
		rest = rest[start[0]:]
		if !cut {
			if message, malformed := mcp.ParseMessage(rest); malformed == nil {
				// unless it prints what we sent
				if own := p.lastAnswer.Load(); own == nil || !bytes.Equal(*own, message.JSON()) {
					p.session.receive(message, nil)
				}
				return
			}
		}
		// After other text, a broken answer may be only a log of it.
		if cut || len(rest) == len(line) {
			brokenID = cmp.Or(brokenID, responseID(rest))
		}
	}
	failure := outcome{err: errMalformed}
	if cut {
		failure.err = wire.ResultTooLarge(p.session.opts.MaxResult())
	}
	p.session.complete(brokenID, failure)
}

// maxStarts bounds the offsets in one line at which a message is looked for.
const maxStarts = 16

var objectStart = regexp.MustCompile(`\{\s*"(?:jsonrpc|id|result|error|method|params)"`)

var errMalformed = fault.New(fault.InvalidResult, "The call ran, but the MCP server's answer is not valid JSON-RPC.")

// endUnlessExiting lets wait give the better reason, if there is one.
func (p *process) endUnlessExiting(reason string) {
	if !closesWithin(p.exited, exitTimeout) {
		p.session.end(errors.New(reason))
	}
}

func (p *process) wait() {
	_ = p.cmd.Wait() // ProcessState says how it went
	p.group.Kill()
	close(p.exited)
	closesWithin(p.drained, exitTimeout)
	_ = p.stdout.Close()
	p.session.end(fmt.Errorf("%w: %s", errExited, p.cmd.ProcessState))
}

func closesWithin(done <-chan struct{}, timeout time.Duration) bool {
	select {
	case <-done:
		return true
	case <-time.After(timeout):
		return false
	}
}

func (p *process) startupOutput() string { return p.stderr.text() }

func (p *process) close() {
	_ = p.stdin.Close()
	for _, stop := range []func(){p.group.Interrupt, p.group.Kill} {
		if !closesWithin(p.exited, exitTimeout) {
			stop()
		}
	}
	p.workers.Wait()
}

const (
	startupLogSize = 2 << 10
	// Shorter values, such as "1" or "true", are no secrets and would mask ordinary text.
	minSecretLength = 6
)

// startupLog keeps the end of a child's stderr, to explain a failed start. It
// stops at the first call, after which a server may print tool arguments.
type startupLog struct {
	env    map[string]string
	copyTo io.Writer

	mu      sync.Mutex
	tail    []byte
	stopped bool
}

func (l *startupLog) Write(p []byte) (int, error) {
	if l.copyTo != nil {
		_, _ = l.copyTo.Write(p) // a failure of our stderr must not reach the child
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.stopped {
		l.tail = append(l.tail, p...)
		// More than is shown, so that a secret at the cut is still recognised.
		l.tail = l.tail[max(len(l.tail)-8*startupLogSize, 0):]
	}
	return len(p), nil
}

func (l *startupLog) stop() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.tail = nil
	l.stopped = true
}

// text leaves out the values of the server's configured variables.
func (l *startupLog) text() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	text := string(l.tail)
	for name, value := range l.env {
		if len(value) >= minSecretLength {
			text = strings.ReplaceAll(text, value, "$"+name)
		}
	}
	return strings.TrimSpace(text[max(len(text)-startupLogSize, 0):])
}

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
	if info, err := os.Stat(config.Dir); config.Dir != "" && (err != nil || !info.IsDir()) {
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
