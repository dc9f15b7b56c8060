package pluginhost

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/internal/bounds"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/internal/mcp"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
)

const (
	guardsKey = "guards"

	defaultGuardTimeout = 5 * time.Second
	maxGuardTimeout     = 5 * time.Minute
)

// What becomes of a call whose guard is down or late.
const (
	RefuseOnFailure = "refuse"
	AllowOnFailure  = "allow"
)

// GuardPolicy is what an admin has chosen for a guard. They are stored as one list, in the order of the guards.
type GuardPolicy struct {
	// Name is PLUGIN.NAME.
	Name string `json:"name"`
	// OnFailure is "refuse" or "allow".
	OnFailure string `json:"on_failure"`
	TimeoutMS int64  `json:"timeout_ms"`
}

// Timeout is how long the guard has for each verdict.
func (p GuardPolicy) Timeout() time.Duration { return time.Duration(p.TimeoutMS) * time.Millisecond }

// GuardInfo is what an admin sees of a guard.
type GuardInfo struct {
	GuardPolicy
	Plugin      string `json:"plugin"`
	Description string `json:"description"`
	// Enabled is false while its plugin is disabled. It then sees no call.
	Enabled bool `json:"enabled"`
	Before  bool `json:"before"`
	After   bool `json:"after"`
	// It watches the calls that match all three lists. An empty one matches every call.
	Tools       []string `json:"tools"`
	Nodes       []string `json:"nodes"`
	Credentials []string `json:"credentials"`
	// LastFailure is its latest since the broker started.
	LastFailure *GuardFailure `json:"last_failure,omitempty"`

	declared *pb.Guard
}

// GuardFailure is a verdict that a guard did not give.
type GuardFailure struct {
	Time  time.Time `json:"time"`
	Cause string    `json:"cause"`
	// Broker is the member of a cluster whose call it was.
	Broker cluster.ID `json:"broker,omitzero"`
}

// Hooks says when the guard runs.
func (g GuardInfo) Hooks() string {
	switch {
	case !g.After:
		return "before"
	case !g.Before:
		return "after"
	}
	return "before and after"
}

// Watches describes the calls that the guard sees.
func (g GuardInfo) Watches() string {
	text := cmp.Or(strings.Join(g.Tools, ", "), "all calls")
	if len(g.Nodes) > 0 {
		text += " on " + strings.Join(g.Nodes, ", ")
	}
	if len(g.Credentials) > 0 {
		text += " by " + strings.Join(g.Credentials, ", ")
	}
	return text
}

// guards lists those that the version declares, as they are before an admin has chosen anything.
func (v *version) guards() []GuardInfo {
	list := []GuardInfo{}
	for _, g := range v.GetGuards() {
		policy := GuardPolicy{v.GetName() + "." + g.GetName(), RefuseOnFailure, defaultGuardTimeout.Milliseconds()}
		list = append(list, GuardInfo{
			GuardPolicy: policy, Plugin: v.GetName(), Description: g.GetDescription(), Enabled: v.enabled,
			Before: g.GetBefore(), After: g.GetAfter(), Tools: orEmpty(g.GetTools()), Nodes: orEmpty(g.GetNodes()),
			Credentials: orEmpty(g.GetCredentials()), declared: g,
		})
	}
	return list
}

func (p *plugin) guards() []GuardInfo {
	list, policies := p.version.Load().guards(), *p.host.guardPolicies.Load()
	for i, g := range list {
		if at := indexOfGuard(policies, g.Name); at >= 0 {
			list[i].GuardPolicy = policies[at]
		}
		failure, _ := p.guardFailures.Load(g.declared.GetName())
		list[i].LastFailure, _ = failure.(*GuardFailure)
	}
	return list
}

func indexOfGuard(policies []GuardPolicy, name string) int {
	return slices.IndexFunc(policies, func(policy GuardPolicy) bool { return policy.Name == name })
}

// Guards lists the guards in the order in which they run. Those that an admin has not placed come last.
func (h *Host) Guards() []GuardInfo {
	list, _ := status[[]GuardInfo](h, "guards", order{}) // listing never fails
	return orEmpty(list)
}

func (h *Host) listGuards(ctx context.Context, _ order) (any, error) {
	h.gatherGuardFailures(ctx)
	return h.guardsInOrder(), nil
}

func (h *Host) guardsInOrder() []GuardInfo {
	list := []GuardInfo{}
	for _, p := range h.sorted() {
		list = append(list, p.guards()...)
	}
	policies := *h.guardPolicies.Load()
	place := func(g GuardInfo) uint { return uint(indexOfGuard(policies, g.Name)) } // -1 becomes the largest
	slices.SortStableFunc(list, func(a, b GuardInfo) int { return cmp.Compare(place(a), place(b)) })
	return list
}

// publishGuards hands the guards of the enabled plugins to the pipeline.
func (h *Host) publishGuards() {
	var guards []*call.Guard
	for _, info := range h.guardsInOrder() {
		if !info.Enabled {
			continue
		}
		p := (*h.plugins.Load())[info.Plugin]
		v, settings := p.version.Load(), p.state.SettingsRevision()
		p.update(func() { p.guarding.settings = settings })
		revision := sha256.Sum256(fmt.Append(nil, info.Name, v.sha256, v.GetVersion(), settings))
		guards = append(guards, &call.Guard{
			Declared: info.declared, Plugin: p.name, Name: info.Name, Revision: fmt.Sprintf("%.8x", revision),
			Optional: info.OnFailure == AllowOnFailure, Judge: p.judge(info.Timeout()),
		})
	}
	h.publishGuardTargets()
	h.opts.Calls.SetGuards(guards)
}

func (p *plugin) judge(timeout time.Duration) call.Judge {
	late := fault.New(fault.PluginUnavailable, "It did not answer within %v.", timeout)
	return func(
		ctx context.Context, caller *authn.Principal, call *pb.GuardedCall, accept func(mcp.Raw) error,
	) (verdict *pb.Verdict, err error) {
		// Not a deadline, which gRPC would pass on, and the plugin might then report in other words.
		limited, cancel := context.WithCancelCause(ctx)
		defer cancel(nil)
		timer := time.AfterFunc(timeout, func() { cancel(late) })
		defer timer.Stop()
		if p.host.opts.Cluster != nil {
			limited = hostcore.WatchStorage(limited, exceptLongestStorageWait(limited, timer, time.Now().Add(timeout)))
		}
		err = p.judging(limited, caller.Share(), func(in *hostcore.Instance) (_ []byte, err error) {
			verdict, err = in.Judge(limited, callerOf(caller, in.Declaration), call)
			return nil, err
		})
		limits, replacement := p.host.opts.Requests, verdict.GetReplacementJson()
		switch isBefore := len(call.GetResultJson()) == 0; {
		case len(replacement) == 0 || verdict.GetDecision() == pb.Verdict_DECISION_REFUSE:
		case isBefore && (int64(len(replacement)) > limits.Bytes || bounds.DeeperThan(replacement, limits.Depth)):
			err = fault.New(fault.RequestTooLarge, "Its arguments are past the limits of a request.")
		default:
			err = accept(replacement)
		}
		if err != nil && ctx.Err() == nil {
			p.guardFailures.Store(call.GetGuard(),
				&GuardFailure{time.Now().UTC(), catalog.Clip(err.Error(), 500), p.host.opts.Cluster.Self()})
		}
		return verdict, err
	}
}

// GuardChange changes what it sets.
type GuardChange struct {
	// OnFailure is "refuse" or "allow".
	OnFailure *string `json:"on_failure,omitempty"`
	TimeoutMS *int64  `json:"timeout_ms,omitempty"`
}

// EditGuard changes how long a guard may take, or what its failure means.
func (h *Host) EditGuard(ctx context.Context, by *authn.Principal, name string, change GuardChange) error {
	return h.tell(ctx, "edit-guard", order{By: auditorOf(by), Name: name, Guard: change})
}

func (h *Host) editGuard(ctx context.Context, o order) (any, error) {
	name, change := o.Name, o.Guard
	return nil, h.changeGuards(ctx, func(policies []GuardPolicy) (_ []GuardPolicy, entry audit.Record, _ error) {
		at := indexOfGuard(policies, name)
		if at < 0 {
			return nil, entry, errNoGuard(name)
		}
		policy := &policies[at]
		policy.OnFailure = *cmp.Or(change.OnFailure, &policy.OnFailure)
		policy.TimeoutMS = *cmp.Or(change.TimeoutMS, &policy.TimeoutMS)
		switch {
		case policy.OnFailure != RefuseOnFailure && policy.OnFailure != AllowOnFailure:
			return nil, entry, fault.New(fault.InvalidArgument,
				"On a failure, a guard can %q or %q the call, not %.40q.",
				RefuseOnFailure, AllowOnFailure, policy.OnFailure)
		case policy.TimeoutMS < 1 || policy.TimeoutMS > maxGuardTimeout.Milliseconds():
			return nil, entry, fault.New(fault.InvalidArgument,
				"A guard's timeout must be between a millisecond and %v minutes.", maxGuardTimeout.Minutes())
		}
		subject := fmt.Sprintf("%s on_failure=%s timeout=%v", name, policy.OnFailure, policy.Timeout())
		return policies, o.By.record("guard.edit", subject), nil
	})
}

// OrderGuards puts the named guards first, in this order. The others keep theirs.
func (h *Host) OrderGuards(ctx context.Context, by *authn.Principal, names []string) error {
	return h.tell(ctx, "order-guards", order{By: auditorOf(by), Names: names})
}

func (h *Host) orderGuards(ctx context.Context, o order) (any, error) {
	names := o.Names
	return nil, h.changeGuards(ctx, func(rest []GuardPolicy) (first []GuardPolicy, entry audit.Record, _ error) {
		for _, name := range names {
			at := indexOfGuard(rest, name)
			if indexOfGuard(first, name) >= 0 {
				return nil, entry, fault.New(fault.InvalidArgument, "The guard %s is named twice.", name)
			} else if at < 0 {
				return nil, entry, errNoGuard(name)
			}
			first = append(first, rest[at])
			rest = slices.Delete(rest, at, at+1)
		}
		return append(first, rest...), o.By.record("guard.order", catalog.Clip(strings.Join(names, ","), 500)), nil
	})
}

func errNoGuard(name string) error {
	return fault.New(fault.NotFound, `No guard is named %.80q. "nexusd guard list" shows them.`, name)
}

// changeGuards stores what change makes of the policies of all guards, in their present order.
func (h *Host) changeGuards(
	ctx context.Context, change func([]GuardPolicy) ([]GuardPolicy, audit.Record, error),
) error {
	return h.manage(ctx, func(context.Context) error {
		var policies []GuardPolicy
		for _, info := range h.guardsInOrder() {
			policies = append(policies, info.GuardPolicy)
		}
		policies, entry, err := change(policies)
		if err != nil {
			return err
		}
		err = h.opts.Audit.Commit(entry, func(tx store.Tx) error { return store.SetJSON(tx, guardsKey, policies) })
		if err == nil {
			h.guardPolicies.Store(&policies)
			h.publishGuards()
		}
		return err
	})
}

// withoutGuardsOf returns the policies that remain once a plugin is removed, and the write that stores them. The next
// plugin of that name must not inherit leave to fail.
func (h *Host) withoutGuardsOf(plugin string) ([]GuardPolicy, func(store.Tx) error) {
	all := *h.guardPolicies.Load()
	rest := slices.DeleteFunc(slices.Clone(all), func(p GuardPolicy) bool {
		return strings.HasPrefix(p.Name, plugin+".")
	})
	return rest, func(tx store.Tx) error {
		if len(rest) == len(all) {
			return nil
		}
		return store.SetJSON(tx, guardsKey, rest)
	}
}
