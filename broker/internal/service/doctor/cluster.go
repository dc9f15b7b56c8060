package doctor

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/store/postgres"
	"github.com/nexusd/nexusd/broker/internal/service/members"
	"github.com/nexusd/nexusd/internal/diag"
	"github.com/nexusd/nexusd/internal/disk"
)

const (
	databaseCheck diag.Check = "database"
	clusterCheck  diag.Check = "cluster"

	// maxLag is many times the interval at which a broker reads the database.
	maxLag = 5 * time.Second
)

func checkDatabase(ctx context.Context, examine func(context.Context) (postgres.Health, error)) diag.Finding {
	ctx, cancel := context.WithTimeout(ctx, maxLag)
	defer cancel()
	health, err := examine(ctx)
	if err != nil {
		cause := strings.Trim(strings.TrimPrefix(err.Error(), postgres.ErrUnreachable.Error()), " ()")
		return databaseCheck.Failed("Start PostgreSQL, and let this machine reach it; or correct --database-url.",
			"The database does not answer, and a broker refuses calls after %s without it: %.300s.",
			diag.Span(postgres.OutageTimeout), strings.Join(strings.Fields(cause), " "))
	}
	return judgeDatabase(health)
}

func judgeDatabase(h postgres.Health) diag.Finding {
	switch {
	case h.Connections > h.MaxConnections-h.MaxConnections/10:
		return databaseCheck.Warned(
			"Raise its max_connections, put PgBouncer in front, or lower pool_max_conns in --database-url.",
			"PostgreSQL %s has %d connections, of the %d that it allows.", h.Version, h.Connections, h.MaxConnections)
	case !h.Fsync:
		return databaseCheck.Warned(`Set "fsync = on" in postgresql.conf.`,
			"PostgreSQL %s runs without fsync, so a loss of power can ruin the data.", h.Version)
	}
	return databaseCheck.Passed("PostgreSQL %s answers in %.1f ms.", h.Version, h.RoundTrip.Seconds()*1000)
}

// checkMembers compares the others with this broker.
func checkMembers(all []members.Info) (found findings) {
	if len(all) == 0 {
		return nil
	}
	self := all[slices.IndexFunc(all, func(m members.Info) bool { return m.Self })]
	for _, m := range all {
		if !m.Self {
			found = append(found, compareMember(m, self)...)
		}
	}
	switch {
	case len(found) > 0:
		return found
	case len(all) == 1:
		return findings{clusterCheck.Warned("Start another with the same --database-url and sealing key.",
			"This broker is the only member, so none can take over from it.")}
	}
	return findings{clusterCheck.Passed("All %d brokers answer, and run nexusd %s.", len(all), self.Version)}
}

func compareMember(m, self members.Info) (found findings) {
	name := fmt.Sprintf("Broker %v at %s", m.ID, m.URL)
	if m.Version != self.Version {
		found = append(found, clusterCheck.Warned("Finish the upgrade, one broker at a time.",
			"%s runs nexusd %s, and this one %s.", name, m.Version, self.Version))
	}
	if m.State != cluster.Ready {
		return append(found, clusterCheck.Warned("Look again in a moment. If it stays so, its log says why.",
			"%s is %s.", name, m.State))
	}
	if !m.Answers {
		return append(found, clusterCheck.Failed("If it runs, let each broker reach the others' --peer-url. "+
			"If not, it is removed after --peer-silence.", "%s does not answer.", name))
	}
	if m.Report.Lag > maxLag {
		found = append(found, clusterCheck.Failed(`Run "nexusd doctor" on its machine.`,
			"%s has not reached the database for %s.", name, diag.Span(m.Report.Lag)))
	}
	if ahead := m.Report.Time.Sub(self.Report.Time); ahead.Abs() > diag.ClockTolerance {
		found = append(found, clusterCheck.Failed("On the machine whose clock is wrong, "+diag.SetClock+".",
			"%s has a clock that is %s this one's. Second factors and all that expires depend on it.", name,
			diag.Offset(ahead)))
	}
	return found
}

// checkCacheDisk is checkDisk for a member, whose data directory holds only copies.
func checkCacheDisk(dataDir string) diag.Finding {
	free, err := disk.FreeSpace(dataDir)
	if err == nil {
		err = disk.CheckWritable(dataDir)
	}
	switch {
	case err != nil:
		return notWritable(dataDir, err)
	case free < DiskMargin:
		return diskCheck.Warned("Free some space, or enlarge the disk.",
			"Only %s is free under %s, which holds plugins and their caches.", humanize.IBytes(free), dataDir)
	}
	return diskCheck.Passed("%s is free under %s.", humanize.IBytes(free), dataDir)
}
