package mcpserver

import (
	"context"
	"sync"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/fair"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

const maxStreams = 256 // of one credential

// streams are the open responses that carry notifications.
type streams struct {
	mu      sync.Mutex
	byKey   map[string]*toolset.Watch
	usage   fair.Usage
	stopped bool
}

// openStream starts a watch, which replaces any other under the same key.
// listed is the digest of the tool list that the client knows.
func (s *Server) openStream(
	ctx context.Context, caller *authn.Principal, key string, listed uint64, notify wire.Notify,
) (_ *toolset.Watch, closeStream func(), err error) {
	all := s.streams
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.stopped {
		return nil, nil, fault.New(fault.Unavailable, "The broker is stopping. Try again shortly.")
	}
	if earlier := all.byKey[key]; earlier != nil {
		earlier.End()
	}
	if all.usage.Held(caller.ID) >= maxStreams {
		return nil, nil, fault.New(fault.RateLimited,
			"This credential has %d streams open, which is the limit.", maxStreams)
	}
	opened := s.tools(caller).Watch(ctx, s.endpoint, listed, notify)
	all.byKey[key] = opened
	all.usage.Add(caller.ID, 1)
	return opened, func() {
		opened.Close()
		all.mu.Lock()
		defer all.mu.Unlock()
		all.usage.Release(caller.ID, 1)
		if all.byKey[key] == opened {
			delete(all.byKey, key)
		}
	}, nil
}

func (s *streams) find(key string) *toolset.Watch {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.byKey[key]
}

// EndStreams ends the responses that never end by themselves, so that they do not hold up a stop.
func (s *Server) EndStreams() {
	s.streams.mu.Lock()
	defer s.streams.mu.Unlock()
	s.streams.stopped = true
	for _, open := range s.streams.byKey {
		open.End()
	}
}

var errTooManyOpen = fault.New(fault.RateLimited,
	"This credential has too many requests open. Nothing was run; try again when some have been answered.")

// openMessages counts those that have not been answered. Small ones reserve no memory, so this is their only bound.
type openMessages struct {
	limit int64

	mu    sync.Mutex
	usage fair.Usage
}

func (o *openMessages) take(credential string, count int) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.usage.Take(o.limit, credential, int64(count))
}

func (o *openMessages) release(credential string, count int) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.usage.Release(credential, int64(count))
}
