package approval

import (
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
)

// These are the forms in which brokers tell each other of requests and allowances. JSON is sent as bytes, so that what
// a person is shown arrives unchanged.

type toldIdentity struct {
	WhoID, NodeID, Server, Tool, Demands string
	Runtime, CoversMeta                  bool
	Arguments, Params, State             digest
}

func (i identity) tell() toldIdentity {
	return toldIdentity{
		i.whoID, i.nodeID, i.server, i.tool, i.demands, i.runtime, i.coversMeta, i.arguments, i.params, i.state,
	}
}

func (t toldIdentity) identity() identity {
	called := target{t.WhoID, t.NodeID, t.Server, t.Tool, t.Runtime, t.Demands}
	return identity{called, t.Arguments, t.Params, t.State, t.CoversMeta}
}

type toldCall struct {
	Call             Call
	Caller           authn.Likeness
	Arguments, Extra []byte
	// Large is set where those two are left out.
	Large bool
}

func tellCall(c Call) toldCall {
	told := toldCall{Call: c, Caller: c.Caller.Likeness(), Arguments: c.Arguments, Extra: c.Extra}
	told.Call.Arguments, told.Call.Extra = nil, nil
	return told
}

func (t toldCall) call() Call {
	t.Call.Caller, t.Call.Arguments, t.Call.Extra = t.Caller.Principal(), t.Arguments, t.Extra
	return t.Call
}

// toldRequest is a request that moves to another broker, where nobody waits for it yet.
type toldRequest struct {
	Call     toldCall
	Identity toldIdentity
	Meta     []byte
	Until    time.Time
}

func (r *request) tell() *toldRequest {
	until := r.lease.until
	if until.IsZero() {
		until = time.Now().Add(leftTTL)
	}
	return &toldRequest{tellCall(r.Call), r.identity.tell(), r.meta, until}
}

func (t toldRequest) request(caller *authn.Principal) *request {
	r := &request{Call: t.Call.call(), identity: t.Identity.identity(), meta: t.Meta, verdict: make(chan verdict, 1)}
	r.Caller, r.lease = caller, lease{caller, caller.Scope(), t.Until}
	return r
}

type toldAllowance struct {
	Allowance Allowance
	Caller    authn.Likeness
	Identity  toldIdentity
	Meta      []byte
}

func tellAllowance(a Allowance) toldAllowance {
	return toldAllowance{Allowance: a, Caller: a.Caller.Likeness()}
}

// shown is for a list or an answer.
func (t toldAllowance) shown() Allowance {
	t.Allowance.Caller = t.Caller.Principal()
	return t.Allowance
}

func (a *allowance) tell() *toldAllowance {
	return &toldAllowance{a.Allowance, a.Caller.Likeness(), a.identity.tell(), a.meta}
}

func (t toldAllowance) allowance(caller *authn.Principal) *allowance {
	t.Allowance.Caller = caller
	return &allowance{t.Allowance, t.Identity.identity(), t.Meta, lease{caller, caller.Scope(), t.Allowance.ExpiresAt}}
}
