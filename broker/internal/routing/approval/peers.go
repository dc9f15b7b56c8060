package approval

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
)

// A call may need an allowance, or the request of its earlier attempt, that another broker has. It looks at all, and
// then takes from one, so that nothing is used twice. What is lost on its way needs a new decision.
const (
	lookFor  cluster.Method[toldIdentity, sighting] = "approval/look"
	takeFor  cluster.Method[toldIdentity, parcel]   = "approval/take"
	granted  cluster.Method[toldAllowance, bool]    = "approval/granted"
	handOver cluster.Method[[]parcel, bool]         = "approval/hand-over"
)

const takeTimeout = 5 * time.Second

// sighting says what a broker has for a call: an allowance that covers it, or an identical request.
type sighting struct{ Covered, Waiting, Left bool }

// parcel has at most one of these.
type parcel struct {
	Allowance *toldAllowance
	Request   *toldRequest
}

func (q *Queue) serveCalls() {
	lookFor.Handle(q.Cluster, func(_ context.Context, told toldIdentity) (sighting, error) {
		r := &request{identity: told.identity()}
		q.lock()
		defer q.unlock()
		return sighting{q.covering(r) != nil, q.twin(r, false) != nil, q.twin(r, true) != nil}, nil
	})
	takeFor.Handle(q.Cluster, func(_ context.Context, told toldIdentity) (parcel, error) {
		r := &request{identity: told.identity()}
		q.lock()
		defer q.unlock()
		if a := q.covering(r); a != nil {
			q.use(a)
			return parcel{Allowance: a.tell()}, nil
		} else if left := q.twin(r, true); left != nil {
			q.remove(left)
			return parcel{Request: left.tell()}, nil
		}
		return parcel{}, nil
	})
	granted.Handle(q.Cluster, func(ctx context.Context, told toldAllowance) (bool, error) {
		q.settleBy(ctx, &allowance{Allowance: told.Allowance, identity: told.Identity.identity()})
		return true, nil
	})
	handOver.Handle(q.Cluster, q.inherit)
}

// twin returns the oldest listed request that is identical to r, and whose client has left or has not.
func (q *Queue) twin(r *request, left bool) *request {
	return q.find(func(other *request) bool { return other.identity == r.identity && other.ClientLeft == left })
}

// fetch returns another broker's allowance for r, which counts as used. Without one it may list here the request that r
// repeats.
func (q *Queue) fetch(ctx context.Context, r *request, orRequest bool) *allowance {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), takeTimeout)
	defer cancel()
	id := r.identity.tell()
	answers := lookFor.Gather(ctx, q.Cluster, id)
	for _, covered := range []bool{true, false} {
		for _, answer := range answers {
			if answer.Value.Covered != covered || !covered && (!orRequest || !answer.Value.Left) {
				continue
			}
			switch got, _ := takeFor.Ask(ctx, q.Cluster, answer.From, id); {
			case got.Allowance != nil:
				return got.Allowance.allowance(r.Caller)
			case got.Request != nil:
				q.addMoved(got.Request.request(r.Caller))
				return nil
			}
		}
	}
	return nil
}

// addMoved lists a request that another broker has given up, or passes it on if this one has just begun to stop.
func (q *Queue) addMoved(r *request) {
	q.lock()
	closed := q.closed
	if !closed {
		q.requests = append(q.requests, r)
		q.markUntil(r, r.lease)
	}
	q.unlock()
	if closed {
		q.bequeath([]parcel{{Request: r.tell()}})
	}
}

// admitAnywhere is admit, with what the other brokers have.
func (q *Queue) admitAnywhere(ctx context.Context, r *request) {
	q.lock()
	alone, grants := q.Cluster == nil || q.closed || q.covering(r) != nil, q.grantsElsewhere
	q.unlock()
	if alone {
		q.admit(r)
	} else if a := q.fetch(ctx, r, true); a != nil {
		r.verdict <- verdict{allowance: a}
	} else if q.admit(r) != grants { // one was made while r was neither asking nor listed
		q.seek(ctx, r)
	}
}

// askHeir is the verdict on a call that comes after Close, whose allowance another broker may have now.
func (q *Queue) askHeir(ctx context.Context, r *request) verdict {
	q.handingOver.RLock()
	defer q.handingOver.RUnlock()
	if a := q.fetch(ctx, r, false); a != nil {
		return verdict{allowance: a}
	}
	return verdict{err: ErrClosed}
}

// seek lets a listed request run by another broker's allowance, and reports whether there was one.
func (q *Queue) seek(ctx context.Context, r *request) bool {
	a := q.fetch(ctx, r, false)
	if a == nil {
		return false
	}
	q.lock()
	waits := q.remove(r) && !r.ClientLeft
	q.unlock()
	if waits {
		r.verdict <- verdict{allowance: a}
	} else {
		q.keepAllowed(r, verdict{allowance: a})
	}
	return true
}

// settleBy is grant for another broker's allowance.
func (q *Queue) settleBy(ctx context.Context, a *allowance) {
	q.lock()
	q.grantsElsewhere++
	q.requests = slices.DeleteFunc(q.requests, func(r *request) bool { return r.ClientLeft && a.covers(r) })
	covered := slices.DeleteFunc(slices.Clone(q.requests), func(r *request) bool { return !a.covers(r) })
	q.unlock()
	for _, r := range covered {
		if !q.seek(ctx, r) || a.Once {
			return
		}
	}
}

// dropIfKnown unlists a request whose client has left, if another broker has its retry or an allowance for it. Of two
// whose clients have left, that of the older broker stays.
func (q *Queue) dropIfKnown(r *request) {
	for _, answer := range lookFor.Gather(q.Cluster.Context(), q.Cluster, r.identity.tell()) {
		if has := answer.Value; has.Covered || has.Waiting || has.Left && answer.From < q.Cluster.Self() {
			q.lock()
			q.remove(r)
			q.unlock()
		}
	}
}

// bequeath gives what a stopping broker had to one that stays. It asks a second only if the first has refused.
func (q *Queue) bequeath(parcels []parcel) {
	if parcels == nil {
		return
	}
	ctx, cancel := context.WithTimeout(q.Cluster.Context(), takeTimeout)
	defer cancel()
	for _, peer := range slices.Backward(q.Cluster.Peers()) { // in a rolling restart the newest stays longest
		if peer.State != cluster.Ready {
			continue
		}
		if taken, err := handOver.Ask(ctx, q.Cluster, peer.ID, parcels); taken ||
			err != nil && !errors.Is(err, cluster.ErrNotSent) {
			return
		}
	}
}

func (q *Queue) inherit(_ context.Context, parcels []parcel) (taken bool, _ error) {
	q.lock()
	closed := q.closed
	q.unlock()
	if closed {
		return false, nil
	}
	var inForce []*toldAllowance
	for _, p := range parcels {
		if p.Allowance != nil {
			if caller, valid := q.Credentials.Lookup(p.Allowance.Caller.ID); valid {
				inForce = append(inForce, q.keep(p.Allowance.allowance(caller)))
			}
		} else if caller, valid := q.Credentials.Lookup(p.Request.Call.Caller.ID); valid {
			q.addMoved(p.Request.request(caller))
		}
	}
	for _, told := range inForce { // a call may have looked for one while no broker had it
		q.announceAllowance(told)
	}
	return true, nil
}
