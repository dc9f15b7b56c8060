package console

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/mcp"
)

// The script loads every page again and again. That is cheap for a page that the broker makes from its memory. One
// that a node or a plugin fills has a version, and is made again only when that has changed.

// versionHeader has the version of the page that the script shows.
const versionHeader = "X-Console-Version"

// nodeRefresh is how often a page asks its node for the changes that a node does not announce. Each read is audited.
const nodeRefresh = 30 * time.Second

// unchanged gives the page the version that parts stand for. If the script has that one, it answers the request.
func (r *request) unchanged(parts ...any) bool {
	sum := sha256.Sum256(mcp.Encode(append(parts, r.console.Trend.Began))) // counters start anew with the broker
	r.version = fmt.Sprintf("%x", sum[:8])
	if r.Method != http.MethodGet || r.Header.Get(versionHeader) != r.version {
		return false
	}
	r.w.WriteHeader(http.StatusNoContent)
	return true
}

func (r *request) nodeUnchanged(node fleet.Info) bool {
	var changes uint64
	if found, err := r.admin.FindNode(node.ID); err == nil {
		changes = found.Changes.Load()
	}
	period := time.Now().Truncate(nodeRefresh)
	if r.URL.Path == filesPath && r.Query("q") != "" { // a search may read a whole disk
		period = time.Time{}
	}
	return r.unchanged(node.Record, node.Online, changes, period)
}

func (r *request) pluginUnchanged(plugin string) bool {
	info, _ := r.admin.Plugin(plugin) // the page will say what is wrong
	settings, _ := r.admin.Settings(plugin)
	data, _ := r.admin.PluginDataVersion(plugin)
	return r.unchanged(info.State, info.PID, data, settings.Values, settings.Secrets)
}

// follows reports whether loading the page's address would show the same page. A form's answer may be the only place
// where a result or a secret is shown.
func (r *request) follows(status int) bool {
	return r.Method == http.MethodGet && r.problem == nil && (status == http.StatusOK || r.version != "")
}
