package hostcore

import (
	"errors"
	"fmt"
	"testing"

	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

func TestAFloodDisplacesOnlyTheOldestOfItsOwnType(t *testing.T) {
	s, kv := newServices(t)
	keys := len(kv.values)
	events := []*pb.Event{{Type: "rare", Id: "kept"}}
	for i := range protocol.MaxWaitingEvents + 300 {
		events = append(events, &pb.Event{Type: "common", Id: fmt.Sprint(i)})
	}
	dropped, err := s.AddEvents(events)
	orFatal(t, err)
	reopened, err := OpenState(s.StateOptions)
	orFatal(t, err)
	for _, state := range []*State{s.State, reopened} {
		queue := state.inbox.queue
		got := fmt.Sprintln(dropped, len(queue), len(kv.values)-keys, queue[0].GetId(), queue[1].GetId())
		if want := "300 2049 2049 kept 300\n"; got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

type fullKV struct{ KV }

func (fullKV) Update(func(Tx) error) error { return errors.New("the disk is full") }

func TestEventsAreQueuedOnAFullDisk(t *testing.T) {
	s, kv := newServices(t)
	s.KV = fullKV{kv}
	if _, err := s.AddEvents([]*pb.Event{{Type: protocol.DiskLow}}); err == nil || s.WaitingEvents() != 1 {
		t.Errorf("%d events wait, after the error %v", s.WaitingEvents(), err)
	}
}
