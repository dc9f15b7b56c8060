//go:build proxies

package operations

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
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/fixture"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/wire"
)

// proxySetup is where a proxy of the tests listens, what it serves, and the folder for its files.
type proxySetup struct{ dir, address, upstream string }

// example returns a file of examples/, with only these names, ports and paths changed.
func example(t *testing.T, name string, changes ...string) string {
	text := string(must.Get(os.ReadFile(filepath.Join(testbed.ModuleRoot(), "examples", name))))
	for i := 0; i < len(changes); i += 2 {
		check.Contains(t, text, changes[i])
	}
	return strings.NewReplacer(changes...).Replace(text)
}

func TestBehindNginx(t *testing.T) {
	behind(t, "nginx", func(s proxySetup) (config, arguments string) {
		setup := example(t, "nginx.conf", "127.0.0.1:18777", s.upstream, "listen 443", "listen "+s.address,
			"listen [::]:443", "# ", "/etc/letsencrypt/live/nexus.example.com", s.dir, "/var/log/nginx", s.dir)
		for _, kind := range []string{"client_body", "proxy", "fastcgi", "uwsgi", "scgi"} {
			setup += fmt.Sprintf("%s_temp_path %s/%[1]s;\n", kind, s.dir)
		}
		return "daemon off; master_process off; pid nginx.pid; events {}\nhttp {\naccess_log off;\n" + setup +
			"}", "-e stderr -p " + s.dir + " -c " + s.dir + "/config"
	})
}

func TestBehindCaddy(t *testing.T) {
	behind(t, "caddy", func(s proxySetup) (config, arguments string) {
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
	key := must.Get(x509.MarshalPKCS8PrivateKey(server.TLS.Certificates[0].PrivateKey))
	leafPEM = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})
	must.Do(os.WriteFile(filepath.Join(dir, "fullchain.pem"), leafPEM, 0o600))
	must.Do(os.WriteFile(filepath.Join(dir, "privkey.pem"),
		pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}), 0o600))
	return server.Certificate(), leafPEM
}

func behind(t *testing.T, program string, configure func(proxySetup) (config, arguments string)) {
	t.Parallel()
	path, err := exec.LookPath(program)
	if err != nil {
		path, err = exec.LookPath("/usr/sbin/" + program)
		if err != nil {
			t.Fatalf("this test needs %s on PATH", program)
		}
	}
	setup := proxySetup{dir: t.TempDir(), address: fmt.Sprint("127.0.0.1:", testbed.FreePort())}
	b := testbed.NewBroker(t, func(c *broker.Config) {
		c.SelfSigned = false
		c.PublicURL = "https://" + setup.address
		c.TrustedProxies = []string{"127.0.0.1"}
	})
	setup.upstream = b.Config.Listen
	leaf, leafPEM := writeCertificate(setup.dir)
	config, arguments := configure(setup)
	must.Do(os.WriteFile(filepath.Join(setup.dir, "config"), []byte(config), 0o600))
	host := &testbed.Machine{T: t, StateDir: filepath.Join(setup.dir, "state"), Env: []string{"HOME=" + setup.dir}}
	b.URL = b.Config.PublicURL
	b.HTTP = testbed.NewHTTPClient(t, leafPEM)
	start := func() *testbed.Process {
		proxy := host.Start(path + " " + arguments)
		check.Eventually(t, program+" to serve", func() bool { return b.Get("/healthz").Status == http.StatusOK })
		return proxy
	}
	proxy := start()
	changes := b.Listen(`{"toolsListChanged":true}`)
	changes.Await(t, "subscriptionId")

	// A link, and a call.
	gate, inbox := mock.NewGate(), t.TempDir()
	data := string(testbed.RandomBytes(12 << 20))
	must.Do(os.WriteFile(filepath.Join(setup.dir, "f"), []byte(data), 0o600))
	n := &testbed.Node{Broker: b, Log: check.NewTranscript(t, "node"), Config: agentlink.Config{StateDir: t.TempDir()}}
	n.Identity = must.Get(agentlink.Pair(t.Context(), agentlink.PairOptions{
		StateDir: n.Config.StateDir, Endpoint: b.URL, Code: b.NewPairingCode().Code, CAPin: wire.Pin(leaf), Name: "n",
	}))
	n.Connect(agentlink.Config{
		Shares: []string{setup.dir}, WriteShares: []string{inbox},
		Tools: []agentlink.Tool{mock.Echo, withProgress(gate.Tool())},
	})
	large := strings.Repeat("x", 2<<20)
	check.Equal(t, "a call over nginx's usual limit", b.Call("echo", `{"node_id":"n","a":"`+large+`"}`).Text(t),
		`{"a":"`+large+`"}`)
	check.Equal(t, "the protocol", b.Get("/healthz").Protocol, "HTTP/2.0")

	// Streams, whose events must arrive while they are open.
	changes.Await(t, testbed.ToolsChanged)
	call := b.OpenStream(http.MethodPost, testbed.RPC("1", "tools/call",
		`{"name":"wait","arguments":{"node_id":"n","a":"finished"},"_meta":{"progressToken":7}}`),
		"Accept", "application/json, text/event-stream")
	call.Await(t, "under way")
	gate.Release()
	call.Await(t, "finished")

	// Downloads: whole, in part, and broken off.
	file := b.Publish("f")
	b.WithToken("").Get(file.URL).Equals(t, http.StatusOK, data)
	b.WithToken("").Get(file.URL, "Range", "bytes=5000000-").Equals(t, http.StatusPartialContent, data[5_000_000:])
	partial := must.Get(b.Open(t.Context(), http.MethodGet, file.URL, "")) //nolint:bodyclose // it is, below
	must.Get(io.CopyN(io.Discard, partial.Body, 1))
	must.Do(partial.Body.Close())

	// The broker learns the client's address and host, and not those that it claims.
	anonymous := testbed.Client{T: t, HTTP: testbed.NewHTTPClient(t, leafPEM), URL: b.URL}
	anonymous.HTTP.Transport.(*http.Transport).DialContext = (&net.Dialer{
		LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 2)},
	}).DialContext
	anonymous.Do(http.MethodPost, "/v1/nodes/pair", testbed.PairRequest("guess", "x"), "X-Forwarded-For", "192.0.2.7")
	check.Contains(t, b.Log.String(), `"from":"127.0.0.2"`)
	check.Equal(t, "a claimed host",
		anonymous.Get("/healthz", "X-Forwarded-Host", "evil.example").Status, http.StatusOK)

	// A laptop's commands, with a folder in each direction and a plugin's WebSocket.
	b.Install(fixture.Options{Name: "alpha", Version: "1", Command: "alpha"})
	laptop := testbed.NewLaptop(t)
	laptop.StartLogin("nexusd login " + b.URL + " --ca-pin " + wire.Pin(leaf)).Confirm(b.SignInOwner())
	laptop.Sh("mkdir up && nexusd cp n:f up/ && nexusd cp -r up n: && nexusd cp -r n:" + inbox + "/up down")
	laptop.Sh("nexusd alpha save saved < down/f && cmp saved " + filepath.Join(setup.dir, "f"))
	check.Contains(t, laptop.Sh(`nexusd call echo '{"node_id":"n","a":"from afar"}'`), "from afar")

	// The node returns after the proxy's restart, and the proxy logs no link, even as an error.
	logs := proxy.Output
	proxy.Stop(syscall.SIGKILL)
	proxy = start()
	check.Eventually(t,
		"a call after the restart", func() bool { return b.Call("echo", `{"node_id":"n"}`).Succeeded() })
	n.Stop()
	b.Stop()
	check.Equal(t, "without a broker", b.WithToken("").Get(file.URL).Status, http.StatusBadGateway)
	check.Contains(t, laptop.ShFails("nexusd node list"), "the proxy at "+b.URL+" cannot reach the broker")
	written := func() string { return logs.String() + proxy.Output.String() + host.Sh("cat *.log 2>/dev/null || true") }
	check.Eventually(t, "the failure in the proxy's log", func() bool {
		return strings.Contains(written(), "GET 502") || strings.Contains(written(), `"status":502`)
	})
	check.Lacks(t, written(), strings.Split(file.URL, "/")[4])
}

func withProgress(tool agentlink.Tool) agentlink.Tool {
	handler := tool.Handler
	tool.Handler = func(ctx context.Context, call *agentlink.Call) (json.RawMessage, error) {
		call.Progress(1, 2, "under way")
		return handler(ctx, call)
	}
	return tool
}
