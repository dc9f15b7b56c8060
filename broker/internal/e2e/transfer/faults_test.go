package transfer

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestAnUploadContinuesOverACutLink(t *testing.T) {
	testbed.OverEachTransport(t, func(t *testing.T, b *testbed.Broker) {
		relay := b.NewRelay()
		_, in := newWritableNode(b, relay.URL)
		data := random(largeSize)
		upload := startPut(b.Client, uploadLink(b.Client, "f"), len(data)).send(data[:1<<20])
		for i, fail := range []func(){relay.Cut, relay.MuteNode, relay.Outage} {
			fail()
			must.Get(io.WriteString(upload.body, data[upload.sent:][:1000]))
			upload.sent += 1000
			if i == 1 { // the node has stored the bytes, and its answer is lost
				check.Eventually(t, "the bytes", func() bool {
					return must.Get(os.Stat(in.part(t))).Size() == int64(upload.sent) || b.Transport == "quic"
				})
				relay.Cut()
			}
			relay.Restore()
			upload.send(data[upload.sent:][:1<<20])
		}
		upload.finish(data[upload.sent:]).Contains(t, 201, sum(data))
		in.holds(t, "f", data)
	})
}

// curl runs the real one, and returns the response with its headers.
func curl(d *testbed.Daemon, arguments string) string {
	d.T.Helper()
	return d.Sh(`curl -sS -i --cacert "$NEXUS_DATA_DIR/tls/ca.pem" ` + arguments)
}

func TestCurlUploadsAndResumesAfterAKill(t *testing.T) {
	t.Parallel()
	d := newDaemon(t)
	node, in := startNode(d)
	data := random(largeSize)
	d.WriteFile("data", data)
	for _, how := range []string{"--http1.1 -T data", "--http2 -T data", "--http1.1 -T - < data", "-C - -T data"} {
		check.Contains(t, curl(d, uploadLink(d.Client, "f", overwrite)+" "+how), " 201", sum(data))
	}
	refused := curl(d, "--http1.1 -w 'sent %{size_upload}.' -T data "+uploadLink(d.Client, "g", `"size_bytes":1`))
	check.Contains(t, refused, " 400", "sent 0.")
	check.Lacks(t, refused, "100 Continue")

	in.write("f", "old")
	link := uploadLink(d.Client, "f", overwrite)
	upload := startPut(d.Client, link, len(data)).send(data[:1_000_001])
	node.Stop(syscall.SIGKILL)
	node, _ = startNode(d)
	upload.finish(data[upload.sent:]).Contains(t, 503, "HEAD gives the offset")
	check.Equal(t, "after the node's restart", received(d.Client, link), 1_000_001)

	upload = startPut(d.Client, link, len(data)).send(data[:3_000_003])
	d.CrashAndRestart()
	upload.abort()
	d.AwaitOnline()
	in.holds(t, "f", "old")
	check.Contains(t, curl(d, "-I "+link), "upload-offset: 3000003", "content-length: 3000003")
	check.Contains(t, curl(d, "-w 'sent %{size_upload}.' -C 3000003 -T data "+link),
		" 201", sum(data), fmt.Sprintf("sent %d.", len(data)-3_000_003))
	in.holds(t, "f", data)
	check.Equal(t, "the share", in.names(), "f")

	// A power cut can leave a part with other bytes than the node had written.
	link = uploadLink(d.Client, "damaged")
	startPut(d.Client, link, len(data)).send(data[:5000]).abort()
	node.Stop(syscall.SIGKILL)
	must.Do(os.WriteFile(in.part(t), make([]byte, 5000), 0o600))
	startNode(d)
	putFrom(d.Client, link, data, 5000).Contains(t, 409, "changed or lost")
	check.Equal(t, "what is left", in.names()+fmt.Sprint(received(d.Client, link)), "f0")
}

func TestANodeRemovesThePartsOfExpiredUploads(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	n, in := newWritableNode(b, b.URL)
	abandoned, kept := uploadLink(b.Client, "a/abandoned"), uploadLink(b.Client, "kept")
	startPut(b.Client, abandoned, 10).send("half").abort()
	startPut(b.Client, kept, 10).send("half").abort()
	n.Stop()
	// A day passes for the one.
	for _, record := range testbed.FilesContaining(n.Config.StateDir, "abandoned") {
		aged := regexp.MustCompile(`"ExpiresAt":"\d+`).ReplaceAll(must.Get(os.ReadFile(record)),
			[]byte(`"ExpiresAt":"2000`))
		must.Do(os.WriteFile(record, aged, 0o600))
	}
	n.Connect(n.Config)
	check.Eventually(t, "its removal", func() bool { return received(b.Client, abandoned) == -1 })
	check.Equal(t, "the share", in.names(), in.part(t)[len(in)+1:]+" a")
	check.Equal(t, "the other", received(b.Client, kept), 4)
}

// startNodeOnSmallDisk is startNode with a tmpfs of 2 MiB as the share, in a mount namespace of the node's own.
func startNodeOnSmallDisk(d *testbed.Daemon) folder {
	d.Sh("mkdir in")
	flags := "--mount"
	if exec.Command("unshare", flags, "true").Run() != nil { // only root needs no user namespace
		flags += " --user --map-root-user"
	}
	node := d.Start("unshare " + flags +
		" sh -c 'mount -t tmpfs -o size=2m tmpfs in && exec agentlink run --share-write in'")
	node.Find(d.T, "(linked to the broker)")
	return folder(fmt.Sprintf("/proc/%d/root%s/in", node.Pid, d.Home()))
}

func TestAFullDiskLeavesTheOldFile(t *testing.T) {
	t.Parallel()
	d := newDaemon(t)
	in := startNodeOnSmallDisk(d)
	in.write("f", "old")
	link := uploadLink(d.Client, "f", overwrite)
	data := random(3 << 20)
	put(d.Client, link, data).Contains(t, 507, "DISK_FULL", "no room")
	startPut(d.Client, link, -1).finish(data).Contains(t, 507, "DISK_FULL", "no room")

	in.write("big/f", data[:800<<10]) // its archive fits, but not its copy as well
	d.Call("fleet_copy", copying("n:big", "n:copy")).Fails(t, "DISK_FULL")
	in.holds(t, "f", "old")
	check.Equal(t, "the share", in.names(), "big big/f f")
	put(d.Client, link, "new").Contains(t, 201)
}

// peakMiB is a process's largest resident size so far.
func peakMiB(p *testbed.Process) int {
	status := string(must.Get(os.ReadFile(fmt.Sprintf("/proc/%d/status", p.Pid))))
	return must.Get(strconv.Atoi(regexp.MustCompile(`VmHWM:\s*(\d+)`).FindStringSubmatch(status)[1])) >> 10
}

func TestMemoryDoesNotGrowWithAFile(t *testing.T) {
	t.Parallel()
	const sizeMiB = 256
	d := newDaemon(t)
	node, in := startNode(d)
	before := []int{peakMiB(d.Process), peakMiB(node)}
	upload := startPut(d.Client, uploadLink(d.Client, "f"), -1)
	for piece := strings.Repeat("x", 1<<20); upload.sent < sizeMiB<<20; {
		upload.sent += must.Get(io.WriteString(upload.body, piece))
	}
	upload.finish("").Contains(t, http.StatusCreated)
	answer := d.Call("fleet_copy", copying("n:f", "n:g")).Text(t)
	for strings.Contains(answer, `"done":false`) { // on a slow machine
		answer = d.Call("fleet_result", `{"handle":"`+must.Decode[struct{ Handle string }](answer).Handle+`"}`).Text(t)
	}
	check.Equal(t, "the copy's size", must.Get(os.Stat(in.path("g"))).Size(), sizeMiB<<20)
	for i, process := range []*testbed.Process{d.Process, node} {
		if grown := peakMiB(process) - before[i]; grown > sizeMiB/2 {
			t.Errorf("process %d grew by %d MiB", i, grown)
		}
	}
}
