package agentlink

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	// greetTimeout is how long a hello waits for another broker. The one that has the link may have to ping it.
	greetTimeout       = time.Second
	greetHolderTimeout = greetTimeout + 3*livenessTimeout
	// A node is made to link again after minClaimDelay, so that many claims need one hello.
	minClaimDelay, maxClaimDelay = 20 * time.Millisecond, 10 * time.Second
)

// greet tells another broker of a hello, before it is welcomed.
const greet cluster.Method[greeting, verdict] = "link/greet"

type greeting struct {
	Node       string `json:"node"`
	Boot       string `json:"boot"`
	Generation uint64 `json:"generation"`
}

type verdict struct {
	Stale     bool   `json:"stale,omitempty"`
	Duplicate bool   `json:"duplicate,omitempty"`
	Claims    claims `json:"claims,omitempty"`
}

// claims has the calls that brokers have reclaimed, by their new ids.
type claims map[uint64]wire.Origin

// merge adds the claims of this broker's calls, and returns held without the ids that have lost to another claim.
//
// A broker that has not heard of its removal may still claim a call that another has adopted. A node gives a call only
// one id, so the other must not count as held: its broker would wait for ever, and not ask again.
func (all claims) merge(own []*call, held []uint64) []uint64 {
	chosen := map[wire.Origin]uint64{}
	for id, origin := range all {
		chosen[origin] = max(chosen[origin], id)
	}
	for _, c := range own {
		if c.reclaimed {
			all[c.frame.ID], chosen[c.claim.Origin] = c.claim.Origin, c.frame.ID
		}
	}
	loses := func(id uint64, origin wire.Origin) bool { return chosen[origin] != id }
	held = slices.DeleteFunc(held, func(id uint64) bool {
		origin, isClaimed := all[id]
		return isClaimed && loses(id, origin)
	})
	maps.DeleteFunc(all, loses)
	return held
}

// consult has the other brokers check a hello, and returns their claims. One that does not answer is passed over: if it
// has a link, it gives that up when it hears of this one, and if it has claims, it asks for another hello.
func (c *connection) consult(hello wire.Hello) (all claims, refusal error) {
	hub, node := c.peer.hub, c.peer.node.ID
	holder, _ := hub.Directory.Elsewhere(node)
	var mu sync.Mutex
	var asking sync.WaitGroup
	all = claims{}
	for broker, inTouch := range hub.Directory.InTouch() {
		asking.Go(func() {
			timeout := greetTimeout
			if broker == holder {
				timeout = greetHolderTimeout
			}
			ctx, cancel := context.WithTimeout(inTouch, timeout)
			defer cancel()
			v, _ := greet.Ask(ctx, hub.Cluster, broker, greeting{node, hello.Boot, hello.Generation})
			mu.Lock()
			defer mu.Unlock()
			maps.Copy(all, v.Claims)
			if v.Duplicate {
				refusal = errDuplicate
			} else if v.Stale {
				refusal = errStale
			}
		})
	}
	asking.Wait()
	return all, refusal
}

func (h *Hub) answerGreeting(_ context.Context, g greeting) (v verdict, _ error) {
	p := h.peer(g.Node)
	if p == nil {
		return v, nil
	}
	if err := p.checkHello(g.Boot, g.Generation); err != nil {
		return verdict{Stale: err == errStale, Duplicate: err == errDuplicate}, nil //nolint:errorlint,nilerr // as is
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.expect()
	v.Claims = claims{}
	for id, c := range p.calls {
		if c.reclaimed && !c.done && c.claim.Boot == g.Boot {
			v.Claims[id] = c.claim.Origin
		}
	}
	return v, nil
}

// claimSoon has the node link again if it has a link and there are calls to claim, since it takes claims only before a
// welcome. The caller holds p.mu.
func (p *peer) claimSoon() {
	if p.claiming {
		return
	}
	p.claiming, p.claimDelay = true, min(max(2*p.claimDelay, minClaimDelay), maxClaimDelay)
	if !p.hasUnclaimed() {
		p.claiming, p.claimDelay = false, 0
		return
	}
	p.claimTimer.Start(p.claimDelay, &p.mu, func() {
		p.claiming = false
		switch c := p.current; {
		case c == nil || !p.hasUnclaimed():
			p.claimDelay = 0
		case c.hop != nil:
			c.hop.tell(linkNews{Event: linkAgain, Node: p.node.ID, Term: c.term})
		default:
			c.sendAway()
		}
	})
}

func (p *peer) hasUnclaimed() bool {
	for _, c := range p.calls {
		if c.unclaimed && !c.done {
			return true
		}
	}
	return false
}
