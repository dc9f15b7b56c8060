//go:build proxies

package e2e

import (
	"context"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/internal/wire"
)

// proxySite is where a proxy of the tests listens, what it serves, and the folder for its files.
type proxySite struct{ dir, address, upstream string }

// example returns a file of examples/, with only these names, ports and paths changed.
func example(t *testing.T, name string, changes ...string) string {
	text := string(value(os.ReadFile(filepath.Join(moduleRoot, "examples", name))))
	for i := 0; i < len(changes); i += 2 {
		contains(t, text, changes[i])
	}
	return strings.NewReplacer(changes...).Replace(text)
}

func TestBehindNginx(t *testing.T) {
	behind(t, "nginx", func(s proxySite) (config, arguments string) {
		site := example(t, "nginx.conf", "127.0.0.1:18777", s.upstream, "listen 443", "listen "+s.address,
			"listen [::]:443", "# ",
			"/etc/letsencrypt/live/nexus.example.com", s.dir, "/var/log/nginx", s.dir)
		for _, kind := range []string{"client_body", "proxy", "fastcgi", "uwsgi", "scgi"} {
			site += fmt.Sprintf("%s_temp_path %s/%[1]s;\n", kind, s.dir)
		}
		return "daemon off; master_process off; pid nginx.pid; events {}\nhttp {\naccess_log off;\n" + site +
			"}", "-e stderr -p " + s.dir + " -c " + s.dir + "/config"
	})
}

func TestBehindCaddy(t *testing.T) {
	behind(t, "caddy", func(s proxySite) (config, arguments string) {
		return example(t, "Caddyfile", "127.0.0.1:18777", s.upstream,
			"\n{\n", "\n{\nadmin off\nauto_https off\nskip_install_trust\nocsp_stapling off\ndefault_bind 127.0.0.1\n",
			"\nnexus.example.com {\n",
			"\nhttps://"+s.address+" {\ntls fullchain.pem privkey.pem\n"), "run --adapter caddyfile --config config"
	})
}

// writeCertificate borrows httptest's, which is for loopback.
func writeCertificate(dir string) (leaf *x509.Certificate, leafPEM []byte) {
	server := httptest.NewTLSServer(nil)
	defer server.Close()
	key := value(x509.MarshalPKCS8PrivateKey(server.TLS.Certificates[0].PrivateKey))
	leafPEM = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})
	must(os.WriteFile(filepath.Join(dir, "fullchain.pem"), leafPEM, 0o600))
	must(os.WriteFile(filepath.Join(dir, "privkey.pem"),
		pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}), 0o600))
	return server.Certificate(), leafPEM
}

func behind(t *testing.T, program string, configure func(proxySite) (config, arguments string)) {
	t.Parallel()
	path, err := exec.LookPath(program)
	if err != nil {
		if path, err = exec.LookPath("/usr/sbin/" + program); err != nil {
			t.Fatalf("this test needs %s on PATH", program)
		}
	}
	site := proxySite{dir: t.TempDir(), address: fmt.Sprint("127.0.0.1:", freePort())}
	w := newWorld(t, func(c *broker.Config) {
		c.SelfSigned, c.PublicURL, c.TrustedProxies = false, "https://"+site.address, []string{"127.0.0.1"}
	})
	site.upstream = w.config.Listen
	leaf, leafPEM := writeCertificate(site.dir)
	config, arguments := configure(site)
	must(os.WriteFile(filepath.Join(site.dir, "config"), []byte(config), 0o600))
	host := &machine{t: t, stateDir: filepath.Join(site.dir, "state"), env: []string{"HOME=" + site.dir}}
	w.url, w.http = w.config.PublicURL, newHTTPClient(t, leafPEM)
	start := func() *process {
		proxy := host.start(path + " " + arguments)
		eventually(t, program+" to serve", func() bool { return w.get("/healthz").status == http.StatusOK })
		return proxy
	}
	proxy := start()
	changes := w.listen(`{"toolsListChanged":true}`)
	changes.await(t, "subscriptionId")

	// A link, and a call.
	held, data := newGate(), string(randomBytes(12<<20))
	must(os.WriteFile(filepath.Join(site.dir, "f"), []byte(data), 0o600))
	n := &node{world: w, log: newTranscript(t, "node"), config: agentlink.Config{StateDir: t.TempDir()}}
	n.Identity = value(agentlink.Pair(t.Context(), agentlink.PairOptions{
		StateDir: n.config.StateDir, Endpoint: w.url, Code: w.newCode().Code, CAPin: wire.Pin(leaf), Name: "n",
	}))
	n.serve(agentlink.Config{Shares: []string{site.dir}, Tools: []agentlink.Tool{echo, withProgress(held.tool())}})
	large := strings.Repeat("x", 2<<20)
	equal(t, "a call over nginx's usual limit", w.call("echo", `{"node_id":"n","a":"`+large+`"}`).text(t),
		`{"a":"`+large+`"}`)
	equal(t, "the protocol", w.get("/healthz").protocol, "HTTP/2.0")

	// Streams, whose events must arrive while they are open.
	changes.await(t, toolsChanged)
	call := w.stream(http.MethodPost, rpc("1", "tools/call",
		`{"name":"wait","arguments":{"node_id":"n","a":"finished"},"_meta":{"progressToken":7}}`),
		"Accept", "application/json, text/event-stream")
	call.await(t, "under way")
	held.release()
	call.await(t, "finished")

	// Downloads: whole, in part, and broken off.
	file := w.publish("f")
	w.as("").get(file.URL).is(t, http.StatusOK, data)
	w.as("").get(file.URL, "Range", "bytes=5000000-").is(t, http.StatusPartialContent, data[5_000_000:])
	partial := value(w.open(t.Context(), http.MethodGet, file.URL, "")) //nolint:bodyclose // it is, below
	value(io.CopyN(io.Discard, partial.Body, 1))
	must(partial.Body.Close())

	// The broker learns the client's address and host, and not those that it claims.
	stranger := client{t, newHTTPClient(t, leafPEM), w.url, ""}
	stranger.http.Transport.(*http.Transport).DialContext = (&net.Dialer{
		LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 2)},
	}).DialContext
	stranger.do(http.MethodPost, "/v1/nodes/pair", pairBody("guess", "x"), "X-Forwarded-For", "192.0.2.7")
	contains(t, w.log.String(), `"from":"127.0.0.2"`)
	equal(t, "a claimed host", stranger.get("/healthz", "X-Forwarded-Host", "evil.example").status, http.StatusOK)

	// The node returns after the proxy's restart, and the proxy logs no link, even as an error.
	logs := proxy.output
	proxy.end(syscall.SIGKILL)
	proxy = start()
	eventually(t, "a call after the restart", func() bool { return w.call("echo", `{"node_id":"n"}`).succeeded() })
	n.stop()
	w.stop()
	equal(t, "without a broker", w.as("").get(file.URL).status, http.StatusBadGateway)
	written := func() string { return logs.String() + proxy.output.String() + host.sh("cat *.log 2>/dev/null || true") }
	eventually(t, "the failure in the proxy's log", func() bool {
		return strings.Contains(written(), "GET 502") || strings.Contains(written(), `"status":502`)
	})
	lacks(t, written(), strings.Split(file.URL, "/")[4])
}

func withProgress(tool agentlink.Tool) agentlink.Tool {
	handler := tool.Handler
	tool.Handler = func(ctx context.Context, call *agentlink.Call) (json.RawMessage, error) {
		call.Progress(1, 2, "under way")
		return handler(ctx, call)
	}
	return tool
}
