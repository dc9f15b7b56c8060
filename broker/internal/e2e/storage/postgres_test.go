//go:build cluster

package storage

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"net/url"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/storetest"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func databaseVariables(db storetest.Database) []string {
	return []string{"NEXUS_DATABASE_URL=" + db.URL, "NEXUS_SEALING_KEY_FILE=" + db.KeyFile}
}

func newPeerURL() string { return fmt.Sprint("https://127.0.0.1:", testbed.FreePort()) }

func flagsOf(db storetest.Database) string {
	return fmt.Sprintf(" --database-url %q --sealing-key-file %q", db.URL, db.KeyFile)
}

// moveToPostgreSQL starts the broker on a new database, with an empty data directory.
func (d *archivedBroker) moveToPostgreSQL() storetest.Database {
	db := storetest.NewDatabase(d.T)
	d.Sh(withPassphrase + "nexusd backup there")
	check.Contains(d.T, d.Sh(withPassphrase+"nexusd restore there"+flagsOf(db)), "into the database")
	d.Sh(`mv "$NEXUS_DATA_DIR" single && cmp single/sealing.key ` + db.KeyFile)
	d.Env = append(append(d.Env, databaseVariables(db)...), "NEXUS_PEER_URL="+newPeerURL())
	d.StartBroker()
	return db
}

func TestFormat1ReachesPostgreSQLWholeAndSealed(t *testing.T) {
	t.Parallel()
	d := unpackArchive(t, 1)
	d.serveMocks()
	db := d.moveToPostgreSQL()
	d.Sh(`cmp single/tls/ca.pem "$NEXUS_DATA_DIR/tls/ca.pem" && ls "$NEXUS_DATA_DIR"/backups/format-1.backup`)
	d.useEveryRecord()

	dump := d.Sh(fmt.Sprintf("pg_dump %q", db.URL))
	holds := func(text string) bool {
		return strings.Contains(dump, text) || strings.Contains(dump, hex.EncodeToString([]byte(text)))
	}
	check.Equal(t, "the dump has the keys", holds("file/name/tls/ca.key"), true)
	secrets := []string{strings.TrimSpace(d.Sh("cat " + db.KeyFile)), "PRIVATE KEY", `"password"`, `"created_at"`}
	for _, secret := range append(secrets, d.secrets["token"], d.secrets["narrow token"]) {
		check.Equal(t, "the dump has "+secret, holds(secret), false)
	}
}

func TestABackupOfPostgreSQLReachesBadgerWhole(t *testing.T) {
	t.Parallel()
	d := unpackArchive(t, 1)
	d.serveMocks()
	d.Sh(`mkdir "$NEXUS_DATA_DIR/acme" && cd "$NEXUS_DATA_DIR/acme" && touch empty && ` +
		`head -c 1048576 /dev/urandom >even && head -c 1300000 /dev/urandom >odd`)
	db := d.moveToPostgreSQL()
	d.Env = slices.Clip(d.Env[:len(d.Env)-3])
	d.Sh(withPassphrase + "nexusd backup running")
	d.Process.Stop(syscall.SIGTERM)
	d.Sh(withPassphrase + "nexusd backup stopped --data-dir single" + flagsOf(db)) // the first directory is no bar
	d.Sh(`rm -rf "$NEXUS_DATA_DIR" && ` + withPassphrase + "nexusd restore running && " +
		withPassphrase + "nexusd restore stopped --data-dir second")
	// The sample also has a program that no plugin uses, which a broker deletes when it starts.
	d.Sh(`for f in tls acme; do diff -r single/$f second/$f && diff -r single/$f "$NEXUS_DATA_DIR/$f" || exit; done`)
	d.Sh(`diff -r second/plugins "$NEXUS_DATA_DIR/plugins"`)
	d.StartBroker()
	d.useEveryRecord()
}

func TestNoCommandStartsEmptyBesidePostgreSQL(t *testing.T) {
	t.Parallel()
	b := testbed.NewCluster(t, 1)[0]
	b.Stop()
	m := testbed.NewMachine(t, "NEXUS_BACKUP_PASSPHRASE="+backupPassphrase)
	used := flagsOf(storetest.Database{URL: b.Config.Cluster.DatabaseURL, KeyFile: b.Config.Cluster.SealingKeyFile})
	empty := storetest.NewDatabase(t)
	member, serve := " --data-dir "+b.Config.DataDir, "serve --listen 127.0.0.1:0"
	m.Sh("nexusd admin init && nexusd backup b")
	for command, cause := range map[string]string{
		serve + member:           "belongs to a member of a cluster",
		"admin init" + member:    "belongs to a member of a cluster",
		"admin recover" + member: "belongs to a member of a cluster",
		"backup c" + member:      "belongs to a member of a cluster",
		"restore b" + used:       "the database is not empty",

		serve + used + " --peer-url " + newPeerURL():                            "holds a single broker's data",
		serve + member + flagsOf(empty) + " --peer-url " + newPeerURL():         "has been in a cluster",
		"backup c" + flagsOf(empty):                                             "holds a single broker's data",
		"backup c" + member + flagsOf(empty):                                    "holds no broker's data",
		"restore b" + flagsOf(storetest.Database{URL: empty.URL, KeyFile: "b"}): "is not the backup's sealing key",
	} {
		check.Contains(t, m.ShFails("nexusd "+command), cause)
	}
	check.Equal(t, "a database in the member's directory", slices.Contains(namesIn(b.Config.DataDir), "db"), false)
	check.Contains(t, m.Sh("nexusd admin init"+member+used), b.Config.PublicURL)
}

func TestARemovedBrokerJoinsAgainWhenPostgreSQLIsBack(t *testing.T) {
	t.Parallel()
	other := testbed.NewCluster(t, 1)[0]
	address := must.Get(url.Parse(other.Config.Cluster.DatabaseURL))
	relay := testbed.NewRelayTo(t, address.Host)
	address.Host = must.Get(url.Parse(relay.URL)).Host
	address.User = url.UserPassword(address.User.Username(), "planted")
	db := storetest.Database{URL: address.String(), KeyFile: other.Config.Cluster.SealingKeyFile}
	m := testbed.NewMachine(t, databaseVariables(db)...)
	p, _ := m.Serve("--listen 127.0.0.1:0 --peer-url " + newPeerURL() + " --public-url " + other.Config.PublicURL)
	relay.Down.Store(true) // it hears of its removal on the connections that it has, and gets no new one
	direct := storetest.Database{URL: other.Config.Cluster.DatabaseURL, KeyFile: db.KeyFile}.Open(t)
	must.Do(store.Detached(direct)(func(tx store.Tx) error { return tx.Delete(store.TransientPrefix + "member/2") }))
	p.Find(t, `(cannot open the database).*joining the cluster again`)
	relay.Restore()
	p.Find(t, `(?s)(joining the cluster again).*broker is ready`)
	check.Contains(t, m.Sh("nexusd token list"), "everything")
	check.Lacks(t, p.Output.String(), "planted")
}

// block runs sql in a transaction, whose locks stay until release. await returns when another session waits for them.
func block(t *testing.T, db storetest.Database, sql string) (await, release func()) {
	conn := must.Get(pgx.Connect(t.Context(), db.URL))
	release = func() { must.Do(conn.Close(context.Background())) }
	t.Cleanup(release)
	must.Get(conn.Exec(t.Context(), "begin; "+sql))
	return func() {
		check.Eventually(t, "a session that waits", func() (waits bool) {
			const sql = `select exists (
				select from pg_locks where not granted and pg_backend_pid() = any (pg_blocking_pids(pid)))`
			must.Do(conn.QueryRow(t.Context(), sql).Scan(&waits))
			return waits
		})
	}, release
}

func TestARestoreIntoPostgreSQLThatIsKilledLeavesItEmpty(t *testing.T) {
	t.Parallel()
	db := storetest.NewDatabase(t)
	m := testbed.NewMachine(t, "NEXUS_BACKUP_PASSPHRASE="+backupPassphrase)
	m.Sh(`nexusd admin init && cd "$NEXUS_DATA_DIR" && mkdir acme && head -c 3000000 /dev/urandom >acme/first`)
	m.Sh("nexusd backup b")
	// With the tables there, the restore can be held up at a record that comes after the file.
	must.Do(store.Detached(db.Open(t))(func(tx store.Tx) error { return tx.Delete(store.FormatKey) }))
	must.Do(os.Remove(db.KeyFile))
	await, release := block(t, db, "insert into nexusd_records values ('format', '')")
	p := m.Start("nexusd restore b" + flagsOf(db))
	await()
	p.Stop(syscall.SIGKILL)
	release()
	check.Contains(t, m.ShFails("nexusd backup c --data-dir none"+flagsOf(db)), "holds no broker's data")
	m.Sh(
		"nexusd restore b" + flagsOf(db) + " && nexusd backup c" + flagsOf(db) + " && nexusd restore c --data-dir back",
	)
	m.Sh(`cmp back/acme/first "$NEXUS_DATA_DIR/acme/first"`)
}

func TestOfTwoBrokersThatStartOnOldDataInPostgreSQLOneMigrates(t *testing.T) {
	t.Parallel()
	d, db := unpackArchive(t, 1), storetest.NewDatabase(t)
	d.serveMocks()
	d.Sh(withPassphrase + "nexusd backup there && " + withPassphrase + "nexusd restore there" + flagsOf(db))
	d.Sh(`mv "$NEXUS_DATA_DIR" single`)
	d.Env = append(d.Env, databaseVariables(db)...)
	// Neither gets the lease until both have found the old format.
	lease := store.TransientPrefix + "lease/migration"
	direct := db.Open(t)
	must.Do(store.Detached(direct)(func(tx store.Tx) error {
		return errors.Join(store.SetJSON(tx, lease, 1000), store.SetJSON(tx, store.TransientPrefix+"member/1000",
			map[string]any{"id": 1000, "state": "starting", "format": store.Format(), "silence": time.Hour}))
	}))
	var brokers []*testbed.Process
	for _, dir := range []string{"a", "b"} {
		brokers = append(brokers, d.Start("nexusd serve --self-signed --listen 127.0.0.1:0 --data-dir "+dir+
			" --public-url https://127.0.0.1:1 --peer-url "+newPeerURL()))
	}
	for _, p := range brokers {
		p.Find(t, "(migrating the data)")
	}
	must.Do(store.Detached(direct)(func(tx store.Tx) error { return tx.Delete(store.TransientPrefix + "member/1000") }))
	for _, p := range brokers {
		p.Find(t, "(broker is ready)")
	}
	check.Equal(t, "backups", len(strings.Fields(d.Sh("find a b -name format-1.backup"))), 1)
	check.Equal(t, "the format", must.Get(store.StoredFormat(t.Context(), direct)), store.Format())
	check.Equal(t, "the users", d.Sh("nexusd user list --data-dir a"), d.Sh("nexusd user list --data-dir b"))
	d.Sh("cmp single/tls/ca.pem a/tls/ca.pem && cmp single/tls/ca.pem b/tls/ca.pem")
}
