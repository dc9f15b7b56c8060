package storage

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/badger"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/idp"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// users lists each user's name, role and status.
func (d *archivedBroker) users() string {
	var users []string
	for _, u := range must.Decode[[]user.Info](d.Sh("nexusd user list --json")) {
		users = append(users, fmt.Sprint(u.Name, " ", u.Role, " ", u.Status))
	}
	return strings.Join(users, ", ")
}

func (d *archivedBroker) pairFor(u *testbed.User, name string) {
	paired := d.Do(http.MethodPost, "/v1/nodes/pair", testbed.PairRequest(u.NewPairingCode().Code, name))
	check.Contains(d.T, paired.Body, "device_token")
}

func makeUsers(d *archivedBroker) {
	ada := d.NewUser("ada --role member --node n --tool counts --rate 1000/d")
	token := ada.NewToken(admin.TokenRequest{Name: "adas"})
	token.Call("counts", `{"node_id":"n"}`).Text(d.T)
	token.Call("private_note_manage", `{"action":"write","title":"Hers","content":"Only ada's.","confirmed":true}`).
		Text(d.T)
	d.secrets["member"] = ada.ID
	d.pairFor(ada, "adas-phone")
	laptop := testbed.NewLaptop(d.T)
	laptop.LogIn(ada.WebClient)
	d.secrets["member's login"] = laptop.LoginToken()
	d.secrets["member's token"], d.secrets["member's cookies"] = token.Token, ada.Cookies()
	d.secrets["disabled user's token"] = d.NewUser("dan --role member").NewToken(admin.TokenRequest{Name: "dans"}).Token
	invitation := must.Decode[admin.Invitation](d.Sh("nexusd user invite ivy --role auditor --json"))
	d.secrets["invitation"] = strings.TrimPrefix(invitation.URL, d.URL)
	d.pairFor(d.NewUser("leaver --role member"), "leavers-phone")
	d.Sh("nexusd user disable dan && nexusd chat allow ada")
	time.Sleep(6 * time.Second) // until her counted calls are stored
}

// interruptRemoval leaves a stopped broker as a crash does, just after the transaction that removes a user.
func interruptRemoval(dataDir, name string) {
	db := must.Get(badger.Open(dataDir, zerolog.Nop()))
	const century = 876000 * time.Hour
	everything := audit.Retention{Age: century, Bytes: 1 << 30, ManagementBytes: 1 << 30}
	log := must.Get(audit.Open(db, everything, zerolog.Nop()))
	credentials := must.Get(authn.Open(db, log, ""))
	users := must.Get(user.Open(user.Options{Store: db, Credentials: credentials, Audit: log}))
	must.Do(users.Remove(credentials.Local(), must.Get(users.Find(name)).ID, func() error { return nil }))
	log.Close()
	must.Do(db.Close())
}

func useUsers(d *archivedBroker) {
	check.Contains(d.T, d.users(), "admin admin active", "ada member active, dan member disabled, ivy auditor invited")
	check.Lacks(d.T, d.users()+d.Sh("nexusd node list"), "leaver")
	check.Contains(d.T, d.Sh("nexusd chat people"), "ada")
	ada := d.WithToken(d.secrets["member's token"])
	ada.Call("counts", `{"node_id":"n"}`).Text(d.T)
	check.Contains(d.T, d.Sh("nexusd user show ada"), "1000/d")
	check.Equal(d.T, "a tool beyond her reach", ada.HasTool("chatter"), false)
	const search = `{"action":"search","query":"Hers"}`
	check.Contains(d.T, ada.Call("private_note_manage", search).Text(d.T), "hers")
	check.Lacks(d.T, d.Call("private_note_manage", search).Text(d.T), "hers")
	d.WithToken("").Get("/v1/nodes", "Cookie", d.secrets["member's cookies"]).Contains(d.T, http.StatusOK, "adas-phone")
	d.WithToken(d.secrets["member's login"]).Get("/v1/me").Contains(d.T, http.StatusOK, `"name":"ada"`)
	check.Equal(d.T, "her password", d.NewWebClient().SignInAs("ada", testbed.UserPassword).Status, http.StatusSeeOther)
	d.WithToken("").Get(d.secrets["invitation"]).Contains(d.T, http.StatusOK, "ivy")
	check.Equal(d.T, "a disabled user's token", d.Accepts(d.secrets["disabled user's token"]), false)
	d.Sh("nexusd user enable dan")
	check.Equal(d.T, "once they are enabled", d.Accepts(d.secrets["disabled user's token"]), true)
}

// signOn signs in through the provider, and returns the answer to /v1/me.
func (d *archivedBroker) signOn(name string) testbed.Response {
	web := d.NewWebClient()
	page := web.PostForm("/console/sso", nil).Header.Get("Location")
	web.Get(d.provider.Visit(page, idp.Named(name, "members")).RequestURI())
	return web.Get("/v1/me")
}

func makeSSO(d *archivedBroker) {
	d.secrets["provider's user"] = must.Decode[user.Info](d.signOn("sam").Body).ID
	d.signOn("gone")
	d.Sh("nexusd user remove gone")
}

func useSSO(d *archivedBroker) {
	d.signOn("sam").Contains(d.T, http.StatusOK, d.secrets["provider's user"])
	check.Equal(d.T, "a removed user", d.signOn("gone").Status, http.StatusUnauthorized)
}

func TestARestoreBringsBackEveryUser(t *testing.T) {
	t.Parallel()
	d := unpackArchive(t, store.Format())
	d.serveMocks()
	d.Sh(withPassphrase + `nexusd backup b && rm -rf "$NEXUS_DATA_DIR" && ` + withPassphrase + "nexusd restore b")
	d.StartBroker()
	useNodes(d)
	useUsers(d)
	useSSO(d)
}

// useOwner shows that the password, the second factor, the sign-in and the link still work.
func TestTheReleasedOwnerBecomesTheFirstAdmin(t *testing.T) {
	t.Parallel()
	d := unpackArchive(t, 1)
	d.serveMocks()
	d.StartBroker()
	check.Equal(t, "the users", d.users(), "admin admin active")
	d.WithToken("").Get("/v1/me", "Cookie", d.secrets["cookies"]).
		Contains(t, http.StatusOK, authz.FirstUser, `"second_factor":true`)
	check.Contains(t, d.ShFails("nexusd user remove admin"), "last admin")
	check.Contains(t, d.ShFails("nexusd admin init"), "already has its owner")
	check.Lacks(t, d.NewUser("ada --role member").Get("/v1/tokens").Body, "everything")

	web := d.NewWebClient()
	web.Follow(web.Submit(d.secrets["set-up link"], "new_password", "a new password", "repeated", "a new password"))
	web.Get("/v1/tokens").Contains(t, http.StatusOK, "everything")
	check.Equal(t, "the old sign-in", d.WithToken("").Get("/v1/me", "Cookie", d.secrets["cookies"]).Status,
		http.StatusUnauthorized)
}

func TestAStoppedBrokerOfTheReleasedFormatIsRecovered(t *testing.T) {
	t.Parallel()
	d := unpackArchive(t, 1)
	d.serveMocks()
	d.Sh("echo a new password | nexusd admin recover grace --password-stdin")
	d.StartBroker()
	check.Equal(t, "a sign-in", d.NewWebClient().SignInAs("grace", "a new password").Status, http.StatusSeeOther)
	check.Equal(t, "her token", d.Accepts(d.Token), true)
}

func TestAReleasedBrokerThatWasNeverSetUpKeepsItsLink(t *testing.T) {
	t.Parallel()
	d := unpackArchive(t, 1)
	db := must.Get(badger.Open(d.DataDir, zerolog.Nop()))
	must.Do(db.Update(t.Context(), func(tx store.Tx) error {
		owner := must.Get(store.GetJSON[map[string]any](tx, "owner"))
		return store.SetJSON(tx, "owner", map[string]any{"links": owner["links"], "public_url": owner["public_url"]})
	}))
	must.Do(db.Close())
	d.serveMocks()
	d.StartBroker()
	check.Equal(t, "a token", d.Accepts(d.Token), true)
	web := d.NewWebClient()
	check.Contains(t, web.SignIn("").Body, "no owner yet")
	web.Follow(web.Submit(d.secrets["set-up link"],
		"user", "grace", "new_password", "a new password", "repeated", "a new password"))
	check.Equal(t, "the users", d.users(), "grace admin active")
}
