// Package endpoint speaks to an OpenAI-compatible embeddings service, and keeps
// track of whether it works.
package endpoint

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"sync/atomic"
	"time"
)

const (
	maxReply      = 32 << 20
	maxErrorReply = 8 << 10
)

// Config says whom to ask, and how.
type Config struct {
	URL, Model, Key             string
	QueryPrefix, DocumentPrefix string
	Timeout                     time.Duration
}

// Space is the same for two configurations if their vectors can be compared.
func (c Config) Space() []string { return []string{c.URL, c.Model, c.QueryPrefix, c.DocumentPrefix} }

// Client is safe for concurrent use. Its vectors have length one, and its errors
// are a *Failure unless the caller's context has ended.
type Client struct {
	Config
	http *http.Client

	dimension atomic.Int64
	outage    atomic.Pointer[Failure]
	failed    chan struct{}
}

// New makes no call.
func New(config Config) *Client {
	return &Client{Config: config, failed: make(chan struct{}, 1), http: &http.Client{
		Transport: http.DefaultTransport.(*http.Transport).Clone(),
		// A redirect would take the texts to a place that the owner did not choose.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}}
}

// Close drops idle connections.
func (c *Client) Close() { c.http.CloseIdleConnections() }

// Outdates reports whether the latest reply had another dimension than this known one.
func (c *Client) Outdates(dimension int) bool {
	latest := int(c.dimension.Load())
	return dimension != 0 && latest != 0 && latest != dimension
}

// embed makes one call, and fails with late if that takes longer than timeout.
func (c *Client) embed(
	ctx context.Context, prefix string, texts []string, timeout time.Duration, late *Failure,
) ([][]float32, error) {
	inputs := make([]string, len(texts))
	for i, text := range texts {
		inputs[i] = prefix + text
	}
	limited, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	reply, err := c.post(limited, inputs)
	switch {
	case ctx.Err() != nil:
		return nil, ctx.Err()
	case err != nil && limited.Err() != nil:
		return nil, late
	case err != nil:
		return nil, err
	}
	vectors, err := parseReply(reply, len(texts))
	if err != nil {
		return nil, failure(Suspect, "The endpoint's reply cannot be used: %v.", err)
	}
	c.dimension.Store(int64(len(vectors[0])))
	return vectors, nil
}

func (c *Client) post(ctx context.Context, inputs []string) ([]byte, error) {
	body, err := json.Marshal(map[string]any{"model": c.Model, "input": inputs})
	if err != nil {
		return nil, connectionFailure(err)
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, c.URL, bytes.NewReader(body))
	if err != nil {
		return nil, connectionFailure(err)
	}
	request.Header.Set("Content-Type", "application/json")
	if c.Key != "" {
		request.Header.Set("Authorization", "Bearer "+c.Key)
	}
	response, err := c.http.Do(request)
	if err != nil {
		return nil, connectionFailure(err)
	}
	defer response.Body.Close()
	if response.StatusCode/100 != 2 {
		explanation, _ := io.ReadAll(io.LimitReader(response.Body, maxErrorReply)) // the status is enough
		return nil, statusFailure(response, explanation)
	}
	reply, err := io.ReadAll(io.LimitReader(response.Body, maxReply+1))
	if err != nil {
		return nil, connectionFailure(err)
	}
	if len(reply) > maxReply {
		return nil, failure(Suspect, "The endpoint's reply is larger than %d MiB. Lower batch_size.", maxReply>>20)
	}
	return reply, nil
}
