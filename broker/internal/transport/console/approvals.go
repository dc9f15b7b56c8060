package console

import "github.com/nexusd/nexusd/broker/internal/routing/approval"

// countWaiting counts the calls that the user could decide.
func (r *request) countWaiting() (count int) {
	for _, call := range r.admin.Approvals() {
		if r.MayChange(call.UserID) {
			count++
		}
	}
	return count
}

func userOfCall(call approval.Call) string { return call.UserID }

func decide(r *request) error {
	allow := r.PostFormValue("do") == "allow"
	call, err := r.admin.Decide(r.PostFormValue("id"), allow)
	switch {
	case !allow:
		return r.reload(err, "The call is denied, and did not run.")
	case call.ClientLeft:
		return r.reload(err, "Its client has left, so nothing ran. The identical call may run once within 15 minutes.")
	case r.Offline(call.NodeID):
		return r.reload(err, "The call is allowed, but "+notYet(call.Node))
	}
	return r.reload(err, "The call is allowed, and runs.")
}

// Offline reports whether there is such a node, and it has no link.
func (r *request) Offline(nodeID string) bool {
	node, err := r.admin.FindNode(nodeID)
	return err == nil && !node.Link.Status().Online
}

func notYet(node string) string {
	return node + " is offline. Unless it is back within moments, the call does not run, and its client is told so."
}

func allowTool(r *request) error {
	allowance, err := r.admin.AllowTool(r.PostFormValue("id"))
	if r.Offline(allowance.NodeID) {
		return r.reload(err, "The tool is allowed for an hour, but "+notYet(allowance.Node))
	}
	return r.reload(err, "The tool is allowed for an hour.")
}

func revokeAllowance(r *request) error {
	_, err := r.admin.RevokeAllowance(r.PostFormValue("id"))
	return r.reload(err, "The allowance has ended.")
}
