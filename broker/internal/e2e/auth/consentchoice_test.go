package auth

import (
	"net/http"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
)

func TestTheConsentPageKeepsItsChoiceAcrossASignIn(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	n := b.NewNode("nas", testbed.WithTools(mock.Echo))
	web := b.SignInOwner()
	app := b.NewOAuthClient("editor")
	choice := []string{
		"decision", "allow", "level", "read", "reach", "some", "node", n.NodeID, "tools", "e*, !ech", "life", "24h",
	}
	shown := []string{`"read" checked`, `"some" checked`, n.NodeID + `" checked`, `value="e*, !ech"`, `"24h" selected`}

	web.Submit("/console/sign-out")
	signIn := web.Submit(app.AuthorizeURL(), choice...).Header.Get("Location")
	check.Contains(t, signIn, "/console/sign-in?next=")
	back := web.Submit(signIn, "user", "admin", "password", testbed.OwnerPassword).Header.Get("Location")
	check.Contains(t, web.Get(back).Body, shown...)
	check.Contains(t, web.Get(app.AuthorizeURL("state", "another")).Body, `"full" checked`, `"some-nodes" checked`)

	stale := web.PostForm(app.AuthorizeURL("state", "stale"), testbed.Form(append(choice, "csrf_token", "earlier")...))
	check.Equal(t, "a form of an earlier sign-in", stale.Status, http.StatusForbidden)
	check.Contains(t, stale.Body, append(shown, "signed in again")...)
	check.Equal(t, "grants", len(b.Grants()), 0)

	long := app.AuthorizeURL("state", "long")
	web.PostForm(long, testbed.Form("level", "approve", "reach", "all", "tools", strings.Repeat("x", 5000)))
	check.Contains(t, web.Get(long).Body, "too long to keep", `"read" checked`, `"some" checked`)
}

func TestOnlyTheOwnerChoosesOnTheConsentPage(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	web := b.SignInOwner()
	app := b.NewOAuthClient("editor")
	request := app.AuthorizeURL("tools", "planted", "level", "approve")
	web.PostForm(request, testbed.Form("tools", "planted", "level", "approve"), "Origin", "https://client.example")
	check.Lacks(t, web.Get(request).Body, `value="planted"`, `"approve" checked`)
	check.Contains(t, web.Submit(request, "decision", "allow", "reach", "all", "permission", "absent.read").Body,
		"No plugin has")
}

func TestARefusedConsentFormShowsWhatWouldBeGranted(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	n := b.NewNode("nas", testbed.WithTools(mock.Echo))
	web := b.SignInOwner()
	app := b.NewOAuthClient("editor")
	page := web.Submit(app.AuthorizeURL(), "decision", "allow", "reach", "all",
		"node", n.NodeID, "node", "tag:unused", "tools", "[").Body
	check.Contains(t, page, `"read" checked`, `"some" checked`, n.NodeID+`" checked`, `"tag:unused" checked`)
	check.Lacks(t, page, `"some-nodes" checked`)
}
