package e2e

import (
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

func TestSharingAHomeFolderSharesNoHiddenFile(t *testing.T) {
	t.Parallel()
	m := newMachine(t)
	secrets := []string{".ssh/id_ed25519", ".aws/credentials", ".env", "project/.git/config", ".netrc"}
	home := t.TempDir()
	for _, name := range append(secrets, "project/notes.txt") {
		must(os.MkdirAll(filepath.Dir(filepath.Join(home, name)), 0o700))
		must(os.WriteFile(filepath.Join(home, name), []byte("text of "+name), 0o600))
	}
	_, address := m.serve("--self-signed --listen 127.0.0.1:0")
	m.pair("n")
	node := m.start("agentlink run --share " + home)
	m.awaitOnline()
	c := m.client(address, m.newToken("reader --read-only"))
	at := func(path string) string { return `{"node_id":"n","path":"` + path + `"}` }
	for _, name := range secrets {
		c.call("read_file", at(name)).fails(t, "--share-hidden")
		c.call("file_publish", at(name)).fails(t, "--share-hidden")
	}
	lacks(t, c.call("list_dir", at(".")).text(t), ".ssh", ".env")
	published := c.call("file_publish", at("."))
	contains(t, published.text(t), `"hidden_left_out":5`, "--share-hidden")
	address = decode[struct{ URL string }](string(published.Result.StructuredContent)).URL
	archive := filepath.Join(t.TempDir(), "home.tar.gz")
	must(os.WriteFile(archive, []byte(c.get(value(url.Parse(address)).RequestURI()).body), 0o600))
	equal(t, "the archive's content", m.sh("tar xzOf "+archive), "text of project/notes.txt")

	node.end(syscall.SIGTERM)
	m.start("env AGENTLINK_SHARE_HIDDEN=true agentlink run --share " + home)
	eventually(t, "a hidden file", func() bool {
		return strings.Contains(c.call("read_file", at(".env")).body, "text of .env")
	})
}
