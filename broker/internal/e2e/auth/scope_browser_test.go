//go:build browser

package auth

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/chromedp/chromedp"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/browser"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// chosenScope returns what the scope's form would send.
func chosenScope(tab browser.Tab) string {
	return browser.Run(tab, chromedp.Evaluate[string](`[...new FormData(document.querySelector("form.scope"))]
		.filter(([name, value]) => value && !["csrf_token", "was"].includes(name))
		.map(([, value]) => value).join(" ")`))
}

func newDaemonWithNode(t *testing.T) (d *testbed.Daemon, nas string) {
	d = testbed.NewDaemon(t)
	d.InitOwner()
	d.Pair("nas")
	return d, must.Decode[[]struct{ ID string }](d.Sh("nexusd node list --json"))[0].ID
}

func TestInABrowserTheConsentPageSaysAndKeepsWhatIsChosen(t *testing.T) {
	t.Parallel()
	d, nas := newDaemonWithNode(t)
	codes := make(chan string, 1)
	callback := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/callback" {
			codes <- r.FormValue("code")
		}
	}))
	defer callback.Close()
	redirect := callback.URL + "/callback"
	app := d.RegisterOAuthClient(`{"client_name":"Editor","redirect_uris":["` + redirect + `"]}`)
	tab := browser.NewTab(t)
	tab.Open(d.URL + app.AuthorizeURL("redirect_uri", redirect))
	signIn(tab, testbed.OwnerPassword)
	tab.Shows("Included. It may read, change and delete all of this", "Recall", "Workflow")
	tab.Tick("Only read")
	tab.Await("It may read all of this")
	tab.Tick("Only some")
	tab.Tick("nas")
	tab.Shows("Not included,", "Recall")
	check.Lacks(t, tab.Text("main"), "all of this")

	tab.Tick("All machines")
	check.Equal(t, "back at all machines", chosenScope(tab), "read all full")
	tab.Fill("[name=tools]", "!wipe")
	tab.Shows("Included where the tools above match it")
	tab.Tick("Only some")
	tab.Tick("nas")
	tab.Set("#shared-recall", "recall.read", "[name=life]", "24h")
	tab.Tick("Compact")
	chosen := "read some " + nas + " !wipe recall.read compact 24h"
	check.Equal(t, "the choice", chosenScope(tab), chosen)

	signIns := must.Decode[[]struct{ ID string }](d.Sh("nexusd admin sign-ins --json"))
	d.Sh("nexusd admin sign-out " + signIns[0].ID)
	tab.Press("Allow")
	signIn(tab, testbed.OwnerPassword)
	tab.Shows("Allow this client?", "Not included,")
	check.Equal(t, "the choice after a new sign-in", chosenScope(tab), chosen)
	browser.Run(tab, chromedp.Reload())
	check.Equal(t, "the choice after a reload", chosenScope(tab), chosen)

	tab.Click("Allow")
	granted := d.WithToken(app.Exchange(check.Receive(t, codes), "redirect_uri", redirect).Access)
	grant := must.Decode[[]authn.Grant](d.Sh("nexusd grant list --json"))[0]
	check.Equal(t, "the grant", must.Encode(grant.ScopeSpec), must.Encode(authz.ScopeSpec{
		Nodes: []string{nas}, Tools: []string{"!wipe"}, ReadOnly: true, Permissions: []string{"recall.read"},
		List: authz.CompactList,
	}))
	check.Equal(t, "its list", granted.ToolNames(), "agentdock_context")
	d.Sh("nexusd grant edit --list full " + grant.ID)
	check.Equal(t, "Recall and Workflow",
		must.Encode([]bool{granted.HasTool("recall_read"), granted.HasTool("workflow_template_manage")}),
		"[true,false]")
	check.Equal(t, "its context", strings.Contains(granted.Call("agentdock_context", "{}").Text(t), `"recall"`), true)
}

func TestInABrowserTheOwnerEditsAToken(t *testing.T) {
	t.Parallel()
	d, nas := newDaemonWithNode(t)
	caller := d.WithToken(d.NewToken("agent --node nas --tool '!wipe' --expires 30d"))
	tab := browser.NewTab(t)
	d.Sh("nexusd token revoke everything")
	tab.Open(d.URL + "/console/access")
	signIn(tab, testbed.OwnerPassword)
	tab.Shows("Tools: !wipe")
	tab.Press("Edit")
	tab.Shows("Edit agent", "Not included,")
	check.Equal(t, "the form", chosenScope(tab), "full some "+nas+" !wipe full keep")
	tab.Set("#shared-recall", "recall.read")
	tab.Tick("Ask me first")
	tab.Press("Save")
	tab.Await("It is saved", "Also recall.read", "Asks first", "Ends")
	check.Equal(t, "Recall", caller.HasTool("recall_read"), true)
}
