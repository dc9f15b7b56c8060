package doctor

import (
	"context"
	"net/http/httptrace"
	"net/netip"

	"github.com/nexusd/nexusd/internal/diag"
)

// arrival is one request, as both of its ends saw it.
type arrival struct {
	*seenRequest
	sender netip.AddrPort
}

func (a *arrival) traceSender(ctx context.Context) context.Context {
	return httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(got httptrace.GotConnInfo) {
		local, _ := netip.ParseAddrPort(got.Conn.LocalAddr().String()) // the zero address equals no source
		a.sender = netip.AddrPortFrom(local.Addr().Unmap().WithZone(""), local.Port())
	}})
}

// checkProxy asks whether the broker learns a client's true address, on which its limits on guessing rest.
func (v *urlChecker) checkProxy(ctx context.Context, a *arrival, ownCertificate bool) diag.Finding {
	const setHeader = `Have the proxy add the client's address. In nginx: "proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;"`
	const shared = "all clients count as one address, and one of them can use up everybody's tries at signing in"
	source := a.source.Addr()
	switch {
	case v.Network.TrustsEveryone():
		return proxyCheck.Failed("Narrow --trusted-proxies to the proxies' own addresses.",
			"--trusted-proxies covers every address, so a client can claim any.")
	case len(a.hops) > 0 && a.forwarded && source == a.hops[0]:
		return proxyCheck.Passed("A trusted proxy passes each client's address on.")
	case len(a.hops) > 0:
		return proxyCheck.Warned("Add "+source.String()+" to --trusted-proxies.",
			"The proxy at %s is not trusted, so %s.", source, shared)
	case a.source == a.sender:
		return proxyCheck.Passed("Requests arrive directly.")
	}
	// This address is set aside for examples, and only ever stands in a header.
	if claim, err := v.sendProbe(ctx, nil, "X-Forwarded-For", "192.0.2.1"); err == nil && claim.forwarded {
		return proxyCheck.Failed(setHeader+" If it cannot, take it out of --trusted-proxies.",
			"The trusted proxy at %s passes on whatever address a client claims, so the limits on guessing "+
				"do not hold.", source)
	}
	if ownCertificate {
		return proxyCheck.Passed(
			"Requests arrive through a router or a TCP relay at %s, which leaves TLS to the broker.", source)
	}
	return proxyCheck.Warned(setHeader+" Then name "+source.String()+" in --trusted-proxies.",
		"The proxy at %s sends no X-Forwarded-For, so %s.", source, shared)
}
