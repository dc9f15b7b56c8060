//go:build browser

package console

import (
	"context"
	"encoding/json"
	"testing"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/browser"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
)

func TestInABrowserTheOwnerCancelsRunningWork(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.Pair("laptop")
	gate := mock.NewGate()
	config := testbed.WithTools(agentlink.Tool{Name: "build",
		Handler: func(ctx context.Context, call *agentlink.Call) (json.RawMessage, error) {
			call.Progress(3, 10, "Compiling <b>main.c</b>")
			return gate.Tool().Handler(ctx, call)
		}})
	config.StateDir = d.StateDir
	t.Cleanup(testbed.RunUntilStopped(t, func(ctx context.Context) error { return agentlink.Run(ctx, config) }))
	d.AwaitOnline()
	tab := browser.NewOwnersTab(d)
	tab.Menu("Activity")

	d.WithToken(d.NewToken("ci")).Call("fleet_call", `{"tool":"build","wait_seconds":0}`).Text(t)
	tab.Shows("Running", "build on laptop, for ci", "Compiling <b>main.c</b>")
	tab.Confirm("Cancel call", "Cancel the call of build by ci?")
	tab.Await("The call is cancelled")
	check.Receive(t, gate.Cancelled)
}
