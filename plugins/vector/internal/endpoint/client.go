// Package endpoint calls an OpenAI-compatible embeddings service, and keeps track of whether it works.
package endpoint

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/url"
	"path"
	"strings"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/sdk/vectors"
	"github.com/nexusd/nexusd/sdk/wakeup"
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
	failed    wakeup.Signal
}

// New makes no call.
func New(config Config) *Client {
	return &Client{Config: config, failed: wakeup.New(), http: &http.Client{
		Transport: http.DefaultTransport.(*http.Transport).Clone(),
		// A redirect would take the texts to a server that the owner did not choose.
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
func (c *Client) embed(ctx context.Context, inputs []string, timeout time.Duration, late error) ([][]float32, error) {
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
	vectors, err := parseReply(reply, len(inputs))
	if err != nil {
		return nil, failure(Suspect, "The endpoint's reply cannot be used: %v.", err)
	}
	c.dimension.Store(int64(len(vectors[0])))
	return vectors, nil
}

func (c *Client) post(ctx context.Context, inputs []string) ([]byte, error) {
	body, _ := json.Marshal(map[string]any{"model": c.Model, "input": inputs}) // strings always encode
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

// Resolve turns an origin, a base URL or a full one into the URL to post to. Its
// errors do not repeat the address, which may hold a password.
func Resolve(address string) (string, error) {
	u, err := url.Parse(address)
	switch {
	case err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "":
		return "", errors.New("it must be an http or https URL, such as http://127.0.0.1:11434")
	case u.User != nil:
		return "", errors.New("it may not hold a user name or a password; set api_key instead")
	}
	u.Path = strings.TrimRight(u.Path, "/")
	u.Fragment = ""
	switch path.Base(u.Path) {
	case ".":
		u.Path = "/v1/embeddings"
	case "embeddings", "embedding", "embed":
	default:
		u.Path += "/embeddings"
	}
	return u.String(), nil
}

// ProbeText is all that a probe sends.
const ProbeText = "connection test"

var errSlowQuery = failure(Timeout, "The endpoint takes longer than the %v that a search waits.", vectors.QueryTimeout)

func (c *Client) timedOut() *Failure {
	return failure(Timeout,
		"The endpoint did not answer within %v. If it is only slow, raise timeout_seconds.", c.Timeout)
}

// Documents embeds texts in one call.
func (c *Client) Documents(ctx context.Context, texts []string) ([][]float32, error) {
	inputs := make([]string, len(texts))
	for i, text := range texts {
		inputs[i] = c.DocumentPrefix + text
	}
	embedded, err := c.embed(ctx, inputs, c.Timeout, c.timedOut())
	if Is(err, Down) || Is(err, Timeout) { // after the others, a query may well succeed
		c.noteOutage(err)
	}
	return embedded, err
}

// Query embeds the text of a search. During an outage it fails without a call.
func (c *Client) Query(ctx context.Context, text string) ([]float32, error) {
	if err := c.Outage(); err != nil {
		return nil, err
	}
	embedded, err := c.embed(ctx, []string{c.QueryPrefix + text}, vectors.QueryTimeout, errSlowQuery)
	if err == nil {
		return embedded[0], nil
	}
	if !Is(err, Refused) { // one odd query must not spoil the searches of others
		c.noteOutage(err)
	}
	return nil, err
}

// Probe makes one tiny call, which starts or ends an outage. It waits the whole
// timeout, since a server may give up loading its model when the caller leaves.
func (c *Client) Probe(ctx context.Context) (dimension int, err error) {
	started := time.Now()
	embedded, err := c.embed(ctx, []string{c.QueryPrefix + ProbeText}, c.Timeout, c.timedOut())
	if err != nil {
		c.noteOutage(err)
		return 0, err
	}
	// While the endpoint stays this slow, each search would wait for nothing.
	if time.Since(started) <= vectors.QueryTimeout || c.outage.Load() != errSlowQuery {
		c.outage.Store(nil)
	}
	return len(embedded[0]), nil
}

// Outage returns the failure that no probe has disproved yet, if any.
func (c *Client) Outage() error {
	if f := c.outage.Load(); f != nil {
		return f
	}
	return nil
}

func (c *Client) noteOutage(err error) {
	if f, ok := errors.AsType[*Failure](err); ok {
		c.outage.Store(f)
		c.failed.Notify()
	}
}

// Watch probes during each outage, until ctx ends.
func (c *Client) Watch(ctx context.Context) {
	for c.failed.Wait(ctx) {
		retry := NewBackoff()
		for c.Outage() != nil && wakeup.Sleep(ctx, retry.After(c.Outage())) {
			_, _ = c.Probe(ctx) // Outage has the result
		}
	}
}
