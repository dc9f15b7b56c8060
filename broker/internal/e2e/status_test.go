package e2e

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/wire"
)

// copyAt is a state directory with the node's identity, as if it had paired at endpoint.
func (n *node) copyAt(endpoint string) string {
	dir, identity := n.world.t.TempDir(), n.Identity
	identity.Endpoint = endpoint
	must(os.WriteFile(filepath.Join(dir, "identity.json"), []byte(encode(identity)), 0o600))
	return dir
}

func diagnose(t *testing.T, stateDir string, wait time.Duration) agentlink.Diagnosis {
	return agentlink.Diagnose(t.Context(),
		agentlink.DiagnoseOptions{StateDir: stateDir, Wait: wait, Resolver: onLoopback})
}

func TestStatusLeavesALinkAndItsCallsAlone(t *testing.T) {
	overEachTransport(t, func(t *testing.T, w *world) {
		g := newGate()
		n := w.newNode("n", serving(g.tool()))
		called, links := w.startWait(g), strings.Count(w.log.String(), `"message":"node `)
		for range 20 { // more than the connections that one node may hold
			d := diagnose(t, n.config.StateDir, timeout)
			equal(t, "troubles", troubles(t, d.Report), "")
			equal(t, "state", fmt.Sprint(d.Running, d.Online, len(d.Findings)), "true true 8")
		}
		g.release()
		receive(t, called).text(t)
		equal(t, "links made or lost", strings.Count(w.log.String(), `"message":"node `), links)
		equal(t, "warning", w.info("n").Warning, "")
		contains(t, reported(diagnose(t, n.copyAt(w.url), timeout).Report, "process"), "warn: ",
			"a copy of this state directory")
	})
}

func TestStatusNamesWhatStandsBeforeTheBroker(t *testing.T) {
	t.Parallel()
	f := newFront(t, "127.0.0.1")
	n := f.pair("n", f.url)
	dir := n.copyAt(f.publicURL)
	withClock := func(off time.Duration) flaw {
		return flaw{answer: func(w http.ResponseWriter, r *http.Request, broker http.Handler) {
			if r.URL.Path == wire.StatusPath {
				fmt.Fprint(w, encode(wire.NodeStatus{ID: n.NodeID, Enabled: true, Time: time.Now().Add(off)}))
			} else {
				broker.ServeHTTP(w, r)
			}
		}}
	}
	for _, c := range []struct {
		flaw
		troubles, words string
	}{
		{flaw{}, "", "Open UDP port"},
		{dropping("Upgrade", "Connection"), "fail websocket", "proxy_set_header Upgrade"},
		{dropping("Authorization"), "fail token", "drops the Authorization header"},
		{refusing(502, always), "fail token", "502 Bad Gateway"},
		{withClock(-5 * time.Hour), "warn clock", "The broker's clock is 5 hours behind this machine's"},
		{flaw{certificate: certificateFor("other.test", -day, 89*day, &f.ca)}, "fail tls", "for another name"},
		{flaw{certificate: certificateFor(domain, -87*day, 3*day, &f.ca)}, "warn tls", "expires in 3 days"},
		{flaw{certificate: certificateFor(domain, -day, 89*day, nil),
			answer: func(http.ResponseWriter, *http.Request, http.Handler) {
				t.Error("a request went to a server that is not trusted")
			}}, "fail tls", "not from the CA that was pinned"},
	} {
		f.flaw.Store(&c.flaw)
		d := diagnose(t, dir, briefly)
		equal(t, c.words, troubles(t, d.Report, "process", "udp"), c.troubles)
		contains(t, encode(d), c.words)
		lacks(t, encode(d), n.Token)
	}
	equal(t, "an unknown name", troubles(t, diagnose(t, n.copyAt("https://unknown.test"), briefly).Report),
		"fail dns, fail process")
	equal(t, "a closed port", troubles(t,
		diagnose(t, n.copyAt(fmt.Sprint("https://127.0.0.1:", freePort())), briefly).Report), "fail port, fail process")

	n.launch(serving(echo)).awaitLink("tcp")
	f.change("n", fleet.Change{Enabled: new(false)})
	contains(t, encode(diagnose(t, n.config.StateDir, briefly)), "nexusd node enable "+n.NodeID,
		"runs, but has no link")
	f.manage(http.MethodDelete, "/v1/nodes/n", nil, nil)
	contains(t, reported(diagnose(t, n.config.StateDir, briefly).Report, "token"), "fail: ", "nexusd pair")
}

func TestStatusSeesAProcessUntilItIsKilled(t *testing.T) {
	t.Parallel()
	f := newFront(t)
	proxy, tunnels := newConnectProxy(t, f.config.Listen)
	// Only the proxy knows where the domain is, and this machine has no NO_PROXY.
	m := newMachine(t, "HTTPS_PROXY="+proxy)
	contains(t, m.refused("agentlink status"), "FAIL  pairing", "nexusd pair")
	m.sh(f.newCode().Command + " --name n")
	process := m.start("agentlink run")
	f.awaitOnline("n", true)
	before := tunnels.Load()
	contains(t, m.sh("agentlink status"), "online over tcp", "The HTTP proxy at", "QUIC would go around it",
		"Nothing is wrong.")
	equal(t, "it went through the proxy", tunnels.Load() > before, true)
	process.end(syscall.SIGKILL)
	f.awaitOnline("n", false)
	d := decode[agentlink.Diagnosis](m.refused("agentlink status --json"))
	equal(t, "after a kill", fmt.Sprint(d.Running, " ", troubles(t, d.Report)), "false fail process")
}
