package transfer

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/wire"
)

func TestUploadsOfAnySizeArriveWhole(t *testing.T) {
	testbed.OverEachTransport(t, func(t *testing.T, b *testbed.Broker) {
		_, in := newWritableNode(b, b.URL)
		for _, size := range []int{0, 1, wire.MinChunk - 1, wire.MinChunk, wire.MaxChunk + 1, largeSize} {
			data := random(size)
			put(b.Client, uploadLink(b.Client, "a/b/f", overwrite, describing(data)), data).Contains(t, 201, sum(data))
			in.holds(t, "a/b/f", data)
			name := fmt.Sprintf("#%d?ü %%41", size)
			startPut(b.Client, uploadLink(b.Client, name), -1).finish(data).Contains(t, 201, sum(data))
			in.holds(t, name, data)
		}
		check.Lacks(t, in.names(), "part")
	})
}

func TestALinkTakesOneFile(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	n, in := newWritableNode(b, b.URL)
	c := b.NamedToken("sender")
	link := uploadLink(c, "f", overwrite, `"modified":"2020-02-03T04:05:06.5Z","mode":"0750"`)
	late := uploadLink(c, "f")
	check.Equal(t, "before any byte", in.names()+fmt.Sprint(received(c, link)), "0")
	put(c, link, "one").Contains(t, 201, in.path("f"))
	info := must.Get(os.Stat(in.path("f")))
	check.Equal(t, "attributes", fmt.Sprint(info.Mode(), " ", info.ModTime().UTC().Format(time.RFC3339Nano)),
		"-rwxr-x--- 2020-02-03T04:05:06.5Z")
	check.Equal(t, "complete", c.Do(http.MethodHead, link, "").Header.Get("Upload-Complete"), "?1")

	put(c, link, "two").Contains(t, 410, "has taken its file")
	put(c, late, "two").Contains(t, 409, "overwrite")
	c.Call("file_upload", `{"path":"f"}`).Fails(t, "overwrite")
	n.Restart(n.Config)
	put(c, link, "two").Contains(t, 410, "has taken its file")
	in.holds(t, "f", "one")
	check.Equal(t, "audited", audited(b, "upload", 4),
		"sender n ok 3; sender n EXPIRED 0; sender n CONFLICT 0; sender n EXPIRED 0")

	raced := startPut(c, uploadLink(c, "g"), 4).send("mi")
	in.write("g", "theirs")
	raced.finish("ne").Contains(t, 409, "overwrite")
	in.holds(t, "g", "theirs")
	check.Equal(t, "the share", in.names(), "f g")
}

func TestAWrongFileLeavesTheOldOne(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	_, in := newWritableNode(b, b.URL)
	in.write("f", "old")
	data := random(1 << 20)
	link := uploadLink(b.Client, "f", overwrite, describing(data))
	wrong := "x" + data[1:]
	put(b.Client, link, wrong).Contains(t, 422, "FILE_CORRUPT", sum(data), sum(wrong))
	put(b.Client, link, data[1:]).Contains(t, 400, "takes one of 1048576")
	startPut(b.Client, link, -1).finish(data[1:]).Contains(t, 400, "takes one of 1048576")
	startPut(b.Client, link, -1).finish(data+"x").Contains(t, 400, "more than")
	for _, header := range []string{"bytes 5-4/9", "bytes 0-9/9", "bytes */9", "bytes 0-1/9", "0-2/3", "bytes -1-1/3"} {
		put(b.Client, link, "abc", "Content-Range", header).Contains(t, 400, "Content-Range")
	}
	putFrom(b.Client, link, data, 7).Contains(t, 409, "only 0 bytes")
	in.holds(t, "f", "old")
	check.Equal(t, "the share", in.names(), "f")
	put(b.Client, link, data).Contains(t, 201)
	in.holds(t, "f", data)

	for arguments, reason := range map[string]string{
		`{}`: "path is required", `{"path":"../x"}`: "outside", `{"path":".x"}`: "hidden",
		`{"path":"x","sha256":"abc"}`: "64 hex", `{"path":"x","size_bytes":-1}`: "negative",
		`{"path":"x","mode":"4755"}`: "plain permission", `{"path":"x","modified":"today"}`: "such as",
		`{"path":"x","sha":"abc"}`: "no argument",
	} {
		b.Call("file_upload", arguments).Fails(t, reason)
	}
}

func TestAnUploadResumesFromAnyOffsetThatArrived(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	_, in := newWritableNode(b, b.URL)
	data := random(1 << 20)
	link := uploadLink(b.Client, "f")
	startPut(b.Client, link, -1).send(data[:300_001]).abort()
	check.Equal(t, "a cut chunked body", in.names(), in.part(t)[len(in)+1:])

	// A request that its client has given up may still be open.
	stale := startPut(b.Client, link, len(data)).send(data[:500_000] + "wrong")
	put(b.Client, link, data[400_000:700_000], "Content-Range", "bytes 400000-699999/1048576").Contains(t, 202,
		"700000")
	stale.finish(strings.Repeat("x", len(data)-stale.sent)).Contains(t, 409, "taken this upload over")
	putFrom(b.Client, link, data+"x", 700_000).Contains(t, 409, "from its start")
	check.Equal(t, "received", received(b.Client, link), 700_000)
	putFrom(b.Client, link, data, 700_000).Contains(t, 201, sum(data))
	in.holds(t, "f", data)
}

func TestOnlyItsOwnCredentialFindsAPartAgain(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	_, in := newWritableNode(b, b.URL)
	data := random(100_000)
	first, second := b.NamedToken("first"), b.NamedToken("second")
	startPut(first, uploadLink(first, "f", describing(data)), len(data)).send(data[:60_000]).abort()
	check.Equal(t, "the second's", received(second, uploadLink(second, "f", describing(data))), 0)
	check.Equal(t, "another file's", received(first, uploadLink(first, "f", describing(data+"x"))), 0)
	check.Lacks(t, second.Call("list_dir", "{}").Text(t), "part")
	again := uploadLink(first, "f", describing(data))
	check.Equal(t, "the first's", received(first, again), 60_000)
	putFrom(first, again, data, 60_000).Contains(t, 201)
	in.holds(t, "f", data)
}

func TestALinkFollowsItsCredential(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	_, in := newWritableNode(b, b.URL)
	b.NewNode("other", agentlink.Config{})
	edit := func(members string) func(string) {
		return func(name string) {
			b.Manage(http.MethodPatch, "/v1/tokens/"+name, must.Decode[map[string]any](members), nil)
		}
	}
	for name, withdraw := range map[string]func(string){
		"revoked": func(name string) { b.Manage(http.MethodDelete, "/v1/tokens/"+name, nil, nil) },
		"reader":  edit(`{"read_only":true}`), "moved": edit(`{"nodes":["other"]}`),
		"barred": edit(`{"tools":["!file_upload"]}`),
	} {
		c := b.NamedToken(name)
		unused := uploadLink(c, name)
		running := startPut(c, uploadLink(c, name), 10).send("half")
		withdraw(name)
		check.Equal(t, name+" is stopped", check.Receive(t, running.answer).Status/100, 4)
		put(c, unused, "x").Contains(t, 410)
		check.Equal(t, "HEAD", received(c, running.link), -1)
		check.Lacks(t, in.names(), name)
	}
	b.ScopedToken("read-only", authz.ScopeSpec{ReadOnly: true}).Call("file_upload", `{"path":"x"}`).
		Contains(t, 200, "no tool named")

	link := uploadLink(b.Client, "f")
	put(b.Client, link+"x", "x").Contains(t, 404, "not an upload link")
	check.Equal(t, "as a download", b.Get(strings.Replace(link, "/upload/", "/", 1)).Status, 404)
	in.write("g", "old")
	put(b.Client, strings.Replace(b.Publish("g").URL, "/artifacts/", "/artifacts/upload/", 1), "x").Contains(t, 404)
}

func TestUploadsCountAgainstTheirCredentialsShare(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, func(c *broker.Config) { c.Limits.NodeDownloads = 1 })
	_, in := newWritableNode(b, b.URL)
	in.write("source", "x")
	greedy, other := b.NamedToken("greedy"), b.NamedToken("other")
	stalled := startPut(greedy, uploadLink(greedy, "a"), 2).send("a")
	next := uploadLink(greedy, "b")
	put(greedy, next, "b").Contains(t, 429, "NODE_BUSY")
	greedy.Call("fleet_copy", copying("n:source", "n:copy")).Fails(t, "NODE_BUSY")
	put(other, uploadLink(other, "c"), "c").Contains(t, 201)
	stalled.finish("a").Contains(t, 201)
	put(greedy, next, "b").Contains(t, 201)
}

func TestTheDropPageShowsNamesAsText(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	newWritableNode(b, b.URL)
	link := uploadLink(b.Client, `<img src=x onerror=alert(1)>"`)
	page := b.Get(link)
	page.Contains(t, 200, "&lt;img src=x", `type="file"`)
	check.Lacks(t, page.Body, "<img")
	check.Contains(t, page.Header.Get("Content-Security-Policy"), "default-src 'none'", "script-src 'sha256-")
	forged := b.Get(link + url.PathEscape("<b>forged"))
	forged.Contains(t, 404, "not an upload link")
	check.Lacks(t, forged.Body, "forged", `type="file"`)
	put(b.Client, link, "x", "Origin", "https://other.example").Contains(t, 403)
}

func TestABodyThatIsNotTheFileIsRefused(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	_, in := newWritableNode(b, b.URL)
	in.write("f", "old")
	link := uploadLink(b.Client, "f", overwrite)
	put(b.Client, link, "--x", "Content-Type", "multipart/form-data; boundary=x").Contains(t, 400, "curl -T")
	b.WithToken("").Do(http.MethodPost, link, "new").Contains(t, 400, "curl -T")
	put(b.Client, link, "its end", "Upload-Offset", "3").Contains(t, 400, "Content-Range")
	put(b.Client, link, "its end", "Range", "bytes=3-").Contains(t, 400, "Content-Range")
	in.holds(t, "f", "old")
	put(b.Client, link, "new", "Upload-Offset", "0").Contains(t, 201)
}

// pause is an empty reader that calls a function.
type pause func()

func (p pause) Read([]byte) (int, error) {
	p()
	return 0, io.EOF
}

// Python's clients, and browsers over HTTP/1, read the answer only when they have sent the whole body.
func TestARefusalReachesAClientThatSendsEverythingFirst(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	newWritableNode(b, b.URL)
	config := b.HTTP.Transport.(*http.Transport).TLSClientConfig.Clone()
	config.NextProtos = nil
	const size = 16 << 20
	send := func(link string, halfway func()) string {
		half := make([]byte, size/2)
		body := io.MultiReader(bytes.NewReader(half), pause(halfway), bytes.NewReader(half))
		request := must.Get(http.NewRequestWithContext(t.Context(), http.MethodPut, link, body))
		request.ContentLength = size
		conn := must.Get((&tls.Dialer{Config: config}).DialContext(t.Context(), "tcp", request.URL.Host))
		defer conn.Close()
		must.Do(request.Write(conn))
		resp := must.Get(http.ReadResponse(bufio.NewReader(conn), request)) //nolint:bodyclose // its connection is
		return string(must.Get(io.ReadAll(resp.Body)))
	}
	check.Contains(t, send(uploadLink(b.Client, "f", `"size_bytes":1`), func() {}), "takes one of 1")

	link := uploadLink(b.NamedToken("revoked"), "g", overwrite)
	check.Contains(t, send(link, func() {
		check.Eventually(t, "its first bytes", func() bool {
			return b.Do(http.MethodHead, link, "").Header.Get("Upload-Offset") != "0"
		})
		b.Manage(http.MethodDelete, "/v1/tokens/revoked", nil, nil)
	}), "revoked")
}
