package console

import (
	"fmt"
	"slices"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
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
	nodes := r.listNodes(r.admin.Nodes(), 12)
	plugins, _ := r.admin.Plugins() // a member is shown none
	data := map[string]any{
		"Version": r.console.Version, "URL": r.console.PublicURL, "Began": r.console.began,
		"Nodes": nodes, "Approvals": r.admin.Approvals(),
		"Charts": r.charts(r.Query("period") == "day"), "Plugins": len(plugins),
		"Tools": r.toolWarnings(), "Allowances": r.admin.Allowances(),
		"Failing": slices.DeleteFunc(plugins, func(p pluginhost.Info) bool {
			return p.State == pluginhost.Running || p.State == pluginhost.Disabled
		}),
	}
	if r.Inspects() {
		data["Certificate"] = r.console.certificate()
	}
	if r.Acts() {
		data["Guide"] = r.guide()
	}
	return r.show("overview.html", data)
}

// guide is the checklist that leads a user to their first call, or nil once that is behind them.
func (r *request) guide() map[string]bool {
	var reaches, paired, linked, called bool
	const countedFor = 24 * time.Hour
	for _, node := range r.admin.Nodes() {
		if record := node.Record(); r.checkReach(record) == nil {
			manages := r.MayChange(record.UserID)
			reaches, paired, linked = true, paired || manages, linked || manages && node.Link.Status().Online
			// Counts go back only a day, so whoever has had a node for longer is not new.
			called = called || min(time.Since(record.PairedAt), time.Since(r.Me().CreatedAt)) > countedFor ||
				manages && node.Calls.Load() > 0
		}
	}
	if _, day, err := r.admin.Trend(24, time.Hour); err == nil && day.Calls > day.Errors {
		called = true
	}
	credentials := r.admin.Tokens()
	for _, grant := range r.admin.Grants() {
		credentials = append(credentials, grant.Token)
	}
	credentials = slices.DeleteFunc(credentials, func(t authn.Token) bool { return t.UserID != r.Me().ID })
	isUsed := func(t authn.Token) bool {
		use := r.admin.UseOf(t)
		return use.Calls > use.Failed
	}
	if reaches && len(credentials) > 0 && (called || slices.ContainsFunc(credentials, isUsed)) {
		return nil
	}
	return map[string]bool{"Paired": paired, "Linked": linked, "HasCredential": len(credentials) > 0}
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

// charts is nil for a user who may not see everybody's calls.
func (r *request) charts(wholeDay bool) []chart {
	count, each := 60, time.Minute
	if wholeDay {
		count, each = 48, 30*time.Minute
	}
	periods, sum, err := r.admin.Trend(count, each)
	if err != nil {
		return nil
	}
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
