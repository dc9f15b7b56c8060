package cluster

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/internal/fault"
)

// ErrNoAnswer is in the error of a request to a member that is gone, or did not answer. The request may have arrived.
var ErrNoAnswer = fault.New(fault.Unavailable, "The broker that has this did not answer. Try again shortly.")

// ErrNotSent is in the error of a request that is certain not to have arrived, beside ErrNoAnswer.
var ErrNotSent = errors.New("no connection")

// peer is another member.
type peer struct {
	member Member // needs the Cluster's mu
	// silence is how long it may miss its beats.
	silence time.Duration
	// ctx ends when the member is removed.
	ctx       context.Context
	end       context.CancelFunc
	dial      func(ctx context.Context, protocol string) (*tls.Conn, error)
	transport *http.Transport
	raw       *http.Transport // for each RawMethod

	wake chan struct{} // there is something to announce
	// applied is the last announcement that it has answered, and silent is set if it failed to answer a later one.
	applied atomic.Int64
	silent  atomic.Bool
	// late is set from a request's timeout until it answers again. Neither mark can stand for the other: a change must
	// wait for a member that was only slow with a request, and one that cannot reach the database still takes requests.
	late atomic.Bool
}

func (c *Cluster) newPeer(m Member) *peer {
	p := &peer{member: m, wake: make(chan struct{}, 1)}
	p.ctx, p.end = context.WithCancel(c.ctx)
	// Each connection ends with the member, and so does whatever waits on it.
	p.dial = func(ctx context.Context, protocol string) (*tls.Conn, error) {
		return c.dial(ctx, p.ctx, m, protocol)
	}
	p.transport = &http.Transport{
		Protocols: onlyHTTP2(), HTTP2: c.http2(), DisableCompression: true,
		DialTLSContext: func(ctx context.Context, _, _ string) (net.Conn, error) { return p.dial(ctx, protocolHTTP) },
	}
	p.raw = newRawTransport(p.transport)
	c.workers.Go(func() { c.keepTelling(p) })
	return p
}

func (c *Cluster) peer(id ID) *peer {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.peers[id]
}

// reach is peer for an ID that may be too new to be known here.
func (c *Cluster) reach(ctx context.Context, id ID) (*peer, error) {
	if c != nil && !c.Has(id) {
		_ = c.CatchUp(ctx) // it stays unknown
	}
	if c != nil {
		if p := c.peer(id); p != nil {
			return p, nil
		}
	}
	return nil, fmt.Errorf("%w (%w: broker %v is no member)", ErrNoAnswer, ErrNotSent, id)
}

func (p *peer) post(ctx context.Context, path string, body io.Reader) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "https://peer"+path, body)
	if err != nil {
		return nil, err
	}
	return p.transport.RoundTrip(request)
}

// Dial opens a connection to a member's StreamHandler. It is closed when that member is removed.
func (c *Cluster) Dial(ctx context.Context, to ID) (*tls.Conn, error) {
	return c.DialFor(ctx, to, protocolStream)
}

// DialFor is Dial for the handler of another Protocol.
func (c *Cluster) DialFor(ctx context.Context, to ID, protocol Protocol) (*tls.Conn, error) {
	p, err := c.reach(ctx, to)
	if err != nil {
		return nil, err
	}
	return p.dial(ctx, string(protocol))
}
