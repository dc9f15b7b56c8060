package testservers

import (
	"cmp"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"syscall"
	"time"
)

// HAProxyOptions are for StartHAProxy.
type HAProxyOptions struct {
	// Brokers are the addresses to balance over. They need not run yet.
	Brokers []string
	// BrokersUseTLS is for brokers that serve TLS themselves. Their certificates are not checked.
	BrokersUseTLS bool
	// Address is where to listen. It defaults to a free port on loopback.
	Address string
	// PEM is a certificate chain and its key. Without it, clients speak plain HTTP.
	PEM []byte
	// CheckEvery is the time between requests for /readyz. It defaults to a second.
	CheckEvery time.Duration
	// Connections is the most that clients may have open. It defaults to 2,000.
	Connections int
	// Settings are further lines for the section "listen".
	Settings []string
}

// HAProxy gives each request to the next broker that is ready.
type HAProxy struct {
	server
	Address, URL string
}

// Apart from "global", these are the settings that the docs recommend.
const haproxyConfig = `global
    maxconn %d
    nbthread 1
    stats socket unix@stats level admin

defaults
    mode http
    timeout connect 2s
    timeout check 2s
    timeout http-request 10s
    # Links and calls are never silent for long, but a plugin's long poll may be.
    timeout client 10m
    timeout server 10m
    # A client that hangs up cancels its call.
    option abortonclose
    # Events of a stream pass as they come.
    option http-no-delay
    # Only a request that has reached no broker is tried again, each time on another.
    retry-on conn-failure
    retries 3
    option redispatch 1

listen nexusd
    bind %s
    balance roundrobin
    option forwardfor
    http-request del-header X-Forwarded-Host
    # A broker answers only to its public name and to localhost.
    option httpchk
    http-check send meth GET uri /readyz ver HTTP/1.1 hdr Host localhost
    default-server check inter %dms fall 2 rise 1
`

// StartHAProxy starts a balancer, and waits until it listens. At first it takes every broker for ready.
func StartHAProxy(options HAProxyOptions) (_ *HAProxy, err error) {
	h := &HAProxy{Address: options.Address}
	if h.Address == "" {
		h.Address = loopback(FreePort())
	}
	if h.server, err = newServer("haproxy"); err != nil {
		return nil, err
	}
	defer closeOnError(&err, h.Close)
	bind := h.Address
	h.URL = "http://" + h.Address
	if options.PEM != nil {
		bind += " ssl crt tls.pem alpn http/1.1" // examples/cluster/haproxy.cfg says why
		h.URL = "https://" + h.Address
	}
	config := fmt.Sprintf(haproxyConfig, cmp.Or(options.Connections, 2000), bind,
		cmp.Or(options.CheckEvery, time.Second).Milliseconds())
	lines := slices.Clone(options.Settings)
	if options.BrokersUseTLS {
		lines = append(lines, "default-server ssl verify none")
	}
	for i, address := range options.Brokers {
		lines = append(lines, fmt.Sprintf("server broker%d %s", i, address))
	}
	config += "    " + strings.Join(lines, "\n    ") + "\n"
	if err := errors.Join(h.write("config", config), h.write("tls.pem", string(options.PEM))); err != nil {
		return nil, err
	}
	if err := h.launch(syscall.SIGKILL, "haproxy", "-db", "-f", "config"); err != nil {
		return nil, err
	}
	return h, h.await(func() error {
		_, err := h.Command("show version")
		return err
	})
}

// Command runs one of HAProxy's own, such as "disable server nexusd/broker0", and returns its answer.
func (h *HAProxy) Command(command string) (string, error) {
	conn, err := net.Dial("unix", h.path("stats"))
	if err != nil {
		return "", err
	}
	defer conn.Close()
	_, sendErr := io.WriteString(conn, command+"\n")
	answer, err := io.ReadAll(conn)
	return string(answer), errors.Join(sendErr, err)
}

// Backend is what HAProxy knows of a broker.
type Backend struct {
	// Ready says that its last check passed, and that it gets requests.
	Ready bool
	// Requests is how many it has been given.
	Requests int
}

// Backends describes the brokers, in the order of the options.
func (h *HAProxy) Backends() ([]Backend, error) {
	const serversOnly = "show stat -1 4 -1"
	answer, err := h.Command(serversOnly)
	if err != nil {
		return nil, err
	}
	rows, err := csv.NewReader(strings.NewReader(answer)).ReadAll()
	if err != nil || len(rows) == 0 {
		return nil, fmt.Errorf("cannot read HAProxy's table %q", answer)
	}
	backends := make([]Backend, len(rows)-1)
	for i, row := range rows[1:] {
		field := func(name string) string { return row[slices.Index(rows[0], name)] }
		backends[i].Ready = field("status") == "UP" && strings.HasSuffix(field("check_status"), "L7OK")
		if _, err := fmt.Sscan(field("lbtot"), &backends[i].Requests); err != nil {
			return nil, err
		}
	}
	return backends, nil
}

// AwaitReady waits until exactly count brokers are ready.
func (h *HAProxy) AwaitReady(count int) error {
	return h.await(func() error {
		backends, err := h.Backends()
		ready := len(slices.DeleteFunc(backends, func(b Backend) bool { return !b.Ready }))
		if err == nil && ready != count {
			err = fmt.Errorf("%d brokers are ready, not %d", ready, count)
		}
		return err
	})
}

// Close stops HAProxy, which cuts its connections.
func (h *HAProxy) Close() error { return h.close(syscall.SIGKILL) }
