package mcpconfig

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

var envFiles = map[string]map[string]string{
	`KEY=pa$word`:                        {"KEY": "pa$word"},
	`DIR=C:\new`:                         {"DIR": `C:\new`},
	"A=1\nB=\"${A} $A\"":                 {"A": "1", "B": "${A} $A"},
	`A='C:\new # kept' # comment`:        {"A": `C:\new # kept`},
	`A="one\ntwo\tthree"`:                {"A": "one\ntwo\\tthree"},
	"A=`it's`":                           {"A": "it's"},
	"A=it's\nB=theirs'":                  {"A": "it's", "B": "theirs'"},
	"  export A = b=c:d  \r\rB: 2\r\nC=": {"A": "b=c:d", "B": "2", "C": ""},
	"# A=1\nno value\n=2\nB=x#y":         {"B": "x"},
	"A=1\nA=2":                           {"A": "2"},
	"A=\"open\nB=\"closed\"":             {"A": `"open`, "B": "closed"},
	"A=\"C:\\logs\\\"\nB=5\"":            {"A": `C:\logs\`, "B": `5"`},
	"KEY=\"-----\r\nab==\r\n-\"\nB=2":    {"KEY": "-----\nab==\n-", "B": "2"},
}

func TestAnEnvFileIsReadAsVSCodeReadsIt(t *testing.T) {
	for text, want := range envFiles {
		if got, err := parseEnvFile(text); err != nil || !maps.Equal(got, want) {
			t.Errorf("%q: %q, %v", text, got, err)
		}
	}
	_, err := parseEnvFile("A=1\nB\x00=\x00SECRET")
	if text := fmt.Sprint(err); !strings.Contains(text, "line 2") || strings.Contains(text, "SECRET") {
		t.Error(err)
	}
}

// restrictedFiles map the members of a file, and then of its entry "s", to the tools that it offers or its problem.
var restrictedFiles = map[[2]string]string{
	{``, `"excludeTools":["b"]`}:                                 "[a c]",
	{``, `"DisabledTools":["b"],"excludeTools":["c"]`}:           "[a]",
	{``, `"includeTools":["a(x)","b"],"excludeTools":["b"]`}:     "[a]",
	{``, `"includeTools":[]`}:                                    "[]",
	{``, `"includeTools":null`}:                                  "[a b c]",
	{``, `"excludeTools":"b"`}:                                   `"excludetools" cannot be a JSON string`,
	{`"tools":{"exclude":["a","mcp_s_b","mcp_t_c"]},`, `"x":0`}:  "[c]",
	{`"tools":{"exclude":["mcp_s_*"]},`, `"x":0`}:                "[]",
	{`"excludeTools":["s__a"],"tools":[{"name":"a"}],`, `"x":0`}: "[b c]",
	{`"mcp":{"excluded":["S"]},`, `"x":0`}:                       "skipped",
	{`"mcp":{"allowed":["t"]},`, `"x":0`}:                        "skipped",
	{`"mcp":{"allowed":["s"],"excluded":["s"]},`, `"x":0`}:       "skipped",
	{`"mcp":{"allowed":[],"excluded":["t"]},`, `"x":0`}:          "[a b c]",
	{`"excludeMCPServers":["s"],`, `"x":0`}:                      "skipped",
	{`"mcp":{"excluded":"s"},`, `"x":0`}:                         `"mcp.excluded" must be a list of names`,
	{``, `"sandboxEnabled":true`}:                                "demands a sandbox",
	{`"tools":{"sandbox":"docker"},`, `"x":0`}:                   "demands a sandbox",
	{`"sandbox":true,`, `"x":0`}:                                 "demands a sandbox",
	{`"sandbox":{"network":{}},`, `"sandboxEnabled":false`}:      "[a b c]",
	{``, `"isolation":"Credential"`}:                             "[a b c] isolated",
	{``, `"isolation":"session"`}:                                `must be "credential" or "none", not "session"`,
	{``, `"isolation":true`}:                                     `"isolation" cannot be a JSON bool`,
}

func fileOf(members [2]string) string {
	return `{` + members[0] + `"mcpServers":{"s":{"command":"x",` + members[1] + `}}}`
}

func TestWhatAnEditorWithholdsIsWithheld(t *testing.T) {
	for members, want := range restrictedFiles {
		servers, err := loadText(t, fileOf(members))
		got := "skipped"
		switch {
		case err != nil:
			got = err.Error()
		case len(servers) == 0:
		case servers[0].Problem != nil:
			got = servers[0].Problem.Error()
		default:
			var offered []string
			for _, tool := range []string{"a", "b", "c"} {
				if servers[0].Offers(tool) {
					offered = append(offered, tool)
				}
			}
			got = fmt.Sprint(offered)
			if servers[0].Isolation.PerCredential() {
				got += " isolated"
			}
		}
		if !strings.Contains(got, want) {
			t.Errorf("%s: %s, want %s", fileOf(members), got, want)
		}
	}
}

func FuzzEnvFile(f *testing.F) {
	for text := range envFiles {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		env, err := parseEnvFile(text)
		if err != nil {
			return
		}
		unix := lineBreaks.Replace(text)
		asOnWindows, _ := parseEnvFile("\r\n" + strings.ReplaceAll(unix, "\n", "\r\n"))
		if !maps.Equal(env, asOnWindows) {
			t.Errorf("%q, but with CRLF %q", env, asOnWindows)
		}
		for name, value := range env {
			isLiteral := strings.Contains(unix, value) || strings.ContainsAny(value, "\r\n")
			if name == "" || !isLiteral || strings.Contains(name+value, "\x00") {
				t.Errorf("%q is %q", name, value)
			}
		}
	})
}

func FuzzConfig(f *testing.F) {
	f.Add(clean)
	f.Add(`{"mcp":{"servers":{"a":{"command":"~/${A:-b}","args":[1,"${env:B}"],"cwd":"${workspaceFolder}",}}}} // c`)
	for members := range restrictedFiles {
		f.Add(fileOf(members))
	}
	path := filepath.Join(f.TempDir(), "mcp.json")
	f.Fuzz(func(t *testing.T, text string) {
		// An "envFile" could name any file of this machine.
		if strings.Contains(strings.ToLower(text), "envfile") {
			return
		}
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		servers, _ := Load(path) // a file that is refused has none
		names := map[string]bool{}
		for _, server := range servers {
			usable := (server.Command == "") != (server.URL == "") && server.Isolation.Check() == nil
			if names[server.Name] || server.Problem == nil && !usable {
				t.Errorf("%+v", server)
			}
			names[server.Name] = true
		}
	})
}
