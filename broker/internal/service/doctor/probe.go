package doctor

import (
	"context"
	"crypto/rand"
	"crypto/subtle"
	"io"
	"net/http"
	"net/netip"
	"sync/atomic"

	"github.com/coder/websocket"

	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

// The probe's routes lie below the real ones, so that a proxy treats them alike.
const (
	mcpProbePath  = "/mcp/probe/"
	linkProbePath = wire.LinkPath + "/probe/"

	eventStream = "text/event-stream"
	probeEvent  = ": probe\n\n"
)

// probe is the broker's end of the requests that one run makes to the public URL.
type probe struct {
	secret  string
	network Network
	ctx     context.Context
	end     context.CancelFunc
	last    atomic.Pointer[seenRequest]
}

// seenRequest is a probe request as it reached the broker.
type seenRequest struct {
	source netip.AddrPort
	// forwarded is whether source is what a trusted proxy has named.
	forwarded     bool
	hops          []netip.Addr
	authorization string
	bodyBytes     int64
}

func newProbe(ctx context.Context, network Network) *probe {
	p := &probe{secret: rand.Text(), network: network}
	p.ctx, p.end = context.WithCancel(ctx)
	return p
}

// Register adds the routes that a run's secret opens, while that run lasts.
func (d *Doctor) Register(mux *web.Mux) {
	mux.Handle("POST "+mcpProbePath+"{probe}", d.withProbe((*probe).serveRequest))
	mux.Handle("GET "+linkProbePath+"{probe}", d.withProbe((*probe).serveWebSocket))
}

func (d *Doctor) withProbe(serve func(*probe, http.ResponseWriter, *http.Request)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		p := d.probe.Load()
		if p == nil || subtle.ConstantTimeCompare([]byte(r.PathValue("probe")), []byte(p.secret)) != 1 {
			web.Error(w, r, fault.New(fault.Unauthorized, "This is not a probe of this broker's doctor."))
			return
		}
		serve(p, w, r)
	}
}

func (p *probe) serveRequest(w http.ResponseWriter, r *http.Request) {
	seen := &seenRequest{forwarded: p.network.Forwarded(r), hops: p.network.Hops(r), authorization: web.Bearer(r)}
	from, _ := netip.ParseAddrPort(r.RemoteAddr) // web.Source has the address
	seen.source = netip.AddrPortFrom(web.Source(r), from.Port())
	seen.bodyBytes, _ = io.Copy(io.Discard, io.LimitReader(r.Body, uploadSize)) // the count shows a failure
	p.last.Store(seen)
	if r.Header.Get("Accept") != eventStream {
		w.WriteHeader(http.StatusNoContent)
		return
	}
	// The stream stays open, so its first event arrives only if nothing waits for its end.
	web.StartStream(w, eventStream)
	_ = web.Flush(w, r, []byte(probeEvent)) // the doctor notices
	select {
	case <-r.Context().Done():
	case <-p.ctx.Done():
	}
}

func (p *probe) serveWebSocket(w http.ResponseWriter, r *http.Request) {
	socket, err := websocket.Accept(w, r, nil)
	if err != nil { // it has answered
		return
	}
	defer socket.CloseNow()
	if kind, message, err := socket.Read(p.ctx); err == nil {
		_ = socket.Write(p.ctx, kind, message) // the doctor notices
		_, _, _ = socket.Read(p.ctx)           // returns when it has hung up
	}
}
