package recall

import (
	"maps"
	"sync"
	"time"
)

// A node writes at once after the read of an edit, and gives each request 30 s.
// The bound is for each node, so that one that reads much leaves the others' edits protected.
const readingLife, maxReadings = time.Minute, 1024

// readings remembers which revision a node has just read. A node edits by reading a whole
// file and writing it back with no revision, which would undo a change made in between.
type readings struct {
	mu     sync.Mutex
	byNode map[string]map[string]reading // then by path
	swept  time.Time
}

type readingKey struct{ node, path string }

type reading struct {
	revision int
	at       time.Time
}

func (r reading) expired() bool { return time.Since(r.at) > readingLife }

// note drops the node's oldest reading if there is no room.
func (r *readings) note(key readingKey, revision int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.sweep()
	own := r.byNode[key.node]
	if own == nil {
		own = map[string]reading{}
		r.byNode[key.node] = own
	}
	own[key.path] = reading{revision, time.Now()}
	if len(own) <= maxReadings {
		return
	}
	oldest := key.path
	for path, other := range own {
		if other.at.Before(own[oldest].at) {
			oldest = path
		}
	}
	delete(own, oldest)
}

func (r *readings) sweep() {
	if time.Since(r.swept) < readingLife {
		return
	}
	r.swept = time.Now()
	maps.DeleteFunc(r.byNode, func(_ string, own map[string]reading) bool {
		maps.DeleteFunc(own, func(_ string, old reading) bool { return old.expired() })
		return len(own) == 0
	})
}

// revision is nil if the node has not just read the document.
func (r *readings) revision(key readingKey) *int {
	r.mu.Lock()
	defer r.mu.Unlock()
	if last, ok := r.byNode[key.node][key.path]; ok && !last.expired() {
		return &last.revision
	}
	return nil
}

func (r *readings) forget(key readingKey) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.byNode[key.node], key.path)
}
