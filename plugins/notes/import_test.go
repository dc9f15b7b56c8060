package notes

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
)

const importedPath = "notes/quokka/router.md"

func importedNote(updated, body string) string {
	return "---\ntitle: 'Wombat''s router'\ntype: private-note\ncontains_secret: true\ntags: [home]\n" +
		"created_at: 2025-01-02T03:04:05Z\nupdated_at: " + updated + "-02-03T04:05:06Z\n---\n\n" + body
}

func (f *fixture) importNote(path, content string, dryRun bool) string {
	f.t.Helper()
	_, answer, err := f.post("/v1/notes/import",
		string(must(json.Marshal(ImportRequest{Path: path, Content: []byte(content), DryRun: dryRun}))))
	equal(f.t, err, nil)
	return answer
}

func TestImportKeepsANoteAsItWas(t *testing.T) {
	f := newFixture(t)
	text := importedNote("2026", "platypus\n")
	contains(t, f.importNote(importedPath, text, true), `"imported"`)
	equal(t, f.stored(), map[string]string{})
	contains(t, f.importNote(importedPath, "\ufeff"+strings.ReplaceAll(text, "\n", "\r\n"), false), `"imported"`)
	equal(t, f.do(readingOf(importedPath)).Content, text)
	before := f.stored()
	contains(t, f.importNote(importedPath, text, false), `"unchanged"`)
	equal(t, f.stored(), before)
	lacks(t, fmt.Sprint(before, f.Audited()), "quokka", "Wombat", "platypus")
	contains(t, fmt.Sprint(f.Audited()), "notes.import note_")

	contains(t, f.importNote("odd.md", strings.Replace(text, "tags:", "url: a: b\ntags:", 1), false), `"imported"`)
	found := f.do(args{"action": "search", "query": "wombat"}).Results
	equal(t, len(found), 2)
	for _, note := range found {
		contains(t, string(must(json.Marshal(note))), "Wombat's router", "2026-02-03T04:05:06Z", `["home"]`,
			`"contains_secret":true`)
	}
}

func TestImportGivesWayToWhatHappenedHere(t *testing.T) {
	f := newFixture(t)
	f.importNote(importedPath, importedNote("2025", "first"), false)
	contains(t, f.importNote(importedPath, importedNote("2026", "second"), false), `"updated"`)
	contains(t, f.importNote(importedPath, importedNote("2025", "first"), false), `"kept"`, "newer")
	equal(t, f.body(importedPath), "second")

	f.do(writingOf(importedPath, "mine", args{"overwrite": true}))
	contains(t, f.importNote(importedPath, importedNote("2099", "third"), false), `"kept"`, "changed here")
	equal(t, f.body(importedPath), "mine")
	f.do(args{"action": "delete", "confirmed": true, "path": importedPath})
	contains(t, f.importNote(importedPath, importedNote("2026", "second"), false), `"kept"`, "deleted here")
	f.refuses(readingOf(importedPath), codeNotFound)

	f.do(writingOf("own.md", "mine", nil))
	contains(t, f.importNote("own.md", importedNote("2099", "theirs"), false), `"kept"`)
	equal(t, f.body("own.md"), "mine")
}

func TestImportRefusesWhatIsNoNote(t *testing.T) {
	f := newFixture(t)
	contains(t, f.importNote("../a.md", "text", false), codeInvalidPath)
	contains(t, f.importNote("", importedNote("2026", "text"), false), codeMissingPath)
	contains(t, f.importNote("a.md", "caf\xe9", false), "UTF-8")
	contains(t, f.importNote("a.md", strings.Repeat("x", maxBody+1), false), "1 MiB")
	equal(t, f.stored(), map[string]string{})
}
