// Package audit records who did what. It never holds arguments, results or secrets.
package audit

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/agentlink/fault"
	"github.com/nexusd/nexusd/broker/internal/store"
)

// Retention bounds the log. The oldest records go first.
type Retention struct {
	Age   time.Duration
	Bytes int64
}

const (
	prefix     = "audit/"
	flushAfter = 250 * time.Millisecond
	// At maxQueued records, Add writes them itself, which slows the callers.
	maxQueued  = 16_384
	retryAfter = 10 * time.Second
	pruneEvery = time.Hour
	pruneStep  = 1_000

	typicalRecord = 256 // bytes
)

// Log writes records in batches: one key holds many, a line of JSON each.
type Log struct {
	store     store.Store
	log       zerolog.Logger
	retention Retention

	running running

	mu     sync.Mutex
	queued []Record
	timer  *time.Timer

	writing sync.Mutex // guards what follows, and orders the batches
	spare   []Record
	lastKey int64
	bytes   int64
	closed  bool
	// observers have seen the first observed of the queued records, which a failed write put back.
	observers []func(*Record)
	observed  int
}

// A batch's key holds its time and size, so retention reads no value.
func batchKey(at int64, size int) string { return fmt.Sprintf("%s%020d/%d", prefix, at, size) }

func parseKey(key string) (at, size int64) {
	first, second, _ := strings.Cut(strings.TrimPrefix(key, prefix), "/")
	at, _ = strconv.ParseInt(first, 10, 64)
	size, _ = strconv.ParseInt(second, 10, 64)
	return at, size
}

// Open returns the log that is kept in s.
func Open(s store.Store, retention Retention, log zerolog.Logger) (*Log, error) {
	l := &Log{store: s, log: log, retention: retention}
	err := s.View(func(tx store.Tx) error {
		return tx.Scan(prefix, "", store.Ascending, func(key string) (bool, error) {
			at, size := parseKey(key)
			l.lastKey, l.bytes = at, l.bytes+size
			return true, nil
		})
	})
	if err != nil {
		return nil, err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.timer = time.AfterFunc(flushAfter, l.flush)
	return l, nil
}

// Observe has each record shown to observer once, when it is due to be written, which keeps
// counting off the path of a call. observer must be quick, and must not keep the record.
func (l *Log) Observe(observer func(*Record)) {
	l.writing.Lock()
	defer l.writing.Unlock()
	l.observers = append(l.observers, observer)
}

// Add queues a record, which reaches the disk within a quarter of a second.
func (l *Log) Add(record Record) {
	l.mu.Lock()
	l.queued = append(l.queued, record)
	count := len(l.queued)
	if count == 1 {
		l.timer.Reset(flushAfter)
	}
	l.mu.Unlock()
	if count >= maxQueued {
		l.flush()
	}
}

// AddNow returns once the record of a change is on disk.
// After a failure, which is logged, it stays queued.
func (l *Log) AddNow(record Record) error {
	record.Time, record.Outcome = time.Now(), cmp.Or(record.Outcome, OK)
	return l.flushWith(store.Vital, record)
}

func (l *Log) flush() { _ = l.flushWith(store.Routine) }

func (l *Log) flushWith(priority store.Priority, records ...Record) error {
	l.writing.Lock()
	defer l.writing.Unlock()
	l.mu.Lock()
	l.queued = append(l.queued, records...)
	batch := l.queued
	l.queued, l.spare = l.spare[:0], batch
	if !l.closed {
		l.timer.Reset(pruneEvery)
	}
	l.mu.Unlock()
	if l.closed {
		return errors.New("the audit log is closed")
	}
	for _, observer := range l.observers {
		for i := l.observed; i < len(batch); i++ {
			observer(&batch[i])
		}
	}
	l.observed = 0
	unwritten := l.write(batch, priority)
	if err := errors.Join(unwritten, l.prune()); err != nil {
		l.log.Error().Err(err).Int("records", len(batch)).Msg("cannot write the audit log")
	}
	if unwritten != nil {
		l.requeue(batch)
		if fault.Is(unwritten, fault.DiskFull) {
			return fault.New(fault.DiskFull, "The broker's disk is too full for the audit log, so this request is not confirmed. A change may have been made. Free some space there.")
		}
		return fault.New(fault.Unavailable, "The audit log cannot be written, so this request is not confirmed. A change may have been made; the broker's log has the cause.")
	}
	return nil
}

// requeue keeps the newest records for another try, and leaves room for callers.
func (l *Log) requeue(batch []Record) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.observed = min(len(batch), maxQueued/2)
	l.queued = slices.Concat(batch[len(batch)-l.observed:], l.queued)
	l.timer.Reset(retryAfter)
}

func (l *Log) write(batch []Record, priority store.Priority) error {
	if len(batch) == 0 {
		return nil
	}
	lines := make([]byte, 0, len(batch)*typicalRecord)
	for i := range batch {
		lines = batch[i].appendLine(lines)
	}
	l.lastKey = max(l.lastKey+1, time.Now().UnixNano())
	err := l.store.Update(func(tx store.Tx) error {
		tx.Raise(priority)
		return tx.Set(batchKey(l.lastKey, len(lines)), lines)
	})
	if err == nil {
		l.bytes += int64(len(lines))
	}
	return err
}

func (l *Log) prune() error {
	for {
		oldest := time.Now().Add(-l.retention.Age).UnixNano()
		var freed, count int64
		err := l.store.Update(func(tx store.Tx) error {
			freed, count = 0, 0
			return tx.Scan(prefix, "", store.Ascending, func(key string) (bool, error) {
				at, size := parseKey(key)
				if at >= oldest && l.bytes-freed <= l.retention.Bytes {
					return false, nil
				}
				freed, count = freed+size, count+1
				return count < pruneStep, tx.Delete(key)
			})
		})
		if err != nil {
			return err
		}
		if l.bytes -= freed; count < pruneStep {
			return nil
		}
	}
}

// Close writes what is queued. Later records are dropped.
func (l *Log) Close() {
	l.flush()
	l.writing.Lock()
	defer l.writing.Unlock()
	l.closed = true
	l.timer.Stop()
}
