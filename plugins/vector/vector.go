// Package vector is the bundled plugin that embeds the texts of Recall and
// Workflow, and finds those nearest to a query. docs/guides/vector.md is its manual.
package vector

import (
	"context"
	"slices"
	"sync/atomic"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/vectors"
)

// sources are the only plugins whose texts leave the broker. Private notes are not among them.
var sources = []string{"recall", "workflow"}

// service hands each call to the engine of the current settings.
type service struct {
	engine       atomic.Pointer[engine]
	reconfigured chan struct{}
}

// New returns the plugin.
func New() *sdk.Plugin {
	s := &service{reconfigured: make(chan struct{}, 1)}
	p := sdk.New(vectors.Plugin)
	p.Description = "Semantic search for Recall and Workflow, through an embeddings endpoint."
	p.Uses.Plugins = slices.Clone(sources)
	p.Run = s.run
	configured := sdk.AddSettings(p, defaults)
	configured.Apply = s.configure
	configured.WarnWith(warnOfKey)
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
	select {
	case s.reconfigured <- struct{}{}:
	default:
	}
	return nil
}

// run keeps the current engine working, and never two at once.
func (s *service) run(ctx context.Context) error {
	for ctx.Err() == nil {
		e := s.engine.Load()
		stop := e.start(ctx)
		for ctx.Err() == nil && s.engine.Load() == e {
			select {
			case <-ctx.Done():
			case <-s.reconfigured:
			}
		}
		stop()
	}
	return nil
}
