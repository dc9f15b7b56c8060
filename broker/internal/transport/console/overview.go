package console

import (
	"slices"
	"time"

	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/internal/diag"
)

// certificate describes the one that is served. Tone is the class of its badge.
type certificate struct {
	State, Tone, Source string
	Expires             time.Time
}

func (c *Console) certificate() certificate {
	leaf, source := c.Edge.Certificate()
	words := map[diag.CertificateSource]string{
		diag.FromACME: "Renewed automatically", diag.FromFiles: "From files", diag.FromOwnCA: "Self-signed",
	}[source]
	switch {
	case source == diag.NoTLS:
		return certificate{State: "None", Source: "Plain HTTP, for loopback or a proxy"}
	case leaf == nil:
		return certificate{State: "Not there yet", Tone: "warn", Source: "The broker's log says why"}
	case time.Now().After(leaf.NotAfter):
		return certificate{"Expired", "bad", words, leaf.NotAfter}
	case diag.EndsSoon(leaf):
		return certificate{"Expires soon", "warn", words, leaf.NotAfter}
	}
	return certificate{"Valid", "good", words, leaf.NotAfter}
}

// guide is the way from a new broker to its first call.
type guide struct{ Paired, Linked, HasCredential bool }

func (c *Console) showOverview(v *request) error {
	nodes, plugins := c.listNodes(v, 12), c.Plugins.List()
	data := map[string]any{
		"Version": c.Version, "URL": c.PublicURL, "Began": c.Trend.Began, "Certificate": c.certificate(),
		"Nodes": nodes, "Approvals": c.Approvals.List(), "Charts": c.charts(v.Query("period") == "day"),
		"Plugins": len(plugins),
		"Failing": slices.DeleteFunc(plugins, func(p pluginhost.Info) bool {
			return p.State == pluginhost.Running || p.State == pluginhost.Disabled
		}),
	}
	hasCredential := len(c.Credentials.Tokens()) > 0 || len(c.Credentials.Grants()) > 0
	if nodes.All == 0 || !hasCredential || c.awaitsFirstCall() {
		data["Guide"] = guide{nodes.All > 0, nodes.Online > 0, hasCredential}
	}
	return v.show("overview.html", data)
}

// awaitsFirstCall holds only on a fleet's first day, since counts begin anew at each start.
func (c *Console) awaitsFirstCall() bool {
	for _, node := range c.Fleet.Nodes() {
		if node.Calls.Load() > 0 || time.Since(node.Record().PairedAt) > 24*time.Hour {
			return false
		}
	}
	return true
}
