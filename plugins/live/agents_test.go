package live

import (
	"strings"
	"testing"

	"github.com/nexusd/nexusd/plugins/live/internal/chat"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

func TestAnAgentsNameIsSafeInAShellAndUnique(t *testing.T) {
	o := newOwner(t)
	for _, name := range []string{
		"", "Owner", "a b", "$(id)", "a'b", "../a", "-rf", ".a", "a+b", "a\nb", "é", strings.Repeat("a", 65),
	} {
		o.refused("POST", AgentsPath, object{"name": name}, 400, "letters, digits")
	}
	made := parsed[Invitation](t, o.do("POST", AgentsPath, object{"name": " Ada.2 \r\n"}))
	o.refused("POST", AgentsPath, object{"name": "ADA.2"}, 409, "rekey Ada.2")
	equal(t, "copies of the key in the prompt", strings.Count(made.Prompt, made.Key), 1)
	mentions(t, made.Prompt, o.host.URL, true)
	mentions(t, made.Prompt, "cacert", false)
	mentions(t, o.do("GET", AgentsPath, nil).body, made.Key, false)
	equal(t, "credentials issued", len(o.host.Audited()), 1)
	equal(t, "revoked by id", parsed[Agent](t, o.do("DELETE", AgentsPath+"/"+made.ID, nil)).Name, "Ada.2")
	o.refused("DELETE", AgentsPath+"/ada.2", nil, 404, "no agent")
}

func TestANewKeyEndsTheOldAndKeepsWhatWasNotConfirmed(t *testing.T) {
	o := newOwner(t)
	old := o.agent("ada")
	o.store("k", object{"value": "for-ada-only", "agents": []string{"ada"}})
	o.tell("ada", "handled")
	old.register(old.poll(0).Cursor)
	o.tell("ada", "in-hand")
	old.poll(1)

	ada := old
	ada.key = parsed[Invitation](t, o.do("POST", AgentsPath+"/ADA/key", nil)).Key
	equal(t, "its presence before the new key is used", o.agents()[0].Presence, chat.Offline)
	equal(t, "the old key", old.pull("k"), "401")
	equal(t, "the new key", ada.pull("k"), "for-ada-only")
	equal(t, "its mail", texts(ada.poll(ada.register("").Cursor)), "in-hand")

	open := ada.start(eventsPath + "wait=60&cursor=2")
	ada.awaitOnline()
	parsed[Invitation](t, o.do("POST", AgentsPath+"/ada/key", nil))
	equal(t, "the open poll succeeded", (<-open).status == 200, false)
}

func TestAnAgentOfTheSameNameInheritsNothing(t *testing.T) {
	o := newOwner(t)
	o.agent("ada")
	bob := o.agent("bob")
	o.group("team", "ada", "bob")
	o.store("k", object{"value": "for-ada-only", "agents": []string{"ada"}})
	old := o.tell("ada", "private").Thread
	parsed[Agent](t, o.do("DELETE", AgentsPath+"/ada", nil))
	mentions(t, o.cannotSend(Draft{Thread: old, Text: "x"}, sdk.Conflict), "No agent is left", true)

	ada := o.agent("ada")
	o.send(Draft{Thread: "team", Text: "to-the-team"})
	equal(t, "the newcomer's mail", texts(ada.poll(0)), "")
	equal(t, "the rest of the group", texts(bob.poll(0)), "to-the-team")
	ada.cannotSend(Draft{Thread: old, Text: "x"}, sdk.NotFound)
	ada.cannotSend(Draft{Thread: "team", Text: "x"}, sdk.NotFound)
	entry := o.store("k", object{"value": "a-later-value"})
	equal(t, "the key is nobody's", !entry.AllAgents && len(entry.Agents) == 0, true)
	equal(t, "its pull", ada.pull("k"), "404")
	equal(t, "the owner keeps the thread", o.history(old, ""), "private")
	equal(t, "its member", o.thread(old).Members[0].Presence, chat.Revoked)
}

func TestOnlyAnAgentsKeyActsAsAnAgent(t *testing.T) {
	o := newOwner(t)
	o.agent("ada")
	for _, caller := range []sdktest.Caller{sdktest.Owner, {Token: "ada"}} {
		_, err := o.host.Call(caller, "send_message", Draft{To: "owner", Text: "x"})
		equal(t, "the code", sdk.Code(err), sdk.Forbidden)
	}
}

func TestAWatcherIsWokenByEachKindOfChange(t *testing.T) {
	o := newOwner(t)
	ada := o.agent("ada")
	version := func(r reply) string { return parsed[map[string]string](t, r)["version"] }
	now := func() string { return version(o.do("GET", ChangesPath, nil)) }
	for _, change := range []func(){
		func() { ada.do("GET", "/api/agents/me", nil) },
		func() { ada.tell("owner", "hello") },
		func() { o.markRead("ada", 1) },
		func() { o.store("k", object{"value": "some-value"}) },
		func() { o.agent("bob") },
		func() { o.group("team", "ada", "bob") },
		func() { o.do("DELETE", threadPath("team"), nil) },
	} {
		before := now()
		waiting := o.start(ChangesPath + "?wait=60&version=" + before)
		change()
		equal(t, "the version stayed", version(<-waiting) == before, false)
	}
	before := now()
	o.markRead("ada", 1)
	o.threads()
	equal(t, "after reading alone", version(o.do("GET", ChangesPath+"?wait=0&version="+before, nil)), before)
	o.restart(New())
	equal(t, "the version outlived a restart", now() == before, false)
}
