package operations

import (
	"context"
	"fmt"
	"io"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/prometheus/client_golang/prometheus/testutil/promlint"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

var brokerLabel = regexp.MustCompile(`\{broker="[^"]*"\}|broker="[^"]*",`)

// sumOverBrokers adds up the series of a cluster's members, as a dashboard does.
func sumOverBrokers(scraped string) string {
	sums := map[string]float64{}
	for line := range strings.Lines(brokerLabel.ReplaceAllString(scraped, "")) {
		if series, value, _ := strings.Cut(strings.TrimSpace(line), " "); strings.HasPrefix(series, "nexusd_") {
			sums[series] += must.Get(strconv.ParseFloat(value, 64))
		}
	}
	text := "\n"
	for _, series := range slices.Sorted(maps.Keys(sums)) {
		text += fmt.Sprintln(series, sums[series])
	}
	return text
}

// scrape first has the audit log written, which is when calls are counted.
func scrape(b *testbed.Broker) string {
	b.T.Helper()
	b.AuditRecords("limit=1")
	body := must.Get(api.Client{DataDir: b.Config.DataDir}.Open(b.T.Context(), http.MethodGet, "/metrics", nil))
	defer body.Close()
	return sumOverBrokers(string(must.Get(io.ReadAll(body))))
}

func awaitSeries(b *testbed.Broker, series ...string) {
	b.T.Helper()
	for _, line := range series {
		check.Eventually(b.T, line, func() bool { return strings.Contains(scrape(b), "\n"+line+"\n") })
	}
}

func TestMetricsCountWhatHappensInSeriesThatDoNotGrow(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	ours := func() string {
		return strings.Join(regexp.MustCompile(`(?m)^nexusd_\S+`).FindAllString(scrape(b), -1), "\n")
	}
	atFirst := ours()

	b.NewNode("planted-node", testbed.WithTools(mock.Renamed(mock.Echo, "planted_tool", false), mock.Mirror))
	ad := b.NewAgentDock("planted-dock")
	ad.Operations["tool.call"] = func(context.Context, string) any {
		return testbed.AgentDockError{Code: "PLANTED_CODE"}
	}
	ad.Connect()
	b.NewNodeWithFile(b.URL, "f", 1000)
	b.Pair("planted-away", b.URL)
	b.Pair("planted-off", b.URL)
	b.ChangeNode("planted-off", fleet.Change{Enabled: new(false)})
	b.AwaitOnline("planted-dock", true)

	for i := range 3 {
		b.Call("planted_tool", `{"node_id":"planted-node"}`).Text(t)
		b.Call(fmt.Sprint("planted_unknown_", i), "{}")
	}
	b.Call("mirror", `{"node_id":"planted-node","result":"{\"isError\":true,\"content\":[]}"}`)
	b.Call("echo", `{"node_id":"planted-dock"}`)
	b.Call("agentdock_context", "{}").Text(t)
	check.Equal(t, "download", b.Get(b.Publish("f").URL).Status, 200)
	held := b.ScopedToken("planted-token", authz.ScopeSpec{Approve: true}).CallAsync("planted_tool",
		`{"node_id":"planted-node"}`)
	awaitSeries(b, "nexusd_approvals_waiting 1")
	var waiting api.ApprovalList
	b.Manage(http.MethodGet, "/v1/approvals", nil, &waiting)
	b.Manage(http.MethodPost, "/v1/approvals/"+waiting.Approvals[0].ID+"/deny", nil, nil)
	check.Receive(t, held).Fails(t, "NOT_APPROVED")

	awaitSeries(b,
		`nexusd_calls_total{outcome="ok",target="node"} 4`, `nexusd_calls_total{outcome="tool_error",target="node"} 1`,
		`nexusd_calls_total{outcome="other",target="node"} 1`,
		`nexusd_calls_total{outcome="NOT_APPROVED",target="node"} 1`,
		`nexusd_calls_total{outcome="ok",target="broker"} 1`, `nexusd_call_duration_seconds_count{target="broker"} 4`,
		`nexusd_call_duration_seconds_count{target="node"} 7`,
		`nexusd_approval_decisions_total{decision="deny"} 1`, "nexusd_approvals_waiting 0",
		`nexusd_downloads_total{outcome="ok"} 1`, "nexusd_download_bytes_total 1000", "nexusd_downloads_active 0",
		`nexusd_nodes{state="online"} 3`, `nexusd_nodes{state="offline"} 1`, `nexusd_nodes{state="disabled"} 1`,
		`nexusd_links{transport="tcp"} 2`, `nexusd_links{transport="agentdock"} 1`,
	)
	check.Equal(t, "series", ours(), atFirst)
	scraped := b.WithToken(testbed.APIToken).Get("/metrics").Body
	check.Lacks(t, strings.ToLower(scraped), "planted")
	check.Contains(t, brokerLabel.ReplaceAllString(scraped, ""), "\ngo_goroutines ",
		"\ngo_memstats_heap_inuse_bytes ", "\nprocess_open_fds ", "\nprocess_resident_memory_bytes ",
		"\nnexusd_disk_free_bytes ", `nexusd_certificate_expiry_timestamp_seconds{source="self-signed"}`)
	check.Equal(t, "Prometheus's own lint", fmt.Sprint(must.Get(promlint.New(strings.NewReader(scraped)).Lint())), "[]")
}

func TestMetricsShowADownloadThatIsUnderWay(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	g := mock.NewGate()
	ad := b.NewAgentDock("n")
	var published atomic.Bool // publishing reads too
	ad.Operations["artifact.read"] = func(ctx context.Context, read string) any {
		if published.Load() {
			return testbed.Gated(g, ad.ReadFile)(ctx, read)
		}
		return ad.ReadFile(ctx, read)
	}
	ad.Connect()
	b.AwaitOnline("n", true)
	link := b.Publish("10").URL
	published.Store(true)
	fetched := testbed.Async(func() testbed.Response { return b.Get(link) })
	check.Receive(t, g.Started)
	awaitSeries(b, "nexusd_downloads_active 1")
	g.Release()
	check.Equal(t, "status", check.Receive(t, fetched).Status, 200)
}
