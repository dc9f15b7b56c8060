package notes

import (
	"fmt"
	"html"
	"math/rand/v2"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var formField = regexp.MustCompile(
	`(?s)<input [^>]*name="(\w+)" value="([^"]*)"|<textarea [^>]*name="(\w+)"[^>]*>\n(.*?)</textarea>`)

// saving is what a browser sends from an editor, once changes are typed: alternating names and values.
func saving(editor string, changes ...string) []string {
	fields := slices.Concat([]string{"do", "save"}, changes) // the first of a name counts
	for _, found := range formField.FindAllStringSubmatch(editor, -1) {
		fields = append(fields, found[1]+found[3],
			strings.ReplaceAll(html.UnescapeString(found[2]+found[4]), "\n", "\r\n"))
	}
	return fields
}

func TestOnlyAnAuditedPostShowsANotesText(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	contains(t, f.Visit(listPage).Body, "no private note yet")
	id := f.do(writingOf("home/router.md", "---\ntitle: <i>Router\npin: 4711x\n---\n<b>hunter2",
		args{"summary": "Admin page", "tags": []string{"net"}})).ID
	for _, target := range []string{
		listPage, listPage + "?q=admin", listPage + "?q=" + id, pageOfNote(id), pageOfNote(id) + "?do=reveal",
		pageOfNote(id) + "?do=delete",
	} {
		shown := f.Visit(target).Body
		contains(t, shown, "&lt;i&gt;Router", "Admin page", "net")
		lacks(t, shown, "hunter2", "4711x", "<i>")
	}
	contains(t, f.Visit(listPage+"?q=hunter2").Body, "No note has that")
	contains(t, f.Visit(listPage+"?q=%3F").Body, "needs a letter or digit", `value="?"`)
	equal(t, len(f.Audited()), 1)
	for i, do := range []string{"reveal", "edit"} {
		contains(t, f.Visit(pageOfNote(id), "do", do).Body, "&lt;b&gt;hunter2", "pin: 4711x")
		equal(t, f.Audited()[1+i:], []string{"notes.read " + id})
	}
	contains(t, f.Visit(pageOfNote(id), "do", "delete").Notice, "deleted")
	equal(t, f.Audited()[3:], []string{"notes.delete " + id})
	equal(t, f.Visit(pageOfNote(id), "do", "reveal").Status, 404)
}

func TestANoteIsAddedAndEditedInThePage(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	adding := saving(f.Visit(listPage+"/new").Body, "title", "Wi-Fi", "summary", "At home", "tags", "a, b,", "text",
		"one\r\ntwo")
	note := f.Visit(listPage+"/new", adding...).Target
	const path = "services/wi-fi.md"
	equal(t, note, pageOfNote(f.do(readingOf(path)).ID))
	contains(t, f.do(readingOf(path)).Content, "summary: 'At home'", "tags: ['a', 'b']", "\n\none\ntwo")
	contains(t, f.Visit(listPage+"/new", adding...).Body, "already has a note", "one\ntwo", `value="At home"`)
	contains(t, f.Visit(listPage+"/new", "title", "?", "text", "kept").Body, "needs a letter", "kept")

	editor := f.Visit(note, "do", "edit").Body
	contains(t, f.Visit(note, saving(editor, "others", "# a comment")...).Body, "lines of YAML", "# a comment")
	contains(t, f.Visit(note, saving(editor, "title", "WLAN", "summary", "", "tags", "", "text", "three")...).Notice,
		"saved")
	contains(t, f.do(readingOf(path)).Content, "title: 'WLAN'\nsummary: ''", "tags: []", "\n\nthree")

	refused := f.Visit(note, saving(editor, "text", "mine")...).Body
	contains(t, refused, "has changed since", "Overwrite")
	equal(t, f.body(path), "three")
	f.Visit(note, saving(refused)...)
	equal(t, f.body(path), "mine")

	f.Visit(note, "do", "delete")
	refused = f.Visit(note, saving(editor, "text", "late")...).Body
	contains(t, refused, "deleted meanwhile", `action="/notes/new"`)
	f.Visit(listPage+"/new", saving(refused)...)
	equal(t, f.body(path), "late")
}

func TestSavingAnUntouchedEditorChangesNothing(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	random := rand.New(rand.NewPCG(3, 7))
	pieces := []string{"\n", "---\n", "---\ntitle: Inner\n---\n", "</textarea>", "&amp;", " ", "密码", "a: b\n", `"`, "+"}
	headers := []string{"", "pin: 0012\n", "type: login\nhosts: [a, b]\n", "key: |\n  one\n  ---\n"}
	timeless := func() string {
		return regexp.MustCompile(`updated_at: .*`).ReplaceAllString(f.do(readingOf("a.md")).Content, "")
	}
	for i := range 16 {
		content := "---\ntitle: It's <A>\ntags: ['x, y', z]\n" + headers[i%len(headers)] + "---\n\n"
		for range random.IntN(6) {
			content += pieces[random.IntN(len(pieces))]
		}
		note := pageOfNote(f.do(writingOf("a.md", content, nil)).ID)
		before := timeless()
		contains(t, f.Visit(note, saving(f.Visit(note, "do", "edit").Body)...).Notice, "saved")
		equal(t, timeless(), before)
		f.Visit(note, "do", "delete")
	}
}

func TestTheListIsPagedAndTellsOfDamageAndAMissingKey(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	key := keyFile(t, newIdentity().String())
	equal(t, f.setIdentityFile(key), nil)
	var ids []string
	for i := range rowsPerPage + 1 {
		ids = append(ids, f.do(writingOf(fmt.Sprintf("n%02d.md", i), "text", args{"title": "Bank"})).ID)
	}
	contains(t, f.Visit(listPage+"?page=2").Body, "51–51 of 51", ids[rowsPerPage], "a file that you supplied")

	f.damage(flipping(-1), metadataKey(ids[0]), documentKey(ids[1]))
	contains(t, f.Visit(pageOfNote(ids[1]), "do", "reveal").Body, "is damaged", "Delete")
	contains(t, f.Visit(listPage+"?q=damaged").Body, "are damaged", ids[0])
	contains(t, f.Visit(pageOfNote(ids[0]), saving(f.Visit(pageOfNote(ids[0]), "do", "edit").Body)...).Body, "<h2>Bank")
	lacks(t, f.Visit(listPage).Body, "are damaged")

	equal(t, os.Remove(key), nil)
	contains(t, f.Visit(listPage).Body, "no such file", "The notes are locked")
}

func TestOnlyTheSameTitleClashes(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	create := func(title string) string {
		return f.Visit(listPage+"/new", "folder", "keys", "title", title, "text", "for "+title).Body
	}
	for _, title := range []string{"C++", "C#", "C"} {
		lacks(t, create(title), "already has")
	}
	equal(t, f.body("keys/c.md")+f.body("keys/c-2.md")+f.body("keys/c-3.md"), "for C++for C#for C")
	contains(t, create("c#"), "already has a note with this title")

	f.do(writingOf("keys/c.md", "kept", args{"title": "Renamed", "overwrite": true}))
	for title, want := range map[string]string{"C++": "notes/keys/c-4.md", "C#": "notes/keys/c-2.md"} {
		equal(t, f.do(writingOf("", "new", args{"title": title, "category": "keys", "overwrite": true})).Path, want)
	}
	equal(t, f.body("keys/c.md"), "kept")
}
