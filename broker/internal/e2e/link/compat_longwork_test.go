//go:build compat

package link

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"regexp"
	"syscall"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
)

// mixedBuilds is a broker at a fixed address, and a node of another build with a countingServer.
type mixedBuilds struct {
	*testbed.Daemon
	server  *countingServer
	session []string
}

func newMixedBuilds(t *testing.T, brokerBin, nodeBin string) *mixedBuilds {
	m := testbed.NewMachine(t, "PATH="+brokerBin+":"+os.Getenv("PATH"), "NEXUS_DRAIN_TIMEOUT=100ms")
	d := &testbed.Daemon{Machine: m, T: t, Address: fmt.Sprint("127.0.0.1:", testbed.FreePort())}
	d.StartBroker()
	d.Token = d.NewToken("everything")
	d.Sh(nodeBin + "/" + regexp.MustCompile(`agentlink pair .*`).FindString(d.Sh("nexusd pair")) + " --name n")
	server := newCountingServer(t)
	d.WriteFile("mcp.json", fmt.Sprintf(`{"mcpServers":{"s":{"url":%q}}}`, server.url))
	d.Start(nodeBin + "/agentlink run --mcp-config mcp.json")
	check.Eventually(t, "the tool", func() bool {
		return regexp.MustCompile(`"wait"`).MatchString(d.Sh("nexusd node list --json"))
	})
	return &mixedBuilds{d, server, d.Initialize("{}")}
}

func (b *mixedBuilds) awaitCounts(runs, cancels int32) {
	b.T.Helper()
	check.Eventually(b.T, fmt.Sprint(runs, " runs and ", cancels, " cancels"), func() bool {
		return b.server.runs.Load() == runs && b.server.cancels.Load() == cancels
	})
}

func (b *mixedBuilds) find(pattern, text string) string {
	b.T.Helper()
	found := regexp.MustCompile(pattern).FindStringSubmatch(text)
	if found == nil {
		b.T.Fatalf("no %s in %s", pattern, text)
	}
	return found[1]
}

const markedArguments = `{"node_id":"n","mark":"quokka"}`

// Each of these starts a call of "wait", and returns a function that waits for its outcome.

func (b *mixedBuilds) startHandle() (outcome func() string) {
	started := b.Call("fleet_call", `{"tool":"wait","nodes":["n"],"arguments":{"mark":"quokka"},"wait_seconds":0}`)
	handle := b.find(`"handle":"([^"]+)"`, started.Body)
	return func() string { return b.Call("fleet_result", fmt.Sprintf(`{"handle":%q}`, handle)).Body }
}

func (b *mixedBuilds) startTask() (outcome func() string) {
	post := func(method, params string) string {
		return b.PostMCP(testbed.RPC("1", method, params), b.session...).Body
	}
	id := b.find(`"taskId":"([^"]+)"`, post("tools/call", `{"name":"wait","task":{},"arguments":`+markedArguments+`}`))
	return func() string { return post("tasks/result", fmt.Sprintf(`{"taskId":%q}`, id)) }
}

func (b *mixedBuilds) startBrokenStream() (outcome func() string) {
	ctx, cut := context.WithCancel(b.T.Context())
	defer cut()
	first := b.OpenStreamContext(ctx, http.MethodPost, testbed.ToolCall("2", "wait", markedArguments), b.session...)
	first.Await(b.T, "data: \n\n")
	headers := append([]string{"Last-Event-ID", b.find(`(?m)^id: (.+)$`, first.String())}, b.session...)
	return func() string { return b.Get("/mcp", headers...).Body }
}

func (b *mixedBuilds) startEachView() []func() string {
	return []func() string{b.startHandle(), b.startTask(), b.startBrokenStream()}
}

func TestReleasedNodeServesJobsButKeepsNoneAcrossARestart(t *testing.T) {
	t.Parallel()
	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
		t.Run(signal.String(), func(t *testing.T) {
			t.Parallel()
			b := newMixedBuilds(t, testbed.BinDir, releasedBin(t))
			ended := b.startEachView()
			b.awaitCounts(3, 0)
			for range ended {
				b.server.release <- struct{}{}
			}
			for _, outcome := range ended {
				check.Contains(t, outcome(), "quokka")
			}

			running := b.startEachView()
			b.awaitCounts(6, 0)
			b.Process.Stop(signal)
			b.StartBroker()
			for _, outcome := range running {
				check.Contains(t, outcome(), "OUTCOME_UNKNOWN")
			}
			b.awaitCounts(6, 3)
			for _, outcome := range ended {
				check.Contains(t, outcome(), "quokka")
			}
			close(b.server.release)
			check.Contains(t, b.startTask()(), "quokka")
			b.awaitCounts(7, 3)
			check.Lacks(t, b.Process.Output.String(), "protocol violation")
		})
	}
}

func TestReleasedBrokerHasItsCallsCancelledAfterARestart(t *testing.T) {
	t.Parallel()
	b := newMixedBuilds(t, releasedBin(t), testbed.BinDir)
	b.startHandle()
	b.awaitCounts(1, 0)
	b.CrashAndRestart()
	b.awaitCounts(1, 1)
	outcome := b.startHandle()
	close(b.server.release)
	check.Contains(t, outcome(), "quokka")
	b.awaitCounts(2, 1)
	check.Lacks(t, b.Process.Output.String(), "protocol violation")
}
