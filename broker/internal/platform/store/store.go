// Package store defines the broker's durable state: keys and values in transactions. Packages badger and postgres
// implement it, and package storetest holds the contract that both must pass.
package store

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/platform/keyring"
	"github.com/nexusd/nexusd/internal/fault"
)

// ErrNotFound reports a key that has no value.
var ErrNotFound = errors.New("no such key")

// ErrStale refuses a write under a Follower's prefixes, because another process has changed a key there that the
// Follower has yet to apply.
var ErrStale = fault.New(
	fault.Conflict,
	"Another broker changed the same data just now. Nothing was written; try again.",
)

// TransientPrefix begins the keys that describe running processes, or last only minutes. Dump leaves them out.
const TransientPrefix = "~"

// MaxKey is the longest key that every store takes, in bytes. PostgreSQL's index allows little more.
const MaxKey = 2600

// AfterAll sorts after every key.
var AfterAll = strings.Repeat("\xff", MaxKey+1)

// Follower keeps a cache in step with the keys under its prefixes. Its functions run one at a time, and may read the
// store but not write it.
type Follower struct {
	Prefixes []string
	// Load fills the cache. It may be nil.
	Load func(Tx) error
	// Apply gets the keys that other processes have set or deleted, in byte order, and a snapshot that has those
	// changes. All Followers get the same snapshot, in the order of their Follow. Apply may get a change again, and one
	// that Load has seen. After an error it is tried again, and the broker counts as cut off until it succeeds.
	Apply func(tx Tx, keys []string) error
	// Unguarded spares writes under the prefixes ErrStale. It is for those that decide from what their Tx reads, not
	// from the cache. Apply's snapshot may then be older than this process's own last write.
	Unguarded bool
}

// Store is a transactional key-value store. Keys sort as bytes.
type Store interface {
	// View runs read on a snapshot. read may call Update, but not View: views share a few connections.
	View(ctx context.Context, read func(Tx) error) error
	// Update returns once the change is on disk. ctx can stop it only before the commit begins, so a cancelled Update
	// has written nothing. It may call change again after a conflict, so change must have no effect outside its Tx,
	// nor call Update. On a nearly full disk it fails with fault.DiskFull, unless it only deletes or amends.
	// A database that stays out of reach gives fault.Unavailable, and only then may the change have been written.
	Update(ctx context.Context, change func(Tx) error) error
	// Dump visits every record of a snapshot, while writes go on. It calls taken once it has the snapshot.
	Dump(ctx context.Context, taken func() error, visit func(key string, value []byte) error) error
	// Follow loads a cache, and from then on tells it what other processes change.
	Follow(Follower) error
	// Change runs change, which decides from a Follower's cache, writes, and then updates the cache. If it fails with
	// ErrStale, Change brings the caches up to date and runs it again, so it must have no effect before its write.
	// When Change returns, the other brokers that answer have applied the write. The caller must hold no lock that a
	// Follower takes: change takes it.
	Change(change func() error) error
	// Keyring returns the keys that belong to this data.
	Keyring() keyring.Keyring
	Close() error
}

// Tx is one transaction.
type Tx interface {
	// Get returns a copy of the value, or ErrNotFound.
	Get(key string) ([]byte, error)
	// Prefetch says that Get will be asked for these keys, which a store may then read together.
	Prefetch(keys []string)
	Set(key string, value []byte) error
	Delete(key string) error
	// Scan visits the records whose keys start with prefix, in order, while visit returns true.
	// It starts past after, unless that is empty.
	Scan(prefix, after string, order Order, visit func(key string, value []byte) (more bool, err error)) error
	// ScanKeys is Scan without the cost of reading values.
	ScanKeys(prefix, after string, order Order, visit func(key string) (more bool, err error)) error
	// Raise lets the transaction add data to a nearly full disk.
	Raise(Priority)
	// Cap limits the priority that the transaction would have.
	Cap(Priority)
	// Attach is Set for a new key that only describes the transaction, and holds no secret. It is not counted as added
	// data.
	Attach(key string, value []byte) error
}

// Order is the direction of a Scan.
type Order bool

// The orders.
const (
	Ascending  Order = false
	Descending Order = true
)

// Priority says how much of a nearly full disk's reserve a transaction may use.
type Priority int

const (
	// Ordinary writes use none.
	Ordinary Priority = iota
	// Routine writes keep the broker at work, and may use half.
	Routine
	// Vital writes let the owner shut someone out or free space, and may use all.
	Vital
)

// Updater commits a change, perhaps with writes of its own, such as an audit record. It takes no context: these
// changes must happen, and be mirrored in memory, even if the client that caused them has left.
type Updater func(change func(Tx) error) error

// Detached returns the Updater that adds no writes.
func Detached(s Store) Updater {
	return func(change func(Tx) error) error { return s.Update(context.Background(), change) }
}

// SetJSON writes value as JSON.
func SetJSON(tx Tx, key string, value any) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return tx.Set(key, data)
}

// GetJSON reads a value that SetJSON wrote.
func GetJSON[T any](tx Tx, key string) (value T, err error) {
	data, err := tx.Get(key)
	if err != nil {
		return value, err
	}
	return decode[T](key, data)
}

// EachJSON visits every value whose key starts with prefix.
func EachJSON[T any](tx Tx, prefix string, visit func(key string, value T) error) error {
	return tx.Scan(prefix, "", Ascending, func(key string, data []byte) (bool, error) {
		value, err := decode[T](key, data)
		if err != nil {
			return false, err
		}
		return true, visit(key, value)
	})
}

// ReadJSON is GetJSON in a transaction of its own.
func ReadJSON[T any](ctx context.Context, s Store, key string) (value T, err error) {
	err = s.View(ctx, func(tx Tx) error {
		value, err = GetJSON[T](tx, key)
		return err
	})
	return value, err
}

// ReadAllJSON returns, by key, every value whose key starts with prefix.
func ReadAllJSON[T any](ctx context.Context, s Store, prefix string) (map[string]T, error) {
	all := map[string]T{}
	return all, s.View(ctx, func(tx Tx) error {
		return EachJSON(tx, prefix, func(key string, value T) error {
			all[key] = value
			return nil
		})
	})
}

func decode[T any](key string, data []byte) (value T, err error) {
	if err := json.Unmarshal(data, &value); err != nil {
		return value, fmt.Errorf("the record %s is damaged: %w", key, err)
	}
	return value, nil
}
