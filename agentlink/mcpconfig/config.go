// Package mcpconfig reads the MCP server lists of Claude, Cursor and VS Code.
package mcpconfig

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/tailscale/hujson"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/nexusd/nexusd/internal/mcp"
)

// ErrOldSSE is the problem of a server that speaks only the deprecated transport.
var ErrOldSSE = errors.New(`the old "sse" transport is not supported; ` +
	`use the server's Streamable HTTP address (usually /mcp) with "type": "http"`)

// Server says how to reach one MCP server: by Command or by URL.
type Server struct {
	Name string

	Command string
	Args    []string
	Env     map[string]string
	Dir     string
	// EnvFile is where part of Env came from. No shared folder reaches it.
	EnvFile string

	URL     string
	Headers map[string]string

	Isolation Isolation
	// IncludeTools, unless nil, names the only tools that are offered. ExcludeTools wins over it.
	IncludeTools, ExcludeTools []string

	// Uses names the variables of the environment that the entry was filled in from.
	Uses []string
	// Problem says why the entry cannot be used. Such a server is reported as failed, and the others run.
	Problem error
}

// entry is a server as people write it. Names match in any letter case.
type entry struct {
	Type      string
	Command   string
	Args      []scalar
	Env       map[string]scalar
	EnvFile   string
	Cwd       string
	URL       string
	ServerURL string
	HTTPURL   string
	Headers   map[string]scalar
	Disabled  bool
	Enabled   *bool
	Isolation Isolation

	IncludeTools, ExcludeTools, DisabledTools []string
	SandboxEnabled, Sandbox                   sandbox
}

// scalar is text that may have been typed without quotes, such as a port number.
type scalar string

func (s *scalar) UnmarshalJSON(value []byte) error {
	switch mcp.Kind(value) {
	case '{', '[':
		return errors.New(`"args", "env" and "headers" must hold strings, not lists or objects`)
	case '"', 'n':
		*s = scalar(mcp.Unquote(value))
	default:
		*s = scalar(value)
	}
	return nil
}

// Load returns the enabled servers of the file at path, in the file's order.
func Load(path string) ([]Server, error) {
	servers, err := load(path)
	if err != nil {
		return nil, fmt.Errorf("MCP config %s: %w", path, err)
	}
	return servers, nil
}

func load(path string) ([]Server, error) {
	text, err := readText(path)
	if err != nil {
		return nil, err
	}
	if len(bytes.TrimSpace(text)) == 0 {
		return nil, errors.New("the file is empty")
	}
	// hujson wants a last line comment to be ended.
	if text, err = hujson.Standardize(append(text, '\n')); err != nil {
		return nil, syntaxError(err)
	}
	entries, listed := serverEntries(mcp.AsObject(text))
	if !listed {
		return nil, errors.New(`it has no "mcpServers" or "servers" object`)
	}
	folder, isProject, err := workspaceFolder(path)
	if err != nil {
		return nil, err
	}
	restricted, err := readRestrictions(text)
	if err != nil {
		return nil, err
	}
	var servers []Server
	for i, member := range entries {
		if entries[:i].Get(member.Name) != nil {
			return nil, fmt.Errorf("two servers are named %q; rename one", member.Name)
		}
		var e entry
		server := Server{Problem: json.Unmarshal(member.Value, &e)}
		if e.Disabled || e.Enabled != nil && !*e.Enabled || !restricted.allows(member.Name) {
			continue
		}
		if wrong, ok := errors.AsType[*json.UnmarshalTypeError](server.Problem); ok {
			server.Problem = fmt.Errorf("%q cannot be a JSON %s", cmp.Or(strings.ToLower(wrong.Field), member.Name),
				wrong.Value)
		}
		if server.Problem == nil {
			server = e.resolve(folder)
		}
		if isProject && server.Dir == "" { // as the editor would start it
			server.Dir = folder
		}
		server.Name = member.Name
		restricted.apply(e, &server)
		servers = append(servers, server)
	}
	return servers, nil
}

// syntaxError keeps hujson's line and column, but not the value that it quotes, which may be a key.
func syntaxError(err error) error {
	text := strings.TrimPrefix(err.Error(), "hujson: ")
	if position, _, quotes := strings.Cut(text, "invalid literal"); quotes {
		text = position + `invalid value; text needs double quotes, and a backslash is written \\`
	}
	return errors.New(text)
}

func readText(path string) ([]byte, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, errors.Unwrap(err) // the caller names the file
	}
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	return text, err
}

// serverEntries also looks under "mcp", where VS Code's settings keep them.
func serverEntries(root mcp.Object) (entries mcp.Object, listed bool) {
	for _, member := range root {
		switch strings.ToLower(member.Name) {
		case "mcpservers", "servers":
			entries = append(entries, mcp.AsObject(member.Value)...)
			listed = listed || mcp.Kind(member.Value) == '{'
		case "mcp":
			nested, isListed := serverEntries(mcp.AsObject(member.Value))
			entries = append(entries, nested...)
			listed = listed || isListed
		}
	}
	return entries, listed
}

// workspaceFolder is the file's folder, or the project's if that is an editor's.
func workspaceFolder(path string) (folder string, isProject bool, err error) {
	folder, err = filepath.Abs(filepath.Dir(path))
	if name := filepath.Base(folder); name == ".vscode" || name == ".cursor" {
		return filepath.Dir(folder), true, err
	}
	return folder, false, err
}

func (e entry) resolve(folder string) Server {
	vars := &expander{workspace: folder}
	server := Server{
		Command: vars.expand(withHome(e.Command)),
		Env:     vars.expandValues(e.Env),
		URL:     vars.expand(cmp.Or(e.URL, e.HTTPURL, e.ServerURL)),
		Headers: vars.expandValues(e.Headers),
		Dir:     vars.expandPath(e.Cwd),
		EnvFile: vars.expandPath(e.EnvFile),

		Isolation: e.Isolation,
	}
	for _, arg := range e.Args {
		server.Args = append(server.Args, vars.expand(string(arg)))
	}
	server.Uses = vars.used
	server.Problem = cmp.Or(vars.err, server.check(strings.ToLower(e.Type)), server.addEnvFile(server.EnvFile))
	return server
}

func (s *Server) check(transport string) error {
	switch {
	case transport == "sse":
		return ErrOldSSE
	case (s.Command == "") == (s.URL == ""):
		return errors.New(`it needs either a "command" or a "url"`)
	case s.URL != "":
		// The URL may hold a key, so the message does not repeat it.
		if u, err := url.Parse(s.URL); err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https" {
			return errors.New(`its "url" must start with http:// or https://`)
		}
	}
	return s.Isolation.Check()
}

func (s *Server) addEnvFile(path string) error {
	if path == "" {
		return nil
	}
	var env map[string]string
	text, err := readText(path)
	if err == nil {
		env, err = parseEnvFile(string(text))
	}
	if err != nil {
		return fmt.Errorf(`its "envFile" %s: %w`, path, err)
	}
	maps.Copy(env, s.Env)
	s.Env = env
	return nil
}

// Isolation says who shares a server's process, or its session if it has a URL.
type Isolation string

const (
	// IsolationNone has all credentials share one. So does the empty Isolation.
	IsolationNone Isolation = "none"
	// IsolationCredential gives each credential its own.
	IsolationCredential Isolation = "credential"
)

// PerCredential reports whether i is IsolationCredential, in any letter case.
func (i Isolation) PerCredential() bool {
	return strings.EqualFold(string(i), string(IsolationCredential))
}

// Check refuses an unknown value.
func (i Isolation) Check() error {
	if i == "" || i.PerCredential() || strings.EqualFold(string(i), string(IsolationNone)) {
		return nil
	}
	return fmt.Errorf(`its "isolation" must be %q or %q, not %.40q`, IsolationCredential, IsolationNone, i)
}

var errSandbox = errors.New("its config file demands a sandbox, which agentlink does not have, so it is not started; " +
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

func readRestrictions(text []byte) (restrictions, error) {
	var r restrictions
	// To other programs, "tools" is a list that restricts nothing.
	root := slices.DeleteFunc(mcp.AsObject(text), func(m mcp.Member) bool {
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
	server.ExcludeTools = slices.Concat(e.ExcludeTools, e.DisabledTools)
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
	if server.Command != "" && (e.SandboxEnabled || e.Sandbox || r.Sandbox || r.Tools.Sandbox) {
		server.Problem = errSandbox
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
