package e2e

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/prometheus/client_golang/prometheus/testutil/promlint"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

// scrape first has the audit log written, which is when calls are counted.
func (w *world) scrape() string {
	w.t.Helper()
	w.audited("limit=1")
	body := value(api.Client{DataDir: w.config.DataDir}.Open(w.t.Context(), http.MethodGet, "/metrics", nil))
	defer body.Close()
	return string(value(io.ReadAll(body)))
}

func (w *world) awaitSeries(series ...string) {
	w.t.Helper()
	for _, line := range series {
		eventually(w.t, line, func() bool { return strings.Contains(w.scrape(), "\n"+line+"\n") })
	}
}

func TestMetricsCountWhatHappensInSeriesThatDoNotGrow(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	ours := func() string {
		return strings.Join(regexp.MustCompile(`(?m)^nexusd_\S+`).FindAllString(w.scrape(), -1), "\n")
	}
	atFirst := ours()

	w.newNode("planted-node", serving(renamed(echo, "planted_tool", false), mirror))
	dock := w.newDock("planted-dock")
	dock.operations["tool.call"] = func(context.Context, string) any { return dockError{Code: "PLANTED_CODE"} }
	dock.connect()
	w.nodeWithFile(w.url, "f", 1000)
	w.pair("planted-away", w.url)
	w.pair("planted-off", w.url)
	w.change("planted-off", fleet.Change{Enabled: new(false)})
	w.awaitOnline("planted-dock", true)

	for i := range 3 {
		w.call("planted_tool", `{"node_id":"planted-node"}`).text(t)
		w.call(fmt.Sprint("planted_unknown_", i), "{}")
	}
	w.call("mirror", `{"node_id":"planted-node","result":"{\"isError\":true,\"content\":[]}"}`)
	w.call("echo", `{"node_id":"planted-dock"}`)
	w.call("agentdock_context", "{}").text(t)
	equal(t, "download", w.get(w.publish("f").URL).status, 200)
	held := w.newToken(api.TokenRequest{Name: "planted-token", ScopeSpec: authz.ScopeSpec{Approve: true}}).
		callAsync("planted_tool", `{"node_id":"planted-node"}`)
	w.awaitSeries("nexusd_approvals_waiting 1")
	var waiting api.ApprovalList
	w.manage(http.MethodGet, "/v1/approvals", nil, &waiting)
	w.manage(http.MethodPost, "/v1/approvals/"+waiting.Approvals[0].ID+"/deny", nil, nil)
	receive(t, held).fails(t, "NOT_APPROVED")

	w.awaitSeries(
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
	equal(t, "series", ours(), atFirst)
	scraped := w.as(apiToken).get("/metrics").body
	lacks(t, strings.ToLower(scraped), "planted")
	contains(t, scraped, "\ngo_goroutines ", "\ngo_memstats_heap_inuse_bytes ", "\nprocess_open_fds ",
		"\nprocess_resident_memory_bytes ",
		"\nnexusd_disk_free_bytes ", `nexusd_certificate_expiry_timestamp_seconds{source="self-signed"}`)
	equal(t, "Prometheus's own lint", fmt.Sprint(value(promlint.New(strings.NewReader(scraped)).Lint())), "[]")
}

func TestMetricsShowADownloadThatIsUnderWay(t *testing.T) {
	t.Parallel()
	w, g := newWorld(t), newGate()
	dock := w.newDock("n")
	var published atomic.Bool // publishing reads too
	dock.operations["artifact.read"] = func(ctx context.Context, read string) any {
		if published.Load() {
			return held(g, dock.readFile)(ctx, read)
		}
		return dock.readFile(ctx, read)
	}
	dock.connect()
	w.awaitOnline("n", true)
	link := w.publish("10").URL
	published.Store(true)
	fetched := async(func() response { return w.get(link) })
	receive(t, g.started)
	w.awaitSeries("nexusd_downloads_active 1")
	g.release()
	equal(t, "status", receive(t, fetched).status, 200)
}
