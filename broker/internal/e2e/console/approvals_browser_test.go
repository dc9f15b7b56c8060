//go:build browser

package console

import (
	"context"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/browser"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
)

func TestInABrowserTheOwnerAllowsRequestsWhoseClientHasLeft(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	tab := browser.NewOwnersTab(d)
	caller := d.WithToken(d.NewToken("asker --approve"))
	callAndLeave := func(file string) {
		ctx, leave := context.WithCancel(t.Context())
		defer leave()
		go caller.CallModern(ctx, "recall_write",
			`{"target":"markdown","action":"delete","confirmed":true,"path":"recall/`+file+`"}`)
		check.Eventually(t, "the call", func() bool { return strings.Contains(d.Sh("nexusd approval list"), file) })
	}
	tab.Menu("Activity")
	callAndLeave("one.md")
	tab.Shows("Client left", "one.md", "runs nothing")
	tab.Confirm("Allow", "one.md")
	tab.Await("nothing ran", "Once, with the arguments")

	callAndLeave("two.md")
	tab.Await("Client left", "two.md")
	tab.Confirm("Allow tool for an hour", "any arguments")
	tab.Shows("Allowed without asking", "With any arguments")
	tab.Press("End")
	tab.Await("The allowance has ended")
	check.Lacks(t, d.Sh("nexusd approval allowances"), "one identical call")
}
