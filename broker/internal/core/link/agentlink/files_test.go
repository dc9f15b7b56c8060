package agentlink

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"testing"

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
