package storage

import (
	"bytes"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"filippo.io/age"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

const (
	migrating = "nexusd import nexusdock --recall-dir old/recall --nexus-data old/data"
	oldCard   = "recall/managed/cards/global/active/runbook/reload.md"
	oldNote   = "---\ntitle: 'Wombattitle'\nsummary: 'numbatsummary'\ntype: private-note\ntags: " +
		"[dingotag]\nupdated_at: 2026-03-04T05:06:07Z\n---\n\nplatypustext\n"
	oldRecordID = "evo_0123456789abcdef"
	oldRecordAt = "recall/recall/managed/lifecycle/" + oldRecordID + ".json"
	oldRecord   = `{"evolution_id":"` + oldRecordID +
		`","type":"preference","statement":"Answer briefly.","scope":"global","project":"global",` +
		`"status":"active","policy_version":"v1","revision":7,"created_at":"2026-01-01T00:00:00Z",` +
		`"updated_at":"2026-02-01T00:00:00Z",` +
		`"applied_operations":[{"id":"op_12345678",` +
		`"digest":"9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08"}]}`
	oldTemplate = `{"id":"rotate-logs","version":%q,"title":"Rotate logs","status":%q,` +
		`"match":{"keywords":["logs"],"type":"ops"},` +
		`"completion_conditions":["Disk use < 80%%"],"steps":[{"id":"run","title":"Rotate","phase":"execute"}],` +
		`"published_at":%q%s}`
)

// nexusDock is NexusDock's two folders.
type nexusDock struct {
	*testbed.Daemon
	dir string
	key *age.X25519Identity
}

type migration struct {
	Recall, Evolution, Workflow, Notes migrated
	Kept                               []struct{ File, Cause string }
	LeftOut                            []struct{ File, Cause string } `json:"left_out"`
}

type migrated struct{ Imported, Updated, Unchanged, Kept int }

func asOnWindows(text string) string { return "\ufeff" + strings.ReplaceAll(text, "\n", "\r\n") }

func newNexusDock(t *testing.T) nexusDock {
	d := testbed.NewDaemon(t)
	old := nexusDock{d, filepath.Join(d.Home(), "old"), must.Get(age.GenerateX25519Identity())}
	for name, content := range map[string]string{
		"recall/profile.md":         "Likes tea.",
		"recall/" + testbed.Journal: asOnWindows("# Journal\n"),
		"recall/" + oldCard:         "---\ntype: recall-card\nstatus: active\n---\n\n# Reload\n\nReload the proxy.\n",
		"recall/stray.TXT":          "By hand.",
		oldRecordAt:                 asOnWindows(oldRecord + "\n"),

		"recall/private-notes/notes/quokkafolder/plain.md":          asOnWindows(oldNote),
		"recall/private-notes/encrypted/quokkafolder/plain.md.age":  old.encrypted("stale"),
		"recall/private-notes/encrypted/quokkafolder/sealed.md.AGE": old.encrypted(oldNote),
		"recall/private-notes/.keys/private-notes-age-identity.txt": asOnWindows("# a key\n" + old.key.String() + "\n"),

		"data/workflow-templates/published/rotate-logs@1.0.0.json": fmt.Sprintf(oldTemplate, "1.0.0", "active",
			"2026-02-01T00:00:00Z", ""),
		"data/workflow-templates/published/rotate-logs@2.0.0.JSON": asOnWindows(fmt.Sprintf(oldTemplate,
			"2.0.0", "retired", "2026-01-01T00:00:00Z", `,"retired_at":"2026-02-01T00:00:00Z"`)),
	} {
		old.put(name, content)
	}
	return old
}

func (old nexusDock) put(name, content string) {
	path := filepath.Join(old.dir, name)
	must.Do(os.MkdirAll(filepath.Dir(path), 0o700))
	must.Do(os.WriteFile(path, []byte(content), 0o600))
}

func (old nexusDock) encrypted(text string) string {
	var sealed bytes.Buffer
	w := must.Get(age.Encrypt(&sealed, old.key.Recipient()))
	must.Get(w.Write([]byte(text)))
	must.Do(w.Close())
	return sealed.String()
}

func (old nexusDock) state() (all string) {
	must.Do(filepath.WalkDir(old.dir, func(path string, entry fs.DirEntry, err error) error {
		info := must.Get(entry.Info())
		all += fmt.Sprintln(path, info.Mode(), info.Size(), info.ModTime())
		return err
	}))
	return all
}

func (old nexusDock) migrate(flags string) migration {
	old.T.Helper()
	return must.Decode[migration](old.Sh(migrating + " --json " + flags))
}

func (old nexusDock) note(name string) testbed.CallResult {
	return old.Call("private_note_manage", `{"action":"read","path":"quokkafolder/`+name+`"}`)
}

func (m migration) causeOf(name string) string {
	for _, remark := range append(m.LeftOut, m.Kept...) {
		if remark.File == "old/"+name {
			return remark.Cause
		}
	}
	return name + " is not named"
}

func TestMigrationBringsEverythingAndNamesTheRest(t *testing.T) {
	t.Parallel()
	old := newNexusDock(t)
	leftOut := map[string]string{"recall/recall/docs/link.md": "link", "recall/private-notes/notes/link.md": "link"}
	for _, c := range [][3]string{
		{"recall/.git/", "", "history"},
		{"recall/recall/docs/huge.md", strings.Repeat("x", 1<<20+1), "1 MiB"},
		{"recall/Private Notes copy/", "By hand, with no front matter.", "private notes"},
		{"recall/private-notes/notes/quokkafolder/sealed.md", "", "empty"},
		{"recall/recall/docs/copied.md", oldNote, "private note"},
		{"recall/recall/docs/key.txt", old.key.String(), "an age key"},
		{"recall/recall/managed/lifecycle/evo_00000000000000aa.json", `{"evolution_id":`, "damaged"},
		{
			"recall/recall/managed/lifecycle/evo_bad.json", strings.Replace(oldRecord, oldRecordID, "evo_bad", 1),
			"evolution_id",
		},
		{"recall/private-notes/RULES.md", "Rules", "generates"},
		{"recall/private-notes/notes/huge.md", strings.Repeat("x", 3<<20), "too large"},
		{"recall/private-notes/encrypted/cut.md.age", old.encrypted(oldNote)[:250], "damaged"},
		{"data/nexus.db", "SQLite", "devices"},
		{"data/secrets/mcp-access-token", "0123", "token create"},
		{"data/workflow-templates/drafts/", "", "Drafts"},
		{"data/workflow-templates/published/bad@1.json", `{"id":"bad","version":"1"}`, "title is required"},
	} {
		leftOut[c[0]] = c[2]
		if strings.HasSuffix(c[0], "/") {
			c[0] += "inside.md"
		}
		old.put(c[0], c[1])
	}
	old.Sh("cd old/recall; for d in recall/docs private-notes/notes; do ln -s " +
		"$PWD/private-notes/notes/quokkafolder/plain.md $d/link.md; done; mkdir ~/tmp")
	leftOut["recall/private-notes/.keys/private-notes-age-identity.txt"] = "only opens"
	before := old.state()

	dry := old.migrate("--dry-run")
	old.Call("recall_read", `{"path":"profile.md"}`).Fails(t, "NOT_FOUND")
	old.note("plain.md").Fails(t, "NOT_FOUND")
	old.Call("workflow_template_manage", `{"action":"get","template_id":"rotate-logs"}`).Fails(t, "NOT_FOUND")
	old.ShFails("nexusd evolution show " + oldRecordID)
	report := must.Decode[migration](old.Sh("TMPDIR=~/tmp " + migrating + " --json"))
	check.Equal(t, "the dry run", must.Encode(dry), must.Encode(report))
	check.Equal(t, "counts", [3]migrated{report.Recall, report.Workflow, report.Notes},
		[3]migrated{{Imported: 4}, {Imported: 2}, {Imported: 2}})
	for name, cause := range leftOut {
		check.Contains(t, report.causeOf(name), cause)
	}
	check.Equal(t, "left out", len(report.LeftOut), len(leftOut))

	check.Equal(t, "records", report.Evolution, migrated{Imported: 1})
	check.Contains(t, must.Encode(must.Decode[any](old.Sh("nexusd evolution show --json "+oldRecordID))),
		`"revision":7`, "op_12345678", "9f86d081", "2026-02-01T00:00:00Z")
	check.Contains(t, old.RecallSearch("proxy"), oldCard)
	check.Contains(t, old.RecallRead("recall/docs/stray.TXT"), "By hand.")
	for _, name := range []string{"plain.md", "sealed.md"} {
		check.Equal(t, name, must.Decode[struct{ Content string }](old.note(name).Text(t)).Content, oldNote)
	}
	check.Contains(t, old.Call("workflow_template_manage", `{"action":"get","template_id":"rotate-logs"}`).Text(t),
		"sha256:b5585642ecf95e6bd63292bcf45526b24c232647404f61e61fa36ee78b50852d",
		`"published_at":"2026-02-01T00:00:00Z"`)
	check.Contains(t, old.Call("workflow_template_manage",
		`{"action":"get","template_id":"rotate-logs","template_version":"2.0.0"}`).Text(t),
		`"status":"retired"`, `"published_at":"2026-01-01T00:00:00Z"`, `"retired_at":"2026-02-01T00:00:00Z"`)

	again := old.migrate("")
	check.Equal(t, "a repeat", [3]migrated{again.Recall, again.Workflow, again.Notes},
		[3]migrated{{Unchanged: 4}, {Unchanged: 2}, {Unchanged: 2}})
	check.Equal(t, "repeated records", again.Evolution, migrated{Unchanged: 1})
	printed := old.Sh(migrating)
	check.Contains(t, printed, "Left out old/data/nexus.db: Settings", "Private notes", "pair again")
	check.Lacks(t, printed, "platypustext", old.key.String())
	check.Equal(t, "the source", old.state(), before)
	check.Equal(t, "temporary files", old.Sh("ls -A tmp"), "")
	old.CheckNoNoteLeaked()
	for _, plugin := range []string{"notes", "workflow"} {
		check.Equal(t, "an MCP token at the import of "+plugin,
			old.Do(http.MethodPost, "/v1/"+plugin+"/import", "{}").Status, http.StatusUnauthorized)
	}
}

func TestMigrationKeepsWhatHappenedHere(t *testing.T) {
	t.Parallel()
	old := newNexusDock(t)
	old.migrate("")
	old.RecallEdit("replace", testbed.Journal, `"content":"Mine"`).Text(t)
	old.RecallEdit("delete", oldCard, `"content":""`).Text(t)
	old.Sh("nexusd recall purge --yes " + oldCard)
	old.Call("private_note_manage", `{"action":"delete","confirmed":true,"path":"quokkafolder/sealed.md"}`).Text(t)
	old.Call("workflow_template_manage",
		`{"action":"retire","template_id":"rotate-logs","template_version":"1.0.0"}`).Text(t)
	old.put("recall/profile.md", "Likes coffee.")
	old.put("recall/"+testbed.Journal, "Theirs")
	old.put(oldRecordAt, strings.Replace(oldRecord, `"revision":7`, `"revision":6`, 1))

	report := old.migrate("")
	check.Equal(t, "counts", [3]migrated{report.Recall, report.Workflow, report.Notes},
		[3]migrated{{Updated: 1, Unchanged: 1, Kept: 2}, {Unchanged: 1, Kept: 1}, {Unchanged: 1, Kept: 1}})
	check.Contains(t, report.causeOf("recall/"+oldCard), "deleted here")
	check.Contains(t, report.causeOf(oldRecordAt), "different")
	check.Contains(t, old.RecallRead("profile.md"), "coffee")
	check.Contains(t, old.RecallRead(testbed.Journal), "Mine")
	old.note("sealed.md").Fails(t, "NOT_FOUND")

	// The encrypted copy of a note that was edited by hand is older, but has the same time.
	old.put("recall/private-notes/encrypted/quokkafolder/plain.md.age",
		old.encrypted(strings.Replace(oldNote, "platypustext", "older", 1)))
	old.Sh("rm old/recall/private-notes/notes/quokkafolder/plain.md")
	old.put(oldRecordAt, strings.Replace(oldRecord, `"revision":7`, `"revision":8,"of_tomorrow":1`, 1))
	old.put("recall/another.md", "By hand.")
	check.Contains(t, old.Sh(migrating), "is no newer", `unknown field "of_tomorrow"`, "recall/docs/another.md")
	check.Contains(t, old.note("plain.md").Text(t), "platypustext")
	check.Contains(t, old.Sh("nexusd evolution show --json "+oldRecordID), `"revision": 8`)
}

func TestMigrationSaysWhatIsMissing(t *testing.T) {
	t.Parallel()
	old := newNexusDock(t)
	check.Contains(t, old.ShFails("nexusd import nexusdock"), "--recall-dir")
	check.Contains(t, old.ShFails("nexusd import nexusdock --recall-dir old"), "old/recall")
	check.Contains(t, old.ShFails("nexusd import nexusdock --recall-dir old/recall/private-notes/notes"),
		"none of profile.md")
	check.Contains(t, old.ShFails("nexusd import nexusdock --nexus-data old/recall"), "none of nexus.db")
	check.Contains(t, old.ShFails(migrating+" --identity old/recall/profile.md"), "not an age identity")
	check.Lacks(t, old.ShFails(migrating+" --identity "+old.key.String()), old.key.String())
	check.Contains(t, old.ShFails(migrating+" --data-dir old"), "no broker is running")

	old.Sh("mv old/recall/private-notes/.keys/*.txt key.txt; nexusd plugin disable workflow")
	check.Contains(t, old.ShFails(migrating), "rotate-logs@1.0.0.json", "run this again", "sealed.md.AGE", "--identity")
	check.Contains(t, old.note("plain.md").Text(t), "platypustext")
	old.Sh("nexusd plugin enable workflow")
	report := old.migrate("--identity key.txt")
	check.Equal(t, "counts", [2]migrated{report.Workflow, report.Notes},
		[2]migrated{{Imported: 2}, {Imported: 1, Unchanged: 1}})
}

func TestMigrationFinishesAnInterruptedPublish(t *testing.T) {
	t.Parallel()
	old := newNexusDock(t)
	old.put("data/workflow-templates/published/rotate-logs@3.json",
		fmt.Sprintf(oldTemplate, "3", "active", "2026-02-01T00:00:00Z", ""))
	old.put("data/workflow-templates/.publish-intent.json", `{"id":"rotate-logs","version":"1.0.0"}`)
	check.Contains(t, old.Sh(migrating), "retires version 3")
	check.Contains(t, old.Call("workflow_template_manage", `{"action":"get","template_id":"rotate-logs"}`).Text(t),
		`"version":"1.0.0"`)
}
