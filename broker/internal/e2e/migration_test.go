package e2e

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
		`"status":"active","policy_version":"v1","revision":7,"created_at":"2026-01-01T00:00:00Z","updated_at":"2026-02-01T00:00:00Z",` +
		`"applied_operations":[{"id":"op_12345678","digest":"9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08"}]}`
	oldTemplate = `{"id":"rotate-logs","version":%q,"title":"Rotate logs","status":%q,"match":{"keywords":["logs"],"type":"ops"},` +
		`"completion_conditions":["Disk use < 80%%"],"steps":[{"id":"run","title":"Rotate","phase":"execute"}],"published_at":%q%s}`
)

// oldBroker is NexusDock's two folders.
type oldBroker struct {
	*hub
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

func newOldBroker(t *testing.T) oldBroker {
	h := newHub(t)
	o := oldBroker{h, filepath.Join(filepath.Dir(h.stateDir), "old"), value(age.GenerateX25519Identity())}
	for name, content := range map[string]string{
		"recall/profile.md": "Likes tea.",
		"recall/" + journal: asOnWindows("# Journal\n"),
		"recall/" + oldCard: "---\ntype: recall-card\nstatus: active\n---\n\n# Reload\n\nReload the proxy.\n",
		"recall/stray.TXT":  "By hand.",
		oldRecordAt:         asOnWindows(oldRecord + "\n"),

		"recall/private-notes/notes/quokkafolder/plain.md":          asOnWindows(oldNote),
		"recall/private-notes/encrypted/quokkafolder/plain.md.age":  o.encrypted("stale"),
		"recall/private-notes/encrypted/quokkafolder/sealed.md.AGE": o.encrypted(oldNote),
		"recall/private-notes/.keys/private-notes-age-identity.txt": asOnWindows("# a key\n" + o.key.String() + "\n"),

		"data/workflow-templates/published/rotate-logs@1.0.0.json": fmt.Sprintf(oldTemplate, "1.0.0", "active",
			"2026-02-01T00:00:00Z", ""),
		"data/workflow-templates/published/rotate-logs@2.0.0.JSON": asOnWindows(
			fmt.Sprintf(oldTemplate, "2.0.0", "retired", "2026-01-01T00:00:00Z",
				`,"retired_at":"2026-02-01T00:00:00Z"`)),
	} {
		o.put(name, content)
	}
	return o
}

func (o oldBroker) put(name, content string) {
	path := filepath.Join(o.dir, name)
	must(os.MkdirAll(filepath.Dir(path), 0o700))
	must(os.WriteFile(path, []byte(content), 0o600))
}

func (o oldBroker) encrypted(text string) string {
	var sealed bytes.Buffer
	w := value(age.Encrypt(&sealed, o.key.Recipient()))
	value(w.Write([]byte(text)))
	must(w.Close())
	return sealed.String()
}

func (o oldBroker) state() (all string) {
	must(filepath.WalkDir(o.dir, func(path string, entry fs.DirEntry, err error) error {
		info := value(entry.Info())
		all += fmt.Sprintln(path, info.Mode(), info.Size(), info.ModTime())
		return err
	}))
	return all
}

func (o oldBroker) migrate(flags string) migration {
	o.t.Helper()
	return decode[migration](o.sh(migrating + " --json " + flags))
}

func (o oldBroker) note(name string) outcome {
	return o.call(notesTool, `{"action":"read","path":"quokkafolder/`+name+`"}`)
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
	o := newOldBroker(t)
	leftOut := map[string]string{"recall/recall/docs/link.md": "link", "recall/private-notes/notes/link.md": "link"}
	for _, c := range [][3]string{
		{"recall/.git/", "", "history"},
		{"recall/recall/docs/huge.md", strings.Repeat("x", 1<<20+1), "1 MiB"},
		{"recall/Private Notes copy/", "By hand, with no front matter.", "private notes"},
		{"recall/private-notes/notes/quokkafolder/sealed.md", "", "empty"},
		{"recall/recall/docs/copied.md", oldNote, "private note"},
		{"recall/recall/docs/key.txt", o.key.String(), "an age key"},
		{"recall/recall/managed/lifecycle/evo_00000000000000aa.json", `{"evolution_id":`, "damaged"},
		{
			"recall/recall/managed/lifecycle/evo_bad.json", strings.Replace(oldRecord, oldRecordID, "evo_bad", 1),
			"evolution_id",
		},
		{"recall/private-notes/RULES.md", "Rules", "generates"},
		{"recall/private-notes/notes/huge.md", strings.Repeat("x", 3<<20), "too large"},
		{"recall/private-notes/encrypted/cut.md.age", o.encrypted(oldNote)[:250], "damaged"},
		{"data/nexus.db", "SQLite", "devices"},
		{"data/secrets/mcp-access-token", "0123", "token create"},
		{"data/workflow-templates/drafts/", "", "Drafts"},
		{"data/workflow-templates/published/bad@1.json", `{"id":"bad","version":"1"}`, "title is required"},
	} {
		leftOut[c[0]] = c[2]
		if strings.HasSuffix(c[0], "/") {
			c[0] += "inside.md"
		}
		o.put(c[0], c[1])
	}
	o.sh("cd old/recall; for d in recall/docs private-notes/notes; do ln -s " +
		"$PWD/private-notes/notes/quokkafolder/plain.md $d/link.md; done; mkdir ~/tmp")
	leftOut["recall/private-notes/.keys/private-notes-age-identity.txt"] = "only opens"
	before := o.state()

	dry := o.migrate("--dry-run")
	o.call("recall_read", `{"path":"profile.md"}`).fails(t, "NOT_FOUND")
	o.note("plain.md").fails(t, "NOT_FOUND")
	o.call("workflow_template_manage", `{"action":"get","template_id":"rotate-logs"}`).fails(t, "NOT_FOUND")
	o.refused("nexusd evolution show " + oldRecordID)
	report := decode[migration](o.sh("TMPDIR=~/tmp " + migrating + " --json"))
	equal(t, "the dry run", encode(dry), encode(report))
	equal(t, "counts", [3]migrated{report.Recall, report.Workflow, report.Notes},
		[3]migrated{{Imported: 4}, {Imported: 2}, {Imported: 2}})
	for name, cause := range leftOut {
		contains(t, report.causeOf(name), cause)
	}
	equal(t, "left out", len(report.LeftOut), len(leftOut))

	equal(t, "records", report.Evolution, migrated{Imported: 1})
	contains(t, encode(decode[any](o.sh("nexusd evolution show --json "+oldRecordID))), `"revision":7`, "op_12345678",
		"9f86d081", "2026-02-01T00:00:00Z")
	contains(t, o.recallSearch("proxy"), oldCard)
	contains(t, o.recallRead("recall/docs/stray.TXT"), "By hand.")
	for _, name := range []string{"plain.md", "sealed.md"} {
		equal(t, name, decode[struct{ Content string }](o.note(name).text(t)).Content, oldNote)
	}
	contains(t, o.call("workflow_template_manage", `{"action":"get","template_id":"rotate-logs"}`).text(t),
		"sha256:b5585642ecf95e6bd63292bcf45526b24c232647404f61e61fa36ee78b50852d",
		`"published_at":"2026-02-01T00:00:00Z"`)
	contains(t, o.call("workflow_template_manage",
		`{"action":"get","template_id":"rotate-logs","template_version":"2.0.0"}`).text(t),
		`"status":"retired"`, `"published_at":"2026-01-01T00:00:00Z"`, `"retired_at":"2026-02-01T00:00:00Z"`)

	again := o.migrate("")
	equal(t, "a repeat", [3]migrated{again.Recall, again.Workflow, again.Notes},
		[3]migrated{{Unchanged: 4}, {Unchanged: 2}, {Unchanged: 2}})
	equal(t, "repeated records", again.Evolution, migrated{Unchanged: 1})
	printed := o.sh(migrating)
	contains(t, printed, "Left out old/data/nexus.db: Settings", "Private notes", "pair again")
	lacks(t, printed, "platypustext", o.key.String())
	equal(t, "the source", o.state(), before)
	equal(t, "temporary files", o.sh("ls -A tmp"), "")
	o.leaksNoNote()
	for _, plugin := range []string{"notes", "workflow"} {
		equal(t, "an MCP token at the import of "+plugin, o.do(http.MethodPost, "/v1/"+plugin+"/import", "{}").status,
			http.StatusUnauthorized)
	}
}

func TestMigrationKeepsWhatHappenedHere(t *testing.T) {
	t.Parallel()
	o := newOldBroker(t)
	o.migrate("")
	o.recallEdit("replace", journal, `"content":"Mine"`).text(t)
	o.recallEdit("delete", oldCard, `"content":""`).text(t)
	o.sh("nexusd recall purge --yes " + oldCard)
	o.call(notesTool, `{"action":"delete","confirmed":true,"path":"quokkafolder/sealed.md"}`).text(t)
	o.call("workflow_template_manage",
		`{"action":"retire","template_id":"rotate-logs","template_version":"1.0.0"}`).text(t)
	o.put("recall/profile.md", "Likes coffee.")
	o.put("recall/"+journal, "Theirs")
	o.put(oldRecordAt, strings.Replace(oldRecord, `"revision":7`, `"revision":6`, 1))

	report := o.migrate("")
	equal(t, "counts", [3]migrated{report.Recall, report.Workflow, report.Notes},
		[3]migrated{{Updated: 1, Unchanged: 1, Kept: 2}, {Unchanged: 1, Kept: 1}, {Unchanged: 1, Kept: 1}})
	contains(t, report.causeOf("recall/"+oldCard), "deleted here")
	contains(t, report.causeOf(oldRecordAt), "different")
	contains(t, o.recallRead("profile.md"), "coffee")
	contains(t, o.recallRead(journal), "Mine")
	o.note("sealed.md").fails(t, "NOT_FOUND")

	// The encrypted copy of a note that was edited by hand is older, but has the same time.
	o.put("recall/private-notes/encrypted/quokkafolder/plain.md.age",
		o.encrypted(strings.Replace(oldNote, "platypustext", "older", 1)))
	o.sh("rm old/recall/private-notes/notes/quokkafolder/plain.md")
	o.put(oldRecordAt, strings.Replace(oldRecord, `"revision":7`, `"revision":8,"of_tomorrow":1`, 1))
	o.put("recall/another.md", "By hand.")
	contains(t, o.sh(migrating), "is no newer", `unknown field "of_tomorrow"`, "recall/docs/another.md")
	contains(t, o.note("plain.md").text(t), "platypustext")
	contains(t, o.sh("nexusd evolution show --json "+oldRecordID), `"revision": 8`)
}

func TestMigrationSaysWhatIsMissing(t *testing.T) {
	t.Parallel()
	o := newOldBroker(t)
	contains(t, o.refused("nexusd import nexusdock"), "--recall-dir")
	contains(t, o.refused("nexusd import nexusdock --recall-dir old"), "old/recall")
	contains(t, o.refused("nexusd import nexusdock --recall-dir old/recall/private-notes/notes"), "none of profile.md")
	contains(t, o.refused("nexusd import nexusdock --nexus-data old/recall"), "none of nexus.db")
	contains(t, o.refused(migrating+" --identity old/recall/profile.md"), "not an age identity")
	lacks(t, o.refused(migrating+" --identity "+o.key.String()), o.key.String())
	contains(t, o.refused(migrating+" --data-dir old"), "no broker is running")

	o.sh("mv old/recall/private-notes/.keys/*.txt key.txt; nexusd plugin disable workflow")
	contains(t, o.refused(migrating), "rotate-logs@1.0.0.json", "run this again", "sealed.md.AGE", "--identity")
	contains(t, o.note("plain.md").text(t), "platypustext")
	o.sh("nexusd plugin enable workflow")
	report := o.migrate("--identity key.txt")
	equal(t, "counts", [2]migrated{report.Workflow, report.Notes},
		[2]migrated{{Imported: 2}, {Imported: 1, Unchanged: 1}})
}

func TestMigrationFinishesAnInterruptedPublish(t *testing.T) {
	t.Parallel()
	o := newOldBroker(t)
	o.put("data/workflow-templates/published/rotate-logs@3.json",
		fmt.Sprintf(oldTemplate, "3", "active", "2026-02-01T00:00:00Z", ""))
	o.put("data/workflow-templates/.publish-intent.json", `{"id":"rotate-logs","version":"1.0.0"}`)
	contains(t, o.sh(migrating), "retires version 3")
	contains(t, o.call("workflow_template_manage", `{"action":"get","template_id":"rotate-logs"}`).text(t),
		`"version":"1.0.0"`)
}
