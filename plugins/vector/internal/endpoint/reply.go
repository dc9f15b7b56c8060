package endpoint

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"math"

	"gonum.org/v1/gonum/floats"
)

// maxDimension keeps the largest batch of vectors within one write to storage.
const maxDimension = 16384

type entry struct {
	Index     *int            `json:"index"`
	Embedding json.RawMessage `json:"embedding"`
}

// parseReply returns the vectors in the order of the inputs. Its errors quote nothing of the reply.
func parseReply(reply []byte, count int) ([][]float32, error) {
	entries, err := entriesOf(reply)
	if err != nil {
		return nil, errors.New("it is not the JSON of an embeddings API")
	}
	if len(entries) != count {
		return nil, fmt.Errorf("it has %d vectors for %d texts", len(entries), count)
	}
	vectors := make([][]float32, count)
	dimension := 0
	for position, e := range entries {
		if e.Index != nil {
			position = *e.Index
		}
		if position < 0 || position >= count || vectors[position] != nil {
			return nil, errors.New("an index is repeated or out of range")
		}
		if vectors[position], err = unitVector(e.Embedding); err != nil {
			return nil, err
		}
		dimension = cmp.Or(dimension, len(vectors[position]))
		if len(vectors[position]) != dimension {
			return nil, errors.New("its vectors differ in dimension")
		}
	}
	return vectors, nil
}

func entriesOf(reply []byte) (entries []entry, err error) {
	if bytes.HasPrefix(bytes.TrimSpace(reply), []byte("[")) { // llama.cpp's own route
		err = json.Unmarshal(reply, &entries)
		return entries, err
	}
	var shapes struct {
		Data       []entry           `json:"data"`       // OpenAI, and /v1 of the others
		Embeddings []json.RawMessage `json:"embeddings"` // Ollama's own route
		Embedding  json.RawMessage   `json:"embedding"`  // older servers, for one text
	}
	if err := json.Unmarshal(reply, &shapes); err != nil || len(shapes.Data) > 0 {
		return shapes.Data, err
	}
	for _, embedding := range shapes.Embeddings {
		entries = append(entries, entry{Embedding: embedding})
	}
	if len(entries) == 0 && shapes.Embedding != nil {
		entries = []entry{{Embedding: shapes.Embedding}}
	}
	return entries, nil
}

func unitVector(embedding json.RawMessage) ([]float32, error) {
	var rows []json.RawMessage
	if bytes.Count(embedding, []byte("[")) > 1 && json.Unmarshal(embedding, &rows) == nil {
		if len(rows) != 1 {
			return nil, errors.New("it has a vector for each token; turn on the server's pooling")
		}
		embedding = rows[0]
	}
	if bytes.Count(embedding, []byte(",")) >= maxDimension {
		return nil, fmt.Errorf("a vector has more than %d dimensions", maxDimension)
	}
	// Servers write NaN as null, which encoding/json would take for zero.
	var numbers []float64
	if bytes.Contains(embedding, []byte("null")) || json.Unmarshal(embedding, &numbers) != nil {
		return nil, errors.New("a vector is not a list of finite numbers")
	}
	length := floats.Norm(numbers, 2)
	if length == 0 || math.IsInf(length, 0) {
		return nil, errors.New("a vector is empty, all zeros or too long to measure")
	}
	vector := make([]float32, len(numbers))
	for i, number := range numbers {
		vector[i] = float32(number / length)
	}
	return vector, nil
}
