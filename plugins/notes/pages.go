package notes

import (
	"context"
	"embed"
	"net/http"

	"github.com/nexusd/nexusd/sdk"
	sdkpage "github.com/nexusd/nexusd/sdk/page"
)

const listPage, rowsOfAPage = "/notes", 50

//go:embed pages
var pageFiles embed.FS

var templates = sdkpage.Parse(pageFiles, "pages/*.html", nil)

var errGone = sdk.Errorf(sdk.NotFound, "There is no such note. It may have been deleted.")

// Only a POST can bring a note's text, so no link, prefetch or reload of a list does.
func addPages(p *sdk.Plugin, v *vault) {
	p.AddPage(sdk.Page{Path: listPage, Title: "Private notes"}, sdkpage.Routes(map[string]sdkpage.Handler{
		"GET " + listPage:            v.showList,
		"GET " + listPage + "/new":   showNew,
		"POST " + listPage + "/new":  v.submitNew,
		"GET " + listPage + "/{id}":  v.serveNote,
		"POST " + listPage + "/{id}": v.serveNote,
	}))
}

func pageOfNote(id string) string { return listPage + "/" + id }

type listView struct {
	report
	Query string
	Rows  []summary
	Pager sdkpage.Pager
	// Cut says that the search has found as many as it returns.
	Cut bool
}

func (v *vault) showList(w http.ResponseWriter, r *http.Request) (err error) {
	ctx, view := r.Context(), listView{Query: oneLine(r.FormValue("q"))}
	view.report, err = v.status(ctx, "check", 0)
	if sdk.Code(err) == codeIdentityInvalid {
		return templates.ShowProblem(w, "locked.html", nil, err)
	}
	if err != nil {
		return err
	}
	if view.Query != "" {
		found, problem := v.search(ctx, view.Query, maxResults)
		view.Rows, view.Cut = found.Results, found.Count == maxResults
		return templates.ShowProblem(w, "list.html", view, problem)
	}
	x, err := v.open(ctx)
	if err != nil {
		return err
	}
	notes := x.sorted()
	view.Pager = sdkpage.Paginate(r, len(notes), rowsOfAPage)
	view.Rows = pageOf(notes[view.Pager.Start:view.Pager.End], 0).Notes
	return templates.Show(w, "list.html", view)
}

func (v *vault) byID(ctx context.Context, id string) (*note, error) {
	x, err := v.open(ctx)
	if err != nil {
		return nil, err
	}
	for _, n := range x.byPath {
		if n.id == id {
			return n, nil
		}
	}
	return nil, errGone
}

type noteView struct {
	Note    summary
	Damaged bool
	// Revealed is nil until the owner asks.
	Revealed *editor
}

func (v *vault) serveNote(w http.ResponseWriter, r *http.Request) error {
	ctx, do := r.Context(), r.PostFormValue("do")
	if do == "save" {
		return v.submitEdit(w, r)
	}
	n, err := v.byID(ctx, r.PathValue("id"))
	if err != nil {
		return err
	}
	view := noteView{Note: n.summarize(0), Damaged: n.damaged}
	switch do {
	case "reveal", "edit":
		if view.Revealed, err = v.reveal(ctx, n); err == nil && do == "edit" {
			return templates.Show(w, "editor.html", view.Revealed)
		}
	case "delete":
		if _, err = v.delete(ctx, n.Path, true); err == nil {
			return sdkpage.Done(w, listPage, "The note is deleted.")
		}
	}
	return templates.ShowProblem(w, "note.html", view, err)
}
