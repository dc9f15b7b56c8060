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
	// A poll's answer should fit in what a model is shown of a command's output.
	batchEvents = 100
	batchBytes  = 16 << 10
)

// Message is one of a thread.
type Message struct {
	ID     uint64 `json:"id"`
	Thread string `json:"thread"`
	// From is "owner", an agent's name, or the address of another person or their agent.
	From string `json:"from"`
	// Person is set if it comes from another person or their agent, and names that person.
	Person string    `json:"person,omitempty"`
	Text   string    `json:"text"`
	At     time.Time `json:"at"`
	// Needs are the keys that its markers ask for. Only the owner is told.
	Needs []Need `json:"needs,omitempty"`
}

func (m messageRecord) message(t threadRecord, people directory) Message {
	shown := Message{ID: m.ID, Thread: m.Thread, From: people.label(t, m.From.Name), Text: m.Text, At: m.At}
	if m.From.isGuest() {
		shown.Person = people.otherPerson(t)
	}
	return shown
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
	// Caution tells an agent that the thread is shared with another person.
	Caution string `json:"caution,omitempty"`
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
	people, err := directoryFor(ctx, t)
	if err != nil {
		return Page{}, err
	}
	page := Page{Thread: t.ID, Messages: []Message{}, More: more}
	if reader != Owner() {
		page.Caution = people.caution(t)
	}
	for _, m := range records {
		shown := m.message(t, people)
		if reader == Owner() && m.mayAskForKeys(t) {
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

// mailbox is how far an agent has come. Each number is a message's id.
type mailbox struct {
	// Presence is the id of the listener that registered last.
	Presence string `json:"presence,omitempty"`
	// Given is the last that went into an answer, and Done the last that the agent has confirmed.
	Given uint64 `json:"given"`
	Done  uint64 `json:"done"`
	// Dropped is the last that was deleted before it was confirmed.
	Dropped uint64 `json:"dropped,omitempty"`
}

// changeMailbox does not use transact, so that polls never wait for senders. Like commit, it waits for its write.
func changeMailbox(ctx context.Context, agent Member, edit func(*mailbox) error) error {
	_, err := sdk.Update(context.WithoutCancel(ctx), func() ([]sdk.Op, error) {
		before, version, err := sdk.GetJSON[mailbox](ctx, mailboxKey(agent.ID))
		if err != nil || version == 0 {
			return nil, cmp.Or(err, errNoAgent)
		}
		after := before
		if err := edit(&after); err != nil || after == before {
			return nil, err
		}
		return []sdk.Op{sdk.PutJSON(mailboxKey(agent.ID), after).IfVersion(version)}, nil
	})
	return err
}

// Registration is what a listener starts from.
type Registration struct {
	PresenceID string `json:"presence_id"`
	// Cursor is the furthest that the agent has confirmed.
	Cursor uint64 `json:"cursor"`
}

// Register makes a listener the agent's only one, and confirms the messages up to cursor.
// A cursor that was never given, as after a restore or a slip, confirms none.
func (s *Service) Register(ctx context.Context, agent Member, cursor uint64) (r Registration, err error) {
	r.PresenceID = newID("presence")
	err = changeMailbox(ctx, agent, func(box *mailbox) error {
		if cursor <= box.Given {
			box.Done = max(box.Done, cursor)
		}
		box.Presence = r.PresenceID
		r.Cursor = box.Done
		return nil
	})
	if err == nil {
		s.announce(ctx, agent.ID)
	}
	return r, err
}

// Poll asks for an agent's messages.
type Poll struct {
	// Cursor asks for those after it. Nil asks for those that were never given.
	Cursor *uint64
	// PresenceID, if set, ends the poll when another listener registers.
	PresenceID string
	Wait       time.Duration
}

// Batch answers a poll.
type Batch struct {
	Cursor uint64  `json:"cursor"`
	Events []Event `json:"events"`
	// Redelivered counts the first events, which an earlier answer held too.
	Redelivered int `json:"redelivered,omitempty"`
	// Missed means that messages after the poll's cursor were deleted unread.
	Missed bool `json:"missed,omitempty"`
}

// Event is a message for an agent.
type Event struct {
	Message
	// Group is the thread's name, if it is one.
	Group string `json:"group,omitempty"`
	// Members are the thread's agents, if it has more than one.
	Members []string `json:"members,omitempty"`
	// Caution says that the thread is shared with another person.
	Caution string `json:"caution,omitempty"`
}

// Events returns an agent's next messages, waiting for one if need be.
func (s *Service) Events(ctx context.Context, agent Member, poll Poll) (Batch, error) {
	mail, closePoll, err := s.home(ctx).presence.openPoll(agent.ID)
	if err != nil {
		return Batch{}, err
	}
	defer closePoll()
	for timeout := time.After(min(poll.Wait, MaxWait)); ; {
		arrived := mail() // before looking, so that nothing slips between
		var batch Batch
		err := changeMailbox(ctx, agent, func(box *mailbox) (err error) {
			batch, err = box.take(ctx, agent, poll)
			return err
		})
		if err != nil || len(batch.Events) > 0 {
			return batch, err
		}
		if woken, err := s.await(ctx, arrived, timeout); !woken {
			return batch, err
		}
	}
}

func (box *mailbox) take(ctx context.Context, agent Member, poll Poll) (Batch, error) {
	after := box.Given
	if poll.Cursor != nil {
		after = *poll.Cursor
	}
	switch {
	case poll.PresenceID != "" && poll.PresenceID != box.Presence:
		return Batch{}, sdk.Errorf(sdk.Conflict,
			"A newer listener of %s has taken over, and gets the messages. Do not start this one again.", agent.Name)
	case after > box.Given:
		return Batch{}, sdk.Invalidf(
			"The cursor %d was never given to %s. Register again for the one to go on from.", after, agent.Name)
	}
	records, _, err := readIndexed(ctx, following(inboxPrefix(agent.ID), after), batchEvents, batchBytes)
	if err != nil {
		return Batch{}, err
	}
	batch := Batch{Cursor: after, Events: []Event{}, Missed: box.Dropped > after && len(records) > 0}
	var t threadRecord
	var people directory
	for _, m := range records {
		if t.ID != m.Thread {
			if t, _, err = sdk.GetJSON[threadRecord](ctx, threadKey(m.Thread)); err != nil {
				return Batch{}, err
			}
			if people, err = directoryFor(ctx, t); err != nil {
				return Batch{}, err
			}
		}
		if t.ID == "" && m.From.isGuest() { // deleted meanwhile; it must not come without its caution
			continue
		}
		batch.Events = append(batch.Events, eventOf(m, t, people))
		batch.Cursor = m.ID
		if m.ID <= box.Given {
			batch.Redelivered++
		}
	}
	box.Given = max(box.Given, batch.Cursor)
	box.Done = max(box.Done, after)
	if poll.Cursor == nil {
		box.Done = box.Given
	}
	return batch, nil
}

func eventOf(m messageRecord, t threadRecord, people directory) Event {
	event := Event{Message: m.message(t, people), Caution: people.caution(t)}
	if t.Kind == Group {
		event.Group = t.Name
	}
	if len(t.Members) > 1 {
		for _, member := range t.Members {
			event.Members = append(event.Members, people.label(t, member.Name))
		}
	}
	return event
}
