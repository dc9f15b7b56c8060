package chat

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/sdk"
)

const (
	// MaxPage is the most messages that History returns.
	MaxPage     = 200
	defaultPage = 50
	pageBytes   = 1 << 20
)

// Message is one of a thread.
type Message struct {
	ID     uint64 `json:"id"`
	Thread string `json:"thread"`
	// From is "owner", or an agent's name.
	From string    `json:"from"`
	Text string    `json:"text"`
	At   time.Time `json:"at"`
	// Needs are the keys that its markers ask for. Only the owner is told.
	Needs []Need `json:"needs,omitempty"`
}

func (m messageRecord) message() Message {
	return Message{ID: m.ID, Thread: m.Thread, From: m.From.Name, Text: m.Text, At: m.At}
}

// Span selects a part of a thread. The zero Span is its latest messages.
type Span struct {
	// Before asks for those just before this id, and After instead for those just after.
	Before uint64
	After  *uint64
	Limit  int
}

// Page is a part of a thread, oldest first.
type Page struct {
	Thread   string    `json:"thread"`
	Messages []Message `json:"messages"`
	// More means that there are older ones, or newer ones if After was given.
	More bool `json:"more"`
}

// History reads a thread that reader is in. It marks nothing as read.
func (s *Service) History(ctx context.Context, reader Member, idOrName string, span Span) (Page, error) {
	if span.Limit < 0 || span.Before != 0 && span.After != nil {
		return Page{}, sdk.Invalidf("Give before or after, not both, and a limit above zero.")
	}
	t, err := findThread(ctx, reader, idOrName)
	if err != nil {
		return Page{}, err
	}
	index := sdk.Range{Prefix: postPrefix(t.ID), Reverse: span.After == nil}
	if span.After != nil {
		index.After = numbered(index.Prefix, *span.After)
	} else if span.Before != 0 {
		index.After = numbered(index.Prefix, span.Before)
	}
	records, more, err := readIndexed(ctx, index, min(cmp.Or(span.Limit, defaultPage), MaxPage), pageBytes)
	if err != nil {
		return Page{}, err
	}
	page := Page{t.ID, []Message{}, more}
	for _, m := range records {
		shown := m.message()
		if reader == Owner() && m.From != Owner() {
			if shown.Needs, err = needsOf(ctx, m); err != nil {
				return Page{}, err
			}
		}
		page.Messages = append(page.Messages, shown)
	}
	if index.Reverse {
		slices.Reverse(page.Messages)
	}
	return page, nil
}

// readIndexed reads the messages that a range of an index lists: up to limit, and no more
// text than budget unless it is a single one.
func readIndexed(ctx context.Context, r sdk.Range, limit, budget int) (records []messageRecord, more bool, err error) {
	r.KeysOnly = true
	var keys []string
	for entry, err := range sdk.Scan(ctx, r) {
		if err != nil {
			return nil, false, err
		}
		more = len(keys) == limit
		if more {
			break
		}
		keys = append(keys, messagePrefix+strings.TrimPrefix(entry.Key, r.Prefix))
	}
	for m, err := range sdk.DecodeJSON[messageRecord](sdk.GetMany(ctx, keys...)) {
		if err != nil {
			return nil, false, err
		}
		budget -= len(m.Text)
		if budget < 0 && len(records) > 0 {
			return records, true, nil
		}
		records = append(records, m)
	}
	if len(records) == 0 && more { // all were deleted meanwhile
		return readIndexed(ctx, r, limit, budget)
	}
	return records, more, nil
}
