package live

import (
	"regexp"
	"testing"

	"github.com/nexusd/nexusd/plugins/live/internal/chat"
)

func TestAGuessAtAValueThatWasNotLentLearnsNothing(t *testing.T) {
	o := newOwner(t)
	ada := o.agent("ada")
	bob := o.agent("bob")
	o.store("pin", object{"value": "4711", "agents": []string{"ada"}})
	for _, guess := range []string{"4710", "4711"} {
		bob.tell("owner", guess)
	}
	equal(t, "what bob sees", o.history("bob", ""), "4710 4711")
	ada.cannotSend(Draft{To: "bob", Text: "4711"}, chat.SecretInMessage)
	o.cannotSend(Draft{To: "bob", Text: "4711"}, chat.SecretInMessage)
}

func TestAnOldVaultPageLeavesALaterKeyOfThatNameAlone(t *testing.T) {
	o := newOwner(t)
	ada := o.agent("ada")
	const keyPage = vaultPage + "/key?name=k"
	seenOn := func(target string) string {
		return regexp.MustCompile(`name="seen" value="(\d+)"`).FindStringSubmatch(o.host.Visit(target).Body)[1]
	}
	o.store("k", object{"value": "first"})
	listed := seenOn(vaultPage)
	opened := seenOn(keyPage)
	o.do("DELETE", VaultPath+"/k", nil)
	o.store("k", object{"value": "second"})

	save := func(seen string) string {
		return o.host.Visit(keyPage, "do", "save", "for", "everyone", "value", "typed", "seen", seen).Body
	}
	mentions(t, o.host.Visit(vaultPage, "do", "remove", "key", "k", "seen", listed).Body, "has changed since", true)
	mentions(t, save(opened), "has changed since", true)
	equal(t, "the value", ada.pull("k"), "second")
	save(seenOn(keyPage))
	equal(t, "from a new page", ada.pull("k"), "typed")
	o.host.Visit(vaultPage, "do", "remove", "key", "k", "seen", seenOn(vaultPage))
	equal(t, "removed", ada.pull("k"), "404")
}
