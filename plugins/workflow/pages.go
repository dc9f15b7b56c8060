package workflow

import (
	"embed"
	htmltemplate "html/template"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/page"
)

const (
	listPage     = "/workflow"
	templatePage = "/workflow/template"

	rowsPerPage     = 50
	versionsPerPage = 10
)

//go:embed pages
var pageFiles embed.FS

var templates = sync.OnceValue(func() page.Templates {
	return page.Parse(pageFiles, "pages/*.html", htmltemplate.FuncMap{
		"open": pageOf, "join": strings.Join, "ordinal": func(index int) int { return index + 1 },
	})
})

func addPages(p *sdk.Plugin, r *registry) {
	p.AddPage(sdk.Page{Path: listPage, Title: "Workflow", Members: true}, page.Routes(map[string]page.Handler{
		"GET " + listPage:      r.showList,
		"GET " + templatePage:  page.View(showTemplate).Show,
		"POST " + templatePage: page.View(showTemplate).Submit(r.submitRetirement),
	}))
}

// pageOf has the names in its query, since ".." is one.
func pageOf(id, version string) string { return page.Link(templatePage, "id", id, "version", version) }

func (r *registry) showList(w http.ResponseWriter, req *http.Request) error {
	ctx := req.Context()
	status := active
	if req.FormValue("show") == retired {
		status = retired
	}
	totals := map[string]int{}
	for _, each := range []string{active, retired} {
		counted, err := r.list(ctx, each, 0, 0)
		if err != nil {
			return err
		}
		totals[each] = counted.Total
	}
	pager := page.Paginate(req, totals[status], rowsPerPage)
	l, err := r.list(ctx, status, pager.Start, rowsPerPage)
	if err != nil {
		return err
	}
	form := matchForm{
		Goal: req.FormValue("goal"), Type: req.FormValue("type"), Device: req.FormValue("device"),
		UseFrom: useFrom, ConsiderFrom: considerFrom,
	}
	if req.Form.Has("goal") {
		form.Match, err = r.match(ctx, form.Goal, form.Type, form.Device)
	}
	return templates().For(req).ShowProblem(w, "list.html", map[string]any{
		"Status": status, "Totals": totals, "Templates": l.Templates, "Pager": pager, "MatchForm": form,
	}, err)
}

// matchForm is a goal that a person tries on the page, with its result.
type matchForm struct {
	Goal, Type, Device    string
	Match                 *matching
	UseFrom, ConsiderFrom int
}

func showTemplate(w http.ResponseWriter, req *http.Request, problem error) error {
	ctx := req.Context()
	t, err := get(ctx, req.FormValue("id"), req.FormValue("version"))
	if sdk.Code(err) == codeNotFound {
		return sdk.Errorf(sdk.NotFound, "There is no such template, or no such version of it.")
	}
	if err != nil {
		return err
	}
	f, _, err := load[family](ctx, familyKey(t.ID))
	if err != nil {
		return err
	}
	versions, err := retiredVersions(ctx, t.ID)
	if err != nil {
		return err
	}
	if f.Active != nil {
		versions = append(versions, *f.Active)
	}
	slices.Reverse(versions)
	pager := page.Paginate(req, len(versions), versionsPerPage)
	return templates().For(req).ShowProblem(w, "template.html", map[string]any{
		"Template": t, "Active": f.Active, "Versions": versions[pager.Start:pager.End], "Pager": pager,
	}, problem)
}

func (r *registry) submitRetirement(w http.ResponseWriter, req *http.Request) error {
	t, err := r.retire(req.Context(), req.FormValue("id"), req.PostFormValue("retire"))
	if err != nil {
		return err
	}
	_ = sdk.Audit(req.Context(), "retire", t.ID+" "+t.Version) // the change is made either way
	return page.Done(w, pageOf(t.ID, t.Version), "The version is retired, and no goal matches it any more.")
}
