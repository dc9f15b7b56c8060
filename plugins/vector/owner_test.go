package vector_test

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/plugins/vector"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
	"github.com/nexusd/nexusd/sdk/vectors"
)

// request calls a route as the owner. It returns the body, and reads it into answer unless that is nil.
func (w *fixture) request(method, path, body string, answer any) string {
	w.t.Helper()
	request, err := http.NewRequestWithContext(w.t.Context(), method, w.host.URL+path, strings.NewReader(body))
	w.must(err)
	request.Header.Set("Authorization", "Bearer "+sdktest.OwnerToken)
	response, err := http.DefaultClient.Do(request)
	w.must(err)
	defer response.Body.Close()
	data, err := io.ReadAll(response.Body)
	w.must(err)
	if answer != nil {
		w.must(json.Unmarshal(data, answer))
	}
	return string(data)
}

func (w *fixture) overview() (overview vector.Overview) {
	w.request(http.MethodGet, vector.StatusPath, "", &overview)
	return overview
}

func TestWithoutAnEndpointAndAModelNothingRuns(t *testing.T) {
	w := newFixture(t)
	w.recall.put("note", "text")
	for _, step := range []struct {
		changes values
		advice  string
	}{
		{values{}, "endpoint=URL"},
		{values{"endpoint": w.server.url}, "model=NAME"},
		{values{"model": "first", "enabled": false}, "enabled=true"},
	} {
		w.configure(step.changes)
		answer := w.search("text")
		equal(t, "state", answer.State, vectors.NotConfigured)
		equal(t, answer.Reason, strings.Contains(answer.Reason, step.advice), true)
		_, err := w.rebuild(sdktest.Owner, "")
		equal(t, "a rebuild", sdk.Code(err), "EMBEDDING_DISABLED")
	}
	w.recall.locked(func() { equal(t, "polls", w.recall.polls, 0) })
	equal(t, "calls and keys", w.server.count(always)+len(w.stored("")), 0)
}

func TestBadSettingsAreRefusedByName(t *testing.T) {
	w := newFixture(t)
	for name, bad := range map[string][]any{
		"endpoint": {
			"localhost:11434", "ftp://example.test", "http://", "https://user:hunter2@example.test",
			"http://hunter2 .test",
		},
		"timeout_seconds": {0, 301},
		"batch_size":      {0, 129},
		"api_key":         {"hunter2\nmore"},
		"query_prefix":    {strings.Repeat("x", 513)},
	} {
		for _, value := range bad {
			_, err := w.host.Configure(vectors.Plugin, values{name: value})
			equal(t, fmt.Sprint(name, "=", value), sdk.Code(err), sdk.InvalidArgument)
			equal(t, err.Error(), strings.Contains(err.Error(), name) && !strings.Contains(err.Error(), "hunter2"),
				true)
		}
	}
}

func TestAProbeShowsInTheStatus(t *testing.T) {
	w := newFixture(t)
	w.turnOn(nil)
	w.awaitReady()
	var result vector.TestResult
	w.request(http.MethodPost, vector.TestPath, "", &result)
	equal(t, "test", result, vector.TestResult{
		OK: true, Model: "first", Dimension: 256, LatencyMS: result.LatencyMS, Message: result.Message,
	})
	equal(t, "calls", w.server.count(always), 1)

	w.server.setFault(failing(http.StatusNotFound, "", always))
	var status vectors.Status
	w.must(w.invoke(reader, vectors.StatusMethod, vectors.StatusRequest{Source: "recall", Probe: true}, &status))
	equal(t, "state", status.State, vectors.Unavailable)
}

func TestTheOwnerRebuildsEverySource(t *testing.T) {
	w := newFixture(t)
	w.recall.put("note", "prose")
	w.workflow.put("deploy", "steps")
	w.turnOn(nil)
	allReady := func() bool {
		sources := w.overview().Sources
		return sources[0].State == vectors.Ready && sources[1].State == vectors.Ready
	}
	w.eventually("both sources", allReady)
	w.request(http.MethodPost, vector.RebuildPath, "", nil)
	w.eventually("both sources again", allReady)
	equal(t, "calls", fmt.Sprint(w.server.asked("prose"), w.server.asked("steps")), "2 2")
	refusal := w.request(http.MethodPost, vector.RebuildPath, `{"source":"notes"}`, nil)
	equal(t, refusal, strings.Contains(refusal, "The sources are recall and workflow."), true)
}
