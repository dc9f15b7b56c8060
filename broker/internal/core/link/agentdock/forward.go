package agentdock

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/core/link"
	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/broker/internal/platform/signal"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

// What a broker asks of the one that has a node's link.
const (
	// findLink takes a node's id, and gives its link's term, or a zero one.
	findLink cluster.Method[string, link.Term] = "agentdock/find"
	// outlastLink returns when a link has ended.
	outlastLink cluster.Method[linkName, struct{}] = "agentdock/outlast"
	// countEvictions takes a node's id, and gives how many of its links have replaced each other of late.
	countEvictions cluster.Method[string, *int] = "agentdock/evictions"
	// invokeThere carries an object with a request's arguments and its trace, and then its result.
	invokeThere cluster.RawMethod[forwarded, struct{}] = "agentdock/invoke"
)

// findOrphans goes the other way. Of the numbers of forwarded requests, it gives those whose clients have gone.
const findOrphans cluster.Method[[]uint64, []uint64] = "agentdock/orphans"

// askTimeout bounds the questions that a call waits for.
const askTimeout = time.Second

type linkName struct {
	Node string    `json:"node"`
	Term link.Term `json:"term"`
}

type forwarded struct {
	Node       string `json:"node"`
	Credential string `json:"credential"`
	Operation  string `json:"operation"`
	Number     uint64 `json:"number"`
}

// origin names a request that another broker has forwarded.
type origin struct {
	broker cluster.ID
	number uint64
}

// forwarding is a Hub's state of the requests between brokers.
type forwarding struct {
	lastNumber atomic.Uint64
	callers    sync.Map // from the number of each that this broker waits for, to its fleet.Caller
	serving    atomic.Int64
	served     signal.Signal
}

// ServePeers lets the other brokers reach the nodes that are linked here.
func (h *Hub) ServePeers(nodes *fleet.Fleet) {
	find := func(id string) *peer {
		if node, err := nodes.Find(id); err == nil {
			p, _ := node.Link.(*peer)
			return p
		}
		return nil
	}
	findLink.Handle(h.Cluster, func(ctx context.Context, node string) (link.Term, error) {
		if c := find(node).linkHere(ctx); c != nil {
			return c.term, nil
		}
		return link.Term{}, nil
	})
	outlastLink.Handle(h.Cluster, func(ctx context.Context, name linkName) (struct{}, error) {
		if c := find(name.Node).linkHere(ctx); c != nil && c.term == name.Term {
			c.outlast(ctx)
		}
		return struct{}{}, nil
	})
	countEvictions.Handle(h.Cluster, func(_ context.Context, node string) (*int, error) {
		p := find(node)
		if p == nil {
			return nil, link.ErrNotHere
		}
		p.mu.Lock()
		defer p.mu.Unlock()
		return new(p.recentEvictions()), nil
	})
	requests := memory.NewPool(h.Manifests.Limit())
	invokeThere.Handle(h.Cluster, func(ctx context.Context, r cluster.RawRequest[forwarded, struct{}]) error {
		h.serving.Add(1)
		defer h.served.Broadcast()
		defer h.serving.Add(-1)
		reserved, err := requests.Wait(ctx, r.In.Credential, r.Size)
		if err != nil {
			return err
		}
		defer reserved.Release()
		return find(r.In.Node).serveForwarded(ctx, r)
	})
	findOrphans.Handle(h.Cluster, func(_ context.Context, numbers []uint64) ([]uint64, error) {
		return slices.DeleteFunc(numbers, func(number uint64) bool {
			caller, waits := h.callers.Load(number)
			return waits && !caller.(fleet.Caller).Gone()
		}), nil
	})
}

// AwaitForwarded gives the requests of other brokers time to finish before this one stops.
func (h *Hub) AwaitForwarded(timeout time.Duration) {
	_ = link.Await(h.Context, &h.served, timeout, func() bool { return h.serving.Load() == 0 }) // Close fails the rest
}

func (p *peer) serveForwarded(ctx context.Context, raw cluster.RawRequest[forwarded, struct{}]) error {
	body := make([]byte, raw.Size)
	_, err := io.ReadFull(raw.Body, body)
	c := p.linkHere(ctx)
	if err != nil || c == nil {
		return link.ErrNotHere
	}
	var reserved memory.Reservation
	defer reserved.Release()
	members := mcp.AsObject(body)
	r := &request{
		credential: raw.In.Credential, operation: raw.In.Operation, arguments: members.Take("arguments"),
		caller: fleet.Caller{Memory: &reserved}, origin: origin{raw.From, raw.In.Number},
	}
	r.trace = members
	p.node.Calls.Add(1)
	result, err := c.invoke(ctx, r)
	switch {
	case err == nil:
		raw.Answer(struct{}{}, result)
	case !r.sent && fault.Is(err, fault.NodeOffline):
		return link.ErrNotHere
	}
	return err
}

// elsewhere returns the other broker that has the node's link, or 0. The Directory may not have heard of it yet.
func (p *peer) elsewhere(ctx context.Context) cluster.ID {
	if broker, found := p.hub.Directory.Elsewhere(p.node.ID); found {
		return broker
	}
	return p.askAround(ctx).Broker
}

// askAround returns the term of the node's link at another broker, or a zero one.
func (p *peer) askAround(ctx context.Context) (latest link.Term) {
	if p.hub.Cluster == nil {
		return latest
	}
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	for _, answer := range findLink.Gather(ctx, p.hub.Cluster, p.node.ID) {
		if answer.Err == nil && answer.Value.After(latest) {
			latest = answer.Value
		}
	}
	return latest
}

// evictionsElsewhere returns nil unless another broker has the node's link, and answers.
func (p *peer) evictionsElsewhere(ctx context.Context) (count *int) {
	if broker, found := p.hub.Directory.Elsewhere(p.node.ID); found {
		ctx, cancel := context.WithTimeout(ctx, askTimeout)
		defer cancel()
		count, _ = countEvictions.Ask(ctx, p.hub.Cluster, broker, p.node.ID) // it only decides a warning
	}
	return count
}

// forward has the broker with the node's link send r. It tries a second one only if the first has not sent it.
func (p *peer) forward(ctx context.Context, r *request) (mcp.Raw, error) {
	result, err := p.forwardTo(ctx, p.elsewhere(ctx), r)
	if !errors.Is(err, errMoved) {
		return result, err
	}
	if c := p.linkHere(ctx); c != nil {
		return c.invoke(ctx, r)
	}
	if result, err = p.forwardTo(ctx, p.askAround(ctx).Broker, r); errors.Is(err, errMoved) {
		err = p.offline()
	}
	return result, err
}

var errMoved = errors.New("the request was not sent, since that broker no longer has the link")

func (p *peer) forwardTo(ctx context.Context, broker cluster.ID, r *request) (mcp.Raw, error) {
	h := p.hub
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	} else if broker == 0 {
		return nil, p.offline()
	}
	body := append(mcp.Object{{Name: "arguments", Value: r.arguments}}, r.trace...).JSON()
	if len(body) > maxMessage {
		return nil, errTooLarge
	}
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	defer context.AfterFunc(h.Context, func() { stop(cluster.ErrNoAnswer) })()
	number := h.lastNumber.Add(1)
	h.callers.Store(number, r.caller)
	defer h.callers.Delete(number)

	var reserved memory.Reservation
	r.caller.Memory.Release() // that of an earlier round
	defer r.caller.Memory.Replace(&reserved)
	_, result, err := invokeThere.Ask(ctx, h.Cluster, broker, forwarded{p.node.ID, r.credential, r.operation, number},
		body, func(size int64) ([]byte, error) {
			ctx, cancel := context.WithTimeout(ctx, memoryTimeout)
			defer cancel()
			if h.Results.Grow(ctx, &reserved, r.credential, size) != nil {
				return nil, memory.ErrResultLost
			}
			return make([]byte, size), nil
		})
	switch {
	case errors.Is(err, cluster.ErrNotSent) || fault.Is(err, link.ErrNotHere.Code):
		return nil, errMoved
	case errors.Is(err, cluster.ErrNoAnswer):
		return nil, link.OutcomeUnknown(p.node,
			"a broker on its way was lost, and an AgentDock cannot resume a call")
	}
	return result, err
}

// markOrphans asks the brokers that have forwarded a credential's requests whose clients have gone, and reports whether
// any has.
func (c *connection) markOrphans(ctx context.Context, credential string) (found bool) {
	numbers := map[cluster.ID][]uint64{}
	requests := map[origin]*request{}
	c.mu.Lock()
	for _, r := range c.waiting {
		if r.credential == credential && r.origin.broker != 0 {
			numbers[r.origin.broker] = append(numbers[r.origin.broker], r.origin.number)
			requests[r.origin] = r
		}
	}
	c.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	for broker, numbers := range numbers {
		orphans, _ := findOrphans.Ask(ctx, c.peer.hub.Cluster, broker, numbers) // then its calls keep their places
		if len(orphans) > 0 {
			requests[origin{broker, orphans[0]}].orphan.Store(true)
			return true
		}
	}
	return false
}
