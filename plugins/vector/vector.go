// Package vector is the bundled plugin that embeds the texts of Recall and
// Workflow, and finds those nearest to a query. docs/guides/vector.md is its manual.
package vector

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"
	"unicode"

	"github.com/nexusd/nexusd/plugins/vector/internal/build"
	"github.com/nexusd/nexusd/plugins/vector/internal/endpoint"
	"github.com/nexusd/nexusd/plugins/vector/internal/section"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/vectors"
	"github.com/nexusd/nexusd/sdk/wakeup"
)

const (
	maxTimeoutSeconds = 300
	maxBatchSize      = 128
	maxNameOrPrefix   = 512
	maxKey            = 64 << 10

	// maxQuery is about 300 tokens of English or 400 of Chinese, which suits models that take 512.
	maxQuery    = 1200
	defaultHits = 10
	maxHits     = 1000
	// How long a source gets to confirm that nothing has changed, before it counts as building.
	statusTimeout = 2 * time.Second
	searchTimeout = 250 * time.Millisecond

	codeDisabled = "EMBEDDING_DISABLED"
)

// sources are the only plugins whose texts leave the broker. Private notes are not among them.
var sources = []string{"recall", "workflow"}

// service hands each call to the engine of the current settings.
type service struct {
	engine       atomic.Pointer[engine]
	reconfigured wakeup.Signal
}

// New returns the plugin.
func New() *sdk.Plugin {
	s := &service{reconfigured: wakeup.New()}
	p := sdk.New(vectors.Plugin)
	p.Description = "Semantic search for Recall and Workflow, through an embeddings endpoint."
	p.Uses.Plugins = slices.Clone(sources)
	p.Run = s.run
	configured := sdk.AddSettings(p, defaults)
	configured.Apply = s.configure
	configured.WarnWith(warnAboutKey)
	configured.TestWith(s.testTyped)
	sdk.AddMethod(p, vectors.SearchMethod, current(s, (*engine).search))
	sdk.AddMethod(p, vectors.RerankMethod, current(s, (*engine).rerank))
	sdk.AddMethod(p, vectors.StatusMethod, current(s, (*engine).status))
	sdk.AddMethod(p, vectors.RebuildMethod, current(s, (*engine).rebuild))
	addRoutes(p, s)
	addCommands(p, s)
	addPage(p, s)
	return p
}

func current[In, Out any](
	s *service, handler func(*engine, context.Context, In) (Out, error),
) func(context.Context, In) (Out, error) {
	return func(ctx context.Context, in In) (Out, error) { return handler(s.engine.Load(), ctx, in) }
}

// configure is also called at the start, before any handler.
func (s *service) configure(next settings) error {
	if e := s.engine.Load(); e != nil && e.settings == next {
		return nil
	}
	e, err := newEngine(next)
	if err != nil {
		return err
	}
	s.engine.Store(e)
	s.reconfigured.Notify()
	return nil
}

// run keeps the current engine working, and never two at once.
func (s *service) run(ctx context.Context) error {
	for ctx.Err() == nil {
		e := s.engine.Load()
		stop := e.start(ctx)
		for ctx.Err() == nil && s.engine.Load() == e {
			s.reconfigured.Wait(ctx)
		}
		stop()
	}
	return nil
}

type settings struct {
	Enabled        bool   `json:"enabled" jsonschema:"Whether the endpoint is used. Turning it off keeps the stored vectors."`
	Endpoint       string `json:"endpoint" jsonschema:"The URL of an OpenAI-compatible embeddings API, such as http://127.0.0.1:11434 for Ollama."`
	Model          string `json:"model" jsonschema:"The embedding model, such as nomic-embed-text. Changing it, the endpoint or a prefix embeds everything again."`
	APIKey         string `json:"api_key" secret:"true" jsonschema:"Sent to the endpoint as a bearer token. A local server may need none."`
	TimeoutSeconds int    `json:"timeout_seconds" jsonschema:"How long one call may take, from 1 to 300 seconds."`
	BatchSize      int    `json:"batch_size" jsonschema:"The most texts in one call, from 1 to 128."`
	QueryPrefix    string `json:"query_prefix" jsonschema:"Put before each search, if the model's documentation asks for one. Spaces count."`
	DocumentPrefix string `json:"document_prefix" jsonschema:"Put before each stored text, if the model's documentation asks for one. Spaces count."`
	RerankEndpoint string `json:"rerank_endpoint" jsonschema:"Optional: the URL of a /rerank API, whose model reorders Recall's best results."`
	RerankModel    string `json:"rerank_model" jsonschema:"The reranking model, such as bge-reranker-v2-m3."`
	RerankAPIKey   string `json:"rerank_api_key" secret:"true" jsonschema:"Sent to the reranking endpoint as a bearer token."`
}

var defaults = settings{Enabled: true, TimeoutSeconds: 30, BatchSize: 32}

// config checks the settings, whether or not they turn the plugin on.
func (s settings) config() (config endpoint.Config, err error) {
	config = endpoint.Config{
		Model: strings.TrimSpace(s.Model), Key: strings.TrimSpace(s.APIKey),
		Timeout: time.Duration(s.TimeoutSeconds) * time.Second, QueryPrefix: s.QueryPrefix,
		DocumentPrefix: s.DocumentPrefix,
	}
	switch {
	case s.TimeoutSeconds < 1 || s.TimeoutSeconds > maxTimeoutSeconds:
		return config, sdk.Invalidf("timeout_seconds must be from 1 to %d.", maxTimeoutSeconds)
	case s.BatchSize < 1 || s.BatchSize > maxBatchSize:
		return config, sdk.Invalidf("batch_size must be from 1 to %d.", maxBatchSize)
	case max(len(s.Model), len(s.QueryPrefix), len(s.DocumentPrefix)) > maxNameOrPrefix:
		return config, sdk.Invalidf("model, query_prefix and document_prefix may have %d bytes each.", maxNameOrPrefix)
	case len(config.Key) > maxKey || strings.ContainsFunc(config.Key, unicode.IsControl):
		return config, sdk.Invalidf("api_key must be one line of at most %d KiB.", maxKey>>10)
	}
	if address := strings.TrimSpace(s.Endpoint); address != "" {
		if config.URL, err = endpoint.Resolve(address); err != nil {
			return config, sdk.Invalidf("The endpoint is wrong: %v.", err)
		}
	}
	return config, nil
}

// rerankConfig is config for the reranking endpoint.
func (s settings) rerankConfig() (config endpoint.Config, err error) {
	config = endpoint.Config{
		Model: strings.TrimSpace(s.RerankModel), Key: strings.TrimSpace(s.RerankAPIKey),
		Timeout: time.Duration(s.TimeoutSeconds) * time.Second,
	}
	switch {
	case len(config.Model) > maxNameOrPrefix:
		return config, sdk.Invalidf("rerank_model may have %d bytes.", maxNameOrPrefix)
	case len(config.Key) > maxKey || strings.ContainsFunc(config.Key, unicode.IsControl):
		return config, sdk.Invalidf("rerank_api_key must be one line of at most %d KiB.", maxKey>>10)
	}
	if address := strings.TrimSpace(s.RerankEndpoint); address != "" {
		if config.URL, err = endpoint.ResolveReranker(address); err != nil {
			return config, sdk.Invalidf("rerank_endpoint is wrong: %v.", err)
		}
	}
	return config, nil
}

func warnAboutKey(_ context.Context, current, next settings) (string, error) {
	_, err := next.config()
	_, rerankErr := next.rerankConfig()
	was := sdk.Endpoint{URL: current.Endpoint, Key: current.APIKey}
	rerankWas := sdk.Endpoint{URL: current.RerankEndpoint, Key: current.RerankAPIKey}
	return strings.TrimSpace(was.KeyWarning(sdk.Endpoint{URL: next.Endpoint, Key: next.APIKey}) + " " +
		rerankWas.KeyWarning(sdk.Endpoint{URL: next.RerankEndpoint, Key: next.RerankAPIKey})), cmp.Or(err, rerankErr)
}

// engine is the plugin under one set of settings. New settings get a new engine,
// so a query never meets the vectors of another model.
type engine struct {
	settings settings
	// disabled is why there is no client and no builder, or empty.
	disabled string
	client   *endpoint.Client
	builders map[string]*build.Builder
	// reranker is nil unless it is set up as well.
	reranker *endpoint.Reranker
}

func newEngine(s settings) (*engine, error) {
	config, err := s.config()
	rerankConfig, rerankErr := s.rerankConfig()
	if err := cmp.Or(err, rerankErr); err != nil {
		return nil, err
	}
	e := &engine{settings: s, builders: map[string]*build.Builder{}}
	const advice = ` An admin can run "nexusd plugin config vector %s".`
	switch {
	case config.URL == "":
		e.disabled = fmt.Sprintf("No embeddings endpoint is set."+advice, "endpoint=URL model=NAME")
	case config.Model == "":
		e.disabled = fmt.Sprintf("No embedding model is set."+advice, "model=NAME")
	case !s.Enabled:
		e.disabled = fmt.Sprintf("Embeddings are turned off."+advice, "enabled=true")
	default:
		e.client = endpoint.New(config)
		if rerankConfig.URL != "" {
			e.reranker = endpoint.NewReranker(rerankConfig)
		}
		for _, source := range sources {
			e.builders[source] = build.New(source, e.client, s.BatchSize)
		}
	}
	return e, nil
}

// start begins the background work. stop ends it, and waits.
func (e *engine) start(ctx context.Context) (stop func()) {
	if e.disabled != "" {
		return func() {}
	}
	ctx, cancel := context.WithCancel(ctx)
	var workers sync.WaitGroup
	workers.Go(func() { e.client.Watch(ctx) })
	if e.reranker != nil {
		workers.Go(func() { e.reranker.Watch(ctx) })
	}
	for _, builder := range e.builders {
		workers.Go(func() { builder.Run(ctx) })
	}
	return func() {
		cancel()
		workers.Wait()
		e.close()
	}
}

func (e *engine) close() {
	e.client.Close()
	if e.reranker != nil {
		e.reranker.Close()
	}
}

func checkSource(name string) error {
	if !slices.Contains(sources, name) {
		return sdk.Invalidf("There is no source %.64q. The sources are %s.", name, strings.Join(sources, " and "))
	}
	return nil
}

func (e *engine) disabledStatus() vectors.Status {
	return vectors.Status{State: vectors.NotConfigured, Reason: e.disabled}
}

func (e *engine) progress(ctx context.Context, source string) build.Progress {
	if e.disabled != "" {
		return build.Progress{Status: e.disabledStatus()}
	}
	return e.builders[source].Check(ctx)(statusTimeout)
}

func (e *engine) search(ctx context.Context, query vectors.Query) (vectors.Answer, error) {
	answer := vectors.Answer{Status: e.disabledStatus(), Hits: []vectors.Hit{}, Reranks: e.reranker != nil}
	if err := checkSource(query.Source); err != nil || e.disabled != "" {
		return answer, err
	}
	if query.Limit < 0 {
		return answer, sdk.Invalidf("The limit may not be negative.")
	}
	query.Limit = min(cmp.Or(query.Limit, defaultHits), maxHits)
	builder := e.builders[query.Source]
	progress := builder.Check(ctx) // the source is asked while the endpoint is
	if text := section.Head(strings.TrimSpace(query.Text), maxQuery); text != "" && !builder.Index.Empty() {
		vector, err := e.client.Query(ctx, text)
		if err != nil {
			answer.Status = unavailable(progress(0).Status, err)
			return answer, nil
		}
		answer.Hits = builder.Index.Nearest(vector, query)
	}
	answer.Status = progress(searchTimeout).Status
	return answer, nil
}

func (e *engine) rerank(ctx context.Context, passages vectors.Passages) (vectors.Rating, error) {
	if len(passages.Texts) < 1 || len(passages.Texts) > vectors.MaxPassages {
		return vectors.Rating{}, sdk.Invalidf("From 1 to %d texts can be reranked.", vectors.MaxPassages)
	}
	if e.reranker == nil {
		return vectors.Rating{Reason: "No reranking endpoint is set."}, nil
	}
	// A reranker reads the query with each text, so a long one would cost many times over.
	scores, err := e.reranker.Scores(ctx, section.Head(strings.TrimSpace(passages.Query), section.MaxBody),
		passages.Texts)
	if err != nil {
		return vectors.Rating{Reason: sdk.Message(err)}, nil
	}
	return vectors.Rating{Scores: scores}, nil
}

func unavailable(status vectors.Status, cause error) vectors.Status {
	status.State = vectors.Unavailable
	status.Reason = sdk.Message(cause)
	return status
}

func (e *engine) status(ctx context.Context, request vectors.StatusRequest) (vectors.Status, error) {
	if err := checkSource(request.Source); err != nil {
		return vectors.Status{}, err
	}
	if request.Probe && e.disabled == "" {
		if _, err := e.client.Probe(ctx); err != nil {
			return unavailable(e.progress(ctx, request.Source).Status, err), nil
		}
	}
	return e.progress(ctx, request.Source).Status, nil
}

func (e *engine) rebuild(ctx context.Context, request vectors.RebuildRequest) (vectors.Status, error) {
	if err := e.requestRebuild(ctx, request); err != nil {
		return vectors.Status{}, err
	}
	return e.progress(ctx, request.Source).Status, nil
}

func (e *engine) requestRebuild(ctx context.Context, request vectors.RebuildRequest) error {
	if err := checkSource(request.Source); err != nil {
		return err
	}
	if e.disabled != "" {
		return sdk.Errorf(codeDisabled, "%s", e.disabled)
	}
	if err := e.builders[request.Source].RequestRebuild(ctx, request.Prefix); err != nil {
		return err
	}
	return sdk.Audit(ctx, "rebuild", request.Source)
}
