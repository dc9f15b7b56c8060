//go:build browser

package console

import (
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/browser"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
)

func TestInABrowserTheOwnerAddsTestsAndRemovesAReceiver(t *testing.T) {
	t.Parallel()
	d, ntfy := testbed.NewDaemon(t), mock.NewReceiver(t)
	tab := browser.NewOwnersTab(d)
	tab.Menu("Notifications")
	tab.Fill("[name=name]", "phone", "[name=url]", ntfy.URL+"/topic")
	tab.Press("Add")
	tab.Await("phone is added", "Untried")
	tab.Press("Test")
	tab.Shows("has taken the test notice", "Working", "all events", "live.message")
	ntfy.Await("notify.test")
	tab.Confirm("Remove", "The notices that wait")
	tab.Await("phone is removed", "no receiver yet")
}
