package recall

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/sdk/sdktest"
)

const inboxCard = "recall/managed/cards/p/inbox/runbook/c.md"

// back makes a call-back that must get this status.
func (m memory) back(status int, request string, body args, permissions ...string) (a answer) {
	m.t.Helper()
	encoded, _ := json.Marshal(body)
	got, text := m.CallBack(request, string(encoded), permissions...)
	if got != status || len(text) > 2<<20 || json.Unmarshal([]byte(text), &a.value) != nil {
		m.t.Fatalf("%s %.200s: got %d, %d bytes: %.500s", request, encoded, got, len(text), text)
	}
	return a
}

func whole(path, content string) args {
	return args{"path": path, "content": content, "confirmed": true, "overwrite": true}
}

func TestANodeWritesOnlyToTheInboxUnlessGranted(t *testing.T) {
	m := newMemory(t)
	const (
		promoted = "recall/managed/cards/p/inbox/runbook/promoted.md"
		bare     = "recall/managed/cards/p/inbox/runbook/bare.md"
	)
	const (
		waiting = "---\nstatus: inbox\n---\nInjected"
		current = "---\nstatus: active\n---\nInjected"
	)
	m.put("profile.md", "Ada", promoted, "---\nstatus: active\n---\nKept", bare, "---\n---\nBare")
	shared := func() string {
		text, err := m.SharedContext(sdktest.Owner, name)
		equal(t, "shared context", err, nil)
		return string(text) + m.back(200, "POST /v1/recall/context-index", nil).text("context_index")
	}
	before := shared()

	refused := []args{
		whole("profile.md", waiting), whole("recall/docs/inboxes/a.md", waiting), whole(promoted, waiting),
		whole(inboxCard, current), whole(bare, "\ufeff"+current),
		whole("recall/managed/cards/p/active/runbook/c.md", waiting),
		whole(inboxCard, "---\nstatus: inbox\nStatus: VERIFIED\n---\nInjected"),
	}
	for _, body := range refused {
		contains(t, m.back(403, "POST /v1/recall", body).text("error.message"),
			"nexusd node allow node_dock recall.write")
	}
	m.back(200, "POST /v1/recall", whole("recall/docs/inbox/a.md", current))
	m.back(200, "POST /v1/recall", whole(inboxCard, "Injected, with no front matter"))
	m.back(200, "POST /v1/recall", whole(inboxCard, waiting))
	for _, place := range []string{
		"profile.md", promoted, "recall/managed/cards/p/inbox", "recall/docs/inbox", "recall",
	} {
		m.back(403, "DELETE /v1/recall/"+place+"?confirmed=true", nil)
	}
	equal(t, "what models see", shared(), before)
	m.back(200, "DELETE /v1/recall/"+inboxCard+"?confirmed=true", nil)
	contains(t, m.back(403, "POST /v1/embeddings/reindex", nil, "recall.write").text("error.message"), "recall.reindex")

	for _, body := range refused {
		m.back(200, "POST /v1/recall", body, "recall.write")
	}
	m.back(400, "DELETE /v1/recall/recall?confirmed=true", nil, "recall.write")
}

func TestANodesRewriteDoesNotUndoAChangeSinceItsRead(t *testing.T) {
	m := newMemory(t)
	const path = "recall/docs/inbox/a.md"
	m.put(path, "one")
	read := m.back(200, "GET /v1/recall/"+path, nil).text("recall.content")
	m.write("append", path, "append", "two")
	m.back(409, "POST /v1/recall", whole(path, read+"three"))
	read = m.back(200, "GET /v1/recall/"+path, nil).text("recall.content")
	m.back(200, "POST /v1/recall", whole(path, read+"three"))
	equal(t, "the file", m.raw(path), read+"three\n")
	contains(t, read, "two")
	m.back(200, "POST /v1/recall", whole(path, "its own write is no conflict"))
}

func TestAnswersFitWhatANodeReads(t *testing.T) {
	m := newMemory(t)
	const path = "recall/docs/inbox/large.md"
	large := "---\na: b\n---\n" + strings.Repeat("a line\n", 140_000)
	m.back(200, "POST /v1/recall", whole(path, large))
	equal(t, "the whole content", m.back(200, "GET /v1/recall/"+path, nil).text("recall.content") == large, true)
	m.back(200, "POST /v1/recall", whole(path, strings.Repeat("\x01", 400_000)))
	equal(t, "no part passes for the whole", m.back(400, "GET /v1/recall/"+path, nil).text("error.code"),
		"RESULT_TOO_LARGE")

	for i := range 40 {
		m.put(fmt.Sprintf("recall/docs/%d.md", i), "---\nnote: "+strings.Repeat("x", 60_000)+"\n---\nneedle")
	}
	equal(t, "hits", m.back(200, "POST /v1/recall/search", args{"query": "needle", "max_results": 40}).text("count"),
		34)
	equal(t, "hits by default", m.back(200, "POST /v1/recall/search", args{"query": "needle"}).text("count"), 8)
}

func TestANodeCannotFillRecallThroughTheInbox(t *testing.T) {
	m := newMemory(t)
	large := whole("recall/docs/inbox/a.md", strings.Repeat("a line\n", 140_000))
	for range 9 {
		m.back(403, "POST /v1/recall", whole("profile.md", large["content"].(string)))
		m.back(200, "POST /v1/recall", large)
	}
	contains(t, m.back(403, "POST /v1/recall", large).text("error.message"), "8 MiB a day")
	m.back(200, "POST /v1/recall", large, "recall.write")
}

func TestANodesWriteIsNotLabelledAsTheUsers(t *testing.T) {
	m := newMemory(t)
	m.back(200, "POST /v1/recall", args{"content": "# Idea\n\nzebra", "scope": "shared"})
	hits := m.back(200, "POST /v1/recall/search", args{"query": "zebra"}).text("results")
	equal(t, "its author and its source in "+hits,
		strings.Count(hits, "dock") >= 2 && !strings.Contains(hits, "user-confirmed"), true)
}
