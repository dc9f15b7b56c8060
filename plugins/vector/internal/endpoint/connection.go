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
	"slices"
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

// api has the words for advice about one kind of endpoint.
type api struct {
	offers string
	// prefix starts the names of its settings.
	prefix string
}

var (
	embeddingsAPI = api{offers: "embeddings"}
	rerankAPI     = api{offers: "reranking", prefix: "rerank_"}
)

// deadline is how long a call may take, and its error if it takes longer.
type deadline struct {
	after time.Duration
	late  *Failure
}

var searchDeadline = deadline{vectors.QueryTimeout,
	failure(Timeout, "The endpoint takes longer than the %v that a search waits.", vectors.QueryTimeout)}

// connection posts to one endpoint, and keeps searches away from it during an outage.
type connection struct {
	url, key string
	api      api
	// patient is for the calls that no search waits for.
	patient deadline
	http    *http.Client

	outage atomic.Pointer[Failure]
	failed wakeup.Signal
}

func newConnection(config Config, api api) *connection {
	return &connection{
		url: config.URL, key: config.Key, api: api, failed: wakeup.New(),
		patient: deadline{config.Timeout, failure(Timeout,
			"The endpoint did not answer within %v. If it is only slow, raise timeout_seconds.", config.Timeout)},
		http: &http.Client{
			Transport: http.DefaultTransport.(*http.Transport).Clone(),
			// A redirect would take the texts to a server that the owner did not choose.
			CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		},
	}
}

// resolve completes an address whose path does not end in one of names. Its errors do not repeat the address, which
// may hold a password.
func resolve(address string, api api, names ...string) (string, error) {
	u, err := url.Parse(address)
	switch {
	case err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "":
		return "", errors.New("it must be an http or https URL, such as http://127.0.0.1:11434")
	case u.User != nil:
		return "", errors.New("it may not hold a user name or a password; set " + api.prefix + "api_key instead")
	}
	u.Path = strings.TrimRight(u.Path, "/")
	u.Fragment = ""
	if u.Path == "" {
		u.Path = "/v1"
	}
	if !slices.Contains(names, path.Base(u.Path)) {
		u.Path += "/" + names[0]
	}
	return u.String(), nil
}

// Close drops idle connections.
func (c *connection) Close() { c.http.CloseIdleConnections() }

// post makes one call, and returns the body of its reply.
func (c *connection) post(ctx context.Context, request map[string]any, limit deadline) ([]byte, error) {
	limited, cancel := context.WithTimeout(ctx, limit.after)
	defer cancel()
	body, _ := json.Marshal(request) // strings always encode
	reply, err := c.exchange(limited, body)
	switch {
	case ctx.Err() != nil:
		return nil, ctx.Err()
	case err != nil && limited.Err() != nil:
		return nil, limit.late
	}
	return reply, err
}

func (c *connection) exchange(ctx context.Context, body []byte) ([]byte, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, c.url, bytes.NewReader(body))
	if err != nil {
		return nil, connectionFailure(err)
	}
	request.Header.Set("Content-Type", "application/json")
	if c.key != "" {
		request.Header.Set("Authorization", "Bearer "+c.key)
	}
	response, err := c.http.Do(request)
	if err != nil {
		return nil, connectionFailure(err)
	}
	defer response.Body.Close()
	if response.StatusCode/100 != 2 {
		explanation, _ := io.ReadAll(io.LimitReader(response.Body, maxErrorReply)) // the status is enough
		return nil, statusFailure(response, explanation, c.api)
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

// forSearch makes a call that a search waits for, unless there is an outage.
func (c *connection) forSearch(call func(deadline) error) error {
	if err := c.Outage(); err != nil {
		return err
	}
	err := call(searchDeadline)
	if !Is(err, Refused) { // one odd query must not spoil the searches of others
		c.noteOutage(err)
	}
	return err
}

// probe makes a call that starts or ends an outage. It waits the whole timeout, since a server may give up loading
// its model when the caller leaves.
func (c *connection) probe(call func(deadline) error) error {
	started := time.Now()
	if err := call(c.patient); err != nil {
		c.noteOutage(err)
		return err
	}
	// While the endpoint stays this slow, each search would wait for nothing.
	if time.Since(started) <= searchDeadline.after || c.outage.Load() != searchDeadline.late {
		c.outage.Store(nil)
	}
	return nil
}

// Outage returns the failure that no probe has disproved yet, if any.
func (c *connection) Outage() error {
	if f := c.outage.Load(); f != nil {
		return f
	}
	return nil
}

func (c *connection) noteOutage(err error) {
	if f, ok := errors.AsType[*Failure](err); ok {
		c.outage.Store(f)
		c.failed.Notify()
	}
}

func (c *connection) watch(ctx context.Context, probe func()) {
	for c.failed.Wait(ctx) {
		retry := NewBackoff()
		for c.Outage() != nil && wakeup.Sleep(ctx, retry.After(c.Outage())) {
			probe()
		}
	}
}
