//go:build linux

package stack

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"

	"github.com/nexusd/nexusd/scripts/internal/netem"
	"github.com/nexusd/nexusd/scripts/internal/proc"
)

// Proxy is the program that ends the clients' TLS at the edge.
type Proxy int

// The proxies.
const (
	Nginx Proxy = iota
	HAProxy
)

// Tunnel is the program that joins the edge to the node. All are encrypted.
type Tunnel int

// The tunnels.
const (
	PlainSSH Tunnel = iota
	CompressedSSH
	Rathole
)

// Peer is a proxy in front of a tunnel in front of the origin.
type Peer struct {
	Proxy  Proxy
	Tunnel Tunnel
	// Rathole is the path of that program.
	Rathole string
	// LargeBodies raises the proxy's buffers. It relays in pieces of that size, so its default would hold them back.
	LargeBodies bool
}

// The configurations of the proxies take the tunnel's address, their own, and the size of a buffer.
const (
	nginxConfig = `daemon off;
worker_processes auto;
pid nginx.pid;
error_log stderr;
events { worker_connections 4096; }
http {
	access_log off;
	client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
	keepalive_requests 100000000;
	upstream tunnel { server %[1]s; keepalive 256; keepalive_requests 100000000; }
	server {
		listen %[2]s ssl;
		ssl_protocols TLSv1.3;
		ssl_certificate edge.pem;
		ssl_certificate_key edge.pem;
		proxy_http_version 1.1;
		proxy_set_header Connection "";
		proxy_buffering off;
		location / { proxy_pass http://tunnel; proxy_buffer_size %[3]d; proxy_buffers 4 %[3]d; }
	}
}
`
	// HAProxy has a thread for each core, and sets TCP_NODELAY, by default.
	haproxyConfig = `global
	maxconn 1024
	tune.bufsize %[3]d
	ssl-default-bind-options ssl-min-ver TLSv1.3
	ssl-default-bind-ciphersuites TLS_AES_128_GCM_SHA256
defaults
	mode http
	timeout connect 10s
	timeout client 10m
	timeout server 10m
listen edge
	bind %[2]s ssl crt "%[4]s"
	http-reuse always
	server tunnel %[1]s pool-purge-delay 10m
`
)

// StartPeer starts the origin, the tunnel and the proxy.
func (e *Env) StartPeer(ctx context.Context, peer Peer) (Stack, error) {
	target, err := e.secureTarget() // rathole uses its certificate too
	if err != nil {
		return nil, err
	}
	tunnel, err := e.startTunnel(ctx, peer)
	if err != nil {
		return nil, err
	}
	address := target.Address
	buffer := map[Proxy]int{Nginx: 4 << 10, HAProxy: 16 << 10}[peer.Proxy] // their defaults
	if peer.LargeBodies {
		buffer = 256 << 10
	}
	config := fmt.Sprintf(nginxConfig, tunnel, address, buffer)
	argv := []string{"nginx", "-e", "stderr", "-p", e.Dir, "-c", e.Path("proxy.conf")}
	if peer.Proxy == HAProxy {
		config = fmt.Sprintf(haproxyConfig, tunnel, address, buffer, e.Path("edge.pem"))
		argv = []string{"haproxy", "-db", "-f", e.Path("proxy.conf")}
	}
	if err := e.write("proxy.conf", config); err != nil {
		return nil, err
	}
	return baseline{target}, e.serve(ctx, e.Network.Edge, address, argv[0], argv...)
}

// startTunnel returns the address at the edge that leads to the origin.
func (e *Env) startTunnel(ctx context.Context, peer Peer) (string, error) {
	originAddress, err := e.startOrigin(ctx)
	if err != nil {
		return "", err
	}
	tunnel, err := e.Network.Edge.FreeAddress(netem.Loopback)
	if err != nil {
		return "", err
	}
	switch peer.Tunnel {
	case PlainSSH:
		err = e.startSSHTunnel(ctx, tunnel, originAddress)
	case CompressedSSH:
		err = e.startSSHTunnel(ctx, tunnel, originAddress, "-C")
	case Rathole:
		err = e.startRathole(ctx, peer.Rathole, tunnel, originAddress)
	}
	if err != nil {
		return "", err
	}
	return tunnel, e.awaitPort(ctx, e.Network.Edge, tunnel, "the tunnel")
}

// RatholeVersion is the release that is compared.
const RatholeVersion = "0.5.0"

// InstallRathole builds rathole into the user's cache, once, and returns its path.
func InstallRathole(ctx context.Context) (string, error) {
	return installOnce(ctx, "rathole", RatholeVersion, "bin", func(prefix string) []string {
		// Not --locked: the release's version of the time crate does not compile with today's Rust.
		return []string{
			"cargo", "install", "rathole", "--version", RatholeVersion, "--root", prefix,
			"--no-default-features", "--features", "server,client,tls",
		}
	})
}

// ratholeConfig is for both ends. Its TLS is OpenSSL's, as the proxies' is. No setting turns Nagle's algorithm off
// between rathole and the proxy, so a reply of several writes can wait 40 ms there.
const ratholeConfig = `[server]
bind_addr = %[1]q
transport = { type = "tls", tcp = { nodelay = true }, tls = { pkcs12 = %[5]q, pkcs12_password = %[4]q } }
services.origin = { bind_addr = %[2]q, token = %[4]q, nodelay = true }

[client]
remote_addr = %[1]q
transport = { type = "tls", tcp = { nodelay = true }, tls = { trusted_root = %[6]q } }
services.origin = { local_addr = %[3]q, token = %[4]q, nodelay = true }
`

func (e *Env) startRathole(ctx context.Context, program, tunnel, originAddress string) error {
	edge := e.Network.Edge
	address, err := edge.FreeAddress(edge.IP)
	if err != nil {
		return err
	}
	secret, identity, certificate := rand.Text(), e.Path("edge.p12"), e.Path("edge.pem")
	err = errors.Join(
		proc.Run(proc.Command(ctx, "openssl", "pkcs12", "-export", "-in", certificate, "-out", identity,
			"-passout", "pass:"+secret)),
		e.write("rathole.toml",
			fmt.Sprintf(ratholeConfig, address, tunnel, originAddress, secret, identity, certificate)))
	if err != nil {
		return err
	}
	if err := e.serve(ctx, edge, address, "rathole's server", program, "--server", e.Path("rathole.toml")); err != nil {
		return err
	}
	return e.run(e.Network.Node, "rathole's client", program, "--client", e.Path("rathole.toml"))
}
