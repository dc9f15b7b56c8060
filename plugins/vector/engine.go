package vector

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nexusd/nexusd/plugins/vector/internal/build"
	"github.com/nexusd/nexusd/plugins/vector/internal/endpoint"
	"github.com/nexusd/nexusd/plugins/vector/internal/section"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/vectors"
)

// engine is the plugin under one set of settings. New settings get a new engine,
// so a query never meets the vectors of another model.
type engine struct {
	settings settings
	// disabled is why there is no client and no builder, or empty.
	disabled string
	client   *endpoint.Client
	builders map[string]*build.Builder
}

func newEngine(s settings) (*engine, error) {
	config, err := s.config()
	if err != nil {
		return nil, err
	}
	e := &engine{settings: s, disabled: disabledReason(s.Enabled, config), builders: map[string]*build.Builder{}}
	if e.disabled == "" {
		e.client = endpoint.New(config)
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
	for _, builder := range e.builders {
		workers.Go(func() { builder.Run(ctx) })
	}
	return func() {
		cancel()
		workers.Wait()
		e.client.Close()
	}
}

func checkSource(name string) error {
	if !slices.Contains(sources, name) {
		return sdk.Invalidf("There is no source %.64q. The sources are %s.", name, strings.Join(sources, " and "))
	}
	return nil
}

const (
	defaultHits = 10
	maxHits     = 1000
	// How long a source gets to confirm that nothing has changed, before it counts as building.
	statusTimeout = 2 * time.Second
	searchTimeout = 250 * time.Millisecond

	codeDisabled = "EMBEDDING_DISABLED"
)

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
	answer := vectors.Answer{Status: e.disabledStatus(), Hits: []vectors.Hit{}}
	if err := checkSource(query.Source); err != nil || e.disabled != "" {
		return answer, err
	}
	if query.Limit < 0 {
		return answer, sdk.Invalidf("The limit may not be negative.")
	}
	query.Limit = min(cmp.Or(query.Limit, defaultHits), maxHits)
	builder := e.builders[query.Source]
	progress := builder.Check(ctx) // the source is asked while the endpoint is
	if text := section.Head(strings.TrimSpace(query.Text), section.MaxBody); text != "" && !builder.Index.Empty() {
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
