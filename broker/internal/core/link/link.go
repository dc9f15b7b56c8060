// Package link has what the broker's links to agentlink nodes and to AgentDocks share.
package link

import (
	"context"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/broker/internal/platform/signal"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/group"
	"github.com/nexusd/nexusd/internal/wire"
)

// ErrStopping is why a stopping broker drops its links.
var ErrStopping = fault.New(fault.Unavailable, "The broker is stopping.")

// Options are the settings of all links.
type Options struct {
	Timing wire.Timing
	// ReconnectWait is how long a new call waits for an agentlink node that is reconnecting.
	ReconnectWait         time.Duration
	MaxCalls              int
	MaxRequest, MaxResult int64
	// Results is shared among credentials, and Manifests among nodes.
	Results, Manifests *memory.Pool
	// Cluster is nil for a single broker. PeerSilence is how long it bears with a silent member.
	Cluster     *cluster.Cluster
	PeerSilence time.Duration
	PublicURL   string
	Log         zerolog.Logger
}

// Host owns the connections of all nodes, of either protocol.
type Host struct {
	Options
	// Context has the logger, and ends at Close.
	Context context.Context
	// Workers serve the connections.
	Workers group.Group
	// Directory is nil for a single broker.
	Directory *Directory

	stop context.CancelCauseFunc
}

// NewHost returns a Host that must be closed.
func NewHost(opts Options) *Host {
	h := &Host{Options: opts}
	h.Context, h.stop = context.WithCancelCause(opts.Log.WithContext(context.Background()))
	if opts.Cluster != nil {
		h.Directory = newDirectory(h)
	}
	return h
}

// Close says goodbye to the nodes, fails their calls and waits for every connection.
func (h *Host) Close(nodes []*fleet.Node) {
	h.Workers.Close()
	h.stop(ErrStopping)
	for _, node := range nodes {
		node.Link.Drop(ErrStopping)
	}
	h.Workers.Wait()
}

// LogSaveError only logs err, if it is not nil, so that a node stays linked while the disk fails.
func (h *Host) LogSaveError(node *fleet.Node, err error) {
	if err != nil {
		h.Log.Error().Err(err).Str("node", node.Record().Name).Msg("cannot save the node's state")
	}
}

// Authenticate returns the link of a token's node, if that is of type L. program names the nodes that have one.
func Authenticate[L fleet.Link](nodes *fleet.Fleet, token, program string) (link L, err error) {
	node, err := nodes.Authenticate(token)
	if err != nil {
		return link, err
	}
	link, ok := node.Link.(L)
	if !ok {
		return link, fault.New(fault.Unauthorized, "This device token was not paired by %s.", program)
	}
	return link, nil
}

// Admit says why a node that has so many connections open may not have another. The caller holds
// the lock that its Drop takes, so that a node cannot connect while it is being disabled.
func Admit(node *fleet.Node, open, limit int) error {
	if refusal := node.Refusal(); refusal != nil {
		return refusal
	}
	if open >= limit {
		return fault.New(fault.RateLimited, "This node has too many connections open.")
	}
	return nil
}

// Await asks done at first and after each change, until it is true or timeout has passed. It fails only if ctx ends.
func Await(ctx context.Context, changed *signal.Signal, timeout time.Duration, done func() bool) error {
	var expired <-chan time.Time
	for next := changed.Next(); !done(); next = changed.Next() {
		if expired == nil {
			expired = time.After(timeout)
		}
		select {
		case <-next:
		case <-expired:
			return nil
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return nil
}

// NewStatus rounds a link's times as they are shown.
func NewStatus(transport string, lastSeen time.Time, roundTrip time.Duration) fleet.Status {
	return fleet.Status{
		Transport:   transport,
		LastSeen:    lastSeen.UTC().Truncate(time.Second),
		RoundTripMS: float64(roundTrip.Microseconds()) / 1000,
	}
}

// Offline is the failure of a request that was never sent. program is what the owner should start.
func Offline(node *fleet.Node, program string) error {
	return fault.New(fault.NodeOffline,
		"The node %q is offline, so the request did not reach it. Start %s there, or try again later.",
		node.Record().Name, program)
}

// OutcomeUnknown is the failure of a call that was sent, and whose answer is lost.
func OutcomeUnknown(node *fleet.Node, why string) error {
	return fault.New(fault.OutcomeUnknown,
		"The call went to the node %q, but %s. It may have run: check before repeating it.", node.Record().Name, why)
}

// Busy is the failure of a call whose credential has its share of the node's calls in flight.
func Busy(node *fleet.Node, inFlight int64) error {
	return fault.New(fault.NodeBusy,
		"The node %q takes no more calls of this credential, which has %d in flight. "+
			"This one did not run; try again shortly.",
		node.Record().Name, inFlight)
}
