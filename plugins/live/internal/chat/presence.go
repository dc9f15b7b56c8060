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
)

const (
	connectingFor = time.Minute
	// renewal is how long a listener has to open its next poll before watchers are told.
	renewal = time.Second
	// maxPolls is an agent's share of the requests that the broker lets a plugin have open.
	maxPolls = 1024
)

// board knows who is present in this process, and wakes those who wait.
type board struct {
	// life tells this process's versions from another's.
	life string

	mu      sync.Mutex
	seats   map[string]*seat // by agent id
	changes uint64
	changed chan struct{}
}

type seat struct {
	polls int
	seen  time.Time
	// told is the presence that watchers know.
	told Presence
	mail chan struct{}
	// review runs when the presence may have changed by time alone.
	review *time.Timer
}

func newBoard() *board {
	return &board{life: newID("v"), seats: map[string]*seat{}, changed: make(chan struct{})}
}

func flash(signal *chan struct{}) {
	close(*signal)
	*signal = make(chan struct{})
}

func (b *board) version() (string, <-chan struct{}) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return fmt.Sprintf("%s.%d", b.life, b.changes), b.changed
}

func (b *board) wake(agents []string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, agent := range agents {
		if s := b.seats[agent]; s != nil {
			flash(&s.mail)
		}
	}
	b.tell()
}

func (b *board) tell() {
	b.changes++
	flash(&b.changed)
}

// settle brings watchers up to date. It needs the lock.
func (b *board) settle(s *seat) {
	presence := Offline
	if s.polls > 0 {
		presence = Online
	} else if left := connectingFor - time.Since(s.seen); left > 0 {
		presence = Connecting
		s.review.Reset(left)
	}
	if presence != s.told {
		s.told = presence
		b.tell()
	}
}

// seen returns the agent's seat. It needs the lock.
func (b *board) seen(agent string) *seat {
	s := b.seats[agent]
	if s == nil {
		s = &seat{told: Offline, mail: make(chan struct{})}
		s.review = time.AfterFunc(connectingFor, func() {
			b.mu.Lock()
			defer b.mu.Unlock()
			b.settle(s)
		})
		b.seats[agent] = s
	}
	s.seen = time.Now()
	return s
}

func (b *board) heardFrom(agent string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if s := b.seen(agent); s.told == Offline {
		b.settle(s)
	}
}

// openPoll returns a source of signals, each closed by the agent's next mail.
func (b *board) openPoll(agent string) (mail func() <-chan struct{}, closePoll func(), err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	s := b.seen(agent)
	if s.polls == maxPolls {
		return nil, nil, sdk.Errorf(sdk.RateLimited,
			"This agent has %d polls open, which is the limit. One is enough.", maxPolls)
	}
	s.polls++
	b.settle(s)
	mail = func() <-chan struct{} {
		b.mu.Lock()
		defer b.mu.Unlock()
		return s.mail
	}
	return mail, func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		s.polls, s.seen = s.polls-1, time.Now()
		s.review.Reset(renewal)
	}, nil
}

func (b *board) presenceOf(agent string) (presence Presence, seen time.Time) {
	b.mu.Lock()
	defer b.mu.Unlock()
	s := b.seats[agent]
	if s == nil {
		return Offline, time.Time{}
	}
	b.settle(s)
	return s.told, s.seen.UTC()
}

func (b *board) forget(agent string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if s := b.seats[agent]; s != nil {
		s.review.Stop()
		delete(b.seats, agent)
		b.tell()
	}
}
