package edge

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"net"
	"net/netip"
	"net/url"
	"strconv"
	"testing"
	"time"

	"github.com/quic-go/quic-go"
	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/diag"
	"github.com/nexusd/nexusd/internal/wire"
)

type fixedResolver []netip.Addr

func (r fixedResolver) LookupNetIP(context.Context, string, string) ([]netip.Addr, error) {
	return r, nil
}

func TestQUICReachesABrokerOverWhicheverFamilyWorks(t *testing.T) {
	probe, err := net.ListenPacket("udp", "[::1]:0")
	if err != nil {
		t.Skipf("this machine has no IPv6 loopback, as in many containers: %v", err)
	}
	must.Do(probe.Close())
	v4, v6 := netip.MustParseAddr("127.0.0.1"), netip.IPv6Loopback()
	for _, c := range []struct {
		listen     string
		dead, live netip.Addr
	}{{"[::1]:0", v4, v6}, {"127.0.0.1:0", v6, v4}, {listen: ":0", live: v6}, {listen: ":0", live: v4}} {
		t.Run(c.listen+" at "+c.live.String(), func(t *testing.T) {
			e := must.Get(Open(Config{Listen: c.listen, SelfSigned: true}, Home{DataDir: t.TempDir()}, zerolog.Nop()))
			defer e.Close()
			serving := e.TLS.Clone()
			serving.NextProtos = []string{wire.ALPN}
			defer must.Get(quic.Listen(e.UDP, serving, nil)).Close()
			number := strconv.Itoa(port(e.Listener))
			addresses := fixedResolver{c.live}
			if c.dead.IsValid() {
				defer must.Get(net.ListenPacket("udp", net.JoinHostPort(c.dead.String(), number))).Close() // never read
				addresses = fixedResolver{c.dead, c.live}
			}
			trust := &tls.Config{RootCAs: x509.NewCertPool()}
			trust.RootCAs.AppendCertsFromPEM([]byte(e.OwnCA))
			live := net.JoinHostPort(c.live.String(), number)
			must.Do(must.Get(wire.DialQUIC(t.Context(), live, trust)).Close())

			route := diag.Route{
				URL: &url.URL{Scheme: "https", Host: "localhost:" + number}, Resolver: addresses, Wait: time.Minute,
			}
			route.Resolve(t.Context())
			if got := route.QUIC(t.Context(), trust); got.Summary != live+" answers QUIC." {
				t.Errorf("got %+v", got)
			}
		})
	}
}
