package console

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"strconv"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/internal/mcp"
)

// The script loads every page again and again. That is cheap for a page that the broker makes from its memory. One
// that a node or a plugin fills has a version, and is made again only when that has changed.

const (
	// versionHeader has the version of the page that the script shows.
	versionHeader = "X-Console-Version"
	// idleHeader has the seconds since the user last touched that page.
	idleHeader = "X-Console-Idle"

	minNodeRefresh = 30 * time.Second
	maxNodeRefresh = time.Hour
)

// nodeRefresh is how often a page asks its node for the changes that a node does not announce. Each read is audited,
// so a page that is left alone asks ever less often: it is never behind by more than a quarter of that time.
func nodeRefresh(idle time.Duration) time.Duration {
	interval := minNodeRefresh
	for interval < maxNodeRefresh && 2*interval <= idle/4 {
		interval *= 2
	}
	return min(interval, maxNodeRefresh)
}

func (r *request) idle() time.Duration {
	seconds, _ := strconv.ParseUint(r.Header.Get(idleHeader), 10, 32) // a page that is being opened has none
	return time.Duration(seconds) * time.Second
}

// unchanged gives the page the version that parts stand for. If the script has that one, it answers the request.
func (r *request) unchanged(parts ...any) bool {
	// A form's token starts anew with the sign-in.
	sum := sha256.Sum256(mcp.Encode(append(parts, r.console.Version, r.SignIn.ID, r.Rights())))
	r.version = fmt.Sprintf("%x", sum[:8])
	if r.Method != http.MethodGet || r.Header.Get(versionHeader) != r.version {
		return false
	}
	r.w.WriteHeader(http.StatusNoContent)
	return true
}

func (r *request) stampOf(nodeID string) string {
	if found, err := r.admin.FindNode(nodeID); err == nil {
		return found.Stamp()
	}
	return ""
}

func (r *request) nodeUnchanged(node fleet.Info) bool {
	period := time.Now().Truncate(nodeRefresh(r.idle()))
	if r.URL.Path == filesPath && r.Query("q") != "" { // a search may read a whole disk
		period = time.Time{}
	}
	return r.unchanged(node.Record, node.Online, r.stampOf(node.ID), period)
}

func (r *request) pluginUnchanged(page pluginhost.Page) bool {
	version, err := r.admin.PageVersion(page)
	// After an error, the page says what is wrong.
	return err == nil && r.unchanged(version)
}

// follows reports whether loading the page's address would show the same page. A form's answer may be the only place
// where a result or a secret is shown.
func (r *request) follows(status int) bool {
	return r.Method == http.MethodGet && r.problem == nil && (status == http.StatusOK || r.version != "")
}
