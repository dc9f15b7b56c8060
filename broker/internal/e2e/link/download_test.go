package link

import (
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"io"
	"math/rand/v2"
	"mime"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

func TestDownloadsMatchTheirFile(t *testing.T) {
	testbed.OverEachTransport(t, func(t *testing.T, b *testbed.Broker) {
		n, _ := b.NewNodeWithFile(b.URL, "f", 0)
		path := filepath.Join(n.Config.Shares[0], "f")
		for _, size := range []int{0, 1, 16383, 16384, 16385, 300_000, 5<<20 + 1} {
			data := testbed.RandomBytes(size)
			must.Do(os.WriteFile(path, data, 0o600))
			file := b.Publish(path)
			must.Do(os.WriteFile(path, []byte("changed since"), 0o600))

			digest := sha256.Sum256(data)
			for _, method := range []string{http.MethodGet, http.MethodHead} {
				resp := b.WithToken("").Do(method, file.URL, "")
				resp.Equals(t, 200, map[string]string{http.MethodGet: string(data)}[method])
				check.Equal(t, "length", resp.Header.Get("Content-Length"), fmt.Sprint(size))
				check.Equal(t, "etag", resp.Header.Get("ETag"), fmt.Sprintf(`"%x"`, digest))
				check.Equal(t, "digest", resp.Header.Get("Repr-Digest"),
					"sha-256=:"+base64.StdEncoding.EncodeToString(digest[:])+":")
				check.Equal(t, "ranges", resp.Header.Get("Accept-Ranges"), "bytes")
			}
		}
	})
}

func TestRangesAndPreconditions(t *testing.T) {
	testbed.OverEachTransport(t, func(t *testing.T, b *testbed.Broker) {
		const size = 700_001
		_, data := b.NewNodeWithFile(b.URL, "f", size)
		file := b.Publish("f")
		etag := `"` + file.SHA256 + `"`
		random := rand.New(rand.NewPCG(1, 2))
		for range 20 {
			first := random.IntN(size)
			last := first + random.IntN(size-first)
			resp := b.Get(file.URL, "Range", fmt.Sprintf("bytes=%d-%d", first, last))
			resp.Equals(t, 206, data[first:last+1])
			check.Equal(t, "range", resp.Header.Get("Content-Range"), fmt.Sprintf("bytes %d-%d/%d", first, last, size))
		}
		b.Get(file.URL, "Range", "bytes=0-0").Equals(t, 206, data[:1])
		b.Get(file.URL, "Range", "bytes=0-").Equals(t, 206, data)
		b.Get(file.URL, "Range", "bytes=-5").Equals(t, 206, data[size-5:])
		b.Get(file.URL, "Range", "bytes=7-", "If-Range", etag).Equals(t, 206, data[7:])
		b.Get(file.URL, "Range", "bytes=7-", "If-Range", `"other"`).Equals(t, 200, data)
		b.Get(file.URL, "Range", "bytes=1-2,5-6").Equals(t, 200, data)
		b.Get(file.URL, "If-None-Match", etag).Equals(t, 304, "")
		b.Get(file.URL, "If-Match", `"other"`).Equals(t, 412, "")
		past := b.Get(file.URL, "Range", fmt.Sprintf("bytes=%d-", size))
		past.Equals(t, 416, "")
		check.Equal(t, "size in a 416", past.Header.Get("Content-Range"), fmt.Sprintf("bytes */%d", size))
	})
}

func TestAnyFileNameArrivesIntactAsAnAttachment(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	n, _ := b.NewNodeWithFile(b.URL, "f", 1)
	for _, name := range []string{
		"page.html", `a "b"; c=d\e.txt`, "报告 📄.pdf", "100%41 ?#&+.bin", "line\r\nSet-Cookie: x", "...", " lead",
		strings.Repeat("é", 120),
	} {
		must.Do(os.WriteFile(filepath.Join(n.Config.Shares[0], name), []byte("<script>"), 0o600))
		resp := b.Get(b.Publish(name).URL)
		resp.Equals(t, 200, "<script>")
		kind, params, err := mime.ParseMediaType(resp.Header.Get("Content-Disposition"))
		check.Equal(t, "disposition", fmt.Sprint(kind, " ", params["filename"], " ", err), "attachment "+name+" <nil>")
		check.Equal(t, "sniffing", resp.Header.Get("X-Content-Type-Options"), "nosniff")
	}
}

func TestBadLinksGetTheirStatus(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	n, data := b.NewNodeWithFile(b.URL, "file.txt", 100)
	link := b.Publish("file.txt").URL
	for i := len(b.URL + "/artifacts/"); i < len(link); i++ {
		altered := []byte(link)
		altered[i] = map[bool]byte{true: 'B', false: 'A'}[link[i] == 'A']
		check.Equal(t, string(altered), b.Get(string(altered)).Status, 404)
	}
	other := testbed.NewBroker(t)
	check.Equal(t, "another broker", other.Get(strings.TrimPrefix(link, b.URL)).Status, 404)

	brief := must.Decode[testbed.PublishedFile](
		b.Call("file_publish", `{"node_id":"n","path":"file.txt","retention_seconds":2}`).Text(t))
	check.Eventually(t, "expiry", func() bool { return b.Get(brief.URL).Status == 410 })
	check.Eventually(t, "the snapshot's removal", func() bool {
		return len(must.Get(filepath.Glob(filepath.Join(n.Config.StateDir, "published", brief.ID+"*")))) == 0
	})

	n.Stop()
	b.AwaitOnline("n", false)
	check.Equal(t, "offline", b.Get(link).Status, 503)
	check.Equal(t, "offline HEAD", b.Do(http.MethodHead, link, "").Status, 503)

	b.Restart()
	n.Connect(n.Config)
	b.Get(link).Equals(t, 200, data) // links outlive a restart of both ends
	b.Manage(http.MethodDelete, "/v1/nodes/n", nil, nil)
	check.Equal(t, "removed", b.Get(link).Status, 410)
}

func TestADamagedSnapshotSendsNoWrongByte(t *testing.T) {
	testbed.OverEachTransport(t, func(t *testing.T, b *testbed.Broker) {
		const (
			size     = 3 << 20
			damageAt = 2<<20 + 5
		)
		n, data := b.NewNodeWithFile(b.URL, "f", size)
		whole := b.Publish("f")
		part := b.Publish("f")
		for _, file := range []testbed.PublishedFile{whole, part} {
			damaged := []byte(data)
			damaged[damageAt] ^= 1
			must.Do(os.WriteFile(filepath.Join(n.Config.StateDir, "published", file.ID+".data"), damaged, 0o600))
		}
		resp := b.Get(whole.URL)
		check.Equal(t, "aborted before the damage",
			resp.Err != nil && len(resp.Body) < damageAt && strings.HasPrefix(data, resp.Body), true)
		resp = b.Get(part.URL, "Range", fmt.Sprintf("bytes=%d-%d", damageAt, damageAt))
		check.Equal(t, "range", resp.Status, 502)
		check.Contains(t, resp.Body, "FILE_CORRUPT")
	})
}

func describeFile(id, content string) string {
	return fmt.Sprintf(`{"content":[],"structuredContent":{"artifact_id":%q,"filename":"../x","size_bytes":%d,`+
		`"sha256":"%x","expires_at":%q,"url":"http://own"}}`,
		id, len(content), sha256.Sum256([]byte(content)), time.Now().Add(time.Hour).Format(time.RFC3339))
}

func TestBytesThatMissTheirChecksumAbortTheResponse(t *testing.T) {
	testbed.OverEachTransport(t, func(t *testing.T, b *testbed.Broker) {
		conn := must.Get(b.OpenLink(b.Pair("liar", b.URL).Token, 1, "t"))
		served := testbed.Async(func() error {
			return wire.ServeFiles(conn.Context(),
				must.Get(conn.Session.Accept(conn.Context())), func(_ wire.FileRead, buffer []byte) error {
					clear(buffer)
					return nil
				})
		})
		for _, size := range []int{10, 1 << 20} {
			called := b.CallAsync("t", `{"node_id":"liar"}`)
			conn.Send(wire.Frame{
				Kind: wire.KindResult, ID: testbed.NextCall(conn),
				Payload: mcp.Raw(describeFile(fmt.Sprint(size), strings.Repeat("x", size))),
			})
			o := check.Receive(t, called)
			link := must.Decode[testbed.PublishedFile](string(o.Result.StructuredContent)).URL
			check.Equal(t, "text", o.Text(t), "Download: "+link)
			check.Contains(t, link, "/.._x")

			resp := b.Get(link)
			if size == 10 {
				check.Equal(t, "known before the header", resp.Status, 502)
			} else {
				check.Equal(t, "aborted before the end", resp.Err != nil && len(resp.Body) < size, true)
			}
			check.Equal(t, "resuming", b.Get(link, "Range", fmt.Sprintf("bytes=%d-", size-1)).Status, 502)
		}
		conn.Close(nil)
		check.Equal(t, "the files stream ended", check.Receive(t, served) != nil, true)
	})
}

func TestAFileThatTheLinkCannotServeKeepsItsOwnURL(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewNode("n", testbed.WithTools(mock.Mirror))
	result := describeFile("9b0c5e7d1a2f4c68b3d0e1f2a4c6e8d0", "hi")
	check.Contains(t, b.Call("mirror", `{"node_id":"n","result":`+must.Encode(result)+`}`).Body, result)
}

func TestStalledDownloadsHarmNothingElse(t *testing.T) {
	testbed.OverEachTransport(t, func(t *testing.T, b *testbed.Broker) {
		g := mock.NewGate()
		_, data := b.NewNodeWithFile(b.URL, "f", testbed.StallSize, mock.Echo, g.Tool())
		link := b.Publish("f").URL
		slow := b.CallAsync("wait", `{"node_id":"n"}`)
		stalled := []*http.Response{b.StallDownload(link), b.StallDownload(link)} //nolint:bodyclose // at cleanup

		b.Call("echo", `{"node_id":"n"}`).Text(t)
		b.Get(link).Equals(t, 200, data)
		for _, resp := range stalled {
			check.Equal(t, "the rest", string(must.Get(io.ReadAll(resp.Body))) == data[1:], true)
		}
		g.Release()
		check.Receive(t, slow).Text(t)
	}, func(c *broker.Config) { c.Limits.DownloadBuffer = 1 << 20 })
}
