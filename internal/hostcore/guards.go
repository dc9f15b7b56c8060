package hostcore

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wildcard"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

const (
	maxGuards    = 16
	maxSelectors = 256 // of one guard
	maxReason    = 500
)

func (d *Declaration) checkGuards() error {
	if len(d.GetGuards()) > maxGuards {
		return fmt.Errorf("it may have %d guards", maxGuards)
	}
	for _, g := range d.GetGuards() {
		selectors := slices.Concat(g.GetTools(), g.GetNodes(), g.GetCredentials())
		malformed := func(pattern string) bool { return !wildcard.Valid(pattern) || strings.HasPrefix(pattern, "!") }
		isBlank := func(s string) bool { return s == "" || s == protocol.TagPrefix || s != strings.TrimSpace(s) }
		isPattern := func(s string) bool { return strings.Contains(s, "*") }
		var err error
		switch {
		case !ValidName(g.GetName()) || d.Guard(g.GetName()) != g:
			err = errors.New("needs a name of its own: a small letter and up to 31 more, digits or hyphens")
		case !g.GetBefore() && !g.GetAfter():
			err = errors.New("must run before calls, after them, or both")
		case len(selectors) > maxSelectors:
			err = fmt.Errorf("may name %d tools, nodes and credentials", maxSelectors)
		case slices.ContainsFunc(selectors, isBlank):
			err = errors.New("names a tool, node or credential that is empty, or has a space at its start or end")
		case slices.ContainsFunc(g.GetTools(), malformed):
			err = errors.New("has a tool that is neither a name nor a pattern such as read_*")
		case slices.ContainsFunc(slices.Concat(g.GetNodes(), g.GetCredentials()), isPattern):
			err = errors.New("has a * among its nodes or credentials; to watch all of them, name none")
		}
		if err != nil {
			return fmt.Errorf("the guard %.64q %w", g.GetName(), err)
		}
	}
	return nil
}

// Guard returns the guard of this name, or nil.
func (d *Declaration) Guard(name string) *pb.Guard {
	for _, g := range d.GetGuards() {
		if g.GetName() == name {
			return g
		}
	}
	return nil
}

// Subject is what decides whether a guard watches a call. The fields are as in pb.GuardedCall.
type Subject struct {
	Tool, ListedAs       string
	NodeID, NodeName     string
	Tags                 []string
	CallerID, CallerName string
	// IsAfter says that the call has its result.
	IsAfter bool
}

// Watches reports whether a plugin's guard gets the call that runs in ctx. Letter case never hides a call from it.
func Watches(ctx context.Context, plugin string, g *pb.Guard, s *Subject) bool {
	isTool := func(pattern string) bool {
		return s.Tool != "" && (wildcard.MatchFold(pattern, s.Tool) || wildcard.MatchFold(pattern, s.ListedAs))
	}
	isNode := func(selector string) bool {
		if tag, isTag := strings.CutPrefix(strings.ToLower(selector), protocol.TagPrefix); isTag {
			return slices.Contains(s.Tags, tag)
		}
		return selector == s.NodeID || strings.EqualFold(selector, s.NodeName)
	}
	isCaller := func(selector string) bool {
		return selector == s.CallerID || strings.EqualFold(selector, s.CallerName)
	}
	return hasHook(g, s.IsAfter) && allOrAny(g.GetNodes(), isNode) && allOrAny(g.GetCredentials(), isCaller) &&
		allOrAny(g.GetTools(), isTool) && !slices.Contains(chainOf(ctx).actors, plugin)
}

func hasHook(g *pb.Guard, isAfter bool) bool {
	return isAfter && g.GetAfter() || !isAfter && g.GetBefore()
}

func allOrAny(selectors []string, matches func(string) bool) bool {
	return len(selectors) == 0 || slices.ContainsFunc(selectors, matches)
}

// Judge asks a guard about a call, or about its result if it has one. It sets the call's Self and Caller. The verdict
// is well formed, and its reason is one line.
func (in *Instance) Judge(ctx context.Context, caller Caller, call *pb.GuardedCall) (verdict *pb.Verdict, err error) {
	isAfter := len(call.GetResultJson()) > 0
	if !hasHook(in.Guard(call.GetGuard()), isAfter) {
		return nil, fault.New(fault.PluginUnavailable, "The plugin was replaced by a version without this guard.")
	}
	call.Caller = in.describeCaller(caller)
	err = in.withHandle(ctx, in.state.Self, func(ctx context.Context, self *pb.Caller) (err error) {
		if call.Self = self; isAfter {
			verdict, err = in.client.AfterCall(ctx, call)
		} else {
			verdict, err = in.client.BeforeCall(ctx, call)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	if problem := checkVerdict(verdict, call, isAfter); problem != "" {
		return nil, fault.New(fault.InvalidResult, "The guard's verdict %s.", problem)
	}
	verdict.Reason = fmt.Sprintf("%.*s", maxReason, strings.Join(strings.Fields(verdict.GetReason()), " "))
	return verdict, nil
}

func checkVerdict(verdict *pb.Verdict, call *pb.GuardedCall, isAfter bool) (problem string) {
	replacement := verdict.GetReplacementJson()
	switch decision := verdict.GetDecision(); {
	case decision == pb.Verdict_DECISION_REFUSE:
	case decision != pb.Verdict_DECISION_ALLOW && decision != pb.Verdict_DECISION_ASK_OWNER:
		return "has no known decision"
	case decision == pb.Verdict_DECISION_ASK_OWNER && isAfter:
		return "asks for approval of a call that has run"
	case len(replacement) == 0:
	case !isJSON(replacement) || bytes.TrimSpace(replacement)[0] != '{':
		return "has a replacement that is not a JSON object"
	case !isAfter && call.GetMethod() != mcp.CallTool:
		return "changes the params of " + call.GetMethod() + ", and only a tool's arguments can be changed"
	}
	return ""
}
