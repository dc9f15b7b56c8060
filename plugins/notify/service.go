package notify

import (
	"context"
	"encoding/json"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/protocol"
	"github.com/nexusd/nexusd/sdk/wakeup"
)

const (
	receiversKey = "receivers"
	// lastEventKey has the id of the event that was queued last, which is the only one that can come again.
	lastEventKey = "last-event"
)

// service keeps the receivers and their notices. Storage has all of it for the next process, but the notices are sent
// from memory, so that they also go out when the disk is full.
type service struct {
	timing  timing
	client  *http.Client
	changed wakeup.Signal // the receivers have

	mu        sync.Mutex // never held during a request to a receiver
	loaded    bool
	version   uint64 // of receiversKey
	outboxes  []*outbox
	lastEvent string
	users     []sdk.User
}

func newService(t timing) *service {
	return &service{timing: t, client: newClient(), changed: wakeup.New()}
}

// locked runs use with the lock, the users, and the receivers as they are stored. Those are not read in Start, because
// the process that this one replaces is then still at work.
func (s *service) locked(ctx context.Context, use func() error) (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.refresh(ctx); err != nil {
		return err
	}
	if s.users, err = sdk.Users(ctx); err != nil {
		return err
	}
	return use()
}

func (s *service) refresh(ctx context.Context) error {
	receivers, version, err := sdk.GetJSON[[]receiver](ctx, receiversKey)
	if err != nil || s.loaded && version == s.version {
		return err
	}
	if !s.loaded {
		if s.lastEvent, _, err = sdk.GetJSON[string](ctx, lastEventKey); err != nil {
			return err
		}
	}
	var outboxes []*outbox
	var patterns []string
	for _, r := range receivers {
		o, _ := s.find(r.ID)
		if o == nil {
			if o, err = loadOutbox(ctx, r); err != nil {
				return err
			}
		}
		outboxes = append(outboxes, o)
		patterns = append(patterns, r.Events...)
	}
	if patterns = slices.Compact(slices.Sorted(slices.Values(patterns))); len(patterns) > protocol.MaxEventPatterns {
		patterns = []string{"*"}
	}
	if err := sdk.Subscribe(ctx, patterns...); err != nil {
		return err
	}
	for _, o := range s.outboxes {
		if o.stop != nil && !slices.Contains(outboxes, o) {
			o.stop()
		}
	}
	s.outboxes, s.version, s.loaded = outboxes, version, true
	s.changed.Notify()
	return nil
}

func (s *service) find(idOrName string) (*outbox, error) {
	for _, o := range s.outboxes {
		if o.ID == idOrName || strings.EqualFold(o.Name, idOrName) {
			return o, nil
		}
	}
	return nil, sdk.Errorf(sdk.NotFound, `No receiver has that name or id. "nexusd notify list" shows them.`)
}

// run keeps one sender for each receiver, so that none waits for another.
func (s *service) run(ctx context.Context) error {
	var senders sync.WaitGroup
	defer senders.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	for {
		err := s.locked(ctx, func() error {
			for _, o := range s.outboxes {
				if o.stop == nil {
					var sending context.Context
					sending, o.stop = context.WithCancel(ctx)
					senders.Go(func() { s.deliver(sending, o) })
				}
			}
			return nil
		})
		// The timeout finds a change that an earlier process made in its last moments.
		if err != nil || !s.changed.WaitFor(ctx, time.Minute) {
			return err
		}
	}
}

func (s *service) deliver(ctx context.Context, o *outbox) {
	for ctx.Err() == nil {
		s.mu.Lock()
		n, wait := o.next()
		s.mu.Unlock()
		if n == nil {
			o.changed.WaitFor(ctx, wait)
			continue
		}
		failed := s.send(ctx, o.receiver, *n)
		s.mu.Lock()
		if ctx.Err() == nil { // or else the receiver is removed, or this process is ending
			store(ctx, o.settle(ctx, n, failed, s.timing))
		}
		s.mu.Unlock()
	}
}

// store makes writes whose loss costs no more than a repeated notice.
func store(ctx context.Context, writes []sdk.Op) {
	for chunk := range slices.Chunk(writes, protocol.MaxOperations) {
		_, err := sdk.Apply(ctx, chunk...)
		if isFull(err) && len(chunk) > 1 { // deleting still works
			for _, write := range chunk {
				_, err = sdk.Apply(ctx, write)
			}
		}
		if err != nil && !isFull(err) && ctx.Err() == nil {
			sdk.Log(ctx).Warn("cannot store the state of deliveries", "error", err)
		}
	}
}

func isFull(err error) bool {
	return sdk.Code(err) == sdk.DiskFull || sdk.Code(err) == sdk.QuotaExceeded
}

func (s *service) onEvent(ctx context.Context, e sdk.Event) error {
	return s.locked(ctx, func() error {
		var writes []sdk.Op
		var commits []func()
		for _, o := range s.outboxes {
			if o.wants(e, s.users) && e.ID != s.lastEvent {
				write, commit := o.plan(e, s.timing.paces[o.Kind])
				writes, commits = append(writes, write), append(commits, commit)
			}
		}
		if len(writes) == 0 {
			return nil
		}
		if _, err := sdk.Apply(ctx, append(writes, sdk.PutJSON(lastEventKey, e.ID))...); err != nil && !isFull(err) {
			return err
		}
		for _, commit := range commits {
			commit()
		}
		s.lastEvent = e.ID
		return nil
	})
}

func (s *service) list(ctx context.Context) (list ReceiverList, err error) {
	if list.EventTypes, err = sdk.EventTypes(ctx); err != nil {
		return list, err
	}
	list.Receivers = []Receiver{}
	err = s.locked(ctx, func() error {
		for _, o := range s.outboxes {
			list.Receivers = append(list.Receivers, o.show(s.users))
		}
		return nil
	})
	return list, err
}

// changeReceivers stores what change makes of the receivers. It needs s.locked.
func (s *service) changeReceivers(ctx context.Context, change func([]receiver) []receiver) error {
	var receivers []receiver
	for _, o := range s.outboxes {
		receivers = append(receivers, o.receiver)
	}
	receivers = change(receivers)
	slices.SortFunc(receivers, func(a, b receiver) int { return strings.Compare(a.Name, b.Name) })
	encoded, err := json.Marshal(receivers)
	if err != nil {
		return err
	}
	if _, err := sdk.Apply(ctx, sdk.PutSealed(receiversKey, encoded).IfVersion(s.version)); err != nil {
		return err
	}
	s.changed.Notify() // so that run catches up if this request ends here
	return s.refresh(ctx)
}

func (s *service) add(ctx context.Context, in NewReceiver) (AddedReceiver, error) {
	types, err := sdk.EventTypes(ctx)
	if err != nil {
		return AddedReceiver{}, err
	}
	r, err := newReceiver(in, types)
	if err != nil {
		return AddedReceiver{}, err
	}
	caller := sdk.CallerOf(ctx)
	r.UserID, r.Delegated = caller.User.ID, caller.Delegated
	var added Receiver
	err = s.locked(ctx, func() error {
		added = (&outbox{receiver: r}).show(s.users)
		if existing, _ := s.find(r.Name); existing != nil {
			return sdk.Errorf(sdk.Conflict, "A receiver is named %s already. Remove it first, or choose another name.",
				existing.Name)
		}
		if len(s.outboxes) >= maxReceivers {
			return sdk.Errorf(sdk.QuotaExceeded, "There are %d receivers, which is the limit.", maxReceivers)
		}
		return s.changeReceivers(ctx, func(all []receiver) []receiver { return append(all, r) })
	})
	if err != nil {
		return AddedReceiver{}, err
	}
	audit(ctx, "receiver.add", r)
	return AddedReceiver{added, r.secret()}, nil
}

// audit adds the receiver's name to the broker's own record of the request. The change stands even if that fails.
func audit(ctx context.Context, action string, r receiver) {
	if err := sdk.Audit(ctx, action, r.Name+" "+r.Kind); err != nil {
		sdk.Log(ctx).Warn("cannot audit a change of the receivers", "error", err)
	}
}

func (s *service) remove(ctx context.Context, idOrName string) (removed Receiver, err error) {
	err = s.locked(ctx, func() error {
		o, err := s.find(idOrName)
		if err != nil {
			return err
		}
		// The notices go first, so that none is ever left without its receiver.
		writes := []sdk.Op{sdk.Delete(statusKey(o.ID))}
		for entry, err := range sdk.Scan(ctx, sdk.Range{Prefix: noticePrefix(o.ID), KeysOnly: true}) {
			if err != nil {
				return err
			}
			writes = append(writes, sdk.Delete(entry.Key))
		}
		store(ctx, writes)
		if err := s.changeReceivers(ctx, func(all []receiver) []receiver {
			return slices.DeleteFunc(all, func(r receiver) bool { return r.ID == o.ID })
		}); err != nil {
			return err
		}
		removed = o.show(s.users)
		audit(ctx, "receiver.remove", o.receiver)
		return nil
	})
	return removed, err
}

// TestResult is the outcome of a test notice.
type TestResult struct {
	Name  string `json:"name"`
	OK    bool   `json:"ok"`
	Error string `json:"error,omitempty"`
}

// test sends one notice at once, and does not retry it.
func (s *service) test(ctx context.Context, idOrName string) (TestResult, error) {
	var o *outbox
	if err := s.locked(ctx, func() (err error) {
		o, err = s.find(idOrName)
		return err
	}); err != nil {
		return TestResult{}, err
	}
	failed := s.send(ctx, o.receiver, newNotice(sdk.Event{
		ID: newID("evt_"), Type: "notify.test", Time: time.Now().UTC().Truncate(time.Millisecond),
		EventContent: sdk.EventContent{Text: "This is a test of the receiver " + o.Name + ".", Path: pagePath},
	}))
	if ctx.Err() != nil {
		return TestResult{}, ctx.Err()
	}
	result := TestResult{Name: o.Name, OK: failed == nil}
	s.mu.Lock()
	defer s.mu.Unlock()
	if result.OK {
		o.succeeded()
		o.changed.Notify() // what waits can go now
	} else {
		result.Error, o.Error = failed.reason, failed.reason
	}
	if slices.Contains(s.outboxes, o) {
		store(ctx, []sdk.Op{sdk.PutJSON(statusKey(o.ID), o.status)})
	}
	return result, nil
}
