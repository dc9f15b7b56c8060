package bundled

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

// BenchmarkLive measures the real broker with 500 agents polling. It needs Linux's /proc.
func BenchmarkLive(b *testing.B) {
	const (
		agents = 500
		idle   = 20 * time.Second
	)
	local := api.Client{DataDir: b.TempDir()}
	address := fmt.Sprint("127.0.0.1:", testbed.FreePort())
	broker := exec.Command(testbed.Build("broker/cmd/nexusd"),
		"serve", "--data-dir", local.DataDir, "--listen", address)
	must.Do(broker.Start())
	ctx, stop := context.WithCancel(context.Background())
	var polling sync.WaitGroup
	defer func() {
		stop()
		polling.Wait()
		must.Do(broker.Process.Signal(os.Interrupt))
		must.Do(broker.Wait())
	}()
	var plugin pluginhost.Info
	for local.Do(ctx, http.MethodGet, "/v1/plugins/live", nil, &plugin) != nil || plugin.PID == 0 {
		time.Sleep(50 * time.Millisecond)
	}
	idleCPU := func() float64 {
		time.Sleep(2 * time.Second)
		before := cpuTime(broker.Process.Pid) + cpuTime(plugin.PID)
		time.Sleep(idle)
		return 100 * float64(cpuTime(broker.Process.Pid)+cpuTime(plugin.PID)-before) / float64(idle)
	}
	withNone := idleCPU()

	connections := &http.Transport{MaxIdleConnsPerHost: agents}
	defer connections.CloseIdleConnections()
	callers := make([]testbed.Client, agents)
	arrived := make(chan time.Time, 1)
	for i := range callers {
		var made testbed.AgentInvitation
		must.Do(local.Do(ctx, http.MethodPost, "/v1/agents", map[string]string{"name": fmt.Sprint("a", i)}, &made))
		callers[i] = testbed.Client{
			HTTP: &http.Client{Transport: connections}, URL: "http://" + address + "/api", Token: made.Key,
		}
		polling.Go(func() {
			for cursor := 0; ; {
				resp := callers[i].DoContext(ctx, http.MethodGet, fmt.Sprint("/agents/events?wait=50&cursor=", cursor),
					"")
				if resp.Err != nil {
					return
				}
				if got := must.Decode[eventBatch](resp.Body); len(got.Events) > 0 {
					cursor = got.Cursor
					arrived <- time.Now()
				}
			}
		})
	}
	withPolls := idleCPU()

	var delays []time.Duration
	for n := 0; b.Loop(); n++ {
		start := time.Now()
		must.Do(local.Do(ctx, http.MethodPost, "/v1/chat/messages",
			map[string]string{"to": fmt.Sprint("a", n%agents), "text": strings.Repeat("word ", 200)}, new(any)))
		delays = append(delays, (<-arrived).Sub(start))
	}
	slices.Sort(delays)
	for unit, figure := range map[string]float64{
		"%cpu-no-polls": withNone, "%cpu-500-polls": withPolls, "ms-p50": delays[len(delays)/2].Seconds() * 1000,
		"ms-p99": delays[len(delays)*99/100].Seconds() * 1000, "ms-max": delays[len(delays)-1].Seconds() * 1000,
	} {
		b.ReportMetric(figure, unit)
	}
}

// cpuTime adds up the scheduler's figures for a process's threads.
func cpuTime(pid int) (total time.Duration) {
	for _, path := range must.Get(filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", pid))) {
		var ran time.Duration
		must.Get(fmt.Sscan(string(must.Get(os.ReadFile(path))), &ran))
		total += ran
	}
	return total
}
