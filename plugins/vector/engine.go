package vector

import (
	"context"
	"slices"
	"strings"
	"sync"

	"github.com/nexusd/nexusd/plugins/vector/internal/build"
	"github.com/nexusd/nexusd/plugins/vector/internal/endpoint"
	"github.com/nexusd/nexusd/sdk"
)

// engine is the plugin under one set of settings. New settings get a new engine,
// so a query never meets the vectors of another model.
type engine struct {
	settings settings
	// off says why there is no client, and no builder.
	off      string
	client   *endpoint.Client
	builders map[string]*build.Builder
}

func newEngine(s settings) (*engine, error) {
	config, err := s.config()
	if err != nil {
		return nil, err
	}
	e := &engine{settings: s, off: whyOff(s.Enabled, config), builders: map[string]*build.Builder{}}
	if e.off == "" {
		e.client = endpoint.New(config)
		for _, source := range sources {
			e.builders[source] = build.New(source, e.client, s.BatchSize)
		}
	}
	return e, nil
}

// start begins the background work. stop ends it, and waits.
func (e *engine) start(ctx context.Context) (stop func()) {
	if e.off != "" {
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
