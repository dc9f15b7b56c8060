package e2e

import (
	"bytes"
	"cmp"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
)

// besideBundled adds to a list of names those that the real nexusd has for a token that is not narrowed.
func besideBundled(names string) string {
	return strings.Replace(names, "agentdock_context",
		"agentdock_context private_note_manage recall_maintain recall_read recall_search recall_write "+
			"workflow_template_manage", 1)
}

// hub is the real nexusd on a fresh data directory, with its bundled plugins, and a token for everything.
type hub struct {
	*machine
	client
	t      *testing.T
	broker *process
	// address is where it listens. Empty means any port.
	address string
}

func newHub(t *testing.T) *hub {
	h := &hub{machine: newMachine(t), t: t}
	h.startBroker()
	h.token = h.newToken("everything")
	return h
}

func (h *hub) startBroker() {
	var address string
	h.broker, address = h.serve("--self-signed --listen " + cmp.Or(h.address, "127.0.0.1:0"))
	h.client = h.machine.client(address, h.token)
	eventually(h.t, "readiness", func() bool { return h.get("/readyz").status == http.StatusOK })
}

// crashBroker kills the broker, and starts it again.
func (h *hub) crashBroker() {
	h.broker.end(syscall.SIGKILL)
	h.startBroker()
}

func (h *hub) plugin(name string) pluginhost.Info {
	plugins := decode[[]pluginhost.Info](h.sh("nexusd plugin list --json"))
	return plugins[slices.IndexFunc(plugins, func(p pluginhost.Info) bool { return p.Name == name })]
}

// crashPlugin kills a plugin's process, and waits for the next.
func (h *hub) crashPlugin(name string) {
	h.t.Helper()
	old := h.plugin(name).PID
	equal(h.t, name+" is running", old > 0, true)
	must(syscall.Kill(old, syscall.SIGKILL))
	eventually(h.t, "a new process of "+name, func() bool {
		return !slices.Contains([]int{0, old}, h.plugin(name).PID)
	})
}

// onDisk lists the files of the data directory that hold text.
func (h *hub) onDisk(text string) []string { return filesWith(h.dataDir, text) }

func filesWith(dir, text string) (files []string) {
	must(filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() && bytes.Contains(value(os.ReadFile(path)), []byte(text)) {
			files = append(files, path)
		}
		return err
	}))
	return files
}
