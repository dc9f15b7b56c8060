//go:build linux

package stack

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"sync"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/scripts/internal/bench/netlab"
	"github.com/nexusd/nexusd/scripts/internal/bench/origin"
)

const (
	httpOriginRole  = "http-origin"
	stdioOriginRole = "stdio-origin"
	libraryNodeRole = "library-node"
	crowdRole       = "idle-nodes"
	dockRole        = "agentdock-node"
)

// Role returns what this program must run when it was started again with name
// as its first argument, or nil. A role runs until it is killed.
func Role(name string) func(args []string) error {
	return map[string]func([]string) error{
		netlab.RelayRole: func(args []string) error { return netlab.Relay(args[0]) },
		httpOriginRole:   func(args []string) error { return http.ListenAndServe(args[0], origin.Handler(args[1])) },
		stdioOriginRole:  func([]string) error { return origin.ServeLines(os.Stdin, os.Stdout) },
		libraryNodeRole:  func(args []string) error { return runNode(context.Background(), args[0], args[1]) },
		crowdRole:        runCrowd,
		dockRole:         runDock,
	}[name]
}

func runNode(ctx context.Context, stateDir, transport string) error {
	return agentlink.Run(ctx, agentlink.Config{StateDir: stateDir, Transport: transport, Tools: []agentlink.Tool{{
		Name: origin.Tool, InputSchema: json.RawMessage(origin.Schema),
		Handler: func(_ context.Context, call *agentlink.Call) (json.RawMessage, error) {
			return origin.Echo(call.Arguments)
		},
	}}})
}

// pairing is what a node needs in order to pair.
type pairing struct {
	Code, Endpoint string
	CAPin          string `json:"ca_pin"`
}

// runCrowd pairs and runs many nodes, and returns at the first failure.
func runCrowd(args []string) error {
	dir, transport, endpoint, caFile := args[0], args[1], args[2], args[3]
	count, err := strconv.Atoi(args[4])
	if err != nil {
		return err
	}
	trust, err := trusting(caFile)
	if err != nil {
		return err
	}
	client := &http.Client{Timeout: startPatience, Transport: &http.Transport{TLSClientConfig: trust}}
	ctx, fail := context.WithCancelCause(context.Background())
	var nodes sync.WaitGroup
	defer nodes.Wait()
	defer fail(nil)
	for i := range count {
		name := fmt.Sprintf("idle-%d", i)
		stateDir := filepath.Join(dir, name)
		ticket, err := newPairing(ctx, client, endpoint)
		if err == nil {
			_, err = agentlink.Pair(ctx, agentlink.PairOptions{StateDir: stateDir, Name: name, Endpoint: endpoint, Code: ticket.Code, CAPin: ticket.CAPin})
		}
		if err != nil {
			fail(err)
			break
		}
		nodes.Go(func() { fail(runNode(ctx, stateDir, transport)) })
	}
	client.CloseIdleConnections()
	<-ctx.Done()
	return context.Cause(ctx)
}

func newPairing(ctx context.Context, client *http.Client, endpoint string) (ticket pairing, err error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, endpoint+"/v1/pairing-codes", nil)
	if err != nil {
		return ticket, err
	}
	request.Header.Set("Authorization", "Bearer "+os.Getenv(apiTokenVariable))
	response, err := client.Do(request)
	if err != nil {
		return ticket, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusCreated {
		return ticket, fmt.Errorf("the broker refused a pairing code: %s", response.Status)
	}
	err = json.NewDecoder(response.Body).Decode(&ticket)
	return ticket, err
}
