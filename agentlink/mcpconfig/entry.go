package mcpconfig

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/internal/cmdline"
	"github.com/nexusd/nexusd/internal/mcp"
)

// entry is a server as people write it, for any of the editors. Names match in any letter case.
type entry struct {
	Type      string
	Transport scalarOrObject
	Command   command
	Args      []scalar
	Env       map[string]scalar
	EnvFile   string
	Cwd       string
	URL       string
	ServerURL string
	HTTPURL   string
	Headers   map[string]scalar
	// OAuth has the client's id and secret, which Cursor puts under "auth".
	OAuth, Auth scalarOrObject
	Disabled    bool
	Enabled     *bool
	Isolation   Isolation

	IncludeTools, ExcludeTools, DisabledTools []string
	SandboxEnabled, Sandbox                   sandbox

	CodexHeaders       map[string]scalar `json:"http_headers"`
	CodexHeaderEnv     map[string]string `json:"env_http_headers"`
	CodexTokenEnv      string            `json:"bearer_token_env_var"`
	CodexPassedEnv     []mcp.Raw         `json:"env_vars"`
	CodexScopes        []string          `json:"scopes"`
	CodexEnabledTools  []string          `json:"enabled_tools"`
	CodexDisabledTools []string          `json:"disabled_tools"`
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

// command is a program's name, or in older Zed settings an object with its path, arguments and variables.
type command struct {
	Path string
	Args []scalar
	Env  map[string]scalar
}

func (c *command) UnmarshalJSON(value []byte) error {
	type plain command
	switch mcp.Kind(value) {
	case '{':
		return json.Unmarshal(value, (*plain)(c))
	case '"', 'n':
		c.Path = mcp.Unquote(value)
		return nil
	}
	return errors.New(`"command" must be a string; its arguments go in "args"`)
}

// scalarOrObject is a member that editors give different types.
type scalarOrObject struct{ mcp.Raw }

// member finds a member whatever its letter case and underscores, as in "clientId" and "CLIENT_ID".
func (v scalarOrObject) member(name string) mcp.Raw {
	for _, member := range mcp.AsObject(v.Raw) {
		if strings.EqualFold(strings.ReplaceAll(member.Name, "_", ""), name) {
			return member.Value
		}
	}
	return nil
}

// parseEntry returns the entry, and its problem if it has one.
func parseEntry(member mcp.Member) (e entry, problem error) {
	problem = json.Unmarshal(member.Value, &e)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](problem); ok {
		problem = fmt.Errorf("%q cannot be a JSON %s", cmp.Or(strings.ToLower(wrong.Field), member.Name), wrong.Value)
	}
	return e, problem
}

func (e entry) resolve(f *file) Server {
	x := &expander{file: f}
	server := Server{Dir: x.expandPath(e.Cwd), EnvFile: x.expandPath(e.EnvFile), Isolation: e.Isolation}
	if f.isProject { // as the editor would start it
		server.Dir = cmp.Or(server.Dir, f.folder)
	}
	env, envErr := readEnvFile(server.EnvFile)
	maps.Copy(env, x.expandValues(e.Command.Env))
	maps.Copy(env, x.expandValues(e.Env))
	server.Env = env
	x.own = env

	// An entry that has both a command and a URL says by its type which counts.
	kind := strings.ToLower(cmp.Or(e.Type, mcp.Unquote(e.Transport.Raw)))
	address := cmp.Or(e.HTTPURL, e.URL, e.ServerURL)
	server.Headers = e.resolveHeaders(x)
	if kind != TransportStdio || e.Command.Path == "" {
		server.URL = strings.TrimSpace(x.expand(address))
		server.SSE = kind == TransportSSE
		server.OAuth = e.resolveOAuth(x)
	}
	if kind == "" || server.URL == "" {
		server.Command, server.Args = e.resolveCommand(x, server.Dir)
	}
	if server.URL != "" {
		server.Dir = "" // so that the same entry of two projects is one server
	}
	server.Uses = x.used
	for _, name := range e.CodexPassedEnv {
		server.Uses = append(server.Uses, cmp.Or(mcp.Unquote(name), mcp.AsObject(name).Text("name")))
	}
	server.Problem = cmp.Or(x.err, server.check(), envErr)
	if f.editor == zed && server.Command == "" && server.URL == "" {
		server.Problem = errors.New(`a Zed extension starts it; give it a "command" or a "url"`)
	}
	return server
}

func (e entry) resolveCommand(x *expander, dir string) (program string, args []string) {
	words := []string{e.Command.Path}
	// Cursor takes a whole command line. It is split first, so that a variable's value stays one word.
	split, ok := cmdline.Split(e.Command.Path)
	if ok && len(split) > 0 && split[0] != e.Command.Path && !x.isProgram(e.Command.Path, dir) &&
		(filepath.Base(split[0]) == split[0] || x.isProgram(split[0], dir)) {
		words = split
	}
	for _, arg := range slices.Concat(e.Command.Args, e.Args) {
		words = append(words, string(arg))
	}
	// mcp-remote fills in its headers from its own environment, which keeps their keys out of the process list.
	isRemote := slices.ContainsFunc(words, func(word string) bool { return strings.Contains(word, "mcp-remote") })
	for i, word := range words[1:] {
		if !isRemote || words[i] != "--header" || !x.usesOnlyOwn(word) {
			word = x.expand(word)
		}
		args = append(args, word)
	}
	return x.expand(withHome(words[0])), args
}

func (x *expander) isProgram(name, dir string) bool {
	trial := *x
	name = trial.expand(withHome(name))
	if !filepath.IsAbs(name) && filepath.Base(name) != name {
		name = filepath.Join(dir, name)
	}
	_, lookErr := exec.LookPath(name)
	info, err := os.Stat(name)
	return lookErr == nil || err == nil && !info.IsDir()
}

// usesOnlyOwn reports whether each variable in text is a plain ${NAME} of the entry's own.
func (x *expander) usesOnlyOwn(text string) bool {
	return !slices.ContainsFunc(variable.FindAllStringSubmatch(text, -1), func(parts []string) bool {
		_, own := x.own[parts[2]]
		return !own || parts[1]+parts[3] != ""
	})
}

func (e entry) resolveHeaders(x *expander) map[string]string {
	headers := x.expandValues(e.Headers)
	maps.Copy(headers, x.expandValues(e.CodexHeaders))
	for _, name := range slices.Sorted(maps.Keys(e.CodexHeaderEnv)) {
		if value, _ := x.fromEnvironment(e.CodexHeaderEnv[name]); value != "" { // Codex leaves the header out
			headers[name] = value
		}
	}
	if e.CodexTokenEnv != "" {
		token, err := x.fromEnvironment(e.CodexTokenEnv)
		headers["Authorization"] = "Bearer " + token
		x.err = cmp.Or(x.err, err)
	}
	return headers
}

func (e entry) resolveOAuth(x *expander) OAuth {
	settings := e.OAuth
	if settings.Raw == nil {
		settings = e.Auth
	}
	text := func(name string) string { return x.expand(mcp.Unquote(settings.member(name))) }
	client := OAuth{
		ClientID: text("clientId"), ClientSecret: text("clientSecret"), ClientMetadataURL: text("clientMetadataUrl"),
		Scopes: append(e.CodexScopes, strings.Fields(text("scopes"))...),
	}
	listed, _ := mcp.ParseArray(settings.member("scopes")) // they may be one string
	for _, scope := range listed {
		client.Scopes = append(client.Scopes, mcp.Unquote(scope))
	}
	return client
}
