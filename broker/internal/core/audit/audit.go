// Package audit records who did what. It never holds arguments, results or secrets.
package audit

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/fair"
	"github.com/nexusd/nexusd/internal/fault"
)

const (
	flushDelay = 250 * time.Millisecond
	// At maxQueued records, Add writes them itself, which slows the callers. In a cluster it never does.
	maxQueued = 16_384
	// maxUnwritten is the fair limit on records that wait after a failed write. It leaves half of the queue to callers.
	maxUnwritten = maxQueued / 4
	retryDelay   = 10 * time.Second
)

var errClosed = errors.New("the audit log is closed")

// Outcomes other than a fault's code.
const (
	OK = "ok"
	// ToolError is a call that the tool itself answered with a failure.
	ToolError = "tool_error"
	// InputRequired is a call that ended with a question to its client.
	InputRequired = "input_required"
	// Running is a call, a download or a change on a node that has not ended yet. Another record follows when it does.
	Running = "running"
	// Received is a request to a plugin's route, which is recorded before the plugin gets it.
	Received = "received"

	// A guard has changed a call or its result, has asked the owner, or has failed where the owner lets calls go on.
	Changed          = "changed"
	ApprovalRequired = "approval_required"
	Skipped          = "skipped"
)

// Record is one entry of the log.
type Record struct {
	Time  time.Time `json:"time"`
	Who   string    `json:"who"`
	WhoID string    `json:"who_id,omitzero"`
	// User is the person for whom the credential acted.
	User   string `json:"user,omitzero"`
	UserID string `json:"user_id,omitzero"`
	// MadeBy is the id of who made the credential for that person, and so may be the one who used it.
	MadeBy string `json:"made_by,omitzero"`
	Action string `json:"action"`
	Tool   string `json:"tool,omitzero"`
	Node   string `json:"node,omitzero"`
	NodeID string `json:"node_id,omitzero"`
	// Subject is what a management change was made to, if that is not a node, or the server whose endpoint was used.
	Subject string `json:"subject,omitzero"`
	// Via is the plugin or fleet tool that made a call on the caller's behalf.
	Via          string  `json:"via,omitzero"`
	Outcome      string  `json:"outcome"`
	DurationMS   float64 `json:"duration_ms,omitzero"`
	RequestBytes int64   `json:"request_bytes,omitzero"`
	ResultBytes  int64   `json:"result_bytes,omitzero"`
	// Private marks a Subject, and PrivateWho a Who, that is the private data of the record's user.
	Private    bool `json:"private,omitzero"`
	PrivateWho bool `json:"private_who,omitzero"`
	// Share is the id of a user who is no admin. Their records take two shares of the log, one for management and one
	// for the rest, so that neither many credentials nor many changes let them push out the records of others.
	Share string `json:"-"`
	// Listed is the tool of /mcp that an allowed call reached, by whatever name. Only observers see it.
	Listed ToolKey `json:"-"`
}

// ToolKey identifies a tool of /mcp across renames: a node's by its listing, and a central one by its name.
type ToolKey struct {
	Listing uint64
	Central string
}

// Failed reports whether the outcome is a failure.
func (r *Record) Failed() bool {
	return !slices.Contains([]string{OK, InputRequired, Running, Received, Changed, ApprovalRequired}, r.Outcome)
}

// Ended is when the outcome was known. The log is in that order, give or take a second.
func (r *Record) Ended() time.Time {
	return r.Time.Add(time.Duration(r.DurationMS * float64(time.Millisecond)))
}

// Finish fills in the duration since r.Time, and the outcome that err stands for.
func (r *Record) Finish(err error) {
	r.DurationMS = float64(time.Since(r.Time).Microseconds()) / 1000
	r.Outcome = OK
	if err != nil {
		r.Outcome = string(fault.CodeOf(err))
	}
}

// Log is the audit log. Management records have a retention of their own, and credentials share another.
type Log struct {
	store   store.Store
	cluster *cluster.Cluster
	dataDir string
	log     zerolog.Logger

	running running

	stopPruning context.CancelFunc
	pruning     sync.WaitGroup

	mu     sync.Mutex
	queued []entry
	timer  *time.Timer
	// In a cluster, taken records are being written, overflow counts those past maxWaiting, and dropped had no room.
	taken, dropped int
	overflow       fair.Usage

	writing sync.Mutex // guards what follows, and orders the batches
	spare   []entry
	lastKey int64
	usage   usage // counts nothing in a cluster
	doubt   doubt
	guest   bool
	closed  bool
	// observers have seen the first observed of the queued records, which a failed write put back.
	observers []func(*Record)
	observed  int
}

// Open returns the log that is kept in s.
func Open(s store.Store, retention Retention, log zerolog.Logger) (*Log, error) {
	return Join(s, nil, "", retention, log)
}

// OpenAsGuest is Open for a command that adds a record to a store on which a cluster's brokers may be running.
func OpenAsGuest(s store.Store, retention Retention) (*Log, error) {
	l, err := Open(s, retention, zerolog.Nop())
	if err == nil {
		l.writing.Lock()
		defer l.writing.Unlock()
		l.guest = true
	}
	return l, err
}

// Join is Open for a broker that may be one of several.
func Join(s store.Store, c *cluster.Cluster, dataDir string, retention Retention, log zerolog.Logger) (*Log, error) {
	l := &Log{store: s, cluster: c, dataDir: dataDir, log: log, usage: newUsage(retention)}
	l.running.work = map[*Work]bool{}
	if c == nil {
		if err := l.usage.countUntil(context.Background(), s, math.MaxInt64); err != nil {
			return nil, err
		}
		l.lastKey = l.usage.until
	}
	l.mu.Lock()
	l.timer = time.AfterFunc(flushDelay, l.flush)
	l.mu.Unlock()
	if c != nil {
		if err := l.join(); err != nil {
			return nil, err
		}
	}
	return l, nil
}

// Observe has each record shown to observer once, when it is due to be written, which keeps
// counting off the path of a call. observer must be quick, and must not keep the record.
func (l *Log) Observe(observer func(*Record)) {
	l.writing.Lock()
	defer l.writing.Unlock()
	l.observers = append(l.observers, observer)
}

// Add queues a record of its credential's activity, which reaches the disk within a quarter of a second.
func (l *Log) Add(record Record) { l.enqueue(entry{Record: record}) }

// AddManagement records a management action that went ahead outside the store.
// If the record cannot be written at once, it stays queued.
func (l *Log) AddManagement(record Record) {
	e := newEntry(record, true)
	if l.commit(e, nil) != nil {
		l.enqueue(e)
	}
}

// Commit makes a management change and writes its record, in one transaction. With a nil change it writes the
// record alone, ahead of an action outside the store. change has the rules of Store.Update, and must not use the log.
// Nothing that a token, a node or an anonymous client can repeat at will belongs here.
func (l *Log) Commit(record Record, change func(store.Tx) error) error {
	return l.commit(newEntry(record, true), change)
}

// Updater returns Commit with this record, for code that saves both audited and other changes.
func (l *Log) Updater(record Record) store.Updater {
	return func(change func(store.Tx) error) error { return l.Commit(record, change) }
}

// CommitActivity is Commit for a record that counts against its credential's share of the log.
func (l *Log) CommitActivity(record Record, change func(store.Tx) error) error {
	if change == nil {
		change = capAtRoutine
	}
	return l.commit(newEntry(record, false), change)
}

// capAtRoutine leaves the rest of a nearly full disk to revocations.
func capAtRoutine(tx store.Tx) error {
	tx.Cap(store.Routine)
	return nil
}

func newEntry(record Record, management bool) entry {
	if record.Time.IsZero() {
		record.Time = time.Now()
	}
	record.Outcome = cmp.Or(record.Outcome, OK)
	return entry{record, management}
}

func (l *Log) enqueue(e entry) {
	l.mu.Lock()
	if l.cluster == nil || l.admit(&e) {
		l.queued = append(l.queued, e)
	}
	count := len(l.queued)
	if count == 1 {
		l.timer.Reset(flushDelay)
	}
	l.mu.Unlock()
	if count >= maxQueued && l.cluster == nil {
		l.flush()
	}
}

func (l *Log) commit(e entry, change func(store.Tx) error) error {
	l.writing.Lock()
	defer l.writing.Unlock()
	if l.closed {
		return errClosed
	}
	if err := l.cluster.Err(); err != nil { // or each change that has queued up would wait for the database in turn
		return err
	}
	l.writeQueued() // first, to keep the order
	defer l.prune()
	if _, err := l.write([]entry{e}, change); err != nil {
		return err
	}
	for _, observer := range l.observers {
		observer(&e.Record)
	}
	return nil
}

func (l *Log) flush() {
	l.writing.Lock()
	defer l.writing.Unlock()
	l.writeQueued()
	if !l.closed {
		l.prune()
	}
}

func (l *Log) writeQueued() {
	l.mu.Lock()
	entries := l.queued
	l.queued, l.spare = l.spare[:0], entries
	if l.closed {
		l.mu.Unlock()
		return
	}
	l.timer.Reset(pruneInterval)
	l.taken = len(entries)
	l.mu.Unlock()
	for _, observer := range l.observers {
		for i := l.observed; i < len(entries); i++ {
			observer(&entries[i].Record)
		}
	}
	l.observed = 0
	entries, err := l.skipWritten(entries)
	for len(entries) > 0 && err == nil {
		count := batchLength(entries)
		var key string
		if key, err = l.write(entries[:count], capAtRoutine); err == nil {
			entries = entries[count:]
		} else if l.cluster != nil && key != "" {
			l.doubt = doubt{key, count}
		}
	}
	if err != nil {
		l.log.Error().Err(err).Int("records", len(entries)).Msg("cannot write the audit log")
		l.requeue(entries)
		return
	}
	if cap(l.spare) > 2*maxQueued {
		l.spare = nil
	}
	l.mu.Lock()
	dropped := l.dropped
	l.taken, l.dropped, l.overflow = 0, 0, fair.Usage{}
	l.mu.Unlock()
	if dropped > 0 {
		l.log.Error().Int("records", dropped).Msg("audit records were dropped while the database was away")
	}
}

// requeue keeps records for another try.
func (l *Log) requeue(entries []entry) {
	delay := clusterInterval
	if l.cluster == nil {
		entries, delay = newestOfEach(entries), retryDelay
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.observed, l.taken = len(entries), 0
	l.queued = slices.Concat(entries, l.queued)
	l.timer.Reset(delay)
}

// newestOfEach returns each holder's share of maxUnwritten.
func newestOfEach(entries []entry) []entry {
	var kept []entry
	var usage fair.Usage
	for _, e := range slices.Backward(entries) {
		if usage.Take(maxUnwritten, e.holder(), 1) {
			kept = append(kept, e)
		}
	}
	slices.Reverse(kept)
	return kept
}

// write stores one batch, in change's transaction. No request's context can cancel it. It returns one of the keys that
// it last tried.
func (l *Log) write(entries []entry, change func(store.Tx) error) (key string, err error) {
	l.lastKey = max(l.lastKey+1, time.Now().UnixNano())
	chunks := encodeBatch(entries)
	err = l.store.Update(context.Background(), func(tx store.Tx) (err error) {
		if change != nil {
			err = change(tx)
		}
		if err == nil && (l.cluster != nil || l.guest) {
			l.lastKey, err = freeTime(tx, l.lastKey)
		}
		for c, lines := range chunks {
			if c.at = l.lastKey; err == nil {
				key = c.key()
				err = tx.Attach(key, lines)
			}
		}
		return err
	})
	if err == nil && l.cluster == nil {
		for c := range chunks {
			c.at = l.lastKey
			l.usage.add(c)
		}
	}
	return key, err
}

// Close writes what is queued. Later records are dropped.
func (l *Log) Close() {
	if l.cluster != nil {
		l.stopPruning()
		l.pruning.Wait()
	}
	l.writing.Lock()
	defer l.writing.Unlock()
	if l.closed {
		return
	}
	l.writeQueued()
	l.prune()
	l.closed = true
	l.timer.Stop()
	if l.cluster != nil {
		if err := l.keepLeftovers(); err != nil {
			l.log.Error().Err(err).Msg("audit records are lost: neither the database nor the data directory took them")
		}
	}
}
