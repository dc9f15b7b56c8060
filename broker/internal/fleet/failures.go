package fleet

import "github.com/nexusd/nexusd/agentlink/fault"

// ErrStopping is the reason with which every Link is dropped when the broker stops.
var ErrStopping = fault.New(fault.Unavailable, "The broker is stopping.")

// Offline is the failure of a request that was never sent. program is what the owner should start.
func (n *Node) Offline(program string) error {
	return fault.New(fault.NodeOffline, "The node %q is offline, so the request did not reach it. Start %s there, or try again later.", n.Record().Name, program)
}

// OutcomeUnknown is the failure of a call that was sent, and whose answer is lost.
func (n *Node) OutcomeUnknown(why string) error {
	return fault.New(fault.OutcomeUnknown, "The call went to the node %q, but %s. It may have run: check before repeating it.", n.Record().Name, why)
}
