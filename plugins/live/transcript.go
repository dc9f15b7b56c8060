package live

import (
	"cmp"
	"context"
	"html/template"
	"net/http"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/plugins/live/internal/chat"
	"github.com/nexusd/nexusd/sdk/page"
)

// transcript is the part of a thread that the chat shows.
type transcript struct {
	Thread
	Lines []line
	// Before is set on a page of older messages, and Earlier if there are older ones still. Each is for the parameter
	// "before".
	Before, Earlier uint64
	// FirstNew is the first message that was unread when the page was opened.
	FirstNew uint64
	// after keeps the first line in place while the page is open, for a reader who has scrolled up to it.
	after uint64
}

type line struct {
	Message
	// Body is empty for a message that only asks for keys.
	Body template.HTML
	// Answerable means that its sender is still an agent.
	Answerable bool
}

// Next is the "before" of the page that ends with this line.
func (l line) Next() uint64 { return l.ID + 1 }

// Deserted reports whether all of the thread's agents have been revoked.
func (t transcript) Deserted() bool {
	return !slices.ContainsFunc(t.Members, func(member Agent) bool { return member.Presence != chat.Revoked })
}

// readTranscript also marks what it returns as read.
func (d doors) readTranscript(r *http.Request, name string) (*transcript, error) {
	before, errBefore := numberIn(r, "before")
	after, errAfter := numberIn(r, "after")
	firstNew, errNew := numberIn(r, "new")
	thread, err := d.chat.Thread(r.Context(), name)
	if err := cmp.Or(errBefore, errAfter, errNew, err); err != nil {
		return nil, err
	}
	t := &transcript{Thread: thread, Before: orZero(before), FirstNew: orZero(firstNew)}
	messages, hasEarlier, err := d.window(r.Context(), thread.ID, t.Before, after)
	if err != nil || len(messages) == 0 {
		return t, err
	}
	t.after = messages[0].ID - 1
	if hasEarlier {
		t.Earlier = messages[0].ID
	}
	for _, m := range messages {
		t.Lines = append(t.Lines, lineOf(m, thread))
	}
	if t.Before != 0 || r.Method == http.MethodHead || thread.Unread == 0 {
		return t, nil
	}
	if firstNew == nil {
		t.FirstNew = firstUnread(messages, thread.Unread)
	}
	_, err = d.chat.MarkRead(r.Context(), thread.ID, messages[len(messages)-1].ID)
	return t, err
}

// window returns all messages after an id while they fit one page, and otherwise the last few before another, if that
// is set.
func (d doors) window(
	ctx context.Context, thread string, before uint64, after *uint64,
) (messages []Message, hasEarlier bool, err error) {
	read := func(span chat.Span) (Page, error) { return d.chat.History(ctx, chat.Owner(), thread, span) }
	if after != nil && before == 0 {
		since, err := read(chat.Span{After: after, Limit: chat.LargestPage})
		if err != nil {
			return nil, false, err
		}
		if !since.More {
			earlier, err := read(chat.Span{Before: *after + 1, Limit: 1})
			return since.Messages, len(earlier.Messages) > 0, err
		}
	}
	last, err := read(chat.Span{Before: before})
	return last.Messages, last.More, err
}

func firstUnread(messages []Message, unread int) (id uint64) {
	for _, m := range slices.Backward(messages) {
		if unread > 0 && m.From != chat.Owner().Name {
			id, unread = m.ID, unread-1
		}
	}
	return id
}

func lineOf(m Message, thread Thread) line {
	l, text := line{Message: m}, m.Text
	if len(m.Needs) > 0 {
		_, text = chat.SplitMarkers(text)
		l.Answerable = slices.ContainsFunc(thread.Members, func(member Agent) bool {
			return member.Name == m.From && member.Presence != chat.Revoked
		})
	}
	if strings.TrimSpace(text) != "" {
		l.Body = page.Markdown{KeepLines: true}.Render(text)
	}
	return l
}
