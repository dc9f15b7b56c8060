package notes

import (
	"strings"
	"testing"
)

func TestANodeReachesNotesOnlyIfGranted(t *testing.T) {
	f := newFixture(t)
	for _, route := range []string{"search", "read", "write", "delete", "status", "maintenance"} {
		status, body := f.CallBack("POST /v1/private-notes/"+route, "{}")
		equal(t, status, 403)
		contains(t, body, "nexusd node allow node_dock notes.private")
	}
	// The body cannot choose another action than the path's.
	f.do(writingOf("a.md", "kept", nil))
	status, _ := f.CallBack("POST /v1/private-notes/read",
		`{"action":"delete","path":"a.md","confirmed":true}`, "notes.private")
	equal(t, status, 200)
	contains(t, f.body("a.md"), "kept")
}

func TestANoteIsCutToWhatANodeReads(t *testing.T) {
	f := newFixture(t)
	f.do(writingOf("a.md", strings.Repeat(`"`, maxBody-1), nil))
	status, body := f.CallBack("POST /v1/private-notes/read", `{"path":"a.md","max_bytes":1048576}`, "notes.private")
	equal(t, status, 200)
	equal(t, len(body) <= 2<<20 && len(body) > 2<<20-8, true)
	equal(t, strings.Contains(body, `"truncated":true`), true)
}
