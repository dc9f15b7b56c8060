package recall

import (
	"cmp"
	"context"
	"embed"
	"html/template"
	"net/http"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/page"
)

// A search hit's link, /?path=PATH#recall/library, arrives at libraryPage.
const (
	libraryPage  = "/recall/library"
	cardsPage    = "/recall/cards"
	transferPage = "/recall/transfer"
	vectorPage   = "/recall/vector"
)

const rowsPerPage = 50

//go:embed pages
var pageFiles embed.FS

var templates = sync.OnceValue(func() page.Templates {
	return page.Parse(pageFiles, "pages/*.html", template.FuncMap{
		"open": pageOf, "base": path.Base, "breadcrumbs": breadcrumbs, "badgeClass": badgeClass,
		"actionLabel": actionLabel, "words": strings.NewReplacer("_", " ").Replace, "isRetired": catalog.IsRetired,
		"file": fileOf, "isImage": isImage, "isDocument": library.IsDocument, "language": languageLabel,
	})
})

func addPages(p *sdk.Plugin, r *recall) {
	history := page.View(r.showHistory)
	cards := page.View(r.showCards)
	transfer := page.View(r.showTransfer)
	routes := page.Routes(map[string]page.Handler{
		"GET " + libraryPage:                r.showPath,
		"GET " + libraryPage + "/{$}":       r.showPath,
		"GET " + libraryPage + "/search":    r.showSearch,
		"GET " + libraryPage + "/file":      serveFile,
		"GET " + libraryPage + "/new":       forWriters(showNew),
		"POST " + libraryPage + "/new":      r.submitNew,
		"GET " + libraryPage + "/edit":      forWriters(showEditor),
		"POST " + libraryPage + "/edit":     r.submitEdit,
		"GET " + libraryPage + "/move":      forWriters(showMove),
		"POST " + libraryPage + "/move":     r.submitMove,
		"GET " + libraryPage + "/history":   history.Show,
		"POST " + libraryPage + "/history":  history.Submit(r.submitRestore),
		"GET " + libraryPage + "/deleted":   r.showDeleted,
		"POST " + libraryPage + "/delete":   r.submitDelete,
		"POST " + libraryPage + "/undelete": r.submitUndelete,
		"GET " + cardsPage:                  cards.Show,
		"POST " + cardsPage:                 cards.Submit(r.submitReview),
		"GET " + transferPage:               transfer.Show,
		"POST " + transferPage:              transfer.Submit(r.submitTransfer),
		"GET " + transferPage + "/zip":      r.serveZip,
		"GET " + vectorPage:                 r.showRanking,
		"/": func(http.ResponseWriter, *http.Request) error {
			return sdk.Errorf(sdk.NotFound, "Recall has no such page.")
		},
	})
	p.AddPage(sdk.Page{Path: libraryPage, Title: "Recall", Members: true}, routes)
	p.AddPage(sdk.Page{Path: cardsPage, Title: "Experience cards", SectionOf: "Recall", Members: true}, routes)
	p.AddPage(sdk.Page{
		Path: transferPage, Title: "Import & export", SectionOf: "Recall", Members: true, ReadersPost: true,
	}, routes)
	p.AddPage(sdk.Page{Path: vectorPage, Title: "Vector recall", SectionOf: "Recall", Members: true}, routes)
}

var errReadOnly = sdk.Errorf(sdk.Forbidden,
	"You may only read Recall. An admin can give you the permission recall.write.")

// forWriters refuses a form before it is filled in by someone who cannot send it.
func forWriters(show page.Handler) page.Handler {
	return func(w http.ResponseWriter, req *http.Request) error {
		if sdk.CallerOf(req.Context()).ReadOnly {
			return errReadOnly
		}
		return show(w, req)
	}
}

// pageOf is the URL of a document or a folder.
func pageOf(target string) string { return page.Link(libraryPage, "path", target) }

// breadcrumbs lists the folders above a path, starting with the root, which is "".
func breadcrumbs(target string) (folders []string) {
	for at := range len(target) {
		if at == 0 || target[at] == '/' {
			folders = append(folders, target[:at])
		}
	}
	return folders
}

// badgeClass is the class of a status's badge.
func badgeClass(status string) string {
	switch {
	case catalog.IsCurrent(status):
		return "good"
	case catalog.IsRetired(status):
		return ""
	}
	return "warn"
}

var actionLabels = map[string]string{
	"create": "Created", "append": "Appended to", "restore": "Restored", "delete": "Deleted", "undelete": "Undeleted",
	"move": "Moved", importAction: "Imported", migrateAction: "Imported", reviewAction: "Reviewed", "purge": "Purged",
	relinkAction: "Links updated",
}

// actionLabel is the past tense of a revision's action.
func actionLabel(r library.Revision) string {
	if r.Number == 1 {
		return cmp.Or(actionLabels[r.Action], "Created")
	}
	return cmp.Or(actionLabels[r.Action], "Edited")
}

// number is a field of the form or the query, or else zero.
func number(r *http.Request, name string) int {
	n, _ := strconv.Atoi(r.FormValue(name))
	return max(n, 0)
}

// confirmed is a person's change to the request's path. It fails if the form's revision is out of date.
func confirmed(r *http.Request, action string) writeInput {
	in := writeInput{Target: "markdown", Action: action, Path: r.FormValue("path"), Confirmed: true}
	if r.PostForm.Has("seen") {
		in.ExpectedRevision = new(number(r, "seen"))
	}
	return in
}

// rewordConflict rewords a conflict, whose own advice is for a model.
func rewordConflict(err error) error {
	if sdk.Code(err) == sdk.Conflict {
		return sdk.Errorf(sdk.Conflict,
			"It has changed since you opened the page, so nothing was done. Look at it again.")
	}
	return err
}

// pathView is the page of a file or of a folder.
type pathView struct {
	// Folder is the Path, or the one that has the file.
	Path, Folder string
	Tree         child
	// Rows are a folder's files, or the documents that link to a file.
	Rows  []row
	Pager page.Pager

	// These are for a file. Now is the path of one that has moved.
	Latest library.Document
	Shown  *rendered
	Now    string

	// These are for a folder.
	Contents folder
	Folders  []child
	// Movable is false for the top-level folders.
	Movable bool
}

// isFile reports whether a path is that of a document or of an attachment, and not of a folder.
func isFile(files []*catalog.Entry, target string) bool {
	return library.IsDocument(target) || catalog.At(catalog.Below(files, target), target) != nil
}

func (r *recall) showPath(w http.ResponseWriter, req *http.Request) error {
	ctx := req.Context()
	target, err := library.Prefix(req.FormValue("path"))
	if err != nil {
		return err
	}
	links, err := r.catalog.Links(ctx)
	if err != nil {
		return err
	}
	view := pathView{Path: target, Folder: target, Tree: child{}.openTo(links.Files(), target)}
	if !isFile(links.Files(), target) {
		view.Contents = folderAt(links.Files(), target)
		return showFolder(w, req, view)
	}
	view.Folder = splitPath(target).Folder
	d, err := library.Get(ctx, target)
	if err != nil {
		return err
	}
	view.Latest, view.Now = d, d.MovedTo
	switch {
	case d.Number == 0 || d.Purged:
		return templates().For(req).ShowProblem(w, "document.html", view,
			sdk.Errorf(sdk.NotFound, "There is no document %s.", d.Path))
	case d.MovedTo != "":
		if d, err = d.Successor(ctx, d.Number); d.Path != target {
			view.Now = d.Path
		}
	case d.Exists():
		view.Shown = &rendered{Title: path.Base(target), Status: "active"}
		if library.IsDocument(target) {
			*view.Shown = render(catalog.Parse(target, d.Text()), links, true)
		}
		backlinks := links.Backlinks(target)
		view.Pager = page.Paginate(req, len(backlinks), rowsPerPage)
		view.Rows, err = rowsOf(ctx, backlinks[view.Pager.Start:view.Pager.End])
	}
	if err != nil {
		return err
	}
	return templates().For(req).Show(w, "document.html", view)
}

// row is a file in a list.
type row struct {
	library.Document
	Title, Status string
}

func rowsOf(ctx context.Context, paths []string) (rows []row, err error) {
	for d, err := range library.GetMany(ctx, paths) {
		if err != nil {
			return nil, err
		}
		title, status := path.Base(d.Path), "active"
		if library.IsDocument(d.Path) {
			p := catalog.Parse(d.Path, d.Text())
			title, status = p.Title(), p.Status()
		}
		d.File = nil
		rows = append(rows, row{d, title, status})
	}
	return rows, nil
}

func showFolder(w http.ResponseWriter, req *http.Request, view pathView) (err error) {
	view.Pager = page.Paginate(req, len(view.Contents.children), rowsPerPage)
	view.Movable = view.Contents.Files() > 0 && view.Path != "" && view.Path != library.Root
	var paths []string
	for _, c := range view.Contents.children[view.Pager.Start:view.Pager.End] {
		if c.Files() > 0 {
			view.Folders = append(view.Folders, c)
		} else {
			paths = append(paths, c.Path)
		}
	}
	if view.Rows, err = rowsOf(req.Context(), paths); err != nil {
		return err
	}
	return templates().For(req).Show(w, "folder.html", view)
}

// maxTreeItems is how many of a folder's children the tree shows. The folder's own page has them all.
const maxTreeItems = 20

// tally counts the files of a folder, at any depth.
type tally struct{ Documents, Attachments int }

// Files is zero for what is no folder.
func (t tally) Files() int { return t.Documents + t.Attachments }

func (t *tally) add(file string) {
	if library.IsDocument(file) {
		t.Documents++
	} else {
		t.Attachments++
	}
}

// child is a file or a folder.
type child struct {
	Path string
	tally
	// Items are what the tree shows of an open folder, and More counts the children that it leaves out.
	Items   []child
	More    int
	Current bool

	folded string
}

// folder is what lies directly in one.
type folder struct {
	// children has the folders first.
	children []child
	tally
	Deleted int
}

// byName ignores letter case, as a file manager does.
func byName(a, b child) int { return cmp.Compare(a.folded, b.folded) }

func newChild(path string) child { return child{Path: path, folded: strings.ToLower(path)} }

func folderAt(all []*catalog.Entry, path string) (f folder) {
	entries := catalog.Below(all, path)
	start := len(pathPrefix(path))
	var documents []child
	for _, e := range entries {
		if e.Deleted() {
			f.Deleted++
			continue
		}
		f.add(e.Path)
		end := start + strings.IndexByte(e.Path[start:], '/')
		if end < start {
			documents = append(documents, newChild(e.Path))
			continue
		}
		if last := len(f.children) - 1; last < 0 || f.children[last].Path != e.Path[:end] {
			f.children = append(f.children, newChild(e.Path[:end]))
		}
		f.children[len(f.children)-1].add(e.Path)
	}
	slices.SortStableFunc(f.children, byName)
	slices.SortStableFunc(documents, byName)
	f.children = append(f.children, documents...)
	return f
}

// openTo opens each folder on the way down to target, and lists the children around that way.
func (tree child) openTo(all []*catalog.Entry, target string) child {
	children := folderAt(all, tree.Path).children
	ancestor := slices.IndexFunc(children, func(c child) bool { return library.Within(target, c.Path) })
	tree.More = max(len(children)-maxTreeItems, 0)
	start := max(min(ancestor-maxTreeItems/2, tree.More), 0)
	for i, item := range children[start : start+len(children)-tree.More] {
		item.Current = item.Path == target
		if item.Files() > 0 && (start+i == ancestor || item.Path == library.Root) {
			item = item.openTo(all, target)
		}
		tree.Items = append(tree.Items, item)
	}
	return tree
}
