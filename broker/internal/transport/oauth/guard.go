package oauth

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
)

var errNotPublic = errors.New("its host is not a public address")

var (
	// globalIPv6 leaves out mapped, translated, local and multicast addresses.
	globalIPv6 = netip.MustParsePrefix("2000::/3")
	// reserved are the other networks that are not the internet's, or that tunnel to ones that may not be.
	reserved = func() (networks []netip.Prefix) {
		for _, text := range []string{
			"0.0.0.0/8", "100.64.0.0/10", "168.63.129.16/32", "192.0.0.0/24", "192.0.2.0/24", "192.88.99.0/24",
			"198.18.0.0/15", "198.51.100.0/24", "203.0.113.0/24", "240.0.0.0/4", "2001::/23", "2001:db8::/32",
			"2002::/16", "3fff::/20",
		} {
			networks = append(networks, netip.MustParsePrefix(text))
		}
		return networks
	}()
)

func isPublic(address netip.Addr) bool {
	return address.IsGlobalUnicast() && !address.IsPrivate() && (address.Is4() || globalIPv6.Contains(address)) &&
		!slices.ContainsFunc(reserved, func(network netip.Prefix) bool { return network.Contains(address) })
}

// dialPublic dials the very addresses that it has judged, so a name cannot change its answer in between.
func (d *documents) dialPublic(ctx context.Context, hostAndPort string) (conn net.Conn, err error) {
	host, port, err := net.SplitHostPort(hostAndPort)
	if err != nil {
		return nil, err
	}
	addresses, err := d.Resolve(ctx, "ip", host)
	if err != nil {
		return nil, err
	}
	for i := range addresses {
		addresses[i] = addresses[i].Unmap() // the resolver gives IPv4 addresses in either form
	}
	if len(addresses) == 0 || slices.ContainsFunc(addresses, func(address netip.Addr) bool {
		return !isPublic(address)
	}) {
		return nil, errNotPublic
	}
	for _, address := range addresses {
		if conn, err = d.Dial(ctx, "tcp", net.JoinHostPort(address.String(), port)); err == nil {
			break
		}
	}
	return conn, err
}
