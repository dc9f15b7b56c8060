// Package catalog turns the tool definitions of nodes into the one list that
// clients see. It holds no state but a cache, and does no I/O.
package catalog

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync"
	"weak"

	"github.com/nexusd/nexusd/agentlink/mcp"
	"github.com/nexusd/nexusd/agentlink/wire"
)

const (
	// maxSetAside bounds the reasons that are kept for one node.
	maxSetAside = 50
	maxServers  = 256
	maxText     = 1_000
)

// Tool is one tool of one node.
type Tool struct {
	// Name is its listed name.
	Name   string
	Server string
	*Definition
}

// SetAside is a tool that is not listed.
type SetAside struct {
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
	ToolCount   int    `json:"tool_count"`
}

// Set is what one node offers. It never changes.
type Set struct {
	Servers  []Server
	Tools    []Tool // by name
	SetAside []SetAside
}

// Find returns the tool with this listed name, or nil.
func (s *Set) Find(name string) *Tool {
	if i, found := slices.BinarySearchFunc(s.Tools, name, func(t Tool, name string) int { return cmp.Compare(t.Name, name) }); found {
		return &s.Tools[i]
	}
	return nil
}

// Builder makes the Sets of one broker.
type Builder struct {
	// Reserved names belong to central tools, in any letter case.
	Reserved []string
	MaxTools int

	definitions sync.Map // from [sha256.Size]byte to weak.Pointer[Definition]
}

func (b *Builder) reserved(name string) bool {
	return slices.ContainsFunc(b.Reserved, func(central string) bool { return strings.EqualFold(central, name) })
}

func (b *Builder) definition(raw mcp.Raw) (*Definition, error) {
	key := sha256.Sum256(raw)
	if known, ok := b.definitions.Load(key); ok {
		if definition := known.(weak.Pointer[Definition]).Value(); definition != nil {
			return definition, nil
		}
	}
	definition, err := parseDefinition(raw)
	if err == nil {
		pointer := weak.Make(definition)
		b.definitions.Store(key, pointer)
		cache := &b.definitions
		runtime.AddCleanup(definition, func(key [sha256.Size]byte) { cache.CompareAndDelete(key, pointer) }, key)
	}
	return definition, err
}

// Build checks and names a node's tools. One that it refuses affects no other.
func (b *Builder) Build(servers []wire.Server) *Set {
	set := &Set{Servers: []Server{}, SetAside: []SetAside{}}
	refused := 0
	for _, server := range servers[:min(len(servers), maxServers)] {
		described := Server{
			Name: Clip(server.Name, maxName), Description: Clip(server.Description, maxText),
			Status: Clip(server.Status, maxName), Error: Clip(server.Error, maxText),
		}
		seen := map[string]bool{}
		for _, raw := range server.Tools {
			definition, err := b.admit(raw, len(set.Tools), seen)
			if err == nil {
				set.Tools = append(set.Tools, Tool{definition.Original, server.Name, definition})
				described.ToolCount++
			} else if refused++; refused <= maxSetAside {
				set.SetAside = append(set.SetAside, SetAside{
					described.Name, Clip(mcp.AsObject(raw).Text("name"), maxName), err.Error(), errors.Is(err, errCentral),
				})
			}
		}
		set.Servers = append(set.Servers, described)
	}
	if refused > maxSetAside {
		set.SetAside = append(set.SetAside, SetAside{Tool: "...", Reason: fmt.Sprintf("%d more tools were set aside", refused-maxSetAside)})
	}
	if len(servers) > maxServers {
		set.SetAside = append(set.SetAside, SetAside{Tool: "...", Reason: fmt.Sprintf("the node has more than %d servers", maxServers)})
	}
	b.separate(set.Tools)
	slices.SortFunc(set.Tools, func(x, y Tool) int { return cmp.Compare(x.Name, y.Name) })
	return set
}

func (b *Builder) admit(raw mcp.Raw, admitted int, seen map[string]bool) (*Definition, error) {
	if admitted >= b.MaxTools {
		return nil, fmt.Errorf("the node has more than %d tools, the limit of --max-node-tools", b.MaxTools)
	}
	definition, err := b.definition(raw)
	switch {
	case err != nil:
		return nil, err
	case b.reserved(definition.Original):
		return nil, errCentral
	case seen[definition.Original]:
		return nil, fmt.Errorf("its server lists the name %s twice", definition.Original)
	}
	seen[definition.Original] = true
	return definition, nil
}

var unfitForName = regexp.MustCompile(`[^A-Za-z0-9_-]+`)

// separate puts the server's name before each name that several servers use.
// None keeps the bare name, so a call can never drift from one server to another;
// only the node's own tools do, which are there from its start.
func (b *Builder) separate(tools []Tool) {
	users := make(map[string]int, len(tools))
	for _, tool := range tools {
		users[tool.Name]++
	}
	for i, tool := range tools {
		if users[tool.Name] == 1 || tool.Server == wire.BuiltinServer {
			continue
		}
		base := unfitForName.ReplaceAllString(tool.Server, "_") + "_" + tool.Name
		name := base[:min(len(base), maxName)]
		for n := 2; users[name] > 0 || b.reserved(name); n++ {
			name = fmt.Sprintf("%.*s_%d", maxName-8, base, n)
		}
		tools[i].Name, users[name] = name, 1
	}
}

// Clip bounds text that a peer chose to about limit bytes.
func Clip(text string, limit int) string {
	if len(text) <= limit {
		return text
	}
	return strings.ToValidUTF8(text[:limit], "") + "..."
}
