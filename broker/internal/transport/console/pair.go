package console

import (
	"net/http"
	"strconv"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

const shownArrivals = 20

// arrivals are the nodes that were paired since a code was made.
type arrivals struct {
	Since int64
	Nodes []fleet.Info
}

func (c *Console) showPairing(v *visit) error { return v.show("pair.html", nil) }

func (c *Console) createPairing(v *visit) error {
	var pairing api.Pairing
	since := time.Now().Unix()
	if err := v.ask(v.Context(), http.MethodPost, route("pairing-codes"), api.PairingRequest{Trust: v.Ticked("trust", "yes")}, &pairing); err != nil {
		return err
	}
	return v.show("pair.html", map[string]any{
		"Pairing": pairing, "CA": c.Edge.OwnCA, "SecondsLeft": int(time.Until(pairing.ExpiresAt).Seconds()),
		"Arrivals": arrivals{Since: since},
	})
}

func (c *Console) showArrivals(v *visit) error {
	since, _ := strconv.ParseInt(v.Asked("since"), 10, 64) // without one, all have arrived
	found := arrivals{Since: since}
	for _, node := range c.Fleet.Nodes() {
		if node.Record().PairedAt.Unix() >= since && len(found.Nodes) < shownArrivals {
			found.Nodes = append(found.Nodes, node.Info())
		}
	}
	return v.show("arrivals.html", found)
}
