package e2e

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
)

// smallDisk mounts a tmpfs in a mount namespace of its own, and returns a path that leads into it from outside.
func smallDisk(t *testing.T, size string) string {
	dir, failures := t.TempDir(), &transcript{}
	// Root needs no user namespace, and in a container may get none.
	for _, flags := range []string{"--mount", "--mount --user --map-root-user"} {
		holder := exec.Command("unshare", append(strings.Fields(flags), "sh", "-c",
			`mount -t tmpfs -o "size=$1" tmpfs "$0" && echo mounted && exec cat`, dir, size)...)
		holder.Stderr = failures
		lifeline, output := value(holder.StdinPipe()), value(holder.StdoutPipe())
		if err := holder.Start(); err != nil {
			t.Fatalf("this test needs Linux and util-linux's unshare: %v", err)
		}
		t.Cleanup(func() { _, _ = lifeline.Close(), holder.Wait() })
		if line, _ := bufio.NewReader(output).ReadString('\n'); line == "mounted\n" {
			return fmt.Sprintf("/proc/%d/root%s", holder.Process.Pid, dir)
		}
	}
	t.Fatalf("this test needs root, or user namespaces that may mount (on Ubuntu: sysctl "+
		"kernel.apparmor_restrict_unprivileged_userns=0):\n%s", failures)
	return ""
}

// leaveFree plays another program, whose file takes all but this much of the data directory's disk.
func (m *machine) leaveFree(free func(badger.Space) int64) {
	file := value(os.OpenFile(filepath.Join(m.dataDir, "..", "filler"), os.O_WRONLY|os.O_CREATE, 0o600))
	defer file.Close()
	for {
		space, size := value(badger.MeasureSpace(m.dataDir)), value(file.Stat()).Size()
		more := space.Free - free(space)
		if more <= 0 {
			must(file.Truncate(max(size+more, 0)))
			return
		}
		if _, err := file.WriteAt(make([]byte, min(more, 4<<20)), size); !errors.Is(err, syscall.ENOSPC) {
			must(err)
		}
	}
}

func nearlyFull(space badger.Space) int64 { return space.Threshold - 3<<20 }

func newHubOnASmallDisk(t *testing.T) *hub {
	dataDir := filepath.Join(smallDisk(t, "112m"), "data")
	h := &hub{machine: newMachine(t, "NEXUS_DATA_DIR="+dataDir), t: t}
	h.dataDir = dataDir
	h.startBroker()
	h.token = h.newToken("everything")
	return h
}

func TestANearlyFullDiskRefusesNewDataWhileCallsGoOn(t *testing.T) {
	t.Parallel()
	h := newHubOnASmallDisk(t)
	dock, spare := h.newDock("dock", "--trust"), h.newToken("spare")
	h.sh("echo " + ownerPassword + " | nexusd admin init --password-stdin")
	v, a := h.newVisitor(), h.newApp("app")
	v.signIn(ownerPassword)
	granted := v.grant(a)
	large := `"content":` + encode(strings.Repeat(strings.Repeat("-", 1023)+"\n", 900))
	for i := range 6 {
		h.recallEdit("create", fmt.Sprintf("recall/bulk/%d.md", i), large).text(t)
	}
	h.recallEdit("create", journal, `"content":"Before."`).text(t)
	calls := func() {
		t.Helper()
		dock.client = h.as(dock.token)
		dock.connect()
		contains(t, h.call("echo", `{"node_id":"dock","say":"hello"}`).text(t), "hello")
		contains(t, h.recallRead(journal), "Before.")
	}

	h.leaveFree(nearlyFull)
	calls() // the node's tools cannot be saved
	for _, command := range []string{
		"nexusd token create new", "nexusd pair", "nexusd plugin install " + binDir + "/fixture-plugin",
		withPassphrase + "nexusd backup " + h.dataDir + "/../b",
	} {
		contains(t, h.refused(command), "DISK_FULL", "nearly full", "is free")
	}
	h.recallEdit("create", "recall/new.md", `"content":"x"`).fails(t, "DISK_FULL")
	h.call("private_note_manage", `{"action":"write","confirmed":true,"title":"t","content":"x"}`).fails(t, "DISK_FULL")
	h.callBack(dock.client, "POST /v1/recall", `{"content":"An idea."}`, http.StatusInsufficientStorage, "DISK_FULL")
	contains(t, h.as("").do(http.MethodPost, "/oauth/register", `{"redirect_uris":["`+redirectURI+`"]}`).body,
		"DISK_FULL")
	equal(t, "a sign-in", h.newVisitor().signIn(ownerPassword).status, http.StatusSeeOther)
	equal(t, "a refresh", h.opens(a.refresh(granted.Refresh).Access), true)
	h.sh("nexusd token revoke spare && nexusd node disable dock && nexusd node enable dock && nexusd plugin " +
		"disable evolution")
	equal(t, "a revoked token", h.opens(spare), false)
	contains(t, h.sh("nexusd audit"), "token.revoke", "echo")
	h.broker.output.await(t, "the disk is nearly full")

	// It starts like this too, and what is deleted then gives room again.
	h.crashBroker()
	calls()
	h.recallEdit("create", "recall/new.md", `"content":"x"`).fails(t, "DISK_FULL")
	h.recallEdit("delete", "recall/bulk", `"dry_run":false`).text(t)
	h.sh("nexusd recall purge --yes recall/bulk")
	eventually(t, "room, with the other program's file still there", func() bool {
		return h.recallEdit("create", "recall/new.md", `"content":"x"`).succeeded()
	})
	contains(t, h.recallRead(journal), "Before.")
}

func TestAWhollyFullDiskKillsNothingAndLosesNothing(t *testing.T) {
	t.Parallel()
	h := newHubOnASmallDisk(t)
	dock := h.newDock("dock", "")
	h.recallEdit("create", journal, `"content":"Before."`).text(t)
	h.sh("nexusd audit") // no write is under way when the last byte goes
	none, plenty := func(badger.Space) int64 { return 0 }, func(badger.Space) int64 { return 1 << 30 }

	h.leaveFree(none)
	dock.connect()
	h.call("echo", `{"node_id":"dock"}`).text(t)
	h.recallEdit("append", journal, `"append":"Never."`).fails(t, "DISK_FULL")
	contains(t, h.refused("nexusd token revoke everything"), "DISK_FULL")
	contains(t, h.sh(withPassphrase+"nexusd backup elsewhere"), "Backed up")
	h.leaveFree(plenty)
	h.recallEdit("append", journal, `"append":"After."`).text(t)
	contains(t, h.sh("nexusd audit"), "echo", "backup.create") // they had waited in memory

	h.leaveFree(none)
	equal(t, "the status of a stop", h.broker.end(syscall.SIGTERM), 0)
	contains(t, h.refused("nexusd serve --listen 127.0.0.1:0"), "cannot open the database", "0 B is free")
	h.leaveFree(plenty)
	h.startBroker()
	equal(t, "the journal", strings.Join(strings.Fields(h.recallRead(journal)), " "), "Before. After.")
}
