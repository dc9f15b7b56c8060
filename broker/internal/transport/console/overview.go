package console

import (
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/internal/diag"
	"github.com/nexusd/nexusd/sdk/page"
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

// guide is the checklist that leads from a new broker to its first call.
type guide struct{ Paired, Linked, HasCredential bool }

func showOverview(r *request) error {
	nodes := r.listNodes(12)
	plugins := r.admin.Plugins()
	data := map[string]any{
		"Version": r.console.Version, "URL": r.console.PublicURL, "Began": r.console.Trend.Began,
		"Certificate": r.console.certificate(), "Nodes": nodes, "Approvals": r.admin.Approvals(),
		"Charts": r.console.charts(r.Query("period") == "day"), "Plugins": len(plugins),
		"Failing": slices.DeleteFunc(plugins, func(p pluginhost.Info) bool {
			return p.State == pluginhost.Running || p.State == pluginhost.Disabled
		}),
	}
	hasCredential := len(r.admin.Tokens()) > 0 || len(r.admin.Grants()) > 0
	if nodes.All == 0 || !hasCredential || r.awaitsFirstCall() {
		data["Guide"] = guide{nodes.All > 0, nodes.Online > 0, hasCredential}
	}
	return r.show("overview.html", data)
}

// awaitsFirstCall holds only on a fleet's first day, since counts begin anew at each start.
func (r *request) awaitsFirstCall() bool {
	for _, node := range r.admin.Nodes() {
		if node.Calls.Load() > 0 || time.Since(node.Record().PairedAt) > 24*time.Hour {
			return false
		}
	}
	return true
}

const recordsPerPage = 50

func showActivity(r *request) error {
	var filter []any
	param := func(name string) string {
		filter = append(filter, name, r.Query(name))
		return strings.TrimSpace(r.Query(name))
	}
	q := audit.Query{
		Who: param("who"), Node: param("node"), Tool: param("tool"), Action: param("action"), Outcome: param("outcome"),
		Limit: recordsPerPage,
	}
	log, err := r.admin.BrowseAudit(r.Query("from"), q)
	if err != nil {
		return err
	}
	return r.show("activity.html", map[string]any{
		"Approvals": r.admin.Approvals(), "Log": log, "Filtered": q != audit.Query{Limit: recordsPerPage},
		"Newest": page.Link(activityPath, filter...),
		"Older":  page.Link(activityPath, append(filter, "from", log.Older)...),
	})
}

func decide(r *request) error {
	allow := r.PostFormValue("do") == "allow"
	_, err := r.admin.Decide(r.PostFormValue("id"), allow)
	if allow {
		return r.reload(err, "The call is allowed, and runs.")
	}
	return r.reload(err, "The call is denied, and did not run.")
}
