package bundled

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

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

const (
	notesTool    = "private_note_manage"
	notesWriting = `{"action":"write","confirmed":true,"category":"quokkafolder","title":"Wombattitle",` +
		`"summary":"numbatsummary",` +
		`"tags":["dingotag"],"content":"password: platypustext\n"}`
	notesReading = `{"action":"read","path":"notes/quokkafolder/wombattitle.md"}`
)

// builtAge compiles the stock age command, which go.mod names as a tool.
var builtAge = sync.OnceFunc(func() {
	if output, err := exec.Command("go", "build", "-o", testbed.BinDir, "filippo.io/age/cmd/age").
		CombinedOutput(); err != nil {
		panic(fmt.Sprintf("%v: %s", err, output))
	}
})

// callsAcross keeps several callers busy while interrupt runs, and returns the numbers of the calls that succeeded.
func callsAcross(
	t *testing.T, c testbed.Client, tool string, interrupt func(), arguments func(int) string,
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
				if !c.Call(tool, arguments(i)).Succeeded() {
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
	check.Eventually(t, "calls that succeed", func() bool { return succeeded.Load() >= 10 })
	interrupt()
	stop()
	callers.Wait()
	return acknowledged
}

func TestNotesActions(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	do := func(arguments string) string {
		t.Helper()
		text := d.Call(notesTool, arguments).Text(t)
		check.Lacks(t, text, d.DataDir)
		return text
	}
	d.Call(notesTool, strings.Replace(notesWriting, `"confirmed":true,`, "", 1)).Fails(t, "CONFIRMATION_REQUIRED")
	written := do(notesWriting)
	check.Contains(t, written,
		`"path":"notes/quokkafolder/wombattitle.md"`, `"written":true`, `"encrypted":true`, `"algorithm":"age/X25519"`)
	id := must.Decode[struct{ ID string }](written).ID
	d.Call(notesTool, notesWriting).Fails(t, "PRIVATE_NOTE_EXISTS")
	d.Call(notesTool, `{"action":"write","tags":"dingotag"}`).Fails(t, "INVALID_ARGUMENT")
	check.Contains(t, do(notesReading), "platypustext", `"truncated":false`, `"contains_secret":true`)
	found := do(`{"action":"search","query":"dingotag"}`)
	check.Contains(t, found, id, "numbatsummary", `"metadata_only":true`)
	check.Lacks(t, found, "platypustext")
	check.Contains(t, do(`{"action":"search","query":"platypustext"}`), `"results":[]`)
	check.Contains(t, do(`{"action":"status"}`), `"notes_count":1`, `"encrypted_backup_ok":true`)
	check.Contains(t, do(`{"action":"status","status_action":"list"}`), `"count":1`, "Wombattitle")
	check.Contains(t, do(`{"action":"maintain","maintenance_action":"init"}`), `"recipient":"age1`)
	check.Contains(t, do(`{"action":"maintain"}`), `"encrypted_count":1`)
	check.Equal(t, "the search of the disk sees what is stored", len(d.FilesContaining(id)) > 0, true)
	d.CheckNoNoteLeaked()

	deleting := strings.Replace(notesReading, `"read"`, `"delete"`, 1)
	d.Call(notesTool, deleting).Fails(t, "CONFIRMATION_REQUIRED")
	check.Contains(t, do(strings.Replace(deleting, "{", `{"confirmed":true,`, 1)), `"deleted_encrypted":true`)
	d.CheckNoNoteLeaked()
	d.CrashAndRestart()
	d.Call(notesTool, notesReading).Fails(t, "PRIVATE_NOTE_NOT_FOUND")
	var audited []string
	for _, record := range must.Decode[[]struct{ Action, Subject string }](
		d.Sh("nexusd audit --json --who everything")) {
		if record.Subject == id {
			audited = append(audited, record.Action)
		}
	}
	check.Equal(t, "records of the note", len(audited), 3)
	check.Contains(t, fmt.Sprint(audited), "notes.write", "notes.read", "notes.delete")
	d.CheckNoNoteLeaked()
}

func TestNotesNeedThePermission(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.Call(notesTool, notesWriting).Text(t)
	for i, c := range []struct {
		flags  string
		allows bool
	}{
		{"", true}, {"--tool " + notesTool, true}, {"--read-only --permission notes.private", true},
		{"--without notes.private", false}, {"--read-only", false}, {"--tool 'private_*'", false},
	} {
		holder := d.WithToken(d.NewToken(fmt.Sprintf("token%d %s", i, c.flags)))
		check.Equal(t, "listed for "+c.flags, strings.Contains(holder.ToolNames(), notesTool), c.allows)
		check.Equal(t, "read by "+c.flags, strings.Contains(holder.Call(notesTool, notesReading).Body, "platypustext"),
			c.allows)
	}
	reader := d.WithToken(d.NewToken("reader --read-only --tool " + notesTool))
	check.Contains(t, reader.Call(notesTool, notesReading).Text(t), "platypustext")
	reader.Call(notesTool, notesWriting).Fails(t, "read-only")
	check.Contains(t, d.Sh("nexusd audit --who reader"), "notes.read")
	for _, route := range []string{"/v1/notes/export", "/v1/notes/identity"} {
		check.Equal(t, "an MCP token at "+route, d.Do(http.MethodPost, route, "").Status, http.StatusUnauthorized)
	}
}

func TestNotesKeepWhatTheyAcknowledged(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	keyFile := filepath.Join(t.TempDir(), "key.txt")
	must.Do(os.WriteFile(keyFile, []byte(must.Get(age.GenerateX25519Identity()).String()), 0o600))
	texts := map[string]string{}
	for round, interrupt := range []func(){
		func() { crashPlugin(d, "notes") },
		func() { d.Sh("nexusd plugin restart notes") },
		d.CrashAndRestart,
		func() { // as the change of key begins
			d.Sh("nexusd plugin config notes identity_file=" + keyFile)
			d.CrashAndRestart()
		},
	} {
		path := func(i int) string { return fmt.Sprintf("quokkafolder/%d-%d.md", round, i) }
		text := func(i int) string { return fmt.Sprintf("platypustext %d-%d.", round, i) }
		for _, i := range callsAcross(t, d.Client, notesTool, interrupt, func(i int) string {
			return must.Encode(
				map[string]any{"action": "write", "confirmed": true, "path": path(i), "content": text(i)})
		}) {
			texts[path(i)] = text(i)
		}
	}
	check.Eventually(t, "the end of the change of key", func() bool {
		return strings.Contains(d.Call(notesTool, `{"action":"status"}`).Text(t), `"encrypted_backup_ok":true`)
	})
	for path, text := range texts {
		check.Contains(t,
			d.Call(notesTool, must.Encode(map[string]string{"action": "read", "path": path})).Text(t), text)
	}
	d.CheckNoNoteLeaked()

	d.Sh("nexusd plugin config notes --unset identity_file")
	d.Call(notesTool, `{"action":"status"}`).Fails(t, "PRIVATE_NOTES_AGE_IDENTITY_INVALID",
		"which the broker does not have")
}

func TestNotesExportOpensWithAge(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	builtAge()
	home := d.Home()
	d.Call(notesTool, notesWriting).Text(t)
	want := must.Decode[struct{ Content string }](d.Call(notesTool, notesReading).Text(t)).Content
	opened := func(file, key string) string {
		return d.Sh(fmt.Sprintf("age --decrypt -i %s %s | tar -xOf - notes/quokkafolder/wombattitle.md", key, file))
	}

	d.Sh("nexusd notes export own.age && nexusd notes identity > own.txt")
	check.Equal(t, "the note", opened("own.age", "own.txt"), want)
	check.Equal(t, "the export's mode", must.Get(os.Stat(filepath.Join(home, "own.age"))).Mode(), 0o600)
	before := d.Sh("cat own.age")
	check.Lacks(t, before, testbed.PrivateWords...)
	check.Contains(t, d.ShFails("nexusd notes export own.age"), "never overwrites")
	check.Equal(t, "the first export is untouched", d.Sh("cat own.age") == before, true)

	other := must.Get(age.GenerateX25519Identity())
	must.Do(os.WriteFile(filepath.Join(home, "other.txt"), []byte(other.String()+"\n"), 0o600))
	d.Sh("nexusd notes export other.age --recipient " + other.Recipient().String())
	check.Equal(t, "the note", opened("other.age", "other.txt"), want)
	check.Contains(t, d.ShFails("age --decrypt -i own.txt other.age"), "no identity matched")
	check.Contains(t, d.ShFails("nexusd notes export failed.age --recipient nobody"), "not an age public key")
	check.Lacks(t, d.Sh("ls"), "failed.age")
	check.Contains(t, d.Sh("nexusd audit"), "notes.export", "notes.key.reveal")

	d.Sh("nexusd plugin config notes identity_file=" + filepath.Join(home, "other.txt"))
	d.Sh("nexusd notes export outside.age")
	check.Equal(t, "the note", opened("outside.age", "other.txt"), want)
	check.Contains(t, d.ShFails("nexusd notes identity"), "identity_file")
	d.CheckNoNoteLeaked()
}
