package audit

import (
	"fmt"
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
	// NodeID widens Node to the records that its node has under earlier names.
	NodeID string
	// Action may also be the part before a dot, such as token.
	Action string
	Since  time.Time
	Limit  int
	// User is a name or an id. UserID replaces it, and so finds the user's records under earlier names too.
	User, UserID string
	// Show, if set, comes first. It says whether the reader may have a record, and takes out what they may not see,
	// so that no other field can be used to guess that.
	Show func(*Record) bool
}

func (q *Query) selects(r *Record) bool { return (q.Show == nil || q.Show(r)) && q.matches(r) }

func (q *Query) matches(r *Record) bool {
	is := func(want, have string) bool { return want == "" || strings.EqualFold(have, want) }
	family, _, _ := strings.Cut(r.Action, ".")
	if q.UserID != "" && q.UserID != r.UserID || q.UserID == "" && !is(q.User, r.User) && !is(q.User, r.UserID) {
		return false
	}
	return is(q.Tool, r.Tool) && (is(q.Who, r.Who) || is(q.Who, r.WhoID)) &&
		(is(q.Node, r.Node) || is(q.Node, r.NodeID) || q.NodeID != "" && q.NodeID == r.NodeID) &&
		(is(q.Action, r.Action) || is(q.Action, family)) &&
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
	err := l.eachBatch("", store.Descending, func(at int64, lines []line) bool {
		slices.Reverse(lines)
		page.add(&q, lines)
		page.Cursor = max(page.Cursor, at)
		return len(page.Records) < q.Limit && time.Unix(0, at).After(q.Since)
	})
	page.Records = page.Records[:min(len(page.Records), q.Limit)]
	slices.Reverse(page.Records)
	return page, err
}

// After returns the records that follow a cursor. It passes the limit to finish a batch.
func (l *Log) After(cursor int64, q Query) (Page, error) {
	page := Page{[]Record{}, cursor}
	start := cursor + 1
	if q.Since.After(time.Unix(0, start)) && q.Since.Before(time.Now()) { // no batch is older than its records
		start = q.Since.UnixNano()
	}
	err := l.eachBatch(batchKey(start), store.Ascending, func(at int64, lines []line) bool {
		page.add(&q, lines)
		page.Cursor = at
		return len(page.Records) < q.Limit
	})
	if err == nil && page.Cursor < start-1 { // no batch follows those that were skipped, and the cursor must pass them
		err = l.eachBatch(batchKey(start), store.Descending, func(at int64, _ []line) bool {
			page.Cursor = max(cursor, at)
			return false
		})
	}
	return page, err
}

func (p *Page) add(q *Query, lines []line) {
	for i := range lines {
		if record := &lines[i].Record; q.selects(record) {
			p.Records = append(p.Records, *record)
		}
	}
}

// maxBrowseBytes is how much one Browse reads, so that a rare match in a long log holds nobody up.
const maxBrowseBytes = 8 << 20

// BrowseResult is a stretch of the log, the newest record first.
type BrowseResult struct {
	Records []Record
	// Older is where Browse goes on, or empty at the log's beginning.
	Older string
	// Reached is the time of the oldest record that was looked at.
	Reached time.Time
}

// Browse reads backwards from an earlier result's Older, or else from the newest record. It may return few records
// although more match.
func (l *Log) Browse(from string, q Query) (result BrowseResult, err error) {
	var fromBatch int64
	var fromLine, read int
	start := ""
	if _, err := fmt.Sscanf(from, "%d.%d", &fromBatch, &fromLine); err == nil {
		start = batchKey(fromBatch + 1)
	}
	err = l.eachBatch(start, store.Descending, func(at int64, lines []line) bool {
		for i := range slices.Backward(lines) {
			stored := &lines[i]
			if at == fromBatch && i > fromLine {
				continue
			}
			if len(result.Records) == q.Limit || read > maxBrowseBytes {
				result.Older = fmt.Sprintf("%d.%d", at, i)
				return false
			}
			read += stored.size
			result.Reached = stored.Time
			if q.selects(&stored.Record) {
				result.Records = append(result.Records, stored.Record)
			}
		}
		return true
	})
	return result, err
}
