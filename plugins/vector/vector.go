// Package vector is the bundled plugin that embeds the texts of Recall and
// Workflow, and finds those nearest to a query. docs/guides/vector.md is its manual.
package vector

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"
	"time"
	"unicode"

	"github.com/nexusd/nexusd/plugins/vector/internal/endpoint"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/vectors"
	"github.com/nexusd/nexusd/sdk/wakeup"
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
	sdk.AddMethod(p, vectors.SearchMethod, current(s, (*engine).search))
	sdk.AddMethod(p, vectors.StatusMethod, current(s, (*engine).status))
	sdk.AddMethod(p, vectors.RebuildMethod, current(s, (*engine).rebuild))
	p.Handle("GET "+StatusPath, sdk.JSON(current(s, (*engine).overview)), sdk.Owner)
	p.Handle("POST "+TestPath, sdk.JSON(current(s, (*engine).test)), sdk.Owner)
	p.Handle("POST "+RebuildPath, sdk.JSON(current(s, (*engine).rebuildForOwner)), sdk.Owner)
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

const (
	maxTimeoutSeconds = 300
	maxBatchSize      = 128
	maxNameOrPrefix   = 512
	maxKey            = 64 << 10
)

type settings struct {
	Enabled        bool   `json:"enabled" jsonschema:"Whether the endpoint is used. Turning it off keeps the stored vectors."`
	Endpoint       string `json:"endpoint" jsonschema:"The URL of an OpenAI-compatible embeddings API, such as http://127.0.0.1:11434 for Ollama."`
	Model          string `json:"model" jsonschema:"The embedding model, such as nomic-embed-text. Changing it, the endpoint or a prefix embeds everything again."`
	APIKey         string `json:"api_key" secret:"true" jsonschema:"Sent to the endpoint as a bearer token. A local server may need none."`
	TimeoutSeconds int    `json:"timeout_seconds" jsonschema:"How long one call may take, from 1 to 300 seconds."`
	BatchSize      int    `json:"batch_size" jsonschema:"The most texts in one call, from 1 to 128."`
	QueryPrefix    string `json:"query_prefix" jsonschema:"Put before each search, if the model's documentation asks for one. Spaces count."`
	DocumentPrefix string `json:"document_prefix" jsonschema:"Put before each stored text, if the model's documentation asks for one. Spaces count."`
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

func warnAboutKey(_ context.Context, current, next settings) (string, error) {
	_, err := next.config()
	was := sdk.Endpoint{URL: current.Endpoint, Key: current.APIKey}
	return was.KeyWarning(sdk.Endpoint{URL: next.Endpoint, Key: next.APIKey}), err
}

// disabledReason is empty if there is an endpoint to use.
func disabledReason(enabled bool, config endpoint.Config) string {
	switch {
	case config.URL == "":
		return `No embeddings endpoint is set. The owner can run "nexusd plugin config vector endpoint=URL model=NAME".`
	case config.Model == "":
		return `No embedding model is set. The owner can run "nexusd plugin config vector model=NAME".`
	case !enabled:
		return `Embeddings are turned off. The owner can run "nexusd plugin config vector enabled=true".`
	}
	return ""
}
