// Package tunnel is the node's end of the link. It dials the broker, again whenever the link is lost,
// and runs each call that arrives at most once.
package tunnel

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// flushTimeout ends the wait for a link that is away. Its hello will carry the manifest.
const flushTimeout = time.Second

// Options say whom a Tunnel dials, and what it serves.
type Options struct {
	Endpoint, Token string
	// CA is the pinned certificate, in PEM. Empty means the system's roots.
	CA string
	// Transport is "tcp", the default, or "quic", which falls back to TCP.
	Transport string
	// Execute runs one call, on a goroutine of its own.
	Execute executor
	// Manifest returns what the node offers now.
	Manifest func() wire.Manifest
	// ReadFile fills the whole buffer from a published file.
	ReadFile func(read wire.FileRead, buffer []byte) error
	Log      zerolog.Logger
}

// Tunnel keeps a node linked to its broker.
type Tunnel struct {
	opts       Options
	dialer     *dialer
	calls      *callTable
	redial     *redial
	boot       string             // names this process to the broker
	generation uint64             // counts this process's hellos
	changed    chan struct{}      // the manifest may have changed
	flush      chan chan struct{} // asks the link to send the manifest, and then to close the channel
}

// New checks the options, and dials nothing yet.
func New(opts Options) (*Tunnel, error) {
	dialer, err := newDialer(opts)
	if err != nil {
		return nil, err
	}
	return &Tunnel{
		opts: opts, dialer: dialer, calls: newCallTable(opts.Execute, opts.Log), redial: newRedial(),
		boot: rand.Text(), changed: make(chan struct{}, 1), flush: make(chan chan struct{}),
	}, nil
}

// Run serves one link after another, never two at once, until ctx ends. It returns when no call is running.
func (t *Tunnel) Run(ctx context.Context) {
	defer t.calls.close()
	var next wire.Session
	var lastFailure fault.Code
	for ctx.Err() == nil {
		l := &link{Tunnel: t}
		var err error
		if next == nil {
			next, err = t.dialer.dial(ctx)
		}
		if err == nil {
			err = l.run(ctx, next)
			next = l.replacement
		}
		if next != nil || ctx.Err() != nil {
			continue
		}
		// A long outage is logged once.
		if code := fault.CodeOf(err); l.welcomed || code != lastFailure {
			lastFailure = code
			t.opts.Log.Warn().Err(ExplainTLS(err)).Msg("no link to the broker; dialling again")
		}
		t.redial.wait(ctx, err)
	}
	if next != nil {
		_ = next.Close() // never used
	}
}

// MaxResult is the broker's limit on a result, or zero before the first link.
func (t *Tunnel) MaxResult() int64 { return t.calls.maxResult.Load() }

// Interrupt cancels the calls to one server. Each still reports its own outcome.
func (t *Tunnel) Interrupt(server string) { t.calls.interrupt(server) }

// ManifestChanged has the manifest sent again if it differs. It never blocks.
func (t *Tunnel) ManifestChanged() { clock.Wake(t.changed) }

// FlushManifest puts the tools on the link ahead of the answer to the request that changed them.
func (t *Tunnel) FlushManifest() {
	sent := make(chan struct{})
	select {
	case t.flush <- sent:
		<-sent
	case <-time.After(flushTimeout):
	}
}

// manifest encodes what the node offers now. If that is too much for the link,
// the largest servers are listed as failed instead.
func (t *Tunnel) manifest() mcp.Raw {
	manifest := t.opts.Manifest()
	encoded := mcp.Encode(manifest)
	for range manifest.Servers {
		if len(encoded) <= wire.MaxManifest {
			break
		}
		largest := slices.MaxFunc(manifest.Servers, func(x, y wire.Server) int {
			return cmp.Compare(len(mcp.Encode(x)), len(mcp.Encode(y)))
		}).Name
		i := slices.IndexFunc(manifest.Servers, func(s wire.Server) bool { return s.Name == largest })
		manifest.Servers[i] = wire.Server{
			Name: largest, Status: wire.ServerFailed, Tools: []mcp.Raw{},
			Error: fmt.Sprintf("the node's tool definitions together are over %d MiB", wire.MaxManifest>>20),
		}
		encoded = mcp.Encode(manifest)
	}
	return encoded
}
