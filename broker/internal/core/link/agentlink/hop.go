package agentlink

import (
	"fmt"

	"github.com/nexusd/nexusd/broker/internal/core/link"
	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/internal/wire"
)

// hop is one end of a connection between two brokers.
type hop struct{}

// Dialled implements link.Relay.
func (h *Hub) Dialled(cluster.ID, *wire.Conn) link.Receiver { return hop{} }

// Accepted implements link.Relay.
func (h *Hub) Accepted(cluster.ID, *wire.Conn) link.Receiver { return hop{} }

func (hop) Receive(frame wire.Frame) error {
	return fmt.Errorf("%w: frame kind %d from another broker", wire.ErrProtocol, frame.Kind)
}

func (hop) End() {}
