package metrics

import (
	"testing"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
)

func TestUnknownOutcomesAddNoSeries(t *testing.T) {
	registry := prometheus.NewRegistry()
	events := newEvents(registry)
	for _, outcome := range []string{"MADE_UP", "ALSO_MADE_UP", audit.Running} {
		events.count(&audit.Record{Action: "download", Outcome: outcome})
	}
	families, err := registry.Gather()
	if err != nil {
		t.Fatal(err)
	}
	counts := map[string]float64{}
	for _, family := range families {
		if family.GetName() == "nexusd_downloads_total" {
			for _, series := range family.GetMetric() {
				counts[series.GetLabel()[0].GetValue()] = series.GetCounter().GetValue()
			}
		}
	}
	if len(counts) != len(downloadOutcomes)+1 || counts[otherOutcome] != 2 {
		t.Errorf("got %v", counts)
	}
}
