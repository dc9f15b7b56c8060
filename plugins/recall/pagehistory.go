package recall

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/aymanbagabas/go-udiff"

	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/plugins/recall/internal/markdown"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/page"
)

const (
	revisionsPerPage = 15
	contextLines     = 3
	maxDiffLines     = 5000
)

type historyView struct {
	// Now is the Latest, or the document that the Chosen revision has become by a move.
	Latest, Chosen, Now library.Document
	Revisions           []library.Revision
	// Older and Newer are revisions on the neighbouring pages of the list, or zero.
	Older, Newer int
	// View is "" for the revision's own change, "restore" for what restoring it would change, or "text".
	View       string
	Difference *difference
	Shown      *rendered
}

func (r *recall) showHistory(w http.ResponseWriter, req *http.Request, problem error) error {
	ctx := req.Context()
	latest, err := find(ctx, req.FormValue("path"))
	if err != nil {
		return err
	}
	if latest.Number == 0 || latest.Purged {
		return page.Done(w, pageOf(latest.Path), "")
	}
	view := historyView{Latest: latest, View: req.FormValue("view")}
	chosen := cmp.Or(number(req, "revision"), latest.Number)
	if view.Chosen, err = latest.At(ctx, chosen); sdk.Code(err) == sdk.NotFound {
		problem = sdk.Errorf(sdk.NotFound, "It has no revision %d. This is its latest.", chosen)
		view.Chosen = latest
	} else if err != nil {
		return err
	}
	if view.Now, err = latest.Successor(ctx, view.Chosen.Number); err != nil {
		return err
	}
	// The list shows the page that has the chosen revision. A move may have skipped numbers, so they are counted.
	all, _, err := latest.History(ctx, latest.Number, latest.Number-view.Chosen.Number+revisionsPerPage+1)
	if err != nil {
		return err
	}
	at := max(slices.IndexFunc(all, func(r library.Revision) bool { return r.Number == view.Chosen.Number }), 0)
	start := at - at%revisionsPerPage
	end := min(start+revisionsPerPage, len(all))
	view.Revisions = all[start:end]
	if start > 0 {
		view.Newer = all[start-1].Number
	}
	if end < len(all) {
		view.Older = all[end].Number
	}
	switch {
	case view.View == "text":
		view.Shown, err = r.render(ctx, view.Chosen.Path, view.Chosen.Text())
	case view.View == "restore" && view.Restorable():
		view.Difference = compare(textOf(view.Now), view.Chosen.Text())
	default:
		view.View = ""
		before, err := latest.At(ctx, cmp.Or(view.Chosen.Continues, view.Chosen.Number-1))
		if sdk.Code(err) == sdk.NotFound { // it is the first, or the one before was purged
			before, err = library.Document{}, nil
		}
		view.Difference = compare(textOf(before), textOf(view.Chosen))
		problem = cmp.Or(err, problem)
	}
	return templates().For(req).ShowProblem(w, "history.html", view, cmp.Or(err, problem))
}

// Restorable reports whether the chosen revision is an earlier state of the document.
func (v historyView) Restorable() bool { return v.Chosen.Exists() && v.Chosen.Number < v.Latest.Number }

// textOf is empty for a deleted document.
func textOf(d library.Document) string {
	if !d.Exists() {
		return ""
	}
	return d.Text()
}

func (r *recall) submitRestore(w http.ResponseWriter, req *http.Request) error {
	in := confirmed(req, "restore")
	in.Revision = number(req, "revision")
	out, err := r.write(req.Context(), in)
	if err != nil {
		return rewordConflict(err)
	}
	return page.Done(w, pageOf(fmt.Sprint(out["path"])), fmt.Sprintf("Revision %d is restored.", in.Revision))
}

// difference is a diff for reading.
type difference struct {
	Hunks          []hunk
	Added, Removed int
	// Omitted counts the lines past maxDiffLines.
	Omitted int
}

type hunk struct {
	// Line is its first in the newer text.
	Line  int
	Lines []diffLine
}

// diffLine is Before, Changed and After. Changed is set where a line was reworded.
type diffLine struct {
	// Kind is insert, delete or equal.
	Kind                   string
	Before, Changed, After string
}

func compare(old, next string) *difference {
	// the edits are of this very text
	unified, _ := udiff.ToUnifiedDiff("", "", old, udiff.Lines(old, next), contextLines)
	d := &difference{}
	budget := maxDiffLines
	for _, h := range unified.Hunks {
		lines := make([]diffLine, len(h.Lines))
		for i, line := range h.Lines {
			lines[i] = diffLine{Kind: line.Kind.String(), Before: strings.TrimSuffix(line.Content, "\n")}
			switch line.Kind {
			case udiff.Insert:
				d.Added++
			case udiff.Delete:
				d.Removed++
			}
		}
		markRewording(lines)
		shown := min(len(lines), budget)
		budget -= shown
		d.Omitted += len(lines) - shown
		if shown > 0 {
			d.Hunks = append(d.Hunks, hunk{h.ToLine, lines[:shown]})
		}
	}
	return d
}

// markRewording pairs the lines of each run of deletions with those of as many insertions after it.
func markRewording(lines []diffLine) {
	run := func(start int, kind string) (length int) {
		for start+length < len(lines) && lines[start+length].Kind == kind {
			length++
		}
		return length
	}
	for at := 0; at < len(lines); at++ {
		removed := run(at, udiff.Delete.String())
		if removed > 0 && run(at+removed, udiff.Insert.String()) == removed {
			for i := at; i < at+removed; i++ {
				markWords(&lines[i], &lines[i+removed])
			}
		}
		at += removed
	}
}

// markWords sets apart what lies between the first and the last words that two lines share.
func markWords(old, next *diffLine) {
	a := strings.SplitAfter(old.Before, " ")
	b := strings.SplitAfter(next.Before, " ")
	first, last := library.CommonEnds(a, b)
	if first+last == 0 {
		return
	}
	for line, words := range map[*diffLine][]string{old: a, next: b} {
		line.Before = strings.Join(words[:first], "")
		line.Changed = strings.Join(words[first:len(words)-last], "")
		line.After = strings.Join(words[len(words)-last:], "")
	}
}

// merge makes both changes of a text, unless they touch the same line.
func merge(base, theirs, yours string) (merged string, ok bool) {
	base = markdown.EndLine(base) // or two last lines would join
	a := udiff.Lines(base, markdown.EndLine(theirs))
	b := udiff.Lines(base, markdown.EndLine(yours))
	// Merge would cut some overlapping edits to fit.
	for _, x := range a {
		if slices.ContainsFunc(b, func(y udiff.Edit) bool { return x != y && x.Start < y.End && y.Start < x.End }) {
			return "", false
		}
	}
	edits, ok := udiff.Merge(a, b)
	merged, err := udiff.Apply(base, edits)
	return merged, ok && err == nil
}
