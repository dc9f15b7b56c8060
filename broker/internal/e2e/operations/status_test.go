package operations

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
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/wire"
)

// copyAt is a state directory with the node's identity, as if it had paired at endpoint.
func copyAt(n *testbed.Node, endpoint string) string {
	dir := n.Broker.T.TempDir()
	identity := n.Identity
	identity.Endpoint = endpoint
	must.Do(os.WriteFile(filepath.Join(dir, "identity.json"), []byte(must.Encode(identity)), 0o600))
	return dir
}

func diagnose(t *testing.T, stateDir string, wait time.Duration) agentlink.Diagnosis {
	return agentlink.Diagnose(t.Context(),
		agentlink.DiagnoseOptions{StateDir: stateDir, Wait: wait, Resolver: onLoopback})
}

func TestStatusLeavesALinkAndItsCallsAlone(t *testing.T) {
	testbed.OverEachTransport(t, func(t *testing.T, b *testbed.Broker) {
		g := mock.NewGate()
		n := b.NewNode("n", testbed.WithTools(g.Tool()))
		called := b.StartGatedCall(g)
		links := strings.Count(b.Log.String(), `"message":"node `)
		for range 20 { // more than the connections that one node may hold
			d := diagnose(t, n.Config.StateDir, check.Timeout)
			check.Equal(t, "problems", problems(t, d.Report), "")
			check.Equal(t, "state", fmt.Sprint(d.Running, d.Online, len(d.Findings)), "true true 8")
		}
		g.Release()
		check.Receive(t, called).Text(t)
		check.Equal(t, "links made or lost", strings.Count(b.Log.String(), `"message":"node `), links)
		check.Equal(t, "warning", b.NodeInfo("n").Warning, "")
		check.Contains(t, reported(diagnose(t, copyAt(n, b.URL), check.Timeout).Report, "process"), "warn: ",
			"a copy of this state directory")
	})
}

func TestStatusNamesEachFaultOnTheWayToTheBroker(t *testing.T) {
	t.Parallel()
	b := newProxiedBroker(t, "127.0.0.1")
	n := b.Pair("n", b.URL)
	dir := copyAt(n, b.publicURL)
	withClock := func(off time.Duration) proxyFault {
		return proxyFault{answer: func(w http.ResponseWriter, r *http.Request, broker http.Handler) {
			if r.URL.Path == wire.StatusPath {
				fmt.Fprint(w, must.Encode(wire.NodeStatus{ID: n.NodeID, Enabled: true, Time: time.Now().Add(off)}))
			} else {
				broker.ServeHTTP(w, r)
			}
		}}
	}
	for _, c := range []struct {
		proxyFault
		problems, words string
	}{
		{proxyFault{}, "", "Open UDP port"},
		{dropping("Upgrade", "Connection"), "fail websocket", "proxy_set_header Upgrade"},
		{dropping("Authorization"), "fail token", "drops the Authorization header"},
		{refusing(502, always), "fail token", "502 Bad Gateway"},
		{withClock(-5 * time.Hour), "warn clock", "The broker's clock is 5 hours behind this machine's"},
		{proxyFault{certificate: certificateFor("other.test", -day, 89*day, &b.ca)}, "fail tls", "for another name"},
		{proxyFault{certificate: certificateFor(domain, -87*day, 3*day, &b.ca)}, "warn tls", "expires in 3 days"},
		{proxyFault{certificate: certificateFor(domain, -day, 89*day, nil),
			answer: func(http.ResponseWriter, *http.Request, http.Handler) {
				t.Error("a request went to a server that is not trusted")
			}}, "fail tls", "not from the CA that was pinned"},
	} {
		b.fault.Store(&c.proxyFault)
		d := diagnose(t, dir, shortWait)
		check.Equal(t, c.words, problems(t, d.Report, "process", "udp"), c.problems)
		check.Contains(t, must.Encode(d), c.words)
		check.Lacks(t, must.Encode(d), n.Token)
	}
	check.Equal(t, "an unknown name", problems(t, diagnose(t, copyAt(n, "https://unknown.test"), shortWait).Report),
		"fail dns, fail process")
	check.Equal(t, "a closed port",
		problems(t, diagnose(t, copyAt(n, fmt.Sprint("https://127.0.0.1:", testbed.FreePort())), shortWait).Report),
		"fail port, fail process")

	n.Start(testbed.WithTools(mock.Echo)).AwaitLink("tcp")
	b.ChangeNode("n", fleet.Change{Enabled: new(false)})
	check.Contains(t, must.Encode(diagnose(t, n.Config.StateDir, shortWait)), "nexusd node enable "+n.NodeID,
		"runs, but has no link")
	b.Manage(http.MethodDelete, "/v1/nodes/n", nil, nil)
	check.Contains(t, reported(diagnose(t, n.Config.StateDir, shortWait).Report, "token"), "fail: ", "nexusd pair")
}

func TestStatusSeesAProcessUntilItIsKilled(t *testing.T) {
	t.Parallel()
	b := newProxiedBroker(t)
	proxy, tunnels := newConnectProxy(t, b.Config.Listen)
	// Only the proxy knows where the domain is, and this machine has no NO_PROXY.
	m := testbed.NewMachine(t, "HTTPS_PROXY="+proxy)
	check.Contains(t, m.ShFails("agentlink status"), "FAIL  pairing", "nexusd pair")
	m.Sh(b.NewPairingCode().Command + " --name n")
	process := m.Start("agentlink run")
	b.AwaitOnline("n", true)
	before := tunnels.Load()
	check.Contains(t, m.Sh("agentlink status"), "online over tcp", "The HTTP proxy at", "QUIC would go around it",
		"Nothing is wrong.")
	check.Equal(t, "it went through the proxy", tunnels.Load() > before, true)
	process.Stop(syscall.SIGKILL)
	b.AwaitOnline("n", false)
	d := must.Decode[agentlink.Diagnosis](m.ShFails("agentlink status --json"))
	check.Equal(t, "after a kill", fmt.Sprint(d.Running, " ", problems(t, d.Report)), "false fail process")
}
