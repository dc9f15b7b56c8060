package hostcore

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/internal/fault"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

type usersBroker struct {
	Broker
	present map[string]bool
}

func (b usersBroker) User(id string) *pb.User {
	if !b.present[id] {
		return nil
	}
	return &pb.User{Id: id}
}

// dyingKV refuses writes once it has taken so many, as if the broker had been killed.
type dyingKV struct {
	KV
	left int
}

var errKilled = errors.New("killed")

func (d *dyingKV) Update(change func(Tx) error) error {
	if d.left--; d.left < 0 {
		return errKilled
	}
	return d.KV.Update(change)
}

// Whatever is written, undone or cut short, each user has exactly their own keys, and those are what is counted.
func TestEachUsersStorageStaysTheirsAndCounted(t *testing.T) {
	d, err := Declare(&pb.Manifest{Name: "p", PerUser: true})
	orFatal(t, err)
	ids := []string{protocol.FirstUser, "user_a", "user_ab"}
	for seed := range uint64(20) {
		random, kv := rand.New(rand.NewPCG(seed, 0)), &mapKV{map[string][]byte{}}
		present, want := map[string]bool{ids[0]: true, ids[1]: true, ids[2]: true}, map[string]bool{}
		open := func(kv KV) hostServer {
			state, err := OpenState(StateOptions{
				KV: kv, Broker: usersBroker{present: present}, Key: make([]byte, 32), Quota: 1 << 20,
			})
			orFatal(t, err)
			s := hostServer{State: state, in: NewInstance(state, d, nil)}
			s.in.calls[testHandle] = &activeCall{ctx: t.Context()}
			return s
		}
		s := open(kv)
		write := func(model map[string]bool) {
			id, batch := ids[random.IntN(len(ids))], &pb.Batch{Handle: testHandle}
			for _, key := range random.Perm(150)[:1+random.IntN(80)] {
				batch.Operations = append(batch.Operations, &pb.Operation{
					UserId: id, Key: fmt.Sprint("b/", key), Kind: pb.Operation_Kind(1 + random.IntN(3)),
					Value: make([]byte, random.IntN(20)),
				})
			}
			if _, err := s.Apply(t.Context(), batch); !present[id] && fault.Is(err, protocol.UnknownUser) {
				return
			} else if err != nil || !present[id] {
				t.Fatalf("seed %d: a write for %s: %v", seed, id, err)
			}
			for _, op := range batch.GetOperations() {
				model[spaceOf(id)+op.GetKey()] = op.GetKind() != pb.Operation_KIND_DELETE
			}
			maps.DeleteFunc(model, func(_ string, stored bool) bool { return !stored })
		}
		for range 30 {
			switch id := ids[random.IntN(len(ids))]; random.IntN(15) {
			case 0:
				delete(present, id)
				maps.DeleteFunc(want, func(key string, _ bool) bool { return strings.HasPrefix(key, spaceOf(id)) })
				dying := &dyingKV{kv, 100}
				cutShort := open(dying)
				dying.left = random.IntN(5)
				_ = cutShort.RemoveUser(d, id)
				s = open(kv)
				orFatal(t, s.RemoveUser(nil, id))
			case 1, 2:
				_ = s.migrate(1, kv.Update, func(uint32) error {
					write(map[string]bool{})
					write(map[string]bool{})
					return errKilled
				})
			default:
				write(want)
			}
			h, err := readHeader(kv)
			orFatal(t, err)
			got := map[string]bool{}
			for _, id := range ids {
				var used int64
				for key, value := range kv.values {
					if own, isOwn := strings.CutPrefix(key, spaceOf(id)); isOwn {
						got[key], used = true, used+costOf(own, value)
					}
				}
				if used != h.usedBy(id) {
					t.Fatalf("seed %d: %s stores %d bytes, and %d are counted", seed, id, used, h.usedBy(id))
				}
			}
			if !maps.Equal(got, want) {
				t.Fatalf("seed %d: %d keys are stored, and %d should be", seed, len(got), len(want))
			}
		}
	}
}
