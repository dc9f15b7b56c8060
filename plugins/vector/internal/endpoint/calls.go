package endpoint

import (
	"context"
	"errors"
	"time"

	"github.com/nexusd/nexusd/sdk/vectors"
)

// ProbeText is all that a probe sends.
const ProbeText = "connection test"

var errSlowQuery = failure(Late, "The endpoint takes longer than the %v that a search waits.", vectors.QueryTimeout)

func (c *Client) timedOut() *Failure {
	return failure(Late, "The endpoint did not answer within %v. If it is only slow, raise timeout_seconds.", c.Timeout)
}

// Documents embeds texts in one call.
func (c *Client) Documents(ctx context.Context, texts []string) ([][]float32, error) {
	embedded, err := c.embed(ctx, c.DocumentPrefix, texts, c.Timeout, c.timedOut())
	if Is(err, Down) || Is(err, Late) { // after the others, a query may well succeed
		c.noteOutage(err)
	}
	return embedded, err
}

// Query embeds the text of a search. During an outage it fails without a call.
func (c *Client) Query(ctx context.Context, text string) ([]float32, error) {
	if err := c.Outage(); err != nil {
		return nil, err
	}
	embedded, err := c.embed(ctx, c.QueryPrefix, []string{text}, vectors.QueryTimeout, errSlowQuery)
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
	embedded, err := c.embed(ctx, c.QueryPrefix, []string{ProbeText}, c.Timeout, c.timedOut())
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
		select {
		case c.failed <- struct{}{}:
		default:
		}
	}
}

// Watch probes during each outage, until ctx ends.
func (c *Client) Watch(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-c.failed:
		}
		for pauses := NewBackoff(); c.Outage() != nil; {
			select {
			case <-ctx.Done():
				return
			case <-time.After(pauses.After(c.Outage())):
				_, _ = c.Probe(ctx) // Outage has the result
			}
		}
	}
}
