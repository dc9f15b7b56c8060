package mcpconfig

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"
	"github.com/tailscale/hujson"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/nexusd/nexusd/internal/home"
	"github.com/nexusd/nexusd/internal/mcp"
)

// editor names those whose files treat variables in a way of their own.
type editor int

const (
	anyEditor editor = iota
	claudeDesktop
	codex
	gemini
	zed
)

// file is what the entries of one list share.
type file struct {
	editor editor
	// folder is the file's own, or the project's if the file belongs to one.
	folder        string
	isProject     bool
	restrictions  restrictions
	inputDefaults map[string]string
}

// Load returns the enabled servers of the file at path, in the file's order. A TOML file's are sorted by name.
func Load(path string) ([]Server, error) {
	servers, err := load(path)
	if err != nil {
		return nil, fmt.Errorf("MCP config %s: %w", path, err)
	}
	return servers, nil
}

// generalSettings are files that have other purposes too, and so may list no server at all.
var generalSettings = []string{".claude.json", "claude_desktop_config.json", "config.toml", "settings.json"}

func load(path string) ([]Server, error) {
	text, err := readJSON(path)
	if err != nil {
		return nil, err
	}
	root := mcp.AsObject(text)
	f, err := newFile(path, root)
	if err != nil {
		return nil, err
	}
	entries, listed := serverEntries(root)
	servers, err := f.resolve(entries, nil)
	// Claude Code keeps each project's servers under its folder.
	for _, member := range root.Object("projects") {
		project := *f
		project.folder, project.isProject = member.Name, true
		settings := mcp.AsObject(member.Value)
		own, ownErr := project.resolve(settings.Object("mcpServers"), settings.Array("disabledMcpServers"))
		servers = append(servers, own...)
		listed = listed || settings.Object("mcpServers") != nil
		err = errors.Join(err, ownErr)
	}
	if !listed && (root == nil || !slices.Contains(generalSettings, filepath.Base(path))) {
		return nil, errors.New(`it has no "mcpServers" or "servers" object, nor "mcp_servers" or "context_servers"`)
	}
	if err != nil {
		return nil, err
	}
	return Merge(servers), nil
}

func newFile(path string, root mcp.Object) (f *file, err error) {
	f = &file{inputDefaults: map[string]string{}}
	if f.folder, err = filepath.Abs(filepath.Dir(path)); err != nil {
		return nil, err
	}
	name, parent := filepath.Base(path), filepath.Base(f.folder)
	f.isProject = name == ".mcp.json"
	if slices.Contains([]string{".vscode", ".cursor", ".gemini", ".codex", ".zed"}, parent) {
		f.folder, f.isProject = filepath.Dir(f.folder), true
	}
	switch {
	case root.Get("mcp_servers") != nil:
		f.editor = codex
	case root.Get("context_servers") != nil:
		f.editor = zed
	case name == "claude_desktop_config.json":
		f.editor = claudeDesktop
	case parent == ".gemini" || name == "settings.json" && root.Get("mcpServers") != nil ||
		bytes.Contains(root.Get("mcpServers"), []byte(`"httpUrl"`)):
		f.editor = gemini
	}
	for _, raw := range slices.Concat(root.Array("inputs"), root.Object("mcp").Array("inputs")) {
		if input := mcp.AsObject(raw); input.Get("default") != nil {
			f.inputDefaults[input.Text("id")] = input.Text("default")
		}
	}
	f.restrictions, err = readRestrictions(slices.Clone(root))
	return f, err
}

func (f *file) resolve(entries mcp.Object, disabled []mcp.Raw) (servers []Server, err error) {
	skipped, seen := map[string]bool{}, map[string]bool{}
	for _, name := range disabled {
		skipped[mcp.Unquote(name)] = true
	}
	for _, member := range entries {
		if seen[member.Name] {
			return nil, fmt.Errorf("two servers are named %q; rename one", member.Name)
		}
		seen[member.Name] = true
		e, problem := parseEntry(member)
		if e.Disabled || e.Enabled != nil && !*e.Enabled || skipped[member.Name] ||
			!f.restrictions.allows(member.Name) {
			continue
		}
		server := Server{Problem: problem}
		if problem == nil {
			server = e.resolve(f)
		}
		server.Name = member.Name
		f.restrictions.apply(e, &server)
		servers = append(servers, server)
	}
	return servers, nil
}

// readJSON returns a file as standard JSON.
func readJSON(path string) ([]byte, error) {
	text, err := readText(path)
	switch {
	case err != nil:
		return nil, err
	case len(bytes.TrimSpace(text)) == 0:
		return nil, errors.New("the file is empty")
	case strings.EqualFold(filepath.Ext(path), ".toml"):
		return fromTOML(text)
	}
	// hujson wants a last line comment to be ended.
	if text, err = hujson.Standardize(append(text, '\n')); err != nil {
		return nil, syntaxError(err)
	}
	return text, nil
}

func fromTOML(text []byte) ([]byte, error) {
	var settings struct {
		Servers map[string]any `toml:"mcp_servers" json:"mcp_servers,omitzero"`
	}
	err := toml.Unmarshal(text, &settings)
	if syntax, ok := errors.AsType[*toml.DecodeError](err); ok {
		line, column := syntax.Position() // its own message may quote a key
		return nil, fmt.Errorf("line %d, column %d is not valid TOML, or repeats a name", line, column)
	} else if err != nil {
		return nil, err
	}
	return json.Marshal(settings)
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
		return nil, home.ExplainDenial(errors.Unwrap(err)) // the caller names the file
	}
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	return text, err
}

// serverEntries also looks under "mcp", where VS Code's settings keep them.
func serverEntries(root mcp.Object) (entries mcp.Object, listed bool) {
	for _, member := range root {
		switch strings.ToLower(member.Name) {
		case "mcpservers", "servers", "mcp.servers", "mcp_servers", "context_servers":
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
