package endpoint

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

func TestRepliesOfRerankers(t *testing.T) {
	const first = `{"results":[{"index":1,"relevance_score":0.5},`
	for reply, want := range map[string]string{
		first + `{"index":0,"relevance_score":-3}]}`:    "[-3.00 0.50]",
		first + `{"index":0,"relevance_score":0.9}]}`:   "[2.20 0.00]",
		first + `{"index":0,"relevance_score":0}]}`:     "[-11.51 0.00]",
		first + `{"index":0,"relevance_score":1}]}`:     "[11.51 0.00]",
		first + `{"index":0,"relevance_score":null}]}`:  "not a number",
		first + `{"index":0,"relevance_score":1e300}]}`: "not the JSON",
		first + `{"index":1,"relevance_score":1}]}`:     "repeated",
		first + `{"index":2,"relevance_score":1}]}`:     "out of range",
		first + `{"relevance_score":1}]}`:               "missing",
		`{"results":[]}`:                                "0 scores for 2 texts",
		`{"error":"no"}`:                                "not the JSON",
		`<html>`:                                        "not the JSON",
	} {
		scores, err := parseScores([]byte(reply), 2)
		got := fmt.Sprint(err)
		if err == nil {
			got = fmt.Sprintf("%.2f", asLogOdds(scores))
		}
		if !strings.Contains(got, want) {
			t.Errorf("%s: got %s, want %s", reply, got, want)
		}
	}
}

func TestASlowRerankerIsProbedOnlyAfterASearch(t *testing.T) {
	var calls atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		calls.Add(1)
		w.WriteHeader(http.StatusServiceUnavailable)
	}))
	defer server.Close()
	r := NewReranker(Config{URL: server.URL, Timeout: time.Minute})
	probes := func(when string, outage *Failure, want int32) {
		t.Helper()
		for range 3 {
			r.noteOutage(outage)
			r.probeIfDue(t.Context())
		}
		if got := calls.Swap(0); got != want {
			t.Errorf("%s: %d probes, want %d", when, got, want)
		}
	}
	probes("slow and unused", searchDeadline.late, 0)
	if _, err := r.Scores(t.Context(), "query", []string{"text"}); !Is(err, Timeout) {
		t.Errorf("a search during the outage got %v", err)
	}
	probes("slow, after a search", searchDeadline.late, 1)
	probes("down", failure(Down, "Down."), 3)
}

func TestAddressesOfRerankers(t *testing.T) {
	for address, want := range map[string]string{
		"http://a": "http://a/v1/rerank", "https://a/v2/": "https://a/v2/rerank", "http://a/rerank": "http://a/rerank",
		"http://a/reranking": "http://a/reranking", "http://me:pw@a": "",
	} {
		if got, err := ResolveReranker(address); got != want || (err == nil) != (want != "") {
			t.Errorf("%s: got %q, %v", address, got, err)
		}
	}
}
