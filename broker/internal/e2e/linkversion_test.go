package e2e

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

func TestAnotherLinkVersionIsShownOnBothEndsUntilItIsMended(t *testing.T) {
	t.Parallel()
	w, m := newWorld(t), newMachine(t)
	n := w.pair("n", w.url)
	value(w.link(n.Token, 1, "t")).Close(nil)
	w.awaitOnline("n", false)
	for range 2 {
		conn := value(w.dial(n.Token))
		conn.Send(wire.Frame{Kind: wire.KindHello, Payload: []byte(`{"version":0,"boot":{"of":"another form"}}`)})
		_, err := conn.Receive()
		contains(t, fmt.Sprint(err), "VERSION_MISMATCH", "Upgrade agentlink")
	}
	equal(t, "lines in the log", strings.Count(w.log.String(), "VERSION_MISMATCH"), 1)
	w.call("t", `{"node_id":"n"}`).fails(t, "NODE_OFFLINE", "link version 0")

	d := w.newDock("dock")
	d.hello["protocol_version"] = "3"
	_, err := d.dial()
	contains(t, fmt.Sprint(err), "VERSION_MISMATCH")
	list := "nexusd node list --data-dir " + w.config.DataDir
	contains(t, m.sh(list), "n: VERSION_MISMATCH: The node speaks link version 0", "dock: VERSION_MISMATCH")
	findings := m.refused("nexusd doctor --wait 100ms --data-dir " + w.config.DataDir)
	contains(t, findings, "Refused for the version")
	lacks(t, findings, "share the identity")

	d.hello["protocol_version"] = "2"
	d.connect()
	n.serve(serving(echo)).stop()
	lacks(t, m.sh(list), "VERSION_MISMATCH")
}

func TestAgentlinkSaysThatItsLinkVersionIsRefused(t *testing.T) {
	t.Parallel()
	w, m := newWorld(t), newMachine(t)
	n := w.pair("n", w.url)
	laterBroker := httptest.NewServer(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		session := value(wire.AcceptWebSocket(rw, r))
		conn := wire.NewConn(session, value(session.Accept(context.Background())), wire.DefaultTiming(), 1<<20)
		defer conn.Wait()
		value(conn.Receive())
		conn.Goodbye(fault.New(fault.VersionMismatch, "Upgrade agentlink on the node."))
		_, _ = conn.Receive() // the node hangs up
	}))
	t.Cleanup(laterBroker.Close)
	identity := filepath.Join(n.config.StateDir, "identity.json")
	paired := value(os.ReadFile(identity))
	must(os.WriteFile(identity, []byte(strings.Replace(string(paired), w.url, laterBroker.URL, 1)), 0o600))
	n.launch(serving(echo)).log.await(t, "VERSION_MISMATCH: Upgrade agentlink on the node.")

	// While that process runs, the status command asks a real broker that has refused the node.
	must(os.WriteFile(identity, paired, 0o600))
	contains(t, fmt.Sprint(hello(value(w.dial(n.Token)), 0, 1)), "VERSION_MISMATCH")
	contains(t, m.refused("agentlink status --wait 100ms --state-dir "+n.config.StateDir), "refuses its link",
		"link version 0")
}
