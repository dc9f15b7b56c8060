package console

import (
	"fmt"
	"slices"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/broker/internal/service/trend"
	"github.com/nexusd/nexusd/internal/diag"
)

// certificate describes the one that is served. Tone is the class of its badge.
type certificate struct {
	State, Tone, Source string
	Expires             time.Time
}

func (c *Console) certificate() certificate {
	leaf, source := c.Edge.Certificate()
	origin := map[diag.CertificateSource]string{
		diag.FromACME: "Renewed automatically", diag.FromFiles: "From files", diag.FromOwnCA: "Self-signed",
	}[source]
	switch {
	case source == diag.NoTLS:
		return certificate{State: "None", Source: "Plain HTTP, for loopback or a proxy"}
	case leaf == nil:
		return certificate{State: "Not there yet", Tone: "warn", Source: "The broker's log says why"}
	case time.Now().After(leaf.NotAfter):
		return certificate{"Expired", "bad", origin, leaf.NotAfter}
	case diag.EndsSoon(leaf):
		return certificate{"Expires soon", "warn", origin, leaf.NotAfter}
	}
	return certificate{"Valid", "good", origin, leaf.NotAfter}
}

func showOverview(r *request) error {
	nodes := r.listNodes(12)
	plugins, _ := r.admin.Plugins() // a member is shown none
	data := map[string]any{
		"Version": r.console.Version, "URL": r.console.PublicURL, "Began": r.console.Trend.Began,
		"Certificate": r.console.certificate(), "Nodes": nodes, "Approvals": r.admin.Approvals(),
		"Charts": r.console.charts(r.Query("period") == "day"), "Plugins": len(plugins),
		"Tools": r.toolWarnings(), "Allowances": r.admin.Allowances(),
		"Failing": slices.DeleteFunc(plugins, func(p pluginhost.Info) bool {
			return p.State == pluginhost.Running || p.State == pluginhost.Disabled
		}),
	}
	hasAccess := len(r.admin.Tokens()) > 0 || len(r.admin.Grants()) > 0
	if nodes.All == 0 || !hasAccess || r.awaitsFirstCall() {
		// The checklist that leads from a new broker to its first call.
		data["Guide"] = map[string]bool{"Paired": nodes.All > 0, "Linked": nodes.Online > 0, "HasCredential": hasAccess}
	}
	return r.show("overview.html", data)
}

// awaitsFirstCall holds only on a fleet's first day, since counts go no further back.
func (r *request) awaitsFirstCall() bool {
	if _, day := r.console.Trend.Last(time.Now(), 24, time.Hour); day.Calls > day.Errors {
		return false
	}
	for _, node := range r.admin.Nodes() {
		if node.Calls.Load() > 0 || time.Since(node.Record().PairedAt) > 24*time.Hour {
			return false
		}
	}
	return true
}

// chartHeight is that of the picture's coordinates, in which each bar is 4 wide.
const chartHeight = 60

type bar struct {
	X           int
	Y, Height   float64
	Explanation string
}

type chart struct {
	Title, Tone string
	// Figure sums the chart up, Aside adds to that, and Peak is the value of the tallest bar.
	Figure, Aside, Peak string
	Width               int
	Bars                []bar
}

func (c *Console) charts(wholeDay bool) []chart {
	count, each := 60, time.Minute
	if wholeDay {
		count, each = 48, 30*time.Minute
	}
	periods, sum := c.Trend.Last(time.Now(), count, each)
	whole := func(n float64) string { return humanize.Comma(int64(n)) }
	calls := chart{Title: "Calls", Figure: whole(float64(sum.Calls))}
	failures := chart{Title: "Errors", Figure: whole(float64(sum.Errors)), Tone: "bad"}
	latency := chart{Title: "Latency", Figure: "–"}
	if sum.Calls > 0 {
		failures.Aside = fmt.Sprintf("%.1f%% of calls", 100*float64(sum.Errors)/float64(sum.Calls))
		latency.Figure = milliseconds(sum.Quantile(0.5))
		latency.Aside = "median; 95% within " + milliseconds(sum.Quantile(0.95))
	}
	return []chart{
		calls.plot(periods, func(p *trend.Period) float64 { return float64(p.Calls) }, whole),
		failures.plot(periods, func(p *trend.Period) float64 { return float64(p.Errors) }, whole),
		latency.plot(periods, func(p *trend.Period) float64 { return p.Quantile(0.5) }, milliseconds),
	}
}

func (c chart) plot(periods []trend.Period, measure func(*trend.Period) float64, write func(float64) string) chart {
	c.Width = 4 * len(periods)
	var peak float64
	for i := range periods {
		peak = max(peak, measure(&periods[i]))
	}
	for i := range periods {
		if value := measure(&periods[i]); value > 0 {
			height := max(chartHeight*value/peak, 1.5)
			explanation := write(value) + " from " + periods[i].Start.UTC().Format("15:04 UTC")
			c.Bars = append(c.Bars, bar{4 * i, chartHeight - height, height, explanation})
			c.Peak = write(peak)
		}
	}
	return c
}
