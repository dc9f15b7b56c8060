package mcpconfig

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"

	"github.com/nexusd/nexusd/internal/lazyregexp"
)

// The transports of a Dynamic server.
const (
	TransportStdio = "stdio"
	TransportHTTP  = "streamable_http"
	TransportSSE   = "sse"
)

const maxTimeoutMS = 300_000

// Dynamic is a server as the runtime API describes it. It names variables, and holds none of their values.
type Dynamic struct {
	Name        string   `json:"name"`
	Description string   `json:"description,omitempty"`
	Transport   string   `json:"transport,omitempty"`
	URL         string   `json:"url,omitempty"`
	Command     string   `json:"command,omitempty"`
	Args        []string `json:"args,omitempty"`
	Cwd         string   `json:"cwd,omitempty"`
	// HeaderEnv and EnvFromEnv name the variable that fills each header, and each variable of the process.
	HeaderEnv  map[string]string `json:"header_env,omitempty"`
	EnvFromEnv map[string]string `json:"env_from_env,omitempty"`
	Enabled    *bool             `json:"enabled,omitempty"`
	TimeoutMS  int               `json:"timeout_ms,omitempty"`
	Isolation  Isolation         `json:"isolation,omitempty"`
}

// TransportOf returns the transport of a server that has this URL, or none.
func TransportOf(url string) string {
	if url == "" {
		return TransportStdio
	}
	return TransportHTTP
}

var variableName = lazyregexp.New(`^[A-Za-z_]\w{0,127}$`)

// CheckVariable does not repeat a wrong name, which may be a secret value typed by mistake.
func CheckVariable(name string) error {
	if !variableName.MatchString(name) {
		return errors.New("a variable's name has up to 128 letters, digits and underscores, and starts with no digit")
	}
	return nil
}

// Check says why d could never run.
func (d Dynamic) Check() error {
	if err := (&Server{Command: d.Command, URL: d.URL, Isolation: d.Isolation}).check(); err != nil {
		return err
	}
	transport := TransportOf(d.URL)
	switch {
	case cmp.Or(d.Transport, transport) != transport && (d.Transport != TransportSSE || d.URL == ""):
		return fmt.Errorf(`its "transport" must be %q with a "command", or %q or %q with a "url"`, TransportStdio,
			TransportHTTP, TransportSSE)
	case transport == TransportStdio && len(d.HeaderEnv) > 0:
		return errors.New(`"header_env" needs a "url"`)
	case transport == TransportHTTP && len(d.Args)+len(d.EnvFromEnv)+len(d.Cwd) > 0:
		return errors.New(`"args", "cwd" and "env_from_env" need a "command"`)
	case d.Cwd != "" && !filepath.IsAbs(d.Cwd):
		return errors.New(`its "cwd" must be an absolute path`)
	case d.TimeoutMS < 0 || d.TimeoutMS > maxTimeoutMS:
		return fmt.Errorf(`its "timeout_ms" must be from 0 to %d`, maxTimeoutMS)
	}
	for _, name := range slices.AppendSeq(d.Needs(), maps.Keys(d.EnvFromEnv)) {
		if err := CheckVariable(name); err != nil {
			return err
		}
	}
	return nil
}

// Needs lists the variables without which d cannot start.
func (d Dynamic) Needs() []string {
	return append(slices.Sorted(maps.Values(d.HeaderEnv)), slices.Sorted(maps.Values(d.EnvFromEnv))...)
}

// Resolve fills d in from the server's own variables, never from this process's.
func (d Dynamic) Resolve(variables map[string]string) Server {
	server := Server{
		Name: d.Name, Command: d.Command, Args: d.Args, Dir: d.Cwd, URL: d.URL, Isolation: d.Isolation,
		Env: map[string]string{}, Headers: map[string]string{}, SSE: d.Transport == TransportSSE,
		OAuth: OAuth{ClientID: variables["OAUTH_CLIENT_ID"], ClientSecret: variables["OAUTH_CLIENT_SECRET"]},
	}
	for _, name := range d.Needs() {
		if _, set := variables[name]; !set {
			server.Problem = fmt.Errorf(`it needs the variable %s, which "nexusd mcp env set" sets`, name)
			return server
		}
	}
	maps.Copy(server.Env, variables)
	for name, source := range d.EnvFromEnv {
		server.Env[name] = variables[source]
	}
	for name, source := range d.HeaderEnv {
		server.Headers[name] = variables[source]
	}
	return server
}
