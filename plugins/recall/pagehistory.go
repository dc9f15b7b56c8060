package recall

import (
	"cmp"
	"context"
	"fmt"
	"net/http"

	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/page"
)

const revisionsOfAPage = 15

type historyView struct {
	Latest, Chosen library.Document
	Revisions      []library.Revision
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
	view, chosen := historyView{Latest: latest, View: req.FormValue("view")}, cmp.Or(number(req, "revision"),
		latest.Number)
	if view.Chosen, err = latest.At(ctx, chosen); sdk.Code(err) == sdk.NotFound {
		problem, view.Chosen = sdk.Errorf(sdk.NotFound, "It has no revision %d. This is its latest.", chosen), latest
	} else if err != nil {
		return err
	}
	if err := view.list(ctx); err != nil {
		return err
	}
	switch {
	case view.View == "text":
		view.Shown, err = r.render(ctx, latest.Path, view.Chosen.Text())
	case view.View == "restore" && view.Restorable():
		view.Difference = compare(textOf(latest), view.Chosen.Text())
	default:
		view.View = ""
		view.Difference, err = changeOf(ctx, latest, view.Chosen)
	}
	return templates.ShowProblem(w, "history.html", view, cmp.Or(err, problem))
}

// Restorable reports whether the chosen revision is an earlier state of the document.
func (v historyView) Restorable() bool { return v.Chosen.Exists() && v.Chosen.Number < v.Latest.Number }

// list reads the page of revisions that has the chosen one.
func (v *historyView) list(ctx context.Context) (err error) {
	first := v.Chosen.Number + (v.Latest.Number-v.Chosen.Number)%revisionsOfAPage
	v.Revisions, err = v.Latest.History(ctx, first, revisionsOfAPage+1)
	if len(v.Revisions) > revisionsOfAPage {
		v.Revisions, v.Older = v.Revisions[:revisionsOfAPage], v.Revisions[revisionsOfAPage].Number
	}
	if first < v.Latest.Number {
		v.Newer = first + 1
	}
	return err
}

// textOf is empty for a deleted document.
func textOf(d library.Document) string {
	if !d.Exists() {
		return ""
	}
	return d.Text()
}

// changeOf takes all of a revision for new if none before it is kept.
func changeOf(ctx context.Context, latest, revision library.Document) (*difference, error) {
	before, err := latest.At(ctx, revision.Number-1)
	if sdk.Code(err) == sdk.NotFound {
		before, err = library.Document{}, nil
	}
	return compare(textOf(before), textOf(revision)), err
}

func (r *recall) submitRestore(w http.ResponseWriter, req *http.Request) error {
	in := confirmed(req, "restore")
	in.Revision = number(req, "revision")
	if _, err := r.write(req.Context(), in); err != nil {
		return forOwner(err)
	}
	return page.Done(w, pageOf(in.Path), fmt.Sprintf("Revision %d is restored.", in.Revision))
}
