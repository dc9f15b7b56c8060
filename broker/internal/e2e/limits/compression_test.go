package limits

import (
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
)

// It is not parallel, because the links of one process share its encoders.
func TestASlowLinkCarriesLargeMessagesCompressed(t *testing.T) {
	b := testbed.NewBroker(t, leastMemory)
	r := b.NewRelay()
	r.Pause.Store(int64(5 * time.Millisecond))
	b.Pair("n", r.URL).Connect(testbed.WithTools(mock.Echo, sized))

	text := strings.Repeat("one more line of a log, ", medium/24)
	for direction, carried := range map[string]*atomic.Int64{"arguments": &r.BytesDown, "results": &r.BytesUp} {
		check.Eventually(t, direction+" to shrink", func() bool {
			before := carried.Load()
			echoed := b.Call("echo", fmt.Sprintf(`{"text":%q,"node_id":"n"}`, text)).Text(t)
			check.Equal(t, "the text came back", strings.Contains(echoed, text), true)
			return carried.Load()-before < medium/4
		})
	}

	// Only one of these has memory at a time, so the others are held and sent again.
	want := strings.Repeat("x", large-100)
	var callers sync.WaitGroup
	for range 3 {
		callers.Go(func() {
			if o := b.Call("sized", sizedOn("n", large)); !o.Succeeded() || !strings.Contains(o.Body, want) {
				t.Errorf("%v %.200s", o.Err, o.Body)
			}
		})
	}
	callers.Wait()
}
