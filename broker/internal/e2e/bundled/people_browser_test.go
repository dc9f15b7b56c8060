//go:build browser

package bundled

import (
	"net/http"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/browser"
)

func TestInABrowserAPersonAllowsAnotherAndTheyTalk(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	o := pageOwner{browser.NewOwnersTab(d)}
	d.InviteAgent("create ada")
	ben := d.NewUser("ben --role member")
	say := func(text string) testbed.Response {
		return ben.API(http.MethodPost, "/v1/chat/messages", object{"to": "self@admin", "text": text})
	}
	o.Menu("Live")
	o.Press("Other people")
	o.Shows("self@admin", "You have allowed nobody yet")
	o.Fill("#allow [name=person]", "ben")
	o.Tick("ada")
	o.Press("Allow")
	o.Shows("ben may write to you and to ada.")
	o.Fits("live-people")

	say("Hello").Contains(t, http.StatusOK)
	o.Fill("[name=to]", "self@ben", "[name=text]", "Hello to you")
	o.Press("Send")
	o.Shows("ben sees all that is written here")
	say("[[need-key: BANK]]").Contains(t, http.StatusOK)
	o.say("", "No")
	o.awaitConversation("", []chatMessage{
		{"self@ben", "Hello"}, {"owner", "Hello to you"}, {"self@ben", "[[need-key: BANK]]"}, {"owner", "No"},
	})
	o.Fits("live-shared")
	o.Press("Allow or stop")
	o.Press("Stop")
	o.Shows("Messages to and from ben are stopped.")
	say("Again").Contains(t, http.StatusNotFound)
}
