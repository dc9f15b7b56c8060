package call

import (
	"bytes"
	"crypto/sha256"
	"slices"
	"strings"
	"sync"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/nexusd/nexusd/broker/internal/routing/directory"
	"github.com/nexusd/nexusd/broker/internal/routing/resourceuri"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// metaURI is the key of _meta under which a link that keeps its own URI has one that names its server.
const metaURI = "nexusd/uri"

var uriMember = []byte(`"uri"`)

// rewriteLinks makes the resources that a tool's or a prompt's result names readable on the caller's endpoint.
func (p *Pipeline) rewriteLinks(c *state) error {
	if !c.ReadsLinks || c.node == nil || !c.Endpoint.IsFleet() && c.tools.Unnarrowed(c.node) {
		return nil
	}
	var list, serverName string
	if c.tool != nil {
		list, serverName = "content", c.tool.Server
	} else if t, ok := c.target.(nodeTarget); ok {
		list, serverName = "messages", t.server
	}
	if list == "" || !bytes.Contains(c.result.Get(list), uriMember) {
		return nil
	}
	server := directory.Find(c.node, serverName)
	if !server.Resources { // no URI would make them readable
		return nil
	}
	return p.editObjects(&c.result, list, func(element *mcp.Object) {
		if c.tool != nil {
			p.rewriteBlock(c, server, element)
		} else if block := element.Object("content"); block != nil {
			p.rewriteBlock(c, server, &block)
			element.Set("content", block.JSON())
		}
	})
}

func (p *Pipeline) rewriteBlock(c *state, server directory.Server, block *mcp.Object) {
	uri := resourceuri.URI{Node: server.Node.ID, Server: server.Name}
	switch block.Text("type") {
	case "resource": // the caller has its contents, so it is granted nothing more
		resource := block.Object("resource")
		uri.Original = resource.Text("uri")
		if c.Endpoint.IsFleet() && uri.Original != "" && !meansSomethingToClients(uri.Original) {
			resource.Set("uri", mcp.Quote(uri.String()))
			block.Set("resource", resource.JSON())
		}
	case "resource_link":
		if uri.Original = block.Text("uri"); uri.Original == "" || hasScheme(uri.Original, "data") {
			return
		}
		if c.tool != nil && !c.tools.Unnarrowed(c.node) {
			uri = uri.Granted(p.LinkKey, c.caller.ID, c.tool.Original)
		}
		if !meansSomethingToClients(uri.Original) {
			block.Set("uri", mcp.Quote(uri.String()))
			return
		}
		p.unchangedLinks.add(c.caller.ID, uri)
		meta := block.Object("_meta")
		meta.Set(metaURI, mcp.Quote(uri.String()))
		block.Set("_meta", meta.JSON())
	}
}

// meansSomethingToClients reports whether a client may fetch a URI itself, or knows a page by it.
func meansSomethingToClients(uri string) bool { return hasScheme(uri, "http", "https", "data", "ui") }

func hasScheme(uri string, schemes ...string) bool {
	scheme, _, found := strings.Cut(uri, ":")
	return found && slices.Contains(schemes, strings.ToLower(scheme))
}

// editObjects edits the elements of one of a result's lists that have a URI, and keeps the result within its limit.
func (p *Pipeline) editObjects(result *mcp.Object, list string, edit func(*mcp.Object)) error {
	elements := result.Array(list)
	size := len(result.Get(list))
	for i, raw := range elements {
		if !bytes.Contains(raw, uriMember) {
			continue
		}
		if element := mcp.AsObject(raw); element != nil {
			edit(&element)
			elements[i] = element.JSON()
		}
		if size += len(elements[i]) - len(raw); int64(size) > p.MaxResult {
			return wire.ResultTooLarge(p.MaxResult)
		}
	}
	if elements != nil {
		result.Set(list, mcp.Array(elements))
	}
	return nil
}

const (
	maxUnchangedLinks = 16_384
	// maxLinkSources is how many servers are remembered for one link. Two are enough to know that it is ambiguous.
	maxLinkSources = 4
	// maxLinkSource bounds the names that are remembered with a link.
	maxLinkSource = 1 << 10
)

// unchangedLinks remembers which servers gave each credential its latest links that kept their own URIs.
type unchangedLinks struct {
	mu sync.Mutex
	// The sources lack Original, which may be long, and which a reader brings.
	sources *simplelru.LRU[[sha256.Size]byte, []resourceuri.URI]
}

func linkKey(credential, original string) [sha256.Size]byte {
	return sha256.Sum256([]byte(credential + " " + original))
}

func (u *unchangedLinks) add(credential string, uri resourceuri.URI) {
	if len(uri.Server)+len(uri.Grant) > maxLinkSource {
		return
	}
	key := linkKey(credential, uri.Original)
	uri.Original = ""
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.sources == nil { // NewLRU fails only for a size below 1
		u.sources, _ = simplelru.NewLRU[[sha256.Size]byte, []resourceuri.URI](maxUnchangedLinks, nil)
	}
	sources, _ := u.sources.Get(key)
	sources = slices.DeleteFunc(sources, func(s resourceuri.URI) bool {
		return s.Node == uri.Node && s.Server == uri.Server
	})
	u.sources.Add(key, append([]resourceuri.URI{uri}, sources[:min(len(sources), maxLinkSources-1)]...))
}

// find returns a URI for each server that gave the link.
func (u *unchangedLinks) find(credential, original string) (uris []string) {
	key := linkKey(credential, original)
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.sources == nil {
		return nil
	}
	sources, _ := u.sources.Get(key)
	for _, uri := range sources {
		uri.Original = original
		uris = append(uris, uri.String())
	}
	return uris
}
