package catalog

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/nexusd/nexusd/internal/lazyregexp"
	"github.com/nexusd/nexusd/internal/mcp"
)

// Model services take 64 characters for either, and clients put their own prefix before a tool's name.
const (
	maxListedName   = 40
	maxArgumentName = 64
)

var (
	invalidInName     = lazyregexp.New(`[^A-Za-z0-9_-]+`)
	invalidInArgument = lazyregexp.New(`[^A-Za-z0-9_.-]+`)
)

// fit returns a name of the allowed characters and length that is not taken. The
// same name gives the same result on every node, since its ending is a hash.
func fit(name string, invalid *lazyregexp.Regexp, maxLength int, taken func(string) bool) string {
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

// ServerPrefix goes before a tool's own name if another tool is listed under that.
func (t *Tool) ServerPrefix() string { return serverPrefix(t.Server) }

func serverPrefix(server string) string { return invalidInName.ReplaceAllString(server, "_") + "_" }

// PrefixedNames returns the full and listed names of such a tool.
func (t *Tool) PrefixedNames() []string {
	full := t.ServerPrefix() + t.Original
	return []string{full, fitName(full)}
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
