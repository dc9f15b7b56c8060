package e2e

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
	"github.com/nexusd/nexusd/broker/internal/e2e/fixture"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
)

const (
	backupPassphrase = "planted pass phrase é"
	withPassphrase   = "env NEXUS_BACKUP_PASSPHRASE='" + backupPassphrase + "' "
)

func namesIn(dir string) (names []string) {
	for _, entry := range value(os.ReadDir(dir)) {
		names = append(names, entry.Name())
	}
	return names
}

func TestEverythingWorksAfterARestoreOfARunningBrokersBackup(t *testing.T) {
	t.Parallel()
	k := unpackKept(t, 1)
	k.serveModels()
	k.startBroker()
	k.sh("mkdir out")
	contains(t, k.sh(withPassphrase+"nexusd backup out/b"), "Backed up")
	out := filepath.Join(k.home(), "out")
	equal(t, "what it wrote", fmt.Sprint(namesIn(out), value(os.Stat(filepath.Join(out, "b"))).Mode()),
		"[b] -rw-------")
	equal(t, "its start", strings.HasPrefix(k.sh("head -n2 out/b"), "age-encryption.org/v1\n-> scrypt "), true)
	for _, name := range namesIn(k.dataDir) { // anything new must join the backup's folders, or this list
		equal(t, name+" is backed up, or need not be",
			slices.Contains(strings.Fields("db sealing.key tls acme plugins  backups cache run lock"), name), true)
	}

	// What happens after the backup is lost, but a client that has gone on refreshing keeps its grant.
	a, granted := decode[app](k.notes["app"]), decode[tokens](k.notes["app tokens"])
	a.client = k.as("")
	later := a.refresh(a.refresh(granted.Refresh, "client_secret", a.Secret).Refresh, "client_secret", a.Secret)
	lateToken := k.newToken("late")
	contains(t, k.refused(withPassphrase+"nexusd restore out/b"), "is not empty")
	k.broker.end(syscall.SIGKILL)
	lacks(t, k.broker.output.String(), backupPassphrase)
	k.sh(`rm -rf "$(readlink "$NEXUS_DATA_DIR/run/plugins")" "$NEXUS_DATA_DIR"`)

	contains(t, k.refused("env NEXUS_BACKUP_PASSPHRASE=another nexusd restore out/b"), "the passphrase is wrong",
		"nothing was written")
	k.sh(`head -c -1 out/b >cut && printf '\357\273\277%s\r\n' '` + backupPassphrase + `' >passphrase`)
	contains(t, k.refused("nexusd restore cut --passphrase-file passphrase"), "cut short")
	k.sh(`test ! -e "$NEXUS_DATA_DIR"`)
	contains(t, k.sh("nexusd restore out/b --passphrase-file passphrase --json"), `"data_format"`, `"files": 4`)

	k.startBroker()
	k.useEveryRecord()
	a.client = k.as("")
	equal(t, "a refresh token from after the backup",
		k.opens(a.refresh(later.Refresh, "client_secret", a.Secret).Access), true)
	equal(t, "a token from after it", k.opens(lateToken), false)
	contains(t, k.sh("nexusd audit --action backup"), "backup.create", "backup.restore")
}

func TestAStoppedBrokerIsBackedUpAndMistakesAreNamed(t *testing.T) {
	t.Parallel()
	w, m := newWorld(t), newMachine(t)
	for _, secret := range []string{apiToken, w.token, ""} {
		status := w.as(secret).do(http.MethodPost, broker.BackupPath, "").status
		equal(t, fmt.Sprint("over the network: ", status),
			status == http.StatusNotFound || status == http.StatusUnauthorized, true)
	}
	w.stop()
	m.sh("echo mine >taken")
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
		contains(t, m.refused(command), cause)
	}
	equal(t, "what is left", fmt.Sprint(namesIn(m.home()), m.sh("cat taken")), "[taken]mine\n")

	m.sh(withPassphrase + "nexusd backup - >b --data-dir " + w.config.DataDir)
	w.config.DataDir = t.TempDir()
	m.sh(withPassphrase + "nexusd restore b --data-dir " + w.config.DataDir)
	w.start()
	equal(t, "the token, over TLS with the old CA", w.opens(w.token), true)
	equal(t, "audited", len(w.audited("action=backup")), 2)
}

func TestAMissingOrWrongSealingKeyStopsEveryCommandAndStaysSo(t *testing.T) {
	t.Parallel()
	k := unpackKept(t, 1)
	k.sh(`cd "$NEXUS_DATA_DIR" && mv sealing.key ../right`)
	for _, command := range []string{"nexusd serve --listen 127.0.0.1:0", "nexusd admin recover"} {
		contains(t, k.refused(command), "needs its sealing key", "sealing.key")
	}
	k.sh(`cd "$NEXUS_DATA_DIR" && test ! -e sealing.key && tr A-Z B-ZA <../right | tee ../wrong >sealing.key`)
	contains(t, k.refused("nexusd serve --listen 127.0.0.1:0"), "is not this database's sealing key")
	k.sh(`cd "$NEXUS_DATA_DIR" && cmp sealing.key ../wrong && mv ../right sealing.key && nexusd admin recover`)
}

func TestAnUpgradeThatMigratesAPluginLeavesAWayBack(t *testing.T) {
	t.Parallel()
	m, format := newMachine(t), fmt.Sprint(store.Format())
	bundling := func(migrations int) []broker.Bundled {
		opts := fixture.Options{Name: "alpha", Migrations: migrations}
		path := filepath.Join(binDir, "fixture-plugin")
		return []broker.Bundled{
			{Manifest: fixture.New(opts).Manifest(), Path: path, Args: []string{path, encode(opts)}},
		}
	}
	w := newWorld(t, func(c *broker.Config) { c.Bundled = bundling(0) })
	restart := func(migrations int, wantValue, wantBackups string) {
		t.Helper()
		w.stop()
		w.config.Bundled = bundling(migrations)
		w.start()
		equal(t, "the value", w.call("alpha_do", `{"do":"get","args":["m/k"]}`).text(t), wantValue)
		equal(t, "the backups", m.sh("ls -A "+w.config.DataDir+"/backups 2>/dev/null | xargs"),
			strings.ReplaceAll(wantBackups, "N", format)+"\n")
	}
	w.call("alpha_do", `{"do":"apply","args":["put m/k v"]}`).text(t)
	restart(0, "v", "")
	restart(1, "v0", "format-N-alpha-0.backup")
	restart(1, "v0", "format-N-alpha-0.backup")
	w.log.await(t, "took a backup before migrating")

	// A disabled plugin migrates when it is enabled.
	w.manage(http.MethodPost, "/v1/plugins/alpha/disable", nil, nil)
	w.stop()
	w.config.Bundled = bundling(2)
	w.start()
	upgraded := w.config.DataDir
	equal(t, "while it is disabled", len(namesIn(upgraded+"/backups")), 1)
	w.manage(http.MethodPost, "/v1/plugins/alpha/enable", nil, nil)
	restart(2, "v01", "format-N-alpha-0.backup format-N-alpha-1.backup")

	w.config.DataDir = t.TempDir()
	m.sh(fmt.Sprintf("nexusd restore %s/backups/format-%s-alpha-0.backup --passphrase-file %[1]s/sealing.key "+
		"--data-dir %[3]s", upgraded, format, w.config.DataDir))
	restart(0, "v", "")

	// With no backup there is no migration.
	w.stop()
	m.sh("touch " + w.config.DataDir + "/backups")
	w.config.Bundled = bundling(1)
	_, err := broker.New(w.config)
	contains(t, fmt.Sprint(err), "its backup failed, so nothing was changed")
}
