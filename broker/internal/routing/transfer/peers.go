package transfer

import (
	"context"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
)

const (
	// noteCorrupt tells the other brokers of a download that failed its check, before its client can resume it there.
	noteCorrupt cluster.Method[string, struct{}] = "transfer/corrupt"
	// countTransfers makes a node's limit one for all brokers.
	countTransfers cluster.Method[counted, count] = "transfer/count"
)

// countTimeout is how long a frozen broker delays a new transfer. Its own are then left out.
const countTimeout = 500 * time.Millisecond

type counted struct {
	Node       string    `json:"node"`
	Direction  Direction `json:"direction"`
	Credential string    `json:"credential"`
}

type count struct {
	Own   int64 `json:"own"`
	Total int64 `json:"total"`
}

func (s *Service) servePeers() {
	noteCorrupt.Handle(s.opts.Cluster, func(_ context.Context, file string) (struct{}, error) {
		s.corrupt.Add(file, true)
		return struct{}{}, nil
	})
	countTransfers.Handle(s.opts.Cluster, func(_ context.Context, in counted) (count, error) {
		node, err := s.opts.Fleet.Find(in.Node)
		s.mu.Lock()
		defer s.mu.Unlock()
		if p := s.pacers[route{node, in.Direction}]; p != nil {
			return count{p.transfers.Held(in.Credential), p.transfers.Total()}, nil
		}
		return count{}, err
	})
}

// countElsewhere returns how many transfers the other brokers have on a route: those of a credential, and all.
func (s *Service) countElsewhere(ctx context.Context, r route, credential string) (own, total int64) {
	if s.opts.Cluster == nil {
		return 0, 0
	}
	ctx, cancel := context.WithTimeout(ctx, countTimeout)
	defer cancel()
	for _, answer := range countTransfers.Gather(ctx, s.opts.Cluster, counted{r.node.ID, r.direction, credential}) {
		own, total = own+answer.Value.Own, total+answer.Value.Total
	}
	return own, total
}
