// Package evolution is the bundled plugin that stores the lessons which AgentDock
// nodes learn, and can ask a model for more. docs/guides/evolution.md is its manual.
package evolution

import (
	"context"
	"net/http"

	"github.com/nexusd/nexusd/plugins/evolution/internal/lifecycle"
	"github.com/nexusd/nexusd/plugins/evolution/internal/stage3"
	"github.com/nexusd/nexusd/sdk"
)

// The owner's routes.
const (
	// QueryPath answers a POST of a Query with a Listing.
	QueryPath = "/v1/evolution/query"
	// RecordPath, with an id after it, answers GET with a Record, and takes DELETE.
	RecordPath = "/v1/evolution/records/"
	// ImportPath takes a POST of a record that NexusDock stored.
	ImportPath = "/v1/evolution/import"
	// TestPath answers POST with a TestResult.
	TestPath = "/v1/evolution/test"
	// RunsPath answers GET with a History, and POST with a new Run once that has ended.
	RunsPath = "/v1/evolution/runs"
)

type (
	// Record is one lesson.
	Record = lifecycle.Record
	// Query selects records.
	Query = lifecycle.Query
	// ImportRequest offers one record.
	ImportRequest = lifecycle.ImportRequest
	// Imported says what became of it.
	Imported = lifecycle.Imported
	// TestResult is the outcome of one small call to the model.
	TestResult = stage3.TestResult
	// Run is one attempt of Stage 3.
	Run = stage3.Run
	// History is the schedule and the latest runs.
	History = stage3.History
)

// RunFailed is the outcome of a Run that met an error.
const RunFailed = stage3.Failed

// Listing has records without their evidence and operations.
type Listing struct {
	Records []Record `json:"records"`
	// Total counts those beyond the limit too.
	Total int `json:"total"`
}

// New returns the plugin.
func New() *sdk.Plugin {
	p := sdk.New("evolution")
	p.Description = "The lessons that AgentDock nodes learn, and Stage 3, which proposes more."
	p.Uses = sdk.Uses{Tools: stage3.Tools, NodeRequests: true}
	limiters := &nodeLimiters{}
	p.Handle(callbackRoute+"query", callback(limiters, lifecycle.Find), sdk.AgentDockNodes, sdk.Owner)
	p.Handle(callbackRoute+"transition", callback(limiters, lifecycle.Transition), sdk.AgentDockNodes, sdk.Owner)
	p.Handle("POST "+QueryPath, sdk.JSON(list), sdk.Owner)
	p.Handle("GET "+RecordPath+"{id}", byID(lifecycle.Get), sdk.Owner)
	p.Handle("DELETE "+RecordPath+"{id}", byID(remove), sdk.Owner)
	p.Handle("POST "+ImportPath, sdk.JSON(lifecycle.Import), sdk.Owner)

	job := stage3.NewJob()
	p.Run = job.Serve
	settings := sdk.AddSettings(p, stage3.Defaults)
	settings.Apply = job.Configure
	settings.WarnWith(stage3.WarnAboutKey)
	p.Handle("POST "+TestPath, sdk.JSON(job.Test), sdk.Owner)
	p.Handle("POST "+RunsPath, sdk.JSON(job.RunNow), sdk.Owner)
	p.Handle("GET "+RunsPath, sdk.JSON(job.History), sdk.Owner)
	addPages(p, job)
	return p
}

func list(ctx context.Context, q Query) (Listing, error) {
	heads, err := lifecycle.Heads(ctx, q)
	listing := Listing{heads, len(heads)}
	if q.Limit > 0 {
		listing.Records = heads[:min(len(heads), q.Limit)]
	}
	return listing, err
}

func remove(ctx context.Context, id string) (map[string]string, error) {
	return map[string]string{"removed": id}, lifecycle.Remove(ctx, id)
}

func byID[Out any](handler func(context.Context, string) (Out, error)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		sdk.JSON(func(ctx context.Context, _ struct{}) (Out, error) {
			return handler(ctx, r.PathValue("id"))
		}).ServeHTTP(w, r)
	})
}
