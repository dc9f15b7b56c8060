package recall

import (
	"cmp"
	"embed"
	"html/template"
	"net/http"
	"path"
	"strconv"
	"strings"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/plugins/recall/internal/library"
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
