package vector

import (
	"cmp"
	"context"
	"embed"
	"fmt"
	"html/template"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/page"
	"github.com/nexusd/nexusd/sdk/vectors"
)

const (
	pagePath = "/vector/embeddings"
	// pageTimeout is how long a source that is stuck may hold the page up.
	pageTimeout = time.Second
)

//go:embed pages
var pageFiles embed.FS

var templates = page.Parse(pageFiles, "pages/*.html", template.FuncMap{
	"capital": func(source string) string { return strings.ToUpper(source[:1]) + source[1:] },
})

func addPage(p *sdk.Plugin, s *service) {
	view := page.View(s.showPage)
	p.AddPage(sdk.Page{Path: pagePath, Title: "Embeddings", SectionOf: "Settings: AI & Vector"},
		page.Routes(map[string]page.Handler{"GET " + pagePath: view.Show, "POST " + pagePath: view.Submit(s.submit)}))
}

func (s *service) showPage(w http.ResponseWriter, r *http.Request, problem error) error {
	e := s.engine.Load()
	ctx, cancel := context.WithTimeout(r.Context(), pageTimeout)
	defer cancel()
	overview := e.overviewOf(ctx, sources)
	return templates.ShowProblem(w, "embeddings.html", map[string]any{
		"Overview": overview, "Enabled": e.settings.Enabled, "Typed": rebuildOf(r),
		"Busy": slices.ContainsFunc(overview.Sources, func(s SourceStatus) bool {
			return s.State != vectors.Ready && !s.Stalled
		}),
	}, problem)
}

func rebuildOf(r *http.Request) vectors.RebuildRequest {
	return vectors.RebuildRequest{
		Source: r.PostFormValue("source"), Prefix: strings.TrimSpace(r.PostFormValue("prefix")),
	}
}

func (s *service) submit(w http.ResponseWriter, r *http.Request) error {
	switch e := s.engine.Load(); r.PostFormValue("do") {
	case "rebuild":
		if _, err := e.rebuildForOwner(r.Context(), rebuildOf(r)); err != nil {
			return err
		}
		return page.Done(w, pagePath, "The rebuild has begun. It goes on if you leave this page.")
	case "test":
		tested, err := e.test(r.Context(), struct{}{})
		if err != nil || !tested.OK {
			return cmp.Or(err, sdk.Errorf(sdk.Unavailable, "The test failed. %s", tested.Message))
		}
		return page.Done(w, pagePath, fmt.Sprintf("%s The model %s gave %d dimensions in %d ms.",
			tested.Message, tested.Model, tested.Dimension, tested.LatencyMS))
	}
	return sdk.Invalidf("The form is damaged. Load the page again.")
}
