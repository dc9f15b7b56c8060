package plugins

import (
	"context"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/fixture"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

func TestAMembersCommandsFollowTheirPermission(t *testing.T) {
	t.Parallel()
	host := sdktest.New(t, fixture.New(sharedAlpha))
	for name, c := range map[string]struct {
		role        sdk.Role
		reach, runs string
	}{
		"other":    {sdk.Admin, "", "look export change purge"},
		"writer":   {sdk.Member, "alpha.write", "look export change"},
		"reader":   {sdk.Member, "alpha.read", "look export"},
		"outsider": {sdk.Member, "", ""},
		"auditor":  {sdk.Auditor, "", ""},
	} {
		var ran []string
		as := host.As(host.AddUser(name, c.role, c.reach))
		for _, command := range []string{"look", "export", "change", "purge"} {
			if out := as.Run("alpha", command); out.Status == 0 {
				check.Contains(t, out.Stdout, " of "+name)
				ran = append(ran, command)
			}
		}
		check.Equal(t, "the commands of "+name, strings.Join(ran, " "), c.runs)
	}
}

func TestNarrowingAUserEndsTheirOpenRequests(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.Install(sharedAlpha)
	ada := b.NewUser("ada", authz.Admin)
	node := b.PairAgentDock(ada.NewPairingCode().Code, "dock")
	reach := func(change admin.ScopeChange) admin.UserChange {
		return admin.UserChange{ReachChange: admin.ReachChange{ScopeChange: change}}
	}
	demotion := reach(admin.ScopeChange{Permissions: []string{"alpha.write"}})
	demotion.Role = authz.Member
	for _, step := range []struct {
		change  admin.UserChange
		clients []testbed.Client
	}{
		{demotion, []testbed.Client{ada.Client}},
		{
			reach(admin.ScopeChange{Permissions: []string{"alpha.read"}, Without: []string{"alpha.write"}}),
			[]testbed.Client{ada.Client, node.Client},
		},
		{reach(admin.ScopeChange{Without: []string{"alpha.read"}}), []testbed.Client{ada.Client, node.Client}},
	} {
		var polls []io.ReadCloser
		for _, client := range step.clients {
			//nolint:bodyclose // it is closed below
			resp := must.Get(client.Open(t.Context(), http.MethodGet, "/alpha/members/poll", ""))
			check.Equal(t, "a poll", resp.StatusCode, http.StatusOK)
			polls = append(polls, resp.Body)
		}
		b.EditUser("ada", step.change)
		for _, poll := range polls {
			cut := testbed.Async(func() bool { _, err := io.ReadAll(poll); return err != nil })
			check.Equal(t, "it was cut", check.Receive(t, cut), true)
			must.Do(poll.Close())
		}
	}
	node.Get("/v1/alpha").Contains(t, http.StatusForbidden, "alpha.read")
}

func TestACredentialOfASharedPluginNeverExceedsWhoeverIssuedIt(t *testing.T) {
	t.Parallel()
	h := &brokerHost{Broker: testbed.NewBroker(t)}
	h.Install(sharedAlpha)
	ada := contract{h, t, h.addUser("ada", sdk.Admin)}
	_, secret, _ := strings.Cut(ada.do("issue", "agent", "bot"), " ")
	agent := h.WithToken(secret)
	agent.Get("/alpha/agent").Contains(t, http.StatusAccepted, "credential:bot:false")
	h.EditUser("ada", admin.UserChange{Role: authz.Member})
	agent.Get("/alpha/agent").Contains(t, http.StatusForbidden)
	first := contract{h, t, sdktest.Owner}
	first.gives(first.do("check", secret), "NOT_FOUND:")
	h.SetReach("ada", admin.ScopeChange{Permissions: []string{"alpha.read"}})
	agent.Get("/alpha/agent").Contains(t, http.StatusAccepted, "credential:bot:true")
	ada.gives(ada.do("issue", "agent", "another"), "FORBIDDEN:")
	first.gives(first.do("check", secret), "bot")
	h.EditUser("ada", admin.UserChange{Role: authz.Auditor})
	first.gives(first.do("check", secret), "NOT_FOUND:")
}

func TestRemovingAUserDeletesTheirDataFromPluginsThatDoNotRun(t *testing.T) {
	t.Parallel()
	h := &brokerHost{Broker: testbed.NewBroker(t)}
	beta := fixture.Options{Name: "beta", PerUser: true}
	h.Install(privateAlpha, beta, fixture.Options{Name: "gamma"})
	ed := h.addUser("ed", sdk.Admin)
	put := func(user sdktest.Caller) {
		for _, plugin := range []string{"alpha", "beta", "gamma"} {
			check.Equal(t, plugin,
				h.callAs(t.Context(), user, plugin+"_do", `{"do":"fill","args":["k","10"],"count":200}`), "applied")
		}
	}
	put(ed)
	eds := h.Plugin("alpha").StoredBytes
	ada := h.addUser("ada", sdk.Admin)
	put(ada)
	put(sdktest.Owner)
	h.Manage(http.MethodPost, "/v1/plugins/alpha/disable", nil, nil)
	h.Manage(http.MethodDelete, "/v1/plugins/beta", nil, nil)

	h.RemoveUser(ada.UserID)
	h.users[ed.UserID].Manage(http.MethodDelete, "/v1/users/"+sdk.FirstUser, nil, nil)
	check.Equal(t, "what the disabled plugin keeps", h.Plugin("alpha").StoredBytes, eds)
	h.Restart()
	h.Install(beta)
	check.Equal(t, "what the removed plugin keeps", h.Plugin("beta").StoredBytes, eds)
	check.Contains(t, h.callAs(t.Context(), ed, "gamma_do", `{"do":"scan"}`), "k0199")
	check.Contains(t, h.callAs(t.Context(), ed, "beta_do", `{"do":"scan"}`), "k0199")

	// The socket now acts for ed, who did not open it.
	check.Contains(t, h.callAs(t.Context(), sdktest.Owner, "beta_do", `{"do":"scan"}`), "UNKNOWN_TOOL")
	check.Contains(t, h.request(sdktest.Owner, "GET /beta/owner/x"), "FORBIDDEN", "private to each user")
}

func TestAnUpgradeCannotMakePrivateDataShared(t *testing.T) {
	t.Parallel()
	h := &brokerHost{Broker: testbed.NewBroker(t)}
	shared, private := fixture.Options{Name: "beta"}, fixture.Options{Name: "beta", PerUser: true}
	const fill, scan, refusal = `{"do":"fill","args":["k","10"],"count":1}`, `{"do":"scan"}`, "private to each user"
	h.Install(private)
	h.callAs(t.Context(), sdktest.Owner, "beta_do", fill)
	h.Install(shared, private) // one person can go back and forth
	ed := h.addUser("ed", sdk.Admin)
	check.Contains(t, h.TryInstall(shared), refusal)
	check.Contains(t, h.callAs(t.Context(), sdktest.Owner, "beta_do", scan), "k0000")
	h.Manage(http.MethodDelete, "/v1/plugins/beta", nil, nil)
	check.Contains(t, h.TryInstall(shared), refusal)

	h.Manage(http.MethodDelete, "/v1/plugins/beta?purge=true", nil, nil)
	h.Install(private)
	check.Equal(t, "ed's write", h.callAs(t.Context(), ed, "beta_do", fill), "applied")
	check.Contains(t, h.TryInstall(shared), refusal)
	h.Manage(http.MethodDelete, "/v1/plugins/beta?purge=true", nil, nil)
	h.Install(shared, private)
	for _, user := range []sdktest.Caller{sdktest.Owner, ed} {
		check.Lacks(t, h.callAs(t.Context(), user, "beta_do", scan), "k0000")
	}
}

func TestAPluginSeesAPersonalNodeOnlyForItsUser(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.Install(withGuards("alpha", fixture.Guard{Name: "g", Tools: []string{"echo"}, Only: "before"}))
	b.NewNode("shared", testbed.WithTools(mock.Echo))
	ada := b.NewUser("ada", authz.Member)
	b.SetReach("ada", admin.ScopeChange{Permissions: []string{"alpha.write"}})
	own := b.PairAgentDock(ada.NewPairingCode().Code, "own")
	own.Connect()
	b.AwaitOnline(own.ID, true)
	adas := ada.NewToken(admin.TokenRequest{Name: "hers"})

	nodes := adas.CallAlpha("nodes").Text(t)
	check.Contains(t, nodes, "own")
	check.Lacks(t, nodes, "shared")
	check.Lacks(t, b.CallAlphaAsOwner("nodes"), "own")
	b.CallAlpha("call", "echo", `{"node_id":"`+own.ID+`"}`).Fails(t, "UNKNOWN_NODE")
	adas.CallAlpha("call", "echo", `{"node_id":"shared"}`).Fails(t, "UNKNOWN_NODE")

	// The guard acts as the plugin itself.
	check.Contains(t, b.Call("echo", `{"node_id":"shared","g":"nodes"}`).Body, "It sees [shared].")
	adas.Call("echo", `{"node_id":"own","g":"user"}`).Fails(t, "token of ada, member, delegated false")
	b.NewToken(admin.TokenRequest{Name: "made", User: "ada"}).
		Call("echo", `{"node_id":"own","g":"user"}`).Fails(t, "token of ada, member, delegated true")
	adas.Call("echo", `{"node_id":"`+own.ID+`","g":"call"}`).Fails(t, "alpha.g")
	check.Equal(t, "calls that reached the personal node", own.Runs.Load(), 0)
}

func TestOnlyItsUserOpensPrivateDataToANodeThatOthersReach(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.Install(privateAlpha)
	ed := b.NewUser("ed", authz.Admin)
	node := b.PairAgentDock(ed.NewPairingCode().Code, "dock")
	node.Tools["alpha_do"] = func(context.Context, string) any { return testbed.AgentDockResult("ed's data") }
	node.Connect()
	b.AwaitOnline("dock", true)

	allow := fleet.Change{Allow: []string{"alpha.secrets"}}
	check.Contains(t, b.TryManage(http.MethodPatch, "/v1/nodes/dock", allow, nil).Error(), "only they can grant it")
	b.ChangeNode("dock", fleet.Change{AllowAll: true})
	node.Get("/v1/alpha").Contains(t, http.StatusAccepted, "node:dock:false:[]:")
	ed.Manage(http.MethodPatch, "/v1/nodes/dock", allow, nil)
	node.Get("/v1/alpha").Contains(t, http.StatusAccepted, "node:dock:false:[secrets]:")

	// The node would answer its copy of the tool by calling back, as ed.
	server := b.NodeInfo("dock").Servers[0].Name
	eds := ed.NewToken(admin.TokenRequest{Name: "eds"}).AtServer("dock", server)
	check.Contains(t, eds.Call("alpha_do", "{}").Body, "ed's data")
	check.Lacks(t, b.AtServer("dock", server).Call("alpha_do", "{}").Body, "ed's data")

	// A plugin may also answer a node that has no permission.
	b.ChangeNode("dock", fleet.Change{DisallowAll: true})
	check.Lacks(t, b.AtServer("dock", server).ListTools(), "alpha_do")
	check.Contains(t, b.AtServer("dock", server).Call("alpha_do", "{}").Body, "UNKNOWN_TOOL")
}
