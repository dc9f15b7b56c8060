//go:build browser

package bundled

import (
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/browser"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

const composer = ".composer textarea"

// pageOwner plays the owner on the page of one conversation, which it never loads again.
type pageOwner struct{ browser.Tab }

func (o pageOwner) run(script string) { browser.Run(o.Tab, chromedp.Evaluate[bool](script+";true")) }

func (o pageOwner) hasDraft(text string) {
	o.T.Helper()
	o.AwaitValue(`document.querySelector(".composer").ariaBusy ?? document.querySelector(".composer textarea").value`,
		text)
}

func (o pageOwner) enter(text string) {
	o.Fill(composer, text)
	o.PressEnter()
}

func (o pageOwner) say(_, text string) {
	o.T.Helper()
	o.enter(text)
	o.hasDraft("")
}

func (o pageOwner) awaitPresence(agent, presence string) {
	o.T.Helper()
	o.AwaitValue(`document.querySelector("#unreachable").hidden && `+
		`document.querySelector("#about h2").textContent.toLowerCase()`, agent+" "+presence)
}

func (o pageOwner) awaitConversation(_ string, want []chatMessage) {
	o.T.Helper()
	o.AwaitValue(`[...document.querySelectorAll("[role=log] .message")].map(m => ({
		From: m.querySelector("strong").textContent.replace(/^You$/, "owner"),
		Text: m.querySelector(".prose").innerText}))`, want)
}

func TestInABrowserTheOwnerConnectsAnAgentAndTalksThroughKills(t *testing.T) {
	t.Parallel()
	d := newDaemonOnFixedPort(t)
	o := pageOwner{browser.NewOwnersTab(d)}
	o.Menu("Live")
	o.Await("Talk to a running agent")
	o.Press("Connect an agent")
	o.Fill("[name=agent]", "ada")
	o.Press("Make its prompt")
	o.Shows("Read this prompt", "Waiting for the agent", "What this does not do")
	made := must.Decode[[]testbed.AgentInvitation](d.Sh("nexusd agent list --json"))[0]
	made.Prompt = browser.Run(o.Tab, chromedp.Evaluate[string](`document.querySelector("#prompt code").textContent`))
	made.Key = regexp.MustCompile(`nxp_\w+`).FindString(made.Prompt)
	l := newAgentSession(t, made).listen()
	o.Await("It is listening")
	l.kill()
	o.Press("Open the conversation")

	o.run(`window.neverLoadedAgain = true`)
	converseThroughKills(t, d, o, made)
	ada := d.AgentSender(made)
	bob := d.AgentSender(d.InviteAgent("create bob"))
	o.sendsAgainAfterAnOutage(d)
	o.keepsScrollPositionThroughARestart(d, ada)
	o.lendsAKey(d, made, ada)
	o.AwaitValue(`window.neverLoadedAgain`, true)

	d.Sh("nexusd plugin config live loop_cap=2; nexusd chat group 'Release crew' ada bob")
	ada("ada+bob", "The staging deploy is done. Can you run the smoke tests?")
	bob("ada+bob", "Two fail, both in `checkout`. Shall I roll back?")
	o.Press("All")
	o.Shows("New group", "Halted", "bob: Two fail, both in checkout", "Release crew")
	o.Navigate(`//nav//a[.//strong="ada and bob"]`)
	o.Shows("They can go on once you write here")
	o.say("", "Roll it back.")
	o.AwaitValue(`document.body.innerText.includes("Halted")`, false)

	for n := range 52 {
		bob("bob", fmt.Sprint("Test ", n, " passes."))
	}
	o.Open(d.URL + "/live/chat/bob")
	o.Fill(composer, "A draft")
	o.AwaitValue(`document.querySelectorAll(".message").length`, 50)
	o.run(`transcript.scrollTop = -transcript.scrollHeight`)
	o.Await("Test 0 passes")
	o.AwaitValue(`[...document.querySelectorAll("#new + .message .prose")].map(m => m.innerText)`,
		[]string{"Test 0 passes."})
	bob("bob", "All pass.")
	o.AwaitValue(
		`[document.querySelectorAll(".message").length, document.querySelectorAll("[role=log] .message").length]`,
		[]int{53, 51})
	o.Click("New messages")
	o.AwaitValue(`transcript.scrollTop === 0 && document.querySelector("[data-behind]").hidden`, true)
	o.say("bob", "")

	o.Open(d.URL + "/live/group")
	o.Shows("Make the group")
	o.Press("Vault")
	o.Shows("Stored keys", "For ada")
	o.Press("Change")
	o.Await("New value")
	o.Press("Agents")
	o.Shows("Your agents", "bob")
	o.Confirm("Revoke", "Revoke ada?")
	check.Equal(t, "its key", d.WithToken(made.Key).Get("/api/agents/me").Status, http.StatusUnauthorized)

	o.Open(d.URL + "/live/chat/bob")
	o.Fill(composer, "Unsent")
	d.Sh("echo another-password | nexusd admin recover admin --password-stdin")
	o.Await("You are signed out")
	o.hasDraft("Unsent")
}

func (o pageOwner) sendsAgainAfterAnOutage(d *testbed.Daemon) {
	d.Process.Stop(syscall.SIGKILL)
	o.enter("Are the tests green?")
	o.Await("may not have arrived", "The broker does not answer")
	d.StartBroker()
	o.hasDraft("")
}

func (o pageOwner) keepsScrollPositionThroughARestart(d *testbed.Daemon, ada func(thread, text string) string) {
	o.Await("Are the tests green?")
	o.Fill(composer, "Half a tho")
	const offset = `Math.round(document.querySelector("#message-3").getBoundingClientRect().top)`
	o.run(`transcript.scrollTop = -transcript.scrollHeight; window.offset = ` + offset)
	d.Sh("nexusd plugin disable live")
	o.Await("is not running")
	d.Sh("nexusd plugin enable live && nexusd plugin restart live")
	ada("ada",
		"Nearly. **Two** of 214 fail:\n\n| Test | Cause |\n|---|---|\n| `TestRefund` | timeout |\n| `TestInvoice` | "+
			"no key |\n\n```sh\ngo test ./billing/...\n```")
	o.Await("TestRefund", "New messages")
	o.AwaitValue(`Math.abs(`+offset+` - window.offset) <= 1 && transcript.scrollTop < 0`, true)
	check.Equal(o.T, "the field in focus",
		browser.Run(o.Tab, chromedp.Evaluate[string](`document.activeElement.value`)), "Half a tho")

	// Sending returns to the end, where what comes is in view.
	o.say("ada", "ught: which key?")
	ada("ada", "The one for Stripe's test mode.\n[[need-key: STRIPE_KEY]]")
	o.Await("ada needs the key")
	o.AwaitValue(`document.querySelector(".message form").getBoundingClientRect().bottom <= `+
		`transcript.getBoundingClientRect().bottom`, true)
}

func (o pageOwner) lendsAKey(d *testbed.Daemon, made testbed.AgentInvitation, ada func(thread, text string) string) {
	const secret = "planted-value"
	o.Fill(composer, "It is "+secret, ".secret", " ")
	o.Click("Add it, and say so")
	o.AwaitValue(`document.querySelector(".message form").ariaBusy ?? document.querySelector(".secret").value`, "")
	o.Fill(".secret", secret)
	o.Shows("ada needs the key")
	o.run(`{
		const send = fetch;
		window.fetch = (url, request) => {
			if (request.method !== "POST") return send(url, request);
			window.fetch = send;
			return Promise.reject(new TypeError("cut"));
		};
	}`)
	o.Click("Add it, and say so")
	o.Await("may not have arrived")
	o.AwaitValue(`document.querySelector(".message form").ariaBusy ?? document.querySelector(".secret").value`, secret)
	o.Click("Add it, and say so")
	o.Await("and may use it", "you may now use the vault key STRIPE_KEY")
	check.Contains(o.T, d.WithToken(made.Key).Get("/api/agents/vault/pull/STRIPE_KEY").Body, secret)

	o.enter("")
	o.Await(`contains the value of the vault key "STRIPE_KEY"`)
	ada("ada", "Thanks. All 214 pass now.")
	o.Await("neither sent nor stored", "All 214 pass")
	o.hasDraft("It is " + secret)
	check.Lacks(o.T, browser.Run(o.Tab, chromedp.Evaluate[string](`document.body.outerHTML`)), secret)
	o.Fill(composer, strings.Repeat(kb.Backspace, len("It is "+secret)))
}

// holdAnswers lets each form reach the broker, and keeps its answer until the test calls answer(arrives).
const holdAnswers = `const send = fetch;
	window.fetch = async (url, request) => {
		const response = await send(url, request);
		if (request.method !== "POST" || !window.holding) return response;
		const arrives = await new Promise((resolve) => (window.answer = resolve));
		window.answer = null;
		if (!arrives) throw new TypeError("the answer is lost");
		return response;
	};
	window.holding = true`

func TestInABrowserEachEnterSendsOneMessageWhateverBecomesOfTheAnswer(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.InviteAgent("create ada")
	d.Sh("echo planted-value | nexusd vault set KEY")
	o := pageOwner{browser.NewOwnersTab(d)}
	o.Open(d.URL + "/live/chat/ada")
	o.run(holdAnswers)
	for _, text := range []string{"one", "It is planted-value", "two", "two"} {
		o.enter(text)
	}
	o.Fill(composer, "half a")
	o.AwaitValue(`Boolean(window.answer)`, true)
	o.run(`holding = false; answer(false)`)
	o.awaitConversation("ada", []chatMessage{{"owner", "one"}, {"owner", "two"}, {"owner", "two"}})
	o.hasDraft("half a")
	o.Shows("Not sent", "It is planted-value")
	o.Click("Edit")
	o.hasDraft("It is planted-value\n\nhalf a")
}

func TestInABrowserAMessageThatCannotBeSentKeepsItsText(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.InviteAgent("create ada")
	o := pageOwner{browser.NewOwnersTab(d)}
	o.Open(d.URL + "/live/chat/ada")
	o.run(`const send = fetch;
		window.fetch = (url, request) =>
			window.cut && request.method === "POST" ? Promise.reject(new TypeError("cut")) : send(url, request);
		window.cut = true`)
	o.enter("Still there?")
	o.Await("being tried again")
	o.run(`document.querySelector(".outbox button").click(); cut = false`)
	o.hasDraft("Still there?")
	o.Await("may not have arrived")

	// The owner signs out and in again in another tab.
	o.run(`window.post = (path, fields) => fetch(path, {method: "POST", body: new URLSearchParams(fields)});
		window.token = () => document.querySelector("#composer [name=csrf_token]").value;
		window.first = token();
		post("/console/sign-out", {csrf_token: first}).then(() => (window.out = true)); true`)
	o.AwaitValue(`Boolean(window.out)`, true)
	o.enter("")
	o.Await("Sign in in another tab")
	o.hasDraft("Still there?")
	o.run(`post("/console/sign-in", {user: "admin", password: "` + testbed.OwnerPassword + `"}); true`)
	o.AwaitValue(`token() !== first`, true)
	o.say("ada", "")
	o.awaitConversation("ada", []chatMessage{{"owner", "Still there?"}})
}
