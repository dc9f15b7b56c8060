//go:build browser

package console

import (
	"strings"
	"testing"

	"github.com/chromedp/chromedp"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/browser"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// addLine types at the end of the editor's text.
func addLine(tab browser.Tab, text string) {
	tab.T.Helper()
	browser.Run(tab, chromedp.Evaluate[int](
		`{ const area = document.querySelector("textarea"); area.selectionStart = area.value.length }`))
	tab.Fill("textarea", text)
}

// createEditAndRestoreADocument is Recall's part of a new owner's first hour.
func createEditAndRestoreADocument(tab browser.Tab) {
	tab.T.Helper()
	tab.Menu("Recall")
	tab.Shows("Write the first document")
	tab.Press("New document")
	tab.Fill("[name=text]", "# Home proxy\n\nIt listens on port **80**.")
	tab.Press("Preview")
	tab.Shows("Preview, not saved yet", "It listens on port 80.")
	tab.Press("Create")
	tab.Await("The document is created", "home-proxy.md")
	tab.Press("Edit")
	addLine(tab, "Switch it off.")
	tab.Press("Save")
	tab.Await("The document is saved", "Switch it off.")
	tab.Press("History")
	tab.Press("Revision 1")
	tab.Press("If restored")
	tab.Shows("If restored", "Switch it off.", "0 lines added, 1 removed")
	tab.Confirm("Restore", "Make revision 1 the latest?")
	tab.Await("Revision 1 is restored", "It listens on port 80.")
	check.Lacks(tab.T, tab.Text("main"), "Switch it off")
}

const certificates = `---
tags: [tls, proxy]
confidence: high
verified_at: 2026-03-02
---
# Renewing certificates

The certificate of the [[proxy]] renews itself 30 days before it ends.
If that fails, see [the garage](../home/house.md).

## By hand

1. Stop the proxy, which holds port 80.
2. Run ` + "`certbot renew`" + `, and start it again.

| Host | Ends |
|---|---|
| shop.example.com | 12 June |
`

func TestInABrowserTheOwnerEditsRecall(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	const path = "recall/docs/ops/tls & café.md"
	for path, text := range map[string]string{
		path:                       certificates,
		"recall/docs/ops/proxy.md": "# The proxy\n\nIt serves the shop, and has its certificate from [[tls & café]].",
		"recall/docs/ops/old-proxy.md": "---\nstatus: deprecated\n---\n# The old proxy\n\nIts certificate was " +
			"renewed by cron.", "profile.md": "# Profile\n\nLikes short answers.",
		"recall/docs/home/house.md": "# House\n\n" +
			strings.Repeat("Sweep the floor. ", 10) + "\n\n## Garage\n\nOil the vehicle, and renew its insurance.",
	} {
		d.RecallEdit("create", path, `"content":`+must.Encode(text)).Text(t)
	}
	d.Call("recall_write", `{"target":"card","action":"create","confirmed":true,"project":"shop",`+
		`"card_type":"project_trap","title":"Reload, never restart",`+
		`"content":"A restart drops the open checkouts. Send the server a HUP instead."}`).Text(t)
	d.InitOwner()

	// A hit's link opens its document, although a sign-in comes between.
	tab := browser.NewTab(t)
	tab.Open(must.Decode[struct{ Results []struct{ URL string } }](d.RecallSearch("certbot")).Results[0].URL)
	tab.Await("Password")
	tab.Set("[name=user]", "admin", "[name=password]", testbed.OwnerPassword)
	tab.Press("Sign in")
	tab.Shows("Renewing certificates", path[len("recall/docs/ops/"):], "tls, proxy")
	tab.Press("proxy")
	tab.Press("tls & café")

	tab.Press("Edit")
	addLine(tab, "\nAsk before Friday.")
	d.RecallEdit("patch", path, `"old":"30 days","new":"two weeks"`).Text(t)
	tab.Press("Save")
	tab.Shows("What changed meanwhile", "two weeks", "is not saved yet")
	check.Equal(t, "leaving is guarded",
		browser.Run(tab, chromedp.Evaluate[bool](`!dispatchEvent(new Event("beforeunload", {cancelable: true}))`)),
		true)
	tab.Press("Merge both")
	tab.Press("Save")
	check.Contains(t, d.RecallRead(path), "two weeks", "Ask before Friday.")

	tab.Press("Move")
	tab.Set("[name=name]", "tls")
	tab.Shows("Move or rename")
	tab.Press("Move")
	tab.Await("It is moved", "tls.md")
	tab.Press("ops")
	tab.Shows("1 deleted or moved", "The old proxy")
	tab.Confirm("Delete", "with its 3 documents")
	tab.Shows("The folder is deleted")
	tab.Confirm("Undelete the last 3", "Bring back")

	tab.Fill("[name=q]", "renew certificate")
	tab.Press("Search")
	tab.Shows("4 results")
	check.Equal(t, "the first highlight", tab.Text("mark"), "Renewing")
	tab.Press("Why this order?")
	tab.Await("Embeddings are off", "Word rank")
	d.Sh("nexusd plugin config vector model=tiny endpoint=" + mock.NewEmbeddings(t).URL + " && nexusd vector rebuild")
	tab.Open(d.URL + "/recall/vector?q=renew+the+automobile")
	tab.Shows("Combined score", "Similarity 1.000", "Garage · Oil the vehicle")

	tab.Press("Experience cards")
	tab.Shows("To review (1)", "open checkouts")
	tab.Fill("[name=evidence]", "Two orders were lost in May")
	tab.PressEnter()
	tab.Await("Enter does nothing here. Choose Promote or Reject.")
	tab.Press("Promote")
	tab.Await("The card is now active", "In use (1)")
}
