//go:build cluster

package testservers_test

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/nexusd/nexusd/internal/testservers"
)

func pass(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestPostgresKeepsItsDataThroughAStopAndACrash(t *testing.T) {
	t.Parallel()
	p, err := testservers.StartPostgres(testservers.PostgresOptions{})
	pass(t, err)
	defer p.Close()
	b, err := testservers.StartPgBouncer(p)
	pass(t, err)
	defer b.Close()
	run := func(url, sql string) {
		conn, err := pgx.Connect(t.Context(), url)
		pass(t, err)
		defer conn.Close(t.Context())
		_, err = conn.Exec(t.Context(), sql)
		pass(t, err)
	}
	run(b.URL, "create table kept ()")
	for _, stop := range []func() error{p.Stop, p.Crash} {
		pass(t, stop())
		if _, err := pgx.Connect(t.Context(), p.URL); err == nil {
			t.Fatal("a stopped server answered")
		}
		pass(t, p.Start())
		run(p.URL, "select from kept")
	}
}

func TestHAProxyBalancesEachRequestOfOneConnection(t *testing.T) {
	t.Parallel()
	options := testservers.HAProxyOptions{CheckEvery: 20 * time.Millisecond}
	var brokers []*httptest.Server
	for i := range 3 {
		broker := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			fmt.Fprint(w, i, " for ", r.Header.Get("X-Forwarded-For"))
		}))
		defer broker.Close()
		brokers, options.Brokers = append(brokers, broker), append(options.Brokers, broker.Listener.Addr().String())
	}
	h, err := testservers.StartHAProxy(options)
	pass(t, err)
	defer h.Close()
	expect := func(want ...string) {
		t.Helper()
		pass(t, h.AwaitReady(len(want)))
		var got []string
		for range want {
			response, err := http.Get(h.URL)
			pass(t, err)
			body, err := io.ReadAll(response.Body)
			pass(t, err)
			pass(t, response.Body.Close())
			got = append(got, string(body))
		}
		if slices.Sort(got); !slices.Equal(got, want) {
			t.Fatalf("got %q, want %q", got, want)
		}
	}
	expect("0 for 127.0.0.1", "1 for 127.0.0.1", "2 for 127.0.0.1")
	brokers[1].Close()
	expect("0 for 127.0.0.1", "2 for 127.0.0.1")
}

func TestHAProxyMakesNoClientRepeatARequestWhoseBrokerHasDied(t *testing.T) {
	t.Parallel()
	var posts atomic.Int32
	broker := httptest.NewUnstartedServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodPost && posts.Add(1) == 1 {
			panic(http.ErrAbortHandler)
		}
	}))
	broker.EnableHTTP2 = true // for its client
	broker.TLS = &tls.Config{NextProtos: []string{"http/1.1"}}
	broker.StartTLS()
	defer broker.Close()
	certificate := broker.TLS.Certificates[0]
	key, err := x509.MarshalPKCS8PrivateKey(certificate.PrivateKey)
	pass(t, err)
	h, err := testservers.StartHAProxy(testservers.HAProxyOptions{
		Brokers: []string{broker.Listener.Addr().String()}, BrokersUseTLS: true,
		PEM: append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate.Certificate[0]}),
			pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})...),
	})
	pass(t, err)
	defer h.Close()
	response, err := broker.Client().Post(h.URL, "text/plain", strings.NewReader("a call"))
	pass(t, err)
	pass(t, response.Body.Close())
	if response.StatusCode != http.StatusBadGateway || posts.Load() != 1 {
		t.Fatalf("got %s after %d requests", response.Status, posts.Load())
	}
}
