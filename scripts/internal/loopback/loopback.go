// Package loopback runs a real broker with its defaults, and one real node, on loopback.
// It finds the programs, and keeps their data, in the folder of script.Path.
package loopback

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/testservers"
	"github.com/nexusd/nexusd/scripts/internal/script"
)

// Stack owns the broker, the node and whatever else it launches. Its zero value is ready for use.
type Stack struct {
	// Endpoint is the broker's URL, once Start has returned.
	Endpoint string
	// Cluster has Start put three brokers on PostgreSQL behind HAProxy.
	Cluster bool

	servers   []io.Closer
	node      string
	processes []*exec.Cmd
}

// Start starts the broker, pairs a node, and runs agentlink with servers as the mcpServers of its config file,
// and with any further flags.
func (s *Stack) Start(ctx context.Context, node string, servers any, flags ...string) error {
	if err := s.Configure(servers); err != nil {
		return err
	}
	if err := s.startBrokers(ctx); err != nil {
		return err
	}
	var pairing struct{ Endpoint, Code string }
	if err := Await(ctx, func() error { return s.Manage(ctx, &pairing, "pair") }); err != nil {
		return err
	}
	s.Endpoint, s.node = pairing.Endpoint, node
	pair := s.Command(ctx, "agentlink", "pair", "--name", node, "--endpoint", s.Endpoint, "--code", pairing.Code)
	if output, err := pair.CombinedOutput(); err != nil {
		return fmt.Errorf("agentlink pair: %w: %s", err, output)
	}
	return s.Launch(ctx, "agentlink", append([]string{"run", "--mcp-config", script.Path("mcp.json")}, flags...)...)
}

func (s *Stack) startBrokers(ctx context.Context) error {
	if !s.Cluster {
		return s.Launch(ctx, "nexusd", "serve", "--listen", "127.0.0.1:0")
	}
	database, err := testservers.StartPostgres(testservers.PostgresOptions{})
	if err != nil {
		return err
	}
	s.servers = append(s.servers, database)
	address := func() string { return fmt.Sprint("127.0.0.1:", testservers.FreePort()) }
	brokers := []string{address(), address(), address()}
	balancer, err := testservers.StartHAProxy(testservers.HAProxyOptions{Brokers: brokers})
	if err != nil {
		return err
	}
	s.servers = append(s.servers, balancer)
	for i, name := range []string{"broker", "broker-2", "broker-3"} {
		err := s.Launch(ctx, "nexusd", "serve", "--data-dir", script.Path(name), "--listen", brokers[i],
			"--public-url", balancer.URL, "--trusted-proxies", "127.0.0.1", "--database-url", database.URL,
			"--peer-url", "https://"+address(), "--sealing-key-file", script.Path("sealing.key"))
		if err != nil {
			return err
		}
	}
	return balancer.AwaitReady(len(brokers))
}

// RestartBroker ends the broker with a signal, and after outage starts another at its address.
func (s *Stack) RestartBroker(ctx context.Context, signal os.Signal, outage time.Duration) error {
	if err := s.processes[0].Process.Signal(signal); err != nil {
		return err
	}
	_ = s.processes[0].Wait() // a kill is an error to it
	time.Sleep(outage)
	next := s.Command(ctx, "nexusd", "serve", "--listen", strings.TrimPrefix(s.Endpoint, "http://"))
	err := next.Start()
	if err == nil {
		s.processes[0] = next
	}
	return err
}

// Configure writes the node's config file.
func (s *Stack) Configure(servers any) error {
	return os.WriteFile(script.Path("mcp.json"), mcp.Encode(map[string]any{"mcpServers": servers}), 0o600)
}

// Command returns a command that finds this stack's broker and node. The end of ctx interrupts it.
func (s *Stack) Command(ctx context.Context, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, script.Path(program), args...)
	cmd.Env = append(os.Environ(), "NEXUS_DATA_DIR="+script.Path("broker"), "AGENTLINK_STATE_DIR="+script.Path("node"))
	cmd.Cancel = func() error { return cmd.Process.Signal(os.Interrupt) }
	cmd.WaitDelay = time.Minute
	return cmd
}

// Launch starts a program, which runs until Stop.
func (s *Stack) Launch(ctx context.Context, program string, args ...string) error {
	cmd := s.Command(ctx, program, args...)
	err := cmd.Start()
	if err == nil {
		s.processes = append(s.processes, cmd)
	}
	return err
}

// Manage runs a nexusd command with --json, and decodes its output.
func (s *Stack) Manage(ctx context.Context, into any, args ...string) error {
	output, err := s.Command(ctx, "nexusd", append(args, "--json")...).CombinedOutput()
	if err != nil {
		return fmt.Errorf("nexusd %s: %w: %s", strings.Join(args, " "), err, output)
	}
	return json.Unmarshal(output, into)
}

// Token creates a token, with any flags of `nexusd token create`, and returns its secret.
func (s *Stack) Token(ctx context.Context, name string, flags ...string) (string, error) {
	var created struct{ Token string }
	err := s.Manage(ctx, &created, append([]string{"token", "create", name}, flags...)...)
	return created.Token, err
}

// ServerURL is the endpoint of one of the node's servers.
func (s *Stack) ServerURL(server string) string {
	return s.Endpoint + "/nodes/" + s.node + "/" + server + "/mcp"
}

// AwaitReady waits until the broker shows each of these servers as ready.
func (s *Stack) AwaitReady(ctx context.Context, servers ...string) error {
	return Await(ctx, func() error {
		var nodes []struct {
			Servers []struct{ Name, Status string }
		}
		if err := s.Manage(ctx, &nodes, "node", "list"); err != nil {
			return err
		}
		waiting := slices.Clone(servers)
		for _, node := range nodes {
			for _, server := range node.Servers {
				if server.Status == "ready" {
					waiting = slices.DeleteFunc(waiting, func(name string) bool { return name == server.Name })
				}
			}
		}
		if len(waiting) > 0 {
			return fmt.Errorf("the servers %v are not ready: %v", waiting, nodes)
		}
		return nil
	})
}

// Stop interrupts every program, the youngest first, and waits for it.
func (s *Stack) Stop() {
	for _, cmd := range slices.Backward(s.processes) {
		_ = cmd.Process.Signal(os.Interrupt) // it may have ended
		_ = cmd.Wait()
	}
	for _, server := range s.servers {
		_ = server.Close() // only a temporary folder would be left
	}
	s.processes, s.servers = nil, nil
}

// Await repeats try until it succeeds, for at most a minute, and returns its last error.
func Await(ctx context.Context, try func() error) (err error) {
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(100 * time.Millisecond) {
		if err = try(); err == nil || ctx.Err() != nil || time.Now().After(deadline) {
			return err
		}
	}
}

// FreeAddress returns a loopback address that nothing listens on, for a program that cannot pick its own port.
func FreeAddress() (string, error) {
	free, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	return free.Addr().String(), free.Close()
}
