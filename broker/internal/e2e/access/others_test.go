package access

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestACredentialIsMadeOnlyWithinItsUsersReach(t *testing.T) {
	t.Parallel()
	w := newTeam(t)
	hidden := w.NewAgentDock("hidden").ID
	w.EditUser(w.Invite("off", authz.Member).Name, admin.UserChange{Disabled: new(true)})
	for _, c := range []struct {
		person, request string
		status          int
		words           string
	}{
		{bob, `"nodes":["hidden"]`, 404, "No node has"},
		{bob, `"nodes":["` + hidden + `"]`, 404, "No node has"},
		{bob, `"nodes":["{node}"]`, 404, "No node has"},
		{bob, `"permissions":["{plugin}.read"]`, 403, "beyond the reach"},
		{bob, `"user":"ada"`, 403, "Only an admin"},
		{bob, `"user":"nobody"`, 403, "Only an admin"},
		{bob, `"user":"BOB","nodes":["shared","tag:any"]`, 201, `"user":"bob"`},
		{firstAdmin, `"nodes":["{node}"]`, 403, "nexusd node share"},
		{firstAdmin, `"user":"bob","nodes":["hidden"]`, 403, "beyond the reach"},
		{firstAdmin, `"user":"nobody"`, 404, "No user has"},
		{firstAdmin, `"user":"audrey"`, 409, "is an auditor"},
		{firstAdmin, `"user":"off"`, 409, "is disabled"},
		{firstAdmin, `"user":"ada","nodes":["{node}"]`, 201, `"made_by":"` + authz.FirstUser},
		{auditor, `"read_only":true`, 403, "An auditor"},
	} {
		send(w.web[c.person], w.fill(`POST /v1/tokens {"name":"t",`+c.request+`}`)).Contains(t, c.status, c.words)
	}
	for _, change := range []string{`{"nodes":["hidden"]}`, `{"permissions":["{plugin}.read"]}`} {
		check.Equal(t, "an edit to "+change, refused(send(w.web[bob], w.fill("PATCH /v1/tokens/t "+change))), true)
	}
	send(w.web[ada], `PATCH /v1/tokens/t {"all_nodes":true}`).Contains(t, 200, `"made_by":"`+authz.FirstUser)
	send(w.web[firstAdmin], `POST /v1/pairing-codes {"user":"audrey"}`).Contains(t, 409, "is an auditor")
}

func TestOnlyItsOwnUserSeesWhatACallHolds(t *testing.T) {
	t.Parallel()
	w := newTeam(t)
	handle, id := w.heldCall()
	const progress = "to approve this call"
	check.Eventually(t, "her job reports", func() bool {
		return strings.Contains(send(w.web[ada], "GET /v1/jobs").Body, progress)
	})
	check.Contains(t, send(w.web[ada], "GET /v1/approvals").Body, id, herArgument)
	for _, person := range strings.Fields(inspectors) {
		lists := send(w.web[person], "GET /v1/jobs").Body + send(w.web[person], "GET /v1/approvals").Body
		check.Contains(t, lists, handle, id, `"user":"ada"`, `"withheld":true`)
		check.Lacks(t, lists, progress, herArgument)
	}
	check.Lacks(t, send(w.web[bob], "GET /v1/jobs").Body+send(w.web[bob], "GET /v1/approvals").Body, handle, id)
}

func TestAMemberReadsOnlyTheirOwnRecordsAndSeesNoCounts(t *testing.T) {
	t.Parallel()
	w := newTeam(t)
	for _, person := range []string{ada, bob, firstAdmin} {
		send(w.web[person], `POST /v1/tools/echo/call {"node_id":"shared"}`).Contains(t, 200, "content")
	}
	w.EditUser(ada, admin.UserChange{Name: new("lovelace")})
	var own, filtered audit.Page
	w.ada.Manage(http.MethodGet, "/v1/audit?limit=1000", nil, &own)
	w.web[auditor].Manage(http.MethodGet, "/v1/audit?limit=1000&user=Lovelace", nil, &filtered)
	actions := map[string]bool{}
	for _, record := range slices.Concat(own.Records, filtered.Records) {
		check.Equal(t, "the user of "+record.Action, record.User+" "+record.UserID, "ada "+w.ada.ID)
		actions[record.Action] = true
	}
	for _, action := range strings.Fields("call token.create grant.consent grant.create pairing.create node.pair " +
		"approval.allow_tool owner.sign_in") {
		check.Equal(t, "her records have "+action, actions[action], true)
	}
	for _, record := range w.AuditRecords("limit=1000") {
		check.Equal(t, record.Action+" by "+record.Who+" names a user", record.UserID != "", true)
	}
	check.Contains(t, send(w.web[auditor], "GET /v1/tools/catalog").Body, `"recent_calls":3`)
	check.Lacks(t, strings.ReplaceAll(send(w.web[bob], "GET /v1/tools/catalog").Body, `"recent_calls":0`, ""), "recent")
}

func TestTheCommandsActForAnotherUser(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.NewAgentDock("nas", "")
	d.NewToken("laptop")
	const lists = "nexusd token list; nexusd node list; nexusd audit"
	check.Lacks(t, d.Sh(lists), "USER")

	her := d.NewUser("ada --role member")
	made := must.Decode[admin.NewToken](d.Sh("nexusd token create laptop --user ada --json"))
	check.Equal(t, "a delegated token", fmt.Sprint(made.User, made.MadeBy, made.Permissions),
		fmt.Sprint(ada, authz.FirstUser, []string(nil)))
	check.Contains(t, d.ShFails("nexusd token edit laptop --user ada --permission notes.private"), "private data")
	check.Contains(t, d.ShFails("nexusd token create t --user ''"), "--user is empty")
	her.Manage(http.MethodPost, "/v1/tokens", admin.TokenRequest{Name: "own"}, &made)
	check.Contains(t, strings.Join(made.Permissions, " "), "notes.private")
	d.Sh("nexusd token edit own --user ada --without notes.private")
	check.Contains(t, d.ShFails("nexusd token edit own --user ada --permission notes.private"), "private data")
	check.Contains(t, d.ShFails("nexusd token revoke own"), `"ada" has`, "--user")
	check.Contains(t, d.Sh("nexusd token revoke laptop --user ada; nexusd token list"), "USER", "laptop")

	pairing := must.Decode[admin.Pairing](d.Sh("nexusd pair --user ada --trust --json"))
	check.Equal(t, "what trust gives a node that reaches nothing", len(pairing.Permissions), 0)
	check.Contains(t, d.Sh("nexusd audit --action pairing"), "for ada")
	d.PairAgentDock(pairing.Code, "desk").Connect()
	sees := func() bool { return strings.Contains(d.Call("fleet_tools", `{"query":"echo"}`).Body, "desk") }
	check.Eventually(t, "it is online", func() bool { return strings.Contains(d.Sh("nexusd node list"), "online") })
	check.Contains(t, d.Sh("nexusd node list"), "ada (personal)")
	check.Equal(t, "before it is shared", sees(), false)
	d.Sh("nexusd node share desk")
	check.Eventually(t, "it is shared", sees)
	d.Sh("nexusd node unshare desk")
	check.Equal(t, "after that", sees(), false)

	own := d.PairAgentDock(her.NewPairingCode().Code, "own").ID
	her.API(http.MethodPatch, "/v1/nodes/"+own, `{"allow":["notes.private"]}`).Contains(t, 200, "notes.private")
	her.API(http.MethodPatch, "/v1/nodes/"+own, `{"allow_all":true}`).Contains(t, 403, "Only an admin")
	records := d.Sh("nexusd audit --user ada")
	check.Contains(t, records, "USER", "token.create", "node.pair")
	check.Lacks(t, records, "token.revoke")
}
