// Package approval holds calls until the owner allows or denies them. Their arguments stay in memory.
package approval

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/internal/fair"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

// The fair limits on the calls that wait.
const (
	maxCalls = 64
	maxBytes = 32 << 20
)

// Call is a call that waits for the owner.
type Call struct {
	ID     string `json:"id"`
	Who    string `json:"who"`
	WhoID  string `json:"who_id"`
	Via    string `json:"via,omitempty"`
	Tool   string `json:"tool"`
	Node   string `json:"node,omitempty"`
	NodeID string `json:"node_id,omitempty"`
	Server string `json:"server,omitempty"`
	// Arguments are those that the tool would get, and Extra the request's other params.
	Arguments mcp.Raw   `json:"arguments"`
	Extra     mcp.Raw   `json:"extra,omitempty"`
	ExpiresAt time.Time `json:"expires_at"`

	decision chan error
}

func (c Call) size() int64 { return int64(len(c.Arguments) + len(c.Extra)) }

// Queue is the calls that wait.
type Queue struct {
	Audit   *audit.Log
	Timeout time.Duration

	mu           sync.Mutex
	calls        []Call // the oldest first
	count, bytes fair.Usage
	closed       bool
}

// Waiter is who waits for a call. All of its fields are optional.
type Waiter struct {
	// Connection ends when the client has left.
	Connection context.Context
	// Progress gets the params of a progress notification, without its token.
	Progress func(params mcp.Raw)
	// Patient reports whether the call is now a task or a handle, which may wait for hours. It must not block.
	Patient func() bool
}

var errClientLeft = fault.New(fault.NotApproved,
	"The client left before the owner had approved the call. It did not run.")

// Hold returns nil only if the owner has allowed the call.
func (q *Queue) Hold(ctx context.Context, call Call, waiter Waiter) error {
	if !utf8.Valid(call.Arguments) || !utf8.Valid(call.Extra) {
		return fault.New(fault.InvalidArgument,
			"The arguments are not UTF-8, so the owner cannot be shown them. The call did not run.")
	}
	call.ID = authn.NewID("call_")
	call.ExpiresAt = time.Now().Add(q.Timeout).UTC()
	call.decision = make(chan error, 1)
	if err := q.add(call); err != nil {
		return err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	if waiter.Connection != nil { // a legacy call outlives its connection, but one that nobody waits for must not begin
		defer context.AfterFunc(waiter.Connection, func() { cancel(errClientLeft) })()
	}
	select {
	case decision := <-call.decision:
		return decision
	case <-time.After(q.Timeout):
	case <-ctx.Done():
	}
	_, undecided := q.take(call.ID)
	switch {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case !undecided: // the owner was just in time
		return <-call.decision
	}
	return fault.New(fault.NotApproved,
		"This credential's calls need the owner's approval, which did not come within %v. The call did not run.",
		q.Timeout)
}

func (q *Queue) add(call Call) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case q.closed:
		return ErrClosed
	case !q.count.Allows(maxCalls, call.WhoID, 1) || !q.bytes.Allows(maxBytes, call.WhoID, call.size()):
		return fault.New(fault.RateLimited,
			"Too many calls, or too large ones, are waiting for the owner's approval. This one did not run.")
	}
	q.calls = append(q.calls, call)
	q.count.Add(call.WhoID, 1)
	q.bytes.Add(call.WhoID, call.size())
	return nil
}

// ErrClosed is what Hold returns once the broker is stopping.
var ErrClosed = fault.New(fault.NotApproved,
	"The broker is stopping, so the owner cannot approve this call. It did not run.")

// Close fails the calls that wait, and all later ones.
func (q *Queue) Close() {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, call := range q.calls {
		call.decision <- ErrClosed
	}
	q.calls = nil
	q.closed = true
}

func (q *Queue) take(id string) (call Call, found bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	at := slices.IndexFunc(q.calls, func(c Call) bool { return c.ID == id })
	if at >= 0 {
		call = q.calls[at]
		q.calls = slices.Delete(q.calls, at, at+1)
		q.count.Release(call.WhoID, 1)
		q.bytes.Release(call.WhoID, call.size())
	}
	return call, at >= 0
}

// List returns the calls that wait, the oldest first.
func (q *Queue) List() []Call {
	q.mu.Lock()
	defer q.mu.Unlock()
	return append([]Call{}, q.calls...)
}

// Decide lets a call run, or fails it. The decision is on disk first.
func (q *Queue) Decide(by *authn.Principal, id string, allow bool) (Call, error) {
	call, found := q.take(id)
	if !found {
		return Call{}, fault.New(fault.NotFound,
			"No call with that id is waiting: it may have expired, or its client has left. "+
				`"nexusd approval list" shows those that are.`)
	}
	record := audit.Record{
		Who: by.Name, WhoID: by.ID, Action: "approval.deny", Tool: call.Tool, Node: call.Node, NodeID: call.NodeID,
		Subject: strings.TrimSpace(call.Server + " for " + call.WhoID),
	}
	if allow {
		record.Action = "approval.allow"
	}
	err := q.Audit.Commit(record, nil)
	const unrecorded = "The owner's decision could not be written to the audit log, so the call did not run."
	coded, isCoded := errors.AsType[*fault.Error](err)
	switch {
	case isCoded:
		call.decision <- fault.New(coded.Code, "%s %s", unrecorded, coded.Message)
	case err != nil:
		call.decision <- fmt.Errorf("%w: %w", fault.New(fault.Internal, unrecorded), err)
	case allow:
		call.decision <- nil
	default:
		call.decision <- fault.New(fault.NotApproved,
			"The owner denied this call, so it did not run. Do not repeat it unless they ask you to.")
	}
	return call, err
}

// Legible returns the same JSON on one line, with every character escaped that could hide or reorder the others.
func Legible(arguments mcp.Raw) string {
	var text strings.Builder
	for _, r := range string(mcp.Encode(arguments)) {
		if unicode.IsPrint(r) &&
			!unicode.In(r, unicode.Other_Default_Ignorable_Code_Point, unicode.Variation_Selector) {
			text.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&text, `\u%04x`, unit)
		}
	}
	return text.String()
}
