package admin

import (
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestRecordsFromBeforeUsersKeepTheFirstUsersPrivateNames(t *testing.T) {
	f := newFixture(t)
	for _, record := range []audit.Record{
		{Who: "bot", WhoID: "agent-key_abcdefghijklmnop", Via: "live", Action: "live.vault.pull", Subject: "key"},
		{Who: "claude", WhoID: "token_0123456789abcdef", Action: "call", Subject: "server"},
	} {
		record.Time, record.Tool = time.Now(), "old"
		f.service.Audit.Add(record)
	}
	read := func(s *Session) (text string) {
		for _, record := range must.Get(s.RecentAudit(audit.Query{Tool: "old", Limit: 9})).Records {
			text += record.Who + " " + record.Subject + ";"
		}
		return text
	}
	check.Equal(t, "the first user", read(f.Session), "bot key;claude server;")
	for role, want := range map[authz.Role]string{
		authz.Admin: "(private) ;claude server;", authz.Auditor: "(private) ;claude server;", authz.Member: "",
	} {
		id := "user_" + string(role)
		f.service.Credentials.SetUser(authz.User{ID: id, Name: id, Role: role})
		signIn := authn.NewPrincipal(t.Context(), authn.Owner, id, id, authz.FullScope())
		session := must.Get(f.service.As(f.service.Credentials.Attach(signIn, authn.Holder{UserID: id})))
		check.Equal(t, string(role), read(session), want)
	}
}

func TestNamingTheUserInARecordAllocatesNothing(t *testing.T) {
	caller := newFixture(t).actor
	var record audit.Record
	check.Equal(t, "allocations", testing.AllocsPerRun(1000, func() { record = caller.AuditRecord("call", "") }), 0)
	check.Equal(t, "its user", record.UserID, authz.FirstUser)
}
