package storage

import (
	"bufio"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/platform/store/badger"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// smallDisk mounts a tmpfs in a mount namespace of its own, and returns a path that leads into it from outside.
func smallDisk(t *testing.T, size string) string {
	dir := t.TempDir()
	failures := &check.Transcript{}
	// Root needs no user namespace, and in a container may get none.
	for _, flags := range []string{"--mount", "--mount --user --map-root-user"} {
		holder := exec.Command("unshare", append(strings.Fields(flags), "sh", "-c",
			`mount -t tmpfs -o "size=$1" tmpfs "$0" && echo mounted && exec cat`, dir, size)...)
		holder.Stderr = failures
		lifeline := must.Get(holder.StdinPipe())
		output := must.Get(holder.StdoutPipe())
		if err := holder.Start(); err != nil {
			t.Fatalf("this test needs Linux and util-linux's unshare: %v", err)
		}
		t.Cleanup(func() {
			_ = lifeline.Close()
			_ = holder.Wait()
		})
		line, _ := bufio.NewReader(output).ReadString('\n')
		if line == "mounted\n" {
			return fmt.Sprintf("/proc/%d/root%s", holder.Process.Pid, dir)
		}
	}
	t.Fatalf("this test needs root, or user namespaces that may mount (on Ubuntu: sysctl "+
		"kernel.apparmor_restrict_unprivileged_userns=0):\n%s", failures)
	return ""
}

// leaveFree plays another program, whose file takes all but this much of the data directory's disk.
func leaveFree(m *testbed.Machine, free func(badger.Space) int64) {
	file := must.Get(os.OpenFile(filepath.Join(m.DataDir, "..", "filler"), os.O_WRONLY|os.O_CREATE, 0o600))
	defer file.Close()
	for {
		space := must.Get(badger.MeasureSpace(m.DataDir))
		size := must.Get(file.Stat()).Size()
		more := space.Free - free(space)
		if more <= 0 {
			must.Do(file.Truncate(max(size+more, 0)))
			return
		}
		if _, err := file.WriteAt(make([]byte, min(more, 4<<20)), size); !errors.Is(err, syscall.ENOSPC) {
			must.Do(err)
		}
	}
}

func nearlyFull(space badger.Space) int64 { return space.Threshold - 3<<20 }

func newDaemonOnSmallDisk(t *testing.T) *testbed.Daemon {
	testbed.NeedsOneBroker(t, "it fills badger's disk")
	dataDir := filepath.Join(smallDisk(t, "112m"), "data")
	d := &testbed.Daemon{Machine: testbed.NewMachine(t, "NEXUS_DATA_DIR="+dataDir), T: t}
	d.DataDir = dataDir
	d.StartBroker()
	d.Token = d.NewToken("everything")
	return d
}

func TestAnInstalledFolderStartsAgainOnANearlyFullDisk(t *testing.T) {
	t.Parallel()
	d := newDaemonOnSmallDisk(t)
	d.Sh("mkdir alpha && head -c 2000000 /dev/zero > alpha/library")
	d.WriteFile("alpha/run", testbed.FixtureScript(testbed.Alpha, ""))
	d.Sh("chmod +x alpha/run && nexusd plugin install alpha")
	for _, free := range []func(badger.Space) int64{
		nearlyFull, func(space badger.Space) int64 { return space.Least + 12<<20 },
	} {
		leaveFree(d.Machine, free)
		d.CrashAndRestart()
		check.Equal(t, "its answer", d.Call("alpha_do", `{"do":"version"}`).Text(t), "1")
	}

	// A new folder gets none of the reserve, even if its archive fits.
	leaveFree(d.Machine, func(space badger.Space) int64 { return space.Threshold + 12<<20 })
	d.Sh("head -c 8000000 /dev/zero > alpha/library")
	check.Contains(t, d.ShFails("nexusd plugin install alpha"), "did not start", "nearly full")
}

func TestANearlyFullDiskRefusesNewDataWhileCallsGoOn(t *testing.T) {
	t.Parallel()
	d := newDaemonOnSmallDisk(t)
	ad := d.NewAgentDock("dock", "--trust")
	spare := d.NewToken("spare")
	web := d.SignInOwner()
	app := d.NewOAuthClient("app")
	granted := web.Grant(app)
	large := `"content":` + must.Encode(strings.Repeat(strings.Repeat("-", 1023)+"\n", 900))
	for i := range 6 {
		d.RecallEdit("create", fmt.Sprintf("recall/bulk/%d.md", i), large).Text(t)
	}
	d.RecallEdit("create", testbed.Journal, `"content":"Before."`).Text(t)
	calls := func() {
		t.Helper()
		ad.Client = d.WithToken(ad.Token)
		ad.Connect()
		check.Contains(t, d.Call("echo", `{"node_id":"dock","say":"hello"}`).Text(t), "hello")
		check.Contains(t, d.RecallRead(testbed.Journal), "Before.")
	}

	leaveFree(d.Machine, nearlyFull)
	calls() // the node's tools cannot be saved
	for _, command := range []string{
		"nexusd token create new", "nexusd pair", "nexusd plugin install " + testbed.FixturePlugin(),
		withPassphrase + "nexusd backup " + d.DataDir + "/../b",
	} {
		check.Contains(t, d.ShFails(command), "DISK_FULL", "nearly full", "is free")
	}
	d.RecallEdit("create", "recall/new.md", `"content":"x"`).Fails(t, "DISK_FULL")
	d.Call("private_note_manage", `{"action":"write","confirmed":true,"title":"t","content":"x"}`).Fails(t, "DISK_FULL")
	d.Callback(ad.Client, "POST /v1/recall", `{"content":"An idea."}`, http.StatusInsufficientStorage, "DISK_FULL")
	check.Contains(t,
		d.WithToken("").Do(http.MethodPost, "/oauth/register", `{"redirect_uris":["`+testbed.RedirectURI+`"]}`).Body,
		"DISK_FULL")
	check.Equal(t, "a sign-in", d.NewWebClient().SignIn(testbed.OwnerPassword).Status, http.StatusSeeOther)
	check.Equal(t, "a refresh", d.Accepts(app.Refresh(granted.Refresh).Access), true)
	d.Sh("nexusd token revoke spare && nexusd node disable dock && nexusd node enable dock && nexusd plugin " +
		"disable evolution")
	check.Equal(t, "a revoked token", d.Accepts(spare), false)
	check.Contains(t, d.Sh("nexusd audit"), "token.revoke", "echo")
	d.Process.Output.Await(t, "the disk is nearly full")

	// It starts like this too, and what is deleted then frees space again.
	d.CrashAndRestart()
	calls()
	d.RecallEdit("create", "recall/new.md", `"content":"x"`).Fails(t, "DISK_FULL")
	d.RecallEdit("delete", "recall/bulk", `"dry_run":false`).Text(t)
	d.Sh("nexusd recall purge --yes recall/bulk")
	check.Eventually(t, "free space, with the other program's file still there", func() bool {
		return d.RecallEdit("create", "recall/new.md", `"content":"x"`).Succeeded()
	})
	check.Contains(t, d.RecallRead(testbed.Journal), "Before.")
}

func TestAWhollyFullDiskKillsNothingAndLosesNothing(t *testing.T) {
	t.Parallel()
	d := newDaemonOnSmallDisk(t)
	ad := d.NewAgentDock("dock", "")
	d.RecallEdit("create", testbed.Journal, `"content":"Before."`).Text(t)
	d.Sh("nexusd audit") // no write is under way when the last byte goes
	none := func(badger.Space) int64 { return 0 }
	plenty := func(badger.Space) int64 { return 1 << 30 }

	leaveFree(d.Machine, none)
	ad.Connect()
	d.Call("echo", `{"node_id":"dock"}`).Text(t)
	d.RecallEdit("append", testbed.Journal, `"append":"Never."`).Fails(t, "DISK_FULL")
	check.Contains(t, d.ShFails("nexusd token revoke everything"), "DISK_FULL")
	check.Contains(t, d.Sh(withPassphrase+"nexusd backup elsewhere"), "Backed up")
	leaveFree(d.Machine, plenty)
	d.RecallEdit("append", testbed.Journal, `"append":"After."`).Text(t)
	check.Contains(t, d.Sh("nexusd audit"), "echo", "backup.create") // they had waited in memory

	leaveFree(d.Machine, none)
	check.Equal(t, "the status of a stop", d.Process.Stop(syscall.SIGTERM), 0)
	check.Contains(t, d.ShFails("nexusd serve --listen 127.0.0.1:0"), "cannot open the database", "0 B is free")
	leaveFree(d.Machine, plenty)
	d.StartBroker()
	check.Equal(t, "the journal", strings.Join(strings.Fields(d.RecallRead(testbed.Journal)), " "), "Before. After.")
}

func TestTheOwnerHearsOfADiskThatIsTooFullToStoreTheNotice(t *testing.T) {
	t.Parallel()
	d := newDaemonOnSmallDisk(t)
	hook := mock.NewReceiver(t)
	d.Sh("nexusd notify add ops --event disk.low --webhook " + hook.URL)
	hook.Await(`"level":"low"`)
	leaveFree(d.Machine, nearlyFull)
	hook.Await("new data is refused")
}
