package pluginhost

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/nexusd/nexusd/internal/lazyregexp"
	"github.com/nexusd/nexusd/sdk/protocol"
)

const hostSocket = "host.sock"

// inherited is all that a plugin gets of the broker's environment.
var inherited = []string{"PATH", "TZ", "LANG", "SSL_CERT_FILE", "SSL_CERT_DIR"}

var handshakeLine = lazyregexp.New(`^\d+\|(\d+)(?:\|[^|]*){1,3}`)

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
		_ = killGroup(c.cmd.Process) // it may be gone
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
