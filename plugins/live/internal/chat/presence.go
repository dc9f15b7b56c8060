package chat

import (
	"fmt"
	"sync"
	"time"

	"github.com/nexusd/nexusd/sdk"
)

// Presence says whether an agent would get a message now.
type Presence string

// The states of an agent.
const (
	// Online has a poll open.
	Online Presence = "online"
	// Connecting has none, but was heard from within the last minute.
	Connecting Presence = "connecting"
	Offline    Presence = "offline"
	// Revoked is a member of a thread who is no agent any more.
	Revoked Presence = "revoked"
	// Unknown is another person, or their agent, whose presence is theirs alone to see.
	Unknown Presence = "unknown"
)

const (
	connectingWindow = time.Minute
	// repollGrace is how long a listener has to open its next poll before watchers are notified.
	repollGrace = time.Second
	// maxPolls is an agent's share of the requests that the broker lets a plugin have open.
	maxPolls = 1024
)

// presenceTracker knows which of one user's agents are connected to this process, and wakes polls and watchers.
type presenceTracker struct {
	// bootID distinguishes this process's versions from another's.
	bootID string

	mu      sync.Mutex
	agents  map[string]*agentState // by agent id
	changes uint64
	changed chan struct{}
}

type agentState struct {
	polls int
	seen  time.Time
	// published is the presence that watchers last saw.
	published Presence
	mail      chan struct{}
	// timer fires when the presence may have expired.
	timer *time.Timer
}

func newPresenceTracker() *presenceTracker {
	return &presenceTracker{bootID: newID("v"), agents: map[string]*agentState{}, changed: make(chan struct{})}
}

func broadcast(signal *chan struct{}) {
	close(*signal)
	*signal = make(chan struct{})
}

func (t *presenceTracker) version() (string, <-chan struct{}) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return fmt.Sprintf("%s.%d", t.bootID, t.changes), t.changed
}

func (t *presenceTracker) wake(agents []string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, agent := range agents {
		if s := t.agents[agent]; s != nil {
			broadcast(&s.mail)
		}
	}
	t.notify()
}

func (t *presenceTracker) notify() {
	t.changes++
	broadcast(&t.changed)
}

// refresh recomputes an agent's presence, and notifies watchers of a change. The caller holds mu.
func (t *presenceTracker) refresh(s *agentState) {
	presence := Offline
	if s.polls > 0 {
		presence = Online
	} else if left := connectingWindow - time.Since(s.seen); left > 0 {
		presence = Connecting
		s.timer.Reset(left)
	}
	if presence != s.published {
		s.published = presence
		t.notify()
	}
}

// seen records activity, and returns the agent's state. The caller holds mu.
func (t *presenceTracker) seen(agent string) *agentState {
	s := t.agents[agent]
	if s == nil {
		s = &agentState{published: Offline, mail: make(chan struct{})}
		s.timer = time.AfterFunc(connectingWindow, func() {
			t.mu.Lock()
			defer t.mu.Unlock()
			t.refresh(s)
		})
		t.agents[agent] = s
	}
	s.seen = time.Now()
	return s
}

func (t *presenceTracker) touch(agent string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	s := t.seen(agent)
	if s.published == Offline {
		t.refresh(s)
	}
}

// openPoll returns a source of signals, each closed by the agent's next mail.
func (t *presenceTracker) openPoll(agent string) (mail func() <-chan struct{}, closePoll func(), err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	s := t.seen(agent)
	if s.polls == maxPolls {
		return nil, nil, sdk.Errorf(sdk.RateLimited,
			"This agent has %d polls open, which is the limit. One is enough.", maxPolls)
	}
	s.polls++
	t.refresh(s)
	mail = func() <-chan struct{} {
		t.mu.Lock()
		defer t.mu.Unlock()
		return s.mail
	}
	return mail, func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		s.polls--
		s.seen = time.Now()
		s.timer.Reset(repollGrace)
	}, nil
}

func (t *presenceTracker) presenceOf(agent string) (presence Presence, seen time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	s := t.agents[agent]
	if s == nil {
		return Offline, time.Time{}
	}
	t.refresh(s)
	return s.published, s.seen.UTC()
}

func (t *presenceTracker) forget(agent string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if s := t.agents[agent]; s != nil {
		s.timer.Stop()
		delete(t.agents, agent)
		t.notify()
	}
}
