package sdktest

import (
	"cmp"
	"encoding/json"

	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/sdk"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// Decision is what a guard has made of a call.
type Decision string

// The decisions.
const (
	// Unwatched is a call that the broker would not show to the guard.
	Unwatched Decision = "unwatched"
	Allowed   Decision = "allowed"
	Refused   Decision = "refused"
	AsksOwner Decision = "asks owner"
)

// Verdict is a guard's answer, as the broker gets it.
type Verdict struct {
	Decision Decision
	Reason   string
	// Replacement is nil unless the guard has changed the arguments or the result.
	Replacement json.RawMessage
}

// Judge shows a call to one guard of a plugin: to its After if the call has a Result, and else to its Before. Of the
// call, only Tool must be set. The caller is then the owner. An error is a failure of the guard.
func (h *Host) Judge(plugin, guard string, call sdk.Call) (Verdict, error) {
	h.t.Helper()
	p, isAfter := h.mustFind(plugin), len(call.Result) > 0
	declared := p.Guard(guard)
	if declared == nil {
		h.t.Fatalf("the plugin %s has no guard named %q", plugin, guard)
	}
	caller := h.known(Owner, p)
	if who := call.Caller; who.Kind != "" || who.Name != "" {
		caller = hostcore.Caller{
			Kind: cmp.Or(string(who.Kind), protocol.Token), ID: who.ID, Name: who.Name, ReadOnly: who.ReadOnly,
		}
		caller.User = h.user(sdk.FirstUser).message()
		for _, permission := range who.Permissions {
			caller.Permissions = append(caller.Permissions, plugin+"."+permission)
		}
	}
	if call.Caller.User != (sdk.User{}) {
		caller.User = (&user{User: call.Caller.User}).message()
	}
	caller.Delegated = call.Caller.Delegated
	node := call.Node
	request := &pb.GuardedCall{
		Guard: guard, Via: call.Via, Method: cmp.Or(call.Method, mcp.CallTool), Tool: call.Tool,
		ListedAs: cmp.Or(call.ListedAs, call.Tool), Server: call.Server, Plugin: call.Plugin, ReadOnly: call.ReadOnly,
		Destructive: call.Destructive, ArgumentsJson: call.Arguments, ResultJson: call.Result,
		ProtocolError: call.ProtocolError,
		Node: &pb.Node{
			Id: node.ID, Name: node.Name, Online: node.Online, Os: node.OS, Arch: node.Arch, Tags: node.Tags,
		},
	}
	if !isAfter && call.Arguments == nil {
		request.ArgumentsJson = []byte("{}")
	}
	subject := hostcore.Subject{
		Tool: call.Tool, ListedAs: request.GetListedAs(), NodeID: node.ID, NodeName: node.Name, Tags: node.Tags,
		CallerID: caller.ID, CallerName: caller.Name, IsAfter: isAfter,
	}
	if !hostcore.Watches(h.t.Context(), plugin, declared, &subject) {
		return Verdict{Decision: Unwatched}, nil
	}
	verdict, err := p.Judge(h.t.Context(), caller, request)
	decision := map[pb.Verdict_Decision]Decision{
		pb.Verdict_DECISION_ALLOW: Allowed, pb.Verdict_DECISION_REFUSE: Refused,
		pb.Verdict_DECISION_ASK_OWNER: AsksOwner,
	}[verdict.GetDecision()]
	return Verdict{decision, verdict.GetReason(), verdict.GetReplacementJson()}, err
}
