//go:build browser

package console

import (
	"testing"

	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/browser"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestACommandLineLogsInInABrowser(t *testing.T) {
	t.Parallel()
	d, laptop := testbed.NewDaemon(t), testbed.NewLaptop(t)
	d.InitOwner()
	d.NewUser("ada --role member")
	command := must.Decode[admin.Identity](d.Sh("nexusd whoami --json")).LoginCommand
	denied, login := laptop.StartLogin(command), laptop.StartLogin(command)

	tab := browser.NewTab(t, "status of 400")
	tab.Open(login.Link)
	tab.Fill("[name=user]", "ada", "[name=password]", testbed.UserPassword)
	tab.Press("Sign in")
	tab.Shows("Sign a command line in?", "ada (member)", "The same address as this browser's")
	tab.Fits("login")
	tab.Fill("[name=code]", denied.Code)
	tab.Click("Allow")
	tab.Await("That is not this request's code")
	tab.AwaitValue("document.readyState", "complete") // until then the script may put the refused code back
	tab.Set("[name=code]", login.Code)
	tab.Press("Allow")
	tab.Await("Go back to your terminal", "nexusd login on")
	check.Equal(t, "the status of nexusd login", login.ExitStatus(), 0)
	check.Contains(t, laptop.Sh("nexusd whoami"), "ada (member)")

	tab.Open(denied.Link)
	tab.Press("Deny")
	tab.Await("The login is denied")
	check.Equal(t, "the status after a denial", denied.ExitStatus(), 1)
}
