package postgres

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
)

const (
	firstPage, largestPage = 32, 1024
	// A page has the values up to inlineValue bytes, so its size is bounded. The others are read one by one.
	inlineValue = 16 << 10
)

var errReadOnly = errors.New("a view cannot write")

// transaction implements store.Tx. It keeps its writes until the commit, which checks that its reads still hold.
type transaction struct {
	ctx    context.Context
	reader reader
	sealer sealer
	// broken is the first failure to read. It stays, so that a caller who overlooks it cannot commit.
	broken error
	// writes has nil for a deleted key. It is nil in a view.
	writes   map[string][]byte
	attached map[string]bool
	readKeys [][]byte
	scanned  spans
	// prefetched has the sealed values of the last Prefetch, and nil for each of its keys that has none.
	prefetched map[string][]byte
}

// spans are ranges of keys, each from one key to before another.
type spans struct{ from, to [][]byte }

func (s *spans) add(from, to string) {
	s.from, s.to = append(s.from, []byte(from)), append(s.to, []byte(to))
}

// end returns the first text that sorts after each key with this prefix.
func end(prefix string) string {
	for i := len(prefix) - 1; i >= 0; i-- {
		if prefix[i] != 0xff {
			return prefix[:i] + string([]byte{prefix[i] + 1})
		}
	}
	return store.AfterAll
}

func (tx *transaction) read(q query) (changed []byte, err error) {
	if tx.broken == nil {
		changed, tx.broken = tx.reader.read(q)
	}
	return changed, tx.broken
}

// conflict ends a try that has met a newer change.
func (tx *transaction) conflict() error {
	tx.broken = errConflict
	return errConflict
}

func (tx *transaction) Get(key string) ([]byte, error) {
	if value, written := tx.writes[key]; written && value == nil {
		return nil, store.ErrNotFound
	} else if written {
		return bytes.Clone(value), nil
	}
	if tx.writes != nil {
		tx.readKeys = append(tx.readKeys, []byte(key))
	}
	sealed, known := tx.prefetched[key]
	var changed []byte
	err := tx.broken
	if !known {
		changed, err = tx.read(query{
			sql: "select value from nexusd_records where key = $1", args: []any{[]byte(key)}, columns: []any{&sealed},
			from: key, to: key + "\x00",
		})
	}
	switch {
	case err != nil:
		return nil, err
	case changed != nil:
		return nil, tx.conflict()
	case sealed == nil:
		return nil, store.ErrNotFound
	}
	return tx.sealer.open(key, sealed)
}

// Prefetch saves a round trip for each key. It leaves large values, failures and conflicts to Get.
func (tx *transaction) Prefetch(keys []string) {
	if tx.prefetched = nil; len(keys) < 2 {
		return
	}
	keys = keys[:min(len(keys), largestPage)]
	values := make(map[string][]byte, len(keys))
	wanted := make([][]byte, len(keys))
	for i, key := range keys {
		values[key], wanted[i] = nil, []byte(key)
	}
	var key, sealed []byte
	changed, err := tx.read(query{
		// The subquery has each key looked up in the index, whatever the planner thinks of the table's size.
		sql: `select key, value from unnest($1::bytea[]) wanted, lateral (
			select key, case when octet_length(value) <= $2 then value end as value from nexusd_records
			where key = wanted limit 1) found`,
		args: []any{wanted, inlineValue}, columns: []any{&key, &sealed},
		each: func() {
			if values[string(key)] = sealed; sealed == nil {
				delete(values, string(key))
			}
		},
		from: slices.Min(keys), to: slices.Max(keys) + "\x00",
	})
	if err == nil && changed == nil {
		tx.prefetched = values
	}
}

func (tx *transaction) Set(key string, value []byte) error {
	if value == nil {
		value = []byte{}
	}
	if err := checkKey(key); err != nil {
		return err
	}
	return tx.write(key, value)
}

func checkKey(key string) error {
	if key == "" || len(key) > store.MaxKey {
		return fmt.Errorf("a key has 1 to %d bytes, but %.80q has %d", store.MaxKey, key, len(key))
	}
	return nil
}

func (tx *transaction) Delete(key string) error { return tx.write(key, nil) }

func (tx *transaction) write(key string, value []byte) error {
	if tx.writes == nil {
		return errReadOnly
	}
	tx.writes[key] = value
	delete(tx.attached, key)
	return nil
}

// Attach compresses, since audit records are most of what a busy cluster writes, and repeat themselves.
func (tx *transaction) Attach(key string, value []byte) error {
	err := tx.Set(key, value)
	if err == nil {
		tx.attached[key] = true
	}
	return err
}

// The database looks after its own disk, so priorities mean nothing here.
func (*transaction) Raise(store.Priority) {}
func (*transaction) Cap(store.Priority)   {}

func (tx *transaction) Scan(prefix, after string, order store.Order, visit func(string, []byte) (bool, error)) error {
	return tx.scan(prefix, after, order, inlineValue, func(r row) (_ bool, err error) {
		var value []byte
		if _, written := tx.writes[r.key]; written || r.sealed == nil {
			value, err = tx.Get(r.key)
		} else {
			value, err = tx.sealer.open(r.key, r.sealed)
		}
		if err != nil {
			return false, err
		}
		return visit(r.key, value)
	})
}

func (tx *transaction) ScanKeys(prefix, after string, order store.Order, visit func(string) (bool, error)) error {
	return tx.scan(prefix, after, order, 0, func(r row) (bool, error) { return visit(r.key) })
}

// row has no value if that was too large for its page, or has yet to be committed.
type row struct {
	key    string
	sealed []byte
}

func (tx *transaction) scan(prefix, after string, order store.Order, inline int, visit func(row) (bool, error)) error {
	from, to := prefix, end(prefix)
	// pass leaves of the range what comes after key.
	pass := func(key string) {
		if order == store.Ascending {
			from = max(from, key+"\x00")
		} else {
			to = min(to, key)
		}
	}
	if after != "" {
		pass(after)
	}
	// Only the part that was visited counts as read.
	first, last, finished := from, to, false
	defer func() {
		if !finished && order == store.Ascending {
			last = from
		} else if !finished {
			first = to
		}
		if tx.writes != nil {
			tx.scanned.add(first, last)
		}
	}()
	// As in badger, a scan does not meet the keys that it adds.
	var written []string
	for key := range tx.writes {
		if key >= from && key < to {
			written = append(written, key)
		}
	}
	for size := firstPage; !finished; size = min(4*size, largestPage) {
		p, err := tx.page(from, to, order, size, inline, written)
		if err != nil {
			return err
		}
		for _, r := range p.rows {
			if err := tx.ctx.Err(); err != nil {
				return err
			}
			if p.changed != nil && compare(order, r.key, string(p.changed)) >= 0 {
				return tx.conflict()
			}
			pass(r.key)
			if value, written := tx.writes[r.key]; written && value == nil {
				continue
			}
			if more, err := visit(r); err != nil || !more {
				return err
			}
		}
		if p.isLast && p.changed != nil {
			return tx.conflict()
		}
		finished = p.isLast
	}
	return nil
}

func compare(order store.Order, a, b string) int {
	if order == store.Descending {
		a, b = b, a
	}
	return strings.Compare(a, b)
}

// page has the first rows of a range, with the keys among them that the transaction had written when its scan began.
type page struct {
	rows    []row
	isLast  bool
	changed []byte
}

func (tx *transaction) page(
	from, to string, order store.Order, size, inline int, written []string,
) (p page, err error) {
	var key, sealed []byte
	p.changed, err = tx.read(query{
		sql: `select key, case when octet_length(value) <= $3 then value end from nexusd_records
			where key >= $1 and key < $2 order by key ` + direction(order) + " limit $4",
		args: []any{[]byte(from), []byte(to), inline, size}, columns: []any{&key, &sealed},
		each: func() { p.rows = append(p.rows, row{string(key), sealed}) },
		from: from, to: to, order: order,
	})
	stored := len(p.rows)
	p.isLast = stored < size
	for _, key := range written {
		if key >= from && key < to && (p.isLast || compare(order, key, p.rows[stored-1].key) < 0) {
			p.rows = append(p.rows, row{key: key})
		}
	}
	if len(p.rows) > stored {
		slices.SortFunc(p.rows, func(a, b row) int { return compare(order, a.key, b.key) })
		p.rows = slices.CompactFunc(p.rows, func(a, b row) bool { return a.key == b.key })
	}
	return p, err
}
