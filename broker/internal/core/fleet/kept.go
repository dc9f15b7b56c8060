package fleet

import (
	"context"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// Keeping is a Link whose calls can outlive a long outage, and the broker's process.
type Keeping interface {
	// Reclaim takes up a call that an earlier broker process kept. On a single broker it must come before the node
	// can link, since the node then cancels what is not claimed. In a cluster it may come at any time, once the broker
	// that had the call is no member. It does not block.
	Reclaim(claim Claim, credential string) SentCall
}

// Claim is what another broker process needs to take up a call.
type Claim struct {
	wire.Origin
	// Boot names the node's process that the call went to.
	Boot string `json:"boot"`
}

// Recorder keeps the record of a call.
type Recorder interface {
	// Sending returns once the record, if there is one, says that the call may have run. After an error it is not sent.
	Sending(SentCall) error
	// Followed reports whether a client waits for the call on another connection than its first. It takes no lock.
	Followed() bool
}

// SentCall is one call on a Keeping link.
type SentCall interface {
	// Keep has the node keep the call, and then its outcome, until Release. It fails if the call has ended, or the node
	// lacks the feature. It does not block, and may be repeated.
	Keep() (Claim, bool)
	// Wait goes on where Link.Call would, for a call that was reclaimed or has returned ErrAway.
	Wait(ctx context.Context, caller Caller) (mcp.Raw, error)
	// Release lets the node forget a kept call, and cancels it if it still runs.
	Release()
}

// ErrAway ends the wait for a kept call, but not the call: its node has been away for longer than the link's grace, or
// the broker is stopping.
var ErrAway = fault.New(fault.OutcomeUnknown, "The call went to its node, which cannot be reached now.")
