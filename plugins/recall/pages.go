package recall

import (
	"cmp"
	"context"
	"embed"
	"html/template"
	"maps"
	"net/http"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/plugins/recall/internal/markdown"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/page"
)

// A search hit's link, /?path=PATH#recall/library, arrives at libraryPage.
const (
	libraryPage = "/recall/library"
	cardsPage   = "/recall/cards"
	vectorPage  = "/recall/vector"
)

const rowsPerPage = 50

//go:embed pages
var pageFiles embed.FS

var templates = page.Parse(pageFiles, "pages/*.html", template.FuncMap{
	"open": pageOf, "base": path.Base, "breadcrumbs": breadcrumbs, "badgeClass": badgeClass, "actionLabel": actionLabel,
	"words": strings.NewReplacer("_", " ").Replace, "share": share, "isRetired": catalog.IsRetired,
})

func addPages(p *sdk.Plugin, r *recall) {
	history := page.View(r.showHistory)
	cards := page.View(r.showCards)
	routes := page.Routes(map[string]page.Handler{
		"GET " + libraryPage:                r.showPath,
		"GET " + libraryPage + "/{$}":       r.showPath,
		"GET " + libraryPage + "/search":    r.showSearch,
		"GET " + libraryPage + "/new":       showNew,
		"POST " + libraryPage + "/new":      r.submitNew,
		"GET " + libraryPage + "/edit":      showEditor,
		"POST " + libraryPage + "/edit":     r.submitEdit,
		"GET " + libraryPage + "/move":      showMove,
		"POST " + libraryPage + "/move":     r.submitMove,
		"GET " + libraryPage + "/history":   history.Show,
		"POST " + libraryPage + "/history":  history.Submit(r.submitRestore),
		"GET " + libraryPage + "/deleted":   r.showDeleted,
		"POST " + libraryPage + "/delete":   r.submitDelete,
		"POST " + libraryPage + "/undelete": r.submitUndelete,
		"GET " + cardsPage:                  cards.Show,
		"POST " + cardsPage:                 cards.Submit(r.submitReview),
		"GET " + vectorPage:                 r.showRanking,
		"/": func(http.ResponseWriter, *http.Request) error {
			return sdk.Errorf(sdk.NotFound, "Recall has no such page.")
		},
	})
	p.AddPage(sdk.Page{Path: libraryPage, Title: "Recall"}, routes)
	p.AddPage(sdk.Page{Path: cardsPage, Title: "Experience cards", SectionOf: "Recall"}, routes)
	p.AddPage(sdk.Page{Path: vectorPage, Title: "Vector recall", SectionOf: "Recall"}, routes)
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

// confirmed is the owner's change to the request's path. It fails if the form's revision is out of date.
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

// linkBytes bounds the URLs of one text, since a short link can name a long path.
const linkBytes = 4 << 20

// rendered is a document as it is read.
type rendered struct {
	Title, Status string
	Facts         markdown.Fields
	Body          template.HTML
	// Plain stands in for the Body of a text file.
	Plain string
}

// render leaves out a first heading that is the title.
func render(p catalog.Parsed, targets catalog.Targets) rendered {
	shown := rendered{Title: p.Title(), Status: p.Status(), Facts: maps.Clone(p.Fields)}
	maps.DeleteFunc(shown.Facts, func(key, value string) bool {
		return value == "" || key == "title" && value == shown.Title
	})
	body := p.Body()
	if strings.EqualFold(path.Ext(p.Path), ".txt") {
		shown.Plain = body
		return shown
	}
	if heading := markdown.FirstHeading(body); heading.Start == 0 && heading.Text == shown.Title {
		body = body[heading.End:]
	}
	budget := linkBytes
	urlOf := func(wiki bool) func(string) string {
		return func(target string) string {
			to, _ := targets.Follow(p.Path, markdown.Link{Target: target, Wiki: wiki})
			if _, err := library.DocumentPath(to); err != nil || budget < 0 {
				return ""
			}
			url := pageOf(to)
			budget -= len(url)
			return url
		}
	}
	shown.Body = page.Markdown{Resolve: urlOf(false), Wiki: urlOf(true)}.Render(body)
	return shown
}

func (r *recall) render(ctx context.Context, path, text string) (*rendered, error) {
	all, err := r.catalog.Entries(ctx, "")
	p := catalog.Parse(path, text)
	return new(render(p, catalog.TargetsOf(all, p.Links()))), err
}

// pathView is the page of a document or of a folder.
type pathView struct {
	// Folder is the Path, or the one that has the document.
	Path, Folder string
	Tree         child

	// These are for a document.
	Latest library.Document
	Shown  *rendered

	// These are for a folder.
	Contents folder
	Folders  []child
	Rows     []row
	Pager    page.Pager
	// Movable is false for the top-level folders.
	Movable bool
}

func (r *recall) showPath(w http.ResponseWriter, req *http.Request) error {
	target, err := library.Prefix(req.FormValue("path"))
	if err != nil {
		return err
	}
	all, err := r.catalog.Entries(req.Context(), "")
	if err != nil {
		return err
	}
	view := pathView{Path: target, Folder: target, Tree: child{}.openTo(all, target)}
	if !library.IsDocument(target) {
		view.Contents = folderAt(all, target)
		return showFolder(w, req, view)
	}
	view.Folder = splitPath(target).Folder
	if view.Latest, err = library.Get(req.Context(), target); err != nil {
		return err
	}
	var problem error
	if d := view.Latest; d.Number == 0 || d.Purged {
		problem = sdk.Errorf(sdk.NotFound, "There is no document %s.", d.Path)
	} else if d.Exists() {
		if view.Shown, err = r.render(req.Context(), d.Path, d.Text()); err != nil {
			return err
		}
	}
	return templates.ShowProblem(w, "document.html", view, problem)
}

// row is a document in a list.
type row struct {
	library.Document
	Title, Status string
}

func rowsOf(ctx context.Context, paths []string) (rows []row, err error) {
	for d, err := range library.GetMany(ctx, paths) {
		if err != nil {
			return nil, err
		}
		p := catalog.Parse(d.Path, d.Text())
		d.File = nil
		rows = append(rows, row{d, p.Title(), p.Status()})
	}
	return rows, nil
}

func showFolder(w http.ResponseWriter, req *http.Request, view pathView) (err error) {
	view.Pager = page.Paginate(req, len(view.Contents.children), rowsPerPage)
	view.Movable = view.Contents.Documents > 0 && view.Path != "" && view.Path != library.Root
	var paths []string
	for _, c := range view.Contents.children[view.Pager.Start:view.Pager.End] {
		if c.Documents > 0 {
			view.Folders = append(view.Folders, c)
		} else {
			paths = append(paths, c.Path)
		}
	}
	if view.Rows, err = rowsOf(req.Context(), paths); err != nil {
		return err
	}
	return templates.Show(w, "folder.html", view)
}

// maxTreeItems is how many of a folder's children the tree shows. The folder's own page has them all.
const maxTreeItems = 20

// child is a document, or a folder with so many documents at any depth.
type child struct {
	Path      string
	Documents int
	// Items are what the tree shows of an open folder, and More counts the children that it leaves out.
	Items   []child
	More    int
	Current bool
}

// folder is what lies directly in one.
type folder struct {
	// children has the folders first.
	children           []child
	Documents, Deleted int
}

func folderAt(all []*catalog.Entry, path string) (f folder) {
	entries := catalog.Below(all, path)
	start := len(pathPrefix(path))
	var documents []child
	for _, e := range entries {
		if e.Deleted() {
			f.Deleted++
			continue
		}
		f.Documents++
		end := start + strings.IndexByte(e.Path[start:], '/')
		last := len(f.children) - 1
		switch {
		case end < start:
			documents = append(documents, child{Path: e.Path})
		case last >= 0 && f.children[last].Path == e.Path[:end]:
			f.children[last].Documents++
		default:
			f.children = append(f.children, child{Path: e.Path[:end], Documents: 1})
		}
	}
	slices.SortFunc(f.children, func(a, b child) int { return cmp.Compare(a.Path, b.Path) }) // "a-b/" came before "a/"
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
		if item.Documents > 0 && (start+i == ancestor || item.Path == library.Root) {
			item = item.openTo(all, target)
		}
		tree.Items = append(tree.Items, item)
	}
	return tree
}
