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
	"time"

	"github.com/nexusd/nexusd/scripts/internal/load"
	"github.com/nexusd/nexusd/scripts/internal/origin"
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

// peer is a stack of other programs.
type baseline struct{ target load.Target }

func (p baseline) Target() load.Target                    { return p.target }
func (baseline) FilePath(context.Context) (string, error) { return origin.FilesPath + FileName, nil }
func (baseline) Verify(context.Context) error             { return nil }

// StartNginx starts nginx in front of ssh -R in front of the origin.
func (s *Env) StartNginx(ctx context.Context) (Stack, error) {
	originAddress, err := s.startOrigin(ctx)
	if err != nil {
		return nil, err
	}
	tunnel, err := s.startTunnel(ctx, originAddress)
	if err != nil {
		return nil, err
	}
	edge := s.Network.Edge
	address, err := edge.FreeAddress(edge.IP)
	if err != nil {
		return nil, err
	}
	certificate, err := selfSigned(edge.IP)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(s.write("edge.pem", certificate), s.write("nginx.conf", fmt.Sprintf(nginxConfig, tunnel, address))); err != nil {
		return nil, err
	}
	target := s.target(address)
	if target.TLS, err = tlsTrusting(s.path("edge.pem")); err != nil {
		return nil, err
	}
	return baseline{target}, s.serve(ctx, edge, address, "nginx", "nginx", "-e", "stderr", "-p", s.Dir, "-c",
		s.path("nginx.conf"))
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
