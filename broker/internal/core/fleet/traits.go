package fleet

import (
	"context"

	"github.com/nexusd/nexusd/internal/mcp"
)

// SelfDescribing is a Link whose node has more to tell a model than its manifest holds.
type SelfDescribing interface {
	// LocalContext returns a JSON object of bounded size. If ctx ends first, it is the last one.
	LocalContext(ctx context.Context) (mcp.Raw, error)
}

// Queueing is a Link whose downloads need a longer queue than the usual tenth of a round trip to keep their rate.
type Queueing interface {
	// QueueShare is the part of a round trip by which downloads may delay a call.
	QueueShare() float64
}

// DeviceID is what the node called itself when it paired.
func (n *Node) DeviceID() string { return n.stored.Load().DeviceID }
