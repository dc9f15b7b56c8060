package audit

import (
	"bytes"
	"encoding/json"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/store"
)

// Failed selects every outcome that is a failure.
const Failed = "failed"

// Query selects records. An empty field selects all.
type Query struct {
	Who, Node, Tool, Outcome string
	// Action may also be the part before a dot, such as token.
	Action string
	Since  time.Time
	Limit  int
}

func (q Query) matches(r Record) bool {
	is := func(want string, either ...string) bool {
		return want == "" || slices.ContainsFunc(either, func(have string) bool { return strings.EqualFold(have, want) })
	}
	family, _, _ := strings.Cut(r.Action, ".")
	return is(q.Who, r.Who, r.WhoID) && is(q.Node, r.Node, r.NodeID) && is(q.Tool, r.Tool) && is(q.Action, r.Action, family) &&
		(is(q.Outcome, r.Outcome) || is(q.Outcome, Failed) && r.Failed()) && !r.Time.Before(q.Since)
}

// Page holds records in the order in which they were written.
type Page struct {
	Records []Record `json:"records"`
	// Cursor lets After go on from here.
	Cursor int64 `json:"cursor,string"`
}

// Recent returns the newest records that q selects.
func (l *Log) Recent(q Query) (Page, error) {
	page := Page{Records: []Record{}}
	err := l.scan(q, "", store.Descending, func(at int64, selected []Record) bool {
		slices.Reverse(selected)
		page.Records, page.Cursor = append(page.Records, selected...), max(page.Cursor, at)
		return len(page.Records) < q.Limit && time.Unix(0, at).After(q.Since)
	})
	page.Records = page.Records[:min(len(page.Records), q.Limit)]
	slices.Reverse(page.Records)
	return page, err
}

// After returns the records that follow a cursor. It passes the limit to finish a batch.
func (l *Log) After(cursor int64, q Query) (Page, error) {
	page := Page{[]Record{}, cursor}
	err := l.scan(q, batchKey(cursor+1, 0), store.Ascending, func(at int64, selected []Record) bool {
		page.Records, page.Cursor = append(page.Records, selected...), at
		return len(page.Records) < q.Limit
	})
	return page, err
}

func (l *Log) scan(q Query, after string, order store.Order, visit func(at int64, selected []Record) (more bool)) error {
	l.flush()
	return l.store.View(func(tx store.Tx) error {
		return tx.Scan(prefix, after, order, func(key string) (bool, error) {
			batch, err := tx.Get(key)
			if err != nil {
				return false, err
			}
			var selected []Record
			for line := range bytes.Lines(batch) {
				var record Record
				if err := json.Unmarshal(line, &record); err != nil {
					return false, err
				}
				if q.matches(record) {
					selected = append(selected, record)
				}
			}
			at, _ := parseKey(key)
			return visit(at, selected), nil
		})
	})
}
