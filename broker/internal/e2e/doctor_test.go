package e2e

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

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/badger"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/diag"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// briefly is for a fault that shows as silence. A test that waits only this long judges no other check that waits.
const briefly = 100 * time.Millisecond

func (w *world) doctor(wait time.Duration) (report diag.Report) {
	w.t.Helper()
	w.manage(http.MethodPost, "/v1/doctor", api.DoctorRequest{WaitMS: wait.Milliseconds()}, &report)
	return report
}

// answeringDock has the status route of a real one.
func (w *world) answeringDock(name string, answer func(context.Context, string) any) *dock {
	d := w.newDock(name)
	d.operations["runtime.request"] = answer
	d.connect()
	w.awaitOnline(name, true)
	return d
}

func dockStatus(context.Context, string) any { return map[string]string{"service": "agentdock"} }

func TestTheDoctorCallsEachKindOfNodeAndRunsNoTool(t *testing.T) {
	t.Parallel()
	w, g := newWorld(t), newGate()
	contains(t, reported(w.doctor(timeout), "nodes"), "warn: No node is paired", "nexusd pair")
	w.newNode("over-tcp", serving(g.tool()))
	w.transport = "quic"
	w.newNode("over-quic", serving(g.tool()))
	asked := make(chan string, 1)
	dock := w.answeringDock("dock", func(ctx context.Context, request string) any {
		asked <- request
		return dockStatus(ctx, request)
	})
	report := w.doctor(timeout)
	equal(t, "troubles", troubles(t, report, "disk"), "")
	lacks(t, encode(report), "skipped")
	contains(t, reported(report, "nodes"), "3 of 3 nodes answered")
	contains(t, reported(report, "clock"), "2 nodes")
	contains(t, reported(report, "proxy"), "directly")
	equal(t, "the AgentDock's request", receive(t, asked), `{"method":"GET","path":"/internal/runtime/status"}`)
	equal(t, "tools run", len(g.started)+int(dock.runs.Load()), 0)
	equal(t, "records", len(w.audited("action=doctor"))+len(w.audited("action=node.request")), 2)
	contains(t, fmt.Sprint(w.tryManage(http.MethodPost, "/v1/doctor", api.DoctorRequest{WaitMS: 1e9}, nil)),
		"INVALID_ARGUMENT")
}

func TestTheDoctorNamesEachFaultOfAProxy(t *testing.T) {
	t.Parallel()
	f := newFront(t, "127.0.0.1")
	// The front has no UDP port, so a broker that served QUIC would cost each run its whole wait.
	taken := value(net.ListenPacket("udp", fmt.Sprint("127.0.0.1:", freePort())))
	defer taken.Close()
	f.stop()
	f.config.Listen = taken.LocalAddr().String()
	f.start()
	contains(t, reported(f.doctor(timeout), "udp"), "warn: The broker could not listen on UDP")

	var probePath string
	for _, c := range []struct {
		flaw
		troubles, words string
	}{
		{flaw{}, "", "A trusted proxy passes"},
		{dropping("Upgrade", "Connection"), "fail websocket", "proxy_set_header Upgrade"},
		{dropping("Authorization"), "fail public-url", "tokens are lost"},
		{flaw{request: func(r *httputil.ProxyRequest) {
			r.Out.Header["X-Forwarded-For"] = r.In.Header["X-Forwarded-For"]
		}}, "fail proxy", "whatever address a client claims"},
		{dropping("X-Forwarded-For"), "warn proxy", "sends no X-Forwarded-For"},
		{flaw{request: func(r *httputil.ProxyRequest) {
			r.Out.Header.Add("X-Forwarded-For", "198.51.100.7")
		}}, "warn proxy", "Add 198.51.100.7 to --trusted-proxies"},
		{flaw{request: func(r *httputil.ProxyRequest) {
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
		{flaw{certificate: certificateFor("other.test", -day, 89*day, &f.ca)}, "fail tls", "for another name"},
		{flaw{certificate: certificateFor(domain, -87*day, 3*day, &f.ca)}, "warn tls", "expires in 3 days"},
		{flaw{certificate: certificateFor(domain, -90*day, -3*day, &f.ca)}, "fail tls", "expired 3 days ago"},
		{flaw{certificate: certificateFor(domain, 3*day, 90*day, &f.ca)}, "fail tls", "clock is probably behind"},
		{flaw{certificate: certificateFor(domain, -day, 89*day, nil)}, "warn tls", "fullchain.pem"},
		{refusing(500, func(r *http.Request) bool {
			if strings.HasPrefix(r.URL.Path, "/mcp/") {
				probePath = r.URL.Path
			}
			return false
		}), "", "leads to this broker"},
	} {
		f.flaw.Store(&c.flaw)
		report := f.doctor(timeout)
		equal(t, c.words, troubles(t, report, "nodes", "udp", "disk"), c.troubles)
		contains(t, encode(report), c.words)
	}
	contains(t, f.do(http.MethodPost, probePath, "").body, "not a probe of this broker's doctor")

	f.flaw.Store(&flaw{answer: func(w http.ResponseWriter, r *http.Request, broker http.Handler) {
		broker.ServeHTTP(unflushed{w}, r)
	}})
	contains(t, reported(f.doctor(briefly), "streams"), "fail: An event is held back", "proxy_buffering off")
}

func TestTheDoctorJudgesWhomTheBrokerTrusts(t *testing.T) {
	t.Parallel()
	report := newFront(t).doctor(briefly)
	contains(t, reported(report, "proxy"), "warn: The proxy at 127.0.0.1 is not trusted",
		"Add 127.0.0.1 to --trusted-proxies")
	contains(t, reported(report, "udp"), "warn: No QUIC handshake", "Open UDP port")
	contains(t, reported(newFront(t, "0.0.0.0/0").doctor(briefly), "proxy"),
		"fail: --trusted-proxies covers every address")
}

func TestTheDoctorFollowsThePublicURL(t *testing.T) {
	t.Parallel()
	w, other, plain := newWorld(t), newWorld(t), httptest.NewServer(http.NotFoundHandler())
	defer plain.Close()
	relay, own := w.newRelay(), strings.Replace(w.url, "127.0.0.1", domain, 1)
	for _, c := range []struct {
		url             string
		zone            zone
		troubles, words string
	}{
		{own, onLoopback, "", "broker.test is 127.0.0.1"},
		{own, zone{}, "fail dns", "A or AAAA record"},
		{own, zone{domain: {"127.0.0.2", "127.0.0.1"}}, "warn port", "but not on 127.0.0.2"},
		{fmt.Sprint("https://", domain, ":", freePort()), onLoopback, "fail port", "connection refused"},
		{strings.Replace(plain.URL, "http", "https", 1), nil, "fail tls", "No HTTPS at"},
		{other.url, nil, "warn tls, fail public-url", "leads to another broker"},
		{relay.url, nil, "", "a TCP relay"},
	} {
		w.stop()
		w.config.PublicURL, w.config.Resolver = c.url, c.zone
		w.start()
		report := w.doctor(timeout)
		equal(t, c.words, troubles(t, report, "nodes", "disk"), c.troubles)
		contains(t, encode(report), c.words)
		contains(t, reported(report, "plugins"), "ok")
	}
}

func TestTheDoctorWatchesCertificateFiles(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	w := newWorld(t, func(c *broker.Config) {
		c.SelfSigned = false
		c.TLSCert, c.TLSKey = saveCertificate(dir, certificateFor(domain, -87*day, 3*day, nil))
	})
	judged := func() string { return reported(w.doctor(timeout), "certificate") }
	contains(t, judged(), "warn: The certificate expires in 3 days", "--tls-cert")
	contains(t, reported(w.doctor(timeout), "tls"), "fail: The certificate is for another name")
	saveCertificate(dir, certificateFor(domain, -90*day, -3*day, nil))
	contains(t, judged(), "fail: The certificate expired 3 days ago")
	// A short life is no fault.
	saveCertificate(dir, certificateFor(domain, -3*day, 3*day, nil))
	contains(t, judged(), "ok: ")
	must(os.WriteFile(w.config.TLSKey, []byte("not a key"), 0o600))
	contains(t, judged(), "warn: ", "Its renewal fails")
}

func TestTheDoctorSortsNodesByTheirTrouble(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.pair("never", w.url)
	contains(t, reported(w.doctor(timeout), "nodes"), "fail: Offline: never.")
	relay := w.newRelay()
	w.pair("cut-off", relay.url).serve(serving(echo))
	relay.outage()
	w.awaitOnline("cut-off", false)
	w.pair("disabled", w.url)
	w.change("disabled", fleet.Change{Enabled: new(false)})
	broken := w.newNode("broken",
		agentlink.Config{Servers: []mcpconfig.Server{{Name: "gone", Command: filepath.Join(t.TempDir(), "missing")}}})
	eventually(t, "a server that is down", func() bool {
		return strings.Contains(encode(w.info("broken").Servers), "no such file")
	})
	(&node{world: w, log: newTranscript(t, "copy")}).launch(agentlink.Config{StateDir: broken.config.StateDir}).
		log.await(t, "DUPLICATE_IDENTITY")
	w.newNode("odd",
		serving(echo, agentlink.Tool{Name: "bad", InputSchema: mcp.Raw(`{"type":"array"}`), Handler: echo.Handler}))
	w.answeringDock("old", func(context.Context, string) any {
		return dockError{Code: "NOT_FOUND", Category: "not_found"}
	})
	report := w.doctor(timeout)
	contains(t, reported(report, "nodes"), "ok: 2 of 5 nodes answered", "warn: Offline: never.",
		"warn: Offline, after losing the link: cut-off.",
		`is down: broken ("gone"`,
		"share the identity of: broken.", `set aside: odd ("bad"`, "not taking this call: old")
	lacks(t, reported(report, "nodes"), "disabled", "fail:")

	// Only one run is under way at a time.
	g := newGate()
	w.answeringDock("a-deaf", held(g, dockStatus))
	first := async(func() error {
		return w.tryManage(http.MethodPost, "/v1/doctor", api.DoctorRequest{WaitMS: timeout.Milliseconds()}, nil)
	})
	receive(t, g.started)
	contains(t, fmt.Sprint(w.tryManage(http.MethodPost, "/v1/doctor", nil, nil)), "already at work")
	equal(t, "a guess at its secret", w.do(http.MethodPost, "/mcp/probe/guess", "").status, 401)
	g.open <- struct{}{}
	must(receive(t, first))
	contains(t, reported(w.doctor(3*briefly), "nodes"),
		"fail: Linked, but not answering a call: a-deaf (no answer in time)")
}

// clockedNode answers calls with a time that is off.
func (w *world) clockedNode(name string, off time.Duration) {
	conn := value(w.link(w.pair(name, w.url).Token, 1))
	ended := async(func() error {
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
	w.t.Cleanup(func() {
		conn.Close(nil)
		_ = receive(w.t, ended) // it has been closed
	})
	w.awaitOnline(name, true)
}

func TestTheDoctorTellsWhoseClockIsWrong(t *testing.T) {
	t.Parallel()
	w := newWorld(t, func(c *broker.Config) {
		// This is what a broker leaves whose clock was three days further on.
		db := value(badger.Open(c.DataDir, zerolog.Nop()))
		must(db.Update(context.Background(), func(tx store.Tx) error {
			return tx.Set(fmt.Sprintf("audit/%020d/3", time.Now().Add(3*day).UnixNano()), []byte("{}\n"))
		}))
		must(db.Close())
	})
	contains(t, reported(w.doctor(timeout), "clock"), "warn: The clock has gone back", "3 days from now")
	w.newNode("right", serving(echo))
	w.clockedNode("fast", 5*time.Hour)
	contains(t, reported(w.doctor(timeout), "clock"),
		"warn: With another time than the broker: fast (its clock is 5 hours ahead of the broker's).")
	w.clockedNode("fast-too", 5*time.Hour)
	contains(t, reported(w.doctor(timeout), "clock"),
		"fail: The broker's clock is about 5 hours behind those of 2 of 3 nodes", "timedatectl")
}

func TestTheDoctorSeesAPluginCrashAndFillUp(t *testing.T) {
	t.Parallel()
	w, broken := newWorld(t, func(c *broker.Config) {
		c.Limits.PluginBytes = 10_000
	}), filepath.Join(t.TempDir(), "broken")
	equal(t, "install", w.installProgram(fixtureScript(alpha, "if [ -e "+broken+" ]; then exit 7; fi")), "")
	equal(t, "at first", reported(w.doctor(timeout), "plugins"), "ok: Running: alpha. \n")
	w.ask("apply", "put key "+strings.Repeat("x", 9_200)).text(t)
	contains(t, reported(w.doctor(timeout), "plugins"), "warn: alpha stores", "--plugin-quota")
	must(os.WriteFile(broken, nil, 0o600))
	must(syscall.Kill(w.plugin("alpha").PID, syscall.SIGKILL))
	eventually(t, "a crash loop", func() bool { return w.plugin("alpha").State == "crash_loop" })
	contains(t, reported(w.doctor(timeout), "plugins"), "fail: alpha keeps crashing", "exit status 7",
		"nexusd plugin disable alpha")
	contains(t, w.scrape(), `nexusd_plugin_up{plugin="alpha"} 0`)
	w.manage(http.MethodPost, "/v1/plugins/alpha/disable", nil, nil)
	equal(t, "disabled", reported(w.doctor(timeout), "plugins"), "ok: Running: none. \n")
}

func TestTheDoctorHelpsWhileNoBrokerRuns(t *testing.T) {
	t.Parallel()
	m, taken := newMachine(t, "NEXUS_LISTEN=127.0.0.1:0"), value(net.Listen("tcp", "127.0.0.1:0"))
	defer taken.Close()
	examine := func(flags string) diag.Report {
		return decode[diag.Report](m.refused("nexusd doctor --json " + flags))
	}
	contains(t, m.refused("nexusd doctor"), "FAIL  broker", "No broker has ever run", "Fix: Start it", "Failures: 1.")
	_, err := os.Stat(m.dataDir)
	equal(t, "nothing was made", os.IsNotExist(err), true)
	contains(t, m.refused("nexusd doctor --wait 0"), "--wait is 0s")
	contains(t, reported(examine("--listen "+taken.Addr().String()), "listen"), "fail: ", "address already in use")
	contains(t, reported(examine("--public-url https://a.test/path"), "settings"), "fail: ", "no path")
	cert, key := saveCertificate(t.TempDir(), certificateFor(domain, -90*day, -3*day, nil))
	contains(t, reported(examine("--tls-cert "+cert+" --tls-key "+key), "certificate"), "fail: The certificate expired")
	contains(t, reported(examine("--tls-cert "+cert+" --tls-key "+cert), "certificate"), "fail: ", "matching pair")

	w := newWorld(t, func(c *broker.Config) { c.DataDir = m.dataDir })
	contains(t, m.sh("nexusd doctor --wait 1m"), "ok    public-url", "WARN  nodes", "Failures: 0.")
	w.pair("n", w.url)
	equal(t, "with a failure", troubles(t, examine("--wait 1m"), "disk"), "fail nodes")
	must(os.Remove(filepath.Join(m.dataDir, "run", "nexusd.sock")))
	contains(t, reported(examine(""), "broker"), "does not answer on its socket")
	w.stop()
	equal(t, "stopped", troubles(t, examine(""), "disk"), "fail broker")
	must(os.Remove(filepath.Join(m.dataDir, "sealing.key")))
	must(os.Chtimes(filepath.Join(m.dataDir, "db", "MANIFEST"), time.Time{}, time.Now().Add(3*day)))
	contains(t, encode(examine("")), "No broker is running", "without sealing.key", "The clock has gone back")
}
