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

// Access says which other sites' pages may use a route.
type Access int

// No cookie may count on a route that other sites' pages can use.
const (
	OwnPages Access = iota
	ListedOrigins
	// AnyOrigin is for a route that sets its own CORS headers.
	AnyOrigin
)

// Guard checks where a request came from and which host it is for. Behind it, RemoteAddr and Host are the client's even
// when a trusted proxy passed them on. accessOf is asked only about requests that have an Origin.
func (e *Edge) Guard(accessOf func(*http.Request) Access, next http.Handler) http.Handler {
	crossOrigin := withCORS(next)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch listed, err := e.settings.check(r, accessOf); {
		case err != nil:
			web.Error(w, r, err)
		case listed:
			crossOrigin.ServeHTTP(w, r)
		default:
			next.ServeHTTP(w, r)
		}
	})
}

// check also reports whether the request is from a listed origin, for a route that is open to it.
func (s *settings) check(r *http.Request, accessOf func(*http.Request) Access) (listed bool, err error) {
	if len(s.proxies) > 0 {
		if peer := web.Source(r); s.trusts(peer) {
			s.applyForwardedHeaders(r)
		} else if r.TLS == nil && !peer.IsLoopback() {
			return false, fault.New(fault.Forbidden,
				"This broker takes plain HTTP only from its --trusted-proxies, and %s is not one. Use its public URL.",
				peer)
		}
	}
	host := strings.TrimSuffix((&url.URL{Host: r.Host}).Hostname(), ".")
	local := wire.IsLoopback(host)
	if !local && !strings.EqualFold(host, s.public.Hostname()) {
		return false, fault.New(fault.Forbidden,
			"This broker does not answer to the host %.100q. "+
				"If it should, set --public-url; behind a proxy, pass the Host header on.", host)
	}
	for _, origin := range r.Header["Origin"] {
		switch access := accessOf(r); {
		case access == ListedOrigins && s.lists(origin):
			listed = true
		case access == AnyOrigin || s.allowsOrigin(origin, local):
		case access == ListedOrigins:
			return false, fault.New(fault.Forbidden,
				"Pages from %.100q may not call this broker. If they should, name it in --allowed-origin.", origin)
		default:
			return false, fault.New(fault.Forbidden, "Pages from %.100q may not call this route. "+
				"--allowed-origin opens only MCP endpoints and download links.", origin)
		}
	}
	return listed, nil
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
