// Package vectors is the contract between the vector plugin and its sources, the plugins whose texts it embeds. The
// vector plugin asks each source for its changes, so a source's writes never wait for it.
package vectors

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/sdk"
)

// Plugin is the name that a source lists in its Uses.
const Plugin = "vector"

// The names of the methods.
const (
	ChangesMethod = "changes" // of a source
	SearchMethod  = "search"
	RerankMethod  = "rerank"
	StatusMethod  = "status"
	RebuildMethod = "rebuild"
)

// Item is the latest state of one text.
type Item struct {
	// ID has up to 400 bytes.
	ID string `json:"id"`
	// Sequence rises with each change in a source, from 1.
	Sequence uint64 `json:"sequence"`
	Title    string `json:"title,omitempty"`
	// Text is Markdown of up to 1 MiB, and may be empty.
	Text    string `json:"text,omitempty"`
	Deleted bool   `json:"deleted,omitempty"`
}

// Cursor is the Sequence of the last Item that was seen, or zero.
type Cursor struct {
	After uint64 `json:"after"`
}

// Changes is one page of the items that changed after a Cursor, by Sequence. An
// item that changes again moves to the end. No items means that there are no more.
type Changes struct {
	Items []Item `json:"items"`
	// Total counts the source's items that are not deleted.
	Total int `json:"total"`
}

// Offer makes a plugin a source. Only a plugin's background work may ask.
func Offer(p *sdk.Plugin, changes func(ctx context.Context, after uint64) (Changes, error)) {
	p.Uses.Plugins = append(p.Uses.Plugins, Plugin)
	sdk.AddMethod(p, ChangesMethod, func(ctx context.Context, cursor Cursor) (Changes, error) {
		if sdk.CallerOf(ctx).Kind != sdk.PluginCaller {
			return Changes{}, sdk.Errorf(sdk.Forbidden, "Only a plugin's background work may read the changes.")
		}
		return changes(ctx, cursor.After)
	})
}

// State says how far a source's vectors can be used.
type State string

// The states.
const (
	NotConfigured State = "not_configured"
	// Building has vectors for only some of the source's changes. They are searched.
	Building State = "building"
	Ready    State = "ready"
	// Unavailable is an endpoint, or a vector plugin, that does not answer.
	Unavailable State = "unavailable"
)

// Status describes one source's vectors.
type Status struct {
	State State `json:"state"`
	// Reason is a sentence for any state but Ready. It holds no key and no text of an item.
	Reason    string `json:"reason,omitempty"`
	Model     string `json:"model,omitempty"`
	Dimension int    `json:"dimension,omitempty"`
	// Items counts those that have been embedded, of Total.
	Items int `json:"items"`
	Total int `json:"total"`
	// UpdatedAt is in RFC 3339, or empty.
	UpdatedAt string `json:"updated_at,omitempty"`
}

// StatusRequest is the input of StatusMethod.
type StatusRequest struct {
	Source string `json:"source"`
	// Probe makes one call to the endpoint first. If that fails, the state is Unavailable.
	Probe bool `json:"probe,omitempty"`
}

// RebuildRequest is the input of RebuildMethod, which answers with a Status as soon
// as the rebuild is on record. It fails with EMBEDDING_DISABLED if there is no endpoint.
type RebuildRequest struct {
	Source string `json:"source"`
	// Prefix is the start of the IDs that are embedded again.
	Prefix string `json:"prefix,omitempty"`
}

// Query is the input of SearchMethod.
type Query struct {
	Source string `json:"source"`
	Text   string `json:"text"`
	// Prefix and ExcludePrefix choose among IDs.
	Prefix        string `json:"prefix,omitempty"`
	ExcludePrefix string `json:"exclude_prefix,omitempty"`
	Limit         int    `json:"limit"`
}

// Hit is an item, by its section that is nearest to the query. The item may have changed or gone since.
type Hit struct {
	ID     string  `json:"id"`
	Cosine float64 `json:"cosine"`
	// Closeness is 0 for an item that is no nearer than the source's average one, and at most 1. Unlike Cosine, it
	// means about the same for every model.
	Closeness float64 `json:"closeness"`
	// Offset is the byte at which the section starts, in the Text that had this Sequence.
	Offset   int    `json:"offset"`
	Sequence uint64 `json:"sequence"`
	// Length is the distance to the next section, or zero for the last one.
	Length int `json:"length,omitempty"`
}

// Answer is the output of SearchMethod. A state other than Ready is no error.
type Answer struct {
	Status
	// Hits are the nearest first.
	Hits []Hit `json:"hits"`
	// Reranks is set if there is a reranking model, so that RerankMethod is of use.
	Reranks bool `json:"reranks,omitempty"`
}

// MaxPassages is the most texts that RerankMethod takes.
const MaxPassages = 40

// Passages is the input of RerankMethod.
type Passages struct {
	Query string   `json:"query"`
	Texts []string `json:"texts"`
}

// Rating is the output of RerankMethod. A model that is slow or down is no error.
type Rating struct {
	// Scores has the log-odds that each text answers the query. Without them, Reason says why.
	Scores []float64 `json:"scores,omitempty"`
	Reason string    `json:"reason,omitempty"`
}

const (
	// QueryTimeout is how long the vector plugin waits for a query's embedding, or for a Rating.
	QueryTimeout = 1500 * time.Millisecond
	// A vector plugin that is frozen or restarting delays one search in each pause, and by searchTimeout.
	searchTimeout = QueryTimeout + 500*time.Millisecond
	pause         = 5 * time.Second
)

// Client is a source's way to the vector plugin.
type Client struct {
	// Source is the name of the plugin that asks.
	Source string

	pausedUntil atomic.Pointer[time.Time]
}

func unavailable(reason string) Status { return Status{State: Unavailable, Reason: reason} }

var errSilent = sdk.Errorf(sdk.Unavailable, "The vector plugin does not answer.")

// Search never fails: without hits, the answer's Status says why.
func (c *Client) Search(ctx context.Context, query Query) (answer Answer) {
	query.Source = c.Source
	if err := c.invokeInTime(ctx, SearchMethod, query, &answer); err != nil {
		return Answer{Status: unavailable(sdk.Message(err))}
	}
	return answer
}

// Rerank never fails either.
func (c *Client) Rerank(ctx context.Context, passages Passages) (rating Rating) {
	if err := c.invokeInTime(ctx, RerankMethod, passages, &rating); err != nil {
		return Rating{Reason: sdk.Message(err)}
	}
	return rating
}

func (c *Client) invokeInTime(ctx context.Context, method string, input, output any) error {
	if until := c.pausedUntil.Load(); until != nil && time.Now().Before(*until) {
		return errSilent
	}
	// A timer, not a deadline: gRPC would pass that on, and the host could end the call first.
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	timer := time.AfterFunc(searchTimeout, func() {
		c.pausedUntil.Store(new(time.Now().Add(pause)))
		cancel(errSilent)
	})
	defer timer.Stop()
	return sdk.Invoke(ctx, Plugin, method, input, output)
}

// Status never fails either.
func (c *Client) Status(ctx context.Context, probe bool) (status Status) {
	if err := sdk.Invoke(ctx, Plugin, StatusMethod, StatusRequest{c.Source, probe}, &status); err != nil {
		return unavailable(sdk.Message(err))
	}
	return status
}

// Rebuild has the items under prefix embedded again, in the background.
func (c *Client) Rebuild(ctx context.Context, prefix string) (status Status, err error) {
	err = sdk.Invoke(ctx, Plugin, RebuildMethod, RebuildRequest{c.Source, prefix}, &status)
	return status, err
}
