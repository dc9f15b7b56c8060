package audit

import (
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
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
		return want == "" || slices.ContainsFunc(either, func(have string) bool {
			return strings.EqualFold(have, want)
		})
	}
	family, _, _ := strings.Cut(r.Action, ".")
	return is(q.Who, r.Who, r.WhoID) && is(q.Node, r.Node, r.NodeID) && is(q.Tool, r.Tool) &&
		is(q.Action, r.Action, family) &&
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
	err := l.scan(q, before(cursor+1), store.Ascending, func(at int64, selected []Record) bool {
		page.Records, page.Cursor = append(page.Records, selected...), at
		return len(page.Records) < q.Limit
	})
	return page, err
}

func (l *Log) scan(q Query, start string, order store.Order, visit func(int64, []Record) (more bool)) error {
	return l.eachBatch(start, order, func(at int64, lines []line) bool {
		var selected []Record
		for _, stored := range lines {
			if q.matches(stored.Record) {
				selected = append(selected, stored.Record)
			}
		}
		return visit(at, selected)
	})
}
