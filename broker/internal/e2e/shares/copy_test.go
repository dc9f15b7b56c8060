package shares

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/cli/filecopy"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/wire"
)

// startNode starts an agentlink with these flags, and makes a folder of its name.
func startNode(d *testbed.Daemon, name, flags string) *testbed.Process {
	if _, err := os.Stat(filepath.Join(d.Home(), name)); err != nil {
		d.Sh("mkdir " + name)
		d.Pair(name + " --state-dir state-" + name)
	}
	node := d.Start("agentlink run --state-dir state-" + name + " " + flags)
	check.Eventually(d.T, name, func() bool { return d.Call("list_dir", `{"node_id":"`+name+`"}`).Succeeded() })
	return node
}

func copied(d *testbed.Daemon, arguments string) filecopy.Result {
	d.T.Helper()
	return must.Decode[filecopy.Result](d.Sh("nexusd cp --json " + arguments))
}

// describe lists a folder's content with permissions, times and sums.
func describe(d *testbed.Daemon, dir string) string {
	return d.Sh("cd " + dir + ` && find . -printf '%p %y %m %Ts\n' -type f -exec cksum {} \; | sort`)
}

func TestCopyingFiles(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.Sh("mkdir docs here && echo read > docs/r.txt && : > empty")
	d.WriteFile("a b:é.bin", string(testbed.RandomBytes(1<<20+1)))
	d.Sh("chmod 751 a*.bin && touch -d @1000000000 a*.bin")
	startNode(d, "nas", "--share docs --share-write nas")
	startNode(d, "pi", "--share-write pi")
	startNode(d, "reader", "--share reader")
	same := func(path string) {
		t.Helper()
		check.Equal(t, path, d.Sh(fmt.Sprintf("cmp a*.bin %s && stat -c '%%a %%Y' %[1]s", path)), "751 1000000000\n")
	}

	check.Equal(t, "the output", d.Sh("nexusd cp ./a*.bin nas: 2>&1"),
		"Copied 1.0 MiB to nas:"+d.Home()+"/nas/a b:é.bin\n")
	d.Sh("nexusd cp ./a*.bin nas:new/ && nexusd cp ./a*.bin nas:new/renamed && nexusd cp empty nas:new")
	same("nas/new/a*.bin")
	same("nas/new/renamed")
	between := copied(d, "nas:~/nas/new/renamed pi:")
	same("pi/renamed")
	down := copied(d, "pi:renamed here")
	same("here/renamed")
	check.Equal(t, "the results", fmt.Sprint(between.Target, down.Target, down.Size, down.SHA256),
		fmt.Sprint("pi:"+d.Home()+"/pi/renamed", d.Home()+"/here/renamed", 1<<20+1, d.Sh("sha256sum a*.bin")[:64]))
	d.Sh("nexusd cp empty nas:back && nexusd cp nas:back here && cmp empty here/back")
	d.Sh("nexusd cp nas:r.txt here/other && nexusd cp nas:~/nas/new/empty here/ && cmp empty here/empty")
	check.Equal(t, "snapshots that are left", d.Sh("find state-*/published -type f"), "")

	for arguments, problem := range map[string]string{
		"empty nas:new/renamed": "add --overwrite", "nas:r.txt here/renamed": "add --overwrite",
		"nas:r.txt pi:renamed": "add --overwrite", "docs nas:": "add -r", "nas: here": "add -r", "nas: pi:": "add -r",
		"empty here": "both paths are local", "missing nas:": "no such file", "nas:missing here": "no such file",
		"nas:r.txt missing/": "not a folder", "nas:r.txt missing/x": "no such file", "a*.bin nas:": "write ./a b:",
		"empty reader:": "--share-write", "empty nas:~/docs": "for reading only",
		"empty nas:../x": "outside the shared", "empty nas:.profile": "never written",
		"--overwrite nas:r.txt /dev/null": "not a regular file",
	} {
		check.Contains(t, d.ShFails("nexusd cp "+arguments), problem)
	}
	check.Contains(t, d.ShFails(`nexusd cp "nas:$(printf 'caf\351')" pi:`), "give the copy a name")
	for _, arguments := range []string{"docs/r.txt nas:new/renamed", "nas:r.txt pi:renamed", "nas:r.txt here/renamed"} {
		d.Sh("nexusd cp --overwrite " + arguments)
	}
	check.Equal(t, "the replaced", d.Sh("cat nas/new/renamed pi/renamed here/renamed"), "read\nread\nread\n")
	check.Equal(t, "parts that are left", d.Sh("find . -name '.*-part-*'"), "")
}

func TestCopyingFolders(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.Sh("mkdir -p site/empty site/a/b && echo 1 > site/a/b/one && echo 2 > site/run && chmod 750 site/run site/a && " +
		"find site -exec touch -d @1000000000 {} +")
	want := describe(d, "site")
	d.Sh("echo key > site/.env && ln -s /etc site/link && touch -d @1000000000 site")
	startNode(d, "nas", "--share-write nas")
	startNode(d, "pi", "--share-write pi")

	check.Contains(t, d.Sh("nexusd cp -r site/ nas:"),
		"Copied 2 files (4 B) to nas:", "Left out .env: hidden", "Left out link: it is a link")
	check.Equal(t, "the upload", describe(d, "nas/site"), want)
	d.Sh("cd nas/site && touch .git && ln -s run link && mkfifo pipe && touch -d @1000000000 .")
	for arguments, dir := range map[string]string{"nas:site pi:copy": "pi/copy", "nas:site back": "back"} {
		result := copied(d, "-r "+arguments)
		check.Equal(t, arguments, describe(d, dir), want)
		slices.SortFunc(result.LeftOut.Entries, func(a, b wire.Omission) int { return cmp.Compare(a.Path, b.Path) })
		check.Equal(t, arguments, fmt.Sprint(result.Folder, result.Files, result.LeftOut),
			"true 2 {1 [{link it is a link, and links are not copied} "+
				"{pipe it is neither a regular file nor a folder}] 0}")
	}

	d.Sh("echo new > site/run && echo mine > nas/site/a/mine && echo mine > back/a/own")
	check.Contains(t, d.ShFails("nexusd cp -r site nas:"), "add --overwrite")
	check.Contains(t, d.ShFails("nexusd cp -r nas:site/. back"), "add --overwrite")
	d.Sh("nexusd cp -r --overwrite site nas: && nexusd cp -r --overwrite nas:site/. back")
	check.Equal(t, "the merged", d.Sh("cat back/run back/a/mine back/a/own back/a/b/one"), "new\nmine\nmine\n1\n")
	d.Sh("nexusd cp -r pi: back && cmp pi/copy/run back/pi/copy/run")
	check.Equal(t, "parts that are left", d.Sh("find . -name '.*-part-*'"), "")
}

func TestCopyingFromAnAgentDock(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.PairAgentDock(must.Decode[admin.Pairing](d.Sh("nexusd pair --json")).Code, "studio").Connect()
	d.Sh("nexusd cp studio:1000 . && : > usual")
	check.Equal(t, "the file", content(d.Home(), "1000"), string(testbed.RandomBytes(1000)))
	check.Equal(t, "its mode", d.Sh("stat -c %a 1000"), d.Sh("stat -c %a usual"))
}

func TestALongCopyBetweenNodesIsFollowedOrCancelled(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	startNode(d, "nas", "--share-write nas")
	studio := d.PairAgentDock(must.Decode[admin.Pairing](d.Sh("nexusd pair --json")).Code, "studio")
	g := mock.NewGate()
	studio.Operations["artifact.read"] = testbed.Gated(g, studio.ReadFile)
	studio.Connect()

	// Progress is first shown when the copy has its handle.
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	opts := filecopy.Options{
		Client: &api.Client{DataDir: d.DataDir}, Progress: func(string, int64, int64) { interrupt() },
	}
	_, err := filecopy.Copy(ctx, opts, "studio:10", "nas:")
	check.Contains(t, err.Error(), "cancelled")
	check.Contains(t, d.Sh("nexusd job list --all"), "cancelled")

	release := sync.OnceFunc(g.Release)
	opts.Progress = func(string, int64, int64) { release() }
	result := must.Get(filecopy.Copy(t.Context(), opts, "studio:1000", "nas:"))
	check.Equal(t, "the copy", content(result.Path), string(testbed.RandomBytes(1000)))
	check.Equal(t, "the share", d.Sh("ls nas"), "1000\n")
}

func TestNoRoomLeavesTheOldFile(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	const small = "ulimit -f 100; exec "
	big := strings.Repeat("x", 1<<20)
	d.Sh("mkdir full here && echo old > full/f && echo old > here/f")
	d.Pair("full")
	d.Start("sh -c '" + small + "agentlink run --share-write full'")
	d.AwaitOnline()
	startNode(d, "nas", "--share nas")
	d.WriteFile("nas/f", big)

	d.Call("file_write", `{"node_id":"full","path":"f","overwrite":true,"content":"`+big+`"}`).Fails(t, "disk is full")
	check.Contains(t, d.ShFails("nexusd cp --overwrite nas/f full:"), "DISK_FULL")
	check.Contains(t, d.ShFails("sh -c '"+small+"nexusd cp --overwrite nas:f here'"), "file too large")
	check.Equal(t, "what is left", d.Sh("ls -A here; cat full/f here/f"), "f\nold\nold\n")
}
