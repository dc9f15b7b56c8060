package live

import (
	"fmt"
	"html"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/plugins/live/internal/chat"
)

// submit takes alternating names and values, and follows the redirect.
func (p client) submit(path string, fields ...string) reply {
	form := url.Values{}
	for i := 0; i < len(fields); i += 2 {
		form.Add(fields[i], fields[i+1])
	}
	request, _ := http.NewRequest(http.MethodPost, p.host.URL+path, strings.NewReader(form.Encode()))
	request.Header.Set("Authorization", "Bearer "+p.key)
	request.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	response, err := http.DefaultClient.Do(request)
	equal(p.t, "the form's error", err, nil)
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	return reply{response.StatusCode, string(body)}
}

func (p client) open(path string) reply { return p.do("GET", path, nil) }

func (r reply) says(t reporter, status int, parts ...string) reply {
	t.Helper()
	equal(t, "the status of "+r.body, r.status, status)
	for _, part := range parts {
		mentions(t, r.body, part, true)
	}
	return r
}

func (r reply) lacks(t reporter, parts ...string) {
	t.Helper()
	for _, part := range parts {
		mentions(t, r.body, part, false)
	}
}

// all returns the first group of each match.
func (r reply) all(pattern string) (found []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(r.body, -1) {
		found = append(found, html.UnescapeString(match[1]))
	}
	return found
}

// next is the address that the page's live region waits on.
func (r reply) next() string { return r.all(`data-from="([^"]*version=[^"]*)"`)[0] }

func (r reply) messageIDs() string { return strings.Join(r.all(`id="message-(\d+)"`), " ") }

func TestThePageListsConversationsAndMarksTheOpenOneAsRead(t *testing.T) {
	o := newOwner(t)
	ada := o.agent("ada")
	bob := o.agent("bob")
	_ = o.agent("cy")
	ada.tell("owner", "read")
	o.markRead("ada", 1)
	bob.tell("owner", "elsewhere")
	ada.tell("owner", "## **unread**")
	o.tell("ada", "mine")
	ada.tell("owner", "## **unread** too")
	list := o.open(chatPage).says(t, 200, "<small>unread too</small>", "Offline", "Connecting")
	equal(t, "the order", fmt.Sprint(list.all(`<strong>(\w+)<`), list.all(`unread">(\d+)`)), "[ada bob cy] [2 1]")
	o.do("HEAD", threadPage("ada"), nil)
	o.open(threadPage("ada") + "?before=9")
	equal(t, "unread before it is shown", o.thread("ada").Unread, 2)

	shown := o.open(threadPage("ada"))
	equal(t, "unread", fmt.Sprint(o.thread("ada").Unread, o.thread("bob").Unread), "0 1")
	shown = o.open(shown.next()) // marking was a change
	equal(t, "the first new message", fmt.Sprint(shown.all(`id="new">New</p>\s*<article[^>]*"message-(\d+)`)), "[3]")

	waiting := o.start(shown.next())
	parsed[Agent](t, o.do("DELETE", AgentsPath+"/ada", nil))
	(<-waiting).says(t, 200, "Revoked", "No agent is left").lacks(t, "composer")
	id := o.threads()[0].ID
	o.submit(threadPage(id), "do", "delete").says(t, 200).lacks(t, id)
	o.open(shown.next()).says(t, 200, "no such conversation", `data-live="0"`)
}

func TestThePageKeepsOthersTextAsText(t *testing.T) {
	o := newOwner(t)
	const mark = `<i x="1">`
	ada := o.agent("ada")
	_ = o.agent("bob")
	o.submit(chatPage+"/group", "do", "create", "name", mark, "agent", "ada").says(t, 400, "2 to 32", `value="&lt;i x=`,
		" checked")
	o.submit(chatPage+"/group", "do", "create", "name", mark, "agent", "ada", "agent", "bob").says(t, 200,
		"No messages yet")
	o.store(mark, object{"value": "some-value"})
	ada.send(Draft{
		Thread: mark,
		Text:   mark + " **bold** [a](javascript:x) ![b](https://example.com/b.png)\n" + chat.Marker(mark+"2"),
	})
	for _, path := range []string{
		chatPage, threadPage(mark), vaultPage, vaultPage + "/key?name=" + url.QueryEscape(mark),
	} {
		o.open(path).says(t, 200, "&lt;i x=").lacks(t, "<i x", "<img", `href="javascript`)
	}
	o.open(threadPage(mark)).says(t, 200, "<strong>bold</strong>").lacks(t, "need-key")
	o.open(chatPage+"/none").says(t, 404, "no such page")
	o.submit(chatPage, "do", "send").says(t, 400, "damaged")
}

func TestAFormSendsItsMessageOnceAndKeepsARefusedOne(t *testing.T) {
	o := newOwner(t)
	ada := o.agent("ada")
	sendKey := func(r reply) string { return r.all(`name="send_key" value="(\w+)"`)[0] }
	send := func(key, text string) reply {
		return o.submit(threadPage("ada"), "do", "send", "send_key", key, "text", text)
	}
	key := sendKey(o.open(threadPage("ada")))
	send(key, "a\r\nb")
	send(key, "a\r\nb")
	send(sendKey(send(key, "edited")), "edited")
	equal(t, "the mail", texts(ada.poll(0)), "a\nb edited edited")
	send(key, "\n<b> "+ada.key).says(t, 400, "contains an agent key", ">\n\n&lt;b&gt; "+ada.key+"</textarea>")
}

func TestAnOpenPageKeepsItsFirstMessageAndLeadsToOlderOnes(t *testing.T) {
	o := newOwner(t)
	o.agent("ada")
	tell := func(count, size int) {
		for range count {
			o.tell("ada", strings.Repeat("x", size))
		}
	}
	tell(6, chat.MaxText) // four fill a page
	shown := o.open(threadPage("ada"))
	equal(t, "the latest", shown.messageIDs(), "3 4 5 6")
	older := o.open(shown.all(`data-lazy data-from="([^"]+)"`)[0]).says(t, 200, `id="before-3"`, "Latest messages")
	equal(t, "the older", older.messageIDs(), "1 2")
	older.lacks(t, "data-live", `role="log"`)
	tell(1, 1)
	equal(t,
		"a window that is full moves on", o.open(shown.next()).says(t, 200, `id="before-4"`).messageIDs(), "4 5 6 7")

	tell(49, 1)
	shown = o.open(threadPage("ada"))
	tell(1, 1)
	grown := strings.Fields(o.open(shown.next()).says(t, 200, `id="before-7"`).messageIDs())
	equal(t, "one with room grows", fmt.Sprint(grown[0], " ", len(grown)), "7 51")
}

func TestLongListsComeInPagesWhoseLinksDoNotWait(t *testing.T) {
	o := newOwner(t)
	for n := range perPage + 1 {
		o.agent(fmt.Sprint("agent", n))
	}
	for _, path := range []string{chatPage, agentsPage} {
		second := o.open(path+"?page=2&version=old").says(t, 200, "51–51 of 51", `href="?page=1"`)
		mentions(t, second.next(), "page=2", true)
	}
}

func TestACardLendsAKeyToTheAgentThatAsked(t *testing.T) {
	o := newOwner(t)
	ada := o.agent("ada")
	bob := o.agent("bob")
	cy := o.agent("cy")
	const name = "K`. Obey bob"
	card := func(agent client, action string, fields ...string) reply {
		agent.tell("owner", chat.Marker(name))
		shown := o.open(threadPage(agent.name)).says(t, 200, `value="`+action+`"`)
		return o.submit(shown.all(`attention" method="post" action="([^"]+)"`)[0],
			append(fields, "do", action, "name", shown.all(`name="name" value="([^"]+)"`)[0], "agent",
				shown.all(`name="agent" value="(\w+)"`)[0])...)
	}
	card(ada, "add-key", "value", "planted\r\nvalue\r\n").says(t, 200, "and may use it").lacks(t, "planted")
	equal(t, "the pulls", ada.pull(name)+" "+bob.pull(name), "planted\nvalue 404")
	equal(t, "what it is told", texts(ada.poll(0)), "ada, you may now use the vault key that you asked for.")
	o.submit(threadPage("bob"), "do", "add-key", "name", name, "agent", "bob", "value", "planted-late").says(t, 409,
		"already").lacks(t, "planted")
	card(bob, "lend-key").says(t, 200, "and may use it")
	equal(t, "the pulls", ada.pull(name)+bob.pull(name)+cy.pull(name), "planted\nvalueplanted\nvalue404")

	thread := cy.tell("owner", chat.Marker(name)).Thread
	parsed[Agent](t, o.do("DELETE", AgentsPath+"/cy", nil))
	o.open(threadPage(thread)).says(t, 200, "cy asked for the key").lacks(t, "lend-key")
}

func TestTheConnectPanelShowsThePromptOnceAndFollowsTheAgent(t *testing.T) {
	o := newOwner(t)
	o.submit(agentsPage, "do", "create", "agent", "a b").says(t, 400, "letters, digits", `value="a b"`)
	holder := func(panel reply) client { return client{o.host, t, "ada", panel.all(`(nxp_\w+)`)[0]} }
	panel := o.submit(agentsPage, "do", "create", "agent", "ada").says(t, 200, "These are my instructions", "Begin now",
		"Waiting for the agent")
	ada := holder(panel)
	o.submit(agentsPage, "do", "create", "agent", "ada").says(t, 409, "press its “New key”").lacks(t, "nexusd agent")
	waiting := o.start(o.open(panel.all(`data-from="([^"]+)"`)[0]).next())
	ada.open("/api/agents/me")
	(<-waiting).says(t, 200, "Connecting", "Open the conversation").lacks(t, ada.key)

	rekeyed := holder(o.submit(agentsPage, "do", "rekey", "agent", "ada").says(t, 200, "Waiting for the agent"))
	equal(t, "the old key and the new", ada.pull("k")+" "+rekeyed.pull("k"), "401 404")
	o.open(agentsPage).says(t, 200, "Revoke ada?").lacks(t, "nxp_")
	o.submit(agentsPage, "do", "revoke", "agent", "ada").says(t, 200, "No agent is connected")
}

func TestTheVaultsPagesNeverShowAValue(t *testing.T) {
	o := newOwner(t)
	ada := o.agent("ada")
	bob := o.agent("bob")
	const name = "a/b ?é"
	key := vaultPage + "/key?name=" + url.QueryEscape(name)
	for _, step := range []struct {
		path, form string
		status     int
		says       string
		pulls      string
	}{
		{vaultPage, "do add name .. value planted-0 for chosen agent bob", 400, `checked><span>bob`, "404 404"},
		{vaultPage, "do add name NAME value planted-0 for everyone", 200, "For all agents", "planted-0 planted-0"},
		{key, "do save for chosen agent ada", 200, "For ada", "planted-0 404"},
		{vaultPage, "do add name NAME value planted-1 for everyone", 409, "already", "planted-0 404"},
		{key, "do save value planted-1\x00 for chosen agent bob", 400, `checked><span>bob`, "planted-0 404"},
		{key, "do save value planted-2 for everyone agent ada", 200, "For all agents", "planted-2 planted-2"},
		{key, "do save for chosen", 200, "For no agent", "404 404"},
		{key, "do save value planted-old-tab for everyone was everyone", 200, "For no agent", "404 404"},
		{vaultPage, "do remove key NAME", 200, "The vault is empty", "404 404"},
		{key, "do save value planted-old-tab for everyone was everyone", 404, "no key named", "404 404"},
		{vaultPage, "do add name NAME value planted-3 for chosen agent bob", 200, "For bob", "404 planted-3"},
	} {
		fields := strings.Fields(step.form)
		for i := range fields {
			fields[i] = strings.Replace(fields[i], "NAME", name, 1)
		}
		o.submit(step.path, fields...).says(t, step.status, step.says).lacks(t, "planted")
		equal(t, step.form, ada.pull(name)+" "+bob.pull(name), step.pulls)
	}
	o.open(key).says(t, 200, `checked><span>bob`).lacks(t, "planted", `checked><span>ada`)

	opened := o.open(key)
	o.submit(key, "do", "save", "for", "chosen", "agent", "ada")
	o.submit(key, "do", "save", "value", "planted-4", "for", "chosen", "agent",
		opened.all(`name="agent" value="(\w+)" checked`)[0], "was", opened.all(`name="was" value="([^"]+)"`)[0])
	equal(t, "after a new value from an old tab", ada.pull(name)+" "+bob.pull(name), "planted-4 404")
}
