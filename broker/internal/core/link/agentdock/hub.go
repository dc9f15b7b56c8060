// Package agentdock is the broker's end of AgentDock's WebSocket protocol, version 2.
package agentdock

import (
	"net/http"

	"github.com/coder/websocket"
	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/group"
	"github.com/nexusd/nexusd/internal/wire"
)

// ConnectPath is where an AgentDock dials.
const ConnectPath = "/v1/nodes/connect"

// Options are the settings of all links.
type Options struct {
	Timing    wire.Timing
	MaxCalls  int
	MaxResult int64
	// Results is shared among credentials, and Manifests among nodes.
	Results, Manifests *memory.Pool
	PublicURL          string
	Log                zerolog.Logger
}

// Hub owns the links to AgentDocks.
type Hub struct {
	Options

	workers group.Group
}

// NewLink returns the link to a node that has not connected yet.
func (h *Hub) NewLink(node *fleet.Node) fleet.Link { return &peer{hub: h, node: node} }

// Close fails the nodes' calls, and waits for every link.
func (h *Hub) Close(nodes []*fleet.Node) {
	h.workers.Close()
	for _, node := range nodes {
		if p, ours := node.Link.(*peer); ours {
			p.Drop(fleet.ErrStopping)
		}
	}
	h.workers.Wait()
}

// Handler serves ConnectPath.
func (h *Hub) Handler(nodes *fleet.Fleet) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		c, err := admit(nodes, web.Bearer(r))
		if err != nil {
			web.Error(w, r, err)
			return
		}
		if c.socket, err = websocket.Accept(w, r, nil); err != nil { // it has answered
			c.peer.remove(c)
			return
		}
		if !h.workers.Go(c.serve) {
			c.peer.remove(c)
			_ = c.socket.CloseNow() // never used
		}
	}
}

func admit(nodes *fleet.Fleet, token string) (*connection, error) {
	node, err := nodes.Authenticate(token)
	if err != nil {
		return nil, err
	}
	p, ours := node.Link.(*peer)
	if !ours {
		return nil, fault.New(fault.Unauthorized, "This device token was not paired by an AgentDock.")
	}
	return p.admit()
}
