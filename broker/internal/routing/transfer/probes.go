package transfer

import "time"

const (
	// Probes are sent for probeFor after a round in which a third of the chunks were late.
	probeFor = time.Second
	// keptProbes is also the most that are on their way. They are lost too, so one alone says little.
	keptProbes = 4
)

// probes tell loss from queueing. Both make chunks late, but only a queue also delays the link's own connection, on
// which calls travel. A path without late chunks gets none.
type probes struct {
	lateAt, sentAt time.Time
	open           int
	answers        [keptProbes]probe
	count          int
	foundFull      bool // they have met a queue
}

// probe is one round trip on the calls' connection, and the window beside which it was made.
type probe struct {
	window int64
	sent   time.Time
	rtt    time.Duration
}

func probePeriod(baseRTT time.Duration) time.Duration { return max(baseRTT/2, 5*time.Millisecond) }

// startProbe returns a probe if one is due. It must be finished.
func (p *pacer) startProbe(now time.Time) (_ probe, due bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	all := &p.probes
	if p.prober == nil || !p.yieldsToCalls(now) || now.Sub(all.lateAt) > probeFor ||
		now.Sub(all.sentAt) < probePeriod(p.baseRTT) || all.open == keptProbes {
		return probe{}, false
	}
	all.sentAt = now
	all.open++
	return probe{window: p.currentWindow(), sent: now}, true
}

func (p *pacer) finishProbe(sent probe, answered bool, now time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	all := &p.probes
	all.open--
	if answered {
		sent.rtt = max(now.Sub(sent.sent), p.baseRTT)
		all.answers[all.count%keptProbes] = sent
		all.count++
	}
}

// withProbes improves a round's best rate and shortest round trip by those of the recent probes. One counts
// only if chunks take much longer than it did. Without loss it has merely left before its window filled the queue.
func (p *pacer) withProbes(rate float64, rtt time.Duration, now time.Time) (float64, time.Duration) {
	for _, a := range p.probes.answers {
		recent := now.Sub(a.sent) < 2*keptProbes*probePeriod(p.baseRTT)
		if recent && a.rtt < p.roundMinRTT && a.rtt+p.baseRTT/3 < p.meanRTT {
			rate, rtt = max(rate, float64(a.window)/a.rtt.Seconds()), min(rtt, a.rtt)
		}
	}
	return rate, rtt
}
