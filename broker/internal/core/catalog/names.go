package catalog

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"regexp"
	"slices"

	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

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

func fitName(name string) string {
	return fit(name, invalidInName, maxListedName, func(string) bool { return false })
}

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
		} else if len(tool.Original) <= maxListedName && !invalidInName.MatchString(tool.Original) {
			continue
		}
		tools[i].Name = fit(tools[i].Full, invalidInName, maxListedName, taken)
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
