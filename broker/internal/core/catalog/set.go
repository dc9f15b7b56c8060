package catalog

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	// maxRejected bounds the reasons that are kept for one node.
	maxRejected     = 50
	maxText         = 1_000
	maxInstructions = 64 << 10
	maxServerInfo   = 16 << 10
)

// These bound the servers and views of one node.
const (
	MaxServers = 256
	MaxViews   = 64
)

// Tool is one tool of one node.
type Tool struct {
	*Listing
	Server string
	// Definition has no laxer annotations than the owner has accepted.
	*Definition
	// Change is nil unless the tool has changed since it was first seen or last accepted.
	Change *Change
	// Position is its place in its server's list.
	Position int
}

// Withheld reports whether the tool has changed, and waits for the owner.
func (t *Tool) Withheld() bool { return t.Change != nil && t.Change.Withheld }

// IsAlso reports whether a name is the tool's own, or one that it was listed under before.
func (t *Tool) IsAlso(name string) bool {
	was := func(former Naming) bool { return name == former.Name || name == former.Full }
	return name == t.Original || name == t.Short || slices.ContainsFunc(t.Former, was)
}

// Available reports whether anyone may see and call the tool.
func (t *Tool) Available() bool { return !t.Hidden && !t.Withheld() }

// RejectedTool is a tool that is not listed.
type RejectedTool struct {
	Server string `json:"server"`
	Tool   string `json:"tool"`
	Reason string `json:"reason"`
	// Central marks a copy of a central tool, which is no fault of the node.
	Central bool `json:"central,omitempty"`
}

var errCentral = errors.New("its name belongs to a central tool")

// Server describes one source of a node's tools.
type Server struct {
	Name        string `json:"name"`
	Description string `json:"description,omitempty"`
	Status      string `json:"status"`
	Error       string `json:"error,omitempty"`
	Warning     string `json:"warning,omitempty"`
	ToolCount   int    `json:"tool_count"`
	// Program is the name in its serverInfo, or else its own.
	Program string `json:"-"`
	// These are for its own endpoint. Capabilities and Info are JSON.
	Instructions string `json:"-"`
	Capabilities string `json:"-"`
	Info         string `json:"-"`
}

// Failing reports whether the server is down, or runs but is not well.
func (s Server) Failing() bool {
	return s.Error != "" || s.Status != wire.ServerReady && s.Status != wire.ServerStarting && s.Warning != ""
}

// Set is what one node offers. It never changes.
type Set struct {
	Servers  []Server
	Tools    []Tool // by name
	Rejected []RejectedTool
	// Shadowed have the names of central tools, and so an empty Listing.
	Shadowed []Tool
	Views    []wire.View

	space  string
	absent []binding // of the tools that the node had before, the latest first
}

// All yields the Tools, and then the Shadowed ones.
func (s *Set) All(yield func(*Tool) bool) {
	for _, tools := range [][]Tool{s.Tools, s.Shadowed} {
		for i := range tools {
			if !yield(&tools[i]) {
				return
			}
		}
	}
}

// Find returns the tool with this listed or full name, or else the only one that IsAlso named so, or nil.
func (s *Set) Find(name string) *Tool {
	byName := func(t Tool, name string) int { return cmp.Compare(t.Name, name) }
	if i, found := slices.BinarySearchFunc(s.Tools, name, byName); found {
		return &s.Tools[i]
	}
	var own *Tool
	owners := 0
	for i := range s.Tools {
		if tool := &s.Tools[i]; name == tool.Full {
			return tool
		} else if tool.IsAlso(name) {
			own = tool
			owners++
		}
	}
	if owners > 1 {
		return nil
	}
	return own
}

// PlainName is the name by which a program would look for a tool on this node: its own if that reaches it, whatever
// other nodes have and the owner calls it.
func (s *Set) PlainName(tool *Tool) string {
	if s.Find(tool.Short) == tool {
		return tool.Short
	}
	return tool.Name
}

// FindOriginal returns the tool that a server has under this name, or nil.
func (s *Set) FindOriginal(server, name string) *Tool {
	for tool := range s.All {
		if tool.Server == server && tool.Original == name {
			return tool
		}
	}
	return nil
}

// Program returns the name of the program that one of the node's servers runs.
func (s *Set) Program(server string) string {
	for i := range s.Servers {
		if s.Servers[i].Name == server {
			return s.Servers[i].Program
		}
	}
	return server
}

// runsTwice reports whether another of the node's servers runs the same program as this one.
func (s *Set) runsTwice(server string) bool {
	program := s.Program(server)
	return slices.ContainsFunc(s.Servers, func(other Server) bool {
		return other.Name != server && other.Program == program
	})
}

func (s *Set) sort() *Set {
	slices.SortFunc(s.Tools, func(x, y Tool) int { return cmp.Compare(x.Name, y.Name) })
	return s
}

// edit returns a copy in which change has been applied to each tool.
func (s *Set) edit(change func(*Tool)) *Set {
	next := *s
	next.Tools, next.Shadowed = slices.Clone(s.Tools), slices.Clone(s.Shadowed)
	for tool := range next.All {
		change(tool)
	}
	return next.sort()
}

// check returns a node's tools in the order of its servers, and with no listings yet. One that it refuses affects no
// other.
func (c *Catalog) check(servers []wire.Server) *Set {
	set := &Set{Servers: []Server{}, Rejected: []RejectedTool{}}
	refused := 0
	for _, server := range servers[:min(len(servers), MaxServers)] {
		described := describeServer(server)
		seen := map[string]bool{}
		for position, raw := range server.Tools {
			definition, err := c.admit(raw, len(set.Tools), seen)
			tool := Tool{Listing: unlisted, Server: server.Name, Definition: definition, Position: position}
			if err == nil {
				set.Tools = append(set.Tools, tool)
				described.ToolCount++
				continue
			}
			central := errors.Is(err, errCentral)
			if central {
				set.Shadowed = append(set.Shadowed, tool)
			}
			refused++
			if refused <= maxRejected {
				name := Clip(mcp.AsObject(raw).Text("name"), maxName)
				set.Rejected = append(set.Rejected, RejectedTool{described.Name, name, err.Error(), central})
			}
		}
		set.Servers = append(set.Servers, described)
		set.Views = append(set.Views, server.Views[:min(len(server.Views), MaxViews-len(set.Views))]...)
	}
	if refused > maxRejected {
		set.Rejected = append(set.Rejected,
			RejectedTool{Tool: "...", Reason: fmt.Sprintf("%d more tools were set aside", refused-maxRejected)})
	}
	if len(servers) > MaxServers {
		set.Rejected = append(set.Rejected,
			RejectedTool{Tool: "...", Reason: fmt.Sprintf("the node has more than %d servers", MaxServers)})
	}
	return set
}

func describeServer(server wire.Server) Server {
	info := wellFormed(server.Info)
	return Server{
		Name: Clip(server.Name, maxName), Description: Clip(server.Description, maxText),
		Status: Clip(server.Status, maxName), Error: Clip(server.Error, maxText),
		Warning:      Clip(server.Warning, maxText),
		Program:      Clip(cmp.Or(mcp.AsObject(info).Text("name"), server.Name), maxName),
		Instructions: Clip(server.Description, maxInstructions),
		Capabilities: Clip(string(wellFormed(server.Capabilities)), maxServerInfo),
		Info:         Clip(string(info), maxServerInfo),
	}
}

func (c *Catalog) admit(raw mcp.Raw, admitted int, seen map[string]bool) (*Definition, error) {
	if admitted >= c.MaxTools {
		return nil, fmt.Errorf("the node has more than %d tools, the limit of --max-node-tools", c.MaxTools)
	}
	definition, err := c.definition(raw)
	switch {
	case err != nil:
		return nil, err
	case seen[definition.Original]:
		return nil, fmt.Errorf("its server lists the name %.128q twice", definition.Original)
	}
	seen[definition.Original] = true
	if c.reserved(definition.Original) {
		return definition, errCentral
	}
	return definition, nil
}

// Clip bounds text that a peer chose to about limit bytes.
func Clip(text string, limit int) string {
	if len(text) <= limit {
		return text
	}
	return strings.ToValidUTF8(text[:limit], "") + "..."
}
