package directory

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	fetchTimeout = 30 * time.Second
	// A listing ends with the page that reaches listingSize or maxPages.
	listingSize = 1 << 20
	maxPages    = 200
	maxPageSize = 8 << 20
	maxCursor   = 16 << 10
	// entryOverhead is about what an entry costs besides its text.
	entryOverhead = 64
)

// kind is what differs between the three lists.
type kind struct {
	// member holds the entries in a result, and key names an entry.
	member, key string
	changed     string
}

var kinds = map[string]kind{
	mcp.ListPrompts:   {"prompts", "name", mcp.PromptsChanged},
	mcp.ListResources: {"resources", "uri", mcp.ResourcesChanged},
	mcp.ListTemplates: {"resourceTemplates", "uriTemplate", mcp.ResourcesChanged},
}

// Member returns the member of a list's result that holds its entries.
func Member(method string) string { return kinds[method].member }

// Listing is a server's list, or a part of a long one. It never changes.
type Listing struct {
	// Known is false if the server has never answered.
	Known   bool
	Entries []Entry // by key
	// Next is the server's cursor for the rest, or nil.
	Next mcp.Raw
	// Problem says why entries may be missing or out of date.
	Problem *fault.Error

	size int64
}

// Find returns the entry with this key, or nil.
func (l Listing) Find(key string) mcp.Raw {
	at, found := slices.BinarySearchFunc(l.Entries, key, func(e Entry, key string) int {
		return cmp.Compare(e.Key, key)
	})
	if !found {
		return nil
	}
	return l.Entries[at].JSON
}

// Fetch reads a server's list from a cursor, which is nil for the start.
func Fetch(ctx context.Context, server Server, method string, cursor mcp.Raw) (listing Listing) {
	ctx, cancel := context.WithTimeoutCause(ctx, fetchTimeout,
		fault.New(fault.ServerUnavailable, "The server did not answer within %v.", fetchTimeout))
	defer cancel()
	err := fault.Contain(ctx, func() error { return listing.readPages(ctx, server, method, cursor) })
	if refusal, refused := errors.AsType[*mcp.Error](err); refused {
		// Many servers that have resources have no method for templates.
		if refusal.Code == mcp.CodeMethodNotFound && !listing.Known {
			return Listing{Known: true}
		}
		err = fault.New(fault.InvalidResult, "The server refused: %s", catalog.Clip(refusal.Message, 200))
	}
	if err != nil {
		public := fault.Public(ctx, err)
		listing.Problem = fault.New(public.Code, "%s", catalog.Clip(public.Message, 300))
	}
	slices.SortStableFunc(listing.Entries, func(a, b Entry) int { return cmp.Compare(a.Key, b.Key) })
	listing.Entries = slices.Clone(slices.CompactFunc(listing.Entries, func(a, b Entry) bool { return a.Key == b.Key }))
	return listing
}

func (l *Listing) readPages(ctx context.Context, server Server, method string, cursor mcp.Raw) error {
	if err := server.unavailable(); err != nil {
		return err
	}
	seen := map[string]bool{string(cursor): true}
	for len(seen) <= maxPages && l.size < listingSize {
		next, err := l.readPage(ctx, server, method, cursor)
		// An empty cursor is a cursor, but some servers mean it as the end, and refuse it or start over.
		if err != nil && string(cursor) != `""` {
			return err
		}
		if mcp.Absent(next) || seen[string(next)] {
			return nil
		}
		seen[string(next)] = true
		cursor = next
	}
	l.Next = cursor
	l.size += int64(len(cursor))
	return nil
}

func (l *Listing) readPage(ctx context.Context, server Server, method string, cursor mcp.Raw) (mcp.Raw, error) {
	request := wire.Call{Server: server.Name, Method: method}
	if cursor != nil {
		request.Extra = mcp.Object{{Name: "cursor", Value: cursor}}.JSON()
	}
	var reserved memory.Reservation
	defer reserved.Release()
	raw, err := server.Node.Link.Call(ctx, request, fleet.Caller{Memory: &reserved})
	if err != nil {
		return nil, err
	}
	if len(raw) > maxPageSize {
		return nil, fault.New(fault.ResultTooLarge,
			"A page of the server's list is over %d MiB. The server's own endpoint has it.", maxPageSize>>20)
	}
	page := mcp.AsObject(mcp.ValidUTF8(raw))
	listed, next := page.Get(Member(method)), page.Get("nextCursor")
	entries, err := mcp.ParseArray(listed)
	if err != nil && string(listed) != "null" || len(next) > maxCursor {
		return nil, fault.New(fault.InvalidResult, "The server's answer is not a valid list.")
	}
	l.Known = true
	for _, raw := range entries {
		entry, ok := parseEntry(raw, kinds[method].key)
		if !ok {
			l.Problem = errMalformedEntry
			continue
		}
		l.Entries = append(l.Entries, entry)
		l.size += int64(len(entry.Key) + len(entry.JSON) + entryOverhead)
	}
	return slices.Clone(next), nil
}

// unavailable spares a list the wait for a node's return, and a failed server a start ahead of its turn.
func (s Server) unavailable() error {
	if !s.Node.Link.Status().Online {
		return fault.New(fault.NodeOffline, "The node is offline.")
	}
	runs := func(server catalog.Server) bool {
		return server.Name == s.Name && server.Error == "" && server.Status != wire.ServerStarting
	}
	if !slices.ContainsFunc(s.Node.Offer().Servers, runs) {
		return fault.New(fault.ServerUnavailable, "The server is not running.")
	}
	return nil
}
