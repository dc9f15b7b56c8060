package link

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

func TestAnotherLinkVersionIsShownOnBothEndsUntilItIsMended(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	m := testbed.NewMachine(t)
	n := b.Pair("n", b.URL)
	must.Get(b.OpenLink(n.Token, 1, "t")).Close(nil)
	b.AwaitOnline("n", false)
	for range 2 {
		conn := must.Get(b.DialLink(n.Token))
		conn.Send(wire.Frame{Kind: wire.KindHello, Payload: []byte(`{"version":0,"boot":{"of":"another form"}}`)})
		_, err := conn.Receive()
		check.Contains(t, fmt.Sprint(err), "VERSION_MISMATCH", "Upgrade agentlink")
	}
	check.Equal(t, "lines in the log", strings.Count(b.Log.String(), "VERSION_MISMATCH"), 1)
	b.Call("t", `{"node_id":"n"}`).Fails(t, "NODE_OFFLINE", "link version 0")

	ad := b.NewAgentDock("dock")
	ad.Hello["protocol_version"] = "3"
	_, err := ad.Dial()
	check.Contains(t, fmt.Sprint(err), "VERSION_MISMATCH")
	list := "nexusd node list --data-dir " + b.Config.DataDir
	check.Contains(t, m.Sh(list), "n: VERSION_MISMATCH: The node speaks link version 0", "dock: VERSION_MISMATCH")
	findings := m.ShFails("nexusd doctor --wait 100ms --data-dir " + b.Config.DataDir)
	check.Contains(t, findings, "Refused for the version")
	check.Lacks(t, findings, "share the identity")

	ad.Hello["protocol_version"] = "2"
	ad.Connect()
	n.Connect(testbed.WithTools(mock.Echo)).Stop()
	check.Lacks(t, m.Sh(list), "VERSION_MISMATCH")
}

func TestAgentlinkSaysThatItsLinkVersionIsRefused(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	m := testbed.NewMachine(t)
	n := b.Pair("n", b.URL)
	laterBroker := httptest.NewServer(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		session := must.Get(wire.AcceptWebSocket(rw, r))
		conn := wire.NewConn(session, must.Get(session.Accept(context.Background())), wire.DefaultTiming(), 1<<20)
		defer conn.Wait()
		must.Get(conn.Receive())
		conn.Goodbye(fault.New(fault.VersionMismatch, "Upgrade agentlink on the node."))
		_, _ = conn.Receive() // the node hangs up
	}))
	t.Cleanup(laterBroker.Close)
	identity := filepath.Join(n.Config.StateDir, "identity.json")
	paired := must.Get(os.ReadFile(identity))
	must.Do(os.WriteFile(identity, []byte(strings.Replace(string(paired), b.URL, laterBroker.URL, 1)), 0o600))
	n.Start(testbed.WithTools(mock.Echo)).Log.Await(t, "VERSION_MISMATCH: Upgrade agentlink on the node.")

	// While that process runs, the status command asks a real broker that has refused the node.
	must.Do(os.WriteFile(identity, paired, 0o600))
	check.Contains(t, fmt.Sprint(testbed.SendHello(must.Get(b.DialLink(n.Token)), 0, 1)), "VERSION_MISMATCH")
	check.Contains(t, m.ShFails("agentlink status --wait 100ms --state-dir "+n.Config.StateDir), "refuses its link",
		"link version 0")
}
