package access

import (
	"net/http"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestTheAuditLogNamesThePersonBehindEachCredential(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	her := d.NewUser("ada --role member --permission recall.write")
	dock := d.PairAgentDock(her.NewPairingCode().Code, "desk")
	dock.Connect()
	check.Eventually(t, "it is online", func() bool { return strings.Contains(d.Sh("nexusd node list"), "online") })
	d.Sh("nexusd node allow desk recall.write")
	own := her.NewToken(admin.TokenRequest{Name: "own"})
	made := d.WithToken(must.Decode[admin.NewToken](d.Sh("nexusd token create made --user ada --json")).Secret)
	granted := d.WithToken(her.Grant(d.NewOAuthClient("app")).Access)
	var agent testbed.AgentInvitation
	her.Manage(http.MethodPost, "/v1/agents", `{"name":"bot"}`, &agent)
	her.Manage(http.MethodPut, "/v1/vault/key", `{"value":"v"}`, nil)
	laptop := testbed.NewLaptop(t)
	laptop.LogIn(her.WebClient)
	useEach := func() {
		for _, client := range []testbed.Client{own, made, granted} {
			client.Call("echo", `{"node_id":"desk"}`).Text(t)
		}
		send(her.WebClient, `POST /v1/tools/echo/call {"node_id":"desk"}`).Contains(t, http.StatusOK, "content")
		laptop.Sh(`nexusd call echo '{"node_id":"desk"}'`)
		d.WithToken(agent.Key).Get("/api/agents/vault/pull/key").Contains(t, http.StatusOK, "v")
		dock.Client.Get("/v1/recall").Contains(t, http.StatusOK)
	}
	records := func(flags string) []audit.Record {
		return must.Decode[[]audit.Record](d.Sh("nexusd audit --json --limit 1000 " + flags))
	}
	usesAs := func(name, filter string) int {
		credentials := map[string]bool{}
		for _, record := range records("--user " + filter) {
			check.Equal(t, "the user of "+record.Action, record.UserID, her.ID)
			check.Equal(t, "someone else made "+record.Who, record.MadeBy == authz.FirstUser, record.Who == "made")
			if record.User == name && record.WhoID != "" {
				credentials[record.WhoID] = true
			}
		}
		return len(credentials)
	}
	useEach()
	d.Sh("nexusd user edit ada --name grace")
	useEach()
	check.Equal(t, "her credentials, after a rename", usesAs("grace", "grace"), 7)
	check.Equal(t, "and before it", usesAs("ada", "grace"), 7)
	check.Contains(t, d.Sh("nexusd audit --who made"), "grace", "made (made by someone else)")
	check.Contains(t, send(her.WebClient, "GET /console/activity?who=made").Body, "made by someone else")

	d.Sh("nexusd user remove grace")
	check.Equal(t, "after her removal", usesAs("grace", "grace"), 7)
	d.Sh("nexusd user invite grace --role member")
	check.Equal(t, "the records of a namesake", len(records("--user grace")), 0)
	check.Equal(t, "hers by id", usesAs("ada", her.ID), 7)
	for _, record := range records("") {
		check.Equal(t, record.Action+" by "+record.Who+" names a user", record.User != "" && record.UserID != "",
			record.Who != "broker")
	}
}
