package tunnel

import (
	"fmt"
	"slices"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

// maxClaims is more than a broker has calls on one node.
const maxClaims = 2 * wire.MaxCalls

// maxEpochs are remembered. After that, an unknown epoch proves nothing.
const maxEpochs = 4096

var (
	errForgotten = fault.New(fault.OutcomeUnknown,
		"The broker restarted, and the node no longer has the call. It may have run: check before repeating it.")
	errNeverArrived = fault.New(wire.NeverArrived, "The call never reached the node, so it did not run.")
)

// claims are the ids that a broker gives to the calls of an earlier broker process.
type claims map[wire.Origin]uint64

// readWelcome returns the Welcome, and the claims that come before it.
func readWelcome(conn *wire.Conn) (wire.Welcome, claims, error) {
	claimed := claims{}
	for range maxClaims {
		frame, err := conn.Receive()
		if err != nil {
			return wire.Welcome{}, nil, err
		}
		if frame.Kind == wire.KindWelcome {
			welcome, err := wire.Decode[wire.Welcome](frame)
			return welcome, claimed, err
		}
		origin, err := wire.Decode[wire.Origin](frame)
		if err != nil || frame.Kind != wire.KindClaim {
			break
		}
		claimed[origin] = frame.ID
	}
	return wire.Welcome{}, nil, fmt.Errorf("%w: no welcome after the hello", wire.ErrProtocol)
}

// attach goes on with the calls that the broker wants or claims, and cancels the rest.
func (t *callTable) attach(conn *wire.Conn, welcome wire.Welcome, claimed claims) {
	t.maxResult.Store(welcome.MaxResult)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.grace.Stop()
	t.keptGrace.Stop()
	clear(t.keptEarly)
	t.conn = conn

	next := map[uint64]*heldCall{}
	for _, call := range t.held {
		if id, isClaimed := claimed[call.origin]; isClaimed {
			delete(claimed, call.origin)
			delete(t.held, call.id)
			call.id, call.outcome.ID, call.kept = id, id, true
			next[id] = call
		}
	}
	for origin, id := range claimed {
		next[id] = t.lostCall(origin, id)
	}
	slices.Sort(welcome.Wanted)
	for id, call := range t.held {
		if _, wanted := slices.BinarySearch(welcome.Wanted, id); wanted {
			next[id] = call
		} else {
			t.drop(call, true) // its Keep may have been lost with the link
		}
	}
	t.held = next
	if welcome.Epoch != t.epoch {
		t.epoch, t.lastForgotten = welcome.Epoch, 0
	}
	t.noteEpoch(t.epoch)
	for origin := range claimed { // its call may now be sent anew, so the same claim must not get that answer again
		t.noteEpoch(origin.Epoch)
	}
	for _, call := range t.held {
		if call.outcome.Kind != 0 {
			conn.SendFor(call.credential, call.outcome)
		} else if call.kept && call.progress != nil {
			conn.OfferFor(call.credential, wire.Frame{Kind: wire.KindNotice, ID: call.id, Payload: call.progress})
		}
	}
}

// lostCall stands for a claimed call that is not held. The broker sends one again that never arrived, so that answer
// needs proof: the call is of the last epoch and newer than any that was forgotten, or of an epoch whose welcome never
// came.
func (t *callTable) lostCall(origin wire.Origin, id uint64) *heldCall {
	failure := errForgotten
	unheardOf := !t.epochs[origin.Epoch] && len(t.epochs) < maxEpochs
	if unheardOf || origin.Epoch == t.epoch && origin.ID > t.lastForgotten {
		failure = errNeverArrived
	}
	call := &heldCall{id: id, origin: origin, kept: true, cancel: func() {}}
	t.setOutcome(call, wire.FailureFrame(id, failure))
	return call
}

func (t *callTable) noteEpoch(epoch string) {
	if len(t.epochs) < maxEpochs {
		t.epochs[epoch] = true
	}
}

// keep serves Keep.
func (t *callTable) keep(id uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if call := t.held[id]; call != nil {
		call.kept = true
	} else if len(t.keptEarly) < maxClaims {
		t.keptEarly[id] = true
	}
}

// detach gives the calls time in which to be attached again.
func (t *callTable) detach(timing wire.Timing) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.conn = nil
	t.trim()
	t.grace.Start(timing.Grace, &t.mu, func() { t.abandon(false) })
	t.keptGrace.Start(max(timing.Grace, timing.Keep), &t.mu, func() { t.abandon(true) })
}

// abandon leaves tombstones, because the broker's grace may end later than ours.
func (t *callTable) abandon(keptToo bool) {
	for id, call := range t.held {
		if call.kept && !keptToo {
			continue
		}
		call.cancel()
		if call.outcome.Kind == 0 {
			t.setOutcome(call, wire.FailureFrame(id, errAbandoned))
		} else if call.outcome.Kind != wire.KindFailure {
			t.setOutcome(call, wire.FailureFrame(id, errEvicted))
		}
	}
}
