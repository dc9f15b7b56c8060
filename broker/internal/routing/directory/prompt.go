package directory

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/internal/lazyregexp"
	"github.com/nexusd/nexusd/internal/mcp"
)

const (
	// separator follows the program in a prompt's name. No label holds it.
	separator = "."
	maxLabel  = 40
	// maxNamed bounds the servers that a description or an error names.
	maxNamed = 20
	// maxVariants bounds the definitions whose arguments are merged.
	maxVariants = 16
	// aliasPrefix frees the name node_id, where a prompt has such an argument of its own.
	aliasPrefix = "prompt_"
)

var (
	invalidInLabel = lazyregexp.New(`[^\w-]+`)
	// plainName has no two dashes in a row, so those can stand for a slash.
	plainName = lazyregexp.New(`^\w+(?:[-/]\w+)*$`)
)

// programLabel depends on nothing but the name, so no other server can change a prompt's name.
func programLabel(name string) string {
	if len(name) <= maxLabel && plainName.MatchString(name) {
		return strings.ReplaceAll(name, "/", "--")
	}
	label := invalidInLabel.ReplaceAllString(name, "-")
	sum := sha256.Sum256([]byte(name))
	return fmt.Sprintf("%.*s-%x", maxLabel-7, cmp.Or(strings.Trim(label, "-"), "server"), sum[:3])
}

// SplitPromptName returns the program of a prompt on /mcp, and that program's own name for it.
func SplitPromptName(name string) (program, original string) {
	program, original, _ = strings.Cut(name, separator)
	return program, original
}

// Prompt is one prompt of one program, on all the servers that have it.
type Prompt struct {
	Name string
	// Servers includes those whose list is not known, which may have it.
	Servers []Server

	variants []mcp.Raw
}

// MergePrompts returns the prompts of the servers, by name. listings has the list of each.
func MergePrompts(servers []Server, listings []Listing) []*Prompt {
	byName := map[string]*Prompt{}
	for i, server := range servers {
		for _, entry := range listings[i].Entries {
			name := server.Program + separator + entry.Key
			if byName[name] == nil {
				byName[name] = &Prompt{Name: name}
			}
			byName[name].add(server, entry.JSON)
		}
	}
	unknown := map[string][]Server{}
	for i, server := range servers {
		// Two are enough to make node_id required, and more would cost each prompt memory.
		if !listings[i].Known && len(unknown[server.Program]) < 2 {
			unknown[server.Program] = append(unknown[server.Program], server)
		}
	}
	prompts := slices.SortedFunc(maps.Values(byName), func(a, b *Prompt) int { return cmp.Compare(a.Name, b.Name) })
	for _, prompt := range prompts {
		prompt.Servers = append(prompt.Servers, unknown[prompt.Servers[0].Program]...)
	}
	return prompts
}

func (p *Prompt) add(server Server, definition mcp.Raw) {
	p.Servers = append(p.Servers, server)
	same := func(other mcp.Raw) bool { return bytes.Equal(other, definition) }
	if len(p.variants) < maxVariants && !slices.ContainsFunc(p.variants, same) {
		p.variants = append(p.variants, definition)
	}
}

// Definition is the prompt as it is listed. It has the arguments of every variant, and requires those that all require.
func (p *Prompt) Definition() mcp.Raw {
	var listed []mcp.Raw
	if len(p.Servers) > 1 {
		listed = append(listed, mcp.Encode(map[string]any{
			"name": catalog.NodeID, "required": true,
			"description": "The node to get the prompt from: " + NameChoices(p.Servers) + ".",
		}))
	}
	type merged struct {
		name       string
		members    mcp.Object
		requiredBy int
	}
	var arguments []merged
	var definition mcp.Object
	for i, variant := range p.variants {
		members := mcp.AsObject(variant)
		if i == 0 {
			definition = members
		}
		for _, raw := range members.Array("arguments") {
			argument := mcp.AsObject(raw)
			name := ListedArgument(argument.Text("name"))
			at := slices.IndexFunc(arguments, func(known merged) bool { return known.name == name })
			if at < 0 {
				at, arguments = len(arguments), append(arguments, merged{name: name, members: argument})
			}
			if argument.Flag("required") {
				arguments[at].requiredBy++
			}
		}
	}
	for _, argument := range arguments {
		argument.members.Set("name", mcp.Quote(argument.name))
		if argument.requiredBy > 0 && argument.requiredBy < len(p.variants) {
			argument.members.Take("required")
		}
		listed = append(listed, argument.members.JSON())
	}
	definition.Set("name", mcp.Quote(p.Name))
	if listed != nil {
		definition.Set("arguments", mcp.Array(listed))
	}
	return definition.JSON()
}

var needsAlias = lazyregexp.New(`^(?:` + aliasPrefix + `)*` + catalog.NodeID + `$`)

// ListedArgument returns the name on /mcp of a prompt's own argument.
func ListedArgument(original string) string {
	if needsAlias.MatchString(original) {
		return aliasPrefix + original
	}
	return original
}

// OriginalArgument undoes ListedArgument.
func OriginalArgument(listed string) string {
	if needsAlias.MatchString(listed) {
		return strings.TrimPrefix(listed, aliasPrefix)
	}
	return listed
}

// Choices returns the value of node_id that selects each server, sorted: NODE, or NODE/SERVER where a node has several.
func Choices(servers []Server) []string {
	onNode := map[string]int{}
	for _, server := range servers {
		onNode[server.Node.ID]++
	}
	choices := make([]string, len(servers))
	for i, server := range servers {
		choices[i] = server.Node.Record().Name
		if onNode[server.Node.ID] > 1 {
			choices[i] = server.String()
		}
	}
	slices.Sort(choices)
	return choices
}

// NameChoices is the first Choices, as text.
func NameChoices(servers []Server) string {
	choices := Choices(servers)
	if len(choices) > maxNamed {
		choices = append(choices[:maxNamed], "and others")
	}
	return strings.Join(choices, ", ")
}
