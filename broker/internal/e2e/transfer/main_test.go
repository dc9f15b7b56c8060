// Package transfer tests uploads and copies between nodes, also while links, nodes, brokers and disks fail.
package transfer

import (
	"crypto/sha256"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// largeSize makes the broker ask for lanes.
const largeSize = 6<<20 + 123

func random(size int) string { return string(testbed.RandomBytes(size)) }
func sum(data string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(data))) }

// folder is a share.
type folder string

// newWritableNode starts the node "n" with an empty writable share. endpoint is the broker's URL, or a relay's.
func newWritableNode(b *testbed.Broker, endpoint string) (*testbed.Node, folder) {
	dir := b.T.TempDir()
	return b.Pair("n", endpoint).Connect(agentlink.Config{WriteShares: []string{dir}}), folder(dir)
}

// startNode runs the real agentlink as the node "n", which must be paired, with the writable share "in".
func startNode(d *testbed.Daemon) (*testbed.Process, folder) {
	d.Sh("mkdir -p in")
	process := d.Start("agentlink run --share-write in")
	process.Find(d.T, "(linked to the broker)")
	return process, folder(filepath.Join(d.Home(), "in"))
}

// newDaemon starts a broker that keeps its address when it is restarted, and pairs the node "n".
func newDaemon(t *testing.T) *testbed.Daemon {
	d := &testbed.Daemon{Machine: testbed.NewMachine(t, "NEXUS_DRAIN_TIMEOUT=100ms"), T: t}
	d.Address = fmt.Sprint("127.0.0.1:", testbed.FreePort())
	d.StartBroker()
	d.Token = d.NewToken("everything")
	d.Pair("n")
	return d
}

func (f folder) path(name string) string { return filepath.Join(string(f), name) }

func (f folder) write(name, content string) {
	must.Do(os.MkdirAll(filepath.Dir(f.path(name)), 0o755))
	must.Do(os.WriteFile(f.path(name), []byte(content), 0o644))
}

func (f folder) holds(t *testing.T, name, content string) {
	t.Helper()
	check.Equal(t, "the SHA-256 of "+name, sum(string(must.Get(os.ReadFile(f.path(name))))), sum(content))
}

// names lists everything in the folder, hidden or not.
func (f folder) names() string {
	var names []string
	_ = fs.WalkDir(os.DirFS(string(f)), ".", func(path string, _ fs.DirEntry, _ error) error { // entries may vanish
		names = append(names, path)
		return nil
	})
	return strings.Join(names[1:], " ")
}

// part returns the path of the one unfinished upload.
func (f folder) part(t *testing.T) string {
	t.Helper()
	parts := must.Get(filepath.Glob(f.path(".*")))
	check.Equal(t, "parts", len(parts), 1)
	return parts[0]
}

// uploadLink calls file_upload on the node "n". more holds further members of its arguments.
func uploadLink(c testbed.Client, path string, more ...string) string {
	c.T.Helper()
	members := append([]string{`"node_id":"n","path":` + must.Encode(path)}, more...)
	return must.Decode[struct{ URL string }](c.Call("file_upload", "{"+strings.Join(members, ",")+"}").Text(c.T)).URL
}

const overwrite = `"overwrite":true`

func describing(data string) string {
	return fmt.Sprintf(`"size_bytes":%d,"sha256":%q`, len(data), sum(data))
}

func put(c testbed.Client, link, body string, headers ...string) testbed.Response {
	return c.WithToken("").Do(http.MethodPut, link, body, headers...)
}

// putFrom sends data from offset on.
func putFrom(c testbed.Client, link, data string, offset int) testbed.Response {
	return put(c, link, data[offset:], "Content-Range", fmt.Sprintf("bytes %d-%d/%d", offset, len(data)-1, len(data)))
}

// received is what HEAD says, or -1 if that fails.
func received(c testbed.Client, link string) int {
	resp := c.WithToken("").Do(http.MethodHead, link, "")
	if resp.Status != http.StatusOK {
		return -1
	}
	check.Equal(c.T, "Content-Length", resp.Header.Get("Content-Length"), resp.Header.Get("Upload-Offset"))
	return must.Get(strconv.Atoi(resp.Header.Get("Upload-Offset")))
}

// openPut is a PUT whose body the test gives piece by piece.
type openPut struct {
	client testbed.Client
	link   string
	body   *io.PipeWriter
	sent   int
	answer <-chan testbed.Response
}

// startPut sends a body of size bytes, or a chunked one if that is -1.
func startPut(c testbed.Client, link string, size int) *openPut {
	body, feed := io.Pipe()
	c.T.Cleanup(func() { feed.CloseWithError(io.ErrUnexpectedEOF) })
	request := must.Get(http.NewRequestWithContext(c.T.Context(), http.MethodPut, link, body))
	request.ContentLength = int64(size)
	return &openPut{client: c, link: link, body: feed, answer: testbed.Async(func() testbed.Response {
		resp, err := c.HTTP.Do(request)
		if err != nil {
			return testbed.Response{Err: err}
		}
		defer resp.Body.Close()
		text, err := io.ReadAll(resp.Body)
		return testbed.Response{Status: resp.StatusCode, Body: string(text), Err: err}
	})}
}

// send waits until the node has every byte so far.
func (p *openPut) send(piece string) *openPut {
	p.client.T.Helper()
	p.sent += must.Get(io.WriteString(p.body, piece))
	check.Eventually(p.client.T, fmt.Sprint(p.sent, " bytes on the node"), func() bool {
		return received(p.client, p.link) == p.sent
	})
	return p
}

func (p *openPut) finish(rest string) testbed.Response {
	p.client.T.Helper()
	_, _ = io.WriteString(p.body, rest) // the answer says why that failed
	must.Do(p.body.Close())
	return check.Receive(p.client.T, p.answer)
}

// abort breaks the request off.
func (p *openPut) abort() {
	p.body.CloseWithError(io.ErrUnexpectedEOF)
	check.Receive(p.client.T, p.answer)
}

// audited waits for so many records of an action, and returns each one's credential, outcome and bytes, oldest first.
func audited(b *testbed.Broker, action string, count int) (text string) {
	b.T.Helper()
	check.Eventually(b.T, fmt.Sprint(count, " records of ", action), func() bool {
		return len(b.AuditRecords("action="+action)) == count
	})
	records := b.AuditRecords("action=" + action)
	// Several brokers write theirs in batches.
	slices.SortStableFunc(records, func(a, b audit.Record) int { return a.Time.Compare(b.Time) })
	for _, r := range records {
		text += fmt.Sprintf("%s %s %s %d; ", r.Who, r.Node, r.Outcome, r.RequestBytes+r.ResultBytes)
	}
	return strings.TrimSuffix(text, "; ")
}
