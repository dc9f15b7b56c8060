package edge

import (
	"cmp"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

// Guard checks where a request came from and which host it is for. Behind it, RemoteAddr and Host are the client's even
// when a trusted proxy passed them on. Pages of any site may call the paths that anyOrigin names.
func (e *Edge) Guard(anyOrigin func(path string) bool, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if err := e.settings.check(r, anyOrigin); err != nil {
			web.Error(w, r, err)
			return
		}
		next.ServeHTTP(w, r)
	})
}

func (s *settings) check(r *http.Request, anyOrigin func(path string) bool) error {
	if len(s.proxies) > 0 {
		if peer := web.Source(r); s.trusts(peer) {
			s.applyForwardedHeaders(r)
		} else if r.TLS == nil && !peer.IsLoopback() {
			return fault.New(fault.Forbidden,
				"This broker takes plain HTTP only from its --trusted-proxies, and %s is not one. Use its public URL.",
				peer)
		}
	}
	host := strings.TrimSuffix((&url.URL{Host: r.Host}).Hostname(), ".")
	local := wire.IsLoopback(host)
	if !local && !strings.EqualFold(host, s.public.Hostname()) {
		return fault.New(fault.Forbidden,
			"This broker does not answer to the host %.100q. "+
				"If it should, set --public-url; behind a proxy, pass the Host header on.", host)
	}
	for _, origin := range r.Header["Origin"] {
		if !s.allowsOrigin(origin, local) && !anyOrigin(r.URL.Path) {
			return fault.New(fault.Forbidden, "Pages from %.100q may not call this broker.", origin)
		}
	}
	return nil
}

// allowsOrigin takes the broker's own pages, and a local page that calls a local address.
func (s *settings) allowsOrigin(text string, localHost bool) bool {
	u, err := url.Parse(strings.ToLower(text))
	return err == nil &&
		(*origin(u.Scheme, u.Hostname(), u.Port()) == *s.public || localHost && wire.IsLoopback(u.Hostname()))
}

func (s *settings) trusts(address netip.Addr) bool {
	return slices.ContainsFunc(s.proxies, func(network netip.Prefix) bool { return network.Contains(address) })
}

// applyForwardedHeaders reads from the right, where our own proxies wrote; a client can put anything on the left.
func (s *settings) applyForwardedHeaders(r *http.Request) {
	if hosts := splitHeader(r.Header["X-Forwarded-Host"]); len(hosts) > 0 {
		r.Host = hosts[len(hosts)-1]
	}
	for _, hop := range slices.Backward(splitHeader(r.Header["X-Forwarded-For"])) {
		address := parseHop(hop)
		if !address.IsValid() {
			return
		}
		r.RemoteAddr = netip.AddrPortFrom(address, 0).String()
		if !s.trusts(address) {
			return
		}
	}
}

// parseHop returns the zero address for a text that is none.
func parseHop(hop string) netip.Addr {
	address, _ := netip.ParseAddr(hop)
	withPort, _ := netip.ParseAddrPort(hop)
	return cmp.Or(address, withPort.Addr()).Unmap()
}

// Hops are the addresses in a request's X-Forwarded-For, the client's first. Anyone can write them.
func Hops(r *http.Request) (hops []netip.Addr) {
	for _, hop := range splitHeader(r.Header["X-Forwarded-For"]) {
		if address := parseHop(hop); address.IsValid() {
			hops = append(hops, address)
		}
	}
	return hops
}

// Forwarded reports whether Guard took RemoteAddr from a trusted proxy. No connection comes from port 0.
func Forwarded(r *http.Request) bool { return strings.HasSuffix(r.RemoteAddr, ":0") }

// TrustsEveryone reports whether any client could pass for a proxy.
func (e *Edge) TrustsEveryone() bool {
	return slices.ContainsFunc(e.settings.proxies, func(network netip.Prefix) bool { return network.Bits() == 0 })
}

func splitHeader(values []string) []string {
	return strings.FieldsFunc(strings.Join(values, ","), func(r rune) bool { return r == ',' || r == ' ' || r == '\t' })
}
