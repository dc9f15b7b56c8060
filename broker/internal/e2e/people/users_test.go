package people

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"syscall"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// squeezed has one space in place of each run of white space, so that a table's widths do not matter.
func squeezed(text string) string { return strings.Join(strings.Fields(text), " ") }

func TestTheUserCommandsSayWhatAMemberReaches(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.Pair("nas")
	run := func(args string) string { return squeezed(d.Sh("nexusd user " + args)) }
	check.Contains(t, run("invite ada --role member --tool 'read_*'"),
		"/console/setup?token=", "Status: invited", "Shared nodes: none", "They reach no shared node")
	ada := d.NewUser("ada")
	check.Contains(t, run("edit ada --node nas --node tag:lab --read-only --permission recall.read --rate 60/m"),
		"Status: active", "Shared nodes: nas,tag:lab", "Shared tools: read_* (read-only)", "Permissions: recall.read",
		"Everywhere: 60/m (0 used)")
	check.Contains(t, run("edit ada --all-nodes --all-tools --without recall.read"),
		"Shared nodes: all Shared tools: all (read-only) Permissions: none")
	check.Contains(t, run("edit ada --node nas"), "Shared nodes: nas ")
	check.Contains(t, run("edit ada --no-nodes --name grace"), "User: grace", "Shared nodes: none")
	check.Contains(t, run("show grace"), "LAST SEEN", "signin_")
	check.Contains(t, run("disable grace")+run("list"), "Disabled", "grace "+ada.ID+" member disabled none")
	check.Contains(t, run("enable grace")+run("edit grace --role auditor"), "Enabled", "Role: auditor")

	for args, want := range map[string]string{
		"invite GRACE":                       "already named",
		"invite admin --role admin":          "already named",
		"invite bob --role boss":             "must be admin, member or auditor",
		"invite bob --role ''":               "--role is empty",
		"invite bob --node ''":               "--node is empty",
		"invite bob --node nope":             "No shared node",
		"invite bob --permission nope.read":  "nope",
		"invite bob --rate fast":             "fast",
		"invite bob --expires 30d":           "does not expire",
		"invite bob --role admin --node nas": "Only a member has a reach",
		"edit grace --no-nodes --all-nodes":  "no-nodes",
		"edit grace":                         "no flag says what to change",
		"edit grace --name ''":               "1 to 100 characters",
		"edit nobody --role admin":           "No user has that id or name",
		"edit admin --role member":           "last admin",
		"disable admin":                      "last admin",
		"remove admin":                       "last admin",
	} {
		check.Contains(t, d.ShFails("nexusd user "+args), want)
	}
	check.Lacks(t, run("list"), "SIGN-IN")
	check.Contains(t, run("remove grace"), "Removed")
	check.Equal(t, "users", len(must.Decode[[]user.Info](d.Sh("nexusd user list --json"))), 1)
	check.Contains(t, d.Sh("nexusd audit --action user"), "user.invite", "user.join", "renamed to grace",
		"from member to auditor", "user.disable", "user.enable", "user.remove")
}

func TestDisablingIsUndoneAndRemovingIsNot(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewNode("nas", testbed.WithTools(mock.Echo))
	ada := b.NewUser("ada", authz.Member)
	b.SetReach("ada", admin.ScopeChange{Nodes: []string{"nas"}})
	token := ada.NewToken(admin.TokenRequest{Name: "laptop"})
	pair := func(code, name string) int {
		return b.Do(http.MethodPost, "/v1/nodes/pair", testbed.PairRequest(code, name)).Status
	}
	check.Equal(t, "her node pairs", pair(ada.NewPairingCode().Code, "phone") < 300, true)
	openCode, lastCode := ada.NewPairingCode().Code, ada.NewPairingCode().Code
	state := func() string {
		return fmt.Sprint(token.Call("echo", `{"node_id":"nas"}`).Succeeded(),
			b.NewWebClient().SignInAs("ada", testbed.UserPassword).Status)
	}
	check.Equal(t, "at first", state(), "true 303")

	b.EditUser("ada", admin.UserChange{Disabled: new(true)})
	check.Equal(t, "disabled", state(), "false 401")
	check.Equal(t, "her open code", pair(openCode, "early") >= http.StatusBadRequest, true)
	b.Restart()
	check.Equal(t, "after a restart", state(), "false 401")
	b.EditUser("ada", admin.UserChange{Disabled: new(false)})
	b.AwaitOnline("nas", true)
	check.Equal(t, "enabled", state(), "true 303")
	check.Equal(t, "her code again", pair(openCode, "tablet") < 300, true)
	check.Equal(t, "her old sign-in", ada.Get("/v1/me").Status, http.StatusUnauthorized)

	b.Manage(http.MethodDelete, "/v1/users/ada", nil, nil)
	check.Equal(t, "removed", state(), "false 401")
	check.Equal(t, "her open code", pair(lastCode, "late"), http.StatusUnauthorized)
	namesake := b.NewUser("ada", authz.Member)
	b.Restart()
	check.Equal(t, "a new user of that name", fmt.Sprint(namesake.ID == ada.ID, b.Accepts(token.Token)), "false false")
	for _, path := range []string{"/v1/nodes", "/v1/tokens"} {
		var list json.RawMessage
		b.Manage(http.MethodGet, path, nil, &list)
		check.Lacks(t, string(list), ada.ID, "phone", "laptop")
	}
}

func TestEachUserKeepsTheirOwnAccount(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	first := b.SignInOwner()
	ada, audrey := b.NewUser("ada", authz.Member), b.NewUser("audrey", authz.Auditor)
	for _, u := range []*testbed.User{ada, audrey} {
		const password = "another password"
		u.Follow(u.Submit("/console/account", "do", "password", "password", testbed.UserPassword,
			"new_password", password, "repeated", password))
		check.Equal(t, "the new password", b.NewWebClient().SignInAs(u.Name, password).Status, http.StatusSeeOther)
		var own user.Summary
		u.Manage(http.MethodGet, "/v1/owner", nil, &own)
		check.Equal(t, "/v1/owner", fmt.Sprint(own.User, " ", len(own.SignIns)), u.Name+" 2")
		u.Manage(http.MethodDelete, "/v1/owner/sign-ins/"+own.SignIns[0].ID, nil, nil)
		u.API(http.MethodPatch, "/v1/users/"+u.Name, `{"role":"admin"}`).Contains(t, http.StatusForbidden)
		u.API(http.MethodPost, "/v1/users", `{"name":"friend"}`).Contains(t, http.StatusForbidden)
	}
	check.Lacks(t, ada.Get("/v1/users").Body, "audrey", authz.FirstUser)
	check.Equal(t, "another user and nobody", ada.Get("/v1/users/audrey").Body, ada.Get("/v1/users/nobody").Body)
	list := audrey.Get("/v1/users").Body
	check.Contains(t, list, ada.ID, authz.FirstUser)
	check.Lacks(t, list, "hash", "salt")

	var me user.Info
	ada.Manage(http.MethodGet, "/v1/me", nil, &me)
	first.API(http.MethodPut, "/v1/owner", user.Reset{Recover: true, Account: "ada"}).Contains(t, http.StatusForbidden)
	first.Manage(http.MethodDelete, "/v1/owner/sign-ins/"+me.SignIns[0].ID, nil, nil)
	check.Equal(t, "signed out by an admin", ada.Get("/v1/me").Status, http.StatusUnauthorized)
}

func TestTwoAdminsCannotRemoveEachOtherAtOnce(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	ada, bob := b.NewUser("ada", authz.Admin), b.NewUser("bob", authz.Admin)
	ada.Manage(http.MethodDelete, "/v1/users/admin", nil, nil)
	check.Equal(t, "the first user's token", b.Accepts(b.Token), false)
	byAda := testbed.Async(func() testbed.Response { return ada.API(http.MethodDelete, "/v1/users/bob", nil) })
	byBob := bob.API(http.MethodDelete, "/v1/users/ada", nil)
	check.Equal(t, "exactly one succeeds", (check.Receive(t, byAda).Status == 200) != (byBob.Status == 200), true)
	b.Restart()
	var left struct{ Users []user.Info }
	b.Manage(http.MethodGet, "/v1/users", nil, &left)
	check.Equal(t, "users", len(left.Users), 1)
}

func TestTheHostRecoversOnePersonRunningOrStopped(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	first := d.SignInOwner()
	check.Lacks(t, d.Sh("nexusd admin sign-ins && nexusd admin sign-ins --json"), "USER", `"user"`)
	ada := d.NewUser("ada --role member")
	check.Contains(t, squeezed(d.Sh("nexusd admin sign-ins")), "admin signin_", "ada signin_")
	const command = "echo recovered-password | nexusd admin recover --password-stdin "
	for _, typo := range []string{"--user adda", "adda", "--user ''", "--user ada admin"} {
		check.Contains(t, strings.ToLower(d.ShFails(command+typo)), "user")
	}
	check.Contains(t, d.Sh(command+"--user ada"), `"ada"`)
	check.Equal(t, "their sign-ins", fmt.Sprint(first.Get("/v1/me").Status, ada.Get("/v1/me").Status), "200 401")
	check.Equal(t, "her new password", ada.SignInAs("ada", "recovered-password").Status, http.StatusSeeOther)

	d.Process.Stop(syscall.SIGKILL)
	link := must.Decode[user.Link](d.Sh("nexusd admin recover --user ADA --json" + d.DatabaseFlags()))
	page, hasAddress := strings.CutPrefix(link.URL, d.URL)
	check.Equal(t, "a stopped broker's link has its last address", hasAddress, true)
	d.StartBroker()
	web := d.NewWebClient()
	web.Follow(web.Submit(page, "user", "admin", "new_password", "a third password", "repeated", "a third password"))
	check.Contains(t, web.Get("/v1/me").Body, ada.ID, `"name":"ada"`)
	check.Equal(t, "the admin's password", d.NewWebClient().SignIn(testbed.OwnerPassword).Status, http.StatusSeeOther)
}
