package mcpconfig

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/internal/mcp"
)

// ErrSandbox is the problem of a server that must not run outside a sandbox.
var ErrSandbox = errors.New("its config file demands a sandbox, which agentlink does not have, so it is not started; " +
	`use a "command" that brings its own, such as "docker run", in a file without that demand`)

// Offers reports whether the entry lets clients see and call a tool.
func (s *Server) Offers(tool string) bool {
	return !slices.Contains(s.ExcludeTools, tool) && (s.IncludeTools == nil || slices.Contains(s.IncludeTools, tool))
}

// restrictions are what a file says of all its servers. Names match in any letter case.
type restrictions struct {
	MCP   struct{ Allowed, Excluded []string }
	Tools struct {
		Exclude []string
		Sandbox sandbox
	}
	// The same four, as Gemini's older settings spell them.
	AllowMCPServers, ExcludeMCPServers, ExcludeTools []string
	Sandbox                                          sandbox
}

func readRestrictions(root mcp.Object) (restrictions, error) {
	var r restrictions
	// To other programs, "tools" is a list that restricts nothing.
	root = slices.DeleteFunc(root, func(m mcp.Member) bool {
		return (strings.EqualFold(m.Name, "tools") || strings.EqualFold(m.Name, "mcp")) && mcp.Kind(m.Value) != '{'
	})
	err := json.Unmarshal(root.JSON(), &r)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		err = fmt.Errorf("%q must be a list of names", strings.ToLower(wrong.Field))
	}
	return r, err
}

// allows takes an empty list of allowed servers for no restriction, as Gemini does.
func (r restrictions) allows(server string) bool {
	isServer := func(name string) bool { return strings.EqualFold(strings.TrimSpace(name), server) }
	allowed := slices.Concat(r.MCP.Allowed, r.AllowMCPServers)
	return (len(allowed) == 0 || slices.ContainsFunc(allowed, isServer)) &&
		!slices.ContainsFunc(slices.Concat(r.MCP.Excluded, r.ExcludeMCPServers), isServer)
}

// apply gives a server the restrictions of its entry and of its file.
func (r restrictions) apply(e entry, server *Server) {
	server.IncludeTools = e.IncludeTools
	if e.CodexEnabledTools != nil {
		server.IncludeTools = e.CodexEnabledTools
	}
	server.ExcludeTools = slices.Concat(e.ExcludeTools, e.DisabledTools, e.CodexDisabledTools)
	for i, tool := range server.IncludeTools {
		server.IncludeTools[i], _, _ = strings.Cut(tool, "(") // Gemini takes "name(arguments)" for the name
	}
	for _, tool := range slices.Concat(r.Tools.Exclude, r.ExcludeTools) {
		server.ExcludeTools = append(server.ExcludeTools, tool)
		for _, prefix := range []string{"mcp_" + server.Name + "_", server.Name + "__"} {
			own, qualified := strings.CutPrefix(tool, prefix)
			if qualified && own == "*" {
				server.IncludeTools = []string{}
			} else if qualified {
				server.ExcludeTools = append(server.ExcludeTools, own)
			}
		}
	}
	if server.URL == "" && (e.SandboxEnabled || e.Sandbox || r.Sandbox || r.Tools.Sandbox) {
		server.Problem = ErrSandbox
	}
}

// sandbox is whether a setting demands one: true, or the name of a program such as "docker".
// VS Code's object only holds the rules, which apply with "sandboxEnabled".
type sandbox bool

func (s *sandbox) UnmarshalJSON(value []byte) error {
	if mcp.Kind(value) == '{' {
		*s = sandbox(mcp.AsObject(value).Flag("enabled"))
	} else {
		*s = sandbox(!slices.Contains([]string{"false", "null", "0", `""`, `"false"`}, strings.ToLower(string(value))))
	}
	return nil
}
