// Package endpoint calls an OpenAI-compatible embeddings service and a reranking one, and keeps track of whether
// they work.
package endpoint

import (
	"context"
	"sync/atomic"
	"time"
)

// Config says whom to ask, and how.
type Config struct {
	URL, Model, Key             string
	QueryPrefix, DocumentPrefix string
	Timeout                     time.Duration
}

// Space is the same for two configurations if their vectors can be compared.
func (c Config) Space() []string { return []string{c.URL, c.Model, c.QueryPrefix, c.DocumentPrefix} }

// Client calls an embeddings endpoint. It is safe for concurrent use. Its vectors have length one, and its errors
// are a *Failure unless the caller's context has ended.
type Client struct {
	Config
	*connection

	dimension atomic.Int64
}

// New makes no call.
func New(config Config) *Client {
	return &Client{Config: config, connection: newConnection(config, embeddingsAPI)}
}

// Resolve turns an origin, a base URL or a full one into the URL to post texts to.
func Resolve(address string) (string, error) {
	return resolve(address, embeddingsAPI, "embeddings", "embedding", "embed")
}

// Outdates reports whether the latest reply had another dimension than this known one.
func (c *Client) Outdates(dimension int) bool {
	latest := int(c.dimension.Load())
	return dimension != 0 && latest != 0 && latest != dimension
}

func (c *Client) embed(ctx context.Context, inputs []string, limit deadline) ([][]float32, error) {
	reply, err := c.post(ctx, map[string]any{"model": c.Model, "input": inputs}, limit)
	if err != nil {
		return nil, err
	}
	vectors, err := parseReply(reply, len(inputs))
	if err != nil {
		return nil, unusable(err)
	}
	c.dimension.Store(int64(len(vectors[0])))
	return vectors, nil
}

// ProbeText is all that a probe sends.
const ProbeText = "connection test"

// Documents embeds texts in one call.
func (c *Client) Documents(ctx context.Context, texts []string) ([][]float32, error) {
	inputs := make([]string, len(texts))
	for i, text := range texts {
		inputs[i] = c.DocumentPrefix + text
	}
	embedded, err := c.embed(ctx, inputs, c.patient)
	if Is(err, Down) || Is(err, Timeout) { // after the others, a query may well succeed
		c.noteOutage(err)
	}
	return embedded, err
}

// Query embeds the text of a search. During an outage it fails without a call.
func (c *Client) Query(ctx context.Context, text string) (vector []float32, err error) {
	err = c.forSearch(func(limit deadline) error {
		embedded, err := c.embed(ctx, []string{c.QueryPrefix + text}, limit)
		if err == nil {
			vector = embedded[0]
		}
		return err
	})
	return vector, err
}

// Probe makes one tiny call, which starts or ends an outage.
func (c *Client) Probe(ctx context.Context) (dimension int, err error) {
	err = c.probe(func(limit deadline) error {
		embedded, err := c.embed(ctx, []string{c.QueryPrefix + ProbeText}, limit)
		if err == nil {
			dimension = len(embedded[0])
		}
		return err
	})
	return dimension, err
}

// Watch probes during each outage, until ctx ends.
func (c *Client) Watch(ctx context.Context) {
	c.watch(ctx, func() { _, _ = c.Probe(ctx) }) // Outage has the result
}
