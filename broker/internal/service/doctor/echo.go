package doctor

import (
	"context"
	"crypto/hmac"
	"crypto/rand"
	"encoding/hex"
	"io"
	"net/http"
	"net/netip"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/coder/websocket"

	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/keyring"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/internal/diag"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

// The probe's routes lie below the real ones, so that a proxy treats them alike.
const (
	mcpProbePath  = "/mcp/probe/"
	linkProbePath = wire.LinkPath + "/probe/"
	// LinkProbePattern is the route of the WebSocket that the doctor opens to its own broker.
	LinkProbePattern = "GET " + linkProbePath + "{probe}"

	eventStream = "text/event-stream"
	probeEvent  = ": probe\n\n"
)

var errNoProbe = fault.New(fault.Unauthorized, "This is not a probe of this broker's doctor.")

// probe is the broker's end of the requests that one run makes to the public URL.
type probe struct {
	// secret names the broker that runs the doctor, since a balancer may give the requests to another.
	secret string
	ctx    context.Context
	end    context.CancelFunc
	last   atomic.Pointer[seenRequest]
}

// seenRequest is a probe request as it reached a broker.
type seenRequest struct {
	Source netip.AddrPort `json:"source"`
	// Forwarded is whether Source is what a trusted proxy has named.
	Forwarded     bool         `json:"forwarded"`
	Hops          []netip.Addr `json:"hops"`
	Authorization string       `json:"authorization"`
	BodyBytes     int64        `json:"body_bytes"`
}

// sighting tells the broker that runs the doctor of a request. Without Seen it only asks whether that run lasts.
type sighting struct {
	Secret string       `json:"secret"`
	Seen   *seenRequest `json:"seen"`
}

var tellSighting = cluster.Method[sighting, struct{}]("doctor/sighting")

func (d *Doctor) newProbe(ctx context.Context) *probe {
	p := &probe{secret: d.sign(d.Cluster.Self().String() + "-" + rand.Text())}
	p.ctx, p.end = context.WithCancel(ctx)
	return p
}

// sign keeps a stranger's request from costing one between brokers.
func (d *Doctor) sign(run string) string {
	return run + "_" + hex.EncodeToString(keyring.Sign(d.Key, run)[:16])
}

// Start lets the other members report what reaches them.
func (d *Doctor) Start() { tellSighting.Handle(d.Cluster, d.note) }

func (d *Doctor) note(_ context.Context, s sighting) (struct{}, error) {
	p := d.probe.Load()
	if p == nil || !hmac.Equal([]byte(s.Secret), []byte(p.secret)) {
		return struct{}{}, errNoProbe
	}
	if s.Seen != nil {
		p.last.Store(s.Seen)
	}
	return struct{}{}, nil
}

// report fails unless the request has the secret of a run that lasts.
func (d *Doctor) report(r *http.Request, seen *seenRequest) (err error) {
	s := sighting{r.PathValue("probe"), seen}
	run, _, _ := strings.Cut(s.Secret, "_")
	if !hmac.Equal([]byte(s.Secret), []byte(d.sign(run))) {
		return errNoProbe
	}
	digits, _, _ := strings.Cut(run, "-")
	id, _ := strconv.ParseInt(digits, 10, 64) // newProbe wrote it
	if owner := cluster.ID(id); owner != d.Cluster.Self() && d.Cluster.Has(owner) {
		_, err = tellSighting.Ask(r.Context(), d.Cluster, owner, s)
	} else {
		_, err = d.note(r.Context(), s)
	}
	return err
}

// Register adds the routes that a run's secret opens, while that run lasts.
func (d *Doctor) Register(mux *web.Mux) {
	mux.Handle("POST "+mcpProbePath+"{probe}", d.withProbe(d.serveRequest))
	mux.Handle(LinkProbePattern, d.withProbe(serveWebSocket))
}

// withProbe ends the request with the run if that is this broker's, and anyway after the longest that a check waits.
func (d *Doctor) withProbe(serve http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithTimeout(r.Context(), diag.MaxWait)
		defer cancel()
		r = r.WithContext(ctx)
		if err := d.report(r, nil); err != nil {
			web.Error(w, r, err)
			return
		}
		if p := d.probe.Load(); p != nil && p.secret == r.PathValue("probe") {
			defer context.AfterFunc(p.ctx, cancel)()
		}
		serve(w, r)
	}
}

func (d *Doctor) serveRequest(w http.ResponseWriter, r *http.Request) {
	seen := &seenRequest{Forwarded: d.Network.Forwarded(r), Hops: d.Network.Hops(r), Authorization: web.Bearer(r)}
	from, _ := netip.ParseAddrPort(r.RemoteAddr) // web.Source has the address
	seen.Source = netip.AddrPortFrom(web.Source(r), from.Port())
	seen.BodyBytes, _ = io.Copy(io.Discard, io.LimitReader(r.Body, uploadSize)) // the count shows a failure
	if err := d.report(r, seen); err != nil {
		web.Error(w, r, err)
		return
	}
	if r.Header.Get("Accept") != eventStream {
		w.WriteHeader(http.StatusNoContent)
		return
	}
	// The stream stays open, so its first event arrives only if nothing waits for its end.
	web.StartStream(w, eventStream)
	_ = web.Flush(w, r, []byte(probeEvent)) // the doctor notices
	<-r.Context().Done()
}

func serveWebSocket(w http.ResponseWriter, r *http.Request) {
	socket, err := websocket.Accept(w, r, nil)
	if err != nil { // it has answered
		return
	}
	defer socket.CloseNow()
	if kind, message, err := socket.Read(r.Context()); err == nil {
		_ = socket.Write(r.Context(), kind, message) // the doctor notices
		_, _, _ = socket.Read(r.Context())           // returns when it has hung up
	}
}
