package vector

import (
	"context"
	"sync"
	"time"

	"github.com/nexusd/nexusd/plugins/vector/internal/build"
	"github.com/nexusd/nexusd/sdk"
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

// Overview is the state of the sources.
type Overview struct {
	// Endpoint is the URL that is called, unless the plugin is off.
	Endpoint string         `json:"endpoint,omitempty"`
	Sources  []SourceStatus `json:"sources"`
}

// SourceStatus is the state of one.
type SourceStatus struct {
	Source string `json:"source"`
	build.Progress
}

// TestResult tells of one tiny call to the endpoint.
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
	if e.off == "" {
		overview.Endpoint = e.client.URL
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
	if e.off != "" {
		return TestResult{Message: e.off}, nil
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
	return result, nil
}

func (e *engine) rebuildForOwner(ctx context.Context, request vectors.RebuildRequest) (Overview, error) {
	names := sources
	if request.Source != "" {
		names = []string{request.Source}
	}
	for _, source := range names {
		if err := e.requestRebuild(ctx, vectors.RebuildRequest{Source: source, Prefix: request.Prefix}); err != nil {
			return Overview{}, err
		}
	}
	return e.overviewOf(ctx, names), nil
}
