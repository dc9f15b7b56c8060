package live

import (
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nexusd/nexusd/plugins/live/internal/chat"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

func TestAnAgentSeesOnlyItsOwnThreads(t *testing.T) {
	o := newOwner(t)
	ada := o.agent("ada")
	bob := o.agent("bob")
	cy := o.agent("cy")
	team := o.group("The team/é", "ada", "BOB", "ada")
	direct := o.tell("ada", "direct")
	pair := bob.tell("Ada", "pair")
	equal(t, "the pair's one thread", ada.tell("bob", "back").Thread, pair.Thread)
	ada.send(Draft{To: "owner", Thread: team.ID, Text: "group"})
	o.send(Draft{Thread: pair.Thread, Text: "both"})

	equal(t, "ada", texts(ada.poll(0)), "direct pair both")
	equal(t, "bob", texts(bob.poll(0)), "back group both")
	equal(t, "cy", texts(cy.poll(0)), "")
	event := bob.poll(0).Events[1]
	equal(t, "a group's event", fmt.Sprint(event.From, " ", event.Group, event.Members), "ada The team/é[ada bob]")
	for _, thread := range []string{
		direct.Thread, pair.Thread, team.ID, "ada", "ada+bob", team.Name, "unknown", strings.Repeat("x", 600),
	} {
		mentions(t, cy.cannotSend(Draft{Thread: thread, Text: "x"}, sdk.NotFound), "You have no thread", true)
		_, err := cy.call("read_thread", object{"thread": thread})
		equal(t, "reading "+thread, sdk.Code(err), sdk.NotFound)
	}
	contacts, _ := cy.call("list_contacts", nil)
	equal(t, "cy's contacts", contacts,
		`{"agents":[{"name":"ada","presence":"connecting"},{"name":"bob","presence":"connecting"}],"threads":[]}`)
	contacts, _ = bob.call("list_contacts", nil)
	mentions(t, contacts, team.ID, true)
	mentions(t, contacts, direct.Thread, false)
	read, _ := bob.call("read_thread", object{"thread": pair.Thread, "before": 5, "limit": 1})
	mentions(t, read, `"text":"back"`, true)

	var listed []string
	for _, thread := range o.threads() {
		listed = append(listed, fmt.Sprintf("%s %s %d %s", thread.Name, thread.Kind, thread.Unread, thread.Last.Text))
	}
	equal(t, "the owner's list", strings.Join(listed, "; "),
		"ada+bob pair 2 both; The team/é group 1 group; ada direct 0 direct")
	equal(t, "a group by its name", o.history("the TEAM/É", ""), "group")
}

func TestWrongMessagesAndGroupsAreRefused(t *testing.T) {
	o := newOwner(t)
	ada := o.agent("ada")
	_ = o.agent("bob")
	ada.cannotSend(Draft{To: "owner", Text: " \n"}, sdk.InvalidArgument)
	ada.cannotSend(Draft{Text: "to nobody"}, sdk.InvalidArgument)
	ada.cannotSend(Draft{To: "ada", Text: "to itself"}, sdk.InvalidArgument)
	o.cannotSend(Draft{To: "owner", Text: "to itself"}, sdk.InvalidArgument)
	ada.cannotSend(Draft{To: "zed", Text: "to a stranger"}, sdk.NotFound)
	ada.cannotSend(Draft{To: "bob", Thread: "ada", Text: "to one outside the thread"}, sdk.InvalidArgument)
	ada.cannotSend(Draft{To: "owner", Text: strings.Repeat("x", chat.MaxText+1)}, sdk.TooLarge)
	o.refused("POST", ThreadsPath, NewGroup{"one", []string{"ada", "ADA"}}, 400, "2 to 32")
	o.refused("POST", ThreadsPath, NewGroup{"g", []string{"ada", "zed"}}, 404, "zed")
	o.refused("POST", ThreadsPath, NewGroup{"..", []string{"ada", "bob"}}, 400, "one line")
	equal(t, "threads", len(o.threads()), 0)
	o.group("team", "ada", "bob")
	for _, taken := range []string{"Team", "ada", "bob+ada"} {
		o.refused("POST", ThreadsPath, NewGroup{taken, []string{"ada", "bob"}}, 409, "already")
	}
	o.refused("POST", AgentsPath, object{"name": "TEAM"}, 409, "A group has the name")
	_, err := o.host.Configure("live", object{"keep_messages": 0})
	equal(t, "keeping nothing", sdk.Code(err), sdk.InvalidArgument)
}

func TestALoopHaltsUntilTheOwnerSpeaksInIt(t *testing.T) {
	o := newOwner(t)
	ada := o.agent("ada")
	bob := o.agent("bob")
	o.group("team", "ada", "bob")
	o.configure(object{"loop_cap": 3})
	for _, thread := range []string{"ada+bob", "team"} {
		last := Draft{Thread: thread, Text: "ping", IdempotencyKey: thread}
		ada.send(Draft{Thread: thread, Text: "ping"})
		bob.send(Draft{Thread: thread, Text: "pong"})
		ada.send(last)
		o.restart(New())
		o.tell("bob", "elsewhere")
		o.markRead(thread, 1000)
		equal(t, "halted", o.thread(thread).Halted, true)
		bob.cannotSend(Draft{Thread: thread, Text: "pong"}, chat.LoopHalted)
		equal(t, "a repeat of what was sent", ada.send(last).Duplicate, true)
		o.send(Draft{Thread: thread, Text: "go on"})
		equal(t, "halted", o.thread(thread).Halted, false)
		bob.send(Draft{Thread: thread, Text: "pong"})
	}
	for range 4 {
		ada.tell("owner", "reports to the owner are no loop")
	}
}

func TestEveryMemberOfALargeGroupCanAnswerTheOwner(t *testing.T) {
	o := newOwner(t)
	members := []client{o.agent("ada"), o.agent("bob"), o.agent("cy")}
	o.group("team", "ada", "bob", "cy")
	o.configure(object{"loop_cap": 2})
	for _, member := range members {
		member.send(Draft{Thread: "team", Text: "here"})
	}
	members[0].cannotSend(Draft{Thread: "team", Text: "again"}, chat.LoopHalted)
}

func TestAnAgentsOwnThreadKeepsItsIDWithoutMessages(t *testing.T) {
	o := newOwner(t)
	ada := o.agent("ada")
	bob := o.agent("bob")
	id := o.thread("ada").ID
	o.send(Draft{Thread: id, Text: "a question"})
	parsed[Thread](t, o.do("DELETE", threadPath(id), nil))
	bob.cannotSend(Draft{Thread: id, Text: "not its own"}, sdk.NotFound)
	ada.send(Draft{To: "owner", Thread: id, Text: "the answer"})
	equal(t, "the thread", o.history("ada", ""), "the answer")
}

func TestAnIdempotencyKeySendsOnce(t *testing.T) {
	o := newOwner(t)
	ada := o.agent("ada")
	bob := o.agent("bob")
	draft := Draft{To: "owner", Text: "once", IdempotencyKey: strings.Repeat("long ", 200)}
	first := ada.send(draft)
	o.restart(New())
	equal(t, "the repeat", ada.send(draft), Receipt{ID: first.ID, Thread: first.Thread, Duplicate: true})
	equal(t, "another's key", bob.send(draft).Duplicate, false)
	mentions(t, ada.cannotSend(Draft{To: "owner", Text: "reworded", IdempotencyKey: draft.IdempotencyKey},
		sdk.Conflict), "already sent message 1", true)
	ada.cannotSend(Draft{To: "bob", Text: "once", IdempotencyKey: draft.IdempotencyKey}, sdk.Conflict)
	equal(t, "the thread", o.history("ada", ""), "once")
}

func TestHistoryComesInPages(t *testing.T) {
	o := newOwner(t)
	ada := o.agent("ada")
	equal(t, "before the first message", o.history("ada", ""), "")
	for n := range 5 {
		ada.tell("owner", fmt.Sprint(n+1))
	}
	for query, want := range map[string]string{
		"": "1 2 3 4 5", "limit=2": "4 5 (more)", "limit=2&before=4": "2 3 (more)", "limit=2&before=3": "1 2",
		"limit=2&after=0": "1 2 (more)", "limit=2&after=3": "4 5", "after=5": "",
	} {
		equal(t, query, o.history("ada", query), want)
	}
	o.refused("GET", threadPath("ada")+"/messages?before=2&after=1", nil, 400, "not both")
	equal(t, "unread after looking", o.thread("ada").Unread, 5)
}

func TestRetentionTrimsTheLargestThreadAndSaysSo(t *testing.T) {
	o := newOwner(t)
	ada := o.agent("ada")
	bob := o.agent("bob")
	o.group("team", "ada", "bob")
	o.configure(object{"keep_messages": 4})
	first := Draft{To: "owner", Text: "1", IdempotencyKey: "k"}
	bob.send(first)
	ada.send(Draft{Thread: "team", Text: "2"})
	for _, text := range []string{"3", "4", "5"} {
		ada.send(Draft{Thread: "team", Text: text})
	}
	eventually(t, "the count", func() bool { return o.history("team", "") == "3 4 5" })
	equal(t, "the quiet thread, though it is older", o.history("bob", ""), "1")
	equal(t, "unread", o.thread("team").Unread, 3)
	batch := bob.poll(0)
	equal(t, "what bob gets", fmt.Sprint(texts(batch), " ", batch.Missed), "3 4 5 true")
	o.tell("bob", "6")
	equal(t, "missed again", bob.poll(batch.Cursor).Missed, false)
	eventually(t, "the next trim", func() bool { return o.history("team", "") == "4 5" })

	o.configure(object{"keep_messages": nil, "keep_mib": 1})
	for range 4 {
		o.tell("ada", strings.Repeat("x", chat.MaxText))
	}
	eventually(t, "the size", func() bool { return len(o.page("ada", "").Messages) == 3 })
	equal(t, "the small threads", o.history("bob", "")+" "+o.history("team", ""), "1 6 4 5")

	o.restart(newPlugin(func() time.Time { return time.Now().AddDate(0, 0, 91) }))
	eventually(t, "the age", func() bool { return len(o.threads()) == 1 && o.history("team", "") == "" })
	equal(t, "ids go on, and a key has gone with its message", bob.send(first).ID, 11)
}

func TestAnAgentIsHeldToItsPace(t *testing.T) {
	t.Parallel()
	var seconds atomic.Int64
	o := ownerOf(t, sdktest.New(t, newPlugin(func() time.Time { return time.Unix(1e9+seconds.Load(), 0) })))
	ada := o.agent("ada")
	bob := o.agent("bob")
	ada.tell("owner", "before the setting")
	o.configure(object{"per_minute": 3})
	ada.tell("owner", "one")
	ada.cannotSend(Draft{To: "owner", Text: ada.key}, chat.SecretInMessage)
	equal(t, "a refused pull", ada.pull("k"), "404")
	audited := len(o.host.Audited())
	ada.cannotSend(Draft{To: "owner", Text: ada.key}, sdk.RateLimited)
	equal(t, "a fourth request", ada.pull("k"), "429")
	equal(t, "audit records past the limit", len(o.host.Audited()), audited)
	bob.tell("owner", "another agent")
	for range 4 {
		o.tell("ada", "the owner")
	}
	seconds.Add(21)
	ada.tell("owner", "later")
	ada.cannotSend(Draft{To: "owner", Text: "too soon"}, sdk.RateLimited)
}

func TestTheLargestGroupIsTrimmedAndDeletedInSeveralBatches(t *testing.T) {
	o := newOwner(t)
	var names []string
	var last client
	for i := range 32 {
		last = o.agent(fmt.Sprint("agent", i))
		names = append(names, last.name)
	}
	o.group("all", names...)
	for n := range 16 {
		o.send(Draft{Thread: "all", Text: fmt.Sprint(n), IdempotencyKey: fmt.Sprint(n)})
	}
	o.configure(object{"keep_messages": 9})
	o.tell(last.name, "stays")
	eventually(t, "trimming", func() bool { return o.history("all", "") == "8 9 10 11 12 13 14 15" })
	parsed[Thread](t, o.do("DELETE", threadPath("all"), nil))
	o.refused("GET", threadPath("all"), nil, 404, "no thread")
	equal(t, "the mail", texts(last.poll(0)), "stays")
	o.group("all", names[:2]...)
	equal(t, "a new group of that name", o.history("all", ""), "")
}
