//go:build linux

package stack

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"sync"
	"time"
)

// linkLog reads a broker's log for the links that it makes. It times the lines
// as they arrive, because their own stamps are whole seconds.
type linkLog struct {
	mu       sync.Mutex
	partial  []byte
	times    []time.Time
	nodes    map[string]bool
	lastNode time.Time
}

func (l *linkLog) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	now := time.Now()
	l.partial = append(l.partial, p...)
	whole := bytes.LastIndexByte(l.partial, '\n') + 1
	for line := range bytes.Lines(l.partial[:whole]) {
		var entry struct{ Message, Node string }
		if json.Unmarshal(line, &entry) != nil || entry.Message != "node linked" {
			continue
		}
		l.times = append(l.times, now)
		if !l.nodes[entry.Node] {
			l.nodes[entry.Node] = true
			l.lastNode = now
		}
	}
	l.partial = l.partial[whole:]
	return len(p), nil
}

// nodesLinked returns how many different nodes have linked, and when the last of them first did.
func (l *linkLog) nodesLinked() (int, time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.nodes), l.lastNode
}

// peak returns the most links within any window of the given length.
func (l *linkLog) peak(window time.Duration) (most int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	first := 0
	for last, at := range l.times {
		for at.Sub(l.times[first]) >= window {
			first++
		}
		most = max(most, last-first+1)
	}
	return most
}

// forget starts counting again.
func (l *linkLog) forget() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.times, l.nodes, l.lastNode = nil, map[string]bool{}, time.Time{}
}

// TimeLinks returns the time from the start of cause until so many nodes have linked, by the log.
func (b *Broker) TimeLinks(ctx context.Context, count int, cause func() error) (time.Duration, error) {
	return b.Env.timeLinks(ctx, []*Broker{b}, count, cause)
}

func (e *Env) timeLinks(ctx context.Context, brokers []*Broker, count int, cause func() error) (time.Duration, error) {
	for _, broker := range brokers {
		broker.links.forget()
	}
	start := time.Now()
	if err := cause(); err != nil {
		return 0, err
	}
	var took time.Duration
	err := e.Await(ctx, "the nodes to link", fleetTimeout, func() error {
		total := 0
		for _, broker := range brokers {
			linked, last := broker.links.nodesLinked()
			total, took = total+linked, max(took, last.Sub(start))
		}
		if total < count {
			return fmt.Errorf("%d of %d have", total, count)
		}
		return nil
	})
	return took, err
}
