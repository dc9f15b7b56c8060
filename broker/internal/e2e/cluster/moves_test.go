//go:build cluster

package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/testservers"
)

// countingTool is "count", which sleeps for its argument ms, and counts its runs by its argument mark.
func countingTool(runs *sync.Map, result func(arguments string) string) agentlink.Tool {
	handler := func(ctx context.Context, c *agentlink.Call) (json.RawMessage, error) {
		arguments := must.Decode[struct{ Mark, MS int }](string(c.Arguments))
		count, _ := runs.LoadOrStore(arguments.Mark, new(atomic.Int32))
		count.(*atomic.Int32).Add(1)
		if !clock.Sleep(ctx, time.Duration(arguments.MS)*time.Millisecond) {
			return nil, ctx.Err()
		}
		return agentlink.Text(result(string(c.Arguments))), nil
	}
	return agentlink.Tool{Name: "count", Handler: handler}
}

// ledger makes calls that must each succeed, and run once.
type ledger struct {
	runs    sync.Map
	marks   atomic.Int32
	callers sync.WaitGroup
}

func (l *ledger) node() agentlink.Config {
	return testbed.WithTools(countingTool(&l.runs, func(arguments string) string { return arguments }))
}

func (l *ledger) call(c testbed.Client, ms, padding int) {
	arguments := fmt.Sprintf(`"mark":%d,"ms":%d,"padding":%q}`, l.marks.Add(1), ms, strings.Repeat("x", padding))
	got := c.Call("count", `{"node_id":"n",`+arguments)
	if !got.Succeeded() || got.Result.Content[0].Text != "{"+arguments {
		c.T.Errorf("the call with %.30s got %d %.300s %v", arguments, got.Status, got.Body, got.Err)
	}
}

func (l *ledger) check(t *testing.T) {
	l.callers.Wait()
	for mark := 1; mark <= int(l.marks.Load()); mark++ {
		if count, ran := l.runs.Load(mark); !ran {
			t.Errorf("call %d never ran", mark)
		} else if runs := count.(*atomic.Int32).Load(); runs != 1 {
			t.Errorf("call %d ran %d times", mark, runs)
		}
	}
}

func patient(c *broker.Config) { c.Timing.Grace, c.Timing.ReconnectWait = time.Hour, time.Hour }

// The seed fixes the faults and their order, but not where in a frame's way each one strikes.
func TestEveryCallRunsOnceWhileLinksMoveAndConnectionsBreak(t *testing.T) {
	t.Parallel()
	for seed := range uint64(3) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			random := rand.New(rand.NewPCG(seed, 0))
			var l ledger
			w := newWiredCluster(t, 3, l.node(), patient, func(c *broker.Config) {
				if seed == 2 { // calls are kept on the node until their outcomes are stored
					c.Timing.RecordAfter = 10 * time.Millisecond
				}
			})
			for range 250 {
				at := random.IntN(3)
				switch n := random.IntN(100); {
				case n < 70:
					ms, padding := []int{0, 0, 20, 200}[random.IntN(4)], []int{0, 0, 0, 80 << 10}[random.IntN(4)]
					l.callers.Go(func() { l.call(w.brokers[at].Client, ms, padding) })
				case n < 73:
					w.moveTo(at)
				case n < 75:
					w.relay.MuteNode() // outcomes are lost
				case n < 76:
					w.relay.Freeze()
				case n < 90:
					w.peerPorts[at].Cut()
				case n < 95:
					w.peerPorts[at].MuteNode() // calls and acknowledgements are lost
				default:
					w.peerPorts[at].Freeze()
				}
				time.Sleep(time.Duration(random.IntN(12)) * time.Millisecond)
			}
			for _, port := range w.peerPorts {
				port.Cut()
			}
			w.relay.Cut()
			l.check(t)
		})
	}
}

func TestARollingRestartFailsNoCall(t *testing.T) {
	t.Parallel()
	options := testservers.HAProxyOptions{Address: freeAddress(), CheckEvery: 100 * time.Millisecond}
	brokers := testbed.NewCluster(t, 3, patient, func(c *broker.Config) {
		c.PublicURL, c.TrustedProxies = "http://"+options.Address, []string{"127.0.0.1"}
		c.Timing.DrainDelay, c.Timing.Drain = 400*time.Millisecond, check.Timeout
		options.Brokers = append(options.Brokers, c.Listen)
	})
	balancer := must.Get(testservers.StartHAProxy(options))
	t.Cleanup(func() { must.Do(balancer.Close()) })
	must.Do(balancer.AwaitReady(3))
	var l ledger
	brokers[0].Pair("n", balancer.URL).Connect(l.node())
	client := brokers[0].Client
	client.URL = balancer.URL

	ctx, stop := context.WithCancel(t.Context())
	for _, ms := range []int{5, 5, 5, 50, 700} {
		l.callers.Go(func() {
			for ctx.Err() == nil {
				l.call(client, ms, 0)
			}
		})
	}
	links := 0
	for _, b := range brokers {
		stopped := testbed.Async(func() bool { b.Stop(); return true })
		check.Eventually(t, "/readyz to fail", func() bool { return b.Get("/readyz").Status != http.StatusOK })
		check.Receive(t, stopped)
		links += strings.Count(b.Log.String(), "node was asked to link again")
		b.Start()
		must.Do(balancer.AwaitReady(3))
	}
	stop()
	l.check(t)
	check.Equal(t, "the node was handed over", links > 0, true)
}

func TestACallThatEnteredAtAStoppingBrokerFinishesOnTheNodesNextLink(t *testing.T) {
	t.Parallel()
	gate := mock.NewGate()
	w := newWiredCluster(t, 2, testbed.WithTools(gate.Tool()), patient, func(c *broker.Config) {
		c.Timing.Drain = check.Timeout
	})
	first, last := w.brokers[0], w.brokers[1]
	calls := []<-chan testbed.CallResult{first.StartGatedCall(gate), last.StartGatedCall(gate)}
	w.relay.Point(last.Config.Listen)
	firstStopped := testbed.Async(func() bool { first.Stop(); return true })
	w.awaitFirstLink(1)
	// The last one keeps its link for the calls of both.
	lastStopped := testbed.Async(func() bool { last.Stop(); return true })
	last.Log.Await(t, "stopping")
	gate.Release()
	for _, called := range calls {
		check.Equal(t, "the answer", check.Receive(t, called).Text(t), `{"mark":1}`)
	}
	check.Receive(t, firstStopped)
	check.Receive(t, lastStopped)
	check.Equal(t, "runs", len(gate.Finished), 2)
}

// A broker that has lost only the database believes that it is a member, as one does that wakes from a freeze.
func TestARemovedBrokerDoesNotRepeatACallThatTheOthersHaveCancelled(t *testing.T) {
	t.Parallel()
	gate := mock.NewGate()
	w := newWiredCluster(t, 2, testbed.WithTools(mock.Echo, gate.Tool()), func(c *broker.Config) {
		c.Timing.PeerSilence, c.Timing.Grace, c.Timing.RecordAfter = 2*time.Second, 2*time.Second, time.Hour
	})
	w.brokers[1].Stop()
	config := w.brokers[1].Config
	patient(&config)
	outcast := must.Get(broker.New(config))
	ended := testbed.Async(func() error { return outcast.Run(t.Context()) })
	entry := w.brokers[1]
	entry.HTTP = entry.NewHTTPClient()
	entry.AwaitOnline("n", true)
	called := entry.StartGatedCall(gate)

	w.databases[1].Outage()
	check.Receive(t, gate.Cancelled)
	w.moveTo(1)
	w.awaitFirstLink(1)
	check.Equal(t, "a new call", entry.Call("echo", `{"node_id":"n"}`).Text(t), "{}")
	w.databases[1].Restore()
	check.Equal(t, "it was removed", errors.Is(check.Receive(t, ended), broker.ErrRemoved), true)
	check.Receive(t, called).Fails(t, "OUTCOME_UNKNOWN")
	check.Equal(t, "further runs", len(gate.Started), 0)
}

func TestBrokersThatAreCutOffTogetherLetTheirNodesGo(t *testing.T) {
	t.Parallel()
	w := newWiredCluster(t, 3, testbed.WithTools(mock.Echo), patient, func(c *broker.Config) {
		c.Timing.PeerSilence, c.Cluster.MaxLag = time.Minute, 2*time.Second
	})
	w.peerPorts[2].Outage()
	w.relay.Point(w.brokers[2].Config.Listen)
	for _, database := range w.databases[:2] {
		database.Outage()
		defer database.Restore()
	}
	w.awaitFirstLink(2)
	check.Equal(t, "the answer", w.brokers[2].Call("echo", `{"node_id":"n"}`).Text(t), "{}")
}

func TestANewDownloadWaitsNoLongerAtABrokerThatHearsLateOfALostLink(t *testing.T) {
	t.Parallel()
	share := t.TempDir()
	must.Do(os.WriteFile(filepath.Join(share, "f"), []byte("text"), 0o600))
	w := newWiredCluster(t, 2, agentlink.Config{Shares: []string{share}}, func(c *broker.Config) {
		c.Timing.Grace, c.Timing.ReconnectWait = time.Hour, 100*time.Millisecond
	})
	holder, entry := w.brokers[0], w.brokers[1]
	entry.AwaitOnline("n", true)
	path := strings.TrimPrefix(holder.Publish("f").URL, holder.URL)
	// Chunks take a connection of their own, which is not yet open, so only the news is lost.
	w.peerPorts[0].Freeze()
	w.relay.Outage()
	holder.Log.Await(t, "link was lost")
	check.Equal(t, "the status", entry.Get(path).Status, http.StatusServiceUnavailable)
}
