// Package evolution is the bundled plugin that stores the lessons which AgentDock
// nodes learn, and can ask a model for more. docs/guides/evolution.md is its manual.
package evolution

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"strings"
	"sync"

	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"github.com/nexusd/nexusd/plugins/evolution/internal/lifecycle"
	"github.com/nexusd/nexusd/plugins/evolution/internal/stage3"
	"github.com/nexusd/nexusd/sdk"
)

// The routes for people.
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

	job := stage3.NewJob()
	p.Run = job.Serve
	settings := sdk.AddSettings(p, stage3.Defaults)
	settings.Apply = job.Configure
	settings.WarnWith(stage3.WarnAboutKey)
	settings.TestWith(stage3.TestTyped)
	addRoutes(p, job)
	addCommands(p, job)
	addPages(p, job)
	return p
}

func addRoutes(p *sdk.Plugin, job *stage3.Job) {
	sdk.AddOperation[Query, Listing](p, sdk.Operation{
		Pattern: "POST " + QueryPath, ID: "queryLessons", Summary: "List the records that match",
		Members: true, OnlyReads: true,
	}, sdk.JSON(list))
	sdk.AddOperation[sdk.None, Record](p, sdk.Operation{
		Pattern: "GET " + RecordPath + "{id}", ID: "getLesson", Summary: "Show a record, with its evidence",
		Members: true,
	}, byID(lifecycle.Get))
	sdk.AddOperation[sdk.None, map[string]string](p, sdk.Operation{
		Pattern: "DELETE " + RecordPath + "{id}", ID: "removeLesson", Summary: "Remove a record",
	}, byID(remove))
	sdk.AddOperation[ImportRequest, Imported](p, sdk.Operation{
		Pattern: "POST " + ImportPath, ID: "importLesson", Summary: "Import one record", Required: []string{"record"},
	}, sdk.JSON(lifecycle.Import))
	sdk.AddOperation[sdk.None, TestResult](p, sdk.Operation{
		Pattern: "POST " + TestPath, ID: "testEvolutionModel", Summary: "Make one tiny call to the model",
	}, sdk.JSON(job.Test))
	sdk.AddOperation[sdk.None, Run](p, sdk.Operation{
		Pattern: "POST " + RunsPath, ID: "runEvolution", Summary: "Run Stage 3 now",
	}, sdk.JSON(job.RunNow))
	sdk.AddOperation[sdk.None, History](p, sdk.Operation{
		Pattern: "GET " + RunsPath, ID: "listEvolutionRuns", Summary: "Show the schedule and the latest runs",
	}, sdk.JSON(job.History))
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

const (
	callbackRoute = "POST /internal/recall/lifecycle/"
	maxCallback   = 2 << 20
	// The limits of one node's requests.
	perSecond      = 10
	burst          = 200
	maxOpenPerNode = 32
)

// callbackStatuses is complete: any other code is a 500.
var callbackStatuses = map[string]int{
	lifecycle.RevisionConflict:  http.StatusConflict,
	lifecycle.PolicyConflict:    http.StatusConflict,
	lifecycle.OperationConflict: http.StatusConflict,
	lifecycle.TransitionFailed:  http.StatusBadRequest,
	sdk.InvalidArgument:         http.StatusBadRequest,
	sdk.Forbidden:               http.StatusForbidden,
	sdk.TooLarge:                http.StatusRequestEntityTooLarge,
	sdk.RateLimited:             http.StatusTooManyRequests,
	sdk.QuotaExceeded:           http.StatusInsufficientStorage,
	sdk.DiskFull:                http.StatusInsufficientStorage,
}

// callback is sdk.JSON with flat errors: older nodes see a code only at the top level.
func callback[In, Out any](limiters *nodeLimiters, handler func(context.Context, In) (Out, error)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		answer, err := limiters.serve(r.Context(), func() (any, error) {
			var in In
			err := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxCallback)).Decode(&in)
			if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
				return nil, sdk.Errorf(sdk.TooLarge, "A request may take %d MiB.", maxCallback>>20)
			} else if err != nil {
				return nil, sdk.Invalidf("The request's JSON is not what this route takes: %.200s.",
					strings.TrimPrefix(err.Error(), "json: "))
			}
			return handler(r.Context(), in)
		})
		w.Header().Set("Content-Type", "application/json")
		if err != nil {
			w.WriteHeader(cmp.Or(callbackStatuses[sdk.Code(err)], http.StatusInternalServerError))
			answer = map[string]string{"code": sdk.Code(err), "error": sdk.Message(err)}
		}
		_ = json.NewEncoder(w).Encode(answer) // the node has left
	})
}

// nodeLimiters keep one node from monopolising the store. Only paired nodes get one, which bounds their number.
type nodeLimiters struct{ byNode sync.Map }

type nodeLimiter struct {
	rate          *rate.Limiter
	open, running *semaphore.Weighted
}

func newNodeLimiter(limiter *rate.Limiter) *nodeLimiter {
	return &nodeLimiter{limiter, semaphore.NewWeighted(maxOpenPerNode), semaphore.NewWeighted(1)}
}

// serve runs handler once the calling node's earlier requests have ended.
func (l *nodeLimiters) serve(ctx context.Context, handler func() (any, error)) (any, error) {
	caller := sdk.CallerOf(ctx)
	if caller.Kind != sdk.NodeCaller {
		return handler()
	}
	stored, _ := l.byNode.LoadOrStore(caller.ID, newNodeLimiter(rate.NewLimiter(perSecond, burst)))
	own := stored.(*nodeLimiter)
	if !own.rate.Allow() || !own.open.TryAcquire(1) {
		return nil, sdk.Errorf(sdk.RateLimited,
			"A node may make %d Evolution requests a second, and have %d open. Try again shortly.",
			perSecond, maxOpenPerNode)
	}
	defer own.open.Release(1)
	if err := own.running.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer own.running.Release(1)
	return handler()
}
