// Package mcpconfig reads the MCP server lists of Claude Desktop, Claude Code, Codex, Cursor, Gemini, VS Code and Zed.
package mcpconfig

import (
	"errors"
	"fmt"
	"net/url"
	"path/filepath"
	"reflect"
	"slices"
	"strconv"
	"strings"
)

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
	// SSE says that URL has the two-endpoint SSE transport. Either transport is found without it, a little later.
	SSE   bool
	OAuth OAuth

	Isolation Isolation
	// IncludeTools, unless nil, names the only tools that are offered. ExcludeTools wins over it.
	IncludeTools, ExcludeTools []string

	// Uses names the variables of the environment that the entry was filled in from.
	Uses []string
	// Problem says why the entry cannot be used. Such a server is reported as failed, and the others run.
	Problem error
}

// OAuth says who agentlink is when it signs in to a server. Without a client id, it registers one.
type OAuth struct {
	ClientID, ClientSecret string
	// ClientMetadataURL is the address of a client ID metadata document, for providers that take one.
	ClientMetadataURL string
	// Scopes replace those that the server asks for.
	Scopes []string
}

func (s *Server) check() error {
	if (s.Command == "") == (s.URL == "") {
		return errors.New(`it needs either a "command" or a "url"`)
	}
	u, err := url.Parse(s.URL)
	usable := err == nil && (u.Host != "" && (u.Scheme == "http" || u.Scheme == "https") || u.Scheme == "unix")
	if s.URL != "" && !usable {
		// The URL may hold a key, so the message does not repeat it.
		return errors.New(`its "url" must start with http://, https:// or unix://`)
	}
	return s.Isolation.Check()
}

// Equal reports whether two entries run the same server under the same name.
func (s Server) Equal(other Server) bool {
	sameProblem := fmt.Sprint(s.Problem) == fmt.Sprint(other.Problem)
	s.Problem, s.Uses = other.Problem, other.Uses
	return sameProblem && reflect.DeepEqual(s, other)
}

// Merge joins lists of servers, and drops an entry that repeats an earlier one.
// A different server of an earlier name gets its folder's name, or a number, after that name.
func Merge(lists ...[]Server) (merged []Server) {
	all := slices.Concat(lists...)
	taken := map[string]bool{}
	for _, server := range all {
		taken[server.Name] = true
	}
	byName := map[string][]Server{}
	for _, server := range all {
		namesakes := byName[server.Name]
		if slices.ContainsFunc(namesakes, server.Equal) {
			continue
		}
		byName[server.Name] = append(namesakes, server)
		if len(namesakes) > 0 {
			server.Name = freeName(server, taken)
			taken[server.Name] = true
		}
		merged = append(merged, server)
	}
	return merged
}

func freeName(server Server, taken map[string]bool) string {
	name := server.Name
	if folder := strings.Trim(filepath.Base(server.Dir), `./\`); folder != "" {
		name += "-" + folder
	}
	for number := 2; taken[name]; number++ {
		name = server.Name + "-" + strconv.Itoa(number)
	}
	return name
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
