//go:build browser

package e2e

import (
	"strings"
	"testing"

	"github.com/chromedp/chromedp"
)

// addLine types at the end of the editor's text.
func (b tab) addLine(text string) {
	b.t.Helper()
	inTab(b,
		chromedp.Evaluate[int](
			`{ const area = document.querySelector("textarea"); area.selectionStart = area.value.length }`))
	b.fill("textarea", text)
}

// createEditAndRestoreADocument is Recall's part of a new owner's first hour.
func (b tab) createEditAndRestoreADocument() {
	b.t.Helper()
	b.menu("Recall")
	b.shows("Write the first document")
	b.press("New document")
	b.fill("[name=text]", "# Home proxy\n\nIt listens on port **80**.")
	b.press("Preview")
	b.shows("Preview, not saved yet", "It listens on port 80.")
	b.press("Create")
	b.await("The document is created", "home-proxy.md")
	b.press("Edit")
	b.addLine("Switch it off.")
	b.press("Save")
	b.await("The document is saved", "Switch it off.")
	b.press("History")
	b.press("Revision 1")
	b.press("If restored")
	b.shows("If restored", "Switch it off.", "0 lines added, 1 removed")
	b.confirm("Restore", "Make revision 1 the latest?")
	b.await("Revision 1 is restored", "It listens on port 80.")
	lacks(b.t, b.text("main"), "Switch it off")
}

const certificates = `---
tags: [tls, proxy]
confidence: high
verified_at: 2026-03-02
---
# Renewing certificates

The certificate of the [[proxy]] renews itself 30 days before it ends. If that fails, see [the garage](../home/house.md).

## By hand

1. Stop the proxy, which holds port 80.
2. Run ` + "`certbot renew`" + `, and start it again.

| Host | Ends |
|---|---|
| shop.example.com | 12 June |
`

func TestInABrowserTheOwnerKeepsRecall(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	const path = "recall/docs/ops/tls & café.md"
	for path, text := range map[string]string{
		path:                       certificates,
		"recall/docs/ops/proxy.md": "# The proxy\n\nIt serves the shop, and has its certificate from [[tls & café]].",
		"recall/docs/ops/old-proxy.md": "---\nstatus: deprecated\n---\n# The old proxy\n\nIts certificate was " +
			"renewed by cron.", "profile.md": "# Profile\n\nLikes short answers.",
		"recall/docs/home/house.md": "# House\n\n" + strings.Repeat("Sweep the floor. ",
			10) + "\n\n## Garage\n\nOil the vehicle, and renew its insurance.",
	} {
		h.recallEdit("create", path, `"content":`+encode(text)).text(t)
	}
	h.call("recall_write",
		`{"target":"card","action":"create","confirmed":true,"project":"shop","card_type":"project_trap","title":"Reload, never restart",`+
			`"content":"A restart drops the open checkouts. Send the server a HUP instead."}`).text(t)
	h.sh("echo " + ownerPassword + " | nexusd admin init --password-stdin")

	// A hit's link opens its document, although a sign-in comes between.
	b := newTab(t)
	b.open(decode[struct{ Results []struct{ URL string } }](h.recallSearch("certbot")).Results[0].URL)
	b.await("Password")
	b.set("[name=user]", "admin", "[name=password]", ownerPassword)
	b.press("Sign in")
	b.shows("Renewing certificates", path[len("recall/docs/ops/"):], "tls, proxy")
	b.press("proxy")
	b.press("tls & café")

	b.press("Edit")
	b.addLine("\nAsk before Friday.")
	h.recallEdit("patch", path, `"old":"30 days","new":"two weeks"`).text(t)
	b.press("Save")
	b.shows("What changed meanwhile", "two weeks", "is not saved yet")
	equal(t, "leaving is guarded",
		inTab(b, chromedp.Evaluate[bool](`!dispatchEvent(new Event("beforeunload", {cancelable: true}))`)), true)
	b.press("Merge both")
	b.press("Save")
	contains(t, h.recallRead(path), "two weeks", "Ask before Friday.")

	b.press("Move")
	b.set("[name=name]", "tls")
	b.shows("Move or rename")
	b.press("Move")
	b.await("It is moved", "tls.md")
	b.press("ops")
	b.shows("1 deleted or moved", "The old proxy")
	b.confirm("Delete", "with its 3 documents")
	b.shows("The folder is deleted")
	b.confirm("Undelete the last 3", "Bring back")

	b.fill("[name=q]", "renew certificate")
	b.press("Search")
	b.shows("4 results")
	equal(t, "the first highlight", b.text("mark"), "Renewing")
	b.press("Why this order?")
	b.await("Embeddings are off", "Word rank")
	h.sh("nexusd plugin config vector model=tiny endpoint=" + newThesaurus(t).url + " && nexusd vector rebuild")
	b.open(h.url + "/recall/vector?q=renew+the+automobile")
	b.shows("Combined score", "Similarity 1.000", "Garage · Oil the vehicle")

	b.press("Experience cards")
	b.shows("To review (1)", "open checkouts")
	b.fill("[name=evidence]", "Two orders were lost in May")
	b.press("Promote")
	b.await("The card is now active", "In use (1)")
}
