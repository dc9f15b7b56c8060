package notify

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"golang.org/x/time/rate"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/wakeup"
)

const (
	maxWaiting = 1000
	// maxRefusals is how often a receiver may object to one notice before the later ones get their turn.
	maxRefusals = 5
)

// pace is how many events of one type a receiver gets singly. It regains one each minute.
type pace struct {
	burst int
	// gather is how long a summary collects the rest.
	gather time.Duration
}

type timing struct {
	timeout, firstPause, maxPause, lifetime time.Duration
	paces                                   map[string]pace // by kind
}

func defaultTiming() timing {
	return timing{
		timeout: 15 * time.Second, firstPause: time.Second, maxPause: time.Minute, lifetime: 24 * time.Hour,
		paces: map[string]pace{Webhook: {20, 10 * time.Second}, Ntfy: {5, 30 * time.Second}},
	}
}

// outbox has one receiver's notices. The service's lock guards it.
type outbox struct {
	receiver
	status
	notices []*notice                // the oldest first
	singles map[string]*rate.Limiter // by type

	// After a failure, nothing is sent until retryAt.
	pause   time.Duration
	retryAt time.Time

	changed wakeup.Signal
	stop    context.CancelFunc // nil until its sender runs
}

func noticePrefix(receiverID string) string { return "notice/" + receiverID + "/" }
func statusKey(receiverID string) string    { return "status/" + receiverID }

func loadOutbox(ctx context.Context, r receiver) (*outbox, error) {
	o := &outbox{receiver: r, singles: map[string]*rate.Limiter{}, changed: wakeup.New()}
	for entry, err := range sdk.Scan(ctx, sdk.Range{Prefix: noticePrefix(r.ID)}) {
		if err != nil {
			return nil, err
		}
		n := &notice{key: entry.Key}
		if json.Unmarshal(entry.Value, n) == nil && len(n.Events) > 0 { // a damaged one must not silence the rest
			o.notices = append(o.notices, n)
		}
	}
	var err error
	o.status, _, err = sdk.GetJSON[status](ctx, statusKey(r.ID))
	return o, err
}

func (o *outbox) show(users []sdk.User) Receiver {
	user, isAdmin := o.user(users)
	if len(users) == 1 {
		user.Name = ""
	}
	return Receiver{
		o.ID, o.Name, o.Kind, o.publicHost(), o.Events, o.CreatedAt, user.Name, !isAdmin, len(o.notices), o.status,
	}
}

// plan returns the write that queues an event, and a function that does the same in memory.
func (o *outbox) plan(e sdk.Event, p pace) (write sdk.Op, commit func()) {
	waiting := 0
	for _, n := range o.notices {
		if n.eventType() != e.Type {
			continue
		}
		waiting++
		if n.gathering {
			grown := *n
			if grown.Count++; len(grown.Events) < maxListed {
				grown.Events = append(slices.Clip(grown.Events), e)
			}
			return sdk.PutJSON(n.key, grown), func() { *n = grown }
		}
	}
	if len(o.notices) >= maxWaiting {
		after := o.status
		after.Dropped++
		return sdk.PutJSON(statusKey(o.ID), after), func() { o.status = after }
	}
	if o.singles[e.Type] == nil {
		o.singles[e.Type] = rate.NewLimiter(rate.Every(time.Minute), p.burst)
	}
	n := newNotice(e)
	n.key = fmt.Sprintf("%s%016x-%s", noticePrefix(o.ID), time.Now().UnixNano(), n.ID)
	// What piles up for a dead receiver is a flood too, once it is back.
	if waiting >= p.burst || !o.singles[e.Type].Allow() {
		n.gathering, n.Due = true, time.Now().Add(p.gather)
	}
	return sdk.PutJSON(n.key, n), func() {
		o.notices = append(o.notices, &n)
		o.changed.Notify()
	}
}

// next returns the notice to attempt now, or else how long to wait for one.
func (o *outbox) next() (*notice, time.Duration) {
	if wait := time.Until(o.retryAt); wait > 0 {
		return nil, wait
	}
	wait := time.Hour
	for _, n := range o.notices {
		if !n.gathering || time.Until(n.Due) <= 0 {
			n.gathering = false
			return n, 0
		}
		wait = min(wait, time.Until(n.Due))
	}
	return nil, wait
}

// settle notes the outcome of an attempt, and returns the writes that store it.
func (o *outbox) settle(ctx context.Context, n *notice, failed *failure, t timing) (writes []sdk.Op) {
	before := o.status
	if failed == nil {
		o.succeeded()
	} else {
		o.Error = failed.reason
		o.pause = min(max(2*o.pause, t.firstPause), t.maxPause)
		o.retryAt = time.Now().Add(max(o.pause, min(failed.retryAfter, time.Hour)))
		if failed.ofNotice {
			n.refusals++
		}
	}
	givenUp := func(n *notice) bool {
		return failed != nil && !n.gathering && (n.refusals >= maxRefusals || time.Since(n.Events[0].Time) > t.lifetime)
	}
	o.notices = slices.DeleteFunc(o.notices, func(other *notice) bool {
		if givenUp(other) {
			o.Dropped++
		} else if other != n || failed != nil {
			return false
		}
		writes = append(writes, sdk.Delete(other.key))
		return true
	})
	if o.Error != "" && o.Error != before.Error {
		sdk.Log(ctx).Warn("cannot deliver a notice; it will be tried again", "receiver", o.Name, "reason", o.Error)
	}
	if o.Dropped > before.Dropped {
		sdk.Log(ctx).Warn("notices were given up", "receiver", o.Name, "count", o.Dropped-before.Dropped)
	}
	if o.status != before {
		writes = append(writes, sdk.PutJSON(statusKey(o.ID), o.status))
	}
	return writes
}

func (o *outbox) succeeded() {
	o.DeliveredAt, o.Error = time.Now().UTC().Truncate(time.Second), ""
	o.pause, o.retryAt = 0, time.Time{}
}
