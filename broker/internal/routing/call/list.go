package call

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/routing/directory"
	"github.com/nexusd/nexusd/broker/internal/routing/resourceuri"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

const (
	// A page ends once it has pageSize bytes, or the resources of maxPageServers.
	pageSize       = 1 << 20
	maxPageServers = 500
	// maxParts ends a server's endless list, which would hide the servers after it.
	maxParts = 64

	// metaProblems is the key of _meta that names the servers whose entries are missing or out of date.
	metaProblems = "nexusd/problems"
	maxProblems  = 20
)

var errListTooLong = fault.New(fault.ResultTooLarge,
	"The server's list is too long to be merged in full. The server's own endpoint has the rest.")

// listTarget is a list of the prompts, resources or templates of /mcp.
type listTarget struct{}

// authorize has nothing to refuse, because the list holds only what the caller may use when it is ready.
func (listTarget) authorize(*state) (Permit, error) { return permitAlways, nil }

func (listTarget) approval(*state) (*approval.Call, error) { return nil, nil }

func (listTarget) dispatch(p *Pipeline, c *state) (mcp.Object, error) {
	from, err := p.openCursor(c)
	if err != nil {
		return nil, err
	}
	servers := c.tools.Servers(p.Directory, c.Method)
	var listed page
	if c.Method == mcp.ListPrompts {
		listed = p.listPrompts(c, servers, from)
	} else {
		listed = p.listResources(c, servers, from)
	}
	if err := context.Cause(c.ctx); err != nil {
		return nil, err
	}
	c.record.ResultBytes = int64(listed.size)
	if err := p.ReserveResult(c.ctx, c.caller, c.Memory, c.record.ResultBytes); err != nil {
		return nil, err
	}
	result := mcp.Object{{Name: directory.Member(c.Method), Value: mcp.Array(listed.entries)}}
	if listed.next != nil {
		result.Set("nextCursor", p.sealCursor(c, *listed.next))
	}
	if listed.problems.Count > 0 {
		result.Set("_meta", mcp.Encode(map[string]problems{metaProblems: listed.problems}))
	}
	return result, nil
}

type page struct {
	entries  []mcp.Raw
	size     int
	next     *position
	problems problems
}

type problems struct {
	Count   int       `json:"count"`
	Servers []problem `json:"servers"`
}

type problem struct {
	Node   string       `json:"node"`
	Server string       `json:"server"`
	Error  *fault.Error `json:"error"`
}

func (p *page) add(entry mcp.Raw) {
	p.entries = append(p.entries, entry)
	p.size += len(entry)
}

func (p *page) report(server directory.Server, err *fault.Error) {
	if err == nil {
		return
	}
	p.problems.Count++
	if p.problems.Count <= maxProblems {
		p.problems.Servers = append(p.problems.Servers, problem{server.Node.Record().Name, server.Name, err})
	}
}

func (p *Pipeline) listPrompts(c *state, servers []directory.Server, from position) (listed page) {
	servers, listings := p.promptLists(c, servers)
	for i, listing := range listings {
		if listing.Next != nil {
			listing.Problem = errListTooLong
		}
		listed.report(servers[i], listing.Problem)
	}
	for _, prompt := range directory.MergePrompts(servers, listings) {
		if prompt.Name < from.Prompt {
			continue
		}
		if listed.size >= pageSize {
			listed.next = &position{Prompt: prompt.Name}
			break
		}
		listed.add(prompt.Definition())
	}
	return listed
}

// promptLists leaves out the servers that the caller has lost during the wait.
func (p *Pipeline) promptLists(c *state, asked []directory.Server) (servers []directory.Server, _ []directory.Listing) {
	var listings []directory.Listing
	for i, listing := range p.Directory.Lists(c.ctx, mcp.ListPrompts, asked) {
		if c.tools.MayBrowse(asked[i].Node) {
			servers = append(servers, asked[i])
			listings = append(listings, listing)
		}
	}
	return servers, listings
}

// listResources lists resources or templates, server by server.
func (p *Pipeline) listResources(c *state, servers []directory.Server, from position) (listed page) {
	if from.Node == "" && c.Method == mcp.ListResources {
		apps := catalog.ListViews(c.Method, c.tools.List(toolset.Endpoint{}).Apps)
		for _, app := range mcp.AsObject(apps).Array("resources") {
			listed.add(app)
		}
	}
	first, found := slices.BinarySearchFunc(servers, from, func(s directory.Server, from position) int {
		return s.Compare(from.Node, from.Server)
	})
	servers = servers[first:]
	var listings []directory.Listing
	if found && from.Cursor != nil {
		listings = append(listings, directory.Fetch(c.ctx, servers[0], c.Method, from.Cursor))
	} else {
		from.Parts = 0
		listings = p.Directory.Lists(c.ctx, c.Method, servers[:min(len(servers), maxPageServers)])
	}
	for i, server := range servers {
		if i == len(listings) || listed.size >= pageSize {
			listed.next = &position{Node: server.Node.ID, Server: server.Name}
			break
		}
		if !c.tools.MayBrowse(server.Node) {
			continue
		}
		listing := listings[i]
		for _, entry := range listing.Entries {
			listed.add(listedResource(server, c.Method, entry))
		}
		if listing.Next != nil && from.Parts+1 == maxParts {
			listing.Next, listing.Problem = nil, errListTooLong
		}
		listed.report(server, listing.Problem)
		if listing.Next != nil {
			listed.next = &position{
				Node: server.Node.ID, Server: server.Name, Cursor: listing.Next, Parts: from.Parts + 1,
			}
			break
		}
	}
	return listed
}

// listedResource also says where the resource is, since the same program's have the same names on every node.
func listedResource(server directory.Server, method string, entry directory.Entry) mcp.Raw {
	uri := resourceuri.URI{Node: server.Node.ID, Server: server.Name, Original: entry.Key}
	resource := mcp.AsObject(entry.JSON)
	if method == mcp.ListTemplates {
		resource.Set("uriTemplate", mcp.Quote(uri.Template()))
	} else {
		resource.Set("uri", mcp.Quote(uri.String()))
	}
	resource.Set("description", mcp.Quote(strings.TrimSpace(resource.Text("description")+" (on "+server.String()+")")))
	return resource.JSON()
}

// position is where a page begins: at a prompt, or at a server.
type position struct {
	Prompt string `json:"prompt,omitempty"`
	Node   string `json:"node,omitempty"`
	Server string `json:"server,omitempty"`
	// Cursor is the server's own, if its list has taken Parts pages so far.
	Cursor mcp.Raw `json:"cursor,omitempty"`
	Parts  int     `json:"parts,omitempty"`
}

func cursorLabel(c *state) string { return "cursor " + c.Method + " " + c.caller.ID }

// sealCursor keeps a client from choosing what the broker sends to a server in its own name.
func (p *Pipeline) sealCursor(c *state, at position) mcp.Raw {
	return mcp.Quote(base64.RawURLEncoding.EncodeToString(p.Sealer.Seal(mcp.Encode(at), cursorLabel(c))))
}

func (p *Pipeline) openCursor(c *state) (at position, err error) {
	cursor := mcp.AsObject(c.Extra).Get("cursor")
	if mcp.Absent(cursor) || string(cursor) == `""` {
		return at, nil
	}
	opened, err := base64.RawURLEncoding.DecodeString(mcp.Unquote(cursor))
	if err == nil {
		opened, err = p.Sealer.Open(opened, cursorLabel(c))
	}
	if err != nil || json.Unmarshal(opened, &at) != nil {
		return at, mcp.Errorf(mcp.CodeInvalidParams, "The cursor is not one of this list. List again without it.")
	}
	return at, nil
}
