package hostcore

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/nexusd/nexusd/internal/fault"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// mapKV is a KV, and its own transaction.
type mapKV struct{ values map[string][]byte }

func (m *mapKV) View(read func(Tx) error) error { return read(m) }

func (m *mapKV) Update(change func(Tx) error) error {
	before := maps.Clone(m.values)
	err := change(m)
	if err != nil {
		m.values = before
	}
	return err
}

func (m *mapKV) Get(key string) ([]byte, error) { return slices.Clone(m.values[key]), nil }

func (m *mapKV) Set(key string, value []byte) error {
	m.values[key] = value
	return nil
}

func (m *mapKV) Delete(key string) error {
	delete(m.values, key)
	return nil
}

func (*mapKV) Prefetch([]string) {}

func (m *mapKV) Scan(prefix, after string, reverse bool, visit func(string) (bool, error)) error {
	keys := slices.Sorted(maps.Keys(m.values))
	if reverse {
		slices.Reverse(keys)
	}
	for _, key := range keys {
		if !strings.HasPrefix(key, prefix) || after != "" && (key == after || key < after != reverse) {
			continue
		}
		if more, err := visit(key); err != nil || !more {
			return err
		}
	}
	return nil
}

// strictBroker fails the test for anything that the rest of the broker must never be given.
type strictBroker struct {
	t  *testing.T
	kv KV
}

func (w strictBroker) take(field []byte) ([]byte, error) {
	if len(field) > 0 && !json.Valid(field) {
		w.t.Errorf("the broker was given %q", field)
	}
	return []byte("{}"), nil
}

func (strictBroker) Bounded(string) bool { return false }

func (strictBroker) Bars(Caller, *Declaration) bool { return false }

func (strictBroker) Nodes(Caller) []*pb.Node {
	return []*pb.Node{{Name: "n", Tools: []string{"echo", "wipe"}}}
}

func (w strictBroker) CallTool(_ context.Context, _ Caller, tool string, arguments []byte) ([]byte, error) {
	if !strings.HasPrefix(tool, "echo") {
		w.t.Errorf("the undeclared tool %q was called", tool)
	}
	return w.take(arguments)
}

func (w strictBroker) RequestNode(_ context.Context, _ Caller, request *pb.NodeRequest) ([]byte, error) {
	return w.take(request.GetBodyJson())
}

func (w strictBroker) Invoke(_ context.Context, _ Caller, _, _ string, input []byte) ([]byte, error) {
	return w.take(input)
}

func (w strictBroker) Audit(_ Caller, action, subject string, change func(Tx) error) error {
	if len(action)+len(subject) > 2*maxAuditText {
		w.t.Errorf("a record of %d bytes", len(action)+len(subject))
	}
	if change == nil {
		return nil
	}
	return w.kv.Update(change)
}

func (w strictBroker) Publish(e *pb.Event) {
	if e.GetType() != "p.done" || e.GetPlugin() != "p" || strings.ContainsAny(e.GetText(), "\r\n\x1b") ||
		e.GetPath() != "" && !strings.HasPrefix(e.GetPath(), "/") {
		w.t.Errorf("the broker was given the event %v", e)
	}
}

func (strictBroker) User(string) *pb.User { return nil }

func (strictBroker) Users() []*pb.User { return nil }

func (strictBroker) PublishedTypes() []*pb.EventType { return nil }

const testHandle = 7

func orFatal(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

// newServices returns those of a plugin that has a plain and a sealed value, and one handle of the owner's.
func newServices(t *testing.T) (hostServer, *mapKV) {
	kv := &mapKV{map[string][]byte{}}
	state, err := OpenState(StateOptions{
		Name: "p", KV: kv, Broker: strictBroker{t, kv}, Key: make([]byte, 32), Quota: 1 << 10,
	})
	orFatal(t, err)
	d, err := Declare(&pb.Manifest{
		Name: "p", CredentialKinds: []string{"agent"}, EventTypes: []*pb.EventType{{Name: "done"}},
		Uses: &pb.Uses{Tools: []string{"echo*"}, Plugins: []string{"other"}, NodeRequests: true},
	})
	orFatal(t, err)
	s := hostServer{State: state, in: NewInstance(state, d, nil)}
	s.in.calls[testHandle] = &activeCall{Caller: Caller{Kind: protocol.Owner}, ctx: t.Context()}
	_, err = s.Apply(t.Context(), &pb.Batch{Handle: testHandle, Operations: []*pb.Operation{
		{Key: "a", Kind: pb.Operation_KIND_PUT, Value: []byte("plain")},
		{Key: "b", Kind: pb.Operation_KIND_PUT_SEALED, Value: []byte("sealed")},
	}})
	orFatal(t, err)
	return s, kv
}

// FuzzHostRequest checks that any request is served or refused with a code, and leaves the storage consistent.
func FuzzHostRequest(f *testing.F) {
	methods := pb.Host_ServiceDesc.Methods
	for _, seed := range []proto.Message{
		&pb.GetRequest{Handle: testHandle, Key: "b"},
		&pb.GetManyRequest{Handle: testHandle, Keys: []string{"a", "", "c"}},
		&pb.ScanRequest{Handle: testHandle, After: "b", Reverse: true, Limit: 1},
		&pb.Batch{Handle: testHandle, Operations: []*pb.Operation{
			{Key: "a", Kind: pb.Operation_KIND_DELETE, IfVersion: new(uint64(1))},
			{Key: "c", Kind: pb.Operation_KIND_PUT},
		}},
		&pb.AuditRequest{Handle: testHandle, Action: "note.read", Subject: "n"},
		&pb.HostToolCall{Handle: testHandle, Tool: "echo", ArgumentsJson: []byte(`{"a":[1]}`)},
		&pb.NodeRequest{Handle: testHandle, Node: "n", Method: "POST", Target: "/x", BodyJson: []byte(`{"a":`)},
		&pb.HostInvocation{Handle: testHandle, Plugin: "other", Method: "m", InputJson: []byte(`{} {}`)},
		&pb.CredentialRequest{Handle: testHandle, Kind: "agent", Name: "ada", Id: "x", Secret: "y"},
		&pb.Publication{
			Handle: testHandle, Name: "done", Text: "a\nb", Path: "/p", Details: map[string]string{"a": "b"},
		},
		&pb.Subscription{Handle: testHandle, Patterns: []string{"node.*", "["}},
	} {
		encoded, err := proto.Marshal(seed)
		orFatal(f, err)
		for i := range methods {
			f.Add(uint8(i), encoded)
		}
	}
	f.Fuzz(func(t *testing.T, method uint8, request []byte) {
		s, kv := newServices(t)
		decode := func(into any) error { return proto.Unmarshal(request, into.(proto.Message)) }
		answer, err := methods[int(method)%len(methods)].Handler(s, t.Context(), decode, nil)
		if err == nil {
			_, err = proto.Marshal(answer.(proto.Message))
			orFatal(t, err)
		} else if _, coded := errors.AsType[*fault.Error](err); !coded && !errors.Is(err, proto.Error) {
			t.Fatalf("a failure with no code: %v", err)
		}
		var stored int64
		for key, value := range kv.values {
			if name, isData := strings.CutPrefix(key, dataPrefix); isData {
				stored += costOf(name, value)
			}
		}
		used, err := s.in.state.Used()
		if err != nil || used != stored || used > s.in.state.Quota {
			t.Fatalf("%d bytes are counted and %d stored: %v", used, stored, err)
		}
	})
}
