package doctor

import (
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/store/postgres"
	"github.com/nexusd/nexusd/broker/internal/service/members"
	"github.com/nexusd/nexusd/internal/diag"
)

func TestADatabaseIsJudgedByItsConnectionsAndItsDurability(t *testing.T) {
	health := postgres.Health{Version: "15.1", Fsync: true, Connections: 90, MaxConnections: 100}
	expect(t, judgeDatabase(health), diag.OK, "PostgreSQL 15.1 answers")
	health.Fsync = false
	expect(t, judgeDatabase(health), diag.Warn, "without fsync")
	health.Connections++
	expect(t, judgeDatabase(health), diag.Warn, "91 connections, of the 100")
}

func TestAnotherMemberIsComparedWithThisOne(t *testing.T) {
	with := func(change func(*members.Info)) diag.Finding {
		other := members.Info{Member: cluster.Member{State: cluster.Ready}, Answers: true}
		other.Report.Time = time.Now()
		self := other
		self.Self = true
		change(&other)
		return checkMembers([]members.Info{other, self})[0]
	}
	expect(t, with(func(*members.Info) {}), diag.OK, "All 2 brokers answer")
	expect(t, with(func(m *members.Info) { m.State, m.Answers = cluster.Starting, false }), diag.Warn, "is starting")
	expect(t, with(func(m *members.Info) { m.Report.Lag = 20 * time.Second }), diag.Fail, "the database for 20 s")
	expect(t, with(func(m *members.Info) { m.Report.Time = m.Report.Time.Add(-time.Hour) }), diag.Fail, "behind")
}
