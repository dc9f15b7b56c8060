package storage

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/fixture"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

const (
	backupPassphrase = "planted pass phrase é"
	withPassphrase   = "env NEXUS_BACKUP_PASSPHRASE='" + backupPassphrase + "' "
)

func namesIn(dir string) (names []string) {
	for _, entry := range must.Get(os.ReadDir(dir)) {
		names = append(names, entry.Name())
	}
	return names
}

func TestEverythingWorksAfterARestoreOfARunningBrokersBackup(t *testing.T) {
	t.Parallel()
	d := unpackArchive(t, 1)
	d.serveMocks()
	d.StartBroker()
	d.Sh("mkdir out")
	check.Contains(t, d.Sh(withPassphrase+"nexusd backup out/b"), "Backed up")
	out := filepath.Join(d.Home(), "out")
	check.Equal(t, "what it wrote", fmt.Sprint(namesIn(out), must.Get(os.Stat(filepath.Join(out, "b"))).Mode()),
		"[b] -rw-------")
	check.Equal(t, "its start", strings.HasPrefix(d.Sh("head -n2 out/b"), "age-encryption.org/v1\n-> scrypt "), true)
	for _, name := range namesIn(d.DataDir) { // anything new must join the backup's folders, or this list
		known := strings.Fields("db sealing.key tls acme plugins  backups cache run lock commands.json")
		check.Equal(t, name+" is backed up, or need not be", slices.Contains(known, name), true)
	}

	// What happens after the backup is lost, but a client that has gone on refreshing keeps its grant.
	app := must.Decode[testbed.OAuthClient](d.secrets["app"])
	granted := must.Decode[testbed.Tokens](d.secrets["app tokens"])
	app.Client = d.WithToken("")
	later := app.Refresh(app.Refresh(granted.Refresh, "client_secret", app.Secret).Refresh, "client_secret", app.Secret)
	lateToken := d.NewToken("late")
	check.Contains(t, d.ShFails(withPassphrase+"nexusd restore out/b"), "is not empty")
	d.Process.Stop(syscall.SIGKILL)
	check.Lacks(t, d.Process.Output.String(), backupPassphrase)
	d.Sh(`rm -rf "$(readlink "$NEXUS_DATA_DIR/run/plugins")" "$NEXUS_DATA_DIR"`)

	check.Contains(t, d.ShFails("env NEXUS_BACKUP_PASSPHRASE=another nexusd restore out/b"), "the passphrase is wrong",
		"nothing was written")
	d.Sh(`head -c -1 out/b >cut && printf '\357\273\277%s\r\n' '` + backupPassphrase + `' >passphrase`)
	check.Contains(t, d.ShFails("nexusd restore cut --passphrase-file passphrase"), "cut short")
	d.Sh(`test ! -e "$NEXUS_DATA_DIR"`)
	check.Contains(t, d.Sh("nexusd restore out/b --passphrase-file passphrase --json"), `"data_format"`, `"files": 4`)

	d.StartBroker()
	d.useEveryRecord()
	app.Client = d.WithToken("")
	check.Equal(t, "a refresh token from after the backup",
		d.Accepts(app.Refresh(later.Refresh, "client_secret", app.Secret).Access), true)
	check.Equal(t, "a token from after it", d.Accepts(lateToken), false)
	check.Contains(t, d.Sh("nexusd audit --action backup"), "backup.create", "backup.restore")
}

func TestAStoppedBrokerIsBackedUpAndMistakesAreNamed(t *testing.T) {
	testbed.NeedsOneBroker(t, "it backs up and restores a single broker's data directory")
	t.Parallel()
	b := testbed.NewBroker(t)
	m := testbed.NewMachine(t)
	for _, secret := range []string{testbed.APIToken, b.Token, ""} {
		status := b.WithToken(secret).Do(http.MethodPost, broker.BackupPath, "").Status
		check.Equal(t, fmt.Sprint("over the network: ", status),
			status == http.StatusNotFound || status == http.StatusUnauthorized, true)
	}
	b.Stop()
	m.Sh("echo mine >taken")
	for command, cause := range map[string]string{
		"nexusd backup b": "set NEXUS_BACKUP_PASSPHRASE",
		"env NEXUS_BACKUP_PASSPHRASE=short nexusd backup b": "at least 10 characters",
		"nexusd backup b --passphrase-file /dev/null":       "not an empty one",
		"nexusd backup taken":                               "never overwrites",
		"nexusd backup absent/b":                            "absent is not a folder",
		withPassphrase + "nexusd backup b":                  "no broker has used",
		withPassphrase + "nexusd restore taken":             "not a backup",
		withPassphrase + "nexusd restore .":                 "not a regular file",
	} {
		check.Contains(t, m.ShFails(command), cause)
	}
	check.Equal(t, "what is left", fmt.Sprint(namesIn(m.Home()), m.Sh("cat taken")), "[taken]mine\n")

	m.Sh(withPassphrase + "nexusd backup - >b --data-dir " + b.Config.DataDir)
	b.Config.DataDir = t.TempDir()
	m.Sh(withPassphrase + "nexusd restore b --data-dir " + b.Config.DataDir)
	b.Start()
	check.Equal(t, "the token, over TLS with the old CA", b.Accepts(b.Token), true)
	check.Equal(t, "audited", len(b.AuditRecords("action=backup")), 2)
}

func TestAMissingOrWrongSealingKeyStopsEveryCommandAndStaysSo(t *testing.T) {
	t.Parallel()
	d := unpackArchive(t, 1)
	d.Sh(`cd "$NEXUS_DATA_DIR" && mv sealing.key ../right`)
	for _, command := range []string{"nexusd serve --listen 127.0.0.1:0", "nexusd admin recover"} {
		check.Contains(t, d.ShFails(command), "needs its sealing key", "sealing.key")
	}
	d.Sh(`cd "$NEXUS_DATA_DIR" && test ! -e sealing.key && tr A-Z B-ZA <../right | tee ../wrong >sealing.key`)
	check.Contains(t, d.ShFails("nexusd serve --listen 127.0.0.1:0"), "is not this database's sealing key")
	d.Sh(`cd "$NEXUS_DATA_DIR" && cmp sealing.key ../wrong && mv ../right sealing.key && nexusd admin recover`)
}

func TestAnUpgradeThatMigratesAPluginLeavesAWayBack(t *testing.T) {
	testbed.NeedsOneBroker(t, "it goes back to a single broker's earlier data directory")
	t.Parallel()
	m := testbed.NewMachine(t)
	format := fmt.Sprint(store.Format())
	bundling := func(migrations int) []broker.Bundled {
		opts := fixture.Options{Name: "alpha", Migrations: migrations}
		path := testbed.FixturePlugin()
		return []broker.Bundled{
			{Manifest: fixture.New(opts).Manifest(), Path: path, Args: []string{path, must.Encode(opts)}},
		}
	}
	b := testbed.NewBroker(t, func(c *broker.Config) { c.Bundled = bundling(0) })
	restart := func(migrations int, wantValue, wantBackups string) {
		t.Helper()
		b.Stop()
		b.Config.Bundled = bundling(migrations)
		b.Start()
		check.Equal(t, "the value", b.Call("alpha_do", `{"do":"get","args":["m/k"]}`).Text(t), wantValue)
		check.Equal(t, "the backups", m.Sh("ls -A "+b.Config.DataDir+"/backups 2>/dev/null | xargs"),
			strings.ReplaceAll(wantBackups, "N", format)+"\n")
	}
	b.Call("alpha_do", `{"do":"apply","args":["put m/k v"]}`).Text(t)
	restart(0, "v", "")
	restart(1, "v0", "format-N-alpha-0.backup")
	restart(1, "v0", "format-N-alpha-0.backup")
	b.Log.Await(t, "took a backup before migrating")

	// A disabled plugin migrates when it is enabled.
	b.Manage(http.MethodPost, "/v1/plugins/alpha/disable", nil, nil)
	b.Stop()
	b.Config.Bundled = bundling(2)
	b.Start()
	upgraded := b.Config.DataDir
	check.Equal(t, "while it is disabled", len(namesIn(upgraded+"/backups")), 1)
	b.Manage(http.MethodPost, "/v1/plugins/alpha/enable", nil, nil)
	restart(2, "v01", "format-N-alpha-0.backup format-N-alpha-1.backup")

	b.Config.DataDir = t.TempDir()
	m.Sh(fmt.Sprintf("nexusd restore %s/backups/format-%s-alpha-0.backup --passphrase-file %[1]s/sealing.key "+
		"--data-dir %[3]s", upgraded, format, b.Config.DataDir))
	restart(0, "v", "")

	// With no backup there is no migration.
	b.Stop()
	m.Sh("touch " + b.Config.DataDir + "/backups")
	b.Config.Bundled = bundling(1)
	_, err := broker.New(b.Config)
	check.Contains(t, fmt.Sprint(err), "its backup failed, so nothing was changed")
}
