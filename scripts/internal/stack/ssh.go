//go:build linux

package stack

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"

	"github.com/nexusd/nexusd/scripts/internal/netem"
	"github.com/nexusd/nexusd/scripts/internal/proc"
)

const sshdConfig = `ListenAddress %[1]s
HostKey "%[2]s/host_key"
AuthorizedKeysFile "%[2]s/user_key.pub"
AuthenticationMethods publickey
PidFile none
StrictModes no
UsePAM no
`

const sshConfig = `IdentityFile "%[1]s/user_key"
IdentitiesOnly yes
UserKnownHostsFile "%[1]s/known_hosts"
StrictHostKeyChecking accept-new
BatchMode yes
Ciphers aes128-gcm@openssh.com
Compression no
ExitOnForwardFailure yes
`

// startTunnel runs an sshd of our own at the edge and ssh -R on the node. It
// returns the address at the edge that leads to originAddress.
func (s *Env) startTunnel(ctx context.Context, originAddress string) (string, error) {
	edge := s.Network.Edge
	address, err := edge.FreeAddress(edge.IP)
	if err != nil {
		return "", err
	}
	if err := s.prepareSSH(ctx, address); err != nil {
		return "", err
	}
	sshd, err := exec.LookPath("sshd") // it insists on an absolute path
	if err != nil {
		return "", err
	}
	if err := s.serve(ctx, edge, address, "sshd", sshd, "-D", "-e", "-f", s.path("sshd_config")); err != nil {
		return "", err
	}
	tunnel, err := edge.FreeAddress(netem.Loopback)
	if err != nil {
		return "", err
	}
	// An idle command in place of -N: sshd turns Nagle's algorithm off only for a session.
	err = s.run(s.Network.Node, "ssh", "ssh", "-F", s.path("ssh_config"), "-R", tunnel+":"+originAddress,
		"ssh://"+address, "cat")
	if err != nil {
		return "", err
	}
	return tunnel, s.awaitPort(ctx, edge, tunnel, "the ssh tunnel")
}

func (s *Env) prepareSSH(ctx context.Context, address string) error {
	for _, key := range []string{"host_key", "user_key"} {
		if _, err := proc.Output(proc.Command(ctx, "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", s.path(key))); err != nil {
			return err
		}
	}
	// As root, sshd needs the empty folder that its service would have made.
	if os.Geteuid() == 0 {
		if err := os.MkdirAll("/run/sshd", 0o755); err != nil {
			return err
		}
	}
	return errors.Join(s.write("sshd_config", fmt.Sprintf(sshdConfig, address, s.Dir)),
		s.write("ssh_config", fmt.Sprintf(sshConfig, s.Dir)))
}
