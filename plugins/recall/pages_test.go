package recall

import (
	"context"
	"fmt"
	"html"
	"math/rand/v2"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/page"
	"github.com/nexusd/nexusd/sdk/sdktest"
	"github.com/nexusd/nexusd/sdk/vectors"
)

// visit is Visit as one text, with the status first.
func (m memory) visit(target string, fields ...any) string {
	m.t.Helper()
	var form []string
	for _, field := range fields {
		form = append(form, fmt.Sprint(field))
	}
	got := m.Visit(target, form...)
	return fmt.Sprint(got.Status, "\n", got.Body)
}

// below is the URL of one of the library's pages, for a place.
func below(name, place string, more ...any) string {
	return page.Link(libraryPage+"/"+name, append(more, "path", place)...)
}

var lacks = sdktest.Lacks

// textArea is what a browser would find in a page's editor.
func textArea(shown string) string {
	return html.UnescapeString(regexp.MustCompile(`(?s)<textarea[^>]*>\n(.*)</textarea>`).FindStringSubmatch(shown)[1])
}

func TestEachPageHasAnEmptyStateAndRefusesABadPath(t *testing.T) {
	t.Parallel()
	m := newMemory(t)
	for target, want := range map[string]string{
		libraryPage: "nexusd recall import", pageOf("recall/none"): "no documents", pageOf("recall/none.md"): "404",
		below("history", "recall/none.md"): "Write it",
		below("edit", "recall/none.md"):    "Write it", below("deleted", ""): "Nothing is deleted",
		below("search", ""): "Ask with", below("search", "", "q", "x"): "Nothing matches",
		below("search", "", "q", "?"): "no word", cardsPage: "No card waits", vectorPage: "Embeddings are unavailable",
		below("other", ""): "no such page",
	} {
		contains(t, m.visit(target), want)
	}
	for _, name := range []string{"", "new", "edit", "move", "history", "deleted", "search"} {
		contains(t, m.visit(below(name, "recall/../a.md", "q", "x")), "400", "starts with a dot")
	}
}

func TestADocumentIsRenderedAndItsLinksOpenDocuments(t *testing.T) {
	t.Parallel()
	m := newMemory(t)
	m.put("recall/ops/Proxy Notes.md", "x", "recall/a/index.md", "x", "recall/a/b/index.md", "x", "recall/a/é.md", "x",
		"recall/a/plain.txt", "*as* <typed>",
		"recall/a/b/<i>.md", "---\nowner: <b>me</b>\ntags: [x, y]\n---\n# <u>Title\n\n[[proxy notes#Ports|wiki]] "+
			"[[index]] [up](../index.md#top) [short](Proxy%20Notes.md) "+
			"[accent](../e%CC%81.md) [[Unwritten]] ![[cat.png]] [out](../../../../x.md) "+
			"![far](https://a.example/i.png) <script>a()</script>")
	shown := m.visit(pageOf("recall/a/b/<i>.md"))
	for label, to := range map[string]string{
		"wiki": "recall/ops/Proxy Notes.md", "index": "recall/a/b/index.md", "up": "recall/a/index.md",
		"short": "recall/ops/Proxy Notes.md", "accent": "recall/a/é.md", "Unwritten": "recall/a/b/Unwritten.md",
	} {
		heading := map[string]string{"wiki": "#h-ports", "up": "#h-top"}[label]
		contains(t, shown, `<a href="`+pageOf(to)+heading+`">`+label+"</a>")
	}
	contains(t, shown, "<dt>owner</dt><dd>&lt;b&gt;me", "<dd>x, y</dd>", "![[cat.png]] out ")
	lacks(t, shown, "<i>", "<u>", "<script", "<img")
	equal(t, "titles", strings.Count(shown, "&lt;u&gt;Title"), 1)
	contains(t, m.visit(pageOf("recall/a/plain.txt")), "<pre>*as* &lt;typed&gt;")
}

func TestALongFolderIsShownInParts(t *testing.T) {
	t.Parallel()
	m := newMemory(t)
	for i := range 70 {
		m.put(fmt.Sprintf("recall/many/%02d.md", i), fmt.Sprint("# Note ", i))
	}
	m.put("recall/many/z-z/a.md", "x", "recall/many/z/a.md", "x", "recall/many/z/b/c.md", "x")
	m.write("delete", "recall/many/00.md")
	first := m.visit(pageOf("recall/many"))
	contains(t, first, "72 documents", "1 deleted", "1–50 of 71", "z/</strong></a><small>2 documents", "Note 48<")
	lacks(t, first, "Note 0<", "Note 49<")
	equal(t, "by name", strings.Index(first, "z/<") < strings.Index(first, "z-z/<"), true)
	contains(t, m.visit(pageOf("recall/many")+"&page=2"), "Note 49<", "Note 69<")
	tree := m.visit(pageOf("recall/many/40.md"))
	contains(t, tree, `aria-current="page"><span>40.md`, "30.md", "49.md", "51 more")
	lacks(t, tree, "29.md", "50.md")
}

func TestCreatingADocument(t *testing.T) {
	t.Parallel()
	m := newMemory(t)
	form := below("new", "")
	contains(t, m.visit(form), `value="recall/docs/inbox"`)
	contains(t, m.visit(form, "folder", "recall/ops", "text", "# My Plan\n\n*Soon*", "preview", 1), "<em>Soon</em>",
		`data-guard="unsaved"`)
	m.refused("recall_read", args{"path": "recall/ops/my-plan.md"}, sdk.NotFound)
	m.visit(form, "folder", " /recall/ops/ ", "text", "# My Plan\r\n\r\nSoon")
	contains(t, m.raw("recall/ops/my-plan.md"), "status: active", "# My Plan\n\nSoon\n")
	contains(t, m.visit(form, "name", "profile", "text", "Me"), "profile.md · Revision 1")
	for why, fields := range map[string][2]string{
		"Choose another name": {"my-plan", "\n</textarea> again"}, "starts with a dot": {"../x", "x"},
		"blank": {"x", " "}, "1 MiB": {"x", strings.Repeat("x", library.MaxSize)},
		"private note": {"x", "ghp_" + strings.Repeat("a1", 18)},
	} {
		refused := m.visit(form, "folder", "recall/ops", "name", fields[0], "text", fields[1])
		contains(t, refused, why, `value="`+fields[0]+`"`)
		equal(t, "the text", textArea(refused), fields[1])
	}
}

func TestTheEditorReportsAConflictAndLosesNothing(t *testing.T) {
	t.Parallel()
	m := newMemory(t)
	form := below("edit", opsPage)
	m.put(opsPage, "---\nk: v\n---\nport: 80\n\nhost: a")
	equal(t, "the text", textArea(m.visit(form)), m.raw(opsPage))
	contains(t, m.visit(form, "seen", 1, "text", m.raw(opsPage)), "Revision 1")
	m.visit(form, "seen", 1, "text", "port: 80\r\n\r\nhost: a\r\n")
	equal(t, "without its front matter", m.raw(opsPage), "port: 80\n\nhost: a\n")
	contains(t, m.visit(form, "seen", 2, "text", " "), "400", "blank")

	const mine = "port: 443\n\nhost: a\n"
	m.write("patch", opsPage, "old", "host: a", "new", "host: b")
	for _, button := range []string{"save", "preview"} {
		refused := m.visit(form, "seen", 2, "text", mine, button, 1)
		contains(t, refused, "409", "<ins>host: <mark>b</mark></ins>", `name="seen" value="2"`,
			`name="merge" value="3"`, `name="overwrite" value="3"`)
		equal(t, "the text", textArea(refused), mine)
	}
	merged := m.visit(form, "seen", 2, "text", mine, "merge", 3)
	contains(t, merged, `name="seen" value="3"`)
	equal(t, "merged", textArea(merged), "port: 443\n\nhost: b\n")
	equal(t, "stored", m.raw(opsPage), "port: 80\n\nhost: b\n")

	m.write("patch", opsPage, "old", "80", "new", "81")
	for _, button := range []string{"merge", "overwrite"} {
		again := m.visit(form, "seen", 2, "text", mine, button, 3)
		contains(t, again, "409", "the same lines", `name="overwrite" value="4"`)
		lacks(t, again, "Merge both")
	}
	m.visit(form, "seen", 2, "text", mine, "overwrite", 4)
	equal(t, "overwritten", m.raw(opsPage), mine)

	m.write("delete", opsPage)
	contains(t, m.visit(form, "seen", 5, "text", "kept"), "409", "is deleted", "\nkept</textarea>")
	contains(t, m.visit(form, "seen", 5, "text", "kept", "overwrite", 6), "Revision 7")
}

func TestAMergeHasEveryLineThatEitherAdded(t *testing.T) {
	t.Parallel()
	random := rand.New(rand.NewPCG(9, 1))
	merges := 0
	base := strings.Fields("a b c d e f g h")
	change := func(who string) []string {
		lines := slices.Clone(base)
		for i := range random.IntN(3) {
			at := random.IntN(len(lines))
			lines = slices.Replace(lines, at, at+random.IntN(2), []string{fmt.Sprint(who, i)}[:random.IntN(2)]...)
		}
		return lines
	}
	for range 2000 {
		theirs := change("t")
		yours := change("y")
		merged, ok := merge(strings.Join(base, "\n"), strings.Join(theirs, "\n"), strings.Join(yours, "\n"))
		if !ok {
			continue
		}
		merges++
		want := slices.DeleteFunc(slices.Concat(theirs, yours), func(line string) bool {
			return slices.Contains(base, line) && slices.Contains(theirs, line) != slices.Contains(yours, line)
		})
		equal(t, fmt.Sprint(theirs, yours), slices.Sorted(strings.FieldsSeq(merged)),
			slices.Compact(slices.Sorted(slices.Values(want))))
	}
	equal(t, "most merge", merges > 1500, true)
}

func TestHistoryShowsAndRestoresRevisions(t *testing.T) {
	t.Parallel()
	m := newMemory(t)
	for i := 1; i <= 20; i++ {
		m.put(opsPage, fmt.Sprintf("It is <b> number %d now.", i))
	}
	contains(t, m.visit(below("history", opsPage)),
		"<del>It is &lt;b&gt; number <mark>19 </mark>now.</del>", "Revision 6<", "revision=5\">Older")
	older := below("history", opsPage, "revision", 2)
	contains(t, m.visit(older), "<mark>1 </mark>", "Revision 5<", "revision=6\">Newer")
	contains(t, m.visit(older+"&view=restore"), "<del>It is &lt;b&gt; number <mark>20 ")
	contains(t, m.visit(older+"&view=text"), "<p>It is &lt;b&gt; number 2 now.</p>")
	contains(t, m.visit(below("history", opsPage, "revision", 99)), "404", "no revision 99")
	contains(t, m.visit(older, "seen", 19), "409", "has changed")
	contains(t, m.visit(older, "seen", 20), "Revision 21 · Restored", "number 2 now")

	long := compare("", strings.Repeat("x\n", maxDiffLines+7))
	equal(t, "a long one", fmt.Sprint(long.Added, len(long.Hunks[0].Lines), long.Omitted), "5007 5000 7")
}

func TestMovingDeletingAndUndeleting(t *testing.T) {
	t.Parallel()
	m := newMemory(t)
	m.put("recall/a/one.md", "first", "recall/a/one.md", "second", "recall/a/two.md", "two", "recall/b/two.md", "other")
	text := m.raw("recall/a/one.md")
	for why, fields := range map[string][3]string{
		"already exists":          {"recall/a/one.md", "recall/a", "two"},
		"recall/b/two.md already": {"recall/a", "recall", "b"}, "into itself": {"recall/a", "recall/a", "c"},
		"where it is": {"recall/a", "recall", "a"}, "must be profile.md": {"recall/a", "", "a"},
		"may not end": {"recall/a", "recall", "a.md"},
		"no document": {"recall/none", "recall", "c"},
		"400 bytes":   {"recall/a", "recall/" + strings.Repeat("x", 200), strings.Repeat("y", 190)},
	} {
		contains(t, m.visit(below("move", fields[0]), "folder", fields[1], "name", fields[2]), why,
			`value="`+fields[2]+`"`)
	}
	m.visit(below("move", "recall/a/one.md"), "folder", "recall/b", "name", "uno")
	equal(t, "moved", m.raw("recall/b/uno.md")+m.found("second"), text+"b/uno")
	m.refused("recall_read", args{"path": "recall/a/one.md"}, sdk.NotFound, "moved to recall/b/uno.md")
	contains(t, m.visit(pageOf("recall/a/one.md")), "is now", url.QueryEscape("recall/b/uno.md"))
	contains(t, m.visit(below("history", "recall/b/uno.md")), "It came from recall/a/one.md")
	contains(t, m.visit(below("history", "recall/a/one.md", "revision", 1)), "<ins>first")
	contains(t, m.visit(below("move", "recall/b"), "folder", "recall/c", "name", "d"), "2 documents")

	contains(t, m.visit(below("delete", "recall/a/two.md"), "seen", 7), "409")
	contains(t, m.visit(below("delete", "recall/a/two.md"), "seen", 1), "This document is deleted")
	contains(t, m.visit(below("undelete", "recall/a/two.md"), "seen", 2), "Revision 3 · Undeleted")
	contains(t, m.visit(below("delete", "recall/c")), "404")
	contains(t, m.visit(below("delete", "recall/c"), "x", 1), "Undelete the last 2")
	equal(t, "gone", m.found("second"), "")
	m.visit(below("undelete", "recall/c"), "x", 1)
	equal(t, "back", m.found("second"), "c/d/uno")
}

func TestAFolderMovesInSeveralBatches(t *testing.T) {
	t.Parallel()
	m := newMemory(t)
	for i := range 40 {
		m.put(fmt.Sprintf("recall/a/%d.md", i), fmt.Sprint("number ", i))
	}
	contains(t, m.visit(below("move", "recall/a"), "folder", "recall", "name", "b"), "<small>40 documents")
	for i := range 40 {
		contains(t, m.raw(fmt.Sprintf("recall/b/%d.md", i)), fmt.Sprintln("number", i))
	}
	contains(t, m.visit(pageOf("recall/a")), "0 documents", "40 deleted or moved")
}

func TestReviewingCards(t *testing.T) {
	t.Parallel()
	m := newMemory(t)
	path := m.call("recall_write", args{
		"target": "card", "action": "create", "confirmed": true, "title": "Reload <it>",
		"content": "Reload the proxy after a change.",
	}).text("card.path")
	offered := func() bool {
		shared, err := m.SharedContext(sdktest.Owner, name)
		return err == nil && strings.Contains(string(shared), path)
	}
	contains(t, m.visit(cardsPage), "To review (1)", "Reload &lt;it&gt;", "<p>Reload the proxy", `name="evidence"`)
	m.write("append", path, "append", "status: slipped in")
	contains(t, m.visit(cardsPage, "path", path, "seen", 1, "status", "active", "evidence", "Seen"), "409",
		"slipped in", `value="Seen"`)
	contains(t, m.visit(cardsPage, "path", path, "seen", 2, "status", "splendid"), "400")
	equal(t, "offered before its review", offered(), false)
	contains(t, m.visit(cardsPage, "path", path, "seen", 2, "status", "active", "evidence", "Seen: twice"),
		"To review (0)", "In use (1)")
	equal(t, "offered after it", offered(), true)
	m.visit(cardsPage, "path", path, "seen", 3, "status", "verified")
	contains(t, m.raw(path), "status: verified", "verified_at: 2", `evidence: "Seen: twice"`, "status: slipped in")
	contains(t, m.visit(cardsPage+"?show=retired", "path", path, "seen", 4, "status", "archived"), "Retired (1)",
		"Review again")

	m.put(path, "---\nstatus: inbox\nstatus: inbox\n---\n"+strings.Repeat("long ", 1000))
	contains(t, m.visit(cardsPage, "path", path, "seen", 6, "status", "active"), "status twice", "only its start")
}

func TestSearchHighlightsAndExplainsItsHits(t *testing.T) {
	t.Parallel()
	standIn := sdk.New(vectors.Plugin)
	answer := make(chan vectors.Answer, 1)
	sdk.AddMethod(standIn, vectors.SearchMethod, func(context.Context, vectors.Query) (vectors.Answer, error) {
		return <-answer, nil
	})
	m := newMemory(t, standIn)
	const house = "# House\n\nSweep.\n\n## Garage\n\nOil the automobile."
	m.put("recall/house.md", house, "recall/cars.md", "# Cars\n\n<b>Washing</b> a car needs pg_restore and 反向代理.")

	answer <- vectors.Answer{Status: vectors.Status{State: vectors.NotConfigured}}
	contains(t, m.visit(below("search", "", "q", "wash cars pg_restore 反向代理 nedes")),
		"<strong><mark>Cars</mark>", "&lt;b&gt;<mark>Washing</mark>&lt;/b&gt; a <mark>car</mark>",
		"<mark>pg_restore</mark>", "<mark>反向代理</mark>")
	answer <- vectors.Answer{Status: vectors.Status{State: vectors.NotConfigured}}
	contains(t, m.visit(vectorPage+"?q=car"), "Embeddings are off", "No embeddings", "<strong>1.8</strong>")

	answer <- vectors.Answer{Status: vectors.Status{State: vectors.Ready, Model: "tiny", Items: 2, Total: 2},
		Hits: []vectors.Hit{
			{ID: "recall/house.md", Cosine: 0.9, Closeness: 0.4, Offset: strings.Index(house, "## Garage"),
				Sequence: 1},
			{ID: "recall/cars.md", Cosine: 0.5, Closeness: 0.35, Sequence: 2},
		}}
	hits := strings.Split(m.visit(vectorPage+"?q=car"), "<article")
	contains(t, hits[0], "2 of 2 documents embedded with tiny")
	contains(t, hits[1], "recall/cars.md", "<strong>2.8</strong>", "adds 1.8", "adds 1.0", "Similarity 0.500",
		"Has car (file name, title, body, as a phrase)")
	contains(t, hits[2], "Not among the best by its words", "Similarity 0.900",
		"<strong>Garage</strong> · Oil the automobile.")
}
