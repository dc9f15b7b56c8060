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
	"time"

	"github.com/nexusd/nexusd/scripts/internal/load"
	"github.com/nexusd/nexusd/scripts/internal/netem"
	"github.com/nexusd/nexusd/scripts/internal/origin"
	"github.com/nexusd/nexusd/scripts/internal/proc"
)

// nginxConfig is nginx at its best. Without buffering it relays in pieces of
// proxy_buffer_size, so the default of 4k would hold downloads back.
const nginxConfig = `daemon off;
worker_processes auto;
pid nginx.pid;
error_log stderr;
events { worker_connections 4096; }
http {
	access_log off;
	client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
	keepalive_requests 100000000;
	upstream tunnel { server %s; keepalive 256; keepalive_requests 100000000; }
	server {
		listen %s ssl;
		ssl_protocols TLSv1.3;
		ssl_certificate edge.pem;
		ssl_certificate_key edge.pem;
		proxy_http_version 1.1;
		proxy_set_header Connection "";
		proxy_buffering off;
		location / { proxy_pass http://tunnel; }
		location ` + origin.FilesPath + ` { proxy_pass http://tunnel; proxy_buffer_size 256k; proxy_buffers 4 256k; }
	}
}
`

// baseline is a stack of other programs.
type baseline struct{ target load.Target }

func (p baseline) Target() load.Target                    { return p.target }
func (baseline) FilePath(context.Context) (string, error) { return origin.FilesPath + FileName, nil }
func (baseline) Verify(context.Context) error             { return nil }

// StartNginx starts nginx in front of ssh -R in front of the origin.
func (e *Env) StartNginx(ctx context.Context) (Stack, error) {
	originAddress, err := e.startOrigin(ctx)
	if err != nil {
		return nil, err
	}
	tunnel, err := e.startTunnel(ctx, originAddress)
	if err != nil {
		return nil, err
	}
	edge := e.Network.Edge
	address, err := edge.FreeAddress(edge.IP)
	if err != nil {
		return nil, err
	}
	certificate, err := selfSigned(edge.IP)
	if err != nil {
		return nil, err
	}
	config := fmt.Sprintf(nginxConfig, tunnel, address)
	if err := errors.Join(e.write("edge.pem", certificate), e.write("nginx.conf", config)); err != nil {
		return nil, err
	}
	target := e.target(address)
	if target.TLS, err = tlsTrusting(e.Path("edge.pem")); err != nil {
		return nil, err
	}
	argv := []string{"nginx", "-e", "stderr", "-p", e.Dir, "-c", e.Path("nginx.conf")}
	return baseline{target}, e.serve(ctx, edge, address, "nginx", argv...)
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

// startTunnel runs an sshd of our own at the edge and ssh -R on the node. It
// returns the address at the edge that leads to originAddress.
func (e *Env) startTunnel(ctx context.Context, originAddress string) (string, error) {
	edge := e.Network.Edge
	if err := e.prepareSSH(ctx); err != nil {
		return "", err
	}
	address, err := e.startSSHD(ctx, edge)
	if err != nil {
		return "", err
	}
	tunnel, err := edge.FreeAddress(netem.Loopback)
	if err != nil {
		return "", err
	}
	// An idle command in place of -N: sshd turns Nagle's algorithm off only for a session.
	err = e.run(e.Network.Node, "ssh", "ssh", "-F", e.Path("ssh_config"), "-R", tunnel+":"+originAddress,
		"ssh://"+address, "cat")
	if err != nil {
		return "", err
	}
	return tunnel, e.awaitPort(ctx, edge, tunnel, "the ssh tunnel")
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
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	prefix := filepath.Join(cache, "nexusd-bench", "mcp-proxy-"+MCPProxyVersion)
	program := filepath.Join(prefix, "node_modules", ".bin", "mcp-proxy")
	if _, err := os.Stat(program); err == nil {
		return program, nil
	}
	install := exec.CommandContext(ctx, "npm", "install", "--prefix", prefix, "--ignore-scripts", "--no-audit",
		"--no-fund", "mcp-proxy@"+MCPProxyVersion)
	if err := proc.Run(install); err != nil {
		return "", fmt.Errorf("cannot install mcp-proxy: %w", err)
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
