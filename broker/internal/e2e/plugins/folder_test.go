package plugins

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/fixture"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// writeFolder writes the folder "alpha", whose launcher needs a second file that it reaches through a link.
func writeFolder(m *testbed.Machine, opts fixture.Options) {
	m.Sh("mkdir -p alpha/lib && ln -sfn lib alpha/current && echo do-not-copy > alpha/.env")
	m.WriteFile("alpha/lib/program", testbed.FixtureScript(opts, ""))
	m.WriteFile("alpha/run", "#!/bin/sh\nexec sh \"$(dirname \"$0\")/current/program\"\n")
	m.Sh("chmod +x alpha/run")
}

func TestAFolderIsInstalledUpgradedAndRestored(t *testing.T) {
	t.Parallel()
	m := testbed.NewMachine(t, "NEXUS_BACKUP_PASSPHRASE=a long passphrase")
	broker, _ := m.Serve("--listen 127.0.0.1:0")
	version := func() string { return m.Sh(`nexusd call alpha_do '{"do":"version"}'`) }
	copies := func() (count int) {
		for _, pattern := range []string{"plugins/*", "run/folders/*"} {
			count += len(must.Get(filepath.Glob(filepath.Join(m.DataDir, pattern))))
		}
		return count
	}
	writeFolder(m, testbed.Alpha)
	check.Contains(t, m.Sh("nexusd plugin install alpha"), "Installed alpha 1")
	check.Equal(t, "files with the hidden one's text", len(testbed.FilesContaining(m.DataDir, "do-not-copy")), 0)

	writeFolder(m, fixture.Options{Name: "alpha", Version: "2", Start: "fail"})
	check.Contains(t, m.ShFails("nexusd plugin install alpha"), "nothing was changed")
	check.Equal(t, "after a failed upgrade", version(), "1\n")
	check.Equal(t, "an archive and its folder", copies(), 2)

	writeFolder(m, fixture.Options{Name: "alpha", Version: "3"})
	m.Sh("cd alpha && nexusd plugin install . && cd .. && rm -r alpha && nexusd backup saved")
	check.Equal(t, "after an upgrade", version(), "3\n")

	// What has become of the unpacked folder does not outlast the broker.
	for _, program := range must.Get(filepath.Glob(m.DataDir + "/run/folders/*/lib/program")) {
		must.Do(os.Remove(program))
	}
	broker.Stop(syscall.SIGKILL)
	broker, _ = m.Serve("--listen 127.0.0.1:0")
	check.Equal(t, "after a crash", version(), "3\n")
	check.Equal(t, "those of the last version alone", copies(), 2)

	check.Equal(t, "exit status", broker.Stop(syscall.SIGTERM), 0)
	must.Do(os.RemoveAll(m.DataDir))
	m.Sh("nexusd restore saved")
	broker, _ = m.Serve("--listen 127.0.0.1:0")
	check.Equal(t, "after a restore", version(), "3\n")

	m.Sh(`chmod u+w "$NEXUS_DATA_DIR"/plugins/* && echo more | tee -a "$NEXUS_DATA_DIR"/plugins/*`)
	check.Contains(t, m.ShFails("nexusd plugin restart alpha"), "no longer has the SHA-256")
	m.Sh("nexusd plugin remove alpha")
	check.Equal(t, "after its removal", copies(), 0)

	m.Sh("mkdir bad")
	check.Contains(t, m.ShFails("nexusd plugin install bad"), "no launcher", "go build")
	m.Sh("touch bad/run")
	check.Contains(t, m.ShFails("nexusd plugin install bad"), "chmod +x run")
	m.Sh("chmod +x bad/run && ln -s ../saved bad/z")
	check.Contains(t, m.ShFails("nexusd plugin install bad"), "stay inside")
	check.Equal(t, "exit status", broker.Stop(syscall.SIGTERM), 0)
	check.Equal(t, "after the refusals", copies(), 0)
}
