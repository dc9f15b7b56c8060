package plugins

import (
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/fixture"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

var (
	sharedAlpha  = fixture.Options{Name: "alpha", Version: "2", Members: true, NodePermissions: []string{"secrets"}}
	privateAlpha = fixture.Options{
		Name: "alpha", Version: "2", Members: true, PerUser: true, NodePermissions: []string{"secrets"},
	}
)

func tokenOf(user sdktest.Caller, name string, permissions ...string) sdktest.Caller {
	user.Token, user.Permissions = name, permissions
	return user
}

func delegated(caller sdktest.Caller) sdktest.Caller {
	caller.Delegated = true
	return caller
}

func TestContractMembersReachASharedPluginByPermission(t *testing.T) {
	onBothHosts(t, func(t *testing.T, c contract) {
		c.gives(c.TryInstall(sharedAlpha), "")
		writer := c.addUser("ada", sdk.Member, "alpha.write", "alpha.secrets")
		reader := c.addUser("bob", sdk.Member, "alpha.read")
		outsider := c.addUser("cy", sdk.Member)
		auditor := c.addUser("di", sdk.Auditor)
		other := c.addUser("ed", sdk.Admin)
		c.gives(c.do("users"), "ada member false;admin admin false;bob member false;cy member false;"+
			"di auditor false;ed admin false;")

		c.gives(c.request(other, "POST /alpha/members"), "owner of ed, admin, read-only false, [secrets]")
		c.gives(c.request(writer, "POST /alpha/members"), "member of ada, member, read-only false, [secrets]")
		c.gives(c.request(reader, "GET /alpha/members"), "member of bob, member, read-only true, []")
		c.gives(c.request(reader, "POST /alpha/members/query"), "member of bob, member, read-only true, []")
		check.Contains(t, c.request(reader, "POST /alpha/members"), "FORBIDDEN: ", "alpha.write")
		for _, refused := range []sdktest.Caller{outsider, auditor} {
			c.gives(c.request(refused, "GET /alpha/members"), "FORBIDDEN:")
		}
		for _, noAdmin := range []sdktest.Caller{writer, reader, outsider, auditor} {
			c.gives(c.request(noAdmin, "GET /alpha/owner/x"), "FORBIDDEN:")
			c.gives(c.request(noAdmin, "GET /alpha/agent"), "FORBIDDEN:")
			check.Contains(t, c.request(noAdmin, "GET /alpha/public"), "public:public")
		}

		c.gives(c.as(writer).do("apply", "put k shared"), "applied")
		c.gives(c.as(reader).do("get", "k"), "shared")
		c.gives(c.as(reader).do("apply", "put k mine"), "FORBIDDEN:")
		c.gives(c.as(outsider).do("get", "k"), "UNKNOWN_TOOL:")
		c.gives(c.as(tokenOf(reader, "bobs")).do("user"), "token of bob, member, read-only true, []")
		c.gives(c.as(delegated(tokenOf(writer, "adas"))).do("user"), "token of ada, member, read-only false, []")
		c.gives(c.as(writer).do("for", reader.UserID, "get", "k"), "FORBIDDEN:")
		c.gives(c.as(writer).do("subscribe", "*"), "FORBIDDEN:")

		c.gives(c.nodeOf(writer, "alpha.secrets")("POST /alpha/members"),
			"node of ada, member, read-only false, [secrets]")
		c.gives(c.nodeOf(reader, "alpha.secrets")("POST /alpha/members"), "node of bob, member, read-only true, []")
		c.gives(c.nodeOf(outsider, "alpha.secrets")("GET /v1/alpha"), "FORBIDDEN:")

		c.RemoveUser(writer.UserID)
		c.gives(c.do("get", "k"), "shared")
	})
}

func TestContractAPerUserPluginKeepsUsersApart(t *testing.T) {
	onBothHosts(t, func(t *testing.T, c contract) {
		c.gives(c.do("apply", "put k earlier"), "applied")
		c.gives(c.TryInstall(privateAlpha), "")
		ada, ed := c.addUser("ada", sdk.Member), c.addUser("ed", sdk.Admin)
		c.gives(c.as(ada).do("apply", "seal k adas", "put only x"), "applied")
		c.gives(c.do("get", "k")+c.as(tokenOf(ada, "own")).do("get", "k"), "earlieradas")
		c.gives(c.as(ada).do("scan")+c.as(ed).do("scan"), "[k=adas only=x][]")
		check.Lacks(t, c.do("scan"), "adas", "only")
		c.gives(c.as(ada).do("give", ed.UserID, "k"), "given")
		c.gives(c.as(ada).do("scan")+c.do("for", ed.UserID, "scan"), "[only=x][k=adas]")
		for _, id := range []string{"user_nobody", "", ada.UserID + "/"} {
			c.gives(c.do("for", id, "apply", "put k v"), "UNKNOWN_USER:")
		}

		c.gives(c.request(ada, "POST /alpha/members"), "member of ada, member, read-only false, [secrets]")
		c.gives(c.request(ada, "GET /alpha/owner/x"), "FORBIDDEN:")
		c.gives(c.as(tokenOf(ada, "own")).call("alpha_secret", "{}"), "UNKNOWN_TOOL:")
		c.gives(c.as(tokenOf(ada, "trusted", "alpha.secrets")).call("alpha_secret", "{}"),
			"token:trusted:false:[secrets]:")
		c.gives(c.nodeOf(ada, "alpha.secrets")("POST /alpha/members"),
			"node of ada, member, read-only false, [secrets]")

		c.gives(c.request(c.addUser("di", sdk.Auditor), "GET /alpha/members"), "FORBIDDEN:")
		check.Contains(t, c.nodeOf(delegated(ada))("GET /alpha/members"), "FORBIDDEN: ", "private to each user")
		c.gives(c.TryInstall(fixture.Options{Name: "beta", PerUser: true}), "")
		c.gives(c.TryInstall(fixture.Options{Name: "gamma"}), "")
		for _, user := range []sdktest.Caller{ada, ed} {
			c.gives(c.as(delegated(tokenOf(user, "for-"+user.UserID))).do("get", "k"), "UNKNOWN_TOOL:")
		}
		// Another plugin is no way around that.
		forEd := c.as(delegated(tokenOf(ed, "for-"+ed.UserID)))
		const invoke = `{"do":"invoke","args":["beta","whoami"]}`
		c.gives(forEd.call("gamma_do", invoke), "FORBIDDEN:")
		c.gives(forEd.call("gamma_do", `{"do":"call","args":["alpha_do","{\"do\":\"user\"}"]}`), "UNKNOWN_TOOL:")
		c.gives(c.as(tokenOf(ed, "eds")).call("gamma_do", invoke), "mark token:eds:false:[]:")

		c.RemoveUser(ed.UserID)
		c.gives(c.do("for", ed.UserID, "scan"), "UNKNOWN_USER:")
		c.gives(c.do("get", "k")+c.as(ada).do("scan"), "earlier[only=x]")
	})
}

func TestContractEachMemberHasAShareOfTheQuota(t *testing.T) {
	onBothHosts(t, func(t *testing.T, c contract) {
		c.gives(c.TryInstall(privateAlpha), "")
		c.gives(c.fill("alone/", 1, 4<<20), "applied")
		ada, bob := c.addUser("ada", sdk.Member), c.addUser("bob", sdk.Member)
		c.gives(c.fill("more/", 1, 1000), "applied") // the invitations took nothing away
		c.gives(c.as(ada).do("apply", "put k v"), "applied")
		check.Contains(t, c.as(ada).do("give", sdk.FirstUser, "k"), "QUOTA_EXCEEDED: ", "share")
		c.gives(c.as(ada).do("apply", "delete k"), "applied")
		c.gives(c.do("apply", "delete alone/0000", "delete more/0000"), "applied")

		const piece = contractQuota / 21
		fillUp := func(user sdktest.Caller, prefix string) (pieces int) {
			for c.as(user).fill(fmt.Sprint(prefix, pieces), 1, piece) == "applied" {
				pieces++
			}
			return pieces
		}
		check.Equal(t, "ada's pieces", fillUp(ada, "a"), 10)
		check.Equal(t, "bob's pieces", fillUp(bob, "a"), 5)
		c.gives(c.fill("still/", 1, piece), "applied")
		c.gives(c.do("apply", "delete still/0000"), "applied")
		c.RemoveUser(ada.UserID)
		check.Equal(t, "bob's further pieces", fillUp(bob, "b"), 5)
	})
}

func TestContractMigrationsRunAndAreUndoneForEachUser(t *testing.T) {
	onBothHosts(t, func(t *testing.T, c contract) {
		c.gives(c.TryInstall(privateAlpha), "")
		ada := c.as(c.addUser("ada", sdk.Member))
		c.gives(c.do("apply", "put m/a a")+ada.do("apply", "seal m/a b"), "appliedapplied")
		next := privateAlpha
		next.Migrations, next.Start = 2, "fail"
		check.Contains(t, c.TryInstall(next), "this version cannot start")
		c.gives(c.do("scan", "m")+ada.do("scan", "m"), "[m/a=a][m/a=b]")
		next.Start = ""
		c.gives(c.TryInstall(next), "")
		c.gives(c.do("scan", "m")+ada.do("scan", "m"), "[m/a=a01 migrated=][m/a=b01 migrated=]")
	})
}

func TestContractMembersGetNoOtherCredentialsOfASharedPlugin(t *testing.T) {
	onBothHosts(t, func(t *testing.T, c contract) {
		// It has opened nothing to members.
		c.gives(c.TryInstall(fixture.Options{Name: "alpha", Version: "2"}), "")
		ada := c.addUser("ada", sdk.Member, "alpha.write")
		c.do("issue", "agent", "first")
		check.Contains(t, c.as(ada).do("issue", "agent", "bot"), "FORBIDDEN: ", "Only an admin")

		c.gives(c.TryInstall(sharedAlpha), "")
		c.as(ada).do("issue", "agent", "bot")
		for _, hers := range []sdktest.Caller{ada, tokenOf(ada, "own")} {
			check.Equal(t, "what she lists", c.as(hers).do("credentials"), "bot;")
		}
		check.Equal(t, "what an admin lists", c.do("credentials"), "bot;first;")
	})
}

func TestContractAnIssuedCredentialIsItsUsers(t *testing.T) {
	onBothHosts(t, func(t *testing.T, c contract) {
		c.gives(c.TryInstall(privateAlpha), "")
		ada := c.addUser("ada", sdk.Member)
		c.do("issue", "agent", "first")
		id, secret, _ := strings.Cut(c.as(ada).do("issue", "agent", "bot"), " ")
		c.gives(c.do("credentials")+c.as(ada).do("credentials"), "first;bot;")
		c.gives(c.do("revoke", id), "NOT_FOUND:")

		agent := c.routes().WithToken(secret)
		for _, end := range []func(){func() { c.DisableUser(ada.UserID, true) }, func() { c.RemoveUser(ada.UserID) }} {
			c.DisableUser(ada.UserID, false)
			agent.Get("/alpha/agent").Contains(t, 202, "credential:bot")
			poll := startPoll(agent)
			end()
			_, err := io.ReadAll(poll)
			check.Equal(t, "its open request was cut", err != nil, true)
			check.Equal(t, "closing it", poll.Close(), nil)
			check.Equal(t, "afterwards", agent.Get("/alpha/agent").Status, 401)
			c.gives(c.do("check", secret), "NOT_FOUND:")
		}
	})
}
