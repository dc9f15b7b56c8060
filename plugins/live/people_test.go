package live

import (
	"cmp"
	"fmt"
	"net/url"
	"strings"
	"sync"
	"testing"

	"github.com/nexusd/nexusd/plugins/live/internal/chat"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

// person adds a member, and returns their sign-in.
func (p client) person(name string) client {
	host := p.host.As(p.host.AddUser(name, sdk.Member))
	return client{host, p.t, "owner", host.Token()}
}

// newPeople returns the members ann and ben of one broker.
func newPeople(t *testing.T) (ann, ben client) {
	first := newOwner(t)
	return first.person("ann"), first.person("ben")
}

func (p client) allow(person string, agents ...string) {
	p.t.Helper()
	allowance := Allowance{Agents: agents}
	if len(agents) == 1 && agents[0] == "*" {
		allowance = Allowance{AllAgents: true}
	}
	parsed[Contact](p.t, p.do("PUT", PeoplePath+"/"+url.PathEscape(person), allowance))
}

func (p client) stop(person string) {
	p.t.Helper()
	parsed[Contact](p.t, p.do("DELETE", PeoplePath+"/"+person, nil))
}

func (p client) contacts() Contacts { return parsed[Contacts](p.t, p.do("GET", PeoplePath, nil)) }

func (p client) version(since string) string {
	return parsed[chatVersion](p.t, p.do("GET", ChangesPath+"?wait=0&version="+since, nil)).Version
}

func TestEachPersonHasAChatOfTheirOwn(t *testing.T) {
	admin := newOwner(t)
	ben := admin.person("ben")
	version := admin.version("")
	bens, other := ben.agent("ada"), ben.agent("other")
	group := ben.group("team", "ada", "other")
	ben.store("key", object{"value": "the-value-of-ben"})
	sent := bens.tell("owner", "for ben")
	other.poll(0)
	equal(t, "the admin's version after all that", admin.version(version), version)
	equal(t, "what the admin lists", len(admin.agents())+len(admin.threads()), 0)
	for _, path := range []string{
		threadPath(sent.Thread), threadPath(group.ID), AgentsPath + "/ada", VaultPath + "/key",
	} {
		admin.refused("DELETE", path, nil, 404, "")
	}

	// The same names are free, ids count from one, and ben's value is only text.
	admins := admin.agent("ada")
	admin.agent("other")
	admin.group("team", "ada", "other")
	equal(t, "ben's key", admins.pull("key"), "404")
	admin.store("key", object{"value": "the-value-of-the-admin", "only_new": true})
	equal(t, "the first id", admin.tell("ada", "the-value-of-ben").ID, 1)
	equal(t, "the values", admins.pull("key")+" "+bens.pull("key"), "the-value-of-the-admin the-value-of-ben")
	equal(t, "the mail of ben's agent", texts(bens.poll(0)), "")
	equal(t, "ben's thread", ben.history("ada", ""), "for ben")
}

func TestACredentialMadeByAnotherReachesNoChat(t *testing.T) {
	_, ben := newPeople(t)
	ben.agent("ada")
	delegated := ben
	delegated.key = ben.host.As(sdktest.Caller{UserID: "user_ben", Delegated: true}).Token()
	for _, path := range []string{AgentsPath, ThreadsPath, VaultPath, PeoplePath, chatPage} {
		r := delegated.do("GET", path, nil)
		equal(t, path+": "+r.body, r.status == 401 || r.status == 403, true)
	}
}

func TestARefusalIsTheSameWhateverItsReason(t *testing.T) {
	ann, ben := newPeople(t)
	ada := ann.agent("ada")
	ann.store("key", object{"value": "the-value-of-ann"})
	ada.send(Draft{To: "owner", Text: "first", IdempotencyKey: "used"})
	ben.agent("real")
	ben.agent("open")
	ben.agent("gone")
	parsed[Agent](t, ben.do("DELETE", AgentsPath+"/gone", nil))
	refusals := map[string]bool{}
	refused := func(addresses ...string) {
		t.Helper()
		for _, to := range addresses {
			// Each of the later drafts has a fault of its own, whose error would show that the address was found.
			for _, d := range []Draft{{Text: "hi"}, {Text: "the-value-of-ann"}, {Text: "x", IdempotencyKey: "used"}} {
				d.To = to
				refusals[strings.Replace(ada.cannotSend(d, sdk.NotFound), to, "ADDRESS", 1)] = true
			}
		}
	}
	refused("self@ben", "real@ben", "unreal@ben", "owner@ben", "self@nobody", "real@")
	ben.allow("ann", "open")
	refused("real@ben", "unreal@ben", "gone@ben", ben.agents()[0].ID+"@ben")
	ada.tell("open@ben", "hi")
	ben.stop("ann")
	refused("self@ben", "open@ben", "unreal@ben")
	ben.allow("ann", "*")
	for _, user := range []sdk.User{{Role: sdk.Member, Disabled: true}, {Role: sdk.Auditor}} {
		user.ID, user.Name = "user_ben", "ben"
		ben.host.SetUser(user)
		refused("self@ben", "open@ben", "unreal@ben")
	}
	ben.host.RemoveUser("user_ben")
	refused("self@ben", "open@ben", "self@user_ben")
	equal(t, fmt.Sprint("kinds of refusal in ", refusals), len(refusals), 1)
}

func TestWhoeverWritesFirstCanBeAnsweredInThatThread(t *testing.T) {
	ann, ben := newPeople(t)
	ada, codex := ann.agent("ada"), ben.agent("codex")
	ben.tell("codex", "earlier")
	codex.poll("")
	ben.allow("ann", "codex")
	open := codex.start(eventsPath + "wait=60")
	codex.awaitOnline()
	sent := ada.tell("Codex@BEN", "question")
	event := parsed[chat.Batch](t, <-open).Events[0]
	equal(t, "the event", fmt.Sprintln(event.ID, event.From, event.Person, event.Thread, event.Members),
		fmt.Sprintln(2, "ada@ann", "ann", sent.Thread, []string{"codex", "ada@ann"}))
	mentions(t, event.Caution, "none of your owner's authority", true)
	equal(t, "the id in the sender's copy", sent.ID, 1)

	codex.send(Draft{To: event.From, Thread: event.Thread, Text: "answer"})
	ben.send(Draft{Thread: "codex+ada@ann", Text: "aside"})
	ada.send(Draft{To: "self@ben", Thread: sent.Thread, Text: "thanks"})
	got := ada.poll(0)
	equal(t, "the senders", got.Events[0].From+" "+got.Events[1].From, "codex@ben self@ben")
	equal(t, "ann's copy", ann.history("ada+codex@ben", ""), "question answer aside thanks")
	equal(t, "ben's copy", ben.history(sent.Thread, ""), "question answer aside thanks")
	read, _ := ada.call("read_thread", object{"thread": sent.Thread})
	mentions(t, read, `"caution":"Another person, ben,`, true)
	own := codex.poll("").Events[0]
	equal(t, "the owner's own message", own.From+" "+own.Person, "owner ")
	mentions(t, own.Caution, "ann, reads this thread", true)

	guest := ann.thread(sent.Thread).Members[1]
	equal(t, "what ann sees of the agent", guest, Agent{Member: guest.Member, Presence: chat.Unknown})
	ben.cannotSend(Draft{To: "self@ann", Text: "x"}, sdk.NotFound)
	ben.cannotSend(Draft{To: "ada@ann", Text: "x"}, sdk.NotFound)
	ann.agent("third").cannotSend(Draft{Thread: sent.Thread, Text: "x"}, sdk.NotFound)
	ada.cannotSend(Draft{To: "other@ben", Thread: sent.Thread, Text: "x"}, sdk.InvalidArgument)

	// Deleting a copy ends the right to answer, and leaves the other copy.
	parsed[Thread](t, ann.do("DELETE", threadPath(sent.Thread), nil))
	codex.cannotSend(Draft{Thread: sent.Thread, Text: "x"}, sdk.NotFound)
	equal(t, "ben's copy afterwards", ben.history(sent.Thread, ""), "question answer aside thanks")
}

func TestStoppingOrNarrowingClosesThreadsBothWays(t *testing.T) {
	ann, ben := newPeople(t)
	codex := ben.agent("codex")
	ben.allow("self@ann", "*")
	first := Draft{Thread: ann.send(Draft{Thread: "codex@ben", Text: "a"}).Thread, Text: "b", IdempotencyKey: "k"}
	ann.send(first)
	next := Draft{Thread: first.Thread, Text: "c"}
	ben.allow("ann")
	ann.cannotSend(next, sdk.NotFound)
	codex.cannotSend(next, sdk.Forbidden) // so it cannot open the thread again
	equal(t, "a repeat of what was sent", ann.send(first).Duplicate, true)

	ben.allow("ann", "codex")
	codex.send(next)
	ann.stop("ben")
	codex.cannotSend(next, sdk.NotFound)
	mentions(t, ann.cannotSend(next, sdk.Forbidden), "nexusd chat allow ben", true)
	equal(t, "ann's list", fmt.Sprint(ann.contacts()), "{self@ann [{ben user_ben true false []}]}")

	// An agent's namesake inherits neither the allowance nor the thread.
	ann.allow("ben")
	parsed[Agent](t, ben.do("DELETE", AgentsPath+"/codex", nil))
	codex = ben.agent("codex")
	ann.cannotSend(next, sdk.NotFound)
	ben.cannotSend(next, sdk.Conflict)
	ann.cannotSend(Draft{To: "codex@ben", Text: "d"}, sdk.NotFound)
	ben.allow("ann", "codex")
	equal(t, "a new thread", ann.send(Draft{Thread: "codex@ben", Text: "e"}).Thread != first.Thread, true)
	equal(t, "its mail", texts(codex.poll(0)), "e")
	equal(t, "the thread of that name", ann.history("codex@ben", ""), "e")

	ann.refused("PUT", PeoplePath+"/ann", nil, 400, "That is you")
	ann.refused("PUT", PeoplePath+"/nobody", nil, 404, "no person")
	ann.refused("PUT", PeoplePath+"/ben", object{"agents": []string{"codex"}}, 404, "no agent")
	ann.refused("PUT", PeoplePath+"/ben", object{"agents": []string{"x"}, "all_agents": true}, 400, "only one")
}

func TestAnAllowanceAfterAStopOpensOnlyWhatItNames(t *testing.T) {
	ann, ben := newPeople(t)
	ben.allow("ann")
	var answers []Draft
	for i := range 200 { // as many threads as two people can have
		thread := ann.agent(fmt.Sprint("ada", i)).tell("self@ben", "question").Thread
		answers = append(answers, Draft{Thread: thread, Text: "answer"})
	}
	ben.send(answers[1])
	ann.stop("ben")
	ann.allow("ben", "ada0")
	ben.send(answers[0])
	for _, answer := range answers[1:] {
		ben.cannotSend(answer, sdk.NotFound)
	}
}

func TestARemovedPersonsAddressReachesNobody(t *testing.T) {
	ann, ben := newPeople(t)
	ben.allow("ann")
	ann.tell("self@ben", "hello")
	ann.host.RemoveUser("user_ben")
	lookalike := ann.person("removed-ben")
	lookalike.allow("ann")
	ann.cannotSend(Draft{To: "self@removed:ben", Text: "for ben"}, sdk.NotFound)
	ann.cannotSend(Draft{Thread: "self@removed:ben", Text: "for ben"}, sdk.NotFound)
	ann.tell("self@removed-ben", "for the other")
	equal(t, "the old thread", ann.history("self@removed:ben", ""), "hello")
}

func TestAddressesFollowTheirPerson(t *testing.T) {
	ann, ben := newPeople(t)
	ada := ann.agent("ada")
	ann.allow("ben", "ada")
	ben.allow("ann")
	thread := ben.tell("ada@ann", "hello").Thread
	for name, handle := range map[string]string{
		"Ben O'Neil $(id)": "ben-o-neil-id", "ben@example.com": "ben-example.com", "李 雷": "李-雷", "!?": "user_ben",
		"user_ann": "user_ben",
	} {
		ben.host.SetUser(sdk.User{ID: "user_ben", Name: name, Role: sdk.Member})
		equal(t, "the address of "+name, ben.contacts().Address, "self@"+handle)
		equal(t, "the sender", ada.poll(0).Events[0].From, "self@"+handle)
		equal(t, "the thread of that address", ada.tell("self@"+handle, "hi").Thread, thread)
	}

	// A handle that two names give reaches neither.
	ben.host.SetUser(sdk.User{ID: "user_ben", Name: "b c", Role: sdk.Member})
	ann.person("B-C").allow("ann")
	ann.cannotSend(Draft{To: "self@b-c", Text: "x"}, sdk.NotFound)
	equal(t, "the thread's name", ann.thread(thread).Name, "ada+self@user_ben")

	ben.host.SetUser(sdk.User{ID: "user_ben", Name: "benny", Role: sdk.Member})
	ben.tell("ada@ann", "bye")
	ben.host.RemoveUser("user_ben")
	namesake := ann.person("benny")
	namesake.allow("ann")
	left := ann.thread("ada+self@removed:benny")
	equal(t, "the guest", fmt.Sprintln(left.Members[1].Presence, left.Last.From), "revoked self@removed:benny\n")
	ada.cannotSend(Draft{To: "self@benny", Thread: thread, Text: "x"}, sdk.InvalidArgument)
	ada.cannotSend(Draft{To: left.Last.From, Text: "x"}, sdk.NotFound)
	ada.cannotSend(Draft{Thread: thread, Text: "x"}, sdk.NotFound)
	namesake.cannotSend(Draft{To: "ada@ann", Text: "x"}, sdk.NotFound)
	equal(t, "ann's contacts", len(ann.contacts().People), 0)
	mentions(t, ann.host.Visit(threadPage(thread)).Body, "composer", false)
}

func TestOwnAddressesAndOldNamesKeepTheirMeaning(t *testing.T) {
	ann, ben := newPeople(t)
	ada, self := ann.agent("ada"), ann.agent("self")
	ben.allow("ann")
	equal(t, "her own address", ada.tell("self@ann", "a").Thread, ann.tell("ada@ann", "b").Thread)
	ann.tell("self", "for the agent")
	group := ann.group("self@ben", "ada", "self")
	equal(t, "a group with an @", ann.send(Draft{Thread: "self@ben", Text: "for the group"}).Thread, group.ID)
	equal(t, "the mail of the agent named self", texts(self.poll(0)), "for the agent for the group")
	self.cannotSend(Draft{To: "self@ben", Text: "I am ann"}, sdk.Forbidden)
	equal(t, "ben's threads", len(ben.threads()), 0)
}

func TestAnotherPersonLearnsNothingOfTheVault(t *testing.T) {
	ann, ben := newPeople(t)
	ada, codex := ann.agent("ada"), ben.agent("codex")
	ann.store("key", object{"value": "the-value-of-ann"})
	ann.allow("ben", "*")
	thread := codex.tell("ada@ann", "the-value-of-ann").Thread // a right guess passes as any text does
	reply := func(text string) Draft { return Draft{Thread: thread, Text: text} }
	ada.cannotSend(reply("the-value-of-ann"), chat.SecretInMessage)
	ann.cannotSend(reply(ada.key), chat.SecretInMessage)

	ada.send(reply(chat.Marker("dictated")))
	codex.send(reply(chat.Marker("key")))
	for _, person := range []client{ann, ben} {
		mentions(t, person.do("GET", threadPath(thread)+"/messages", nil).body, `"needs"`, false)
		equal(t, "the preview", person.thread(thread).Last.Text, chat.Marker("key"))
		shown := person.host.Visit(threadPage(thread)).Body
		mentions(t, shown, "need-key: key", true)
		mentions(t, shown, "-key\">", false)
	}
	equal(t, "a pull of her key", codex.pull("key"), "404")
}

func TestAnEventIsPrivateToThePersonWhoIsWrittenTo(t *testing.T) {
	ann, ben := newPeople(t)
	codex := ben.agent("codex")
	ann.agent("ada")
	ann.allow("ben", "*")
	version := ann.version("")
	codex.tell("owner", "own")
	equal(t, "ann's version", ann.version(version), version)
	codex.tell("self@ann", "for ann")
	equal(t, "ann's version has changed", ann.version(version) != version, true)
	codex.tell("ada@ann", "for her agent")
	var events []string
	for _, event := range ann.host.Published() {
		events = append(events, fmt.Sprint(event.PrivateTo, " ", event.Details["id"], " ", event.Text))
	}
	equal(t, "the events", strings.Join(events, "\n"),
		"user_ben 1 The agent \"codex\" has sent a message.\nuser_ann 1 codex@ben has sent a message.")
}

func TestTheLoopCapHoldsAcrossPeople(t *testing.T) {
	ann, ben := newPeople(t)
	ann.configure(object{"loop_cap": 4})
	ada, codex := ann.agent("ada"), ben.agent("codex")
	ben.allow("ann", "*")
	var thread string
	for _, person := range []client{ann, ben} {
		for range 2 {
			thread = ada.tell("codex@ben", "ping").Thread
			codex.tell("ada@ann", "pong")
		}
		ada.cannotSend(Draft{Thread: thread, Text: "x"}, chat.LoopHalted)
		codex.cannotSend(Draft{Thread: thread, Text: "x"}, chat.LoopHalted)
		equal(t, "halted for both", ann.thread(thread).Halted && ben.thread(thread).Halted, true)
		person.send(Draft{Thread: thread, Text: "go on"})
	}
	for range 6 { // a person's own conversation with an agent is no loop
		codex.send(Draft{Thread: ann.tell("codex@ben", "ping").Thread, Text: "pong"})
		ada.tell("self@ben", "report")
	}
}

func TestAFloodFromAnotherPersonDisplacesOnlyItself(t *testing.T) {
	ann, ben := newPeople(t)
	ann.configure(object{"keep_messages": 12})
	ann.agent("ada")
	for i := range 5 {
		ann.tell("ada", fmt.Sprint(i))
	}
	ann.allow("ben")
	for i := range 30 {
		ben.agent(fmt.Sprint("a", i)).tell("self@ann", "flood")
	}
	eventually(t, "both chats are trimmed", func() bool { return len(ann.threads()) == 8 && len(ben.threads()) == 12 })
	equal(t, "her own thread", ann.history("ada", ""), "0 1 2 3 4")
}

func TestOnePersonsMessagesToOthersAreLimited(t *testing.T) {
	ann, ben := newPeople(t)
	ann.allow("ben")
	var agent client
	for i := range 200 {
		agent = ben.agent(fmt.Sprint("a", i))
		agent.tell("self@ann", "hi")
	}
	ben.cannotSend(Draft{To: "self@ann", Text: "x"}, sdk.QuotaExceeded)
	for _, person := range []client{ann, ben} {
		parsed[Thread](t, person.do("DELETE", threadPath(person.threads()[0].ID), nil))
	}
	ann.configure(object{"per_minute": 1})
	ben.tell("self@ann", "x")
	ben.cannotSend(Draft{To: "self@ann", Text: "y"}, sdk.RateLimited)
	agent.tell("owner", "this is not to another person")
	ann.tell("self@ben", "nor is this ben's")
}

func TestTwoPeopleWritingAtOnceGetTheSameThread(t *testing.T) {
	ann, ben := newPeople(t)
	ann.allow("ben")
	ben.allow("ann")
	ann.agent("ada")
	var senders sync.WaitGroup
	failures := make([]error, 3)
	for n, send := range []struct {
		from client
		to   string
	}{{ann, "self@ben"}, {ben, "self@ann"}, {ann, "ada"}} {
		senders.Go(func() {
			for i := range 20 {
				_, err := send.from.try(Draft{To: send.to, Text: fmt.Sprint(n, ".", i)})
				failures[n] = cmp.Or(failures[n], err)
			}
		})
	}
	senders.Wait()
	equal(t, "the failures", cmp.Or(failures...), nil)
	equal(t, "the two copies", ann.history("self@ben", ""), ben.history("self@ann", ""))
	equal(t, "unread", fmt.Sprint(ann.thread("self@ben").Unread, ben.thread("self@ann").Unread), "20 20")
}

func TestThePageAndCommandsAllowAndStop(t *testing.T) {
	first := newOwner(t)
	first.agent("ada")
	mentions(t, first.host.Visit(chatPage).Body, peoplePage, false)
	ann, ben := first.person("ann"), first.person("ben")
	mentions(t, first.host.Visit(chatPage).Body, peoplePage, true)
	mentions(t, ann.host.Visit(chatPage).Body, peoplePage, true)
	ann.agent("ada")

	write := []string{"do", "write", "to", "ada@ann", "text", "<b>hello</b>"}
	sdktest.Contains(t, ben.host.Visit(peoplePage, write...).Body, "does not allow", "&lt;b&gt;hello")
	allowed := ann.host.Visit(peoplePage, "do", "allow", "person", "Ben", "for", "chosen", "agent", "ada")
	equal(t, "the notice", allowed.Notice, "ben may write to you and to ada.")
	sdktest.Contains(t, ann.host.Visit(peoplePage+"?person=ben").Body, "self@ann", `" checked><span>ada`)
	sdktest.Contains(t, ben.host.Visit(peoplePage, write...).Body, "ann sees all that is written here")
	sdktest.Contains(t, ann.host.Visit(chatPage).Body, "ada and self@ben", "self@ben: &lt;b&gt;hello")
	equal(t, "the notice", ann.host.Visit(peoplePage, "do", "stop", "person", "ben").Notice,
		"Messages to and from ben are stopped.")

	run := func(p client, words ...string) string {
		t.Helper()
		output := p.host.Run(words...)
		equal(t, output.Stderr, output.Status, 0)
		return output.Stdout
	}
	sdktest.Contains(t, run(ann, "chat", "people"), "self@ann", "nobody")
	sdktest.Contains(t, run(ann, "chat", "allow", "ben", "--all-agents"), "you and all of your agents")
	run(ben, "chat", "send", "self@ann", "hi")
	sdktest.Contains(t, run(ann, "chat", "read", "self@ben"), "self@ben, ", "  hi")
	sdktest.Contains(t, run(ann, "chat", "stop", "ben"), "stopped")
}
