package agentlink

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"slices"
	"strings"
	"testing"

	node "github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	unknownRequired wire.Kind = 127
	unknownOptional wire.Kind = 255
)

// sendUnknown sends what a later version might, and checks that the stream is refused.
func sendUnknown(t *testing.T, conn *wire.Conn) {
	t.Helper()
	conn.Send(wire.Frame{Kind: unknownOptional, ID: 1 << 40, Payload: []byte("small")})
	conn.Send(wire.Frame{Kind: unknownOptional, ID: 1 << 41, Payload: make([]byte, 100<<10)})
	stream := must.Get(conn.Session.Open(t.Context()))
	defer stream.Close()
	must.Get(stream.Write(append([]byte{byte(unknownRequired)}, make([]byte, 100<<10)...)))
	if answer := must.Get(io.ReadAll(stream)); !strings.Contains(string(answer), "no stream of type 127") {
		t.Fatalf("the stream got %q", answer)
	}
}

// callAsync returns a channel for the call's error.
func callAsync(ctx context.Context, p *peer) <-chan error {
	done := make(chan error, 1)
	go func() {
		_, err := p.Call(ctx, toolCall(mcp.Raw("{}")), fleet.Caller{})
		done <- err
	}()
	return done
}

func nextCall(conn *wire.Conn) uint64 {
	for {
		if frame := must.Get(conn.Receive()); frame.Kind == wire.KindCall {
			return frame.ID
		}
	}
}

func TestTheBrokerRefusesWhatItDoesNotKnow(t *testing.T) {
	inEachTransport(t, func(t *testing.T, b *testBroker, transport string) {
		conn := b.dial(transport)
		features := []wire.Feature{"from-the-future", wire.FeatureTypedStreams}
		welcome := must.Get(handshake(conn, wire.Hello{Boot: "b", Generation: 1, Features: features}))
		c := b.awaitLink()
		if !slices.Equal(welcome.Features, wire.Features()) {
			t.Errorf("the welcome lists %v", welcome.Features)
		}
		if !c.Supports(wire.FeatureTypedStreams) || c.Supports(wire.FeatureOptionalFrames) {
			t.Error("the link's features are not those that both ends list")
		}

		sendUnknown(t, conn)
		done := callAsync(t.Context(), b.peer())
		conn.Send(wire.Frame{Kind: wire.KindResult, ID: nextCall(conn), Payload: []byte("{}")})
		if err := <-done; err != nil {
			t.Fatal(err)
		}

		conn.Send(wire.Frame{Kind: unknownRequired})
		<-c.Context().Done()
		if cause := context.Cause(c.Context()); !errors.Is(cause, wire.ErrProtocol) {
			t.Fatalf("the link ended with %v", cause)
		}
	})
}

func TestANodeRefusesWhatItDoesNotKnow(t *testing.T) {
	inEachTransport(t, func(t *testing.T, b *testBroker, transport string) {
		b.startNode(transport, func(context.Context, *node.Call) (json.RawMessage, error) {
			return node.Text("ok"), nil
		})
		c := b.awaitLink()
		for _, feature := range wire.Features() {
			if !c.Supports(feature) {
				t.Errorf("the node does not list %s", feature)
			}
		}

		sendUnknown(t, c.Conn)
		if err := <-callAsync(t.Context(), b.peer()); err != nil {
			t.Fatal(err)
		}
		err := b.peer().ReadFile(t.Context(), wire.FileRead{ID: "missing"}, nil, false)
		if !fault.Is(err, fault.Expired) || c.Context().Err() != nil {
			t.Fatalf("a read of a missing file got %v, and the link ended with %v", err, context.Cause(c.Context()))
		}

		c.Send(wire.Frame{Kind: unknownRequired})
		eventually(t, "the node to end the link", func() bool { return c.Context().Err() != nil })
	})
}

func TestAHelloDecidesWhatBecomesOfAnOpenCall(t *testing.T) {
	for name, c := range map[string]struct {
		boot            string
		held, sameEpoch bool
		want            string
	}{
		"held":                  {"first", true, true, "wanted"},
		"never arrived":         {"first", false, true, "sent again"},
		"held for a past epoch": {"first", true, false, "sent again"},
		"restarted":             {"second", false, true, "unknown"},
	} {
		t.Run(name, func(t *testing.T) {
			b := newTestBroker(t, Handler.ServeLink)
			first := b.dial(wire.TransportTCP)
			epoch := must.Get(handshake(first, wire.Hello{Boot: "first", Generation: 1})).Epoch
			done := callAsync(t.Context(), b.peer())
			id := nextCall(first)
			first.Close(nil)

			hello := wire.Hello{Boot: c.boot, Generation: 2, Epoch: "past"}
			if c.sameEpoch {
				hello.Epoch = epoch
			}
			if c.held {
				hello.Held = []uint64{id}
			}
			second := b.dial(wire.TransportTCP)
			wanted := must.Get(handshake(second, hello)).Wanted
			if slices.Contains(wanted, id) != (c.want == "wanted") {
				t.Fatalf("the welcome wants %v", wanted)
			}
			if c.want == "sent again" && nextCall(second) != id {
				t.Fatal("another call was sent")
			}
			second.Send(wire.Frame{Kind: wire.KindResult, ID: id, Payload: []byte("{}")})
			err := <-done
			if c.want == "unknown" && !fault.Is(err, fault.OutcomeUnknown) || c.want != "unknown" && err != nil {
				t.Fatalf("the call ended with %v", err)
			}
		})
	}
}

func TestACallWaitsForTheLinkWhoseToolsAreListedAlready(t *testing.T) {
	b := newTestBroker(t, Handler.ServeLink)
	calls := make(chan (<-chan error), 1)
	b.fleet.BeforeNextWrite(func() { // that of the manifest, whose tools are listed by now
		p := b.peer()
		done := callAsync(t.Context(), p)
		calls <- done
		eventually(t, "the call to begin", func() bool {
			p.mu.Lock()
			defer p.mu.Unlock()
			return len(p.calls)+len(done) > 0
		})
	})
	b.startNode(wire.TransportTCP, func(context.Context, *node.Call) (json.RawMessage, error) {
		return node.Text("ok"), nil
	})
	if err := <-<-calls; err != nil {
		t.Fatal(err)
	}
}

func TestAStaleHelloAndASecondProcessLeaveTheLinkAlone(t *testing.T) {
	b := newTestBroker(t, Handler.ServeLink)
	conn := b.dial(wire.TransportTCP)
	must.Get(handshake(conn, wire.Hello{Boot: "first", Generation: 2}))
	c := b.awaitLink()
	answering := make(chan error)
	go func() {
		_, err := conn.Receive() // answers pings
		answering <- err
	}()
	if _, err := handshake(b.dial(wire.TransportTCP), wire.Hello{Boot: "first", Generation: 1}); err == nil {
		t.Error("a stale hello was welcomed")
	}
	_, err := handshake(b.dial(wire.TransportTCP), wire.Hello{Boot: "copy", Generation: 9})
	if !fault.Is(err, fault.DuplicateIdentity) || b.peer().Status().Warning == "" {
		t.Errorf("a second process got %v, and the status is %+v", err, b.peer().Status())
	}
	if b.awaitLink() != c {
		t.Error("the link was replaced")
	}

	must.Do(b.peer().node.Apply(b.fleet.Owner, fleet.Change{Enabled: new(false)}))
	if err := <-answering; !fault.Is(err, fault.NodeDisabled) {
		t.Errorf("a disabled node was told %v", err)
	}
}
