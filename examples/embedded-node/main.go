// Command embedded-node is a program that is a node itself: its Go functions are
// the tools. Start it once with what "nexusd pair" prints, and from then on bare:
//
//	embedded-node -endpoint https://nexus.example.com -code pair_...
package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"log"
	"os"
	"os/signal"
	"runtime/pprof"
	"syscall"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/agentlink"
)

var tools = []agentlink.Tool{
	{
		Name: "greet", Description: "Greet someone from this machine.", ReadOnly: true, Handler: greet,
		InputSchema: json.RawMessage(`{"type":"object","properties":{"name":{"type":"string"}},"required":["name"]}`),
	},
	{Name: "goroutine_dump", Description: "Get a link to this program's stack traces.", ReadOnly: true, Handler: dump},
}

func greet(_ context.Context, call *agentlink.Call) (json.RawMessage, error) {
	var arguments struct{ Name string }
	if err := json.Unmarshal(call.Arguments, &arguments); err != nil || arguments.Name == "" {
		return nil, errors.New(`"name" must be a text that is not empty`)
	}
	host, err := os.Hostname()
	return agentlink.Text("Hello, " + arguments.Name + ", from " + host + "."), err
}

func dump(ctx context.Context, call *agentlink.Call) (json.RawMessage, error) {
	var stacks bytes.Buffer
	if err := pprof.Lookup("goroutine").WriteTo(&stacks, 1); err != nil {
		return nil, err
	}
	return call.Publish(ctx, "goroutines.txt", &stacks, time.Hour)
}

func main() {
	var pairing agentlink.PairOptions
	flag.StringVar(&pairing.StateDir, "state-dir", "embedded-node-state", "folder for the identity")
	flag.StringVar(&pairing.Endpoint, "endpoint", "", "the broker's address")
	flag.StringVar(&pairing.Code, "code", "", "a pairing code")
	flag.StringVar(&pairing.CAPin, "ca-pin", "", "fingerprint of a self-signed broker's CA")
	flag.StringVar(&pairing.Name, "name", "", "this node's name")
	flag.Parse()
	if err := run(pairing); err != nil {
		log.Fatal(err)
	}
}

func run(pairing agentlink.PairOptions) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if _, err := agentlink.LoadIdentity(pairing.StateDir); errors.Is(err, agentlink.ErrNotPaired) {
		if pairing.Code == "" {
			return errors.New(`the first start needs the -endpoint and -code that "nexusd pair" prints`)
		}
		identity, err := agentlink.Pair(ctx, pairing)
		if err != nil {
			return err
		}
		log.Printf("paired as %q", identity.Name)
	}
	return agentlink.Run(ctx, agentlink.Config{StateDir: pairing.StateDir, Tools: tools, Log: zerolog.New(os.Stderr)})
}
