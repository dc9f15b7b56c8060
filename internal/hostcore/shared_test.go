package hostcore

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/nexusd/nexusd/internal/fault"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
)

type untold struct{}

func (untold) CredentialsChanged() {}
func (untold) Subscribed()         {}

// openShared returns the services of one more broker's process, which knows this format.
func openShared(t *testing.T, kv KV, format uint32) hostServer {
	state, err := OpenState(StateOptions{KV: kv, Key: make([]byte, 32), Quota: 1 << 20, Shared: untold{}})
	orFatal(t, err)
	d, err := Declare(&pb.Manifest{Name: "p", StorageFormat: format})
	orFatal(t, err)
	s := hostServer{State: state, in: NewInstance(state, d, nil)}
	s.in.calls[testHandle] = &activeCall{ctx: t.Context()}
	return s
}

func TestOnlyTheMigratingProcessUsesDataOfAnotherFormat(t *testing.T) {
	kv := &mapKV{map[string][]byte{}}
	put := func(s hostServer, value string) error {
		_, err := s.Apply(t.Context(), &pb.Batch{Handle: testHandle, Operations: []*pb.Operation{
			{Key: "k", Kind: pb.Operation_KIND_PUT, Value: []byte(value)},
		}})
		return err
	}
	expect := func(s hostServer, want string) {
		t.Helper()
		entry, err := s.Get(t.Context(), &pb.GetRequest{Handle: testHandle, Key: "k"})
		if want == "" && (!fault.Is(err, fault.PluginUnavailable) || !fault.Is(put(s, "x"), fault.PluginUnavailable)) ||
			string(entry.GetValue()) != want {
			t.Fatalf("got %q and %v, want %q", entry.GetValue(), err, want)
		}
	}
	old, next := openShared(t, kv, 0), openShared(t, kv, 1)
	orFatal(t, put(old, "old"))
	for _, outcome := range []error{errKilled, nil} {
		expect(old, "old")
		expect(next, "")
		next.in.starting.Store(true)
		err := next.migrate(1, kv.Update, func(uint32) error {
			orFatal(t, put(next, "new"))
			expect(old, "")
			expect(openShared(t, kv, 1), "")
			expect(next, "new")
			return outcome
		})
		if next.in.starting.Store(false); !errors.Is(err, outcome) {
			t.Fatal(err)
		}
	}
	expect(old, "")
	expect(next, "new")
}

// lateKV makes a commit that got no answer just before the next write.
type lateKV struct {
	KV
	unanswered func(Tx) error
}

func (kv *lateKV) Update(change func(Tx) error) error {
	if late := kv.unanswered; late != nil {
		kv.unanswered = nil
		if err := kv.KV.Update(late); err != nil {
			return err
		}
	}
	return kv.KV.Update(change)
}

func TestAMigrationWhoseCommitArrivesLateIsNotUndone(t *testing.T) {
	kv := &lateKV{KV: &mapKV{map[string][]byte{}}}
	put := func(s hostServer, value string) error {
		_, err := s.Apply(t.Context(), &pb.Batch{Handle: testHandle, Operations: []*pb.Operation{
			{Key: "k", Kind: pb.Operation_KIND_PUT, Value: []byte(value)},
		}})
		return err
	}
	orFatal(t, put(openShared(t, kv, 0), "old"))
	next := openShared(t, kv, 1)
	next.in.starting.Store(true)
	commit := func(change func(Tx) error) error {
		kv.unanswered = change
		return errKilled
	}
	if err := next.migrate(1, commit, func(uint32) error { return put(next, "new") }); !errors.Is(err, errKilled) {
		t.Fatal(err)
	}
	entry, err := openShared(t, kv, 1).Get(t.Context(), &pb.GetRequest{Handle: testHandle, Key: "k"})
	if string(entry.GetValue()) != "new" {
		t.Fatalf("the new format holds %q (%v)", entry.GetValue(), err)
	}
}

func TestEventsOfAnyBrokerAreQueuedOnceAndInOrderWhoeverLeads(t *testing.T) {
	random, kv := rand.New(rand.NewPCG(1, 2)), &mapKV{map[string][]byte{}}
	single, err := OpenState(StateOptions{KV: kv, Key: make([]byte, 32)})
	orFatal(t, err)
	_, err = single.AddEvents([]*pb.Event{{Id: "restored"}})
	orFatal(t, err)
	brokers := []hostServer{openShared(t, kv, 0), openShared(t, kv, 0), openShared(t, kv, 0)}
	leader, want := brokers[0], []string{"restored"}
	orFatal(t, leader.TakeOver())
	for step := range 500 {
		switch other := brokers[random.IntN(len(brokers))]; random.IntN(5) {
		case 0:
			leader.Yield()
			leader = other
			orFatal(t, leader.TakeOver())
		case 1, 2:
			want = append(want, fmt.Sprint(step))
			orFatal(t, other.QueueEvents([]*pb.Event{{Id: fmt.Sprint(step)}}, kv.Update))
		default:
			_, err := leader.CollectEvents()
			orFatal(t, err)
			var got []string
			for _, e := range leader.inbox.queue {
				got = append(got, e.GetId())
			}
			if !slices.Equal(got, want) {
				t.Fatalf("at step %d the queue is %v, want %v", step, got, want)
			}
			if len(want) > 0 {
				handled := leader.inbox.queue[0]
				orFatal(t, leader.deleteEvents(handled))
				leader.inbox.remove(handled)
				want = want[1:]
			}
		}
	}
}
