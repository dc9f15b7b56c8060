package approval

import (
	"slices"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

const (
	onceTTL = 15 * time.Minute
	toolTTL = time.Hour
	// Past maxAllowances a user's oldest ends. Only people make them, so credentials need no shares.
	maxAllowances = 256
)

// ErrNoAllowance is for an id that no allowance has.
var ErrNoAllowance = fault.New(fault.NotFound, "No allowance has that id: it may have expired, or been used. "+
	`"nexusd approval allowances" shows those that are in force.`)

// Allowance lets a credential call one tool on one node without asking. It never widens the credential's scope.
type Allowance struct {
	// ID is that of the request which was allowed.
	ID     string `json:"id"`
	Who    string `json:"who"`
	WhoID  string `json:"who_id"`
	User   string `json:"user,omitempty"`
	UserID string `json:"user_id,omitempty"`
	Tool   string `json:"tool"`
	Node   string `json:"node,omitempty"`
	NodeID string `json:"node_id,omitempty"`
	Server string `json:"server,omitempty"`
	// Once limits it to one call, which must be identical to that request.
	Once      bool      `json:"once"`
	Uses      int       `json:"uses"`
	ExpiresAt time.Time `json:"expires_at"`

	// Caller is the credential.
	Caller *authn.Principal `json:"-"`
}

func (a Allowance) madeAt() time.Time {
	if a.Once {
		return a.ExpiresAt.Add(-onceTTL)
	}
	return a.ExpiresAt.Add(-toolTTL)
}

type allowance struct {
	Allowance
	identity
	meta  mcp.Raw
	lease lease
}

func newAllowance(r *request, once bool) *allowance {
	a := &allowance{identity: r.identity, lease: newLease(r.Caller, toolTTL)}
	if once {
		a.meta, a.lease = r.meta, newLease(r.Caller, onceTTL)
	}
	a.Allowance = Allowance{
		ID: r.ID, Who: r.Who, WhoID: r.WhoID, Tool: r.Tool, Node: r.Node, NodeID: r.NodeID, Server: r.Server,
		User: r.User, UserID: r.UserID, Caller: r.Caller, Once: once, ExpiresAt: a.lease.until.UTC(),
	}
	return a
}

func (a *allowance) covers(r *request) bool {
	return a.target == r.target && (!a.Once || a.identity == r.identity)
}

// covering returns the oldest allowance that lets r run, or nil.
func (q *Queue) covering(r *request) *allowance {
	if at := slices.IndexFunc(q.allowances, func(a *allowance) bool { return a.covers(r) }); at >= 0 {
		return q.allowances[at]
	}
	return nil
}

// spend lets r run by a.
func (q *Queue) spend(a *allowance, r *request) {
	q.use(a)
	r.verdict <- verdict{allowance: a}
}

func (q *Queue) use(a *allowance) {
	a.Uses++
	if a.Once {
		q.allowances = slices.DeleteFunc(q.allowances, func(other *allowance) bool { return other == a })
	}
}

// grant adds an allowance, which also settles the listed requests that it covers, on all brokers.
func (q *Queue) grant(a *allowance) { q.announceAllowance(q.keep(a)) }

// keep is this broker's part of grant. It returns what the others must be told, or nil.
func (q *Queue) keep(a *allowance) *toldAllowance {
	q.lock()
	told, closed := a.tell(), q.closed
	inForce := !closed && q.add(a)
	q.unlock()
	if closed {
		q.bequeath([]parcel{{Allowance: told}})
	}
	if !inForce {
		return nil
	}
	return told
}

func (q *Queue) announceAllowance(told *toldAllowance) {
	if told != nil {
		granted.Gather(q.Cluster.Context(), q.Cluster, *told)
	}
}

// add reports whether the allowance is still in force, after the requests here.
func (q *Queue) add(a *allowance) bool {
	q.allowances = append(q.allowances, a)
	others := func(other *allowance) bool { return other.UserID != a.UserID }
	if own := slices.DeleteFunc(slices.Clone(q.allowances), others); len(own) > maxAllowances {
		q.allowances = slices.DeleteFunc(q.allowances, func(other *allowance) bool { return other == own[0] })
	}
	for r := q.find(a.covers); r != nil && slices.Contains(q.allowances, a); r = q.find(a.covers) {
		q.remove(r)
		if !r.ClientLeft {
			q.spend(a, r)
		}
	}
	return slices.Contains(q.allowances, a)
}

// keepAllowed saves the decision on a call whose client left just as it was allowed.
func (q *Queue) keepAllowed(r *request, v verdict) {
	switch {
	case v.standing:
	case v.allowance == nil:
		q.grant(newAllowance(r, true))
	case v.allowance.Once:
		unspent := *v.allowance
		unspent.Uses = 0
		q.grant(&unspent)
	}
}

// recordUse puts the use of an allowance on disk, before the call runs.
func (q *Queue) recordUse(r *request, a *allowance) error {
	record := r.record(r.Caller, actionUse, a.ID, r.Node)
	record.Via = r.Via
	if err := q.Audit.CommitActivity(record, nil); err != nil {
		return unrecorded("The use of an allowance", err)
	}
	return nil
}

func (q *Queue) ownAllowances() []Allowance {
	q.lock()
	defer q.unlock()
	list := make([]Allowance, len(q.allowances))
	for i, a := range q.allowances {
		list[i] = a.Allowance
	}
	return list
}

func (q *Queue) revoke(by *authn.Principal, id string) (Allowance, error) {
	var ended *allowance
	q.lock()
	if at := slices.IndexFunc(q.allowances, func(a *allowance) bool { return a.ID == id }); at >= 0 {
		ended = q.allowances[at]
		q.allowances = slices.DeleteFunc(q.allowances, func(a *allowance) bool { return a.ID == id })
	}
	q.unlock()
	if ended == nil {
		return Allowance{}, ErrNoAllowance
	}
	q.Audit.AddManagement(ended.record(by, actionRevoke, id, ended.Node))
	return ended.Allowance, nil
}
