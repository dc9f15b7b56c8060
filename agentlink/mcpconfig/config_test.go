package mcpconfig

import (
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
)

const clean = `{
  "mcpServers": {
    "files": {"command": "npx", "args": ["-y", "a // b", "é"], "env": {"PORT": "80"}},
    "web": {"url": "https://example.com/mcp", "headers": {"X-Key": "k"}}
  }
}`

func loadText(t *testing.T, text string) ([]Server, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "mcp.json")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return Load(path)
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	want := []Server{
		{
			Name: "files", Command: "npx", Args: []string{"-y", "a // b", "é"}, Env: map[string]string{"PORT": "80"},
			Headers: map[string]string{},
		},
		{
			Name: "web", URL: "https://example.com/mcp", Env: map[string]string{},
			Headers: map[string]string{"X-Key": "k"},
		},
	}
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	replace := func(pairs ...string) string { return strings.NewReplacer(pairs...).Replace(clean) }
	for name, text := range map[string]string{
		"clean":           clean,
		"BOM and CRLF":    "\ufeff" + replace("\n", "\r\n\r\n"),
		"UTF-16":          utf16,
		"comments":        "/* mine */" + replace("{\n", "{ // note\n") + " // no line break",
		"trailing commas": replace(`"é"]`, `"é",]`, `"k"}}`, `"k",},},`),
		"letter case":     replace("mcpServers", "MCPServers", "command", "Command", "url", "URL"),
		"a bare number":   replace(`"80"`, `80`),
		"VS Code": replace(`"mcpServers"`, `"inputs": [], "servers"`, `"command"`,
			`"type": "stdio", "command"`, `"url"`, `"type": "http", "url"`),
		"VS Code settings": `{"editor.tabSize": 2, "mcp": ` + replace("mcpServers", "servers") + `}`,
		"other URL key":    replace(`"url"`, `"serverUrl"`),
		"a disabled one":   replace(`"web"`, `"off": {"command": "x", "disabled": true}, "web"`),
	} {
		if got, err := loadText(t, text); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: %+v, %v", name, got, err)
		}
	}
}

func TestABrokenFileNamesItsCause(t *testing.T) {
	for text, want := range map[string]string{
		" \n":                                 "is empty",
		"{\n\"mcpServers\": {\n\"a\" {}}}":    "line 3",
		`{"files": {"command": "x"}}`:         `no "mcpServers" or "servers"`,
		`[]`:                                  `no "mcpServers" or "servers"`,
		`{"servers": {"a": {}, "a": {}}}`:     `two servers are named "a"`,
		`{"servers": {"a": {"url": "SECRET}}`: "parsing string: unexpected EOF",
		`{"servers": {"a": {"env": {"K": "SECRET\q"}}}}`: "line 1",
		`{"servers": {"a": {"env": {"K": SECRET}}}}`:     "line 1",
	} {
		_, err := loadText(t, text)
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "SECRET") {
			t.Errorf("%q: %v", text, err)
		}
	}
}

func TestABrokenEntrySpoilsOnlyItself(t *testing.T) {
	for entry, want := range map[string]string{
		`{}`:                                  `either a "command" or a "url"`,
		`7`:                                   "cannot be a JSON number",
		`{"command": "x", "args": "-y"}`:      `"args" cannot be a JSON string`,
		`{"command": "x", "env": {"A": []}}`:  "must hold strings",
		`{"url": "localhost:3000"}`:           "must start with http",
		`{"command": "${input:key}"}`:         "needs an editor",
		`{"command": "${NEVER_SET_4711}"}`:    "NEVER_SET_4711, which is not set",
		`{"command": "x", "envFile": "none"}`: "no such file",
	} {
		servers, err := loadText(t, `{"servers": {"bad": `+entry+`, "good": {"command": "x"}}}`)
		if err != nil || !strings.Contains(fmt.Sprint(servers[0].Problem), want) || servers[0].Name != "bad" ||
			servers[1].Problem != nil {
			t.Errorf("%s: %+v, %v", entry, servers, err)
		}
	}
}

func TestVariablesAreFilledIn(t *testing.T) {
	t.Setenv("GREETING", "hi ${NOT_AGAIN}")
	t.Setenv("HOME", "/home/me")
	project := t.TempDir()
	path := filepath.Join(project, ".vscode", "mcp.json")
	config := `{"servers": {"a": {"command": "x", "cwd": "sub", "envFile": "${workspaceFolder}/.env",
		"env": {"B": "own"},
		"args": ["${GREETING}", "${env:GREETING}", "${NEVER_SET_4711:-else}", "$HOME ${a[0]}"]},
		"b": {"command": "~/x"}}}`
	for _, err := range []error{
		os.Mkdir(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(config), 0o600),
		os.WriteFile(filepath.Join(project, ".env"), []byte("\ufeffA=1\r\n\r\n# note\r\nB=2\r\n"), 0o600),
	} {
		if err != nil {
			t.Fatal(err)
		}
	}
	want := []Server{{
		Name: "a", Command: "x", Dir: filepath.Join(project, "sub"), EnvFile: filepath.Join(project, ".env"),
		Env: map[string]string{"A": "1", "B": "own"}, Headers: map[string]string{},
		Args: []string{"hi ${NOT_AGAIN}", "hi ${NOT_AGAIN}", "else", "$HOME ${a[0]}"},
		Uses: []string{"GREETING", "GREETING", "NEVER_SET_4711"},
	}, {Name: "b", Command: "/home/me/x", Dir: project, Env: map[string]string{}, Headers: map[string]string{}}}
	if got, err := Load(path); err != nil || !reflect.DeepEqual(got, want) {
		t.Fatalf("%+v, %v", got, err)
	}
}
