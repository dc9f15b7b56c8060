package link

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"math/rand/v2"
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
)

var (
	faultCount = flag.Int("faults", 12, "how many faults TestRandomFaults causes on each transport")
	faultSeed  = flag.Uint64("fault-seed", 1, "the seed of TestRandomFaults")
)

// TestRandomFaults cuts and freezes links under calls and downloads of all sizes.
// Every call must return its own result and run once; every byte must be right.
func TestRandomFaults(t *testing.T) {
	testbed.OverEachTransport(t, func(t *testing.T, b *testbed.Broker) {
		const fileSize = 4 << 20 // large enough for lanes
		var runs sync.Map
		counted := agentlink.Tool{Name: "counted",
			Handler: func(ctx context.Context, call *agentlink.Call) (json.RawMessage, error) {
				args := must.Decode[struct {
					ID    string
					Sleep time.Duration
				}](string(call.Arguments))
				if _, again := runs.LoadOrStore(args.ID, true); again {
					t.Errorf("call %s ran twice", args.ID)
				}
				time.Sleep(args.Sleep)
				return mock.Echo.Handler(ctx, call)
			}}
		r := b.NewRelay()
		_, data := b.NewNodeWithFile(r.URL, "f", fileSize, counted, mock.Echo)
		link := b.Publish("f").URL

		var stop atomic.Bool
		var workers sync.WaitGroup
		var calls, downloads atomic.Int64
		work := func(stream uint64, step func(random *rand.Rand)) {
			workers.Go(func() {
				for random := rand.New(rand.NewPCG(*faultSeed, stream)); !stop.Load() && !t.Failed(); {
					step(random)
					time.Sleep(time.Duration(random.IntN(5)) * time.Millisecond)
				}
			})
		}
		for caller := range uint64(8) {
			work(caller, func(random *rand.Rand) {
				size := []int{0, 0, 0, 100, 5_000, 150_000}[random.IntN(6)]
				arguments := fmt.Sprintf(`"id":"%d","sleep":%d,"pad":"%s"}`, calls.Add(1), random.IntN(20e6),
					strings.Repeat("p", size))
				o := b.Call("counted", `{"node_id":"n",`+arguments)
				if !o.Succeeded() || o.Result.Content[0].Text != "{"+arguments {
					t.Errorf("a call lost its result: %v %.300s", o.Err, o.Body)
				}
			})
		}
		for downloader := range uint64(2) {
			work(100+downloader, func(random *rand.Rand) {
				first := random.IntN(2) * random.IntN(fileSize)
				resp := b.Get(link, "Range", fmt.Sprintf("bytes=%d-", first))
				if resp.Err != nil || resp.Body != data[first:] {
					t.Errorf("a download went wrong: status %d, %d bytes, %v", resp.Status, len(resp.Body), resp.Err)
				}
				downloads.Add(1)
			})
		}

		random := rand.New(rand.NewPCG(*faultSeed, 200))
		for i := 0; i < *faultCount && !t.Failed(); i++ {
			[]func(){r.Cut, r.Cut, r.Freeze, r.MuteNode}[random.IntN(4)]()
			// Most faults hit a working link; the others hit the attempt to mend it.
			if random.IntN(4) > 0 {
				b.Call("echo", `{"node_id":"n"}`)
			}
			time.Sleep(time.Duration(random.IntN(150)) * time.Millisecond)
		}
		stop.Store(true)
		workers.Wait()
		links := strings.Count(b.Log.String(), "node linked")
		t.Logf("seed %d: %d faults, %d links, %d calls, %d downloads", *faultSeed, *faultCount, links, calls.Load(),
			downloads.Load())
		check.Equal(t, "the faults broke links", links > *faultCount/3, true)
	}, testbed.FastHeartbeat, func(c *broker.Config) {
		c.Timing.Heartbeat = 100 * time.Millisecond
		c.Timing.Silence = 700 * time.Millisecond
	})
}
