package agentlink

import (
	"testing"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

func TestUnreadNoticesAreBoundedForEachCredential(t *testing.T) {
	const size, stalled = 32 << 10, 100
	p := &peer{hub: &Hub{}, calls: map[uint64]*call{}}
	flood := func(id uint64, credential string, count int) *call {
		c := &call{
			peer: p, frame: wire.Frame{ID: id}, credential: credential,
			caller: fleet.Caller{Notify: func(string, mcp.Raw) {}},
		}
		p.calls[id] = c
		for i := range count {
			p.queueNotice(wire.Frame{ID: id, Payload: append(make([]byte, 0, size), byte(i))[:size]})
		}
		first, last := c.notices[0].payload[0], c.notices[len(c.notices)-1].payload[0]
		if first != 0 || last != byte(count-1) {
			t.Fatalf("call %d keeps the notices %d to %d", id, first, last)
		}
		return c
	}
	kept := 0
	for id := range uint64(stalled) {
		kept += len(flood(id, "slow", 300).notices)
	}
	if kept > maxNoticeBytes/size+stalled*freeNotices {
		t.Errorf("%d notices are kept", kept)
	}
	if other := flood(stalled, "other", 100); len(other.notices) != 100 {
		t.Errorf("another credential keeps %d of 100", len(other.notices))
	}
	for _, c := range p.calls {
		p.nextNotice(c)
		_ = c.end(nil)
	}
	if left := p.hub.notices.usage.Total(); left != 0 {
		t.Errorf("%d bytes were never given back", left)
	}
}
