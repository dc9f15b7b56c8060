package pluginhost

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	goplugin "github.com/hashicorp/go-plugin"
	"github.com/hashicorp/go-plugin/runner"
	"github.com/rs/zerolog"
	"google.golang.org/grpc"
	"google.golang.org/grpc/health/grpc_health_v1"

	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/sdk/protocol"
)

const (
	// migrationTimeout bounds a Start that migrates; health checks go on meanwhile.
	migrationTimeout = time.Hour
	// exitTimeout is how long a process has to end when asked.
	exitTimeout = 2 * time.Second
	// requestTimeout is how long a request to a route may go on once its process
	// is to stop. Unlike a call it may be a long-poll, which would never end by itself.
	requestTimeout = 5 * time.Second
	// idlePoll is between two looks at a process that is finishing its work.
	idlePoll = 5 * time.Millisecond
)

// workKind is a kind of work that a process has open.
type workKind int

const (
	callWork workKind = iota
	requestWork
)

var errStopped = errors.New("it was stopped")

// process is one run of a plugin's program.
type process struct {
	host      *Host
	program   program
	startedAt time.Time
	output    *output
	child     *child
	client    *goplugin.Client
	conn      *grpc.ClientConn
	// instance is set by start, before the process takes calls.
	instance *hostcore.Instance

	ctx            context.Context // ends when the process has to, with the reason
	end            context.CancelCauseFunc
	requests       context.Context // ends the requests to its routes
	cancelRequests context.CancelFunc
	workers        sync.WaitGroup
	gone           chan struct{}   // closed when nothing of it is left
	open           [2]atomic.Int32 // by workKind
}

// launch starts a program and asks what it is. A process that comes with an error is gone.
func (h *Host) launch(ctx context.Context, prog program, out *output) (*process, *hostcore.Declaration, error) {
	log := out.log
	path, args, err := h.commandOf(prog)
	if err != nil {
		return nil, nil, err
	}
	sockets, err := h.socketDir()
	if err != nil {
		return nil, nil, err
	}
	pr := &process{host: h, program: prog, startedAt: time.Now(), output: out, gone: make(chan struct{})}
	pr.ctx, pr.end = context.WithCancelCause(h.ctx)
	pr.requests, pr.cancelRequests = context.WithCancel(context.Background())
	pr.child = &child{ctx: pr.ctx, path: path, args: args, output: pr.output, exited: pr.end}
	pr.client = goplugin.NewClient(&goplugin.ClientConfig{
		HandshakeConfig:  protocol.Handshake(),
		Plugins:          goplugin.PluginSet{protocol.Name: &protocol.GoPlugin{}},
		AllowedProtocols: []goplugin.Protocol{goplugin.ProtocolGRPC},
		RunnerFunc: func(_ hclog.Logger, cmd *exec.Cmd, dir string) (runner.Runner, error) {
			pr.child.dir = dir
			pr.child.env = cmd.Env
			return pr.child, nil
		},
		SkipHostEnv:      true,
		StartTimeout:     2 * h.opts.Timeout, // our own deadline comes first, and says more
		UnixSocketConfig: &goplugin.UnixSocketConfig{TempDir: sockets},
		GRPCDialOptions:  protocol.DialOptions(int(h.opts.MaxResult) + 1<<20),
		SyncStdout:       &lines{output: pr.output},
		SyncStderr:       &lines{output: pr.output},
		// At any other level go-plugin parses log lines, and one can make it panic.
		Logger: hclog.New(&hclog.LoggerOptions{Level: hclog.Off}),
	})

	ctx, cancel := context.WithTimeoutCause(ctx, h.opts.Timeout,
		fmt.Errorf("it was not ready within %v", h.opts.Timeout))
	defer cancel()
	defer context.AfterFunc(ctx, func() { pr.end(context.Cause(ctx)) })()
	var declaration *hostcore.Declaration
	err = fault.Contain(log.WithContext(ctx), func() error {
		session, err := pr.client.Client()
		if err != nil {
			return err
		}
		pr.conn = session.(*goplugin.GRPCClient).Conn
		declaration, err = hostcore.Describe(pr.ctx, pr.conn)
		return err
	})
	h.processes.Go(pr.reap)
	if err != nil {
		return pr, nil, pr.fail(err)
	}
	pr.workers.Go(pr.checkHealth)
	return pr, declaration, nil
}

// fail ends the process, and returns the most telling cause. A lost connection says less than the exit that follows it.
func (pr *process) fail(err error) error {
	if fault.Is(err, fault.OutcomeUnknown) {
		clock.Sleep(pr.ctx, exitTimeout)
	}
	pr.end(err)
	<-pr.gone
	return context.Cause(pr.ctx)
}

// start binds the process to its plugin and has it get ready. commit is that of Instance.Start.
func (pr *process) start(ctx context.Context, p *plugin, d *hostcore.Declaration, commit hostcore.Updater) error {
	migrating, err := p.state.NeedsMigration(d.GetStorageFormat())
	if err := cmp.Or(err, os.MkdirAll(p.state.CacheDir, 0o700)); err != nil {
		return pr.fail(err)
	}
	timeout := 3 * pr.host.opts.Timeout
	if migrating {
		timeout = migrationTimeout
	}
	return pr.bind(ctx, p, d, timeout, func(ctx context.Context) error { return pr.instance.Start(ctx, commit) })
}

// join is start for a guard process, which migrates nothing.
func (pr *process) join(ctx context.Context, p *plugin, d *hostcore.Declaration) error {
	cache := filepath.Join(pr.child.dir, "cache")
	if err := os.Mkdir(cache, 0o700); err != nil {
		return pr.fail(err)
	}
	return pr.bind(ctx, p, d, 3*pr.host.opts.Timeout, func(ctx context.Context) error {
		return pr.instance.Join(ctx, cache)
	})
}

func (pr *process) bind(
	ctx context.Context, p *plugin, d *hostcore.Declaration, timeout time.Duration, start func(context.Context) error,
) error {
	listener, err := net.Listen("unix", filepath.Join(pr.child.dir, hostSocket))
	if err != nil {
		return pr.fail(err)
	}
	pr.instance = hostcore.NewInstance(p.state, d, pr.conn)
	server := pr.instance.NewHostServer(pr.host.opts.Requests.Bytes, containPanics(p.log))
	pr.host.processes.Go(func() { _ = server.Serve(listener) }) // it ends with Stop
	pr.host.processes.Go(func() {
		<-pr.gone
		server.Stop()
	})

	ctx, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("its Start did not return within %v", timeout))
	defer cancel()
	if err := start(ctx); err != nil {
		return pr.fail(err)
	}
	return nil
}

// watch runs the plugin's background work and delivers its events, until ctx ends or the process is gone.
// That work ends as soon as the broker begins to stop, which tells the plugin to answer its long-polls.
func (pr *process) watch(ctx context.Context, log zerolog.Logger) error {
	var delivering sync.WaitGroup
	defer delivering.Wait()
	running, stop := context.WithCancel(ctx)
	defer stop()
	defer context.AfterFunc(pr.host.longRequests, stop)()
	delivering.Go(func() {
		pr.instance.DeliverEvents(running, func(err error) { log.Warn().Err(err).Msg("plugin did not take an event") })
	})
	if err := pr.instance.Run(running); err != nil && running.Err() == nil {
		return pr.fail(fmt.Errorf("its background work failed: %w", err))
	}
	select {
	case <-pr.gone:
		return context.Cause(pr.ctx)
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (pr *process) checkHealth() {
	timeout := pr.host.opts.Timeout
	for health := grpc_health_v1.NewHealthClient(pr.conn); clock.Sleep(pr.ctx, timeout/5); {
		ctx, cancel := context.WithTimeout(pr.ctx, timeout)
		_, err := health.Check(ctx, &grpc_health_v1.HealthCheckRequest{Service: goplugin.GRPCServiceName},
			grpc.WaitForReady(true))
		cancel()
		if err != nil && clock.Sleep(pr.ctx, timeout/5) {
			pr.end(fmt.Errorf("it answered no health check for %v, and was killed", timeout))
		}
	}
}

// reap waits until the process has to end, and then stops it.
func (pr *process) reap() {
	defer close(pr.gone)
	defer pr.cancelRequests()
	select {
	case <-pr.ctx.Done():
	case <-pr.host.longRequests.Done():
		if clock.Sleep(pr.ctx, requestTimeout) {
			pr.cancelRequests()
		}
	}
	<-pr.ctx.Done()
	// go-plugin's Kill asks first, and would wait for ever for a frozen process.
	timeout := exitTimeout
	if cause := context.Cause(pr.ctx); !errors.Is(cause, errStopped) && !errors.Is(cause, context.Canceled) {
		timeout = 0
	}
	timer := time.AfterFunc(timeout, pr.child.kill)
	defer timer.Stop()
	pr.child.askToExit()
	pr.client.Kill()
	pr.child.reaper.Wait()
	_ = os.RemoveAll(pr.child.dir) // the next start sweeps what is left
	pr.workers.Wait()
}

func (pr *process) stopAndWait() {
	pr.end(errStopped)
	<-pr.gone
}

func (pr *process) take(kind workKind) turn {
	pr.open[kind].Add(1)
	return turn{instance: pr.instance, requests: pr.requests, process: pr, kind: kind}
}

// awaitIdle waits until the process has no work of this kind open, and reports whether it came to that.
func (pr *process) awaitIdle(ctx context.Context, kind workKind) bool {
	for pr.open[kind].Load() > 0 && pr.ctx.Err() == nil {
		if !clock.Sleep(ctx, idlePoll) {
			return false
		}
	}
	return true
}

// finishRequests gives the requests to its routes a while, and then ends them.
func (pr *process) finishRequests() {
	ctx, cancel := context.WithTimeout(pr.ctx, requestTimeout)
	defer cancel()
	pr.awaitIdle(ctx, requestWork)
	pr.cancelRequests()
}

// drain lets a process that takes no more calls finish those that it has.
func (pr *process) drain() {
	pr.finishRequests()
	pr.awaitIdle(pr.ctx, callWork)
	pr.stopAndWait()
}
