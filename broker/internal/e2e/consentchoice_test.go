package e2e

import (
	"net/http"
	"strings"
	"testing"
)

func TestTheConsentPageKeepsItsChoiceAcrossASignIn(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	n := w.newNode("nas", serving(echo))
	v, a := w.newOwner(), w.newApp("editor")
	choice := []string{
		"decision", "allow", "level", "read", "reach", "some", "node", n.NodeID, "tools", "e*, !ech", "life", "24h",
	}
	shown := []string{`"read" checked`, `"some" checked`, n.NodeID + `" checked`, `value="e*, !ech"`, `"24h" selected`}

	v.submit("/console/sign-out")
	signIn := v.submit(a.request(), choice...).header.Get("Location")
	contains(t, signIn, "/console/sign-in?next=")
	back := v.submit(signIn, "user", "admin", "password", ownerPassword).header.Get("Location")
	contains(t, v.get(back).body, shown...)
	contains(t, v.get(a.request("state", "another")).body, `"full" checked`, `"some-nodes" checked`)

	stale := v.postForm(a.request("state", "stale"), form(append(choice, "csrf_token", "earlier")...))
	equal(t, "a form of an earlier sign-in", stale.status, http.StatusForbidden)
	contains(t, stale.body, append(shown, "signed in again")...)
	equal(t, "grants", len(w.grants()), 0)

	long := a.request("state", "long")
	v.postForm(long, form("level", "approve", "reach", "all", "tools", strings.Repeat("x", 5000)))
	contains(t, v.get(long).body, "too long to keep", `"read" checked`, `"some" checked`)
}

func TestOnlyTheOwnerChoosesOnTheConsentPage(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	v, a := w.newOwner(), w.newApp("editor")
	request := a.request("tools", "planted", "level", "approve")
	v.postForm(request, form("tools", "planted", "level", "approve"), "Origin", "https://client.example")
	lacks(t, v.get(request).body, `value="planted"`, `"approve" checked`)
	contains(t, v.submit(request, "decision", "allow", "reach", "all", "permission", "absent.read").body,
		"No plugin has")
}

func TestARefusedConsentFormShowsWhatWouldBeGranted(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	n := w.newNode("nas", serving(echo))
	v, a := w.newOwner(), w.newApp("editor")
	page := v.submit(a.request(), "decision", "allow", "reach", "all",
		"node", n.NodeID, "node", "tag:unused", "tools", "[").body
	contains(t, page, `"read" checked`, `"some" checked`, n.NodeID+`" checked`, `"tag:unused" checked`)
	lacks(t, page, `"some-nodes" checked`)
}
