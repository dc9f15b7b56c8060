package recall

import (
	"net/http"
	"slices"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/sdk/page"
)

func showMove(w http.ResponseWriter, req *http.Request) error {
	target, err := library.CleanPath(req.FormValue("path"))
	if err != nil {
		return err
	}
	return templates.Show(w, "move.html", editor{Path: target, folderAndName: splitPath(target)})
}

func (r *recall) submitMove(w http.ResponseWriter, req *http.Request) error {
	from, err := library.CleanPath(req.FormValue("path"))
	if err != nil {
		return err
	}
	form := editor{Path: from, folderAndName: formPath(req)}
	to := form.path()
	if library.IsDocument(from) {
		to = form.document()
	}
	if to, err = r.move(req.Context(), from, to); err != nil {
		return templates.ShowProblem(w, "move.html", form, err)
	}
	return page.Done(w, pageOf(to), "It is moved.")
}

func (r *recall) submitDelete(w http.ResponseWriter, req *http.Request) error {
	in := confirmed(req, "delete")
	if _, err := r.write(req.Context(), in); err != nil {
		return rewordConflict(err)
	}
	if library.IsDocument(in.Path) {
		return page.Done(w, pageOf(in.Path), "")
	}
	return page.Done(w, page.Link(libraryPage+"/deleted", "path", in.Path), "The folder is deleted.")
}

func (r *recall) submitUndelete(w http.ResponseWriter, req *http.Request) error {
	in := confirmed(req, "undelete")
	if _, err := r.write(req.Context(), in); err != nil {
		return rewordConflict(err)
	}
	return page.Done(w, pageOf(in.Path), "It is back.")
}

// showDeleted lists the last deleted first.
func (r *recall) showDeleted(w http.ResponseWriter, req *http.Request) error {
	target, err := library.Prefix(req.FormValue("path"))
	if err != nil {
		return err
	}
	entries, err := r.catalog.Entries(req.Context(), target)
	if err != nil {
		return err
	}
	deleted := slices.DeleteFunc(slices.Clone(entries), func(e *catalog.Entry) bool { return !e.Deleted() })
	slices.SortStableFunc(deleted, func(a, b *catalog.Entry) int { return b.Deletion.Compare(a.Deletion) })
	view := struct {
		Path string
		Rows []row
		// LastDeleted counts those that the last delete in a folder took, unless that was a move.
		LastDeleted int
		Pager       page.Pager
	}{Path: target, Pager: page.Paginate(req, len(deleted), rowsPerPage)}
	paths := catalog.Paths(deleted[view.Pager.Start:view.Pager.End], true)
	if view.Rows, err = rowsOf(req.Context(), paths); err != nil {
		return err
	}
	if target != "" && view.Pager.Start == 0 && len(view.Rows) > 0 && view.Rows[0].MovedTo == "" {
		view.LastDeleted = len(lastDeleted(target, deleted).paths)
	}
	return templates.Show(w, "deleted.html", view)
}
