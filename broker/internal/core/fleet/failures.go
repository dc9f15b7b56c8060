package fleet

import "github.com/nexusd/nexusd/internal/fault"

// ErrStopping is the reason with which every Link is dropped when the broker stops.
var ErrStopping = fault.New(fault.Unavailable, "The broker is stopping.")

// Offline is the failure of a request that was never sent. program is what the owner should start.
func (n *Node) Offline(program string) error {
	return fault.New(fault.NodeOffline,
		"The node %q is offline, so the request did not reach it. Start %s there, or try again later.", n.Record().Name,
		program)
}

// OutcomeUnknown is the failure of a call that was sent, and whose answer is lost.
func (n *Node) OutcomeUnknown(why string) error {
	return fault.New(fault.OutcomeUnknown,
		"The call went to the node %q, but %s. It may have run: check before repeating it.", n.Record().Name, why)
}

// Busy is the failure of a call whose credential has its share of the node's calls in flight.
func (n *Node) Busy(inFlight int64) error {
	return fault.New(fault.NodeBusy,
		"The node %q takes no more calls of this credential, which has %d in flight. "+
			"This one did not run; try again shortly.",
		n.Record().Name, inFlight)
}
