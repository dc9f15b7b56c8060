package tunnel

import (
	"bytes"
	"context"
	"strconv"
	"testing"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

func TestWithoutALinkTheCredentialThatKeepsMostLosesItsResults(t *testing.T) {
	table := newCallTable(func(_ context.Context, call wire.Call, _ wire.Notify) (mcp.Raw, error) {
		return call.Arguments, nil
	}, zerolog.Nop())
	table.maxResult.Store(10_000)
	run := func(id uint64, credential string, size int) {
		table.start(nil, id,
			wire.Call{Arguments: bytes.Repeat([]byte("1"), size), Client: wire.Client{Credential: credential}})
		table.running.Wait()
	}
	run(1, "other", 8_000)
	for id := range uint64(20) {
		run(id+2, "greedy", 2_000)
	}
	kind := table.held[1].outcome.Kind
	if kind != wire.KindResult || table.outcomeBytes.Total() > maxOfflineResults*10_000 {
		t.Errorf("the other's outcome is of kind %d, and %d bytes are kept", kind, table.outcomeBytes.Total())
	}
}

func TestARefusedCallStaysRefusedWhenItComesAgain(t *testing.T) {
	table := newCallTable(func(context.Context, wire.Call, wire.Notify) (mcp.Raw, error) {
		t.Error("the call ran")
		return nil, nil
	}, zerolog.Nop())
	table.maxResult.Store(minUnsentLimit)
	table.outcomeBytes.Add("a", maxUnsentResults*minUnsentLimit)
	call := wire.Call{Client: wire.Client{Credential: "a"}}
	table.start(nil, 1, call)
	table.outcomeBytes.Release("a", maxUnsentResults*minUnsentLimit)
	table.start(nil, 1, call)
	table.running.Wait()
	if _, held := table.snapshot(); len(held) != 1 || table.held[1].outcome.Kind != wire.KindFailure {
		t.Errorf("the node holds %v", held)
	}
}

// The broker sends a call again if it never arrived, so the node must not say that of one that it has forgotten.
func TestOnlyACallThatCannotHaveRunIsSaidNeverToHaveArrived(t *testing.T) {
	table := newCallTable(func(context.Context, wire.Call, wire.Notify) (mcp.Raw, error) {
		return nil, nil
	}, zerolog.Nop())
	for _, epoch := range []string{"earlier", "last"} {
		table.attach(nil, wire.Welcome{Epoch: epoch}, nil)
	}
	table.keep(5) // it overtakes its call
	for _, id := range []uint64{5, 9} {
		table.start(nil, id, wire.Call{})
		table.running.Wait()
		table.drop(table.held[id], table.held[id].kept)
	}
	for origin, want := range map[wire.Origin]fault.Code{
		{Epoch: "last", ID: 5}:    fault.OutcomeUnknown,
		{Epoch: "last", ID: 6}:    wire.NeverArrived, // a quick call has overtaken it
		{Epoch: "earlier", ID: 6}: fault.OutcomeUnknown,
		{Epoch: "unheard", ID: 1}: wire.NeverArrived, // its welcome was lost
	} {
		if err := wire.DecodeFailure(table.lostCall(origin, 1).outcome); !fault.Is(err, want) {
			t.Errorf("%v: got %v", origin, err)
		}
	}
	for i := range maxEpochs {
		table.noteEpoch(strconv.Itoa(i))
	}
	lost := table.lostCall(wire.Origin{Epoch: "unheard", ID: 1}, 1)
	if err := wire.DecodeFailure(lost.outcome); !fault.Is(err, fault.OutcomeUnknown) {
		t.Errorf("after too many epochs: got %v", err)
	}
}
