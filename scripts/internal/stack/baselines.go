//go:build linux

package stack

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/load"
	"github.com/nexusd/nexusd/scripts/internal/netem"
	"github.com/nexusd/nexusd/scripts/internal/origin"
	"github.com/nexusd/nexusd/scripts/internal/proc"
)

// baseline is a stack of other programs.
type baseline struct{ target load.Target }

func (p baseline) Target() load.Target                    { return p.target }
func (baseline) FilePath(context.Context) (string, error) { return origin.FilesPath + FileName, nil }
func (baseline) Verify(context.Context) error             { return nil }

// StartBareServer starts the origin at the edge, with TLS and nothing in front of it.
func (e *Env) StartBareServer(ctx context.Context) (Stack, error) {
	target, err := e.secureTarget()
	if err != nil {
		return nil, err
	}
	return baseline{target}, e.serve(ctx, e.Network.Edge, target.Address, "the origin",
		os.Args[0], tlsOriginRole, target.Address, e.Path("edge.pem"))
}

// secureTarget picks a free address at the edge, and writes its certificate and key to edge.pem.
func (e *Env) secureTarget() (load.Target, error) {
	edge := e.Network.Edge
	certificate, certificateErr := selfSigned(edge.IP)
	address, addressErr := edge.FreeAddress(edge.IP)
	target := e.target(address)
	err := errors.Join(certificateErr, addressErr, e.write("edge.pem", certificate))
	if err == nil {
		target.TLS, err = tlsTrusting(e.Path("edge.pem"))
	}
	return target, err
}

// selfSigned returns a certificate and its key in PEM, on the broker's curve.
func selfSigned(ip string) (string, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return "", err
	}
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "bench"}, IPAddresses: []net.IP{net.ParseIP(ip)},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(24 * time.Hour),
	}
	certificate, certificateErr := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	keyBytes, keyErr := x509.MarshalPKCS8PrivateKey(key)
	encode := func(kind string, der []byte) string {
		return string(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}))
	}
	return encode("CERTIFICATE", certificate) + encode("PRIVATE KEY", keyBytes), errors.Join(certificateErr, keyErr)
}

const sshdConfig = `HostKey "%[1]s/host_key"
AuthorizedKeysFile "%[1]s/user_key.pub"
AuthenticationMethods publickey
PidFile none
StrictModes no
UsePAM no
Subsystem sftp internal-sftp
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

// startSSHTunnel runs an sshd of our own at the edge and ssh -R on the node.
func (e *Env) startSSHTunnel(ctx context.Context, tunnel, originAddress string, options ...string) error {
	if err := e.prepareSSH(ctx); err != nil {
		return err
	}
	address, err := e.startSSHD(ctx, e.Network.Edge)
	if err != nil {
		return err
	}
	// An idle command in place of -N: sshd turns Nagle's algorithm off only for a session.
	return e.run(e.Network.Node, "ssh", slices.Concat([]string{"ssh"}, options,
		[]string{"-F", e.Path("ssh_config"), "-R", tunnel + ":" + originAddress, "ssh://" + address, "cat"})...)
}

func (e *Env) prepareSSH(ctx context.Context) error {
	for _, key := range []string{"host_key", "user_key"} {
		keygen := proc.Command(ctx, "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", e.Path(key))
		if err := proc.Run(keygen); err != nil {
			return err
		}
	}
	// As root, sshd needs the empty folder that its service would have made.
	if os.Geteuid() == 0 {
		if err := os.MkdirAll("/run/sshd", 0o755); err != nil {
			return err
		}
	}
	return errors.Join(e.write("sshd_config", fmt.Sprintf(sshdConfig, e.Dir)),
		e.write("ssh_config", fmt.Sprintf(sshConfig, e.Dir)))
}

// MCPProxyVersion is the release that is compared.
const MCPProxyVersion = "6.11.8"

// InstallMCPProxy puts mcp-proxy in the user's cache, once, and returns its path.
func InstallMCPProxy(ctx context.Context) (string, error) {
	return installOnce(ctx, "mcp-proxy", MCPProxyVersion, "node_modules/.bin", func(prefix string) []string {
		return []string{
			"npm", "install", "--prefix", prefix, "--ignore-scripts", "--no-audit", "--no-fund",
			"mcp-proxy@" + MCPProxyVersion,
		}
	})
}

// installOnce returns the path of a program in the user's cache. If it is not there, command puts it in prefix/binDir.
func installOnce(
	ctx context.Context, name, version, binDir string, command func(prefix string) []string,
) (string, error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	prefix := filepath.Join(cache, "nexusd-bench", name+"-"+version)
	program := filepath.Join(prefix, binDir, name)
	if _, err := os.Stat(program); err == nil {
		return program, nil
	}
	argv := command(prefix)
	fmt.Fprintf(os.Stderr, "Installing %s %s in %s with %s.\n", name, version, prefix, argv[0])
	if err := proc.Run(exec.CommandContext(ctx, argv[0], argv[1:]...)); err != nil {
		return "", fmt.Errorf("cannot install %s: %w", name, err)
	}
	return program, nil
}

// StartMCPProxy starts mcp-proxy on the stdio origin. It has an easier job than
// Nexusd: plain HTTP, no authentication, no tunnel and no store of events to replay.
func (e *Env) StartMCPProxy(ctx context.Context, program string) (Stack, error) {
	address, err := e.Network.Edge.FreeAddress(netem.Loopback)
	if err != nil {
		return nil, err
	}
	host, port, _ := net.SplitHostPort(address) // it is a listener's
	return baseline{e.target(address)}, e.serve(ctx, e.Network.Edge, address, "mcp-proxy",
		program, "--host", host, "--port", port, "--server", "stream", "--no-eventStore", "--",
		os.Args[0], stdioOriginRole)
}
