package approval

import (
	"context"
	"slices"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/internal/fault"
)

// A request or an allowance is in one broker's memory. Lists gather, and only that broker takes a decision.
const (
	listCalls      cluster.Method[struct{}, []toldCall]      = "approval/list"
	showCall       cluster.Method[string, *toldCall]         = "approval/show"
	listAllowances cluster.Method[struct{}, []toldAllowance] = "approval/allowances"
	hasID          cluster.Method[decision, bool]            = "approval/has"
	decideCall     cluster.Method[decision, toldCall]        = "approval/decide"
	allowTool      cluster.Method[decision, toldAllowance]   = "approval/allow-tool"
	revoke         cluster.Method[decision, toldAllowance]   = "approval/revoke"
)

const (
	// maxListed bounds the arguments that a list carries. Larger ones are asked for by those who may see them.
	maxListed   = 16 << 10
	showTimeout = 10 * time.Second
)

// decision is a person's wish, which the asking broker has authorized.
type decision struct {
	By         authn.Likeness
	ID, Action string
}

// Start serves the other brokers.
func (q *Queue) Start() {
	c := q.Cluster
	listCalls.Handle(c, func(context.Context, struct{}) (list []toldCall, _ error) {
		for _, call := range q.List() {
			told := tellCall(call)
			if told.Large = call.size() > maxListed; told.Large {
				told.Arguments, told.Extra = nil, nil
			}
			list = append(list, told)
		}
		return list, nil
	})
	showCall.Handle(c, func(_ context.Context, id string) (told *toldCall, _ error) {
		for _, call := range q.List() {
			if call.ID == id {
				told = new(tellCall(call))
			}
		}
		return told, nil
	})
	listAllowances.Handle(c, func(context.Context, struct{}) (list []toldAllowance, _ error) {
		for _, a := range q.ownAllowances() {
			list = append(list, tellAllowance(a))
		}
		return list, nil
	})
	hasID.Handle(c, func(_ context.Context, d decision) (bool, error) { return q.has(d), nil })
	decideCall.Handle(c, func(_ context.Context, d decision) (toldCall, error) {
		call, err := q.decide(d.By.Principal(), d.ID, d.Action)
		if err != nil {
			return toldCall{}, err
		}
		return tellCall(call), nil
	})
	for method, act := range map[cluster.Method[decision, toldAllowance]]allowanceAction{
		allowTool: q.allowTool, revoke: q.revoke,
	} {
		method.Handle(c, func(_ context.Context, d decision) (toldAllowance, error) {
			a, err := act(d.By.Principal(), d.ID)
			if err != nil {
				return toldAllowance{}, err
			}
			return tellAllowance(a), nil
		})
	}
	q.serveCalls()
}

type allowanceAction func(by *authn.Principal, id string) (Allowance, error)

// ListAll is List for all brokers. A call of another's may lack its arguments unless mayRead says that they are needed.
func (q *Queue) ListAll(mayRead func(Call) bool) []Call {
	calls := q.List()
	own := len(calls)
	ctx, cancel := context.WithTimeout(q.Cluster.Context(), showTimeout)
	defer cancel()
	for _, answer := range listCalls.Gather(ctx, q.Cluster, struct{}{}) {
		for _, listed := range answer.Value {
			told := &listed
			if told.Large && mayRead(told.call()) {
				told, _ = showCall.Ask(ctx, q.Cluster, answer.From, told.Call.ID) // never shown without them
			}
			if told != nil && !slices.ContainsFunc(calls, func(c Call) bool { return c.ID == told.Call.ID }) {
				calls = append(calls, told.call())
			}
		}
	}
	if len(calls) > own {
		slices.SortStableFunc(calls, func(a, b Call) int { return a.StartedAt.Compare(b.StartedAt) })
	}
	return calls
}

// Allowances returns those that are in force, the oldest first.
func (q *Queue) Allowances() []Allowance {
	list := q.ownAllowances()
	own := len(list)
	for _, answer := range listAllowances.Gather(q.Cluster.Context(), q.Cluster, struct{}{}) {
		for _, told := range answer.Value {
			list = append(list, told.shown())
		}
	}
	if len(list) > own {
		slices.SortStableFunc(list, func(a, b Allowance) int { return a.madeAt().Compare(b.madeAt()) })
	}
	return list
}

func (q *Queue) has(d decision) bool {
	q.lock()
	defer q.unlock()
	if d.Action == actionRevoke {
		return slices.ContainsFunc(q.allowances, func(a *allowance) bool { return a.ID == d.ID })
	}
	return q.find(func(r *request) bool { return r.ID == d.ID }) != nil
}

// elsewhere returns the other broker that has what a decision is about, or 0.
func (q *Queue) elsewhere(d decision) cluster.ID {
	if !q.has(d) {
		for _, answer := range hasID.Gather(q.Cluster.Context(), q.Cluster, d) {
			if answer.Value {
				return answer.From
			}
		}
	}
	return 0
}

// Missing returns notFound, unless a broker is silent that may have what was looked for.
func (q *Queue) Missing(notFound error) error {
	for _, answer := range hasID.Gather(q.Cluster.Context(), q.Cluster, decision{}) {
		if answer.Err != nil {
			return cluster.ErrNoAnswer
		}
	}
	return notFound
}

// Decide lets a call run, or fails it. If its client has left, allowing it lets the identical call run once.
func (q *Queue) Decide(by *authn.Principal, id string, allow bool) (Call, error) {
	d := decision{by.Likeness(), id, ActionDeny}
	if allow {
		d.Action = ActionAllow
	}
	return untilSettled(q, d, func(at cluster.ID) (Call, error) {
		if at == 0 {
			return q.decide(by, id, d.Action)
		}
		told, err := decideCall.Ask(q.Cluster.Context(), q.Cluster, at, d)
		return told.call(), err
	})
}

// AllowTool lets a call run, and for an hour all calls of its credential to the same tool on the same node.
func (q *Queue) AllowTool(by *authn.Principal, id string) (Allowance, error) {
	return q.onAllowance(by, decision{by.Likeness(), id, ActionAllowTool}, q.allowTool, allowTool)
}

// Revoke ends an allowance, even if the audit log cannot be written just now. Calls that it has let run go on.
func (q *Queue) Revoke(by *authn.Principal, id string) (Allowance, error) {
	return q.onAllowance(by, decision{by.Likeness(), id, actionRevoke}, q.revoke, revoke)
}

func (q *Queue) onAllowance(
	by *authn.Principal, d decision, here allowanceAction, there cluster.Method[decision, toldAllowance],
) (Allowance, error) {
	return untilSettled(q, d, func(at cluster.ID) (Allowance, error) {
		if at == 0 {
			return here(by, d.ID)
		}
		told, err := there.Ask(q.Cluster.Context(), q.Cluster, at, d)
		return told.shown(), err
	})
}

// movePause is ample for what one broker has given up to arrive at another.
const movePause = 100 * time.Millisecond

// untilSettled takes a decision where its subject is, and looks once more for one that may have been moving.
func untilSettled[T any](q *Queue, d decision, take func(at cluster.ID) (T, error)) (T, error) {
	taken, err := take(q.elsewhere(d))
	if q.Cluster != nil && fault.Is(err, fault.NotFound) {
		time.Sleep(movePause)
		if taken, err = take(q.elsewhere(d)); fault.Is(err, fault.NotFound) {
			err = q.Missing(err)
		}
	}
	return taken, err
}
