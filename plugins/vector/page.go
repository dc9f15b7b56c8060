package vector

import (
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
	routes := http.NewServeMux()
	routes.Handle("GET "+pagePath, page.Handler(func(w http.ResponseWriter, r *http.Request) error {
		return s.engine.Load().show(w, r, nil)
	}))
	routes.Handle("POST "+pagePath, page.Handler(func(w http.ResponseWriter, r *http.Request) error {
		e := s.engine.Load()
		notice, err := e.submit(r)
		if err != nil {
			return e.show(w, r, err)
		}
		return page.Done(w, pagePath, notice)
	}))
	p.AddPage(sdk.Page{Path: pagePath, Title: "Embeddings", SectionOf: "Settings: AI & Vector"}, routes)
}

func (e *engine) show(w http.ResponseWriter, r *http.Request, problem error) error {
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

func (e *engine) submit(r *http.Request) (notice string, err error) {
	switch r.PostFormValue("do") {
	case "rebuild":
		_, err := e.rebuildForOwner(r.Context(), rebuildOf(r))
		return "The rebuild has begun. It goes on if you leave this page.", err
	case "test":
		tested, err := e.test(r.Context(), struct{}{})
		if err == nil && !tested.OK {
			err = sdk.Errorf(sdk.Unavailable, "The test failed. %s", tested.Message)
		}
		return fmt.Sprintf("%s The model %s gave %d dimensions in %d ms.", tested.Message, tested.Model,
			tested.Dimension, tested.LatencyMS), err
	}
	return "", sdk.Invalidf("The form is damaged. Load the page again.")
}
