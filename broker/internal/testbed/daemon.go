package testbed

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

	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/wire"
)

// WithBundledTools adds to a list of names those that the real nexusd has for a token that is not narrowed.
func WithBundledTools(names string) string {
	return strings.Replace(names, "agentdock_context",
		"agentdock_context private_note_manage recall_maintain recall_read recall_search recall_write "+
			"workflow_template_manage", 1)
}

// Daemon is the real nexusd on a fresh data directory, with its bundled plugins, and a token for everything.
type Daemon struct {
	*Machine
	Client
	T       *testing.T
	Process *Process
	// Address is where it listens. Empty means any port.
	Address string
}

// NewDaemon starts the real nexusd with these further variables, such as "NEXUS_LOG_LEVEL=debug".
func NewDaemon(t *testing.T, env ...string) *Daemon {
	d := &Daemon{Machine: NewMachine(t, env...), T: t}
	d.StartBroker()
	d.Token = d.NewToken("everything")
	return d
}

// StartBroker starts the process, and waits until it is ready.
func (d *Daemon) StartBroker() {
	var address string
	if Balanced() {
		address = d.startBalanced()
	} else {
		d.Process, address = d.Serve("--self-signed --listen " + cmp.Or(d.Address, "127.0.0.1:0"))
	}
	d.Client = d.NewClient(address, d.Token)
	awaitReadiness(d.Client)
}

func awaitReadiness(c Client) {
	check.Eventually(c.T, "readiness", func() bool { return c.Get("/readyz").Status == http.StatusOK })
}

// CrashAndRestart kills the broker, and starts it again.
func (d *Daemon) CrashAndRestart() {
	d.Process.Stop(syscall.SIGKILL)
	d.StartBroker()
}

// Plugin describes a plugin.
func (d *Daemon) Plugin(name string) pluginhost.Info {
	plugins := must.Decode[[]pluginhost.Info](d.Sh("nexusd plugin list --json"))
	return plugins[slices.IndexFunc(plugins, func(p pluginhost.Info) bool { return p.Name == name })]
}

// FilesContaining lists the files of the data directory that hold text.
func (d *Daemon) FilesContaining(text string) []string { return FilesContaining(d.DataDir, text) }

// FilesContaining lists the files below dir that hold text. For the data directory of Balanced brokers, it searches
// all of theirs, and their database.
func FilesContaining(dir, text string) (files []string) {
	if l, isBalanced := balancers.Load(dir); isBalanced {
		files = l.(*balancer).othersContaining(text)
	}
	must.Do(filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() && bytes.Contains(must.Get(os.ReadFile(path)), []byte(text)) {
			files = append(files, path)
		}
		return err
	}))
	return files
}

// NewAgentlinkDevice returns a client with the device token of an agentlink that was paired with trust.
func (d *Daemon) NewAgentlinkDevice(name string) Client {
	request := wire.PairRequest{
		Code: must.Decode[admin.Pairing](d.Sh("nexusd pair --json --trust")).Code, DeviceID: "device_" + name,
		Name: name, Kind: wire.NodeKind,
	}
	resp := d.WithToken("").Do(http.MethodPost, "/v1/nodes/pair", must.Encode(request))
	token := must.Decode[wire.PairResponse](resp.Body).DeviceToken
	check.Equal(d.T, "agentlink has paired", token != "", true)
	return d.WithToken(token)
}
