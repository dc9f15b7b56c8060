package transfer

import (
	"context"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

// discardTimeout keeps a node that is away from delaying the end of a copy. What is not discarded expires.
const discardTimeout = 2 * time.Second

// DiscardOwn is Discard for the credential that obtained the link. Others may hold the same link, and must not end it.
func (s *Service) DiscardOwn(ctx context.Context, holder *authn.Principal, link string) error {
	if t, ok := s.openLink(link); !ok || t.holderID != holder.ID {
		return fault.New(fault.NotFound, "This credential has obtained no such link.")
	}
	s.Discard(ctx, link)
	return nil
}

// Discard has a node remove the snapshot or the upload behind a link, if it can. ctx may have ended.
func (s *Service) Discard(ctx context.Context, link string) {
	t, ok := s.openLink(link)
	node, err := s.opts.Fleet.Find(t.nodeID)
	if !ok || err != nil {
		return
	}
	if _, understands := node.Link.(fleet.FileWriter); understands {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), discardTimeout)
		defer cancel()
		_, _ = grant{ticket: t, node: node}.request(ctx, wire.DiscardPath, wire.FileRequest{}) // it expires anyway
	}
}
