package agentlink

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"testing"
	"time"

	node "github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker/internal/core/link"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/wire"
)

func TestAProbeIsAnsweredOnTheLinkAndTakesNoLane(t *testing.T) {
	inEachTransport(t, func(t *testing.T, b *testBroker, transport string) {
		b.startNode(transport, func(context.Context, *node.Call) (json.RawMessage, error) { return nil, nil })
		broken := &lane{carry: func(context.Context, link.Chunk, []byte) error { return io.ErrClosedPipe }}
		broken.ctx, broken.end = context.WithCancelCause(t.Context())
		b.awaitLink().lanes.add(broken)

		must.Do(b.peer().Probe(t.Context()))
		err := b.peer().ReadFile(t.Context(), wire.FileRead{ID: "f", Size: 1}, make([]byte, 1), false)
		if !errors.Is(err, io.ErrClosedPipe) {
			t.Errorf("a chunk did not take the lane: %v", err)
		}
	})
}

func TestOnlyALongAndWidePathUsesEveryLane(t *testing.T) {
	const far = 50 * time.Millisecond
	for _, c := range []struct {
		roundTrip time.Duration
		moving    int64
		want      int
	}{{0, 16 << 20, 2}, {far, 128 << 10, 2}, {far, 700 << 10, 4}, {far, 4 << 20, wire.MaxLanes}} {
		if got := lanesFor(c.roundTrip, c.moving); got != c.want {
			t.Errorf("%d bytes at %v use %d lanes, want %d", c.moving, c.roundTrip, got, c.want)
		}
	}
}
