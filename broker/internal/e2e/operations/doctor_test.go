package operations

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/diag"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// shortWait is for a fault that shows as silence. A test that uses it ignores every other check that waits.
const shortWait = 100 * time.Millisecond

func runDoctor(b *testbed.Broker, wait time.Duration) (report diag.Report) {
	b.T.Helper()
	b.Manage(http.MethodPost, "/v1/doctor", api.DoctorRequest{WaitMS: wait.Milliseconds()}, &report)
	return report
}

// connectAgentDock has the status route of a real one.
func connectAgentDock(b *testbed.Broker, name string, answer func(context.Context, string) any) *testbed.AgentDock {
	ad := b.NewAgentDock(name)
	ad.Operations["runtime.request"] = answer
	ad.Connect()
	b.AwaitOnline(name, true)
	return ad
}

func agentDockStatus(context.Context, string) any { return map[string]string{"service": "agentdock"} }

func TestTheDoctorCallsEachKindOfNodeAndRunsNoTool(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	g := mock.NewGate()
	check.Contains(t, reported(runDoctor(b, check.Timeout), "nodes"), "warn: No node is paired", "nexusd pair")
	b.NewNode("over-tcp", testbed.WithTools(g.Tool()))
	b.Transport = "quic"
	b.NewNode("over-quic", testbed.WithTools(g.Tool()))
	asked := make(chan string, 1)
	ad := connectAgentDock(b, "dock", func(ctx context.Context, request string) any {
		asked <- request
		return agentDockStatus(ctx, request)
	})
	report := runDoctor(b, check.Timeout)
	// The tests' PostgreSQL has no fsync.
	check.Equal(t, "problems", problems(t, report, "disk", "database"), "")
	check.Lacks(t, reported(report, "database"), "fail")
	check.Lacks(t, must.Encode(report), "skipped")
	check.Contains(t, reported(report, "nodes"), "3 of 3 nodes answered")
	check.Contains(t, reported(report, "clock"), "2 nodes")
	route := "directly"
	if testbed.Balanced() {
		route = "A trusted proxy passes"
	}
	check.Contains(t, reported(report, "proxy"), route)
	check.Equal(t, "the AgentDock's request",
		check.Receive(t, asked), `{"method":"GET","path":"/internal/runtime/status"}`)
	check.Equal(t, "tools run", len(g.Started)+int(ad.Runs.Load()), 0)
	check.Equal(t, "records", len(b.AuditRecords("action=doctor"))+len(b.AuditRecords("action=node.request")), 2)
	check.Contains(t, fmt.Sprint(b.TryManage(http.MethodPost, "/v1/doctor", api.DoctorRequest{WaitMS: 1e9}, nil)),
		"INVALID_ARGUMENT")
}

func TestTheDoctorNamesEachFaultOfAProxy(t *testing.T) {
	t.Parallel()
	b := newProxiedBroker(t, "127.0.0.1")
	// The proxy has no UDP port, so a broker that served QUIC would cost each run its whole wait.
	taken := must.Get(net.ListenPacket("udp", fmt.Sprint("127.0.0.1:", testbed.FreePort())))
	defer taken.Close()
	b.Stop()
	b.Config.Listen = taken.LocalAddr().String()
	b.Start()
	check.Contains(t, reported(runDoctor(b.Broker, check.Timeout), "udp"), "warn: The broker could not listen on UDP")

	var probePath string
	for _, c := range []struct {
		proxyFault
		problems, words string
	}{
		{proxyFault{}, "", "A trusted proxy passes"},
		{dropping("Upgrade", "Connection"), "fail websocket", "proxy_set_header Upgrade"},
		{dropping("Authorization"), "fail public-url", "tokens are lost"},
		{proxyFault{request: func(r *httputil.ProxyRequest) {
			r.Out.Header["X-Forwarded-For"] = r.In.Header["X-Forwarded-For"]
		}}, "fail proxy", "whatever address a client claims"},
		{dropping("X-Forwarded-For"), "warn proxy", "sends no X-Forwarded-For"},
		{proxyFault{request: func(r *httputil.ProxyRequest) {
			r.Out.Header.Add("X-Forwarded-For", "198.51.100.7")
		}}, "warn proxy", "Add 198.51.100.7 to --trusted-proxies"},
		{proxyFault{request: func(r *httputil.ProxyRequest) {
			r.Out.Header.Set("X-Forwarded-Host", "backend")
		}}, "fail public-url", "pass the Host header on"},
		{refusing(502, always), "fail public-url", "502 Bad Gateway"},
		{refusing(200, always), "fail public-url", "does not lead to this broker"},
		{refusing(204, always), "fail public-url", "does not lead to this broker"},
		{refusing(302, always), "fail public-url", "302 Found"},
		{refusing(404, func(r *http.Request) bool {
			return strings.HasPrefix(r.URL.Path, "/.well-known/")
		}), "fail oauth", "forward /.well-known/"},
		{refusing(200, func(r *http.Request) bool {
			return strings.HasSuffix(r.URL.Path, "authorization-server")
		}), "fail oauth", "its issuer is not"},
		{refusing(401, func(r *http.Request) bool { return r.URL.Path == "/mcp" }), "fail oauth", "WWW-Authenticate"},
		{refusing(413, func(r *http.Request) bool {
			return r.ContentLength > 1<<20
		}), "warn uploads", "client_max_body_size"},
		{proxyFault{certificate: certificateFor("other.test", -day, 89*day, &b.ca)}, "fail tls", "for another name"},
		{proxyFault{certificate: certificateFor(domain, -87*day, 3*day, &b.ca)}, "warn tls", "expires in 3 days"},
		{proxyFault{certificate: certificateFor(domain, -90*day, -3*day, &b.ca)}, "fail tls", "expired 3 days ago"},
		{proxyFault{certificate: certificateFor(domain, 3*day, 90*day, &b.ca)}, "fail tls", "clock is probably behind"},
		{proxyFault{certificate: certificateFor(domain, -day, 89*day, nil)}, "warn tls", "fullchain.pem"},
		{refusing(500, func(r *http.Request) bool {
			if strings.HasPrefix(r.URL.Path, "/mcp/") {
				probePath = r.URL.Path
			}
			return false
		}), "", "leads to this broker"},
	} {
		b.fault.Store(&c.proxyFault)
		report := runDoctor(b.Broker, check.Timeout)
		check.Equal(t, c.words, problems(t, report, "nodes", "udp", "disk"), c.problems)
		check.Contains(t, must.Encode(report), c.words)
	}
	check.Contains(t, b.Do(http.MethodPost, probePath, "").Body, "not a probe of this broker's doctor")

	b.fault.Store(&proxyFault{answer: func(w http.ResponseWriter, r *http.Request, broker http.Handler) {
		broker.ServeHTTP(unflushed{w}, r)
	}})
	check.Contains(t, reported(runDoctor(b.Broker, shortWait), "streams"),
		"fail: An event is held back", "proxy_buffering off")
}

func TestTheDoctorNamesEachBlockedOAuthRoute(t *testing.T) {
	t.Parallel()
	b := newProxiedBroker(t, "127.0.0.1")
	taken := must.Get(net.ListenPacket("udp", fmt.Sprint("127.0.0.1:", testbed.FreePort()))) // so that no run waits
	defer taken.Close()
	b.Stop()
	b.Config.Listen = taken.LocalAddr().String()
	b.Start()
	const node = "/oauth/mcp/nodes/node_doctor"
	for _, route := range []string{
		"POST /oauth/register", "GET /oauth/authorize", "POST /oauth/authorize", "POST /oauth/token",
		"POST /oauth/revoke", "GET " + node + wire.OAuthCallback, "GET " + node + wire.OAuthDocument,
	} {
		// A filter may use the very status that the broker does.
		for _, status := range []int{200, 303, 400, 401, 403, 429} {
			b.fault.Store(new(refusing(status, func(r *http.Request) bool { return r.Method+" "+r.URL.Path == route })))
			check.Contains(t, reported(runDoctor(b.Broker, check.Timeout), "oauth"),
				fmt.Sprint("does not come from ", route, " (the answer is ", status), ").", "forward all of /oauth/")
		}
	}
	b.fault.Store(&proxyFault{})
	check.Eventually(t, "the limit on registrations", func() bool {
		check.Contains(t, reported(runDoctor(b.Broker, check.Timeout), "oauth"), "reach every OAuth route")
		return b.Do(http.MethodPost, "/oauth/register", "{}").Status == http.StatusTooManyRequests
	})
}

func TestTheDoctorChecksTrustedProxies(t *testing.T) {
	t.Parallel()
	report := runDoctor(newProxiedBroker(t).Broker, shortWait)
	check.Contains(t, reported(report, "proxy"), "warn: The proxy at 127.0.0.1 is not trusted",
		"Add 127.0.0.1 to --trusted-proxies")
	check.Contains(t, reported(report, "udp"), "warn: No QUIC handshake", "Open UDP port")
	check.Contains(t, reported(runDoctor(newProxiedBroker(t, "0.0.0.0/0").Broker, shortWait), "proxy"),
		"fail: --trusted-proxies covers every address")
}

func TestTheDoctorFollowsThePublicURL(t *testing.T) {
	testbed.NeedsOneBroker(t, "it is about what lies between the public URL and the listener")
	t.Parallel()
	b := testbed.NewBroker(t)
	other := testbed.NewBroker(t)
	plain := httptest.NewServer(http.NotFoundHandler())
	defer plain.Close()
	relay := b.NewRelay()
	own := strings.Replace(b.URL, "127.0.0.1", domain, 1)
	for _, c := range []struct {
		url             string
		zone            fakeResolver
		problems, words string
	}{
		{own, onLoopback, "", "broker.test is 127.0.0.1"},
		{own, fakeResolver{}, "fail dns", "A or AAAA record"},
		{own, fakeResolver{domain: {"127.0.0.2", "127.0.0.1"}}, "warn port", "but not on 127.0.0.2"},
		{fmt.Sprint("https://", domain, ":", testbed.FreePort()), onLoopback, "fail port", "connection refused"},
		{strings.Replace(plain.URL, "http", "https", 1), nil, "fail tls", "No HTTPS at"},
		{other.URL, nil, "warn tls, fail public-url", "leads to another broker"},
		{relay.URL, nil, "", "a TCP relay"},
	} {
		b.Stop()
		b.Config.PublicURL = c.url
		b.Config.Resolver = c.zone
		b.Start()
		report := runDoctor(b, check.Timeout)
		check.Equal(t, c.words, problems(t, report, "nodes", "disk"), c.problems)
		check.Contains(t, must.Encode(report), c.words)
		check.Contains(t, reported(report, "plugins"), "ok")
	}
}

func TestTheDoctorWatchesCertificateFiles(t *testing.T) {
	testbed.NeedsOneBroker(t, "it is about the listener's own certificate")
	t.Parallel()
	dir := t.TempDir()
	b := testbed.NewBroker(t, func(c *broker.Config) {
		c.SelfSigned = false
		c.TLSCert, c.TLSKey = saveCertificate(dir, certificateFor(domain, -87*day, 3*day, nil))
	})
	certificate := func() string { return reported(runDoctor(b, check.Timeout), "certificate") }
	check.Contains(t, certificate(), "warn: The certificate expires in 3 days", "--tls-cert")
	check.Contains(t, reported(runDoctor(b, check.Timeout), "tls"), "fail: The certificate is for another name")
	saveCertificate(dir, certificateFor(domain, -90*day, -3*day, nil))
	check.Contains(t, certificate(), "fail: The certificate expired 3 days ago")
	// A short life is no fault.
	saveCertificate(dir, certificateFor(domain, -3*day, 3*day, nil))
	check.Contains(t, certificate(), "ok: ")
	must.Do(os.WriteFile(b.Config.TLSKey, []byte("not a key"), 0o600))
	check.Contains(t, certificate(), "warn: ", "Its renewal fails")
}

func TestTheDoctorGroupsNodesByTheirProblem(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.Pair("never", b.URL)
	check.Contains(t, reported(runDoctor(b, check.Timeout), "nodes"), "fail: Offline: never.")
	relay := b.NewRelay()
	b.Pair("cut-off", relay.URL).Connect(testbed.WithTools(mock.Echo))
	relay.Outage()
	b.AwaitOnline("cut-off", false)
	b.Pair("disabled", b.URL)
	b.ChangeNode("disabled", fleet.Change{Enabled: new(false)})
	broken := b.NewNode("broken",
		agentlink.Config{Servers: []mcpconfig.Server{{Name: "gone", Command: filepath.Join(t.TempDir(), "missing")}}})
	check.Eventually(t, "a server that is down", func() bool {
		return strings.Contains(must.Encode(b.NodeInfo("broken").Servers), "no such file")
	})
	(&testbed.Node{
		Broker: b, Log: check.NewTranscript(t, "copy"),
	}).Start(agentlink.Config{StateDir: broken.Config.StateDir}).Log.Await(t, "DUPLICATE_IDENTITY")
	b.NewNode("odd", testbed.WithTools(mock.Echo,
		agentlink.Tool{Name: "bad", InputSchema: mcp.Raw(`{"type":"array"}`), Handler: mock.Echo.Handler}))
	connectAgentDock(b, "old", func(context.Context, string) any {
		return testbed.AgentDockError{Code: "NOT_FOUND", Category: "not_found"}
	})
	report := runDoctor(b, check.Timeout)
	check.Contains(t, reported(report, "nodes"), "ok: 2 of 5 nodes answered", "warn: Offline: never.",
		"warn: Offline, after losing the link: cut-off.", `is down: broken ("gone"`,
		"share the identity of: broken.", `set aside: odd ("bad"`, "not taking this call: old")
	check.Lacks(t, reported(report, "nodes"), "disabled", "fail:")

	// Only one run is under way at a time.
	g := mock.NewGate()
	connectAgentDock(b, "a-deaf", testbed.Gated(g, agentDockStatus))
	runOnOneBroker := func() error {
		request := api.DoctorRequest{WaitMS: check.Timeout.Milliseconds()}
		_, err := api.RunDoctor.Send(t.Context(), &api.Client{DataDir: b.Config.DataDir}, request)
		return err
	}
	first := testbed.Async(runOnOneBroker)
	check.Receive(t, g.Started)
	check.Contains(t, fmt.Sprint(runOnOneBroker()), "already at work")
	check.Equal(t, "a guess at its secret", b.Do(http.MethodPost, "/mcp/probe/guess", "").Status, 401)
	g.Open <- struct{}{}
	must.Do(check.Receive(t, first))
	check.Contains(t, reported(runDoctor(b, 3*shortWait), "nodes"),
		"fail: Linked, but not answering a call: a-deaf (no answer in time)")
}

// newSkewedNode answers calls with a time that is off.
func newSkewedNode(b *testbed.Broker, name string, off time.Duration) {
	conn := must.Get(b.OpenLink(b.Pair(name, b.URL).Token, 1))
	ended := testbed.Async(func() error {
		for {
			frame, err := conn.Receive()
			if err != nil {
				return err
			}
			if frame.Kind == wire.KindCall {
				conn.Send(wire.Frame{
					Kind: wire.KindResult, ID: frame.ID,
					Payload: mcp.Encode(map[string]time.Time{"time": time.Now().Add(off)}),
				})
			}
		}
	})
	b.T.Cleanup(func() {
		conn.Close(nil)
		_ = check.Receive(b.T, ended) // it has been closed
	})
	b.AwaitOnline(name, true)
}

func TestTheDoctorTellsWhoseClockIsWrong(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	// This is what a broker leaves whose clock was three days further on.
	b.RestartAfterWriting(fmt.Sprintf("audit/%020d/3", time.Now().Add(3*day).UnixNano()), "{}\n")
	check.Contains(t, reported(runDoctor(b, check.Timeout), "clock"),
		"warn: The clock has gone back", "3 days from now")
	b.NewNode("right", testbed.WithTools(mock.Echo))
	newSkewedNode(b, "fast", 5*time.Hour)
	check.Contains(t, reported(runDoctor(b, check.Timeout), "clock"),
		"warn: With another time than the broker: fast (its clock is 5 hours ahead of the broker's).")
	newSkewedNode(b, "fast-too", 5*time.Hour)
	check.Contains(t, reported(runDoctor(b, check.Timeout), "clock"),
		"fail: The broker's clock is about 5 hours behind those of 2 of 3 nodes", "timedatectl")
}

func TestTheDoctorSeesAPluginCrashAndFillUp(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, func(c *broker.Config) {
		c.Limits.PluginBytes = 10_000
	})
	broken := filepath.Join(t.TempDir(), "broken")
	check.Equal(t, "install",
		b.TryInstallProgram(testbed.FixtureScript(testbed.Alpha, "if [ -e "+broken+" ]; then exit 7; fi")), "")
	check.Equal(t, "at first", reported(runDoctor(b, check.Timeout), "plugins"), "ok: Running: alpha. \n")
	b.CallAlpha("apply", "put key "+strings.Repeat("x", 9_200)).Text(t)
	check.Contains(t, reported(runDoctor(b, check.Timeout), "plugins"), "warn: alpha stores", "--plugin-quota")
	must.Do(os.WriteFile(broken, nil, 0o600))
	must.Do(syscall.Kill(b.Plugin("alpha").PID, syscall.SIGKILL))
	check.Eventually(t, "a crash loop", func() bool { return b.Plugin("alpha").State == "crash_loop" })
	check.Contains(t, reported(runDoctor(b, check.Timeout), "plugins"), "fail: alpha keeps crashing", "exit status 7",
		"nexusd plugin disable alpha")
	check.Contains(t, scrape(b), `nexusd_plugin_up{plugin="alpha"} 0`)
	b.Manage(http.MethodPost, "/v1/plugins/alpha/disable", nil, nil)
	check.Equal(t, "disabled", reported(runDoctor(b, check.Timeout), "plugins"), "ok: Running: none. \n")
}

func TestTheDoctorHelpsWhileNoBrokerRuns(t *testing.T) {
	testbed.NeedsOneBroker(t, "it examines badger's files")
	t.Parallel()
	m := testbed.NewMachine(t, "NEXUS_LISTEN=127.0.0.1:0")
	taken := must.Get(net.Listen("tcp", "127.0.0.1:0"))
	defer taken.Close()
	examine := func(flags string) diag.Report {
		return must.Decode[diag.Report](m.ShFails("nexusd doctor --json " + flags))
	}
	check.Contains(t, m.ShFails("nexusd doctor"),
		"FAIL  broker", "No broker has ever run", "Fix: Start it", "Failures: 1.")
	_, err := os.Stat(m.DataDir)
	check.Equal(t, "nothing was made", os.IsNotExist(err), true)
	check.Contains(t, m.ShFails("nexusd doctor --wait 0"), "--wait is 0s")
	check.Contains(t, reported(examine("--listen "+taken.Addr().String()), "listen"),
		"fail: ", "address already in use")
	check.Contains(t, reported(examine("--public-url https://a.test/path"), "settings"), "fail: ", "no path")
	cert, key := saveCertificate(t.TempDir(), certificateFor(domain, -90*day, -3*day, nil))
	check.Contains(t, reported(examine("--tls-cert "+cert+" --tls-key "+key), "certificate"),
		"fail: The certificate expired")
	check.Contains(t, reported(examine("--tls-cert "+cert+" --tls-key "+cert), "certificate"),
		"fail: ", "matching pair")

	b := testbed.NewBroker(t, func(c *broker.Config) { c.DataDir = m.DataDir })
	check.Contains(t, m.Sh("nexusd doctor --wait 1m"), "ok    public-url", "WARN  nodes", "Failures: 0.")
	b.Pair("n", b.URL)
	check.Equal(t, "with a failure", problems(t, examine("--wait 1m"), "disk"), "fail nodes")
	must.Do(os.Remove(filepath.Join(m.DataDir, "run", "nexusd.sock")))
	check.Contains(t, reported(examine(""), "broker"), "does not answer on its socket")
	b.Stop()
	check.Equal(t, "stopped", problems(t, examine(""), "disk"), "fail broker")
	must.Do(os.Remove(filepath.Join(m.DataDir, "sealing.key")))
	must.Do(os.Chtimes(filepath.Join(m.DataDir, "db", "MANIFEST"), time.Time{}, time.Now().Add(3*day)))
	check.Contains(t, must.Encode(examine("")),
		"No broker is running", "without sealing.key", "The clock has gone back")
}
