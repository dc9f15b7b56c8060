//go:build linux

package stack

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/scripts/internal/netem"
	"github.com/nexusd/nexusd/scripts/internal/proc"
)

// A Copier brings a file or folder of Env.Share to the same name in Env.Inbox.
type Copier struct {
	Name string
	Copy func(ctx context.Context, name string) error
}

const targetName = "target"

// Inbox is the folder that uploads and copies go to.
func (e *Env) Inbox() string { return e.Path("inbox") }

// SSH is an sshd on the node's host, and another as a jump host at the edge.
type SSH struct {
	env        *Env
	jump, node string // addresses
}

// StartSSH starts both.
func (e *Env) StartSSH(ctx context.Context) (*SSH, error) {
	s := &SSH{env: e}
	err := cmp.Or(os.Mkdir(e.Inbox(), 0o700), e.prepareSSH(ctx))
	if err == nil {
		s.jump, err = e.startSSHD(ctx, e.Network.Edge)
	}
	if err == nil {
		s.node, err = e.startSSHD(ctx, e.Network.Node)
	}
	return s, err
}

// run runs a client at the edge.
func (s *SSH) run(ctx context.Context, argv ...string) error {
	return s.env.Network.Edge.Enter(func() error { return proc.Run(proc.Command(ctx, argv...)) })
}

func (s *SSH) remote(path string) string { return "scp://" + s.node + "/" + path }

// SCP sends from the edge, through the jump host.
func (s *SSH) SCP() Copier {
	return Copier{"scp", func(ctx context.Context, name string) error {
		return s.run(ctx, "scp", "-F", s.env.Path("ssh_config"), "-J", s.jump, filepath.Join(s.env.Share, name),
			s.remote(s.env.Inbox()))
	}}
}

// SCPBetweenNodes runs on the jump host, so its bytes cross the link twice, as a broker's do.
func (s *SSH) SCPBetweenNodes() Copier {
	return Copier{"scp", func(ctx context.Context, name string) error {
		return s.run(ctx, "scp", "-F", s.env.Path("ssh_config"), "-3", s.remote(filepath.Join(s.env.Share, name)),
			s.remote(s.env.Inbox()))
	}}
}

// Rsync has the easiest job: it goes straight to the node, and so crosses the link once.
func (s *SSH) Rsync() Copier {
	host, port, _ := net.SplitHostPort(s.node) // it is a listener's
	return Copier{"rsync", func(ctx context.Context, name string) error {
		return s.run(ctx, "rsync", "-a", "-e", fmt.Sprintf("ssh -F '%s' -p %s", s.env.Path("ssh_config"), port),
			filepath.Join(s.env.Share, name), host+":"+s.env.Inbox()+"/")
	}}
}

// startSSHD needs prepareSSH, and returns the address.
func (e *Env) startSSHD(ctx context.Context, host *netem.Host) (string, error) {
	address, err := host.FreeAddress(host.IP)
	if err != nil {
		return "", err
	}
	sshd, err := exec.LookPath("sshd") // it insists on an absolute path
	if err != nil {
		return "", err
	}
	return address, e.serve(ctx, host, address, "sshd",
		sshd, "-D", "-e", "-f", e.Path("sshd_config"), "-o", "ListenAddress="+address)
}

// AddTarget starts a second node beside the first, which writes to Env.Inbox.
func (n *Nexusd) AddTarget(ctx context.Context) (*proc.Process, error) {
	target, err := n.StartAgentlink(ctx, targetName, n.Endpoint(), "--transport", n.transport, "--share-write",
		n.Env.Inbox())
	if err != nil {
		return nil, err
	}
	n.nodes++
	return target, n.awaitVerified(ctx)
}

// uploadLink is that of a file on the first node.
func (n *Nexusd) uploadLink(ctx context.Context, name string) (string, error) {
	result := n.Client(0).Call(ctx, "file_upload", fmt.Sprintf(`{"node_id":%q,"path":%q}`, nodeName, name))
	var prepared struct{ URL string }
	err := cmp.Or(result.Err(), json.Unmarshal([]byte(result.Text), &prepared))
	return prepared.URL, err
}

// Put sends size bytes from the edge to a file on the first node, over HTTP/1.1.
func (n *Nexusd) Put(ctx context.Context, name string, body io.Reader, size int64) error {
	link, err := n.uploadLink(ctx, name)
	if err != nil {
		return err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPut, link, body)
	if err != nil {
		return err
	}
	request.ContentLength = size
	response, err := n.Client(0).HTTP.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusCreated {
		return fault.FromResponse(response)
	}
	return nil
}

// Upload calls file_upload, and sends the file with the real curl.
func (n *Nexusd) Upload() Copier {
	return Copier{"curl", func(ctx context.Context, name string) error {
		link, err := n.uploadLink(ctx, name)
		if err != nil {
			return err
		}
		curl := proc.Command(ctx, "curl", "-sS", "--fail-with-body", "--cacert", n.caFile,
			"-T", filepath.Join(n.Env.Share, name), link)
		return n.Env.Network.Edge.Enter(func() error { return proc.Run(curl) })
	}}
}

// FleetCopy copies from the first node to that of AddTarget.
func (n *Nexusd) FleetCopy() Copier {
	return Copier{"fleet_copy", func(ctx context.Context, name string) error {
		return n.CopyTo(ctx, filepath.Join(n.Env.Share, name), name)
	}}
}

// CopyTo is FleetCopy for any two paths.
func (n *Nexusd) CopyTo(ctx context.Context, from, to string) error {
	return n.Client(0).Call(ctx, "fleet_copy", fmt.Sprintf(
		`{"from_node":%q,"from_path":%q,"to_node":%q,"to_path":%q,"wait_seconds":3600}`, nodeName, from, targetName,
		to)).Err()
}
