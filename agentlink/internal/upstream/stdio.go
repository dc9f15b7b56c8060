package upstream

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nexusd/nexusd/agentlink/fault"
	"github.com/nexusd/nexusd/agentlink/mcp"
	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/agentlink/wire"
)

// exitPatience is how long a process has for each step of being stopped.
const exitPatience = time.Second

var errExited = errors.New("its process ended")

// process is the transport to a child's stdin and stdout.
type process struct {
	session *session
	cmd     *exec.Cmd
	stdin   io.WriteCloser
	stdout  *os.File
	stderr  *startupLog
	lines   chan []byte   // for stdin; never closed
	drained chan struct{} // closed when stdout has ended
	exited  chan struct{}
	workers sync.WaitGroup
}

func startProcess(config mcpconfig.Server, s *session) (transport, error) {
	p := &process{
		session: s, cmd: exec.Command(config.Command, config.Args...), //nolint:gosec,noctx // the owner's command; close stops it
		stderr: &startupLog{env: config.Env, copyTo: s.opts.Stderr},
		lines:  make(chan []byte, 256), drained: make(chan struct{}), exited: make(chan struct{}),
	}
	// With a pipe of our own, Wait does not cut off the process's last words.
	stdout, childStdout, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer childStdout.Close()
	p.stdout = stdout
	p.cmd.Dir, p.cmd.Env = config.Dir, childEnv(config.Env)
	p.cmd.Stdout, p.cmd.Stderr, p.cmd.WaitDelay = childStdout, p.stderr, exitPatience
	ownGroup(p.cmd)
	if p.stdin, err = p.cmd.StdinPipe(); err == nil {
		err = p.cmd.Start()
	}
	if err != nil {
		return nil, errors.Join(err, stdout.Close())
	}
	p.workers.Go(p.write)
	p.workers.Go(p.read)
	p.workers.Go(p.wait)
	return p, nil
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

func (p *process) send(ctx context.Context, message mcp.Message, _ http.Header) error {
	if message.Method == "tools/call" {
		p.stderr.stop()
	}
	select {
	case <-p.drained:
	default:
		select {
		case p.lines <- append(message.JSON(), '\n'):
			return nil
		case <-ctx.Done():
			return ctx.Err()
		case <-p.session.ctx.Done():
		}
	}
	<-p.session.ctx.Done()
	return notRunError{context.Cause(p.session.ctx)}
}

func (p *process) write() {
	out := bufio.NewWriterSize(p.stdin, 32<<10)
	for {
		select {
		case line := <-p.lines:
			_, err := out.Write(line)
			if err == nil && len(p.lines) == 0 {
				err = out.Flush()
			}
			if err != nil {
				p.endUnlessExiting("it closed its standard input")
				return
			}
		case <-p.session.ctx.Done():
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

// handle skips what is not a message, such as a banner or a debug print.
func (p *process) handle(line []byte, cut bool) {
	start := bytes.IndexByte(line, '{')
	if start < 0 {
		return
	}
	line = line[start:]
	if cut {
		p.session.settle(responseID(line), outcome{err: wire.ResultTooLarge(p.session.opts.MaxResult())})
		return
	}
	message, malformed := mcp.ParseMessage(line)
	if malformed == nil {
		p.session.receive(message)
	} else if malformed.Code == mcp.CodeParse {
		p.session.settle(responseID(line), outcome{err: errMalformed})
	}
}

var errMalformed = fault.New(fault.InvalidResult, "The call ran, but the MCP server's answer is not valid JSON-RPC.")

// endUnlessExiting lets wait give the better reason, if there is one.
func (p *process) endUnlessExiting(reason string) {
	if !within(p.exited, exitPatience) {
		p.session.end(errors.New(reason))
	}
}

func (p *process) wait() {
	_ = p.cmd.Wait() // ProcessState says how it went
	signalGroup(p.cmd, true)
	close(p.exited)
	within(p.drained, exitPatience)
	_ = p.stdout.Close()
	p.session.end(fmt.Errorf("%w: %s", errExited, p.cmd.ProcessState))
}

func within(done <-chan struct{}, patience time.Duration) bool {
	select {
	case <-done:
		return true
	case <-time.After(patience):
		return false
	}
}

func (p *process) listen(context.Context) error { return errNoStream }

func (p *process) startupOutput() string { return p.stderr.text() }

func (p *process) close() {
	_ = p.stdin.Close()
	for _, force := range []bool{false, true} {
		if !within(p.exited, exitPatience) {
			signalGroup(p.cmd, force)
		}
	}
	p.workers.Wait()
}
