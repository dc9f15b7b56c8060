package mcpserver

import (
	"context"
	"crypto/rand"
	"sync"

	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/fault"
)

const maxStreams = 256 // of one credential

// streams are the open responses that carry notifications.
type streams struct {
	mu       sync.Mutex
	byKey    map[string]*stream
	byCaller map[string]int
	stopped  bool
}

type stream struct {
	*toolset.Watch
	end context.CancelFunc
}

func newStreams() *streams { return &streams{byKey: map[string]*stream{}, byCaller: map[string]int{}} }

// open starts a watch, in place of any other under the same key. An empty key is no other's.
func (s *streams) open(
	ctx context.Context, callerID, key string, watch func(context.Context) *toolset.Watch,
) (_ *toolset.Watch, closeIt func(), err error) {
	if key == "" {
		key = rand.Text()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.stopped {
		return nil, nil, fault.New(fault.Unavailable, "The broker is stopping. Try again shortly.")
	}
	if earlier := s.byKey[key]; earlier != nil {
		earlier.end()
	}
	if s.byCaller[callerID] >= maxStreams {
		return nil, nil, fault.New(fault.RateLimited,
			"This credential has %d streams open, which is the limit.", maxStreams)
	}
	ctx, end := context.WithCancel(ctx)
	opened := &stream{watch(ctx), end}
	s.byKey[key] = opened
	s.byCaller[callerID]++
	return opened.Watch, func() {
		end()
		opened.Close()
		s.mu.Lock()
		defer s.mu.Unlock()
		s.byCaller[callerID]--
		if s.byCaller[callerID] == 0 {
			delete(s.byCaller, callerID)
		}
		if s.byKey[key] == opened {
			delete(s.byKey, key)
		}
	}, nil
}

func (s *streams) find(key string) *stream {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.byKey[key]
}

// EndStreams ends the responses that never end by themselves, so that they do not hold up a stop.
func (g *Server) EndStreams() {
	g.streams.mu.Lock()
	defer g.streams.mu.Unlock()
	g.streams.stopped = true
	for _, open := range g.streams.byKey {
		open.end()
	}
}
