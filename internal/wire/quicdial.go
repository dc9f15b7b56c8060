package wire

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/quic-go/quic-go"
)

const (
	// addressHeadStart is short, so that the second address can still beat a node's fallback to TCP.
	addressHeadStart = 100 * time.Millisecond
	maxDialled       = 8
)

// DialQUIC opens a Session to the broker at address. The caller authenticates with an Auth frame.
func DialQUIC(ctx context.Context, address string, tlsConfig *tls.Config) (Session, error) {
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	addresses, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	if err != nil {
		return nil, err
	}
	if literal, err := netip.ParseAddr(host); err == nil {
		addresses = []netip.Addr{literal} // with its zone
	}
	if tlsConfig.ServerName == "" {
		tlsConfig = tlsConfig.Clone()
		tlsConfig.ServerName = host
	}
	session, _, err := DialQUICAny(ctx, addresses, port, tlsConfig)
	return session, err
}

// DialQUICAny returns a Session to the first of a broker's addresses that answers, and that address. A dead one shows
// only as silence, so the next is tried after a head start. tlsConfig must have a ServerName.
func DialQUICAny(
	ctx context.Context, addresses []netip.Addr, port string, tlsConfig *tls.Config,
) (Session, string, error) {
	tlsConfig = tlsConfig.Clone()
	tlsConfig.NextProtos = []string{ALPN}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	type attempt struct {
		address string
		conn    *quic.Conn
		err     error
	}
	attempts := make(chan attempt)
	outcome := attempt{err: errors.New("the broker has no address")}
	waiting := alternateFamilies(addresses)
	for running := 0; running > 0 || len(waiting) > 0; {
		var next <-chan time.Time
		if len(waiting) > 0 {
			address := net.JoinHostPort(waiting[0].String(), port)
			waiting, next = waiting[1:], time.After(addressHeadStart)
			running++
			go func() {
				// The lower idle timeout counts, and that should be the broker's.
				conn, err := quic.DialAddr(ctx, address, tlsConfig, QUICConfig(Timing{Silence: time.Hour}))
				attempts <- attempt{address, conn, err}
			}()
		}
		select {
		case <-next:
		case ended := <-attempts:
			running--
			_, refused := errors.AsType[*quic.TransportError](outcome.err) // that says more than silence does
			switch {
			case ended.err == nil && outcome.err == nil:
				_ = ended.conn.CloseWithError(0, "") // never used
			case ended.err == nil:
				outcome, waiting = ended, nil
				cancel()
			case outcome.err != nil && !refused:
				outcome = ended
			}
		}
	}
	if outcome.err != nil {
		return nil, "", outcome.err
	}
	return NewQUICSession(outcome.conn), outcome.address, nil
}

// alternateFamilies keeps the resolver's first choice first, and its order within each family.
func alternateFamilies(addresses []netip.Addr) (ordered []netip.Addr) {
	left := slices.Clone(addresses)
	for next := 0; len(left) > 0 && len(ordered) < maxDialled; {
		taken := left[next].Unmap()
		ordered = append(ordered, taken)
		left = slices.Delete(left, next, next+1)
		next = max(0, slices.IndexFunc(left, func(a netip.Addr) bool { return a.Unmap().Is4() != taken.Is4() }))
	}
	return ordered
}
