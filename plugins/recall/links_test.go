package recall

import (
	"fmt"
	"html"
	"math/rand/v2"
	"net/url"
	"path"
	"regexp"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/sdk"
)

var documentLink = regexp.MustCompile(`<a href="/recall/library\?path=([^"#]+)[^"]*">([^<]*)`)

// linksOn returns where the links in a document's text lead, without recall/.
func (m memory) linksOn(document string) (targets []string) {
	m.t.Helper()
	_, text, _ := strings.Cut(m.visit(pageOf(document)), `<div class="stack footer">`)
	text, _, _ = strings.Cut(text, "</article>")
	return targetsIn(text)
}

func targetsIn(shown string) (targets []string) {
	for _, match := range documentLink.FindAllStringSubmatch(shown, -1) {
		target, _ := url.QueryUnescape(html.UnescapeString(match[1]))
		targets = append(targets, strings.TrimPrefix(target, "recall/"))
	}
	return targets
}

func (m memory) backlinks(document string) []string {
	m.t.Helper()
	_, list, _ := strings.Cut(m.visit(pageOf(document)), `id="backlinks"`)
	return targetsIn(list)
}

func (m memory) move(from, to string) string {
	m.t.Helper()
	shown := m.visit(below("move", from), "folder", path.Dir(to), "name", path.Base(to))
	lacks(m.t, shown, `class="problem"`)
	return shown
}

func TestATitleIsNeverASubheading(t *testing.T) {
	t.Parallel()
	for text, want := range map[string]string{
		"":                                       "File name",
		"Text\n\n## Ingredients":                 "File name",
		"## Tasks\n\n# Later":                    "File name",
		"Part\n---\n\ntext":                      "File name",
		"Intro\n\n# One\n\n# Two":                "File name",
		"```sh\n# comment\n```":                  "File name",
		"- ```\n  # comment\n  ```":              "File name",
		"#tag":                                   "File name",
		"\n# Top\n\n# Two":                       "Top",
		"---\ntitle: Pandoc\n...\ntext\n\n---\n": "Pandoc",
		"+++\ntitle = 'Hugo'\ndate = 2026-01-02\n+++\n## Part": "Hugo",
		"Top\n===":                             "Top",
		"#tag\n\n# Top\n\n## Part":             "Top",
		"---\ntitle: Front\n---\n# Top":        "Front",
		"---\ntitle:\n---\n# Top":              "Top",
		"# **A** [[b|B]] [C](c.md) `d*` 2*3*4": "A B C d* 2*3*4",
	} {
		equal(t, text, catalog.Parse("recall/File name.md", text).Title(), want)
	}
}

func TestAliasesAndTagsAreFoundBeforeMentions(t *testing.T) {
	t.Parallel()
	m := newMemory(t)
	m.put("recall/list.md", "---\naliases:\n  - Zebra crossing\ntags: #okapi #ibex\n---\nSome text here.",
		"recall/inline.md", "Some text here. #garden/tomato `#quince`",
		"recall/mention.md", "zebra okapi tomato")
	for query, want := range map[string]string{
		"zebra crossing": "list mention", "#ibex": "list", "#garden/tomato": "inline mention",
	} {
		equal(t, query, m.found(query), want)
	}
	equal(t, "tags", catalog.Parse("a.md", "# H\n#a/b, #12 c#d `#e`\n\n    #include\n\n#Été #a/b").Tags(), "[a/b Été]")
}

func TestALinkOpensTheNearestNote(t *testing.T) {
	t.Parallel()
	m := newMemory(t)
	m.put("recall/Plan.md", "x", "recall/v/far/Plan.md", "x", "recall/v/a/deep/er/Plan.md", "x",
		"recall/v/Kubernetes.md", "---\naliases: [K8s, \"Smith, J\"]\n---\nx", "recall/v/v1.2 notes.md", "x",
		"recall/v/a/Both.txt", "x", "recall/v/a/Both.md", "x", "recall/v/Café.md", "x",
		"recall/v/a/b/from.md", "---\nup: \"[[Kubernetes]]\"\n---\n[[PLAN]] [[far/plan#H|x]] [[k8s]] [[Smith, J]] "+
			"[[v1.2 notes]] [[both]] [[../Both.txt]] [[cafe\u0301]] [x](../Both) [[recall/Plan]]")
	equal(t, "links", m.linksOn("recall/v/a/b/from.md"), "[v/a/deep/er/Plan.md v/far/Plan.md v/Kubernetes.md "+
		"v/Kubernetes.md v/v1.2 notes.md v/a/Both.md v/a/Both.txt v/Café.md v/a/Both.md Plan.md v/Kubernetes.md]")
}

func TestANoteShowsWhatLinksToIt(t *testing.T) {
	t.Parallel()
	m := newMemory(t)
	m.put("recall/v/Target.md", "---\nalias: Goal\n---\n[[Target]]", "recall/v/sub/Target.md", "x",
		"recall/v/wiki.md", "[[target#H|x]] [[Target]]", "recall/v/alias.md", "[[Goal]]",
		"recall/v/sub/relative.md", "[x](../Target.md#h)", "recall/v/front.md", "---\nup: '[[Target]]'\n---\nx",
		"recall/v/nested.md", "- a\n\n\t- ![[Target]]", "recall/v/gone.md", "[[Target]]",
		"recall/v/sub/nearer.md", "[[Target]]", "recall/v/plain.txt", "[[Target]]",
		"recall/v/code.md", "`[[Target]]` \\[[Target]]\n\n    [[Target]]\n\n> ~~~\n> [[Target]]\n> ~~~")
	m.write("delete", "recall/v/gone.md")
	equal(t, "backlinks", m.backlinks("recall/v/Target.md"),
		"[v/alias.md v/front.md v/nested.md v/sub/relative.md v/wiki.md]")
	m.put("recall/v/wiki.md", "no more")
	equal(t, "after an edit", len(m.backlinks("recall/v/Target.md")), 4)
}

func TestAMoveRewritesLinksAndNoOtherByte(t *testing.T) {
	t.Parallel()
	const before = "---\nup: '[[Old]]'\n---\n[[Old]] ![[old#H|shown]] " +
		"`[[Old]]`\n\n|[[Old\\|a]]|[x](Old.md#h \"T\")|\n" +
		"[y](<./Old.md>) [[Other]]\n\n[r]: Old.md\n"
	const after = "---\nup: '[[Jo''s é]]'\n---\n[[Jo's é]] ![[Jo's é#H|shown]] `[[Old]]`\n\n" +
		"|[[Jo's é\\|a]]|[x](sub/Jo's%20é.md#h \"T\")|\n[y](<sub/Jo's%20é.md>) [[Other]]\n\n[r]: sub/Jo's%20é.md\n"
	forms := func(text string) map[string]string {
		crlf := strings.ReplaceAll(text, "\n", "\r\n")
		utf16, _ := unicode.UTF16(unicode.BigEndian, unicode.UseBOM).NewEncoder().String(crlf)
		return map[string]string{
			"recall/v/lf.md": text, "recall/v/crlf.md": "\ufeff" + crlf, "recall/v/utf16.md": utf16,
			"recall/v/mixed.md": strings.Replace(text, "\n", "\r\n", 4), "recall/v/Other.md": "[[Nothing]]",
		}
	}
	files := forms(before)
	files["recall/v/Old.md"] = "[o](Other.md) [[Other]]"
	m := newMemory(t)
	m.importFiles(files)
	m.move("recall/v/Old.md", "recall/v/sub/Jo's é")
	want := forms(after)
	want["recall/v/sub/Jo's é.md"] = "[o](../Other.md) [[Other]]"
	equal(t, "files", m.exported(), want)
}

func TestEveryLinkLeadsToTheSameNoteAfterAnyMoves(t *testing.T) {
	t.Parallel()
	random := rand.New(rand.NewPCG(21, 2))
	pick := func(from ...string) string { return from[random.IntN(len(from))] }
	folder := func() string { return pick("a", "a/b", "a/b/c d", "e", "e/b") }
	name := func() string { return pick("One", "two", "Three 3", "index") }
	m := newMemory(t)
	files := map[string]string{}
	for range 14 {
		text := ""
		for range 5 {
			text += pick("[["+name()+"]]", "[[b/"+name()+"#h|x]]", "[x](<../"+name()+".md>)", "[x](<"+name()+".md>)",
				"[[../"+name()+"]]") + " "
		}
		files["recall/v/"+folder()+"/"+name()+".md"] = text
	}
	m.importFiles(files)
	links := map[string][]string{}
	for file := range files {
		links[file] = m.linksOn(file)
	}
	now := map[string]string{} // by the first path
	for file := range files {
		now[file] = file
	}
	moves := 0
	for range 40 {
		from, to := "recall/v/"+folder(), pick("recall/v/", "recall/w/")+folder()
		if random.IntN(4) > 0 {
			from, to = from+"/"+name()+".md", to+"/"+name()+".md"
		}
		if strings.Contains(m.visit(below("move", from), "folder", path.Dir(to), "name", path.Base(to)), "problem") {
			continue
		}
		moves++
		for first, at := range now {
			if rest, ok := strings.CutPrefix(at, from); ok && (rest == "" || rest[0] == '/') {
				now[first] = to + rest
			}
		}
		for first, targets := range links {
			got := m.linksOn(now[first])
			for i, target := range targets {
				if want, existed := now["recall/"+target]; existed {
					equal(t, fmt.Sprint(from, " to ", to, ": ", m.raw(now[first])), "recall/"+got[i], want)
				}
			}
		}
	}
	equal(t, "some moves are made", moves > 5, true)
}

func TestALinkToAnOldNameFollowsTheMoves(t *testing.T) {
	t.Parallel()
	m := newMemory(t)
	m.put("recall/v/First.md", "x")
	m.move("recall/v/First.md", "recall/v/Second")
	m.move("recall/v/Second.md", "recall/v/sub/Third")
	m.put("recall/v/late.md", "[[First]] [x](Second.md)")
	equal(t, "links", m.linksOn("recall/v/late.md"), "[v/sub/Third.md v/sub/Third.md]")
	equal(t, "backlinks", m.backlinks("recall/v/sub/Third.md"), "[v/late.md]")
	contains(t, m.visit(pageOf("recall/v/First.md")), ">recall/v/sub/Third.md</a>")
}

func (m memory) actions(document string) []string {
	m.t.Helper()
	return m.call("recall_maintain", args{"action": "history", "path": document}).each("revisions", "action")
}

func TestHistoryFollowsAMove(t *testing.T) {
	t.Parallel()
	m := newMemory(t)
	m.put("recall/a.md", "first", "recall/a.md", "second")
	m.move("recall/a.md", "recall/b")
	m.put("recall/b.md", "third")
	m.move("recall/b.md", "recall/c")
	equal(t, "history", m.actions("recall/c.md"), "[move replace move replace replace]")
	for size := 1; size < 4; size++ {
		equal(t, "in pages", m.pages(args{"action": "history", "path": "recall/c.md", "max_entries": size},
			"revisions", "revision"), "[5 4 3 2 1]")
	}
	contains(t, m.visit(below("history", "recall/c.md", "revision", 1), "seen", 5), "c.md · Revision 6", "first")

	contains(t, m.visit(below("history", "recall/a.md", "revision", 2), "seen", 3), "c.md · Revision 7", "second")
	m.refused("recall_read", args{"path": "recall/a.md"}, sdk.NotFound, "moved")
	m.refused("recall_write", edit("undelete", "recall/a.md"), sdk.NotFound, "moved to recall/b.md")
	m.refused("recall_write", edit("undelete", "recall"), sdk.NotFound, "Nothing")

	m.put("recall/a.md", "a stranger")
	equal(t, "restored at", m.write("restore", "recall/a.md", "revision", 1).text("path"), "recall/c.md")
	equal(t, "the two", m.found("first")+m.found("stranger"), "ca")

	m.purge("recall/c.md")
	for _, old := range []string{"recall/a.md", "recall/b.md", "recall/c.md"} {
		for revision := 1; revision <= 3; revision++ {
			m.refused("recall_read", args{"path": old, "revision": revision}, sdk.NotFound)
		}
	}
	equal(t, "after a purge", m.found("first")+m.found("stranger"), "ca")
}

func TestMovingOntoADeletedNameAndBack(t *testing.T) {
	t.Parallel()
	m := newMemory(t)
	m.put("recall/old.md", "obsolete", "recall/draft.md", "sketch", "recall/draft.md", "final",
		"recall/from.md", "[[draft]]")
	m.write("delete", "recall/old.md")
	contains(t, m.move("recall/draft.md", "recall/old"), "final")
	equal(t, "its own history", m.actions("recall/old.md"), "[move replace replace]")
	contains(t, m.visit(below("history", "recall/old.md", "revision", 1)), "sketch")
	contains(t, m.visit(below("edit", "recall/old.md"), "seen", 2, "text", "late"), "409")
	contains(t, m.visit(below("deleted", "")), "Undelete recall/old (deleted).md")
	m.write("undelete", "recall/old (deleted).md")
	equal(t, "the deleted one's", m.actions("recall/old (deleted).md"), "[undelete delete replace]")

	contains(t, m.move("recall/old.md", "recall/draft"), "final")
	contains(t, m.raw("recall/from.md"), "[[draft]]")
	equal(t, "history", m.actions("recall/draft.md"), "[move move replace replace]")
	for _, path := range []string{"recall/draft.md", "recall/old.md"} {
		equal(t, "restored at", m.write("restore", path, "revision", 1).text("path"), "recall/draft.md")
	}
	m.write("restore", "recall/old (deleted).md", "revision", 1)
	equal(t, "both", m.found("sketch")+", "+m.found("obsolete"), "draft, old (deleted)")

	m.write("delete", "recall/draft.md")
	m.put("recall/new.md", "young")
	m.move("recall/new.md", "recall/draft")
	contains(t, m.visit(below("history", "recall/draft.md")), "The text is the same", "Revision 1<")
	m.purge("recall")
	equal(t, "after a purge", m.found("young")+fmt.Sprint(m.actions("recall/draft.md")), "draft[move]")
}

func TestAnEditFollowsItsDocumentsMove(t *testing.T) {
	t.Parallel()
	m := newMemory(t)
	m.put("recall/a.md", "---\n---\none\n\ntwo")
	m.move("recall/a.md", "recall/b")
	contains(t, m.visit(below("edit", "recall/a.md"), "seen", 1, "text", "one\n\n2\n"), "b.md · Revision 3")
	m.move("recall/b.md", "recall/c")
	m.write("patch", "recall/c.md", "old", "one", "new", "1")
	contains(t, m.visit(below("edit", "recall/b.md"), "seen", 3, "text", "one\n\nII\n"), "409", "Merge both",
		`action="`+below("edit", "recall/c.md"))
	equal(t, "no second one", m.pages(args{"action": "list", "prefix": "recall"}, "entries", "path"), "[recall/c.md]")
}
