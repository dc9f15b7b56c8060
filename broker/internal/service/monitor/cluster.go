package monitor

import (
	"context"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/event"
	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/internal/clock"
)

// Run looks once in each interval, until ctx ends. Of several brokers one looks, and goes on from what the one before
// it has reported.
func (m *Monitor) Run(ctx context.Context, c *cluster.Cluster, interval time.Duration) {
	c.Lead(ctx, "monitor", func(ctx context.Context) {
		if c != nil && m.load(ctx) != nil {
			return
		}
		for clock.Sleep(ctx, interval) {
			m.Look(time.Now())
		}
	})
}

// finding is a condition that another broker has found. Event is nil where a Check's function would be.
type finding struct {
	Key   string       `json:"key"`
	Event *event.Event `json:"event"`
}

// OnEachBroker is for a check of something that each broker has for itself. Conditions with the same key are one.
func OnEachBroker(c *cluster.Cluster, check Check) Check {
	if c == nil {
		return check
	}
	own, ask := check.Find, cluster.Method[struct{}, []finding]("monitor/"+check.Type)
	ask.Handle(c, func(context.Context, struct{}) (found []finding, _ error) {
		for key, describe := range own {
			if found = append(found, finding{Key: key}); describe != nil {
				found[len(found)-1].Event = new(describe())
			}
		}
		return found, nil
	})
	check.Find = func(yield yield) {
		for _, answer := range ask.Gather(c.Context(), c, struct{}{}) {
			for _, found := range answer.Value {
				var describe func() event.Event
				if found.Event != nil {
					describe = func() event.Event { return *found.Event }
				}
				if !yield(found.Key, describe) {
					return
				}
			}
		}
		own(yield)
	}
	return check
}
