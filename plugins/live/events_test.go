package live

import (
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/nexusd/nexusd/plugins/live/internal/chat"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

func TestAPollAnswersByItsCursor(t *testing.T) {
	o := newOwner(t)
	ada := o.agent("ada")
	equal(t, "nothing yet", ada.do("GET", eventsPath+"wait=0.01", nil).body, `{"cursor":0,"events":[]}`+"\n")
	waiting := ada.start(eventsPath + "wait=1e9")
	ada.awaitOnline()
	sent := o.tell("ada", "one")
	event := parsed[chat.Batch](t, <-waiting).Events[0]
	equal(t, "the event", fmt.Sprint(event.ID, event.From, event.Thread, event.Text),
		fmt.Sprint(sent.ID, "owner", sent.Thread, "one"))
	equal(t, "presence between polls", o.agents()[0].Presence, chat.Connecting)

	o.tell("ada", "two")
	ada.refused("HEAD", eventsPath, nil, 400, "")
	o.restart(New())
	equal(t, "presence after a restart", o.agents()[0].Presence, chat.Offline)
	equal(t, "with no cursor", texts(ada.poll("")), "two")
	equal(t, "and again", texts(ada.poll("")), "")
	o.tell("ada", "three")
	again := ada.poll(1)
	equal(t, "from an earlier cursor", fmt.Sprint(texts(again), " ", again.Redelivered, again.Cursor), "two three 1 3")

	ada.refused("GET", eventsPath+"cursor=4", nil, 400, "never given")
	for _, query := range []string{"cursor=-1", "cursor=x", "cursor=1.5", "wait=-1", "wait=NaN", "wait=soon"} {
		ada.refused("GET", eventsPath+query, nil, 400, "must be")
	}
}

func TestTheLastListenerToRegisterGetsTheMessages(t *testing.T) {
	o := newOwner(t)
	ada := o.agent("ada")
	first := ada.start(eventsPath + "wait=60&cursor=0&presence=" + ada.register("").PresenceID)
	ada.awaitOnline()
	second := ada.register("")
	equal(t, "the first listener", (<-first).status, 409)
	o.tell("ada", "one")
	o.tell("ada", "two")
	equal(t, "the second",
		texts(parsed[chat.Batch](t, ada.do("GET", eventsPath+"cursor=0&presence="+second.PresenceID, nil))), "one two")

	equal(t, "being given confirms nothing", ada.register("").Cursor, 0)
	equal(t, "a cursor that was never given", ada.register(20).Cursor, 0)
	equal(t, "one that was", ada.register(2).Cursor, 2)
	equal(t, "a stale one", ada.register(1).Cursor, 2)
}

func TestABacklogComesInBoundedBatches(t *testing.T) {
	o := newOwner(t)
	ada := o.agent("ada")
	for _, size := range []int{chat.MaxText, 9 << 10, 9 << 10, 1} {
		o.tell("ada", strings.Repeat("x", size))
	}
	for _, want := range []int{1, 1, 2, 0} {
		equal(t, "events", len(ada.poll("").Events), want)
	}
}

func TestConcurrentSendersLeaveNoGapAndNoRepeat(t *testing.T) {
	o := newOwner(t)
	ada := o.agent("ada")
	senders := []client{o, o.agent("bob"), o.agent("cy")}
	const each = 15
	var sending sync.WaitGroup
	defer sending.Wait()
	for _, sender := range senders {
		sending.Go(func() {
			for n := range each {
				if _, err := sender.try(Draft{To: "ada", Text: fmt.Sprint(n)}); err != nil {
					t.Error(err)
				}
			}
		})
	}
	// Two polls with no cursor share the messages between them.
	got, next := make(chan chat.Event, len(senders)*each), map[string]int{}
	for count, polls := 0, [2]<-chan reply{ada.start(eventsPath), ada.start(eventsPath)}; count < cap(got); {
		var r reply
		select {
		case r = <-polls[0]:
			polls[0] = ada.start(eventsPath)
		case r = <-polls[1]:
			polls[1] = ada.start(eventsPath)
		}
		for _, event := range parsed[chat.Batch](t, r).Events {
			got <- event
			count++
		}
	}
	close(got)
	byID := map[uint64]chat.Event{}
	for event := range got {
		byID[event.ID] = event
	}
	for id := range uint64(cap(got)) {
		event := byID[id+1]
		equal(t, "the next from "+event.From, event.Text, fmt.Sprint(next[event.From]))
		next[event.From]++
	}
}

// The model is each agent's list of mail, and each thread's of unread ids.
func TestAnyHistoryDeliversEachMessageOnceAndInOrder(t *testing.T) {
	t.Parallel()
	rapid.Check(t, func(rt *rapid.T) {
		o := ownerOf(rt, sdktest.New(t, New()))
		o.configure(object{"loop_cap": 1000})
		parties := map[string]client{"owner": o, "a": o.agent("a"), "b": o.agent("b"), "c": o.agent("c")}
		o.group("all", "a", "b", "c")
		members := map[string]string{"a": "a", "b": "b", "a+b": "a b", "b+c": "b c", "all": "a b c"}
		anyThread := rapid.SampledFrom([]string{"a", "b", "a+b", "b+c", "all"})
		mail, cursors, unread := map[string][]string{}, map[string]uint64{}, map[string][]uint64{}
		var last uint64
		send := func(rt *rapid.T) {
			thread := anyThread.Draw(rt, "thread")
			from := rapid.SampledFrom(strings.Fields("owner "+members[thread])).Draw(rt, "from")
			last++
			draft := Draft{Thread: thread, Text: fmt.Sprint(last), IdempotencyKey: fmt.Sprint(last)}
			for range rapid.IntRange(1, 2).Draw(rt, "tries") {
				equal(rt, "id", parties[from].send(draft).ID, last)
			}
			for agent := range strings.FieldsSeq(strings.Replace(members[thread], from, "", 1)) {
				mail[agent] = append(mail[agent], draft.Text)
			}
			if from != "owner" {
				unread[thread] = append(unread[thread], last)
			}
		}
		rt.Repeat(map[string]func(*rapid.T){
			"send": send, "send more": send,
			"poll": func(rt *rapid.T) {
				agent := rapid.SampledFrom([]string{"a", "b", "c"}).Draw(rt, "agent")
				batch := parties[agent].poll(cursors[agent])
				equal(rt, "mail", texts(batch), strings.Join(mail[agent], " "))
				if rapid.Bool().Draw(rt, "the answer arrives") {
					cursors[agent], mail[agent] = batch.Cursor, nil
				}
			},
			"read": func(rt *rapid.T) {
				thread := anyThread.Draw(rt, "thread")
				through := rapid.Uint64Range(0, last+2).Draw(rt, "through")
				for len(unread[thread]) > 0 && unread[thread][0] <= through {
					unread[thread] = unread[thread][1:]
				}
				equal(rt, "unread", o.markRead(thread, through).Unread, len(unread[thread]))
			},
			"restart": func(*rapid.T) { o.restart(New()) },
		})
	})
}

func TestFiveHundredOpenPollsDoNoWork(t *testing.T) {
	o := newOwner(t)
	uses := func() int64 { return o.host.StorageUses("live") }
	cost := func(work func()) int64 {
		before := uses()
		work()
		return uses() - before
	}
	agents := make([]client, 100)
	for i := range agents {
		agents[i] = o.agent(fmt.Sprint("agent", i))
	}
	o.agent("away")
	ofPoll := cost(func() { agents[0].poll(0) })
	ofSend := cost(func() { o.tell("away", "one") })

	const polls = 500
	settled := uses() + polls*ofPoll
	var open []<-chan reply
	for i := range polls {
		open = append(open, agents[i%len(agents)].start(eventsPath+"cursor=0&wait=60"))
	}
	eventually(t, "each poll's first look", func() bool { return uses() >= settled })
	time.Sleep(300 * time.Millisecond) // the time in which nothing is to happen
	equal(t, "uses of storage while idle", uses(), settled)
	equal(t, "the cost of a message to another", cost(func() { o.tell("away", "two") }), ofSend)

	o.tell("agent7", "wake up")
	for i := 7; i < polls; i += len(agents) {
		equal(t, "its polls", texts(parsed[chat.Batch](t, <-open[i])), "wake up")
	}
	for _, poll := range open {
		equal(t, "other polls that have ended", len(poll), 0)
	}
}
