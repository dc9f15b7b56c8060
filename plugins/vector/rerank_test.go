package vector_test

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
	"github.com/nexusd/nexusd/sdk/vectors"
)

const rerankKey = "the-key-of-the-reranker"

// reranker scores a text by its length, and answers with the last text first.
type reranker struct {
	url string
	// fault, if set, answers instead.
	fault atomic.Pointer[http.HandlerFunc]
	// searches counts the calls that are no probes.
	searches atomic.Int32
}

func newReranker(t *testing.T) *reranker {
	s := &reranker{}
	mux := http.NewServeMux()
	mux.HandleFunc("POST /v1/rerank", func(w http.ResponseWriter, r *http.Request) {
		var c struct {
			Model, Query string
			Documents    []string
		}
		body, _ := io.ReadAll(r.Body) // the decoding reports it
		if json.Unmarshal(body, &c) != nil || c.Model != "judge" ||
			r.Header.Get("Authorization") != "Bearer "+rerankKey {
			http.Error(w, string(body), http.StatusUnauthorized)
			return
		}
		if c.Query == "query" {
			s.searches.Add(1)
		}
		if fault := s.fault.Load(); fault != nil {
			(*fault)(w, r)
			return
		}
		var results []string
		for i, text := range slices.Backward(c.Documents) {
			results = append(results, fmt.Sprintf(`{"index":%d,"relevance_score":%d}`, i, len(text)))
		}
		fmt.Fprintf(w, `{"results":[%s]}`, strings.Join(results, ","))
	})
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	s.url = server.URL
	return s
}

func (w *fixture) turnOnReranker() *reranker {
	s := newReranker(w.t)
	w.turnOn(values{"rerank_endpoint": s.url, "rerank_model": "judge", "rerank_api_key": rerankKey})
	return s
}

func (w *fixture) rate(texts ...string) (rating vectors.Rating) {
	w.t.Helper()
	w.must(w.invoke(reader, vectors.RerankMethod, vectors.Passages{Query: "query", Texts: texts}, &rating))
	return rating
}

func (w *fixture) awaitScores() {
	w.t.Helper()
	w.eventually("scores", func() bool { return fmt.Sprint(w.rate("abc", "ab").Scores) == "[3 2]" })
}

func TestRerankingIsOptionalAndEmbedsNothingAgain(t *testing.T) {
	w := newFixture(t)
	w.recall.write(notes(2)...)
	w.turnOn(nil)
	w.awaitReady()
	equal(t, "without a reranker", fmt.Sprint(w.search("").Reranks, w.rate("a").Scores), "false []")
	w.server.takeTexts()

	w.turnOnReranker()
	w.awaitReady()
	w.awaitScores()
	equal(t, "with one", fmt.Sprint(w.search("").Reranks, w.server.takeTexts()), "true []")
	w.awaitPage("/v1/rerank, with judge")
	report, err := w.host.TestSettings(vectors.Plugin, nil)
	w.must(err)
	sdktest.Contains(t, report, "Reranking")
	_, err = w.host.TestSettings(vectors.Plugin, values{"rerank_api_key": "wrong"})
	sdktest.Contains(t, sdk.Message(err), "reranking does not", "Check rerank_api_key")

	for _, count := range []int{0, vectors.MaxPassages + 1} {
		err = w.invoke(reader, vectors.RerankMethod, vectors.Passages{Texts: make([]string, count)}, new(any))
		sdktest.Contains(t, sdk.Message(err), "From 1 to 40 texts")
	}
	for name, value := range map[string]string{"rerank_endpoint": "localhost:8081", "rerank_api_key": "a\nb"} {
		_, err = w.host.Configure(vectors.Plugin, values{name: value})
		sdktest.Contains(t, sdk.Message(err), name)
	}
	w.configure(values{"enabled": false})
	equal(t, "turned off", fmt.Sprint(w.search("").Reranks, w.rate("a").Scores), "false []")
}

func TestARerankerThatIsDownOrSlowHoldsUpOneSearch(t *testing.T) {
	for reason, fault := range map[string]http.HandlerFunc{
		"HTTP 503": func(w http.ResponseWriter, r *http.Request) {
			http.Error(w, r.Header.Get("Authorization"), http.StatusServiceUnavailable)
		},
		"longer than the 1.5s": func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() },
	} {
		t.Run(reason, func(t *testing.T) {
			w := newFixture(t)
			s := newReranker(t)
			w.turnOn(values{
				"rerank_endpoint": s.url, "rerank_model": "judge", "rerank_api_key": rerankKey, "timeout_seconds": 2,
			})
			w.awaitReady()
			s.fault.Store(&fault)
			first := w.rate("a")
			sdktest.Contains(t, first.Reason, reason)
			equal(t, "scores, and calls", fmt.Sprint(first.Scores, w.rate("a").Scores, s.searches.Load()), "[] [] 1")
			equal(t, "the vectors' state", w.awaitReady().State, vectors.Ready)
			w.awaitPage("not reranked for now")
			sdktest.Lacks(t, first.Reason+w.log.String(), rerankKey)
			s.fault.Store(nil)
			w.awaitScores()
		})
	}
}
