//go:build linux

package stack

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"sync"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/scripts/internal/proc"
)

// Crowd is many library nodes in one process.
type Crowd struct {
	Name                string
	Count               int
	Transport, Endpoint string
}

// Node is the name of the crowd's node i.
func (c Crowd) Node(i int) string { return fmt.Sprintf("%s-%d", c.Name, i) }

type crowdOrder struct {
	Crowd
	Dir, CAFile string
}

// StartCrowd starts this program again with role, the argument for RunCrowd, and args.
func (b *Broker) StartCrowd(role string, crowd Crowd, args ...string) (*proc.Process, error) {
	s := b.site
	order, err := json.Marshal(crowdOrder{crowd, s.path(crowd.Name), b.caFile()})
	if err != nil {
		return nil, err
	}
	return s.Start(proc.Spec{
		Name: "the " + crowd.Name + " nodes", Enter: s.Network.Node.Enter,
		Env:  []string{apiTokenVariable + "=" + b.APIToken},
		Argv: append([]string{s.Programs.Self, role, string(order)}, args...),
	})
}

// RunCrowd pairs and runs the nodes of a StartCrowd, and returns at the first failure.
func RunCrowd(argument string, toolsOf func(node string) []agentlink.Tool) error {
	var order crowdOrder
	if err := json.Unmarshal([]byte(argument), &order); err != nil {
		return err
	}
	trust, err := trusting(order.CAFile)
	if err != nil {
		return err
	}
	client := &http.Client{Timeout: startTimeout, Transport: &http.Transport{TLSClientConfig: trust}}
	ctx, fail := context.WithCancelCause(context.Background())
	var nodes sync.WaitGroup
	defer nodes.Wait()
	defer fail(nil)
	for i := range order.Count {
		name := order.Node(i)
		stateDir := filepath.Join(order.Dir, name)
		ticket, err := newPairing(ctx, client, order.Endpoint)
		if err == nil {
			_, err = agentlink.Pair(ctx, agentlink.PairOptions{
				StateDir: stateDir, Name: name, Endpoint: order.Endpoint, Code: ticket.Code, CAPin: ticket.CAPin,
			})
		}
		if err != nil {
			fail(err)
			break
		}
		nodes.Go(func() {
			fail(agentlink.Run(ctx,
				agentlink.Config{StateDir: stateDir, Transport: order.Transport, Tools: toolsOf(name)}))
		})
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
