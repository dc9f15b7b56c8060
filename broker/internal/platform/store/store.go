// Package store keeps the broker's durable state: keys and values in
// transactions, and the secret from which its signing keys derive.
package store

import (
	"encoding/json"
	"errors"
	"fmt"
)

// ErrNotFound reports a key that has no value.
var ErrNotFound = errors.New("no such key")

// Store is a transactional key-value store.
type Store interface {
	View(read func(Tx) error) error
	// Update returns once the change is on disk. It may call change again after
	// a conflict, so change must have no effect outside its Tx, nor call Update. On a nearly full
	// disk it fails with fault.DiskFull, unless it only deletes or amends.
	Update(change func(Tx) error) error
	// Dump visits every record as it was at one moment, while writes go on. It calls fixed once that moment has passed.
	Dump(fixed func() error, visit func(key string, value []byte) error) error
	// Key returns this broker's secret key for purpose. It never changes.
	Key(purpose string) []byte
	// SealingKey returns what every Key derives from. Only a backup needs it.
	SealingKey() string
	Close() error
}

// Updater is Store.Update, or a function that adds writes of its own to the same transaction.
type Updater func(change func(Tx) error) error

// Tx is one transaction.
type Tx interface {
	// Get returns a copy of the value, or ErrNotFound.
	Get(key string) ([]byte, error)
	Set(key string, value []byte) error
	Delete(key string) error
	// Raise lets the transaction add data to a nearly full disk.
	Raise(Priority)
	// Cap keeps the transaction from more of a nearly full disk than this.
	Cap(Priority)
	// Attach is Set for a new key that only describes the transaction. It does not count as added data.
	Attach(key string, value []byte) error
	// Scan visits the keys that start with prefix, in order, while visit returns true.
	// It starts past after, unless that is empty.
	Scan(prefix, after string, order Order, visit func(key string) (more bool, err error)) error
}

// Order is the direction of a Scan.
type Order bool

// The orders.
const (
	Ascending  Order = false
	Descending Order = true
)

// GetJSON reads a value that SetJSON wrote.
func GetJSON[T any](tx Tx, key string) (T, error) {
	var value T
	data, err := tx.Get(key)
	if err != nil {
		return value, err
	}
	if err := json.Unmarshal(data, &value); err != nil {
		return value, fmt.Errorf("the record %s is damaged: %w", key, err)
	}
	return value, nil
}

// SetJSON writes value as JSON.
func SetJSON(tx Tx, key string, value any) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return tx.Set(key, data)
}

// EachJSON visits every value whose key starts with prefix.
func EachJSON[T any](tx Tx, prefix string, visit func(key string, value T) error) error {
	return tx.Scan(prefix, "", Ascending, func(key string) (bool, error) {
		value, err := GetJSON[T](tx, key)
		if err != nil {
			return false, err
		}
		return true, visit(key, value)
	})
}
