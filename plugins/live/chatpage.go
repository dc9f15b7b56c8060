package live

import (
	"cmp"
	"context"
	"crypto/rand"
	"html/template"
	"net/http"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/plugins/live/internal/chat"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/page"
	"github.com/nexusd/nexusd/sdk/textutil"
)

type chatView struct {
	listing[Thread]
	// Open is nil on the list's own page, and when the thread is Gone.
	Open *transcript
	Gone bool
	// Alone hides what concerns other people.
	Alone bool
	// UnreadElsewhere is shown on a phone, where the list of threads is hidden.
	UnreadElsewhere int
	// Next is the address that answers when this page is out of date.
	Next string
	// Typed is a refused message, and SendKey makes it safe to send one again.
	Typed, SendKey string
}

func (h handlers) chatView(r *http.Request) (chatView, error) {
	view := chatView{Typed: page.Text(r, "text"), SendKey: rand.Text()}
	version, err := h.awaitChange(r)
	if err != nil {
		return view, err
	}
	if view.Alone, err = h.chat.Alone(r.Context()); err != nil {
		return view, err
	}
	path := chatPage
	query := []any{"version", version, "page", r.URL.Query().Get("page")}
	if name := r.PathValue("thread"); name != "" {
		view.Open, err = h.readTranscript(r, name)
		switch {
		case sdk.Code(err) == sdk.NotFound:
			view.Gone = true
			path = threadPage(name)
		case err != nil:
			return view, err
		default:
			path = threadPage(view.Open.ID)
			query = append(query, "after", view.Open.after, "new", view.Open.FirstNew)
		}
	}
	threads, err := h.chat.Conversations(r.Context())
	for _, t := range threads {
		view.UnreadElsewhere += t.Unread
	}
	view.listing = paginate(r, threads)
	view.Next = page.Link(path, query...)
	return view, err
}

// draftOf completes a draft from a form.
func draftOf(r *http.Request, draft Draft) Draft {
	draft.Text = page.Text(r, "text")
	// Without the script a form keeps its key, and after Back it may hold another text.
	if key := r.PostFormValue("send_key"); key != "" {
		draft.IdempotencyKey = key + draft.To + draft.Text
	}
	return draft
}

func (h handlers) sendMessage(w http.ResponseWriter, r *http.Request) error {
	sent, err := h.chat.Send(r.Context(), chat.Owner(), draftOf(r, Draft{Thread: r.PathValue("thread")}))
	return done(w, threadPage(sent.Thread), "", err)
}

var safeName = textutil.NewRegexp(`^[\w.-]+$`)

// lendKey answers a marker's card, and tells the agent, which would otherwise wait for ever.
func (h handlers) lendKey(w http.ResponseWriter, r *http.Request) error {
	agent, err := h.chat.Agent(r.Context(), r.PostFormValue("agent"))
	if err != nil {
		return err
	}
	change := VaultChange{AddAgents: []string{agent.ID}}
	if r.PostFormValue("do") == "add-key" {
		change.Value = new(page.Secret(r, "value"))
		change.OnlyNew = true
	}
	entry, err := h.chat.SetSecret(r.Context(), r.PostFormValue("name"), change)
	if err != nil {
		return err
	}
	which := "that you asked for"
	if safeName.MatchString(entry.Name) { // an agent chose the name, and this message has the owner's authority
		which = "`" + entry.Name + "`"
	}
	notice := Draft{Thread: r.PathValue("thread"), Text: agent.Name + ", you may now use the vault key " + which + "."}
	if _, err := h.chat.Send(r.Context(), chat.Owner(), notice); err != nil {
		return sdk.Errorf(sdk.Code(err), "The key is lent, but %s could not be told. %s", agent.Name, sdk.Message(err))
	}
	// That page has the card, however old it is.
	return page.Done(w, page.Link(threadPage(notice.Thread), "before", r.URL.Query().Get("before")), "")
}

func (h handlers) deleteThread(w http.ResponseWriter, r *http.Request) error {
	_, err := h.chat.DeleteThread(r.Context(), r.PathValue("thread"))
	return done(w, chatPage, "The conversation is deleted.", err)
}

// agentCheckbox is an agent in a form.
type agentCheckbox struct {
	Agent
	Checked bool
}

// agentCheckboxes lists every agent. checked has names or ids.
func (h handlers) agentCheckboxes(r *http.Request, checked []string) (boxes []agentCheckbox, err error) {
	agents, err := h.chat.Agents(r.Context())
	for _, a := range agents {
		boxes = append(boxes, agentCheckbox{a, slices.Contains(checked, a.ID) || slices.Contains(checked, a.Name)})
	}
	return boxes, err
}

func (h handlers) groupView(r *http.Request) (any, error) {
	agents, err := h.agentCheckboxes(r, r.PostForm["agent"])
	return map[string]any{"Name": r.PostFormValue("name"), "Agents": agents}, err
}

func (h handlers) makeGroup(w http.ResponseWriter, r *http.Request) error {
	group, err := h.chat.CreateGroup(r.Context(), r.PostFormValue("name"), r.PostForm["agent"])
	return done(w, threadPage(group.ID), "", err)
}

// plainPreview is a preview without the commonest marks of Markdown.
func plainPreview(text string) string {
	return strings.NewReplacer("**", "", "`", "").Replace(strings.TrimLeft(text, "#> "))
}

// transcript is the part of a thread that the chat shows.
type transcript struct {
	Thread
	Lines []line
	// Before is set on a page of older messages, and Earlier if still older ones exist. Both
	// are values for the query parameter "before".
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

// Deserted reports whether all of the thread's agents have been revoked, or either side of a shared one is gone.
func (t transcript) Deserted() bool {
	if t.Kind == chat.Shared {
		return slices.ContainsFunc(t.Members, func(member Agent) bool { return member.Presence == chat.Revoked })
	}
	return !slices.ContainsFunc(t.Members, func(member Agent) bool { return member.Presence != chat.Revoked })
}

// readTranscript also marks what it returns as read.
func (h handlers) readTranscript(r *http.Request, name string) (*transcript, error) {
	before, errBefore := queryNumber(r, "before")
	after, errAfter := queryNumber(r, "after")
	firstNew, errNew := queryNumber(r, "new")
	thread, err := h.chat.Thread(r.Context(), name)
	if err := cmp.Or(errBefore, errAfter, errNew, err); err != nil {
		return nil, err
	}
	t := &transcript{Thread: thread, Before: orZero(before), FirstNew: orZero(firstNew)}
	shown, err := h.window(r.Context(), thread.ID, t.Before, after)
	messages := shown.Messages
	if err != nil || len(messages) == 0 {
		return t, err
	}
	t.after = messages[0].ID - 1
	if shown.More {
		t.Earlier = messages[0].ID
	}
	for _, m := range messages {
		t.Lines = append(t.Lines, lineOf(m, thread))
	}
	if t.Before != 0 || r.Method == http.MethodHead || thread.Unread == 0 {
		return t, nil
	}
	if firstNew == nil {
		if t.FirstNew, err = h.chat.FirstUnread(r.Context(), thread.ID); err != nil {
			return nil, err
		}
	}
	_, err = h.chat.MarkRead(r.Context(), thread.ID, messages[len(messages)-1].ID)
	return t, err
}

// window returns the messages following after, if they fit one page. Otherwise it returns the last page preceding
// before, where zero means the end. The page's More tells whether there are earlier messages.
func (h handlers) window(ctx context.Context, thread string, before uint64, after *uint64) (Page, error) {
	read := func(span chat.Span) (Page, error) { return h.chat.History(ctx, chat.Owner(), thread, span) }
	if after != nil && before == 0 {
		since, err := read(chat.Span{After: after, Limit: chat.MaxPage})
		if !since.More {
			earlier, errEarlier := read(chat.Span{Before: *after + 1, Limit: 1})
			since.More = len(earlier.Messages) > 0
			return since, cmp.Or(err, errEarlier)
		}
	}
	return read(chat.Span{Before: before})
}

func lineOf(m Message, thread Thread) line {
	l := line{Message: m}
	text := m.Text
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
