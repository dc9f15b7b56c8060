package console

import (
	"net/http"
	"strconv"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

const maxNewNodes = 20

// arrivals are the nodes that were paired since a code was made.
type newNodes struct {
	Since int64
	Nodes []fleet.Info
}

func (c *Console) showPairing(v *request) error { return v.show("pair.html", nil) }

func (c *Console) createPairing(v *request) error {
	var pairing api.Pairing
	since := time.Now().Unix()
	if err := v.ask(v.Context(), http.MethodPost, route("pairing-codes"), api.PairingRequest{Trust: v.Checked("trust", "yes")}, &pairing); err != nil {
		return err
	}
	return v.show("pair.html", map[string]any{
		"Pairing": pairing, "CA": c.Edge.OwnCA, "SecondsLeft": int(time.Until(pairing.ExpiresAt).Seconds()),
		"NewNodes": newNodes{Since: since},
	})
}

func (c *Console) showNewNodes(v *request) error {
	since, _ := strconv.ParseInt(v.Query("since"), 10, 64) // without one, all have arrived
	found := newNodes{Since: since}
	for _, node := range c.Fleet.Nodes() {
		if node.Record().PairedAt.Unix() >= since && len(found.Nodes) < maxNewNodes {
			found.Nodes = append(found.Nodes, node.Info())
		}
	}
	return v.show("newnodes.html", found)
}
