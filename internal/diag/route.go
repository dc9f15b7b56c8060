package diag

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/nexusd/nexusd/internal/wire"
)

// maxAddresses bounds those of one name that are tried.
const maxAddresses = 8

// Resolver is the part of a net.Resolver that the checks use.
type Resolver interface {
	LookupNetIP(ctx context.Context, network, host string) ([]netip.Addr, error)
}

// Route is the way to a broker, which is checked step by step: Resolve, Connect, and then the rest.
type Route struct {
	URL *url.URL
	// Proxy, if set, is the HTTP proxy that is dialled in the URL's place.
	Proxy *url.URL
	// Resolver defaults to the system's.
	Resolver Resolver
	Wait     time.Duration

	addresses []netip.Addr
	reached   netip.Addr // the first that took a connection
}

func (r *Route) firstHop() *url.URL { return cmp.Or(r.Proxy, r.URL) }

func (r *Route) port() string {
	// or SOCKS
	return cmp.Or(r.firstHop().Port(), map[string]string{"http": "80", "https": "443"}[r.firstHop().Scheme], "1080")
}

func (r *Route) address() string { return net.JoinHostPort(r.reached.String(), r.port()) }

// Resolve looks the host up.
func (r *Route) Resolve(ctx context.Context) Finding {
	host := r.firstHop().Hostname()
	if address, err := netip.ParseAddr(host); err == nil {
		r.addresses = []netip.Addr{address}
		return DNS.Passed("%s is an address, and needs no look-up.", host)
	}
	ctx, cancel := context.WithTimeout(ctx, StepTimeout(r.Wait))
	defer cancel()
	found, err := cmp.Or[Resolver](r.Resolver, net.DefaultResolver).LookupNetIP(ctx, "ip", host)
	switch failure, _ := errors.AsType[*net.DNSError](err); {
	case err != nil && (failure == nil || !failure.IsNotFound):
		return DNS.Failed("Check this machine's network and its DNS servers.", "%s cannot be looked up: %v.", host, err)
	case len(found) == 0:
		return DNS.Failed("Check its spelling, and give it an A or AAAA record with the server's address.",
			"DNS has no address for %s.", host)
	}
	var texts []string
	for _, address := range found[:min(len(found), maxAddresses)] {
		r.addresses, texts = append(r.addresses, address.Unmap()), append(texts, address.Unmap().String())
	}
	return DNS.Passed("%s is %s.", host, strings.Join(texts, ", "))
}

// Connect tries every address, since a client may pick any. open is the fix if none answers.
func (r *Route) Connect(ctx context.Context, open string) Finding {
	failures := make([]error, len(r.addresses))
	var dials sync.WaitGroup
	for i, address := range r.addresses {
		dials.Go(func() {
			conn, err := (&net.Dialer{Timeout: StepTimeout(r.Wait)}).DialContext(ctx, "tcp",
				net.JoinHostPort(address.String(), r.port()))
			failures[i] = err
			if err == nil {
				_ = conn.Close() // never used
			}
		})
	}
	dials.Wait()
	r.reached = netip.Addr{}
	var all, dead []string
	for i, err := range failures {
		if err == nil {
			r.reached = cmp.Or(r.reached, r.addresses[i])
			continue
		}
		all = append(all, fmt.Sprintf("%s (%s)", r.addresses[i], Cause(err)))
		// A machine without IPv6 learns nothing about an AAAA record.
		if !errors.Is(err, syscall.ENETUNREACH) && !errors.Is(err, syscall.EADDRNOTAVAIL) {
			dead = append(dead, all[len(all)-1])
		}
	}
	switch {
	case !r.reached.IsValid() && r.Proxy != nil:
		return Port.Failed("Start that proxy, or correct HTTPS_PROXY.",
			"The HTTP proxy takes no connection on TCP port %s of %s.", r.port(), strings.Join(all, ", "))
	case !r.reached.IsValid():
		return Port.Failed(open, "No connection to TCP port %s of %s.", r.port(), strings.Join(all, ", "))
	case len(dead) > 0 && !wire.IsLoopback(r.firstHop().Hostname()):
		return Port.Warned("Remove the DNS record of each such address, or open the port there too.",
			"TCP port %s is open on %s, but not on %s.", r.port(), r.reached, strings.Join(dead, ", "))
	case r.Proxy != nil:
		return Port.Passed("The HTTP proxy at %s takes connections.", r.address())
	}
	return Port.Passed("%s takes connections.", r.address())
}

// Cause is what went wrong, without the layers that only repeat the address, or hold a secret path.
func Cause(err error) string {
	if timeout, ok := errors.AsType[net.Error](err); ok && timeout.Timeout() {
		return "no answer in time"
	}
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return errno.Error()
	}
	if request, ok := errors.AsType[*url.Error](err); ok {
		err = request.Err
	}
	return fmt.Sprintf("%.300s", strings.TrimSuffix(err.Error(), "."))
}
