package recall

import (
	"maps"
	"sync"
	"time"
)

// A node writes at once after the read of an edit, and gives each request 30 s.
const readingLife, maxReadings = time.Minute, 4096

// readings remembers which revision a node has just read. A node edits by reading a whole
// file and writing it back with no revision, which would undo a change made in between.
type readings struct {
	mu     sync.Mutex
	recent map[readingKey]reading
}

type readingKey struct{ node, path string }

type reading struct {
	revision int
	at       time.Time
}

func (r reading) expired() bool { return time.Since(r.at) > readingLife }

// note drops a new reading if there is no room. That write is then not checked.
func (r *readings) note(key readingKey, revision int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if delete(r.recent, key); len(r.recent) >= maxReadings {
		maps.DeleteFunc(r.recent, func(_ readingKey, old reading) bool { return old.expired() })
	}
	if len(r.recent) < maxReadings {
		r.recent[key] = reading{revision, time.Now()}
	}
}

// revision is nil if the node has not just read the document.
func (r *readings) revision(key readingKey) *int {
	r.mu.Lock()
	defer r.mu.Unlock()
	if last, ok := r.recent[key]; ok && !last.expired() {
		return &last.revision
	}
	return nil
}

func (r *readings) forget(key readingKey) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.recent, key)
}
