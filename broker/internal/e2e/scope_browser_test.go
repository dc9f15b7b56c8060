//go:build browser

package e2e

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/chromedp/chromedp"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
)

// chosenScope returns what the scope's form would send.
func (b tab) chosenScope() string {
	return inTab(b, chromedp.Evaluate[string](`[...new FormData(document.querySelector("form.scope"))]
		.filter(([name, value]) => value && !["csrf_token", "was"].includes(name)).map(([, value]) => value).join(" ")`))
}

func newScopeHub(t *testing.T) (h *hub, nas string) {
	h = newHub(t)
	h.sh("echo " + ownerPassword + " | nexusd admin init --password-stdin")
	h.pair("nas")
	return h, decode[[]struct{ ID string }](h.sh("nexusd node list --json"))[0].ID
}

func TestInABrowserTheConsentPageSaysAndKeepsWhatIsChosen(t *testing.T) {
	t.Parallel()
	h, nas := newScopeHub(t)
	codes := make(chan string, 1)
	callback := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/callback" {
			codes <- r.FormValue("code")
		}
	}))
	defer callback.Close()
	redirect := callback.URL + "/callback"
	a, b := h.register(`{"client_name":"Editor","redirect_uris":["`+redirect+`"]}`), newTab(t)
	b.open(h.url + a.request("redirect_uri", redirect))
	b.signIn(ownerPassword)
	b.shows("Included. It may read, change and delete all of this", "Recall", "Workflow")
	b.tick("Only read")
	b.await("It may read all of this")
	b.tick("Only some")
	b.tick("nas")
	b.shows("Not included,", "Recall")
	lacks(t, b.text("main"), "all of this")

	b.tick("All machines")
	equal(t, "back at all machines", b.chosenScope(), "read all")
	b.fill("[name=tools]", "!wipe")
	b.shows("Included where the tools above match it")
	b.tick("Only some")
	b.tick("nas")
	b.set("#shared-recall", "recall.read", "[name=life]", "24h")
	chosen := "read some " + nas + " !wipe recall.read 24h"
	equal(t, "the choice", b.chosenScope(), chosen)

	signIns := decode[[]struct{ ID string }](h.sh("nexusd admin sign-ins --json"))
	h.sh("nexusd admin sign-out " + signIns[0].ID)
	b.press("Allow")
	b.signIn(ownerPassword)
	b.shows("Allow this client?", "Not included,")
	equal(t, "the choice after a new sign-in", b.chosenScope(), chosen)
	inTab(b, chromedp.Reload())
	equal(t, "the choice after a reload", b.chosenScope(), chosen)

	b.click("Allow")
	granted := h.as(a.exchange(receive(t, codes), "redirect_uri", redirect).Access)
	grant := decode[[]authn.Grant](h.sh("nexusd grant list --json"))[0]
	equal(t, "the grant", encode(grant.ScopeSpec),
		`{"nodes":["`+nas+`"],"tools":["!wipe"],"read_only":true,"approve":false,"permissions":["recall.read"]}`)
	equal(t, "Recall and Workflow",
		encode([]bool{granted.has("recall_read"), granted.has("workflow_template_manage")}), "[true,false]")
	equal(t, "its context", strings.Contains(granted.call("agentdock_context", "{}").text(t), `"recall"`), true)
}

func TestInABrowserTheOwnerEditsAToken(t *testing.T) {
	t.Parallel()
	h, nas := newScopeHub(t)
	caller, b := h.as(h.newToken("agent --node nas --tool '!wipe' --expires 30d")), newTab(t)
	h.sh("nexusd token revoke everything")
	b.open(h.url + "/console/access")
	b.signIn(ownerPassword)
	b.shows("Tools: !wipe")
	b.press("Edit")
	b.shows("Edit agent", "Not included,")
	equal(t, "the form", b.chosenScope(), "full some "+nas+" !wipe keep")
	b.set("#shared-recall", "recall.read")
	b.tick("Ask me first")
	b.press("Save")
	b.await("It is saved", "Also recall.read", "Asks first", "Ends")
	equal(t, "Recall", caller.has("recall_read"), true)
}
