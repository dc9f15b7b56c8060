package agentlink

import (
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/wire"
)

// handleTiming tells a caller who has asked when its call ran on the node.
func (p *peer) handleTiming(frame wire.Frame) error {
	ran, err := wire.DecodeTiming(frame)
	if err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if c := p.open(frame.ID); c != nil && c.caller.Ran != nil && !c.sentAt.IsZero() {
		*c.caller.Ran = centered(ran, c.sentAt, time.Now())
	}
	return nil
}

// centered places a duration that a node claims between two times of our own clock, as if both ways took equally long.
func centered(ran time.Duration, sent, reported time.Time) fleet.Interval {
	whole := reported.Sub(sent)
	oneWay := (whole - min(max(ran, 0), whole)) / 2
	return fleet.Interval{Start: sent.Add(oneWay), End: reported.Add(-oneWay)}
}
