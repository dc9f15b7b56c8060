package agentlink

import (
	"context"
	"encoding/json"
	"testing"

	node "github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// recorderFunc is a fleet.Recorder whose write is the function.
type recorderFunc func(fleet.SentCall)

func (write recorderFunc) Sending(sent fleet.SentCall) error {
	write(sent)
	return nil
}

func (recorderFunc) Followed() bool { return false }

func TestACallThatAStopFindsRecordedButUnsentCanBeClaimedByTheNextProcess(t *testing.T) {
	b := newTestBroker(t, Handler.ServeLink)
	b.startNode(wire.TransportTCP, func(context.Context, *node.Call) (json.RawMessage, error) {
		return mcp.TextResult("ran"), nil
	})
	b.awaitLink()
	if _, err := b.peer().Call(t.Context(), toolCall(nil), fleet.Caller{}); err != nil { // the node has its welcome
		t.Fatal(err)
	}
	var claim fleet.Claim
	_, err := b.peer().Call(t.Context(), toolCall(nil), fleet.Caller{Recorder: recorderFunc(func(sent fleet.SentCall) {
		claim, _ = sent.Keep()
		b.current().Hub.Drain(b.current().Fleet.Nodes())
		b.stop()
	})})
	if !fault.Is(err, fault.NodeOffline) {
		t.Fatalf("the call ended with %v", err)
	}
	b.mu.Lock() // the node must not link before the claim
	b.handler.Hub = newTestHub()
	b.fleet.Reopen()
	b.handler.Fleet = b.fleet.Fleet
	claimed := b.fleet.Nodes()[0].Link.(*peer).Reclaim(claim, "")
	b.mu.Unlock()
	if _, err := claimed.Wait(t.Context(), fleet.Caller{}); !fault.Is(err, wire.NeverArrived) {
		t.Fatalf("the claim ended with %v", err)
	}
}
