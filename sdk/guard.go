package sdk

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"

	pb "github.com/nexusd/nexusd/sdk/pluginv1"
)

// Guard judges calls, whoever makes them and wherever they run. It watches those that match all three of its lists,
// in any letter case. An empty list matches every call.
type Guard struct {
	// Name has up to 32 small letters, digits and hyphens. Admins know the guard as PLUGIN.NAME.
	Name        string
	Description string
	// Tools holds names and patterns, such as "write_*". Without any, it also watches resources/read and prompts/get.
	Tools []string
	// Nodes holds names, ids and "tag:NAME".
	Nodes []string
	// Credentials holds names and ids.
	Credentials []string

	// Before sees a call that its caller is allowed to make, before it is approved or runs. After sees its result.
	// Either may be nil. They act as the plugin itself, whose own calls its guards never see.
	//
	// An error, like a late answer, refuses the call, unless an admin has chosen otherwise.
	Before, After func(context.Context, Call) (Verdict, error)
}

// Call is a call as a guard sees it.
type Call struct {
	Caller Caller
	// Via is the plugin or built-in tool, such as fleet_call, that makes the call for Caller.
	Via string
	// Method is "tools/call", "resources/read" or "prompts/get".
	Method string
	// Tool is the name that its server or plugin gives the tool, and ListedAs the one that it has on /mcp.
	Tool, ListedAs string
	// Node and Server are set for a call that runs on a node, and Plugin for a plugin's tool. The broker's built-in
	// tools have none of them. The node's Tools are left out.
	Node           Node
	Server, Plugin string
	// ReadOnly and Destructive are what the tool says of itself. A built-in tool counts as read-only, since the calls
	// that it makes are judged by themselves.
	ReadOnly, Destructive bool
	// Arguments are the JSON object that the tool would get, without the node_id that chose the node. For another
	// method they are its params. They are empty for a stored result that is fetched later, and after a restart of the
	// broker After may get them as they were before any guard's change.
	Arguments json.RawMessage
	// Result is the MCP result, for After. If ProtocolError is set, the tool has failed without one, and this is its
	// error: an object with a code and a message.
	Result        json.RawMessage
	ProtocolError bool
}

// Verdict is a guard's answer. Make one with Allow, Change, Refuse or AskOwner.
type Verdict struct {
	decision    pb.Verdict_Decision
	reason      string
	replacement any
}

// Allow lets the call, or its result, pass as it is.
func Allow() Verdict { return Verdict{decision: pb.Verdict_DECISION_ALLOW} }

// Change lets the call pass with other arguments, or in After with another result. replacement must encode as a JSON
// object. A call that is repeated for an approval or a question must get the same arguments again.
func Change(replacement any) Verdict { return Allow().With(replacement) }

// Refuse stops the call, or in After withholds its result. The caller reads the reason.
func Refuse(format string, args ...any) Verdict {
	return Verdict{decision: pb.Verdict_DECISION_REFUSE, reason: fmt.Sprintf(format, args...)}
}

// AskOwner holds the call until a person, who reads the reason, has approved it. It is for Before only.
func AskOwner(format string, args ...any) Verdict {
	return Verdict{decision: pb.Verdict_DECISION_ASK_OWNER, reason: fmt.Sprintf(format, args...)}
}

// With adds a change to the verdict, as in AskOwner("...").With(arguments).
func (v Verdict) With(replacement any) Verdict {
	v.replacement = replacement
	return v
}

// AddGuard adds a guard. Admins set the order in which guards run.
func AddGuard(p *Plugin, g Guard) {
	p.guards[g.Name] = g
	p.manifest.Guards = append(p.manifest.Guards, &pb.Guard{
		Name: g.Name, Description: g.Description, Tools: g.Tools, Nodes: g.Nodes, Credentials: g.Credentials,
		Before: g.Before != nil, After: g.After != nil,
	})
}

func (s *server) BeforeCall(ctx context.Context, request *pb.GuardedCall) (*pb.Verdict, error) {
	return s.judge(ctx, request, s.plugin.guards[request.GetGuard()].Before)
}

func (s *server) AfterCall(ctx context.Context, request *pb.GuardedCall) (*pb.Verdict, error) {
	return s.judge(ctx, request, s.plugin.guards[request.GetGuard()].After)
}

func (s *server) judge(
	ctx context.Context, r *pb.GuardedCall, hook func(context.Context, Call) (Verdict, error),
) (*pb.Verdict, error) {
	answer := &pb.Verdict{}
	return answer, s.serve(ctx, call{caller: r.GetSelf()}, func(ctx context.Context) error {
		verdict, err := hook(ctx, Call{
			Caller: callerFrom(r.GetCaller()), Via: r.GetVia(), Method: r.GetMethod(), Tool: r.GetTool(),
			ListedAs: r.GetListedAs(), Node: nodeFrom(r.GetNode()), Server: r.GetServer(), Plugin: r.GetPlugin(),
			ReadOnly: r.GetReadOnly(), Destructive: r.GetDestructive(), Arguments: r.GetArgumentsJson(),
			Result: r.GetResultJson(), ProtocolError: r.GetProtocolError(),
		})
		answer.Decision, answer.Reason = verdict.decision, strings.ToValidUTF8(verdict.reason, "\ufffd")
		if err == nil && verdict.replacement != nil {
			answer.ReplacementJson, err = marshal(verdict.replacement)
		}
		return err
	})
}
