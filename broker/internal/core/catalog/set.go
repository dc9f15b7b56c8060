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
	"unicode/utf8"
	"weak"

	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	// maxRejected bounds the reasons that are kept for one node.
	maxRejected     = 50
	maxServers      = 256
	maxText         = 1_000
	maxInstructions = 64 << 10
	maxServerInfo   = 16 << 10
)

// MaxViews bounds those of one node.
const MaxViews = 64

// Tool is one tool of one node.
type Tool struct {
	// Name is its listed name. Full is the same before it was made to fit clients, and can be called too.
	Name, Full string
	Server     string
	*Definition
}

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
	// Shadowed have the names of central tools, and so no listed name.
	Shadowed []Tool
	Views    []wire.View
}

// Find returns the tool with this listed or full name, or nil.
func (s *Set) Find(name string) *Tool {
	byName := func(t Tool, name string) int { return cmp.Compare(t.Name, name) }
	if i, found := slices.BinarySearchFunc(s.Tools, name, byName); found {
		return &s.Tools[i]
	}
	if i := slices.IndexFunc(s.Tools, func(t Tool) bool { return t.Full == name }); i >= 0 {
		return &s.Tools[i]
	}
	return nil
}

// FindOriginal returns the tool that a server has under this name, or nil.
func (s *Set) FindOriginal(server, name string) *Tool {
	for _, tools := range [][]Tool{s.Tools, s.Shadowed} {
		for i := range tools {
			if tools[i].Server == server && tools[i].Original == name {
				return &tools[i]
			}
		}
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
	cached, _ := b.definitions.Load(key)
	known, _ := cached.(weak.Pointer[Definition])
	if definition := known.Value(); definition != nil {
		return definition, nil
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
	set := &Set{Servers: []Server{}, Rejected: []RejectedTool{}}
	refused := 0
	for _, server := range servers[:min(len(servers), maxServers)] {
		described := Server{
			Name: Clip(server.Name, maxName), Description: Clip(server.Description, maxText),
			Status: Clip(server.Status, maxName), Error: Clip(server.Error, maxText),
			Warning:      Clip(server.Warning, maxText),
			Instructions: Clip(server.Description, maxInstructions),
			Capabilities: Clip(string(wellFormed(server.Capabilities)), maxServerInfo),
			Info:         Clip(string(wellFormed(server.Info)), maxServerInfo),
		}
		seen := map[string]bool{}
		for _, raw := range server.Tools {
			definition, err := b.admit(raw, len(set.Tools), seen)
			if err == nil {
				tool := Tool{Name: definition.Original, Server: server.Name, Definition: definition}
				set.Tools = append(set.Tools, tool)
				described.ToolCount++
				continue
			}
			central := errors.Is(err, errCentral)
			if central {
				set.Shadowed = append(set.Shadowed, Tool{Server: server.Name, Definition: definition})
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
	if len(servers) > maxServers {
		set.Rejected = append(set.Rejected,
			RejectedTool{Tool: "...", Reason: fmt.Sprintf("the node has more than %d servers", maxServers)})
	}
	b.assignNames(set.Tools)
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
	case seen[definition.Original]:
		return nil, fmt.Errorf("its server lists the name %.128q twice", definition.Original)
	}
	seen[definition.Original] = true
	if b.reserved(definition.Original) {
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

// Model services take 64 characters for either, and clients put their own prefix before a tool's name.
const (
	maxListedName   = 40
	maxArgumentName = 64
)

var (
	invalidInName     = regexp.MustCompile(`[^A-Za-z0-9_-]+`)
	invalidInArgument = regexp.MustCompile(`[^A-Za-z0-9_.-]+`)
)

// fit returns a name of the allowed characters and length that is not taken. The
// same name gives the same result on every node, since its ending is a hash.
func fit(name string, invalid *regexp.Regexp, maxLength int, taken func(string) bool) string {
	cleaned := invalid.ReplaceAllString(name, "_")
	fitted, sum := cleaned, sha256.Sum256([]byte(name))
	for fitted == "" || len(fitted) > maxLength || taken(fitted) {
		fitted = fmt.Sprintf("%.*s_%x", maxLength-7, cleaned, sum[:3])
		sum = sha256.Sum256(sum[:])
	}
	return fitted
}

// fitToolName is fit for a tool. A name in another script would lose its letters, and so be the same as many others.
func fitToolName(name string, taken func(string) bool) string {
	if !isASCII(name) {
		sum := sha256.Sum256([]byte(name))
		name = fmt.Sprintf("%s_%x", cmp.Or(strings.Trim(invalidInName.ReplaceAllString(name, "_"), "_"), "tool"),
			sum[:3])
	}
	return fit(name, invalidInName, maxListedName, taken)
}

func isASCII(text string) bool { return utf8.RuneCountInString(text) == len(text) }

func fitName(name string) string { return fitToolName(name, func(string) bool { return false }) }

// ServerPrefix goes before the tool's name on a node where another server has such a tool too.
func (t *Tool) ServerPrefix() string { return invalidInName.ReplaceAllString(t.Server, "_") + "_" }

// PrefixedNames returns the tool's full and listed names on such a node.
func (t *Tool) PrefixedNames() []string {
	full := t.ServerPrefix() + t.Original
	return []string{full, fitName(full)}
}

// assignNames gives a node's tools their listed names. A name that several servers use gets the server's
// before it. None keeps the bare name, so a call can never drift from one server to
// another; only the node's own tools do, which are there from its start.
func (b *Builder) assignNames(tools []Tool) {
	users := make(map[string]int, len(tools))
	for _, tool := range tools {
		users[tool.Original]++
	}
	taken := func(name string) bool { return users[name] > 0 || b.reserved(name) }
	for i, tool := range tools {
		tools[i].Full = tool.Original
		if users[tool.Original] > 1 && tool.Server != wire.BuiltinServer {
			tools[i].Full = tool.ServerPrefix() + tool.Original
		} else if tool.Short == tool.Original {
			continue
		}
		tools[i].Name = fitToolName(tools[i].Full, taken)
		users[tools[i].Name] = 1
		if tools[i].Full != tool.Original && users[tools[i].Full] > 0 {
			tools[i].Full = tools[i].Name
		}
	}
}

// renameArguments frees the name node_id, and gives a name that model services take to each
// argument that lacks one. It returns the tool's own names by the new ones.
func renameArguments(properties mcp.Object, required []string) (aliases map[string]string) {
	names := slices.Clone(required)
	for _, property := range properties {
		names = append(names, property.Name)
	}
	taken := map[string]bool{NodeID: true}
	renamed := map[string]string{}
	for _, name := range names {
		taken[name] = true
	}
	for _, name := range distinct(names) {
		wanted := name
		if name == NodeID {
			wanted = "tool_" + NodeID
		} else if name != "" && len(name) <= maxArgumentName && !invalidInArgument.MatchString(name) {
			continue
		}
		if aliases == nil {
			aliases = map[string]string{}
		}
		alias := fit(wanted, invalidInArgument, maxArgumentName, func(name string) bool { return taken[name] })
		taken[alias] = true
		aliases[alias] = name
		renamed[name] = alias
	}
	for i, name := range required {
		required[i] = cmp.Or(renamed[name], name)
	}
	for i, property := range properties {
		properties[i].Name = cmp.Or(renamed[property.Name], property.Name)
	}
	return aliases
}
