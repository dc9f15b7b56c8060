package lifecycle

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/nexusd/nexusd/sdk"
)

const (
	defaultLimit, maxLimit = 20, 100
	// maxAnswer keeps an answer within the 4 MiB that a node reads.
	maxAnswer = 4<<20 - 4<<10
)

// Query selects records. An empty field selects all.
type Query struct {
	Text     string   `json:"query"`
	ID       string   `json:"evolution_id,omitempty"`
	Statuses []string `json:"statuses,omitempty"`
	Types    []string `json:"types,omitempty"`
	Scope    string   `json:"scope,omitempty"`
	Project  string   `json:"project,omitempty"`
	Device   string   `json:"device,omitempty"`
	Limit    int      `json:"limit,omitempty"`
}

// Found holds the best records first.
type Found struct {
	Records []Record `json:"records"`
	Count   int      `json:"count"`
}

func (q Query) check() error {
	if len(q.Statuses) > maxLimit || len(q.Types) > maxLimit {
		return sdk.Invalidf("statuses and types may hold %d values each.", maxLimit)
	}
	for _, status := range q.Statuses {
		if err := checkStatus(status); err != nil {
			return err
		}
	}
	return nil
}

func (q Query) selects(r Record) bool {
	is := func(wanted, value string) bool { return wanted == "" || wanted == value }
	among := func(wanted []string, value string) bool { return len(wanted) == 0 || slices.Contains(wanted, value) }
	return is(q.ID, r.ID) && is(q.Scope, r.Scope) && is(q.Project, r.Project) && is(q.Device, r.Device) &&
		among(q.Statuses, r.Status) && among(q.Types, r.Type)
}

// Heads returns the records that q selects, best first, without their evidence
// and operations, and without regard to its limit.
func Heads(ctx context.Context, q Query) ([]Record, error) {
	if err := q.check(); err != nil {
		return nil, err
	}
	type hit struct {
		head          Record
		score, status int
		updated       time.Time
	}
	var hits []hit
	text := newSearch(q.Text)
	for e, err := range entries(ctx) {
		if err != nil {
			return nil, err
		}
		if !q.selects(e.Head) {
			continue
		}
		if score := text.score(e.Head); score > 0 {
			updated, _ := time.Parse(time.RFC3339, e.Head.UpdatedAt) // checked when it was stored
			hits = append(hits, hit{e.Head, score, slices.Index(Statuses, e.Head.Status), updated})
		}
	}
	slices.SortStableFunc(hits, func(a, b hit) int {
		return cmp.Or(b.score-a.score, a.status-b.status, b.updated.Compare(a.updated))
	})
	heads := make([]Record, len(hits))
	for i, h := range hits {
		heads[i] = h.head
	}
	return heads, nil
}

// Find returns whole records, as many as q's limit and the size of an answer allow.
func Find(ctx context.Context, q Query) (Found, error) {
	heads, err := Heads(ctx, q)
	if err != nil {
		return Found{}, err
	}
	limit := min(cmp.Or(max(q.Limit, 0), defaultLimit), maxLimit, len(heads))
	records, room := []Record{}, maxAnswer
	for _, head := range heads[:limit] {
		s, err := load(ctx, head.ID)
		if err != nil {
			return Found{}, err
		}
		if s.exists() && q.selects(s.Record) && s.size <= room { // it may have changed since the scan
			records, room = append(records, s.Record), room-s.size
		}
	}
	return Found{records, len(records)}, nil
}
