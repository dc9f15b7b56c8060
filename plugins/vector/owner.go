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
	"sync"
	"time"

	"github.com/nexusd/nexusd/plugins/vector/internal/build"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/page"
	"github.com/nexusd/nexusd/sdk/vectors"
)

// The owner's routes.
const (
	// StatusPath answers GET with an Overview.
	StatusPath = "/v1/vector/status"
	// TestPath answers POST with a TestResult.
	TestPath = "/v1/vector/test"
	// RebuildPath takes a POST of a vectors.RebuildRequest, in which no source means
	// all, and answers with an Overview of those.
	RebuildPath = "/v1/vector/rebuild"
)

func addRoutes(p *sdk.Plugin, s *service) {
	sdk.AddOperation[sdk.None, Overview](p, sdk.Operation{
		Pattern: "GET " + StatusPath, ID: "getVectorStatus", Summary: "Show the state of each source",
	}, sdk.JSON(current(s, (*engine).overview)))
	sdk.AddOperation[sdk.None, TestResult](p, sdk.Operation{
		Pattern: "POST " + TestPath, ID: "testEmbeddings", Summary: "Make one tiny call to the endpoint",
	}, sdk.JSON(current(s, (*engine).test)))
	sdk.AddOperation[vectors.RebuildRequest, Overview](p, sdk.Operation{
		Pattern: "POST " + RebuildPath, ID: "rebuildVectors", Summary: "Delete the vectors and embed again",
	}, sdk.JSON(current(s, (*engine).rebuildForOwner)))
}

// Overview is the state of the sources.
type Overview struct {
	// Endpoint is the URL that is called, unless the plugin is off.
	Endpoint string         `json:"endpoint,omitempty"`
	Sources  []SourceStatus `json:"sources"`
	// Reranker is absent unless a reranking endpoint is in use.
	Reranker *RerankerStatus `json:"reranker,omitempty"`
	// Note is set if a rebuild found nothing to rebuild.
	Note string `json:"note,omitempty"`
}

// RerankerStatus is the state of the reranking endpoint.
type RerankerStatus struct {
	Endpoint string `json:"endpoint"`
	Model    string `json:"model"`
	// Outage says why searches are not reranked for now.
	Outage string `json:"outage,omitempty"`
}

// SourceStatus is the state of one source.
type SourceStatus struct {
	Source string `json:"source"`
	build.Progress
}

// TestResult is the outcome of one small call to the endpoint.
type TestResult struct {
	OK        bool   `json:"ok"`
	Model     string `json:"model"`
	Dimension int    `json:"dimension"`
	LatencyMS int64  `json:"latency_ms"`
	Message   string `json:"message"`
}

func (e *engine) overview(ctx context.Context, _ struct{}) (Overview, error) {
	return e.overviewOf(ctx, sources), nil
}

func (e *engine) overviewOf(ctx context.Context, names []string) (overview Overview) {
	if e.disabled == "" {
		overview.Endpoint = e.client.URL
	}
	if e.reranker != nil {
		overview.Reranker = &RerankerStatus{Endpoint: e.reranker.URL, Model: e.reranker.Model}
		if err := e.reranker.Outage(); err != nil {
			overview.Reranker.Outage = sdk.Message(err)
		}
	}
	overview.Sources = make([]SourceStatus, len(names))
	var asking sync.WaitGroup
	for i, source := range names {
		asking.Go(func() { overview.Sources[i] = SourceStatus{source, e.progress(ctx, source)} })
	}
	asking.Wait()
	return overview
}

func (e *engine) test(ctx context.Context, _ struct{}) (TestResult, error) {
	if e.disabled != "" {
		return TestResult{Message: e.disabled}, nil
	}
	started := time.Now()
	dimension, err := e.client.Probe(ctx)
	latency := time.Since(started)
	result := TestResult{
		OK: err == nil, Model: e.client.Model, Dimension: dimension, LatencyMS: latency.Milliseconds(),
		Message: "The endpoint works.",
	}
	if err != nil {
		result.Message = sdk.Message(err)
	} else if latency > vectors.QueryTimeout {
		result.Message = "The endpoint works, but this call took longer than a search waits. " +
			"If the model was only loading, the next will not."
	}
	if result.OK && e.reranker != nil {
		e.testReranker(ctx, &result)
	}
	return result, nil
}

func (e *engine) testReranker(ctx context.Context, result *TestResult) {
	started := time.Now()
	err := e.reranker.Probe(ctx)
	latency := time.Since(started)
	switch {
	case err != nil:
		result.OK, result.Message = false, "Embeddings work, but reranking does not. "+sdk.Message(err)
	case latency > vectors.QueryTimeout:
		result.Message += fmt.Sprintf(" Reranking took %d ms, which is longer than a search waits.",
			latency.Milliseconds())
	default:
		result.Message += fmt.Sprintf(" Reranking works too, and took %d ms.", latency.Milliseconds())
	}
}

// testTyped is test for the settings in the console's form, which need not be saved.
func (s *service) testTyped(ctx context.Context, typed settings) (string, error) {
	e := s.engine.Load()
	if typed != e.settings || e.disabled != "" { // else a success also ends an outage
		typed.Enabled = true
		var err error
		if e, err = newEngine(typed); err != nil {
			return "", err
		}
		if e.disabled != "" {
			return "", sdk.Invalidf("Enter an endpoint and a model to test.")
		}
		defer e.close()
	}
	tested, err := e.test(ctx, struct{}{})
	if err != nil || !tested.OK {
		return "", cmp.Or(err, sdk.Errorf(sdk.Unavailable, "The test failed. %s", tested.Message))
	}
	return fmt.Sprintf("%s The model %s gave %d dimensions in %d ms.",
		tested.Message, tested.Model, tested.Dimension, tested.LatencyMS), nil
}

func (e *engine) rebuildForOwner(ctx context.Context, request vectors.RebuildRequest) (Overview, error) {
	names := sources
	if request.Source != "" {
		names = []string{request.Source}
	}
	matched := false
	for _, source := range names {
		// Before the request, which deletes what it matches.
		matched = matched || e.builders[source] != nil && e.builders[source].MayHave(request.Prefix)
		if err := e.requestRebuild(ctx, vectors.RebuildRequest{Source: source, Prefix: request.Prefix}); err != nil {
			return Overview{}, err
		}
	}
	overview := e.overviewOf(ctx, names)
	switch {
	case matched:
	case request.Prefix != "":
		overview.Note = fmt.Sprintf("There is nothing to rebuild, since no embedded path or ID starts with %q.",
			request.Prefix)
	case !slices.ContainsFunc(overview.Sources, func(s SourceStatus) bool { return s.Total > 0 }):
		overview.Note = "There is nothing to rebuild, since nothing has been embedded."
	}
	return overview, nil
}

const (
	pagePath = "/vector/embeddings"
	// pageTimeout is how long a source that is stuck may hold the page up.
	pageTimeout = time.Second
)

//go:embed pages
var pageFiles embed.FS

var templates = sync.OnceValue(func() page.Templates {
	return page.Parse(pageFiles, "pages/*.html", template.FuncMap{
		"capital": func(source string) string { return strings.ToUpper(source[:1]) + source[1:] },
	})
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
	return templates().ShowProblem(w, "embeddings.html", map[string]any{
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
	if r.PostFormValue("do") != "rebuild" {
		return sdk.Invalidf("The form is damaged. Load the page again.")
	}
	overview, err := s.engine.Load().rebuildForOwner(r.Context(), rebuildOf(r))
	if err != nil {
		return err
	}
	if overview.Note != "" {
		return page.At("prefix", sdk.Invalidf("%s", overview.Note))
	}
	return page.Done(w, pagePath, "The rebuild has begun. It goes on if you leave this page.")
}
