package postgres

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/seal"
)

const (
	firstPage, largestPage = 32, 1024
	// A page has the values up to inlineValue bytes, so its size is bounded. The others are read one by one.
	inlineValue = 16 << 10
)

var (
	errUnsealed = errors.New("it is damaged, or was sealed with another key")
	errReadOnly = errors.New("a view cannot write")
)

// transaction implements store.Tx. It keeps its writes until the commit, which checks that its reads still hold.
type transaction struct {
	snapshot
	sealer seal.Sealer
	// writes has nil for a deleted key. It is nil in a view.
	writes   map[string][]byte
	readKeys [][]byte
	scanned  spans
}

// spans are ranges of keys, each from one key to before another.
type spans struct{ from, to [][]byte }

func (s *spans) add(from, to string) {
	s.from, s.to = append(s.from, []byte(from)), append(s.to, []byte(to))
}

// end returns a key that sorts after each UTF-8 key with this prefix.
func end(prefix string) string { return prefix + "\xff" }

func (tx *transaction) Get(key string) ([]byte, error) {
	if value, written := tx.writes[key]; written && value == nil {
		return nil, store.ErrNotFound
	} else if written {
		return bytes.Clone(value), nil
	}
	if tx.writes != nil {
		tx.readKeys = append(tx.readKeys, []byte(key))
	}
	var sealed []byte
	err := tx.query("select value from nexusd_records where key = $1", []any{[]byte(key)}, []any{&sealed}, func() {})
	if err != nil {
		return nil, err
	} else if sealed == nil {
		return nil, store.ErrNotFound
	}
	return tx.unseal(key, sealed)
}

func (tx *transaction) unseal(key string, sealed []byte) ([]byte, error) {
	value, err := tx.sealer.Open(sealed, key)
	if err != nil {
		return nil, fmt.Errorf("cannot read the record %q: %w", key, errUnsealed)
	}
	return value, nil
}

func (tx *transaction) Set(key string, value []byte) error {
	if value == nil {
		value = []byte{}
	}
	return tx.write(key, value)
}

func (tx *transaction) Delete(key string) error { return tx.write(key, nil) }

func (tx *transaction) write(key string, value []byte) error {
	if tx.writes == nil {
		return errReadOnly
	}
	tx.writes[key] = value
	return nil
}

func (tx *transaction) Attach(key string, value []byte) error { return tx.Set(key, value) }

// The database looks after its own disk, so priorities mean nothing here.
func (*transaction) Raise(store.Priority) {}
func (*transaction) Cap(store.Priority)   {}

func (tx *transaction) Scan(prefix, after string, order store.Order, visit func(string, []byte) (bool, error)) error {
	return tx.scan(prefix, after, order, inlineValue, func(r row) (_ bool, err error) {
		var value []byte
		if _, written := tx.writes[r.key]; written || r.sealed == nil {
			value, err = tx.Get(r.key)
		} else {
			value, err = tx.unseal(r.key, r.sealed)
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
	for size := firstPage; !finished; size = min(4*size, largestPage) {
		rows, isLast, err := tx.page(from, to, order, size, inline)
		if err != nil {
			return err
		}
		for _, r := range rows {
			if err := tx.ctx.Err(); err != nil {
				return err
			}
			pass(r.key)
			if value, written := tx.writes[r.key]; written && value == nil {
				continue
			}
			if more, err := visit(r); err != nil || !more {
				return err
			}
		}
		finished = isLast
	}
	return nil
}

// page returns the first rows of a range, with the keys among them that the transaction has written.
func (tx *transaction) page(from, to string, order store.Order, size, inline int) (rows []row, isLast bool, err error) {
	direction, sign := "asc", 1
	if order == store.Descending {
		direction, sign = "desc", -1
	}
	sql := `select key, case when octet_length(value) <= $3 then value end from nexusd_records
		where key >= $1 and key < $2 order by key ` + direction + ` limit $4`
	var key, sealed []byte
	err = tx.query(sql, []any{[]byte(from), []byte(to), inline, size}, []any{&key, &sealed}, func() {
		rows = append(rows, row{string(key), sealed})
	})
	isLast = len(rows) < size
	stored := len(rows)
	for key := range tx.writes {
		if key >= from && key < to && (isLast || sign*strings.Compare(key, rows[stored-1].key) < 0) {
			rows = append(rows, row{key: key})
		}
	}
	if len(rows) > stored {
		slices.SortFunc(rows, func(a, b row) int { return sign * strings.Compare(a.key, b.key) })
		rows = slices.CompactFunc(rows, func(a, b row) bool { return a.key == b.key })
	}
	return rows, isLast, err
}
