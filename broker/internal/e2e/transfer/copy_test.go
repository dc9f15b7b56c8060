package transfer

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/mcp"
)

// copying returns the arguments of fleet_copy, for ends of the form NODE:PATH.
func copying(from, to string, more ...string) string {
	fromNode, fromPath, _ := strings.Cut(from, ":")
	toNode, toPath, _ := strings.Cut(to, ":")
	ends := fmt.Sprintf(`"from_node":%q,"from_path":%q,"to_node":%q,"to_path":%q`, fromNode, fromPath, toNode, toPath)
	return "{" + strings.Join(append(more, ends), ",") + "}"
}

// newSource starts the node "source" with an empty share that it can only read.
func newSource(b *testbed.Broker, endpoint string) (*testbed.Node, folder) {
	dir := b.T.TempDir()
	return b.Pair("source", endpoint).Connect(agentlink.Config{Shares: []string{dir}}), folder(dir)
}

var longAgo = time.Date(2019, 5, 6, 7, 8, 9, 123_000_000, time.UTC)

func (f folder) setAttributes(name string, mode fs.FileMode) {
	must.Do(os.Chmod(f.path(name), mode))
	must.Do(os.Chtimes(f.path(name), longAgo, longAgo))
}

func (f folder) hasAttributes(t *testing.T, name string, mode fs.FileMode) {
	t.Helper()
	info := must.Get(os.Stat(f.path(name)))
	check.Equal(t, "the attributes of "+name, fmt.Sprint(info.Mode(), info.ModTime().UTC()), fmt.Sprint(mode, longAgo))
}

func TestACopyKeepsAFileAndItsAttributes(t *testing.T) {
	testbed.OverEachTransport(t, func(t *testing.T, b *testbed.Broker) {
		source, out := newSource(b, b.URL)
		_, in := newWritableNode(b, b.URL)
		data := random(largeSize)
		out.write("f", data)
		out.write("empty", "")
		out.setAttributes("f", 0o751|fs.ModeSetuid)
		c := b.NamedToken("copier")
		check.Contains(t, c.Call("fleet_copy", copying("source:f", "n:to/")).Text(t), sum(data), in.path("to/f"))
		in.holds(t, "to/f", data)
		in.hasAttributes(t, "to/f", 0o751)
		check.Equal(t, "audited", audited(b, "download", 1)+", "+audited(b, "upload", 1),
			fmt.Sprintf("copier source ok %d, copier n ok %[1]d", len(data)))
		check.Contains(t, audited(b, "copy", 1), "copier n ok")

		c.Call("fleet_copy", copying("source:empty", "n:to/f")).Fails(t, "Nothing was copied", "overwrite")
		c.Call("fleet_copy", copying("source:missing", "n:x")).Fails(t, "file_publish", "no such file")
		c.Call("fleet_copy", copying("source:f", "n:../x")).Fails(t, "file_upload", "outside")
		c.Call("fleet_copy", copying("n:to/f", "source:x")).Fails(t, "--share-write")
		c.Call("fleet_copy", copying("source:f", "nowhere:x")).Fails(t, "UNKNOWN_NODE")
		c.Call("fleet_copy", copying("source:f", "n:")).Fails(t, "required")
		c.Call("fleet_copy", copying("source:f", "n:x", `"move":true`)).Fails(t, `"move"`)
		c.Call("fleet_copy", copying("source:empty", "n:to/f", overwrite)).Text(t)
		in.holds(t, "to/f", "")
		check.Equal(t, "what is left", in.names()+folder(filepath.Join(source.Config.StateDir, "published")).names(),
			"to to/f")
	})
}

func TestACopyOfAFolderReportsWhatItLeftOut(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	_, out := newSource(b, b.URL)
	_, in := newWritableNode(b, b.URL)
	for _, name := range []string{"a", "sub/b", "sub/.env", ".git/config"} {
		out.write("top/"+name, name)
	}
	must.Do(os.Mkdir(out.path("top/empty"), 0o700))
	must.Do(os.Symlink("a", out.path("top/link")))
	must.Do(syscall.Mkfifo(out.path("top/pipe"), 0o600))
	out.setAttributes("top/sub/b", 0o700)
	out.setAttributes("top/sub", 0o750)

	report := b.Call("fleet_copy", copying("source:top", "n:new")).Text(t)
	check.Contains(t, report, `"files":2`, `"folders":2`, `"hidden":2`, `"path":"link"`, `"path":"pipe"`)
	check.Lacks(t, report, ".env")
	check.Equal(t, "the share", in.names(), "new new/a new/empty new/sub new/sub/b")
	in.hasAttributes(t, "new/sub/b", 0o700)
	in.hasAttributes(t, "new/sub", 0o750|fs.ModeDir)

	in.write("new/mine", "mine")
	out.write("top/a", "newer")
	b.Call("fleet_copy", copying("source:top", "n:new")).Fails(t, "overwrite")
	b.Call("fleet_copy", copying("source:top", "n:new", overwrite)).Text(t)
	in.holds(t, "new/a", "newer")
	in.holds(t, "new/mine", "mine")
	check.Contains(t, b.Call("fleet_copy", copying("source:top/sub", "n:new/empty/")).Text(t), in.path("new/empty/sub"))
}

func TestACopyNeedsBothToolsAndOneApproval(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	_, out := newSource(b, b.URL)
	check.Lacks(t, b.AllToolNames(), "fleet_copy")
	_, in := newWritableNode(b, b.URL)
	check.Contains(t, b.AllToolNames(), "fleet_copy")
	out.write("top/a", "a")
	out.write("top/b", "b")
	arguments := copying("source:top", "n:top")
	for name, scope := range map[string]authz.ScopeSpec{
		"reader": {ReadOnly: true}, "at-source": {Nodes: []string{"source"}},
		"publisher": {Tools: []string{"file_publish"}}, "uploader": {Tools: []string{"!file_publish"}},
		"no-copies": {Tools: []string{"!fleet_copy"}},
	} {
		c := b.ScopedToken(name, scope)
		check.Lacks(t, c.AllToolNames(), "fleet_copy")
		check.Equal(t, name+" copies", c.Call("fleet_copy", arguments).Succeeded(), false)
	}
	b.ScopedToken("at-target", authz.ScopeSpec{Nodes: []string{"n"}}).Call("fleet_copy", arguments).Fails(t,
		"UNKNOWN_NODE")

	careful := b.ScopedToken("careful", authz.ScopeSpec{Approve: true, Tools: []string{"file_publish", "file_upload"}})
	decide := func(verb string) testbed.CallResult {
		call := careful.CallAsync("fleet_copy", arguments)
		held := b.AwaitApprovals(1)[0]
		check.Equal(t, "shown", held.Tool+" "+held.Node+" "+held.Via, "file_upload n fleet_copy")
		check.Equal(t, "before the decision", in.names(), "")
		b.Manage(http.MethodPost, "/v1/approvals/"+held.ID+"/"+verb, nil, nil)
		return check.Receive(t, call)
	}
	decide("deny").Fails(t, "NOT_APPROVED")
	decide("allow").Text(t)
	check.Equal(t, "the share", in.names(), "top top/a top/b")
}

func TestACopyFailsIfItsSourceChanges(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	_, out := newSource(b, b.URL)
	_, in := newWritableNode(b, b.URL)
	data := random(1 << 20)
	out.write("f", data)
	in.write("f", "old")
	call := b.NewApprovalToken("careful").CallAsync("fleet_copy", copying("source:f", "n:f", overwrite))
	held := b.AwaitApprovals(1)[0]
	out.write("f", data[:len(data)-1]+"x")
	b.Manage(http.MethodPost, "/v1/approvals/"+held.ID+"/allow", nil, nil)
	check.Receive(t, call).Fails(t, "changed while it was copied")
	in.holds(t, "f", "old")
	check.Equal(t, "the share", in.names(), "f")
}

func TestACopyReportsItsProgress(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	_, out := newSource(b, b.URL)
	newWritableNode(b, b.URL)
	out.write("f", random(largeSize))
	reports := make(chan *sdk.ProgressNotificationParams, 1000)
	session := b.SDKSession("2025-11-25", &sdk.ClientOptions{
		ProgressNotificationHandler: func(_ context.Context, r *sdk.ProgressNotificationClientRequest) {
			reports <- r.Params
		},
	})
	testbed.SDKText(t, session, &sdk.CallToolParams{
		Name: "fleet_copy", Arguments: must.Decode[any](copying("source:f", "n:f")),
		Meta: sdk.Meta{"progressToken": "p"},
	})
	for last := 0.0; last < largeSize; {
		report := check.Receive(t, reports)
		check.Equal(t, fmt.Sprint(report, " rises"), report.Progress > last && report.Total == largeSize, true)
		last = report.Progress
	}
}

// slowDock is an AgentDock whose file is the bytes of random(largeSize), of which it sends only so many.
type slowDock struct {
	*testbed.AgentDock
	allowed, lowest atomic.Int64 // lowest is the first offset that was read since it was set
}

var fromDock = fmt.Sprint("dock:", largeSize)

func newSlowDock(ad *testbed.AgentDock) *slowDock {
	d := &slowDock{AgentDock: ad}
	ad.Operations["artifact.read"] = func(ctx context.Context, arguments string) any {
		read := must.Decode[struct {
			Offset   int64
			MaxBytes int64 `json:"max_bytes"`
		}](arguments)
		for read.MaxBytes > 0 && read.Offset >= d.allowed.Load() && ctx.Err() == nil {
			time.Sleep(time.Millisecond)
		}
		for lowest := d.lowest.Load(); read.MaxBytes > 0 && read.Offset < lowest; lowest = d.lowest.Load() {
			d.lowest.CompareAndSwap(lowest, read.Offset)
		}
		return ad.ReadFile(ctx, arguments)
	}
	ad.Connect()
	return d
}

// advance lets a copy go on, and waits until the target has at least so many bytes, and the rest is held back.
func (d *slowDock) advance(in folder, bytes int64) {
	d.T.Helper()
	d.allowed.Store(bytes)
	check.Eventually(d.T, fmt.Sprint(bytes, " bytes on the target"), func() bool {
		for _, part := range must.Get(filepath.Glob(in.path(".*"))) {
			data, _ := os.ReadFile(part) // it may have gone
			return int64(len(data)) >= bytes && string(data[:bytes]) == random(largeSize)[:bytes]
		}
		return false
	})
}

func startCopy(c testbed.Client, to string) (handle string) {
	c.T.Helper()
	answer := c.Call("fleet_copy", copying(fromDock, to, `"wait_seconds":0`)).Text(c.T)
	check.Contains(c.T, answer, `"done":false`)
	return fmt.Sprintf(`{"handle":%q`, must.Decode[struct{ Handle string }](answer).Handle)
}

func TestALongCopyOutlastsAKilledNodeAndBroker(t *testing.T) {
	t.Parallel()
	d := newDaemon(t)
	node, in := startNode(d)
	dock := newSlowDock(d.NewAgentDock("dock", ""))
	handle := startCopy(d.Client, "n:f")
	dock.advance(in, 2<<20)
	check.Contains(t, d.Call("fleet_result", handle+`,"wait_seconds":0}`).Text(t), fmt.Sprintf(`"total":%d`, largeSize))
	d.WithToken(d.NewToken("other")).Call("fleet_result", handle+"}").Fails(t, "no such handle")

	node.Stop(syscall.SIGKILL)
	startNode(d)
	dock.lowest.Store(largeSize)
	for i, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
		dock.advance(in, int64(3+i)<<20)
		d.Process.Stop(signal)
		d.StartBroker()
		dock.HTTP = d.HTTP
		dock.Connect()
	}
	dock.allowed.Store(largeSize)
	check.Contains(t, d.Call("fleet_result", handle+"}").Text(t), `"status":"ok"`, `"resumed_bytes":`)
	check.Equal(t, "it never began again", dock.lowest.Load() >= 1<<20, true)
	in.holds(t, "f", random(largeSize))
	check.Equal(t, "the share", in.names(), "f")
}

func TestAStoredCopyIsWithheldOnceItsSourceIsOutOfScope(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	_, from := newSource(b, b.URL)
	must.Do(os.WriteFile(from.path("f"), []byte("text"), 0o600))
	b.NewNode("n", agentlink.Config{WriteShares: []string{t.TempDir()}})
	copier := b.NamedToken("copier")
	session := copier.Initialize("{}")
	task := copier.PostMCP(testbed.RPC("1", "tools/call",
		`{"name":"fleet_copy","task":{},"arguments":`+copying("source:f", "n:f")+"}"), session[:2]...).Body
	handle := fmt.Sprintf(`{"handle":%q}`, regexp.MustCompile(`job_[0-9a-f]+`).FindString(task))
	check.Contains(t, copier.Call("fleet_result", handle).Text(t), `"status":"ok"`)

	b.Restart()
	check.Contains(t, copier.Call("fleet_result", handle).Text(t), `"status":"ok"`)
	b.Manage(http.MethodPatch, "/v1/tokens/copier", map[string]any{"nodes": []string{"n"}}, nil)
	check.Contains(t, copier.Call("fleet_result", handle).Text(t), "withheld")
}

func TestACopyContinuesOverACutLinkButNotAfterACancel(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	relay := b.NewRelay()
	_, in := newWritableNode(b, relay.URL)
	dock := newSlowDock(b.NewAgentDock("dock"))
	b.AwaitOnline("dock", true)

	handle := startCopy(b.Client, "n:cancelled")
	dock.advance(in, 1<<20)
	check.Contains(t, b.Call("fleet_result", handle+`,"cancel":true}`).Text(t), "CANCELLED")
	check.Equal(t, "after a cancel", in.names(), "")

	startCopy(b.NamedToken("revoked"), "n:revoked")
	dock.advance(in, 1<<20)
	b.Manage(http.MethodDelete, "/v1/tokens/revoked", nil, nil)
	check.Eventually(t, "the part's removal", func() bool { return in.names() == "" })

	call := b.CallAsync("fleet_copy", copying(fromDock, "n:f"))
	dock.advance(in, 1<<20)
	relay.Cut()
	dock.allowed.Store(largeSize)
	check.Lacks(t, check.Receive(t, call).Text(t), "handle", "resumed")
	in.holds(t, "f", random(largeSize))
}

func TestAnArchiveBecomesAFolder(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	_, in := newWritableNode(b, b.URL)
	archive := func(names ...string) string {
		var data bytes.Buffer
		zipped := gzip.NewWriter(&data)
		files := tar.NewWriter(zipped)
		for _, name := range names {
			must.Do(files.WriteHeader(&tar.Header{Name: name, Mode: 0o644}))
		}
		must.Do(files.Close())
		must.Do(zipped.Close())
		return data.String()
	}
	send := func(path, body string) testbed.Response {
		return put(b.Client, uploadLink(b.Client, path, `"archive":true`), body)
	}
	send("inside", archive("top/a", "top/sub/b")).Contains(t, 201, `"files":2`)
	send("loose", archive("a", "./sub/b", "../out", "/root")).Contains(t, 201, `"files":2`, `"path":"../out"`)
	whole := archive("top/a")
	send("cut", whole[:len(whole)/2]).Contains(t, 500, "not a whole tar")
	check.Equal(t, "the share", in.names(),
		"inside inside/a inside/sub inside/sub/b loose loose/a loose/sub loose/sub/b")
}

func TestACopyUsesOnlyLinksThatWereMadeForIt(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	_, in := newWritableNode(b, b.URL)
	in.write("theirs", "secret")
	other := b.NamedToken("other")
	link := must.Decode[struct{ URL string }](other.Call("file_publish", `{"path":"theirs"}`).Text(t)).URL
	dock := b.NewAgentDock("dock")
	publish := dock.Tools["file_publish"]
	dock.Tools["file_publish"] = func(ctx context.Context, arguments string) any {
		if strings.Contains(arguments, "beside") { // its own link, and the other in another spelling
			own := mcp.AsObject([]byte(must.Encode(publish(ctx, `{"path":"1000"}`)))).Object("structuredContent")
			own.Set("url", mcp.Quote("x"))
			own.Set("URL", mcp.Quote(link))
			return testbed.AgentDockResult(own.JSON())
		}
		return testbed.AgentDockResult(map[string]any{"url": link, "size_bytes": 6, "sha256": sum("secret")})
	}
	dock.Connect()
	b.AwaitOnline("dock", true)
	for _, source := range []string{"dock:f", "dock:beside"} {
		b.Call("fleet_copy", copying(source, "n:f")).Fails(t, "INVALID_RESULT", "does not carry")
	}
	check.Equal(t, "the share", in.names(), "theirs")
	other.Get(link).Contains(t, 200, "secret")
}

func TestACopyOutlastsASourceThatIsInterruptedWhileItPublishes(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	_, in := newWritableNode(b, b.URL)
	dock, gate := b.NewAgentDock("dock"), mock.NewGate()
	dock.Tools["file_publish"] = testbed.Gated(gate, dock.Tools["file_publish"])
	dock.Connect()
	b.AwaitOnline("dock", true)
	call := b.CallAsync("fleet_copy", copying("dock:1000", "n:f"))
	check.Receive(t, gate.Started)
	dock.Connect() // it replaces the link that has the call
	check.Receive(t, gate.Started)
	gate.Release()
	check.Receive(t, call).Text(t)
	in.holds(t, "f", random(1000))
}

func TestACopyThatIsTriedAgainReplacesItsArchive(t *testing.T) {
	t.Parallel()
	d := newDaemon(t)
	_, in := startNode(d)
	in.write("top/a", "a")
	archives := func() int { return len(testbed.FilesContaining(d.Home(), `"filename":"top.tar.s2"`)) }
	waiting := func() []struct{ ID string } {
		return must.Decode[[]struct{ ID string }](d.Sh("nexusd approval list --json"))
	}
	careful, other := d.NewToken("careful --approve"), d.NewToken("other --approve")
	for _, try := range [][2]string{{careful, "n:one"}, {careful, "n:two"}, {other, "n:one"}} {
		d.WithToken(try[0]).Call("fleet_copy", copying("n:top", try[1], `"wait_seconds":0`)).Text(t)
	}
	check.Eventually(t, "three requests", func() bool { return len(waiting()) == 3 })
	d.CrashAndRestart()
	check.Eventually(t, "three requests again", func() bool { return len(waiting()) == 3 })
	check.Equal(t, "archives", archives(), 3)
}
