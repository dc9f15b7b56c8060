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

// NodeGroup is many library nodes in one process.
type NodeGroup struct {
	Name                string
	Count               int
	Transport, Endpoint string
}

// Node is the name of the crowd's node i.
func (c NodeGroup) Node(i int) string { return fmt.Sprintf("%s-%d", c.Name, i) }

type nodeGroupConfig struct {
	NodeGroup
	Dir, CAFile string
}

// StartNodeGroup starts this program again with role, the argument for RunNodeGroup, and args.
func (b *Broker) StartNodeGroup(role string, group NodeGroup, args ...string) (*proc.Process, error) {
	s := b.env
	config, err := json.Marshal(nodeGroupConfig{group, s.path(group.Name), b.caFile()})
	if err != nil {
		return nil, err
	}
	return s.Start(proc.Spec{
		Name: "the " + group.Name + " nodes", Enter: s.Network.Node.Enter,
		Env:  []string{apiTokenVariable + "=" + b.APIToken},
		Argv: append([]string{s.Programs.Self, role, string(config)}, args...),
	})
}

// RunNodeGroup pairs and runs the nodes of a StartNodeGroup, and returns at the first failure.
func RunNodeGroup(argument string, toolsOf func(node string) []agentlink.Tool) error {
	var config nodeGroupConfig
	if err := json.Unmarshal([]byte(argument), &config); err != nil {
		return err
	}
	trust, err := tlsTrusting(config.CAFile)
	if err != nil {
		return err
	}
	client := &http.Client{Timeout: startTimeout, Transport: &http.Transport{TLSClientConfig: trust}}
	ctx, fail := context.WithCancelCause(context.Background())
	var nodes sync.WaitGroup
	defer nodes.Wait()
	defer fail(nil)
	for i := range config.Count {
		name := config.Node(i)
		stateDir := filepath.Join(config.Dir, name)
		pairing, err := newPairing(ctx, client, config.Endpoint)
		if err == nil {
			_, err = agentlink.Pair(ctx, agentlink.PairOptions{
				StateDir: stateDir, Name: name, Endpoint: config.Endpoint, Code: pairing.Code, CAPin: pairing.CAPin,
			})
		}
		if err != nil {
			fail(err)
			break
		}
		nodes.Go(func() {
			fail(agentlink.Run(ctx,
				agentlink.Config{StateDir: stateDir, Transport: config.Transport, Tools: toolsOf(name)}))
		})
	}
	client.CloseIdleConnections()
	<-ctx.Done()
	return context.Cause(ctx)
}

func newPairing(ctx context.Context, client *http.Client, endpoint string) (pairing pairing, err error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, endpoint+"/v1/pairing-codes", nil)
	if err != nil {
		return pairing, err
	}
	request.Header.Set("Authorization", "Bearer "+os.Getenv(apiTokenVariable))
	response, err := client.Do(request)
	if err != nil {
		return pairing, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusCreated {
		return pairing, fmt.Errorf("the broker refused a pairing code: %s", response.Status)
	}
	err = json.NewDecoder(response.Body).Decode(&pairing)
	return pairing, err
}
