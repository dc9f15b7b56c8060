package cli

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/broker/internal/transport/edge"
	"github.com/nexusd/nexusd/internal/cliutil"
)

const demoNode = "demo"

const demoText = `A broker is running. The node %q is linked to it through the tunnel, and shares %s.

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
`

func (p Program) demoCommand() *cobra.Command {
	config := broker.DefaultConfig()
	const short = "Run a broker and a node in a temporary folder, to try things out"
	cmd := Action("demo", short, func(c *Context) (err error) {
		if config.Log, err = cliutil.Logger(c.Cmd); err != nil {
			return err
		}
		dir, err := os.MkdirTemp("", "nexusd-demo-")
		if err != nil {
			return err
		}
		defer os.RemoveAll(dir)
		config.DataDir = filepath.Join(dir, "broker")
		c.Client.DataDir = config.DataDir
		b, err := p.newBroker(c.Cmd.Root(), config)
		if err != nil {
			return err
		}
		node := agentlink.Config{
			StateDir: filepath.Join(dir, "node"), Shares: []string{filepath.Join(dir, "shared")},
			Version: p.Version, Log: config.Log,
		}
		// The node stops first, so that it does not log the loss of its broker.
		brokerCtx, stopBroker := context.WithCancel(context.Background())
		running, ctx := errgroup.WithContext(c.Context)
		running.Go(func() error { return b.Run(brokerCtx) })
		running.Go(func() error {
			defer stopBroker()
			return runDemoNode(ctx, c, node, b.SignInLink())
		})
		if err := running.Wait(); !errors.Is(err, context.Canceled) {
			return err
		}
		return nil
	})
	cmd.Flags().StringVar(&config.Listen, "listen", edge.DefaultListen, "loopback `address` to listen on")
	cliutil.AddLogFlag(cmd, "warn")
	return cmd
}

func runDemoNode(ctx context.Context, c *Context, node agentlink.Config, signInLink string) error {
	shared := node.Shares[0]
	account := user.Reset{User: "admin", Password: rand.Text()}
	pairing, pairingErr := api.CreatePairingCode.Send(ctx, c.Client, api.PairingRequest{})
	token, tokenErr := api.CreateToken.Send(ctx, c.Client, admin.TokenRequest{Name: "demo"})
	_, ownerErr := api.ResetOwner.Send(ctx, c.Client, account)
	err := errors.Join(pairingErr, tokenErr, ownerErr, os.Mkdir(shared, 0o700),
		os.WriteFile(filepath.Join(shared, "hello.txt"), []byte("Hello from the other end of the tunnel.\n"), 0o600))
	if err != nil {
		return err
	}
	pair := agentlink.PairOptions{
		StateDir: node.StateDir, Endpoint: pairing.Endpoint, Code: pairing.Code, Name: demoNode,
	}
	if _, err := agentlink.Pair(ctx, pair); err != nil {
		return err
	}
	running, ctx := errgroup.WithContext(ctx)
	running.Go(func() error { return agentlink.Run(ctx, node) })
	running.Go(func() (err error) {
		for info := (fleet.Info{}); !info.Online; time.Sleep(10 * time.Millisecond) {
			if info, err = api.GetNode.Call(ctx, c.Client, demoNode); err != nil {
				return err
			}
		}
		return printDemo(c, token, account, signInLink, shared)
	})
	return running.Wait()
}

func printDemo(c *Context, token admin.NewToken, account user.Reset, signInLink, shared string) error {
	curl := fmt.Sprintf(`curl -s '%s' -H 'Authorization: Bearer %s' -H 'Content-Type: application/json' `+
		`-d '{"jsonrpc":"2.0","id":1,"method":"tools/call",`+
		`"params":{"name":"read_file","arguments":{"node_id":"%s","path":"hello.txt"}}}'`,
		token.MCPURL, token.Secret, demoNode)
	facts := map[string]string{
		"mcp_url": token.MCPURL, "token": token.Secret, "curl": curl, "console_url": signInLink,
		"user": account.User, "password": account.Password, "data_dir": c.Client.DataDir, "shared_dir": shared,
	}
	return c.Print(facts, func() {
		c.Printf(demoText, demoNode, shared, token.MCPURL, token.Secret, signInLink, account.User, account.Password,
			curl, clientSnippet(token), c.Client.DataDir)
	})
}
