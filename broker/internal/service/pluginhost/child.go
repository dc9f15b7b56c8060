package pluginhost

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/rs/zerolog"
	"golang.org/x/time/rate"

	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/sdk/protocol"
)

const hostSocket = "host.sock"

// inherited is all that a plugin gets of the broker's environment.
var inherited = []string{"PATH", "TZ", "LANG", "SSL_CERT_FILE", "SSL_CERT_DIR"}

var handshakeLine = regexp.MustCompile(`^\d+\|(\d+)(?:\|[^|]*){1,3}`)

// child runs a plugin's program for go-plugin, which gets to see only its
// handshake line. So nothing else that a plugin prints can block or crash the library.
type child struct {
	ctx    context.Context
	path   string
	args   []string
	dir    string // private, and removed with the process
	env    []string
	output *output
	exited func(error)

	handshake *io.PipeReader
	cmd       *exec.Cmd
	reaper    sync.WaitGroup

	mu      sync.Mutex
	running bool
	stdin   io.Closer
}

func (c *child) Start(context.Context) error {
	var toGoPlugin *io.PipeWriter
	c.handshake, toGoPlugin = io.Pipe()
	started := make(chan error)
	c.reaper.Go(func() {
		// The parent-death signal follows the thread that started the child.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		defer toGoPlugin.Close()
		stdout := &lines{output: c.output, filter: c.handshakeFinder(toGoPlugin)}
		stderr := &lines{output: c.output}
		err := c.start(stdout, stderr)
		started <- err
		if err != nil {
			return
		}
		defer context.AfterFunc(c.ctx, func() { _ = toGoPlugin.Close() })()
		_ = c.cmd.Wait() // ProcessState says how it went
		c.kill()         // whatever it started
		c.mu.Lock()
		c.running = false
		c.mu.Unlock()
		stdout.flush()
		stderr.flush()
		c.exited(fmt.Errorf("its process ended: %s", c.cmd.ProcessState))
	})
	return <-started
}

func (c *child) start(stdout, stderr io.Writer) (err error) {
	env := append([]string{
		"HOME=" + c.dir, "TMPDIR=" + c.dir, protocol.HostSocketVariable + "=" + filepath.Join(c.dir, hostSocket),
	}, c.env...)
	for _, name := range inherited {
		if value, ok := os.LookupEnv(name); ok {
			env = append(env, name+"="+value)
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	// A file that was just written stays busy while another new child still has it open.
	for attempt := range 50 {
		c.cmd = &exec.Cmd{
			Path: c.path, Args: c.args, Dir: c.dir, Env: env, Stdout: stdout, Stderr: stderr,
			WaitDelay: 200 * time.Millisecond, SysProcAttr: childAttributes(),
		}
		// The pipe is never written. It closes at a stop, or when the broker dies, which tells the plugin.
		if c.stdin, err = c.cmd.StdinPipe(); err == nil {
			err = c.cmd.Start()
		}
		if !errors.Is(err, syscall.ETXTBSY) {
			break
		}
		time.Sleep(time.Duration(attempt) * time.Millisecond)
	}
	c.running = err == nil
	if pathErr, ok := errors.AsType[*os.PathError](err); ok {
		return fmt.Errorf("it is not a program that runs on this %s/%s machine: %w", runtime.GOOS, runtime.GOARCH,
			pathErr.Err)
	}
	return err
}

// handshakeFinder returns a filter that takes the first handshake line out of stdout.
func (c *child) handshakeFinder(toGoPlugin *io.PipeWriter) func(string) bool {
	found := false
	return func(line string) bool {
		if found || !handshakeLine.MatchString(line) {
			return false
		}
		match := handshakeLine.FindStringSubmatch(line)
		found = true
		switch {
		case match[1] != strconv.Itoa(protocol.Version):
			c.exited(fmt.Errorf("it was built for version %.10s of the plugin contract, and this broker speaks "+
				"version %d; get a build for that, or upgrade the older of the two", match[1], protocol.Version))
		case strings.Trim(line[len(match[0]):], "|\r ") != "": // go-plugin panics on an unexpected certificate
			c.exited(errors.New("its handshake line has more than five fields; " +
				"this broker uses neither TLS nor multiplexing with a plugin"))
		default:
			_, _ = io.WriteString(toGoPlugin, match[0]+"\n") // the start has been given up
		}
		return true
	}
}

func (c *child) askToExit() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.running {
		_ = c.stdin.Close() // it may be gone
	}
}

// kill ends the whole process group.
func (c *child) kill() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.running {
		_ = syscall.Kill(-c.cmd.Process.Pid, syscall.SIGKILL) // it may be gone
	}
}

func (c *child) pid() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.cmd == nil || c.cmd.Process == nil {
		return 0
	}
	return c.cmd.Process.Pid
}

func (c *child) Kill(context.Context) error {
	c.kill()
	return nil
}

func (c *child) Wait(context.Context) error {
	c.reaper.Wait()
	return nil
}

func (c *child) Stdout() io.ReadCloser           { return c.handshake }
func (c *child) Stderr() io.ReadCloser           { return io.NopCloser(strings.NewReader("")) }
func (c *child) Name() string                    { return c.path }
func (c *child) ID() string                      { return strconv.Itoa(c.pid()) }
func (c *child) Diagnose(context.Context) string { return "" }

// PluginToHost takes only a Unix socket: any local user could reach a TCP port.
func (c *child) PluginToHost(network, address string) (string, string, error) {
	if network != "unix" {
		return "", "", errors.New("a plugin must listen on a Unix socket, in PLUGIN_UNIX_SOCKET_DIR")
	}
	return network, address, nil
}

func (c *child) HostToPlugin(network, address string) (string, string, error) {
	return network, address, nil
}

const (
	maxLine   = 4 << 10
	keptLines = 40
	// Past these rates, lines are left out of the log, and the plugin's writes slow down.
	linesPerSecond = 50
	lineBurst      = 500
	bytesPerSecond = 8 << 20
)

// output is all that one process prints. It goes to the broker's log at a bounded rate, and its last lines are kept.
type output struct {
	lineRate, byteRate *rate.Limiter

	mu      sync.Mutex
	log     zerolog.Logger
	last    []string
	dropped int
}

func newOutput(log zerolog.Logger) *output {
	return &output{
		log: log, lineRate: rate.NewLimiter(linesPerSecond, lineBurst),
		byteRate: rate.NewLimiter(bytesPerSecond, bytesPerSecond),
	}
}

// setLog serves a new plugin, whose name is not known at first.
func (o *output) setLog(log zerolog.Logger) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.log = log
}

// lastLines is nil for a process that could not be launched, and so is nil itself.
func (pr *process) lastLines() []string {
	if pr == nil {
		return nil
	}
	pr.output.mu.Lock()
	defer pr.output.mu.Unlock()
	return slices.Clone(pr.output.last)
}

func (o *output) add(line string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.last = append(o.last[max(len(o.last)-keptLines+1, 0):], line)
	if !o.lineRate.Allow() {
		o.dropped++
		return
	}
	// A line of JSON, as slog writes it, keeps its level. Its fields stay under one
	// key, where they cannot pose as the broker's.
	fields := mcp.AsObject(mcp.Raw(line))
	level, err := zerolog.ParseLevel(strings.ToLower(fields.Text("level")))
	if err != nil || level < zerolog.DebugLevel || level > zerolog.ErrorLevel {
		level = zerolog.InfoLevel
	}
	event := o.log.WithLevel(level)
	if message := fields.Text("msg"); message != "" {
		line = message
		fields = slices.DeleteFunc(fields, func(m mcp.Member) bool {
			return m.Name == "msg" || m.Name == "level" || m.Name == "time"
		})
		if len(fields) > 0 {
			event = event.RawJSON("fields", mcp.OneLine(fields.JSON()))
		}
	}
	if o.dropped > 0 {
		event = event.Int("lines_dropped", o.dropped)
		o.dropped = 0
	}
	event.Str("says", line).Msg("plugin output")
}

// lines splits one stream of an output, and cuts each line that is too long.
type lines struct {
	output *output
	filter func(line string) bool // may take a line out, or is nil
	line   []byte
}

func (l *lines) Write(p []byte) (int, error) {
	const lineCost = 256 // a flood of empty lines is work too
	cost := len(p) + lineCost*bytes.Count(p, []byte("\n"))
	time.Sleep(l.output.byteRate.ReserveN(time.Now(), min(cost, bytesPerSecond)).Delay())
	for part := range bytes.Lines(p) {
		l.line = append(l.line, part[:min(len(part), maxLine-len(l.line))]...)
		if part[len(part)-1] == '\n' {
			l.flush()
		}
	}
	return len(p), nil
}

func (l *lines) flush() {
	line := strings.ToValidUTF8(strings.TrimSpace(string(l.line)), "\ufffd")
	l.line = l.line[:0]
	if line != "" && (l.filter == nil || !l.filter(line)) {
		l.output.add(line)
	}
}
