package metrics

import (
	"context"
	"errors"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	dto "github.com/prometheus/client_model/go"
	"google.golang.org/protobuf/proto"

	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
)

// brokerLabel has a member's peer address which, unlike its ID, stays the same when it restarts.
const brokerLabel = "broker"

// askSeries returns a member's own series, as encoded families.
var askSeries = cluster.Method[struct{}, [][]byte]("metrics/series")

func labelsOf(m cluster.Member) prometheus.Labels {
	return prometheus.Labels{brokerLabel: strings.TrimPrefix(m.URL, "https://")}
}

// asMember returns the registerer for this broker's own series, which it labels and shows to the other members.
func asMember(c *cluster.Cluster, own *prometheus.Registry) prometheus.Registerer {
	askSeries.Handle(c, func(context.Context, struct{}) (encoded [][]byte, _ error) {
		families, _ := own.Gather() // as a scrape does, it goes on with what there is
		for _, family := range families {
			data, err := proto.Marshal(family)
			if err != nil {
				return nil, err
			}
			encoded = append(encoded, data)
		}
		return encoded, nil
	})
	for _, m := range c.Members() {
		if m.ID == c.Self() {
			return prometheus.WrapRegistererWith(labelsOf(m), own)
		}
	}
	return own
}

// gatherPeers lets a scrape through the balancer see every broker's counters, and not another's each time.
func gatherPeers(c *cluster.Cluster) prometheus.GathererFunc {
	return func() (families []*dto.MetricFamily, err error) {
		answered := map[cluster.ID]bool{c.Self(): true}
		for _, answer := range askSeries.Gather(c.Context(), c, struct{}{}) {
			answered[answer.From] = answer.Err == nil
			for _, data := range answer.Value {
				family := &dto.MetricFamily{}
				err = errors.Join(err, proto.Unmarshal(data, family))
				families = append(families, family)
			}
		}
		up := prometheus.NewGaugeVec(prometheus.GaugeOpts{
			Name: "nexusd_member_up", Help: "Whether a member of the cluster has answered this scrape.",
		}, []string{brokerLabel})
		for _, m := range c.Members() { // of two with one address, the later counts
			up.With(labelsOf(m)).Set(oneIf(answered[m.ID]))
		}
		registry := prometheus.NewRegistry()
		registry.MustRegister(up)
		ups, upErr := registry.Gather()
		return append(families, ups...), errors.Join(err, upErr)
	}
}
