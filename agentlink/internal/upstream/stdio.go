package upstream

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"net/http"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/nexusd/nexusd/agentlink/internal/child"
	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/home"
	"github.com/nexusd/nexusd/internal/lazyregexp"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// exitTimeout is how long a process has for each step of being stopped.
const exitTimeout = time.Second

// exitError is the end of a process that nobody asked to stop.
type exitError struct{ state *os.ProcessState }

func (e exitError) Error() string { return "its process ended: " + e.state.String() }

// process is the transport to a child's stdin and stdout.
type process struct {
	session *session
	cmd     *exec.Cmd
	group   *child.Group
	stdin   io.WriteCloser
	stdout  *os.File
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
	p, err := startCommand(cmd, s)
	// Shells and Node.js give a script without a "#!" line to sh.
	if errors.Is(err, syscall.ENOEXEC) && isText(cmd.Path) {
		script := exec.Command("/bin/sh", append([]string{cmd.Path}, config.Args...)...) //nolint:gosec // the owner's
		script.Dir, script.Env = cmd.Dir, cmd.Env
		return startCommand(script, s)
	}
	return p, err
}

func startCommand(cmd *exec.Cmd, s *session) (transport, error) {
	p := &process{
		session: s, cmd: cmd,
		input: inputQueue{filled: make(chan struct{}, 1)}, drained: make(chan struct{}), exited: make(chan struct{}),
	}
	// With a pipe of our own, Wait does not cut off the process's final output.
	stdout, childStdout, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer childStdout.Close()
	p.stdout = stdout
	cmd.Stdout = childStdout
	cmd.Stderr = stderrWriter{s.opts.history, s.opts.Stderr}
	cmd.WaitDelay = exitTimeout
	if p.stdin, err = p.cmd.StdinPipe(); err == nil {
		p.group, err = child.Start(p.cmd)
	}
	if err != nil {
		return nil, errors.Join(home.ExplainDenial(err), stdout.Close())
	}
	p.workers.Go(p.write)
	p.workers.Go(p.read)
	p.workers.Go(p.wait)
	return p, nil
}

func (p *process) send(_ context.Context, credential string, message mcp.Message, _ http.Header) error {
	if message.Method == "" {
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
		p.session.receive(message, 0)
		return
	}
	var brokenID int64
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
					p.session.receive(message, 0)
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

var objectStart = lazyregexp.New(`\{\s*"(?:jsonrpc|id|result|error|method|params)"`)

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
	p.session.end(exitError{p.cmd.ProcessState})
}

func closesWithin(done <-chan struct{}, timeout time.Duration) bool {
	select {
	case <-done:
		return true
	case <-time.After(timeout):
		return false
	}
}

func (p *process) close() {
	_ = p.stdin.Close()
	for _, stop := range []func(){p.group.Interrupt, p.group.Kill} {
		if !closesWithin(p.exited, exitTimeout) {
			stop()
		}
	}
	p.workers.Wait()
}

// stderrWriter never fails, since a failure of our own stderr must not reach the child.
type stderrWriter struct {
	history *History
	copyTo  io.Writer // may be nil
}

func (w stderrWriter) Write(p []byte) (int, error) {
	if w.copyTo != nil {
		_, _ = w.copyTo.Write(p)
	}
	return w.history.Write(p)
}
