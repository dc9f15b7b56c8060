//go:build linux

package main

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/scripts/internal/bench/corpus"
	"github.com/nexusd/nexusd/scripts/internal/load"
	"github.com/nexusd/nexusd/scripts/internal/proc"
	"github.com/nexusd/nexusd/scripts/internal/stack"
	"github.com/nexusd/nexusd/sdk/vectors"
)

const (
	embeddedNotes = 10_000
	dimension     = 768
	embedTimeout  = 5 * time.Minute
)

// randomModel is an embeddings endpoint that takes next to no time, so that only the broker's is measured.
type randomModel struct{ texts atomic.Int64 }

func (m *randomModel) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var request struct{ Input []string }
	if err := json.NewDecoder(r.Body).Decode(&request); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	m.texts.Add(int64(len(request.Input)))
	embeddings := make([][dimension]float32, len(request.Input))
	for i, text := range request.Input {
		random := rand.New(rand.NewPCG(1, uint64(crc32.ChecksumIEEE([]byte(text)))))
		for j := range dimension {
			embeddings[i][j] = float32(random.NormFloat64())
		}
	}
	_ = json.NewEncoder(w).Encode(map[string]any{"embeddings": embeddings}) // the broker reports a broken reply
}

// vectorSearch embeds notes, and asks for the default 20 results of each question in each mode.
func vectorSearch(ctx context.Context, t *trial, broker *stack.Nexusd) error {
	dir, err := os.MkdirTemp(t.envs[0].Dir, "notes")
	if err != nil {
		return err
	}
	if err := cmp.Or(corpus.Write(dir, embeddedNotes), broker.Import(ctx, dir, embeddedNotes)); err != nil {
		return err
	}
	var model randomModel
	server := httptest.NewServer(&model)
	defer server.Close()
	start := time.Now()
	if err := embedAll(ctx, broker, server.URL); err != nil {
		return err
	}
	t.record("embedding, s", time.Since(start).Seconds())
	t.record("sections", float64(model.texts.Load()))

	callers, err := broker.Target().Connect(ctx, 1)
	if err != nil {
		return err
	}
	questions := corpus.Questions(embeddedNotes)
	for _, mode := range []string{"lexical", "vector", "hybrid"} {
		asked := 0
		timings, err := callers.Saturate(t.window(), func(c *load.Caller) error {
			asked++
			return c.SearchIn(mode, questions[asked%len(questions)])
		})
		if err != nil {
			return err
		}
		t.record(mode+" p50, ms", millis(timings.Percentile(50)))
		t.record(mode+" p99, ms", millis(timings.Percentile(99)))
	}
	pids, err := broker.PluginPIDs(ctx)
	if err != nil {
		return err
	}
	memory, err := proc.MemoryOf(pids[vectors.Plugin])
	t.record("vector plugin's peak memory, MiB", memory.Peak/1024)
	return err
}

func embedAll(ctx context.Context, broker *stack.Nexusd, endpoint string) error {
	ctx, cancel := context.WithTimeout(ctx, embedTimeout)
	defer cancel()
	err := broker.Manage(ctx, nil, "plugin", "config", vectors.Plugin, "model=random", "endpoint="+endpoint)
	for err == nil {
		var status struct{ Sources []vectors.Status }
		err = broker.Manage(ctx, &status, "vector", "status")
		if !slices.ContainsFunc(status.Sources, func(s vectors.Status) bool { return s.State != vectors.Ready }) {
			break
		}
		if !clock.Sleep(ctx, time.Second) {
			return fmt.Errorf("embedding has not finished: %+v", status.Sources)
		}
	}
	return err
}
