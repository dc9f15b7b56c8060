package cli

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/core/owner"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/broker/internal/transport/edge"
	"github.com/nexusd/nexusd/internal/cliutil"
)

const demoNode = "demo"

func demoCommand(p Program) *cobra.Command {
	config := p.newConfig()
	cmd := &cobra.Command{
		Use: "demo", Short: "Run a broker and a node in a temporary folder, to try things out",
		Args: cliutil.Args(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if config.Log, err = cliutil.Logger(cmd); err != nil {
				return err
			}
			dir, err := os.MkdirTemp("", "nexusd-demo-")
			if err != nil {
				return err
			}
			defer os.RemoveAll(dir)
			config.DataDir = filepath.Join(dir, "broker")
			b, err := p.newBroker(config)
			if err != nil {
				return err
			}
			// The node stops first, so that it does not complain of its broker's absence.
			brokerCtx, stopBroker := context.WithCancel(context.Background())
			running, ctx := errgroup.WithContext(cmd.Context())
			running.Go(func() error { return b.Run(brokerCtx) })
			running.Go(func() error {
				defer stopBroker()
				return runDemoNode(ctx, cmd, config, dir, b.SignInLink())
			})
			if err := running.Wait(); !errors.Is(err, context.Canceled) {
				return err
			}
			return nil
		},
	}
	cmd.Flags().StringVar(&config.Listen, "listen", edge.DefaultListen, "loopback `address` to listen on")
	cliutil.AddLogFlag(cmd, "warn")
	return cmd
}

func runDemoNode(ctx context.Context, cmd *cobra.Command, config broker.Config, dir, signInLink string) error {
	client := api.Client{DataDir: config.DataDir}
	shared, state := filepath.Join(dir, "shared"), filepath.Join(dir, "node")
	var pairing api.Pairing
	var token api.NewToken
	account := owner.Reset{User: "admin", Password: rand.Text()}
	err := errors.Join(
		os.Mkdir(shared, 0o700),
		os.WriteFile(filepath.Join(shared, "hello.txt"), []byte("Hello from the other end of the tunnel.\n"), 0o600),
		client.Do(ctx, http.MethodPost, "/v1/pairing-codes", nil, &pairing),
		client.Do(ctx, http.MethodPost, "/v1/tokens", api.TokenRequest{Name: "demo"}, &token),
		client.Do(ctx, http.MethodPut, "/v1/owner", account, &owner.Link{}),
	)
	if err != nil {
		return err
	}
	if _, err := agentlink.Pair(ctx, agentlink.PairOptions{StateDir: state, Endpoint: pairing.Endpoint, Code: pairing.Code, Name: demoNode}); err != nil {
		return err
	}
	running, ctx := errgroup.WithContext(ctx)
	running.Go(func() error {
		return agentlink.Run(ctx,
			agentlink.Config{StateDir: state, Shares: []string{shared}, Version: config.Version, Log: config.Log})
	})
	running.Go(func() error {
		for node := (fleet.Info{}); !node.Online; time.Sleep(10 * time.Millisecond) {
			if err := client.Do(ctx, http.MethodGet, "/v1/nodes/"+demoNode, nil, &node); err != nil {
				return err
			}
		}
		return printDemo(cmd, token, account, signInLink, config.DataDir, shared)
	})
	return running.Wait()
}

func printDemo(cmd *cobra.Command, token api.NewToken, account owner.Reset, signInLink, dataDir, shared string) error {
	curl := fmt.Sprintf(`curl -s '%s' -H 'Authorization: Bearer %s' -H 'Content-Type: application/json' `+
		`-d '{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"read_file","arguments":{"node_id":"%s","path":"hello.txt"}}}'`,
		token.MCPURL, token.Secret, demoNode)
	facts := map[string]string{
		"mcp_url": token.MCPURL, "token": token.Secret, "curl": curl, "data_dir": dataDir, "shared_dir": shared,
		"console_url": signInLink, "user": account.User, "password": account.Password,
	}
	return cliutil.Print(cmd, facts, func(w io.Writer) {
		fmt.Fprintf(w, `A broker is running. The node %q is linked to it through the tunnel, and shares %s.

  MCP URL  %s
  Token    %s
  Console  %s
           That link signs you in once. After that, use %s and %s.

Read a file on the node:

  %s

Ask for file_publish in place of read_file, and you get a download URL.

For an MCP client's configuration:

%s

The other nexusd commands reach this broker with --data-dir %s
Ctrl-C stops the demo and removes its folder.
`, demoNode, shared, token.MCPURL, token.Secret, signInLink, account.User, account.Password, curl, clientSnippet(token),
			dataDir)
	})
}
