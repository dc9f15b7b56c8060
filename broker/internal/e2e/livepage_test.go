//go:build browser

package e2e

import (
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/chromedp/cdproto/input"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
)

const composer = ".composer textarea"

// pageOwner plays the owner on the page of one conversation, which it never loads again.
type pageOwner struct{ tab }

// finds waits until a script's expression has this value.
func (o pageOwner) finds(expression string, want any) {
	o.t.Helper()
	var got string
	defer func() {
		if o.t.Failed() {
			o.t.Log(expression, ": ", got)
		}
	}()
	eventually(o.t, encode(want), func() bool {
		got = encode(inTab(o.tab, chromedp.Evaluate[any](expression)))
		return got == encode(decode[any](encode(want)))
	})
}

func (o pageOwner) run(script string) { inTab(o.tab, chromedp.Evaluate[bool](script+";true")) }

func (o pageOwner) hasDraft(text string) {
	o.t.Helper()
	o.finds(`document.querySelector(".composer").ariaBusy ?? document.querySelector(".composer textarea").value`, text)
}

// enter ends a text with Enter, as one event: chromedp's own sends the character apart, where no script can hold it
// back.
func (o pageOwner) enter(text string) {
	o.fill(composer, text)
	value(chromedp.Call(o.ctx, input.DispatchKeyEvent,
		input.DispatchKeyEventParams{Type: "keyDown", Key: "Enter", Text: "\r", WindowsVirtualKeyCode: 13}))
}

func (o pageOwner) say(_, text string) {
	o.t.Helper()
	o.enter(text)
	o.hasDraft("")
}

func (o pageOwner) awaitPresence(agent, presence string) {
	o.t.Helper()
	o.finds(`document.querySelector("#unreachable").hidden && document.querySelector("#about h2").textContent.toLowerCase()`, agent+" "+presence)
}

func (o pageOwner) awaitConversation(_ string, want []said) {
	o.t.Helper()
	o.finds(`[...document.querySelectorAll("[role=log] .message")].map(m => ({
		From: m.querySelector("strong").textContent.replace(/^You$/, "owner"), Text: m.querySelector(".prose").innerText}))`, want)
}

// agentSender sends as an agent, and returns the answer.
func (h *hub) agentSender(made invitation) func(thread, text string) string {
	return func(thread, text string) string {
		agent := h.as(made.Key)
		agent.url += "/api"
		return agent.call("send_message", encode(map[string]string{"thread": thread, "text": text})).body
	}
}

func TestInABrowserTheOwnerConnectsAnAgentAndTalksThroughKills(t *testing.T) {
	t.Parallel()
	h := newSteadyHub(t)
	o := pageOwner{h.newOwnersTab()}
	o.menu("Live")
	o.await("Talk to a running agent")
	o.press("Connect an agent")
	o.fill("[name=agent]", "ada")
	o.press("Make its prompt")
	o.shows("Read this prompt", "Waiting for the agent", "What this does not do")
	made := decode[[]invitation](h.sh("nexusd agent list --json"))[0]
	made.Prompt = inTab(o.tab, chromedp.Evaluate[string](`document.querySelector("#prompt code").textContent`))
	made.Key = regexp.MustCompile(`nxp_\w+`).FindString(made.Prompt)
	l := paste(t, made).listen()
	o.await("It is listening")
	l.kill()
	o.press("Open the conversation")

	o.run(`window.neverLoadedAgain = true`)
	converseThroughKills(t, h, o, made)
	ada, bob := h.agentSender(made), h.agentSender(h.invite("create bob"))
	o.sendsAgainAfterAnOutage(h)
	o.keepsItsPlaceThroughARestart(h, ada)
	o.lendsAKey(h, made, ada)
	o.finds(`window.neverLoadedAgain`, true)

	h.sh("nexusd plugin config live loop_cap=2; nexusd chat group 'Release crew' ada bob")
	ada("ada+bob", "The staging deploy is done. Can you run the smoke tests?")
	bob("ada+bob", "Two fail, both in `checkout`. Shall I roll back?")
	o.press("All")
	o.shows("New group", "Halted", "bob: Two fail, both in checkout", "Release crew")
	o.navigate(`//nav//a[.//strong="ada and bob"]`)
	o.shows("They can go on once you write here")
	o.say("", "Roll it back.")
	o.finds(`document.body.innerText.includes("Halted")`, false)

	for n := range 52 {
		bob("bob", fmt.Sprint("Test ", n, " passes."))
	}
	o.open(h.url + "/live/chat/bob")
	o.fill(composer, "A draft")
	o.finds(`document.querySelectorAll(".message").length`, 50)
	o.run(`transcript.scrollTop = -transcript.scrollHeight`)
	o.await("Test 0 passes")
	bob("bob", "All pass.")
	o.finds(`[document.querySelectorAll(".message").length, document.querySelectorAll("[role=log] .message").length]`,
		[]int{53, 51})
	o.click("New messages")
	o.finds(`transcript.scrollTop === 0 && document.querySelector("[data-behind]").hidden`, true)
	o.say("bob", "")

	o.open(h.url + "/live/group")
	o.shows("Make the group")
	o.press("Vault")
	o.shows("Stored keys", "For ada")
	o.press("Change")
	o.await("New value")
	o.press("Agents")
	o.shows("Your agents", "bob")
	o.confirm("Revoke", "Revoke ada?")
	equal(t, "its key", h.as(made.Key).get("/api/agents/me").status, http.StatusUnauthorized)

	o.open(h.url + "/live/chat/bob")
	o.fill(composer, "Unsent")
	h.sh("echo another-password | nexusd admin recover admin --password-stdin")
	o.await("You are signed out")
	o.hasDraft("Unsent")
}

func (o pageOwner) sendsAgainAfterAnOutage(h *hub) {
	h.broker.end(syscall.SIGKILL)
	o.enter("Are the tests green?")
	o.await("may not have arrived", "The broker does not answer")
	o.hasDraft("Are the tests green?")
	h.startBroker()
	o.say("ada", "")
}

func (o pageOwner) keepsItsPlaceThroughARestart(h *hub, ada func(thread, text string) string) {
	o.await("Are the tests green?")
	o.fill(composer, "Half a tho")
	const place = `Math.round(document.querySelector("#message-3").getBoundingClientRect().top)`
	o.run(`transcript.scrollTop = -transcript.scrollHeight; window.place = ` + place)
	h.sh("nexusd plugin disable live")
	o.await("is not running")
	h.sh("nexusd plugin enable live && nexusd plugin restart live")
	ada("ada",
		"Nearly. **Two** of 214 fail:\n\n| Test | Cause |\n|---|---|\n| `TestRefund` | timeout |\n| `TestInvoice` | "+
			"no key |\n\n```sh\ngo test ./billing/...\n```")
	o.await("TestRefund", "New messages")
	o.finds(`Math.abs(`+place+` - window.place) <= 1 && transcript.scrollTop < 0`, true)
	equal(o.t, "the field in focus", inTab(o.tab, chromedp.Evaluate[string](`document.activeElement.value`)),
		"Half a tho")

	// Sending returns to the end, where what comes is in view.
	o.say("ada", "ught: which key?")
	ada("ada", "The one for Stripe's test mode.\n[[need-key: STRIPE_KEY]]")
	o.await("ada needs the key")
	o.finds(`document.querySelector(".message form").getBoundingClientRect().bottom <= transcript.getBoundingClientRect().bottom`, true)
}

func (o pageOwner) lendsAKey(h *hub, made invitation, ada func(thread, text string) string) {
	const secret = "planted-value"
	o.fill(composer, "It is "+secret, ".secret", " ")
	o.click("Add it, and say so")
	o.finds(`document.querySelector(".message form").ariaBusy ?? document.querySelector(".secret").value`, "")
	o.fill(".secret", secret)
	o.shows("ada needs the key")
	o.click("Add it, and say so")
	o.await("and may use it", "you may now use the vault key STRIPE_KEY")
	contains(o.t, h.as(made.Key).get("/api/agents/vault/pull/STRIPE_KEY").body, secret)

	o.enter("")
	o.await(`contains the value of the vault key "STRIPE_KEY"`)
	ada("ada", "Thanks. All 214 pass now.")
	o.await("neither sent nor stored", "All 214 pass")
	o.hasDraft("It is " + secret)
	lacks(o.t, inTab(o.tab, chromedp.Evaluate[string](`document.body.outerHTML`)), secret)
	o.fill(composer, strings.Repeat(kb.Backspace, len("It is "+secret)))
}
