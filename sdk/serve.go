package sdk

import (
	"fmt"
	"io"
	"log/slog"
	"math"
	"os"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/go-plugin"
	"google.golang.org/grpc"

	"github.com/nexusd/nexusd/sdk/protocol"
)

// Serve runs the plugin until the broker stops it, or is gone. It does not return.
func (p *Plugin) Serve() {
	socket := os.Getenv(protocol.HostSocketVariable)
	if socket == "" {
		fmt.Fprintf(os.Stderr, "This is a Nexusd plugin. Install it with: nexusd plugin install %s\n", os.Args[0])
		os.Exit(1)
	}
	// The broker has the limits, so this end has none.
	host, err := grpc.NewClient("unix:"+socket, protocol.DialOptions(math.MaxInt32)...)
	mustNot(err, "the host's socket")

	// The broker holds stdin open until it stops the plugin, or dies.
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(0)
	}()
	// This is the real stderr, which go-plugin is about to replace.
	log := slog.New(slog.NewJSONHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelDebug}))
	slog.SetDefault(log)
	plugin.Serve(&plugin.ServeConfig{
		HandshakeConfig: protocol.Handshake(),
		Plugins:         plugin.PluginSet{protocol.Name: &protocol.GoPlugin{Service: p.Service(host, log)}},
		Logger:          hclog.New(&hclog.LoggerOptions{Level: hclog.Error}),
		GRPCServer: func(opts []grpc.ServerOption) *grpc.Server {
			return grpc.NewServer(append(opts, protocol.ServerOptions(math.MaxInt32)...)...)
		},
	})
	os.Exit(0)
}
