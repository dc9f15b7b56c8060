package endpoint

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/nexusd/nexusd/sdk/vectors"
)

// Reranker calls the /rerank API that llama.cpp, Jina and Cohere share. It is safe for concurrent use, and its errors
// are a *Failure unless the caller's context has ended.
type Reranker struct {
	Config
	*connection

	// lastSize is the bytes of text in the last search's call.
	lastSize atomic.Int64
	// wanted is set if there has been a search since the last probe of Watch.
	wanted atomic.Bool
}

// NewReranker makes no call. The prefixes of config are not used.
func NewReranker(config Config) *Reranker {
	return &Reranker{Config: config, connection: newConnection(config, rerankAPI)}
}

// ResolveReranker turns an origin, a base URL or a full one into the URL to post passages to.
func ResolveReranker(address string) (string, error) {
	return resolve(address, rerankAPI, "rerank", "reranking")
}

// Scores rates each passage as an answer to the query, in log-odds. During an outage it fails without a call.
func (r *Reranker) Scores(ctx context.Context, query string, passages []string) (scores []float64, err error) {
	r.wanted.Store(true)
	err = r.forSearch(func(limit deadline) (err error) {
		size := 0
		for _, passage := range passages {
			size += len(passage)
		}
		r.lastSize.Store(int64(size))
		scores, err = r.rerank(ctx, query, passages, limit)
		return err
	})
	return scores, err
}

// Probe makes one call, which starts or ends an outage. The call is about as large as the last search's: a model that
// is too slow for those would pass a tiny one, and then hold up the next search again.
func (r *Reranker) Probe(ctx context.Context) error {
	const maxPassage = 500
	size := min(int(cmp.Or(r.lastSize.Load(), math.MaxInt32))/vectors.MaxPassages, maxPassage)
	passage := strings.Repeat(ProbeText+" ", size/len(ProbeText)+1)
	return r.probe(func(limit deadline) error {
		_, err := r.rerank(ctx, ProbeText, slices.Repeat([]string{passage}, vectors.MaxPassages), limit)
		return err
	})
}

// Watch probes during each outage, until ctx ends. A model that is too slow gets at most one probe for each search,
// since probes alone would keep it busy for good.
func (r *Reranker) Watch(ctx context.Context) {
	r.watch(ctx, func() { r.probeIfDue(ctx) })
}

func (r *Reranker) probeIfDue(ctx context.Context) {
	if r.wanted.Swap(false) || !Is(r.Outage(), Timeout) {
		_ = r.Probe(ctx) // Outage has the result
	}
}

func (r *Reranker) rerank(ctx context.Context, query string, passages []string, limit deadline) ([]float64, error) {
	reply, err := r.post(ctx,
		map[string]any{"model": r.Model, "query": query, "documents": passages, "top_n": len(passages)}, limit)
	if err != nil {
		return nil, err
	}
	scores, err := parseScores(reply, len(passages))
	if err != nil {
		return nil, unusable(err)
	}
	return asLogOdds(scores), nil
}

// asLogOdds converts probabilities, as Jina and Cohere give them. llama.cpp's scores are log-odds already.
func asLogOdds(scores []float64) []float64 {
	const certain = 1 - 1e-5
	if slices.Min(scores) < 0 || slices.Max(scores) > 1 {
		return scores
	}
	for i, p := range scores {
		p = max(1-certain, min(p, certain))
		scores[i] = math.Log(p / (1 - p))
	}
	return scores
}

// parseScores returns the scores in the order of the passages. Its errors quote nothing of the reply.
func parseScores(reply []byte, count int) ([]float64, error) {
	var parsed struct {
		Results []struct {
			Index *int     `json:"index"`
			Score *float32 `json:"relevance_score"` // so that no sum of them overflows
		} `json:"results"`
	}
	if json.Unmarshal(reply, &parsed) != nil || parsed.Results == nil {
		return nil, errors.New("it is not the JSON of a reranking API")
	}
	if len(parsed.Results) != count {
		return nil, fmt.Errorf("it has %d scores for %d texts", len(parsed.Results), count)
	}
	scores, seen := make([]float64, count), make([]bool, count)
	for _, result := range parsed.Results {
		switch {
		case result.Index == nil || *result.Index < 0 || *result.Index >= count || seen[*result.Index]:
			return nil, errors.New("an index is missing, repeated or out of range")
		case result.Score == nil:
			return nil, errors.New("a relevance_score is not a number")
		}
		scores[*result.Index], seen[*result.Index] = float64(*result.Score), true
	}
	return scores, nil
}
