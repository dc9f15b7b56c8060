// Package approval holds calls until a person allows or denies them. It keeps everything in memory only, and
// in a cluster asks the other brokers for what they have.
package approval

import (
	"slices"
	"sync"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/event"
	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/internal/fair"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

const (
	// The fair limits on the calls that wait.
	maxCalls = 64
	maxBytes = 32 << 20
	// Requests whose client has left have fair limits of their own, so that they take no waiting call's place.
	maxLeft      = 64
	maxLeftBytes = 16 << 20

	// leftTTL is how long a request stays listed after its client has left.
	leftTTL = time.Hour
	// sweepInterval is how soon an idle queue frees the arguments of a request that has ended.
	sweepInterval = time.Minute
)

// ErrClosed is what Hold returns once the broker is stopping.
var ErrClosed = fault.New(fault.NotApproved,
	"The broker is stopping, so nobody can approve this call. It did not run.")

// Call is a call that needs a person's decision.
type Call struct {
	ID    string `json:"id"`
	Who   string `json:"who"`
	WhoID string `json:"who_id"`
	// User is the person for whom the credential acts.
	User   string `json:"user,omitempty"`
	UserID string `json:"user_id,omitempty"`
	Via    string `json:"via,omitempty"`
	Tool   string `json:"tool"`
	Node   string `json:"node,omitempty"`
	NodeID string `json:"node_id,omitempty"`
	Server string `json:"server,omitempty"`
	// Runtime marks a request to a node's runtime API. Tool is then its HTTP method.
	Runtime bool `json:"runtime,omitempty"`
	// Arguments are those that the tool would get, and Extra the request's other params.
	Arguments mcp.Raw `json:"arguments"`
	Extra     mcp.Raw `json:"extra,omitempty"`
	// Withheld is set where the reader may not see those two, or the reasons of Demands, and is not given them.
	Withheld  bool      `json:"withheld,omitempty"`
	StartedAt time.Time `json:"started_at"`
	ExpiresAt time.Time `json:"expires_at"`
	// Demands are those of the guards that have asked for a decision.
	Demands []Demand `json:"demands,omitempty"`
	// ClientLeft marks a request that nobody waits for. Allowing it runs nothing, and makes an Allowance.
	ClientLeft bool `json:"client_left,omitempty"`

	// Caller is the credential, from which Hold takes Who, User and their ids.
	Caller *authn.Principal `json:"-"`
	// State is the sealed state of the question that the call answers, if it answers one.
	State mcp.Raw `json:"-"`
}

// Demand is a guard's wish that a person decide on a call.
type Demand struct {
	Guard  string `json:"guard"`
	Reason string `json:"reason"`
}

func (c *Call) size() int64 { return int64(len(c.Arguments) + len(c.Extra) + len(c.State)) }

// request is a Call in the list. It changes only under the queue's lock, and only while it is listed.
type request struct {
	Call
	identity
	// meta is the _meta that is shown for approval, unless the identity covers that.
	meta    mcp.Raw
	patient func() bool
	// verdict gets one value from whoever takes a waiting call off the list.
	verdict chan verdict
	lease   lease // set once the client has left
}

// verdict lets a call run unless it has an error. allowance is nil if a person decided on this very call.
type verdict struct {
	err       error
	allowance *allowance
	// standing says that the decision also covers the tool's next calls.
	standing bool
}

// lease is the life of what outlasts a call. It ends early if the credential is revoked, expires or is edited.
type lease struct {
	caller *authn.Principal
	scope  *authz.Scope
	until  time.Time
}

func newLease(caller *authn.Principal, ttl time.Duration) lease {
	return lease{caller, caller.Scope(), time.Now().Add(ttl)}
}

func (l lease) ended() bool {
	return !time.Now().Before(l.until) || !l.caller.Valid() || l.caller.Scope() != l.scope
}

// Queue is the requests that need a decision, and the allowances that decisions have made.
type Queue struct {
	Audit   *audit.Log
	Events  *event.Bus
	Timeout time.Duration
	// Cluster and Credentials are for Start.
	Cluster     *cluster.Cluster
	Credentials *authn.Registry

	// handingOver is held by Close until another broker has what this one had.
	handingOver sync.RWMutex

	mu         sync.Mutex
	requests   []*request   // the oldest first
	allowances []*allowance // the oldest first
	sweeper    *time.Timer
	closed     bool
	// grantsElsewhere counts the allowances of which other brokers have told.
	grantsElsewhere int
}

// lock also drops what has ended, so that nothing under the lock can see it.
func (q *Queue) lock() {
	q.mu.Lock()
	q.requests = slices.DeleteFunc(q.requests, func(r *request) bool { return r.ClientLeft && r.lease.ended() })
	q.allowances = slices.DeleteFunc(q.allowances, func(a *allowance) bool { return a.lease.ended() })
}

func (q *Queue) unlock() {
	if q.sweeper == nil && len(q.requests)+len(q.allowances) > 0 {
		q.sweeper = time.AfterFunc(sweepInterval, func() {
			q.lock()
			defer q.unlock()
			q.sweeper = nil
		})
	}
	q.mu.Unlock()
}

// find returns the oldest request that matches, or nil.
func (q *Queue) find(matches func(*request) bool) *request {
	if at := slices.IndexFunc(q.requests, matches); at >= 0 {
		return q.requests[at]
	}
	return nil
}

func (q *Queue) remove(r *request) (wasListed bool) {
	before := len(q.requests)
	q.requests = slices.DeleteFunc(q.requests, func(other *request) bool { return other == r })
	return len(q.requests) < before
}

// fits reports whether r is within its credential's share and its user's, beside the other requests of its kind.
func (q *Queue) fits(r *request) bool {
	one, size := func(*request) int64 { return 1 }, (*request).size
	if r.ClientLeft {
		return q.within(r, maxLeft, one) && q.within(r, maxLeftBytes, size)
	}
	return q.within(r, maxCalls, one) && q.within(r, maxBytes, size)
}

// within lets a user's credentials share limit. Together they have less than twice that, which users share in turn.
func (q *Queue) within(r *request, limit int64, measure func(*request) int64) bool {
	var credentials, users fair.Usage
	for _, other := range q.requests {
		if other == r || other.ClientLeft != r.ClientLeft {
			continue
		}
		if users.Add(other.UserID, measure(other)); other.UserID == r.UserID {
			credentials.Add(other.WhoID, measure(other))
		}
	}
	return credentials.Allows(limit, r.WhoID, measure(r)) && users.Allows(2*limit, r.UserID, measure(r))
}

// mark keeps a listed request whose client has left, at the cost of its credential's oldest such requests.
func (q *Queue) mark(r *request) { q.markUntil(r, newLease(r.Caller, leftTTL)) }

func (q *Queue) markUntil(r *request, life lease) {
	r.ClientLeft = true
	r.patient = nil // it would keep the whole call in memory
	r.lease = life
	r.ExpiresAt = r.lease.until.UTC()
	twin := q.find(func(other *request) bool { return other != r && other.identity == r.identity })
	if twin != nil || q.covering(r) != nil || r.size() > maxLeftBytes {
		q.remove(r)
		return
	}
	for !q.fits(r) {
		oldest := q.find(func(other *request) bool { return other != r && other.ClientLeft && other.WhoID == r.WhoID })
		if oldest == nil {
			q.remove(r)
			return
		}
		q.remove(oldest)
	}
}

// List returns this broker's requests that need a decision, the oldest first.
func (q *Queue) List() []Call {
	q.lock()
	requests := make([]request, len(q.requests))
	for i, r := range q.requests {
		requests[i] = *r
	}
	q.unlock()
	calls := make([]Call, len(requests))
	for i, r := range requests {
		calls[i] = r.Call
		if r.patient != nil && r.patient() { // not under the lock, since it may take one of its own
			calls[i].ExpiresAt = r.patientUntil()
		}
	}
	return calls
}

// Waiting counts the calls that wait, without the requests whose client has left.
func (q *Queue) Waiting() (count int) {
	q.lock()
	defer q.unlock()
	for _, r := range q.requests {
		if !r.ClientLeft {
			count++
		}
	}
	return count
}

// Close fails the calls that wait, and all later ones, with ErrClosed. In a cluster, another broker then has the
// allowances, and lists the requests as those of clients that have left.
func (q *Queue) Close() {
	q.handingOver.Lock()
	defer q.handingOver.Unlock()
	var parcels []parcel
	q.lock()
	for _, a := range q.allowances {
		parcels = append(parcels, parcel{Allowance: a.tell()})
	}
	for _, r := range q.requests {
		parcels = append(parcels, parcel{Request: r.tell()})
		r.verdict <- verdict{err: ErrClosed}
	}
	q.requests, q.allowances = nil, nil
	q.closed = true
	if q.sweeper != nil {
		q.sweeper.Stop()
	}
	q.unlock()
	q.bequeath(parcels)
}
