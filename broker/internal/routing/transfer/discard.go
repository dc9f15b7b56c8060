package transfer

import (
	"context"
	"net/http"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/wire"
)

// DiscardPattern ends a download link early. It is for the local socket, since others may hold the same link.
const DiscardPattern = "DELETE " + downloadPrefix + "{ticket}/{name}"

// discardTimeout keeps a node that is away from delaying the end of a copy. What is not discarded expires.
const discardTimeout = 2 * time.Second

// ServeDiscard serves DiscardPattern.
func (s *Service) ServeDiscard(w http.ResponseWriter, r *http.Request) {
	s.Discard(r.Context(), s.opts.PublicURL+r.URL.EscapedPath())
	w.WriteHeader(http.StatusNoContent)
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
