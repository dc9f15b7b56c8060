package console

import (
	"html"
	"maps"
	"net/http"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// team is a broker in use. Each user has a node with a tool and a file, a token, a grant and a call that waits, all
// named after them. ada also reaches the admin's nodes nas and studio, to read.
type team struct {
	*testbed.Broker
	root          *testbed.WebClient
	ada, bob, eve *testbed.User
	nodes         map[string]string // ids by name
}

func newTeam(t *testing.T) *team {
	b := testbed.NewBroker(t)
	b.Install(testbed.Alpha)
	tm := &team{
		Broker: b, root: b.SignInOwner(), ada: b.NewUser("ada", authz.Member), bob: b.NewUser("bob-b", authz.Member),
		eve: b.NewUser("eve-e", authz.Auditor), nodes: map[string]string{},
	}
	root := &testbed.User{WebClient: tm.root, ID: authz.FirstUser}
	tm.addNode(root, "nas", "nas")
	studio := newAgentDockRuntime(b.Client, b.NewPairingCode().Code, "studio")
	studio.Connect()
	tm.nodes["studio"] = b.NodeInfo("studio").ID
	b.SetReach("ada", admin.ScopeChange{Nodes: []string{"nas", "studio"}, ReadOnly: new(true)})
	for name, user := range map[string]*testbed.User{"root": root, "ada": tm.ada, "bob": tm.bob} {
		node := tm.addNode(user, name+"-machine", name)
		user.Grant(b.NewOAuthClient(name + "-client"))
		token := user.NewToken(admin.TokenRequest{Name: name + "-token", ScopeSpec: authz.ScopeSpec{Approve: true}})
		go token.CallModern(t.Context(), name+"_tool", `{"node_id":"`+node+`","text":"`+name+`-argument"}`)
	}
	b.ChangeNode("root-machine", fleet.Change{AddTags: []string{"root-tag"}})
	b.AwaitApprovals(3)
	return tm
}

func (tm *team) addNode(user *testbed.User, name, mark string) (id string) {
	dir := tm.T.TempDir()
	must.Do(os.WriteFile(dir+"/"+mark+"-file", nil, 0o600))
	id = tm.PairWith(user.NewPairingCode(), name, tm.URL).Connect(agentlink.Config{
		WriteShares: []string{dir}, Tools: []agentlink.Tool{mock.Renamed(mock.Echo, mark+"_tool", false)},
	}).NodeID
	tm.nodes[name] = id
	return id
}

var (
	// linkPattern leaves out the regions of plugins, which may long-poll.
	linkPattern   = regexp.MustCompile(`<a [^>]*href="(/[^"#]*)|data-from="(/console/[^"]*)`)
	buttonPattern = regexp.MustCompile(`<button [^>]*name="do" value="([\w-]+)"`)
)

// walk follows every link from the overview. Each must lead to a page that opens. It returns the pages by address.
func walk(t *testing.T, web *testbed.WebClient) map[string]string {
	t.Helper()
	pages, from := map[string]string{}, map[string]string{"/console": "the start"}
	for queue := []string{"/console"}; len(queue) > 0; queue = queue[1:] {
		resp := getRegion(web, queue[0])
		targets := []string{resp.Header.Get("Location")}
		if resp.Status != http.StatusSeeOther {
			pages[queue[0]], targets = resp.Body, nil
			for _, match := range linkPattern.FindAllStringSubmatch(resp.Body, -1) {
				targets = append(targets, html.UnescapeString(match[1]+match[2]))
			}
		}
		// The mock AgentDock lists more than it describes.
		onMock := strings.Contains(resp.Body, `id="failure"`) && resp.Status != http.StatusForbidden
		if resp.Status >= http.StatusBadRequest && !onMock {
			t.Errorf("%s links to %s, which answers %d: %s", from[queue[0]], queue[0], resp.Status, refusalIn(resp))
		}
		for _, target := range targets {
			if from[target] == "" && !strings.HasPrefix(target, "/v1/") {
				from[target], queue = queue[0], append(queue, target)
			}
		}
	}
	return pages
}

func checkNoPageHas(t *testing.T, pages map[string]string, words ...string) {
	t.Helper()
	for address, page := range pages {
		for _, word := range words {
			if at := strings.Index(page, word); at >= 0 {
				t.Errorf("%s shows %s: %s", address, word, page[max(at-80, 0):at+len(word)])
			}
		}
	}
}

func allOf(pages map[string]string) string {
	return strings.Join(slices.Collect(maps.Values(pages)), "")
}

// buttons lists the actions that the pages offer.
func buttons(pages ...string) string {
	found := map[string]bool{}
	for _, match := range buttonPattern.FindAllStringSubmatch(strings.Join(pages, ""), -1) {
		found[match[1]] = true
	}
	return strings.Join(slices.Sorted(maps.Keys(found)), " ")
}

func TestAMembersPagesShowOnlyWhatIsTheirs(t *testing.T) {
	t.Parallel()
	tm := newTeam(t)
	walk(t, tm.root) // which fills the summaries of nodes
	pages := walk(t, tm.ada.WebClient)
	check.Contains(t, allOf(pages), "ada-machine", "ada_tool", "ada-file", "ada-token", "ada-client", "ada-argument",
		"nas-file", "Shared with you")
	checkNoPageHas(t, pages, "bob-", "bob_", "eve-e", tm.bob.ID, "root-", "root_", "nas_tool", tm.nodes["root-machine"],
		tm.nodes["bob-machine"], "Move the database", "Latency", "Certificate", "/console/plugins", "/console/people",
		"/plugins/alpha", "Calls in 24 h", `name="trust"`, `name="tags"`, `name="user"`)
	check.Contains(t, pages["/console"], ">1 waiting<", "3 of 3")
	check.Equal(
		t,
		"her node's buttons",
		buttons(pages["/console/nodes/"+tm.nodes["ada-machine"]]),
		"disable remove save",
	)
	check.Equal(t, "a shared node's", buttons(pages["/console/nodes/"+tm.nodes["nas"]]), "")
	check.Equal(t, "a tool's", buttons(pages["/console/tools/ada_tool"]), "call")
	check.Contains(t, pages["/console/files?node="+tm.nodes["ada-machine"]], "Upload to this folder")
	check.Lacks(t, pages["/console/files?node="+tm.nodes["nas"]], "Upload to this folder")

	for _, page := range []string{
		"/console/people", "/console/people/invite", "/console/people/" + tm.bob.ID, "/console/plugins",
		"/console/plugins/alpha", "/plugins/alpha", "/console/tasks?node=" + tm.nodes["studio"],
		"/console/mcp/add?node=" + tm.nodes["nas"], "/console/nodes/studio/glance", "/console/activity?user=bob-b",
	} {
		getRegion(tm.ada.WebClient, page).Contains(t, http.StatusForbidden, "This is not open to you", `id="menu"`)
	}
	// What is another's is answered like what does not exist.
	for _, pair := range [][3]string{
		{"/console/nodes/", "root-machine", "none-machine"},
		{"/console/files?node=", tm.nodes["bob-machine"], "node_0"},
		{"/console/tools/", "bob_tool", "not_tool"}, {"/console/access/edit/", "bob-token", "not-token"},
		{"/console/tool-preview?credential=", "root-token", "none-token"}, {"/console/pair?user=", "bob-b", "not-b"},
		{"/console/access/token?user=", "admin", "nobody"}, {"/console/tools/ada_tool?node=", "root-machine", "none"},
	} {
		theirs, absent := tm.ada.Get(pair[0]+pair[1]), tm.ada.Get(pair[0]+pair[2])
		check.Equal(t, pair[0]+" is refused", theirs.Status >= http.StatusBadRequest, true)
		check.Equal(t, pair[0], theirs.Status, absent.Status)
		check.Equal(t, pair[0], strings.ReplaceAll(refusalIn(theirs), pair[1], pair[2]), refusalIn(absent))
	}
}

func TestAnAdminSeesThatOthersThingsExistButNotInsideThem(t *testing.T) {
	t.Parallel()
	tm := newTeam(t)
	pages := walk(t, tm.root)
	check.Contains(t, allOf(pages), "ada-machine", "ada-token", "bob-client", "root-argument", "root-file",
		"Only <bdi>ada</bdi> can see its arguments")
	checkNoPageHas(t, pages, "ada-argument", "bob-argument", "ada-file", "/console/tools/ada_tool")
	check.Equal(
		t,
		"the buttons",
		buttons(pages["/console/nodes/"+tm.nodes["ada-machine"]]),
		"disable remove save share",
	)
	for _, section := range []string{"files", "mcp"} {
		getRegion(tm.root, "/console/"+section+"?node="+tm.nodes["ada-machine"]).Contains(t, http.StatusForbidden,
			"not shared")
	}
	for _, page := range []string{"/console/activity", "/console/access", "/console/nodes"} {
		filtered := tm.root.Get(page + "?user=" + tm.ada.ID).Body
		check.Contains(t, filtered, "ada-")
		check.Lacks(t, filtered, "bob-token", "bob-machine", "root-token", "root-machine")
	}
}

func TestAnAuditorsPagesOfferNothingToChange(t *testing.T) {
	t.Parallel()
	tm := newTeam(t)
	walk(t, tm.root)
	pages := walk(t, tm.eve.WebClient)
	check.Contains(t, allOf(pages), "ada-machine", "ada-token", "bob-client", "root_tool", "Latency", "Running",
		"Own machines and nas, studio", "Only <bdi>admin</bdi> can see its arguments")
	checkNoPageHas(t, pages, "-argument", "-file", "Move the database", "/console/tools/ada_tool", "/console/pair",
		"/console/files", "for your approval")
	check.Equal(t, "the buttons", buttons(allOf(pages)), "enable password")
	check.Equal(t, "enable is the second factor's", buttons(pages["/console/account/second-factor"]), "enable")
	for _, page := range []string{
		"/console/pair", "/console/access/token", "/console/people/invite", "/console/files/choose",
		"/console/mcp?node=nas", "/plugins/alpha", "/console/access/edit/" + tm.Grants()[0].ID,
	} {
		tm.eve.Get(page).Contains(t, http.StatusForbidden, "This is not open to you", "An auditor reads")
	}
	check.Equal(t, "a form that is not shown",
		tm.eve.Submit("/console/people/"+tm.ada.ID, "do", "disable").Status, http.StatusForbidden)
	check.Equal(t, "ada's page", tm.ada.Get("/console").Status, http.StatusOK)
}

func TestThePagesOfBundledPluginsSuitEachRole(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	root := d.SignInOwner()
	d.Sh("echo value | nexusd vault set ROOTS_KEY")
	d.InviteAgent("create roots-agent")
	d.WithToken(d.NewToken("writer")).RecallEdit("create", "recall/shared-page.md", `"content":"Text."`).Text(t)
	check.Contains(t, allOf(walk(t, root)), "ROOTS_KEY", "roots-agent", "shared-page")
	for arguments, seesRecall := range map[string]bool{
		"ada --role member": false, "bob --role member --permission recall.read": true, "cy --role admin": true,
		"eve --role auditor": false,
	} {
		pages := walk(t, d.NewUser(arguments).WebClient)
		checkNoPageHas(t, pages, "ROOTS_KEY", "roots-agent")
		check.Equal(t, arguments+" sees Recall", strings.Contains(pages["/console"], `href="/recall`), seesRecall)
		if strings.Contains(arguments, "recall.read") {
			maps.DeleteFunc(pages, func(address, _ string) bool { return !strings.HasPrefix(address, "/recall") })
			check.Contains(t, allOf(pages), "Text.", "Make a zip")
			checkNoPageHas(t, pages, "New document", ">Edit<", ">Move<", ">Delete<", ">Restore<", ">Import<")
		}
	}
}

func TestAOnePersonBrokerMentionsPeopleOnce(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewNode("n", testbed.WithTools(mock.Echo))
	pages := walk(t, b.SignInOwner())
	check.Contains(t, pages["/console/account"], `<a href="/console/people/invite">invite someone</a>`)
	maps.DeleteFunc(pages, func(address, _ string) bool {
		target := must.Get(url.Parse(address))
		return strings.HasPrefix(target.Path, "/console/people") || target.Path == "/console/account"
	})
	checkNoPageHas(
		t,
		pages,
		"/console/people",
		`name="user"`,
		">User<",
		"Whose",
		"Sharing",
		`id="holder"`,
		"badge person",
	)
}

func TestConsentIsWithinThePersonsReach(t *testing.T) {
	t.Parallel()
	tm := newTeam(t)
	app := tm.NewOAuthClient("editor")
	page := tm.ada.Get(app.AuthorizeURL()).Body
	check.Contains(t, page, "Signed in as <strong><bdi>ada<", "ada-machine", ">nas<", "within your reach")
	check.Lacks(t, page, "root-", "bob-", "alpha")
	check.Lacks(t, tm.root.Get(app.AuthorizeURL()).Body, "ada-machine")
	for _, field := range [][]string{{"node", tm.nodes["root-machine"]}, {"node", "nas", "permission", "alpha.write"}} {
		refused := tm.ada.Submit(app.AuthorizeURL(), append(field, "decision", "allow", "level", "full")...)
		check.Equal(t, "a redirect", refused.Header.Get("Location"), "")
		check.Lacks(t, refused.Body, "root-machine")
	}

	granted := tm.WithToken(tm.ada.Grant(app).Access)
	check.Contains(t, granted.ToolNames(), "ada_tool")
	check.Lacks(t, granted.ToolNames(), "root_tool", "nas_tool", "bob_tool")
	check.Contains(t, tm.root.Get("/console/people/"+tm.ada.ID).Body, "editor")

	tm.eve.Get(app.AuthorizeURL()).Contains(t, http.StatusForbidden, "You cannot connect a client", "An auditor")
	tm.eve.Submit(app.AuthorizeURL(), "decision", "allow", "level", "full", "reach", "all").
		Contains(t, http.StatusForbidden, "You cannot connect a client")
	signOut := regexp.MustCompile(`id="signed-in" method="post" action="([^"]+)"`).FindStringSubmatch(page)[1]
	check.Equal(t, "where the next person goes on",
		tm.eve.Submit(html.UnescapeString(signOut)).RedirectQuery().Get("next"), app.AuthorizeURL())

	code := tm.bob.Consent(app.AuthorizeURL())
	tm.EditUser("bob-b", admin.UserChange{Disabled: new(true)})
	check.Equal(t, "a disabled user's code", app.Exchange(code).Error, "invalid_grant")
}
