package badger

import (
	"context"
	"slices"
	"strings"
	"sync"
)

// maxBacklog is how many commits a watcher may fall behind.
const maxBacklog = 256

// feed tells watchers of commits.
type feed struct {
	mu sync.Mutex
	// watchers is nil once the store is closed.
	watchers map[chan []string]watcher
}

type watcher struct {
	prefix      string
	stopWaiting func() bool // for the watcher's context
}

func (f *feed) Watch(ctx context.Context, prefix string) <-chan []string {
	changes := make(chan []string, maxBacklog)
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.watchers == nil {
		close(changes)
		return changes
	}
	f.watchers[changes] = watcher{prefix, context.AfterFunc(ctx, func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.drop(changes)
	})}
	return changes
}

func (f *feed) publish(keys []string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for changes, w := range f.watchers {
		unwanted := func(key string) bool { return !strings.HasPrefix(key, w.prefix) }
		wanted := slices.DeleteFunc(slices.Clone(keys), unwanted)
		if len(wanted) == 0 {
			continue
		}
		select {
		case changes <- wanted:
		default:
			f.drop(changes)
		}
	}
}

// drop needs f.mu.
func (f *feed) drop(changes chan []string) {
	if w, open := f.watchers[changes]; open {
		w.stopWaiting()
		delete(f.watchers, changes)
		close(changes)
	}
}

func (f *feed) endWatches() {
	f.mu.Lock()
	defer f.mu.Unlock()
	for changes := range f.watchers {
		f.drop(changes)
	}
	f.watchers = nil
}
