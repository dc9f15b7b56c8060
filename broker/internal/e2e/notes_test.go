package e2e

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"filippo.io/age"
)

const (
	notesTool    = "private_note_manage"
	notesWriting = `{"action":"write","confirmed":true,"category":"quokkafolder","title":"Wombattitle","summary":"numbatsummary",` +
		`"tags":["dingotag"],"content":"password: platypustext\n"}`
	notesReading = `{"action":"read","path":"notes/quokkafolder/wombattitle.md"}`
)

// privateWords are in every part of the note of notesWriting.
var privateWords = []string{"quokkafolder", "ombattitle", "numbatsummary", "dingotag", "platypustext"}

// builtAge compiles the stock age command, which go.mod names as a tool.
var builtAge = sync.OnceFunc(func() {
	if output, err := exec.Command("go", "build", "-o", binDir, "filippo.io/age/cmd/age").CombinedOutput(); err != nil {
		panic(fmt.Sprintf("%v: %s", err, output))
	}
})

// callsAcross keeps several callers busy while interrupt runs, and returns the numbers of the calls that succeeded.
func callsAcross(
	t *testing.T, c client, tool string, interrupt func(), arguments func(int) string,
) (acknowledged []int) {
	ctx, stop := context.WithCancel(t.Context())
	var callers sync.WaitGroup
	defer callers.Wait()
	defer stop()
	var mu sync.Mutex
	var next, succeeded atomic.Int64
	for range 4 {
		callers.Go(func() {
			for ctx.Err() == nil {
				i := int(next.Add(1))
				if !c.call(tool, arguments(i)).succeeded() {
					time.Sleep(10 * time.Millisecond) // or a broker that is down would be asked without pause
					continue
				}
				mu.Lock()
				acknowledged = append(acknowledged, i)
				mu.Unlock()
				succeeded.Add(1)
			}
		})
	}
	eventually(t, "calls that succeed", func() bool { return succeeded.Load() >= 10 })
	interrupt()
	stop()
	callers.Wait()
	return acknowledged
}

func (h *hub) leaksNoNote() {
	h.t.Helper()
	for _, word := range append([]string{"AGE-SECRET-KEY-1"}, privateWords...) {
		equal(h.t, "files with "+word, fmt.Sprint(h.onDisk(word)), "[]")
		lacks(h.t, h.broker.output.String(), word)
	}
	lacks(h.t, h.sh("nexusd audit --json --limit 1000")+h.call("agentdock_context", "{}").text(h.t), privateWords...)
}

func TestNotesActions(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	do := func(arguments string) string {
		t.Helper()
		text := h.call(notesTool, arguments).text(t)
		lacks(t, text, h.dataDir)
		return text
	}
	h.call(notesTool, strings.Replace(notesWriting, `"confirmed":true,`, "", 1)).fails(t, "CONFIRMATION_REQUIRED")
	written := do(notesWriting)
	contains(t, written,
		`"path":"notes/quokkafolder/wombattitle.md"`, `"written":true`, `"encrypted":true`, `"algorithm":"age/X25519"`)
	id := decode[struct{ ID string }](written).ID
	h.call(notesTool, notesWriting).fails(t, "PRIVATE_NOTE_EXISTS")
	h.call(notesTool, `{"action":"write","tags":"dingotag"}`).fails(t, "INVALID_ARGUMENT")
	contains(t, do(notesReading), "platypustext", `"truncated":false`, `"contains_secret":true`)
	found := do(`{"action":"search","query":"dingotag"}`)
	contains(t, found, id, "numbatsummary", `"metadata_only":true`)
	lacks(t, found, "platypustext")
	contains(t, do(`{"action":"search","query":"platypustext"}`), `"results":[]`)
	contains(t, do(`{"action":"status"}`), `"notes_count":1`, `"encrypted_backup_ok":true`)
	contains(t, do(`{"action":"status","status_action":"list"}`), `"count":1`, "Wombattitle")
	contains(t, do(`{"action":"maintain","maintenance_action":"init"}`), `"recipient":"age1`)
	contains(t, do(`{"action":"maintain"}`), `"encrypted_count":1`)
	equal(t, "the search of the disk sees what is stored", len(h.onDisk(id)) > 0, true)
	h.leaksNoNote()

	deleting := strings.Replace(notesReading, `"read"`, `"delete"`, 1)
	h.call(notesTool, deleting).fails(t, "CONFIRMATION_REQUIRED")
	contains(t, do(strings.Replace(deleting, "{", `{"confirmed":true,`, 1)), `"deleted_encrypted":true`)
	h.leaksNoNote()
	h.crashBroker()
	h.call(notesTool, notesReading).fails(t, "PRIVATE_NOTE_NOT_FOUND")
	var audited []string
	for _, record := range decode[[]struct{ Action, Subject string }](h.sh("nexusd audit --json --who everything")) {
		if record.Subject == id {
			audited = append(audited, record.Action)
		}
	}
	equal(t, "records of the note", len(audited), 3)
	contains(t, fmt.Sprint(audited), "notes.write", "notes.read", "notes.delete")
	h.leaksNoNote()
}

func TestNotesNeedThePermission(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	h.call(notesTool, notesWriting).text(t)
	for i, c := range []struct {
		flags  string
		allows bool
	}{
		{"", true}, {"--tool " + notesTool, true}, {"--read-only --permission notes.private", true},
		{"--without notes.private", false}, {"--read-only", false}, {"--tool 'private_*'", false},
	} {
		holder := h.as(h.newToken(fmt.Sprintf("token%d %s", i, c.flags)))
		equal(t, "listed for "+c.flags, strings.Contains(holder.names(), notesTool), c.allows)
		equal(t, "read by "+c.flags, strings.Contains(holder.call(notesTool, notesReading).body, "platypustext"),
			c.allows)
	}
	reader := h.as(h.newToken("reader --read-only --tool " + notesTool))
	contains(t, reader.call(notesTool, notesReading).text(t), "platypustext")
	reader.call(notesTool, notesWriting).fails(t, "read-only")
	contains(t, h.sh("nexusd audit --who reader"), "notes.read")
	for _, route := range []string{"/v1/notes/export", "/v1/notes/identity"} {
		equal(t, "an MCP token at "+route, h.do(http.MethodPost, route, "").status, http.StatusUnauthorized)
	}
}

func TestNotesKeepWhatTheyAcknowledged(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	keyFile := filepath.Join(t.TempDir(), "key.txt")
	must(os.WriteFile(keyFile, []byte(value(age.GenerateX25519Identity()).String()), 0o600))
	texts := map[string]string{}
	for round, interrupt := range []func(){
		func() { h.crashPlugin("notes") },
		func() { h.sh("nexusd plugin restart notes") },
		h.crashBroker,
		func() { // as the change of key begins
			h.sh("nexusd plugin config notes identity_file=" + keyFile)
			h.crashBroker()
		},
	} {
		path := func(i int) string { return fmt.Sprintf("quokkafolder/%d-%d.md", round, i) }
		text := func(i int) string { return fmt.Sprintf("platypustext %d-%d.", round, i) }
		for _, i := range callsAcross(t, h.client, notesTool, interrupt, func(i int) string {
			return encode(map[string]any{"action": "write", "confirmed": true, "path": path(i), "content": text(i)})
		}) {
			texts[path(i)] = text(i)
		}
	}
	eventually(t, "the end of the change of key", func() bool {
		return strings.Contains(h.call(notesTool, `{"action":"status"}`).text(t), `"encrypted_backup_ok":true`)
	})
	for path, text := range texts {
		contains(t, h.call(notesTool, encode(map[string]string{"action": "read", "path": path})).text(t), text)
	}
	h.leaksNoNote()

	h.sh("nexusd plugin config notes --unset identity_file")
	h.call(notesTool, `{"action":"status"}`).fails(t, "PRIVATE_NOTES_AGE_IDENTITY_INVALID",
		"which the broker does not have")
}

func TestNotesExportOpensWithAge(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	builtAge()
	home := filepath.Dir(h.stateDir)
	h.call(notesTool, notesWriting).text(t)
	want := decode[struct{ Content string }](h.call(notesTool, notesReading).text(t)).Content
	opened := func(file, key string) string {
		return h.sh(fmt.Sprintf("age --decrypt -i %s %s | tar -xOf - notes/quokkafolder/wombattitle.md", key, file))
	}

	h.sh("nexusd notes export own.age && nexusd notes identity > own.txt")
	equal(t, "the note", opened("own.age", "own.txt"), want)
	equal(t, "the export's mode", value(os.Stat(filepath.Join(home, "own.age"))).Mode(), 0o600)
	before := h.sh("cat own.age")
	lacks(t, before, privateWords...)
	contains(t, h.refused("nexusd notes export own.age"), "never overwrites")
	equal(t, "the first export is untouched", h.sh("cat own.age") == before, true)

	other := value(age.GenerateX25519Identity())
	must(os.WriteFile(filepath.Join(home, "other.txt"), []byte(other.String()+"\n"), 0o600))
	h.sh("nexusd notes export other.age --recipient " + other.Recipient().String())
	equal(t, "the note", opened("other.age", "other.txt"), want)
	contains(t, h.refused("age --decrypt -i own.txt other.age"), "no identity matched")
	contains(t, h.refused("nexusd notes export failed.age --recipient nobody"), "not an age public key")
	lacks(t, h.sh("ls"), "failed.age")
	contains(t, h.sh("nexusd audit"), "notes.export", "notes.key.reveal")

	h.sh("nexusd plugin config notes identity_file=" + filepath.Join(home, "other.txt"))
	h.sh("nexusd notes export outside.age")
	equal(t, "the note", opened("outside.age", "other.txt"), want)
	contains(t, h.refused("nexusd notes identity"), "identity_file")
	h.leaksNoNote()
}
