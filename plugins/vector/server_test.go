package vector_test

import (
	"encoding/json"
	"hash/fnv"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/nexusd/nexusd/plugins/vector/internal/endpoint"
)

type call struct {
	Model string   `json:"model"`
	Input []string `json:"input"`
}

func (c call) isProbe() bool { return c.mentions(endpoint.ProbeText) }

func (c call) mentions(word string) bool {
	return slices.ContainsFunc(c.Input, func(text string) bool { return strings.Contains(text, word) })
}

// A fault may answer a call instead of the server.
type fault func(w http.ResponseWriter, r *http.Request, c call) (answered bool)

// server speaks the embeddings API. Its vectors count words, and its replies come last text first.
type server struct {
	url string

	mu        sync.Mutex
	dimension int
	fault     fault
	received  []call
	answered  []call
}

func newServer(t *testing.T) *server {
	s := &server{dimension: 256}
	mux := http.NewServeMux()
	mux.Handle("POST /v1/embeddings", s)
	listener := httptest.NewServer(mux)
	t.Cleanup(listener.Close)
	s.url = listener.URL
	return s
}

func (s *server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var c call
	if err := json.NewDecoder(r.Body).Decode(&c); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	s.mu.Lock()
	s.received = append(s.received, c)
	fault, dimension := s.fault, s.dimension
	s.mu.Unlock()
	if fault != nil && fault(w, r, c) {
		return
	}
	var data []map[string]any
	for i, text := range slices.Backward(c.Input) {
		vector := make([]float32, dimension)
		for word := range strings.FieldsSeq(text) {
			hash := fnv.New32a()
			hash.Write([]byte(c.Model + word))
			vector[hash.Sum32()%uint32(dimension)]++
		}
		data = append(data, map[string]any{"index": i, "embedding": vector})
	}
	s.mu.Lock()
	s.answered = append(s.answered, c)
	s.mu.Unlock()
	_ = json.NewEncoder(w).Encode(map[string]any{"data": data}) // the caller has left
}

func (s *server) setFault(f fault) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.fault = f
}

func (s *server) setDimension(dimension int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.dimension = dimension
}

func (s *server) count(matches func(call) bool) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(slices.DeleteFunc(slices.Clone(s.received), func(c call) bool { return !matches(c) }))
}

func (s *server) asked(word string) int {
	return s.count(func(c call) bool { return c.mentions(word) })
}

// takeBatches returns the texts that were embedded since it was last called, without probes.
func (s *server) takeBatches() (batches [][]string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range s.answered {
		if !c.isProbe() {
			batches = append(batches, c.Input)
		}
	}
	s.answered = nil
	return batches
}

func (s *server) takeTexts() []string { return slices.Concat(s.takeBatches()...) }

// failing echoes the key and the texts, as real endpoints do.
func failing(status int, explanation string, when func(call) bool) fault {
	return func(w http.ResponseWriter, r *http.Request, c call) bool {
		if !when(c) {
			return false
		}
		http.Error(w, explanation+r.Header.Get("Authorization")+strings.Join(c.Input, " "), status)
		return true
	}
}

func hanging(when func(call) bool) fault {
	return func(_ http.ResponseWriter, r *http.Request, c call) bool {
		if !when(c) {
			return false
		}
		<-r.Context().Done()
		return true
	}
}

func always(call) bool { return true }

func mentioning(word string) func(call) bool { return func(c call) bool { return c.mentions(word) } }
