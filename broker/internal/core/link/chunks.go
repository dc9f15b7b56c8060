package link

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

// Chunk is one read or write of a transfer.
type Chunk struct {
	Read     wire.FileRead   `json:"read,omitzero"`
	Write    *wire.FileWrite `json:"write,omitempty"` // nil for a read
	FileSize int64           `json:"file_size"`
	// Lane is the number of the lane that must carry it. For 0, the broker with the node's link chooses.
	Lane uint64 `json:"lane,omitempty"`
}

// ChunkMover is a fleet.Link that moves chunks for other brokers.
type ChunkMover interface {
	// MoveChunk fills or sends data on a connection that this broker has now, or fails with wire.ErrLinkLost. That may
	// be ErrNoLink.
	MoveChunk(ctx context.Context, chunk Chunk, data []byte) error
}

type chunkRequest struct {
	Chunk
	Node   string `json:"node"`
	Length int    `json:"length"`
}

// moveChunk answers whether the node got a call meanwhile, since a transfer yields to the calls of every broker.
const moveChunk cluster.RawMethod[chunkRequest, bool] = "link/chunk"

// ErrNotHere tells another broker that this one does not have the connection that it asked for. No node's code is in
// lower case.
var ErrNotHere = fault.New("not_here", "The node is not linked to this broker.")

// ErrNoLink is the wire.ErrLinkLost of a chunk that came after the link's end, and so was not cut short by it.
var ErrNoLink = fmt.Errorf("%w before the chunk came", wire.ErrLinkLost)

// errCutShort tells another broker of any other wire.ErrLinkLost.
var errCutShort = fault.New("cut_short", "The chunk's connection has ended.")

// retryPause lets the news of a node's move arrive.
const retryPause = 50 * time.Millisecond

// ServeChunks moves other brokers' chunks, with about so many bytes of them in memory.
func (h *Host) ServeChunks(nodes *fleet.Fleet, buffer int64) {
	// A chunk may hold memory at its link's broker while it waits for some at its lane's, so each has its own.
	forLinks, forLanes := memory.NewPool(buffer), memory.NewPool(buffer)
	moveChunk.Handle(h.Cluster, func(ctx context.Context, r cluster.RawRequest[chunkRequest, bool]) error {
		node, err := nodes.Find(r.In.Node)
		if err != nil {
			return ErrNotHere
		}
		pool := forLinks
		if r.In.Lane != 0 {
			pool = forLanes
		}
		reserved, err := pool.Wait(ctx, node.Share(), int64(r.In.Length))
		if err != nil {
			return err
		}
		defer reserved.Release()
		return serveChunk(ctx, node, r)
	})
}

func serveChunk(ctx context.Context, node *fleet.Node, r cluster.RawRequest[chunkRequest, bool]) error {
	lent := GetBuffer(int64(r.In.Length))
	defer PutBuffer(lent)
	data := (*lent)[:r.In.Length]
	if _, err := io.ReadFull(r.Body, data[:r.Size]); err != nil {
		return errCutShort
	}
	calls := node.Calls.Load()
	switch err := node.Link.(ChunkMover).MoveChunk(ctx, r.In.Chunk, data); {
	case errors.Is(err, ErrNoLink):
		return ErrNotHere
	case errors.Is(err, wire.ErrLinkLost):
		return errCutShort
	case err != nil:
		return err
	}
	if r.In.Write != nil {
		data = nil
	}
	r.Answer(r.In.Lane == 0 && node.Calls.Load() != calls, data)
	return nil
}

// PassChunk has another broker move a chunk. It fails with wire.ErrLinkLost if that one is lost too.
func (h *Host) PassChunk(ctx context.Context, to cluster.ID, node *fleet.Node, chunk Chunk, data []byte) error {
	asking, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	if inTouch := h.Directory.InTouch()[to]; inTouch != nil {
		defer context.AfterFunc(inTouch, func() { stop(cluster.ErrNoAnswer) })()
	} else {
		stop(cluster.ErrNoAnswer)
	}
	var sent []byte
	room := data
	if chunk.Write != nil {
		sent, room = data, nil
	}
	called, _, err := moveChunk.Ask(asking, h.Cluster, to, chunkRequest{chunk, node.ID, len(data)}, sent,
		func(size int64) ([]byte, error) {
			if size != int64(len(room)) {
				return nil, io.ErrShortBuffer
			}
			return room, nil
		})
	if called {
		node.Calls.Add(1)
	}
	switch {
	case fault.Is(err, ErrNotHere.Code):
		err = ErrNoLink
	case fault.Is(err, errCutShort.Code), errors.Is(err, cluster.ErrNoAnswer):
		err = wire.ErrLinkLost
	default:
		return err
	}
	if !clock.Sleep(ctx, retryPause) {
		return context.Cause(ctx)
	}
	return err
}

// Passing bounds the tries of one chunk at a broker that is said to have the link, but moves nothing.
type Passing struct{ failingSince time.Time }

// GivesUp takes the outcome of each PassChunk.
func (p *Passing) GivesUp(h *Host, err error) bool {
	if p.failingSince.IsZero() {
		p.failingSince = time.Now()
	}
	return errors.Is(err, wire.ErrLinkLost) && time.Since(p.failingSince) > h.Timing.Grace
}
