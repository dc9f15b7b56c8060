package event_test

import (
	"context"
	"testing"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/event"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// sink wants all types but "unwanted", and blocks until its events are read.
type sink chan []event.Event

func (sink) Wants(eventType string) bool   { return eventType != "unwanted" }
func (s sink) Accept(events []event.Event) { s <- events }

func TestAFloodNeitherBlocksNorPushesOutOtherTypes(t *testing.T) {
	bus, stuck := event.NewBus(zerolog.Nop()), make(sink)
	bus.Connect(stuck)
	for range 3 * protocol.MaxWaitingEvents {
		bus.Publish(event.JobFinished(event.Call{}, ""))
		bus.Publish(event.Event{Type: "unwanted"})
	}
	bus.Publish(event.ApprovalWaiting(event.Call{Credential: "ci", Tool: "rm", Node: "pi"}))

	stopped, stop := context.WithCancel(t.Context())
	stop()
	go bus.Run(stopped)
	events := <-stuck
	ids := map[string]bool{}
	for _, e := range events {
		ids[e.ID] = true
	}
	check.Equal(t, "events with ids of their own", len(ids), protocol.MaxWaitingEvents+1)
	check.Equal(t, "the last", events[len(events)-1].Text, `A call of "rm" on "pi" by "ci" waits for your approval.`)
}

func TestNobodyListensToANilOrUnconnectedBus(t *testing.T) {
	for _, bus := range []*event.Bus{nil, event.NewBus(zerolog.Nop())} {
		bus.Publish(event.JobFinished(event.Call{}, ""))
		check.Equal(t, "wanted", bus.Wants(protocol.JobFinished), false)
	}
}
