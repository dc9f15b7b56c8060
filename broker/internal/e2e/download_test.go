package e2e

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

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

func randomBytes(size int) []byte {
	data := make([]byte, size)
	value(rand.NewChaCha8([32]byte{byte(size)}).Read(data))
	return data
}

// nodeWithFile returns the node "n", which shares one file, and that file's content.
func (w *world) nodeWithFile(endpoint, name string, size int, tools ...agentlink.Tool) (*node, string) {
	dir, data := w.t.TempDir(), randomBytes(size)
	must(os.WriteFile(filepath.Join(dir, name), data, 0o600))
	return w.pair("n",
		endpoint).serve(agentlink.Config{Shares: []string{dir}, ShareHidden: true, Tools: tools}), string(data)
}

type published struct {
	URL    string
	ID     string `json:"artifact_id"`
	SHA256 string
}

func (c client) publish(path string) published {
	c.t.Helper()
	o := c.call("file_publish", `{"node_id":"n","path":`+encode(path)+`}`)
	equal(c.t, "the text repeats the data", o.text(c.t), string(o.Result.StructuredContent))
	return decode[published](o.text(c.t))
}

func (r response) is(t *testing.T, status int, body string) {
	t.Helper()
	if r.err != nil || r.status != status || r.body != body {
		t.Fatalf("got status %d, %d bytes, error %v; want status %d and %d other bytes. It began: %.200q", r.status,
			len(r.body), r.err, status, len(body), r.body)
	}
}

func TestDownloadsMatchTheirFile(t *testing.T) {
	overEachTransport(t, func(t *testing.T, w *world) {
		n, _ := w.nodeWithFile(w.url, "f", 0)
		path := filepath.Join(n.config.Shares[0], "f")
		for _, size := range []int{0, 1, 16383, 16384, 16385, 300_000, 5<<20 + 1} {
			data := randomBytes(size)
			must(os.WriteFile(path, data, 0o600))
			file := w.publish(path)
			must(os.WriteFile(path, []byte("changed since"), 0o600))

			digest := sha256.Sum256(data)
			for _, method := range []string{http.MethodGet, http.MethodHead} {
				resp := w.as("").do(method, file.URL, "")
				resp.is(t, 200, map[string]string{http.MethodGet: string(data)}[method])
				equal(t, "length", resp.header.Get("Content-Length"), fmt.Sprint(size))
				equal(t, "etag", resp.header.Get("ETag"), fmt.Sprintf(`"%x"`, digest))
				equal(t, "digest", resp.header.Get("Repr-Digest"),
					"sha-256=:"+base64.StdEncoding.EncodeToString(digest[:])+":")
				equal(t, "ranges", resp.header.Get("Accept-Ranges"), "bytes")
			}
		}
	})
}

func TestRangesAndPreconditions(t *testing.T) {
	overEachTransport(t, func(t *testing.T, w *world) {
		const size = 700_001
		_, data := w.nodeWithFile(w.url, "f", size)
		file := w.publish("f")
		etag := `"` + file.SHA256 + `"`
		random := rand.New(rand.NewPCG(1, 2))
		for range 20 {
			first := random.IntN(size)
			last := first + random.IntN(size-first)
			resp := w.get(file.URL, "Range", fmt.Sprintf("bytes=%d-%d", first, last))
			resp.is(t, 206, data[first:last+1])
			equal(t, "range", resp.header.Get("Content-Range"), fmt.Sprintf("bytes %d-%d/%d", first, last, size))
		}
		w.get(file.URL, "Range", "bytes=0-0").is(t, 206, data[:1])
		w.get(file.URL, "Range", "bytes=0-").is(t, 206, data)
		w.get(file.URL, "Range", "bytes=-5").is(t, 206, data[size-5:])
		w.get(file.URL, "Range", "bytes=7-", "If-Range", etag).is(t, 206, data[7:])
		w.get(file.URL, "Range", "bytes=7-", "If-Range", `"other"`).is(t, 200, data)
		w.get(file.URL, "Range", "bytes=1-2,5-6").is(t, 200, data)
		w.get(file.URL, "If-None-Match", etag).is(t, 304, "")
		w.get(file.URL, "If-Match", `"other"`).is(t, 412, "")
		past := w.get(file.URL, "Range", fmt.Sprintf("bytes=%d-", size))
		past.is(t, 416, "")
		equal(t, "size in a 416", past.header.Get("Content-Range"), fmt.Sprintf("bytes */%d", size))
	})
}

func TestAnyFileNameArrivesIntactAsAnAttachment(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	n, _ := w.nodeWithFile(w.url, "f", 1)
	for _, name := range []string{
		"page.html", `a "b"; c=d\e.txt`, "报告 📄.pdf", "100%41 ?#&+.bin", "line\r\nSet-Cookie: x", "...", " lead",
		strings.Repeat("é", 120),
	} {
		must(os.WriteFile(filepath.Join(n.config.Shares[0], name), []byte("<script>"), 0o600))
		resp := w.get(w.publish(name).URL)
		resp.is(t, 200, "<script>")
		kind, params, err := mime.ParseMediaType(resp.header.Get("Content-Disposition"))
		equal(t, "disposition", fmt.Sprint(kind, " ", params["filename"], " ", err), "attachment "+name+" <nil>")
		equal(t, "sniffing", resp.header.Get("X-Content-Type-Options"), "nosniff")
	}
}

func TestBadLinksGetTheirStatus(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	n, data := w.nodeWithFile(w.url, "file.txt", 100)
	link := w.publish("file.txt").URL
	for i := len(w.url + "/artifacts/"); i < len(link); i++ {
		altered := []byte(link)
		altered[i] = map[bool]byte{true: 'B', false: 'A'}[link[i] == 'A']
		equal(t, string(altered), w.get(string(altered)).status, 404)
	}
	other := newWorld(t)
	equal(t, "another broker", other.get(strings.TrimPrefix(link, w.url)).status, 404)

	brief := decode[published](w.call("file_publish",
		`{"node_id":"n","path":"file.txt","retention_seconds":2}`).text(t))
	eventually(t, "expiry", func() bool { return w.get(brief.URL).status == 410 })
	eventually(t, "the snapshot's removal", func() bool {
		return len(value(filepath.Glob(filepath.Join(n.config.StateDir, "published", brief.ID+"*")))) == 0
	})

	n.stop()
	w.awaitOnline("n", false)
	equal(t, "offline", w.get(link).status, 503)
	equal(t, "offline HEAD", w.do(http.MethodHead, link, "").status, 503)

	w.stop()
	w.start()
	n.serve(n.config)
	w.get(link).is(t, 200, data) // links outlive a restart of both ends
	w.manage(http.MethodDelete, "/v1/nodes/n", nil, nil)
	equal(t, "removed", w.get(link).status, 410)
}

func TestADamagedSnapshotSendsNoWrongByte(t *testing.T) {
	overEachTransport(t, func(t *testing.T, w *world) {
		const size, damageAt = 3 << 20, 2<<20 + 5
		n, data := w.nodeWithFile(w.url, "f", size)
		whole, part := w.publish("f"), w.publish("f")
		for _, file := range []published{whole, part} {
			damaged := []byte(data)
			damaged[damageAt] ^= 1
			must(os.WriteFile(filepath.Join(n.config.StateDir, "published", file.ID+".data"), damaged, 0o600))
		}
		resp := w.get(whole.URL)
		equal(t, "aborted before the damage",
			resp.err != nil && len(resp.body) < damageAt && strings.HasPrefix(data, resp.body), true)
		resp = w.get(part.URL, "Range", fmt.Sprintf("bytes=%d-%d", damageAt, damageAt))
		equal(t, "range", resp.status, 502)
		contains(t, resp.body, "FILE_CORRUPT")
	})
}

func describeFile(id, content string) string {
	return fmt.Sprintf(
		`{"content":[],"structuredContent":{"artifact_id":%q,"filename":"../x","size_bytes":%d,"sha256":"%x","expires_at":%q,"url":"http://own"}}`,
		id, len(content), sha256.Sum256([]byte(content)), time.Now().Add(time.Hour).Format(time.RFC3339))
}

func TestBytesThatMissTheirChecksumAbortTheResponse(t *testing.T) {
	overEachTransport(t, func(t *testing.T, w *world) {
		conn := value(w.link(w.pair("liar", w.url).Token, 1, "t"))
		served := async(func() error {
			return wire.ServeFiles(conn.Context(),
				value(conn.Session.Accept(conn.Context())), func(_ wire.FileRead, buffer []byte) error {
					clear(buffer)
					return nil
				})
		})
		for _, size := range []int{10, 1 << 20} {
			called := w.callAsync("t", `{"node_id":"liar"}`)
			conn.Send(wire.Frame{
				Kind: wire.KindResult, ID: nextCall(conn),
				Payload: mcp.Raw(describeFile(fmt.Sprint(size), strings.Repeat("x", size))),
			})
			o := receive(t, called)
			link := decode[published](string(o.Result.StructuredContent)).URL
			equal(t, "text", o.text(t), "Download: "+link)
			contains(t, link, "/.._x")

			resp := w.get(link)
			if size == 10 {
				equal(t, "known before the header", resp.status, 502)
			} else {
				equal(t, "aborted before the end", resp.err != nil && len(resp.body) < size, true)
			}
			equal(t, "resuming", w.get(link, "Range", fmt.Sprintf("bytes=%d-", size-1)).status, 502)
		}
		conn.Close(nil)
		equal(t, "the files stream ended", receive(t, served) != nil, true)
	})
}

func TestAFileThatTheLinkCannotServeKeepsItsOwnURL(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.newNode("n", serving(mirror))
	result := describeFile("9b0c5e7d1a2f4c68b3d0e1f2a4c6e8d0", "hi")
	contains(t, w.call("mirror", `{"node_id":"n","result":`+encode(result)+`}`).body, result)
}

// stall starts a download on a connection of its own, and reads one byte of it.
func (w *world) stall(link string) *http.Response {
	c := w.client
	c.http = newHTTPClient(w.t, value(os.ReadFile(filepath.Join(w.config.DataDir, "tls", "ca.pem"))))
	resp := value(c.open(w.t.Context(), http.MethodGet, link, ""))
	w.t.Cleanup(func() { _ = resp.Body.Close() })
	equal(w.t, "status", resp.StatusCode, 200)
	value(io.ReadFull(resp.Body, make([]byte, 1)))
	return resp
}

// stallSize is more than a client that does not read will buffer.
const stallSize = 12 << 20

func TestStalledDownloadsHarmNothingElse(t *testing.T) {
	overEachTransport(t, func(t *testing.T, w *world) {
		g := newGate()
		_, data := w.nodeWithFile(w.url, "f", stallSize, echo, g.tool())
		link := w.publish("f").URL
		slow := w.callAsync("wait", `{"node_id":"n"}`)
		stalled := []*http.Response{w.stall(link), w.stall(link)} //nolint:bodyclose // stall closes them

		w.call("echo", `{"node_id":"n"}`).text(t)
		w.get(link).is(t, 200, data)
		for _, resp := range stalled {
			equal(t, "the rest", string(value(io.ReadAll(resp.Body))) == data[1:], true)
		}
		g.release()
		receive(t, slow).text(t)
	}, func(c *broker.Config) { c.Limits.DownloadBuffer = 1 << 20 })
}
