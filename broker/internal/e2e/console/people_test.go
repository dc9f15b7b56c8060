package console

import (
	"html"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
)

func userNamed(b *testbed.Broker, name string) (info user.Info) {
	b.Manage(http.MethodGet, "/v1/users/"+name, nil, &info)
	return info
}

func copiedFrom(t *testing.T, resp testbed.Response, prefix string) string {
	t.Helper()
	resp.Contains(t, http.StatusOK, prefix)
	return regexp.MustCompile(`<code>([^<]*` + prefix + `[^<]*)</code>`).FindStringSubmatch(resp.Body)[1]
}

// openPerson returns a function that saves the form of a person's page, as it is now, with these fields.
func openPerson(web *testbed.WebClient, id string) func(fields ...string) testbed.Response {
	hidden := []string{"do", "save"}
	for _, match := range regexp.MustCompile(`name="(was[.\w]*)" value="([^"]*)"`).
		FindAllStringSubmatch(web.Get("/console/people/"+id).Body, -1) {
		hidden = append(hidden, match[1], html.UnescapeString(match[2]))
	}
	return func(fields ...string) testbed.Response {
		return web.Submit("/console/people/"+id, append(fields, hidden...)...)
	}
}

func TestAnAdminInvitesEditsDisablesAndRemovesAPerson(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	nas, web := b.NewNode("nas", testbed.WithTools(mock.Echo)), b.SignInOwner()
	invite := func(fields ...string) testbed.Response {
		return web.Submit(
			"/console/people/invite",
			append(fields, "do", "invite", "role", "member", "level", "full")...)
	}
	check.Contains(t, refusalIn(invite("name", "Admin", "reach", "none")), "name: A user is already named")
	check.Contains(t, refusalIn(invite("name", "ada", "reach", "some")), "reach: Tick at least one")
	first := copiedFrom(t, invite("name", "ada", "reach", "all", "rates", "9/m"), "nxs_")
	check.Contains(t, web.Get("/console/people").Body, "Invited", "Never", "Own and all shared machines · At most 9/m")
	invite("name", "ada", "reach", "none").Contains(t, http.StatusOK, "<dd>Own machines only</dd>")
	id := userNamed(b, "ada").ID
	page := "/console/people/" + id
	link := copiedFrom(t, web.Submit(page, "do", "invite"), "nxs_")
	check.Equal(
		t,
		"the first link",
		b.NewWebClient().Get(strings.TrimPrefix(first, b.URL)).Status,
		http.StatusUnauthorized,
	)
	ada := b.Accept(admin.Invitation{Info: userNamed(b, "ada"), URL: link})
	check.Contains(t, ada.Get("/console").Body, "Welcome, <bdi>ada</bdi>", "Pair a device", "Connect a client")
	token := ada.NewToken(admin.TokenRequest{Name: "hers"})
	check.Equal(t, "her tools", token.ToolNames(), "agentdock_context")

	save := openPerson(web, id)
	b.SetReach("ada", admin.ScopeChange{Rates: []string{"99/m"}}) // which the open form must not undo
	check.Contains(t,
		web.Follow(save("name", "Ada L", "role", "member", "level", "read", "reach", "some", "node", nas.NodeID)),
		"It is saved", "Ada L", "Own machines and nas · Only reads what is shared · At most 99/m", "hers")
	check.Equal(t, "her tools", token.ToolNames(), "agentdock_context echo")
	check.Contains(
		t,
		web.Follow(openPerson(web, id)("name", "Ada L", "role", "auditor", "level", "full", "reach", "all")),
		"Calls nothing",
	)
	own := ada.Get("/console/access?user=" + id).Body
	check.Contains(t, own, `<span class="badge">Calls nothing</span>`)
	check.Lacks(t, own, "May write", "Preview</a>")
	check.Equal(t, "the hidden reach counted", userNamed(b, id).Reach.AllNodes, false)

	check.Contains(t, web.Follow(web.Submit(page, "do", "disable")), "Ada L is disabled", `value="enable"`,
		"Stopped with its user")
	check.Contains(t, ada.Get("/console").Header.Get("Location"), "/console/sign-in")
	check.Equal(t, "her last sign-in is forgotten", userNamed(b, id).LastSignIn.IsZero(), false)
	check.Contains(t, web.Follow(web.Submit(page, "do", "enable")), "Active",
		"Remove Ada L? That deletes for good their sign-ins, 1 token, 0 OAuth grants, 0 personal nodes and all")
	check.Contains(t, web.Follow(web.Submit(page, "do", "remove")), "Ada L is removed")
	check.Equal(t, "her page", web.Get(page).Status, http.StatusNotFound)
	check.Equal(t, "her token works", b.Accepts(token.Token), false)
}

func TestAnAdminWhoStepsDownIsLedToTheOverview(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	web := b.SignInOwner()
	stepDown := func() testbed.Response {
		return openPerson(web, authz.FirstUser)("name", "admin", "role", "member", "level", "full", "reach", "none")
	}
	stepDown().Contains(t, http.StatusConflict, "last")
	b.NewUser("cy", authz.Admin)
	rights := regexp.MustCompile(`data-rights="\w+"`)
	before := rights.FindString(web.Get("/console").Body)
	after := web.Follow(stepDown())
	check.Contains(t, after, "It is saved", "Your role", "data-rights=")
	check.Lacks(t, after, before)
}

func TestAnAdminEquipsAPersonAndSharesTheirNode(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewNode("nas", testbed.WithTools(mock.Mirror))
	web, ada, eve := b.SignInOwner(), b.NewUser("ada", authz.Member), b.NewUser("eve", authz.Auditor)
	form := web.Get("/console/access/token").Body
	check.Contains(t, form, "/console/access/token?user="+ada.ID, ">nas<")
	check.Lacks(t, form, eve.ID)
	check.Lacks(t, web.Get("/console/access/token?user="+ada.ID).Body, ">nas<")
	made := web.Submit(
		"/console/access/token?user="+ada.ID,
		"do",
		"create",
		"name",
		"t",
		"level",
		"full",
		"reach",
		"all",
	)
	check.Contains(t, made.Body, "It acts for <bdi>ada</bdi>")
	check.Equal(t, "its tools", b.WithToken(copiedFrom(t, made, "nxm_")).ToolNames(), "agentdock_context")
	check.Contains(t, ada.Get("/console/access").Body, "by someone else")

	command := strings.Fields(copiedFrom(t, web.Submit("/console/pair?user="+ada.ID, "do", "create"), "agentlink pair"))
	node := b.PairWith(admin.Pairing{Code: command[5], CAPin: command[7]}, "laptop", b.URL).
		Connect(testbed.WithTools(mock.Echo))
	check.Contains(t, web.Get("/console/pair/arrivals?user="+ada.ID).Body, "laptop")
	check.Lacks(t, web.Get("/console/pair/arrivals").Body, "laptop")

	page := "/console/nodes/" + node.NodeID
	check.Contains(t, ada.Follow(ada.Submit(page, "do", "save", "name", "desk", "was.name", "laptop")), "desk")
	check.Equal(t, "she shares it", ada.Submit(page, "do", "share").Status, http.StatusForbidden)
	check.Lacks(t, b.ToolNames(), "echo")
	check.Contains(t, web.Follow(web.Submit(page, "do", "share")), "The node is shared", "ada, shared")
	check.Contains(t, b.ToolNames(), "echo")
	check.Equal(t, "her buttons", buttons(ada.Get(page).Body), "disable remove")
	check.Contains(t, web.Follow(web.Submit(page, "do", "unshare")), "ada, personal")
	check.Lacks(t, b.ToolNames(), "echo")
	web.Follow(web.Submit(page, "do", "disable"))
	check.Equal(t, "her buttons", buttons(ada.Get(page).Body), "remove save")
}
