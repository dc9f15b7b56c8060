package audit

import (
	"bytes"
	"encoding/json"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/store"
)

// Query selects records. An empty field selects all.
type Query struct {
	Who, Node, Tool string
	Limit           int
}

func (q Query) matches(r Record) bool {
	is := func(want string, either ...string) bool {
		return want == "" || slices.ContainsFunc(either, func(have string) bool { return strings.EqualFold(have, want) })
	}
	return is(q.Who, r.Who, r.WhoID) && is(q.Node, r.Node, r.NodeID) && is(q.Tool, r.Tool)
}

// Recent returns the newest records that q selects, oldest first.
func (l *Log) Recent(q Query) ([]Record, error) {
	l.flush()
	found := []Record{}
	err := l.store.View(func(tx store.Tx) error {
		return tx.Scan(prefix, "", store.Descending, func(key string) (bool, error) {
			batch, err := tx.Get(key)
			if err != nil {
				return false, err
			}
			for _, line := range slices.Backward(slices.Collect(bytes.Lines(batch))) {
				var record Record
				if err := json.Unmarshal(line, &record); err != nil {
					return false, err
				}
				if q.matches(record) {
					if found = append(found, record); len(found) >= q.Limit {
						return false, nil
					}
				}
			}
			return true, nil
		})
	})
	slices.Reverse(found)
	return found, err
}
