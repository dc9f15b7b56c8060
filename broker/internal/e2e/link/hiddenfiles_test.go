package link

import (
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestSharingAHomeFolderSharesNoHiddenFile(t *testing.T) {
	t.Parallel()
	m := testbed.NewMachine(t)
	secrets := []string{".ssh/id_ed25519", ".aws/credentials", ".env", "project/.git/config", ".netrc"}
	home := t.TempDir()
	for _, name := range append(secrets, "project/notes.txt") {
		must.Do(os.MkdirAll(filepath.Dir(filepath.Join(home, name)), 0o700))
		must.Do(os.WriteFile(filepath.Join(home, name), []byte("text of "+name), 0o600))
	}
	_, address := m.Serve("--self-signed --listen 127.0.0.1:0")
	m.Pair("n")
	node := m.Start("agentlink run --share " + home)
	m.AwaitOnline()
	c := m.NewClient(address, m.NewToken("reader --read-only"))
	at := func(path string) string { return `{"node_id":"n","path":"` + path + `"}` }
	for _, name := range secrets {
		c.Call("read_file", at(name)).Fails(t, "--share-hidden")
		c.Call("file_publish", at(name)).Fails(t, "--share-hidden")
	}
	check.Lacks(t, c.Call("list_dir", at(".")).Text(t), ".ssh", ".env")
	published := c.Call("file_publish", at("."))
	check.Contains(t, published.Text(t), `"hidden_left_out":5`, "--share-hidden")
	address = must.Decode[struct{ URL string }](string(published.Result.StructuredContent)).URL
	archive := filepath.Join(t.TempDir(), "home.tar.gz")
	must.Do(os.WriteFile(archive, []byte(c.Get(must.Get(url.Parse(address)).RequestURI()).Body), 0o600))
	check.Equal(t, "the archive's content", m.Sh("tar xzOf "+archive), "text of project/notes.txt")

	node.Stop(syscall.SIGTERM)
	m.Start("env AGENTLINK_SHARE_HIDDEN=true agentlink run --share " + home)
	check.Eventually(t, "a hidden file", func() bool {
		return strings.Contains(c.Call("read_file", at(".env")).Body, "text of .env")
	})
}
