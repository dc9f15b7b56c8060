package console

import (
	"net/http"
	"testing"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
)

func TestTheOwnerCuratesAToolOnItsPage(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewNode("n", testbed.WithTools(mock.Echo, mock.Mirror))
	narrow := b.ScopedToken("narrow", authz.ScopeSpec{Tools: []string{"echo"}, List: authz.CompactList})
	web := b.SignInOwner()
	const page = "/console/tools/echo"

	check.Contains(t, web.Follow(web.Submit(page, "do", "feature")), "Featured", "Stop featuring")
	check.Contains(t, narrow.ToolNames(), "echo")
	check.Contains(t, web.Follow(web.Submit(page, "do", "hide")), "Nobody can call a hidden tool")
	check.Equal(t, "a hidden tool exists", narrow.HasTool("echo"), false)
	check.Lacks(t, web.Submit(page, "do", "call").Body, "Succeeded")
	hidden := web.Get("/console/tools?state=hidden").Body
	check.Contains(t, hidden, "<strong>echo")
	check.Lacks(t, hidden, "<strong>mirror")
	web.Follow(web.Submit(page, "do", "unhide"))

	web.Submit(page, "do", "save", "name", "mirror", "description", "Typed.").
		Contains(t, http.StatusConflict, "Another tool", `value="mirror"`, "Typed.</textarea>")
	check.Lacks(t, narrow.ListTools(), "Typed.")
	web.Follow(web.Submit(page, "do", "save", "name", "echo", "description", "One.\r\nTwo."))
	check.Contains(t, narrow.ListTools(), `One.\nTwo.`)

	// An old tab renames it, and leaves alone the description that was changed meanwhile.
	b.Manage(http.MethodPatch, "/v1/tools/echo", catalog.Edit{Description: new("Newer.")}, nil)
	saved := web.Submit(page, "do", "save", "name", "say", "description", "One.\r\nTwo.",
		"was.description", "One.\r\nTwo.")
	check.Contains(t, web.Follow(saved), "<h1>say</h1>", "Its server calls it echo", "Newer.</textarea>")
	check.Contains(t, string(narrow.ToolDefinitions()["say"]), "Newer.")
	check.Equal(t, "who did it", b.AuditRecords("action=tool.change")[0].Who, "admin")
}

func TestTheConsoleAcceptsOnlyTheChangesThatItShowed(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, func(c *broker.Config) { c.HoldChangedTools = true })
	offer := func(description string) agentlink.Config {
		first, second := mock.Echo, mock.Mirror
		first.Description, second.Description = description, description
		return testbed.WithTools(first, second)
	}
	n := b.NewNode("n", offer("Says it again."))
	web := b.SignInOwner()
	const page = "/console/tool-changes"
	check.Contains(t, web.Get(page).Body, "No change is waiting")

	n.Restart(offer("Says <i>all</i>\u202e again."))
	opened := web.Get(page + "?tool=echo").Body
	check.Contains(t, opened, "Says <mark>it </mark>again.", `<mark>&lt;i&gt;all&lt;/i&gt;\u202e </mark>`, "Withheld")
	check.Lacks(t, opened, "<i>", "mirror")
	for _, path := range []string{"/console", "/console/tools"} {
		check.Contains(t, web.Get(path).Body, "2 tool changes to review")
	}
	check.Contains(t, web.Get("/console/tools/echo").Body, "is withheld until you accept it")

	n.Restart(offer("Says something else."))
	for _, fields := range [][]string{asOpened(opened), {"tool", "echo", "id", ""}, {"tool", "echo"}} {
		check.Equal(t, "the status", web.Submit(page, append(fields, "do", "accept")...).Status/100, 4)
	}
	check.Equal(t, "a tool that was not accepted exists", b.HasTool("echo"), false)

	accepted := web.Submit(page, append(asOpened(web.Get(page+"?tool=echo").Body), "do", "accept")...)
	check.Contains(t, web.Follow(accepted), "You have accepted 1 change.", "mirror")
	check.Equal(t, "the tools", b.ToolNames(), "agentdock_context echo")
	check.Contains(t, web.Follow(web.Submit(page, append(asOpened(web.Get(page).Body+web.Get(page).Body),
		"do", "accept")...)), "You have accepted 1 change.", "No change is waiting")
}

func TestTheConsoleSaysWhatIsLeftOutAndPreviewsACredential(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, func(c *broker.Config) { c.Limits.ListedTools = 5 })
	b.NewNode("n", testbed.WithServers(mock.LegacyServer("git", mock.Definition("log"), mock.Definition("status"))))
	b.AwaitTools("agentdock_context log")
	b.ScopedToken("narrow", authz.ScopeSpec{Tools: []string{"status"}})
	web := b.SignInOwner()
	for _, path := range []string{"/console", "/console/tools"} {
		check.Contains(t, web.Get(path).Body, "1 tool of git (status)", "--max-listed-tools")
	}
	leftOut := web.Get("/console/tools?state=left-out").Body
	check.Contains(t, leftOut, "<strong>status")
	check.Lacks(t, leftOut, "<strong>log")

	const page = "/console/tool-preview?credential="
	check.Contains(t, web.Get(page+"everything").Body, "<summary>log ", "Its list is full", "5 tools",
		"several machines")
	narrow := web.Get(page + "narrow").Body
	check.Contains(t, narrow, "<summary>status ")
	check.Lacks(t, narrow, "<summary>log ", "Its list is full")
	web.Get(page+"gone").Contains(t, http.StatusNotFound, "No token or grant", "Choose a token")
}

func TestTheFormsOfferTheCompactList(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewNode("n", testbed.WithTools(mock.Echo))
	web := b.SignInOwner()
	app := b.NewOAuthClient("app")
	const chosen = `value="compact" checked`
	check.Lacks(t, web.Get(app.AuthorizeURL()).Body, chosen)
	granted := b.WithToken(web.Grant(app, "list", "compact").Access)
	check.Contains(t, web.Get(app.AuthorizeURL()).Body, chosen)
	check.Equal(t, "the grant's tools", granted.ToolNames(), "agentdock_context")
	check.Contains(t, web.Get("/console/access").Body, "Compact list")

	page := "/console/access/edit/" + b.Grants()[0].ID
	opened := web.Get(page).Body
	check.Contains(t, opened, chosen)
	web.Follow(web.Submit(page,
		append(asOpened(opened), "do", "save", "level", "full", "reach", "all", "life", "keep", "list", "full")...))
	check.Equal(t, "after an edit", granted.ToolNames(), "agentdock_context echo")

	web.Submit("/console/access/token", "do", "create", "name", "brief", "reach", "all", "list", "compact").
		Contains(t, http.StatusOK, "nxm_")
	var token authn.Token
	b.Manage(http.MethodPatch, "/v1/tokens/brief", admin.ScopeChange{AllTools: true}, &token)
	check.Equal(t, "the token's list", token.List, authz.CompactList)
}
