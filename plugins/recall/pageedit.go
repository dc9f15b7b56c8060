package recall

import (
	"cmp"
	"context"
	"net/http"
	"path"
	"slices"
	"strings"

	"github.com/dustin/go-humanize/english"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/page"
)

// folderAndName is a path as a form has it.
type folderAndName struct{ Folder, Name string }

func splitPath(target string) folderAndName {
	at := strings.LastIndexByte(target, '/')
	return folderAndName{target[:max(at, 0)], target[at+1:]}
}

func formPath(req *http.Request) folderAndName {
	return folderAndName{strings.TrimSpace(req.PostFormValue("folder")), strings.TrimSpace(req.PostFormValue("name"))}
}

func (d folderAndName) path() string {
	return strings.TrimPrefix(strings.Trim(d.Folder, "/")+"/"+d.Name, "/")
}

// document is path, with an extension if the name has none.
func (d folderAndName) document() string {
	if library.IsDocument(d.Name) {
		return d.path()
	}
	return d.path() + ".md"
}

// atFault puts the refusal of a path beside the folder if no name would do there, or else beside the name.
func (d folderAndName) atFault(err error) error {
	if _, errFolder := library.DocumentPath(folderAndName{d.Folder, "a.md"}.path()); errFolder != nil {
		return page.At("folder", err)
	}
	return page.At("name", err)
}

// atText puts the refusal of a text beside it, in words for a person.
func atText(err error) error {
	if err == nil || sdk.Code(err) == sdk.Conflict {
		return err
	}
	message := strings.Replace(sdk.Message(err), " with private_note_manage", "", 1)
	return page.At("text", sdk.Errorf(sdk.Code(err), "%s", message))
}

// editor is the form that edits or moves a document, which is new if it has no Path.
type editor struct {
	Path string
	folderAndName
	Text string
	// Seen is the revision that the text started from.
	Seen     int
	Unsaved  bool
	Preview  *rendered
	Conflict *conflict
	Merged   bool
}

// conflict is what happened to a document while it was being edited.
type conflict struct {
	Latest library.Document
	// Theirs is the change since, and Yours what saving would do to that.
	Theirs, Yours *difference
	Mergeable     bool
	merged        string
}

// formText fails for a form that net/http would take for an empty one.
func formText(req *http.Request) (string, error) {
	if req.ParseForm() != nil {
		return "", sdk.Errorf(sdk.TooLarge,
			"The form is far over the 1 MiB that a document may have, or is damaged. Go back for your text.")
	}
	return page.Text(req, "text"), nil
}

func showNew(w http.ResponseWriter, req *http.Request) error {
	target, err := library.Prefix(req.FormValue("path"))
	if err != nil {
		return err
	}
	form := editor{folderAndName: folderAndName{Folder: cmp.Or(target, library.Inbox)}}
	if library.IsDocument(target) {
		form.folderAndName = splitPath(target)
	}
	return templates().For(req).Show(w, "editor.html", form)
}

func (r *recall) submitNew(w http.ResponseWriter, req *http.Request) error {
	text, err := formText(req)
	if err != nil {
		return err
	}
	form := editor{folderAndName: formPath(req), Text: text, Unsaved: true}
	in := confirmed(req, "create")
	named := form.folderAndName
	named.Name = cmp.Or(named.Name, slug(catalog.Parse(".md", text).Title()), uniqueName())
	in.Content = text
	in.Path, err = library.DocumentPath(named.document())
	switch {
	case err != nil:
		err = named.atFault(err)
	case req.PostForm.Has("preview"):
		form.Preview, err = r.render(req.Context(), in.Path, text)
	default:
		if _, err = r.write(req.Context(), in); err == nil {
			return page.Done(w, pageOf(in.Path), "The document is created.")
		} else if sdk.Code(err) == library.AlreadyExists {
			err = page.At("name", library.ExistsError(in.Path, "Choose another name."))
		} else {
			err = atText(err)
		}
	}
	return templates().For(req).ShowProblem(w, "editor.html", form, err)
}

func showEditor(w http.ResponseWriter, req *http.Request) error {
	d, err := find(req.Context(), req.FormValue("path"))
	if err != nil {
		return err
	}
	if !d.Exists() {
		return page.Done(w, pageOf(d.Path), "")
	}
	return templates().For(req).Show(w, "editor.html", editor{Path: d.Path, Text: d.Text(), Seen: d.Number})
}

// submitEdit takes the buttons preview, merge and overwrite, or else saves. The
// last two name the revision that a conflict showed, so a later one is a new conflict.
func (r *recall) submitEdit(w http.ResponseWriter, req *http.Request) error {
	text, formErr := formText(req)
	path, err := library.DocumentPath(req.FormValue("path"))
	if err := cmp.Or(formErr, err); err != nil {
		return err
	}
	ctx := req.Context()
	form := editor{Path: path, Text: text, Seen: number(req, "seen"), Unsaved: true}
	if err := form.followMove(ctx); err != nil {
		return templates().For(req).ShowProblem(w, "editor.html", form, err)
	}
	path = form.Path
	var problem error
	switch {
	case req.PostForm.Has("preview"):
		form.Preview, problem = r.render(ctx, path, text)
	case !req.PostForm.Has("merge"):
		var notice string
		notice, problem = r.save(ctx, path, text, cmp.Or(number(req, "overwrite"), form.Seen))
		if problem == nil {
			return page.Done(w, pageOf(path), notice)
		}
		problem = atText(problem)
	}
	form.Conflict, err = form.conflict(ctx)
	if c := form.Conflict; c != nil && c.Mergeable && c.Latest.Number == number(req, "merge") {
		form = editor{
			Path: path, Text: c.merged, Seen: c.Latest.Number, Unsaved: true, Preview: form.Preview, Merged: true,
		}
	} else if c != nil && (problem == nil || sdk.Code(problem) == sdk.Conflict) {
		problem = sdk.Errorf(sdk.Conflict,
			"The document has changed since you opened it. Your text is below, and is not saved yet.")
	}
	return templates().For(req).ShowProblem(w, "editor.html", form, cmp.Or(err, problem))
}

// followMove makes the form that of its document's new path, if that has moved since the editor was opened.
func (e *editor) followMove(ctx context.Context) error {
	d, err := library.Get(ctx, e.Path)
	if err != nil || d.Number == e.Seen {
		return err
	}
	seen, err := d.At(ctx, e.Seen)
	if sdk.Code(err) == sdk.NotFound || err == nil && seen.Path != e.Path { // purged, or another has moved here
		e.Seen = 0
		return nil
	}
	now, errNow := d.Successor(ctx, e.Seen)
	if err := cmp.Or(err, errNow); err != nil || now.Path == e.Path {
		return err
	}
	e.Path = now.Path
	if now.Exists() && now.Text() == seen.Text() {
		e.Seen = now.Number
	}
	return nil
}

// save takes text as the whole document, since the editor shows the front matter too.
func (r *recall) save(ctx context.Context, path, text string, seen int) (notice string, err error) {
	if isBlank(text) {
		return "", sdk.Invalidf("The text is blank. To remove the document, use Delete on its page.")
	}
	o, err := r.change(ctx, writeInput{Action: "replace", ExpectedRevision: &seen}, path, true,
		func(library.Document) (string, error) { return firstText(text), nil })
	if o.after.Number == o.before.Number {
		return "Nothing was changed.", err
	}
	return "The document is saved.", err
}

// conflict is nil while the document is at the revision that the editor has seen.
func (e editor) conflict(ctx context.Context) (*conflict, error) {
	latest, err := library.Get(ctx, e.Path)
	if err != nil || latest.Number == e.Seen {
		return nil, err
	}
	c := &conflict{Latest: latest}
	if !latest.Exists() || len(e.Text) > library.MaxSize {
		return c, nil
	}
	c.Yours = compare(latest.Text(), e.Text)
	seen, err := latest.At(ctx, e.Seen)
	if sdk.Code(err) == sdk.NotFound { // purged
		return c, nil
	} else if err == nil {
		c.Theirs = compare(seen.Text(), latest.Text())
		c.merged, c.Mergeable = merge(seen.Text(), latest.Text(), e.Text)
	}
	return c, err
}

func showMove(w http.ResponseWriter, req *http.Request) error {
	target, err := library.CleanPath(req.FormValue("path"))
	if err != nil {
		return err
	}
	return templates().For(req).Show(w, "move.html", editor{Path: target, folderAndName: splitPath(target)})
}

func (r *recall) submitMove(w http.ResponseWriter, req *http.Request) error {
	from, err := library.CleanPath(req.FormValue("path"))
	if err != nil {
		return err
	}
	form := editor{Path: from, folderAndName: formPath(req)}
	to := form.path()
	if library.IsDocument(from) && !library.IsDocument(to) {
		to += path.Ext(from)
	}
	relinked := 0
	if to, err = library.CleanPath(to); err == nil {
		relinked, err = r.move(req.Context(), from, to)
	}
	switch {
	case err != nil:
		return templates().For(req).ShowProblem(w, "move.html", form, form.atFault(err))
	case relinked > 0:
		return page.Done(w, pageOf(to),
			"It is moved, and the links in "+english.Plural(relinked, "document", "")+" are updated.")
	}
	return page.Done(w, pageOf(to), "It is moved.")
}

func (r *recall) submitDelete(w http.ResponseWriter, req *http.Request) error {
	in := confirmed(req, "delete")
	if _, err := r.write(req.Context(), in); err != nil {
		return rewordConflict(err)
	}
	if in.ExpectedRevision != nil || library.IsDocument(in.Path) {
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
	entries, err := r.catalog.Files(req.Context(), target)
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
	return templates().For(req).Show(w, "deleted.html", view)
}
