package approval

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"
	"time"
	"unicode/utf8"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/event"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

const (
	// patientTimeout is how long a task or a handle may wait, from its start.
	patientTimeout = 24 * time.Hour
	// progressInterval is well under the timeout of a client that resets that on progress.
	progressInterval = 5 * time.Second
)

var errClientLeft = fault.New(fault.NotApproved,
	"The client left before the call was approved. It did not run. "+
		"If it is allowed, the same call can be made again.")

// Waiter is who waits for a call. All of its fields are optional.
type Waiter struct {
	// Connection ends when the client has left.
	Connection context.Context
	// Progress gets the params of a progress notification, without its token.
	Progress func(params mcp.Raw)
	// Patient reports whether the call is now a task or a handle, which may wait for hours. It must not block.
	Patient func() bool
	// UseMeta gets the _meta that the call must run with, which is nil for none. A repeated call is given that of the
	// request which was shown.
	UseMeta func(meta mcp.Raw)
}

// gone returns why nobody waits any more, or nil.
func (w Waiter) gone(ctx context.Context) error {
	if ctx.Err() == nil && w.Connection.Err() != nil {
		return errClientLeft
	}
	return context.Cause(ctx)
}

// mayReturn reports whether the client that has gone may still want the call. Clients cancel a plain call when their
// timeout passes, but a task or a handle only on purpose.
func (w Waiter) mayReturn(ctx context.Context) bool {
	return ctx.Err() == nil || !w.Patient() && !fault.Is(context.Cause(ctx), fault.Forbidden)
}

// Hold returns nil only if a person has allowed the call, now or by an allowance.
func (q *Queue) Hold(ctx context.Context, call Call, waiter Waiter) error {
	if !utf8.Valid(call.Arguments) || !utf8.Valid(call.Extra) {
		return fault.New(fault.InvalidArgument,
			"The arguments are not UTF-8, so they cannot be shown for approval. The call did not run.")
	}
	if waiter.Connection == nil {
		waiter.Connection = context.Background()
	}
	if waiter.Patient == nil {
		waiter.Patient = func() bool { return false }
	}
	r := q.newRequest(call, waiter)
	if err := waiter.gone(ctx); err != nil {
		if waiter.mayReturn(ctx) {
			defer q.dropIfKnown(r)
			return cmp.Or(q.addLeft(r), err)
		}
		return err
	}

	progress := progress{send: waiter.Progress, since: r.StartedAt, last: math.Inf(-1)}
	var v verdict
	if q.admitAnywhere(ctx, r); len(r.verdict) > 0 {
		// A task or a handle moves with its job, and needs its allowance then.
		if v = <-r.verdict; errors.Is(v.err, ErrClosed) && !waiter.Patient() {
			v = q.askHeir(ctx, r)
		}
	} else {
		v = q.wait(ctx, r, waiter, &progress)
	}
	if v.err != nil {
		return v.err
	}
	if err := waiter.gone(ctx); err != nil { // just as the call was allowed
		if waiter.mayReturn(ctx) {
			q.keepAllowed(r, v)
		}
		return err
	}
	meta := r.meta
	if v.allowance != nil {
		if err := q.recordUse(r, v.allowance); err != nil {
			return err
		}
		if v.allowance.Once {
			meta = v.allowance.meta
		}
	}
	if waiter.UseMeta != nil && !r.coversMeta {
		waiter.UseMeta(meta)
	}
	if progress.last > math.Inf(-1) {
		progress.report("The call has been allowed.")
	}
	return nil
}

func (q *Queue) newRequest(call Call, waiter Waiter) *request {
	now := time.Now()
	call.ID = authn.NewID("call_")
	call.Who, call.WhoID = call.Caller.Name, call.Caller.ID
	user := call.Caller.User()
	call.User, call.UserID = user.Name, user.ID
	call.StartedAt = cmp.Or(call.StartedAt, now).UTC()
	call.ExpiresAt = now.Add(q.Timeout).UTC()
	r := &request{Call: call, patient: waiter.Patient, verdict: make(chan verdict, 1)}
	r.identity, r.meta = identify(&call)
	return r
}

func (r *request) patientUntil() time.Time {
	if until := r.StartedAt.Add(patientTimeout); until.After(r.ExpiresAt) {
		return until
	}
	return r.ExpiresAt
}

// admit lists a call, or gives it its verdict at once. It returns grantsElsewhere as of then.
func (q *Queue) admit(r *request) int {
	q.lock()
	defer q.unlock()
	q.place(r)
	return q.grantsElsewhere
}

func (q *Queue) place(r *request) {
	if q.closed {
		r.verdict <- verdict{err: ErrClosed}
		return
	}
	if a := q.covering(r); a != nil {
		q.spend(a, r)
		return
	}
	// A repeated call takes over its request, so that the id which was listed stays good.
	at := slices.IndexFunc(q.requests, func(old *request) bool { return old.ClientLeft && old.identity == r.identity })
	if at >= 0 {
		old := q.requests[at]
		r.ID, r.Extra, r.meta = old.ID, old.Extra, old.meta
	}
	switch {
	case !q.fits(r):
		r.verdict <- verdict{err: fault.New(fault.RateLimited,
			"Too many calls, or too large ones, are waiting for approval. This one did not run.")}
	case at >= 0:
		q.requests[at] = r
	default:
		q.requests = append(q.requests, r)
		q.announce(r)
	}
}

// announce is for a request that is new to the list. A call that takes it over later is no news.
func (q *Queue) announce(r *request) {
	q.Events.Publish(event.ApprovalWaiting(event.CallBy(r.Caller, r.ID, r.Tool, r.Node)))
}

// addLeft lists a request whose client has left already.
func (q *Queue) addLeft(r *request) error {
	q.lock()
	defer q.unlock()
	if q.closed {
		return ErrClosed
	}
	q.requests = append(q.requests, r)
	if q.mark(r); slices.Contains(q.requests, r) {
		q.announce(r)
	}
	return nil
}

func (q *Queue) wait(ctx context.Context, r *request, waiter Waiter, progress *progress) verdict {
	limit := q.Timeout
	timeout := time.NewTimer(limit)
	defer timeout.Stop()
	reminder := time.NewTimer(0)
	defer reminder.Stop()
	for {
		select {
		case v := <-r.verdict:
			return v
		case <-reminder.C:
			progress.report("Waiting for a person to approve this call.")
			reminder.Reset(progressInterval)
			continue
		case <-timeout.C:
			if rest := time.Until(r.StartedAt.Add(patientTimeout)); rest > 0 && waiter.Patient() {
				limit = patientTimeout
				timeout.Reset(rest)
				continue
			}
		case <-ctx.Done():
		case <-waiter.Connection.Done():
		}
		err := waiter.gone(ctx)
		keep := err != nil && waiter.mayReturn(ctx)
		if !q.giveUp(r, keep) {
			return <-r.verdict // a decision was just in time
		} else if keep {
			q.dropIfKnown(r)
		}
		return verdict{err: cmp.Or[error](err, fault.New(fault.NotApproved,
			"This call needs a person's approval, which did not come within %v. It did not run.", limit))}
	}
}

// giveUp ends a call's wait, unless a verdict is on its way.
func (q *Queue) giveUp(r *request, keep bool) (undecided bool) {
	q.lock()
	defer q.unlock()
	if keep && slices.Contains(q.requests, r) {
		q.mark(r)
		return true
	}
	return q.remove(r)
}

// progress tells a client how its call stands. MCP demands rising values, and the tool's own may start at 0, so these
// rise from -1 towards 0. They follow the call's age, and so go on rising after a restart.
type progress struct {
	send  func(params mcp.Raw)
	since time.Time
	last  float64
}

func (p *progress) report(message string) {
	if p.send == nil {
		return
	}
	p.last = max(-1/(1+max(time.Since(p.since).Seconds(), 0)), math.Nextafter(p.last, 0))
	p.send(mcp.Encode(map[string]any{"progress": p.last, "message": message}))
}
