package testbed

import (
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// RandomBytes returns the same random bytes for the same size.
func RandomBytes(size int) []byte {
	data := make([]byte, size)
	must.Get(rand.NewChaCha8([32]byte{byte(size)}).Read(data))
	return data
}

// NewNodeWithFile returns the node "n", which shares one file, and that file's content.
func (b *Broker) NewNodeWithFile(endpoint, name string, size int, tools ...agentlink.Tool) (*Node, string) {
	dir := b.T.TempDir()
	data := RandomBytes(size)
	must.Do(os.WriteFile(filepath.Join(dir, name), data, 0o600))
	config := agentlink.Config{Shares: []string{dir}, ShareHidden: true, Tools: tools}
	return b.Pair("n", endpoint).Connect(config), string(data)
}

// PublishedFile is the result of file_publish.
type PublishedFile struct {
	URL    string
	ID     string `json:"artifact_id"`
	SHA256 string
}

// Publish publishes a file of the node "n".
func (c Client) Publish(path string) PublishedFile {
	c.T.Helper()
	o := c.Call("file_publish", `{"node_id":"n","path":`+must.Encode(path)+`}`)
	check.Equal(c.T, "the text repeats the data", o.Text(c.T), string(o.Result.StructuredContent))
	return must.Decode[PublishedFile](o.Text(c.T))
}

// StallDownload starts a download on a connection of its own, and reads one byte of it.
func (b *Broker) StallDownload(link string) *http.Response {
	c := b.Client
	c.HTTP = b.NewHTTPClient()
	resp := must.Get(c.Open(b.T.Context(), http.MethodGet, link, ""))
	b.T.Cleanup(func() { _ = resp.Body.Close() })
	check.Equal(b.T, "status", resp.StatusCode, 200)
	must.Get(io.ReadFull(resp.Body, make([]byte, 1)))
	return resp
}

// StallSize is more than a client that does not read will buffer.
const StallSize = 12 << 20
