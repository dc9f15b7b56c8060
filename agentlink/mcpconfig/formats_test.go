package mcpconfig

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func TestMain(m *testing.M) {
	_ = flag.Set("rapid.seed", "1") // the command line can still choose another
	m.Run()
}

// summarize loads a file of this name, and describes its servers. ROOT stands for the folder above it.
func summarize(t *testing.T, name, text string) string {
	t.Helper()
	root := t.TempDir()
	path := filepath.Join(root, name)
	for _, err := range []error{
		os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(filepath.Join(root, "my server"), nil, 0o700),
		os.WriteFile(path, []byte(strings.ReplaceAll(text, "ROOT", root)), 0o600),
	} {
		if err != nil {
			t.Fatal(err)
		}
	}
	servers, err := Load(path)
	if err != nil {
		return err.Error()
	}
	var lines []string
	for _, s := range servers {
		line := fmt.Sprintf("%s: %s%s", s.Name, s.Command, s.URL)
		for _, part := range [][2]string{
			{"", fmt.Sprintf("%q", s.Args)}, {"env", fmt.Sprint(s.Env)}, {"headers", fmt.Sprint(s.Headers)},
			{"in", s.Dir}, {"only", fmt.Sprint(s.IncludeTools)}, {"not", fmt.Sprint(s.ExcludeTools)},
			{"sse", fmt.Sprint(s.SSE)}, {"oauth", fmt.Sprint(s.OAuth)}, {"problem", fmt.Sprint(s.Problem)},
		} {
			if !slices.Contains([]string{"", "[]", "map[]", "false", "{   []}", "<nil>"}, part[1]) {
				line += " " + strings.TrimSpace(part[0]+" "+part[1])
			}
		}
		lines = append(lines, line)
	}
	return strings.ReplaceAll(strings.Join(lines, "\n"), root, "ROOT")
}

func TestEachEditorsFileMeansWhatItDoesThere(t *testing.T) {
	t.Setenv("KEY", "k 1")
	t.Setenv("MCP_INPUT_API_KEY", "typed")
	for _, c := range []struct{ name, text, want string }{{
		".claude.json", `{"numStartups": 3, "mcpServers": {"git": {"type": "stdio", "command": "g"}}, "projects": {
			"/a/shop": {"mcpServers": {"git": {"command": "g"}, "off": {"command": "x"},
				"web": {"type": "sse", "url": "http://w", "oauth": {"clientId": "c", "scopes": "r w"}}},
				"disabledMcpServers": ["off"]},
			"/b/shop": {"mcpServers": {"git": {"command": "g"},
				"web": {"type": "sse", "url": "http://w", "oauth": {"clientId": "c", "scopes": "r w"}}}},
			"/c": {"history": []}}}`,
		"git: g\ngit-shop: g in /a/shop\nweb: http://w sse true oauth {c   [r w]}\ngit-2: g in /b/shop",
	}, {
		"shop/.mcp.json", `{"mcpServers": {"a": {"command": "./run", "args": ["${KEY:-none}"]}}}`,
		`a: ./run ["k 1"] in ROOT/shop`,
	}, {
		".gemini/settings.json", `{"mcpServers": {
			"a": {"command": "x", "args": ["--key=$KEY", "$NEVER_SET_4711"], "env": {"K": "a$KEY"}, "cwd": "./sub"},
			"b": {"httpUrl": "http://b", "headers": {"X": "$KEY"}, "timeout": 5,
				"oauth": {"enabled": true, "clientId": "c", "clientSecret": "$KEY", "scopes": ["r"]}}}}`,
		`a: x ["--key=k 1" "$NEVER_SET_4711"] env map[K:ak 1] in ROOT/sub` +
			"\nb: http://b headers map[X:k 1] oauth {c k 1  [r]}",
	}, {
		"config.toml", "\ufeffmodel = 'm'\r\n[mcp_servers.a]\r\ncommand = 'sh'\nargs = ['-c', 'echo ${f}', 8]\n" +
			"env_vars = ['KEY']\nenabled_tools = ['r']\ndisabled_tools = ['w']\nstartup_timeout_sec = 2.5\n" +
			"[mcp_servers.a.env]\nA = '1'\n[mcp_servers.off]\ncommand = 'x'\nenabled = false\n" +
			"[mcp_servers.b]\nurl = 'http://b'\nbearer_token_env_var = 'KEY'\nhttp_headers = {A = '1'}\n" +
			"env_http_headers = {B = 'KEY', C = 'NEVER_SET_4711'}\n[projects.'/a']\ntrust_level = 'trusted'\n",
		`a: sh ["-c" "echo ${f}" "8"] env map[A:1] only [r] not [w]` +
			"\nb: http://b headers map[A:1 Authorization:Bearer k 1 B:k 1]",
	}, {
		"zed/settings.json", `// Zed
			{"theme": "x", "context_servers": {"new": {"source": "custom", "command": "x", "args": ["a"]},
			"old": {"command": {"path": "y", "args": ["b"], "env": {"A": "1"}}, "settings": {}},
			"web": {"url": "http://w"}, "ext": {"source": "extension", "settings": {}},},}`,
		`new: x ["a"]` + "\n" + `old: y ["b"] env map[A:1]` + "\nweb: http://w\n" +
			`ext:  problem a Zed extension starts it; give it a "command" or a "url"`,
	}, {
		"mcp.json", `{"mcpServers": {"line": {"command": "npx -y some-server --flag 'a b' ${KEY}", "args": ["last"]},
			"path": {"command": "ROOT/my server"}, "quoted": {"command": "\"ROOT/my server\" -v"},
			"missing": {"command": "/no/such app/x"},
			"web": {"url": "http://w", "auth": {"CLIENT_ID": "c", "CLIENT_SECRET": "${env:KEY}"}}}}`,
		`line: npx ["-y" "some-server" "--flag" "a b" "k 1" "last"]` + "\npath: ROOT/my server\n" +
			`quoted: ROOT/my server ["-v"]` + "\nmissing: /no/such app/x\nweb: http://w oauth {c k 1  []}",
	}, {
		"mcp.json", `{"mcpServers": {"own": {"command": "x", "args": ["${KEY}", "${env:KEY}"], "env": {"KEY": "own"}},
			"remote": {"command": "npx", "args": ["mcp-remote", "${U}", "--header", "A:${T}", "--header", "B:${KEY}"],
				"env": {"T": "t", "U": "u"}},
			"bare": {"command": "x", "args": ["$KEY"], "env": {"A": "$KEY", "B": "pa$KEY", "C": "$NEVER_SET_4711"}}}}`,
		`own: x ["own" "k 1"] env map[KEY:own]` + "\n" +
			`remote: npx ["mcp-remote" "u" "--header" "A:${T}" "--header" "B:k 1"] env map[T:t U:u]` + "\n" +
			`bare: x ["$KEY"] env map[A:k 1 B:pa$KEY C:$NEVER_SET_4711]`,
	}, {
		"claude_desktop_config.json",
		`{"mcpServers": {"a": {"command": "sh", "args": ["for f in *; do ${f}; done"]}}}`,
		`a: sh ["for f in *; do ${f}; done"]`,
	}, {
		".vscode/mcp.json", `{"inputs": [{"id": "api-key"}, {"id": "port", "default": "80"}], "servers": {
			"a": {"command": "x", "args": ["${input:api-key}", "${input:port}"]},
			"b": {"type": "http", "url": "unix:///s.sock#/mcp", "command": "left over"}}}`,
		`a: x ["typed" "80"] in ROOT` + "\nb: unix:///s.sock#/mcp",
	}, {
		"config.toml", "model = 'm'", "",
	}, {
		"settings.json", `{"theme": "x"}`, "",
	}} {
		if got := summarize(t, c.name, c.text); got != c.want {
			t.Errorf("%s:\n%s\nwant:\n%s", c.name, got, c.want)
		}
	}
}

func TestABrokenTOMLFileNamesTheLineAndNoValue(t *testing.T) {
	for _, text := range []string{"[mcp_servers.a]\nkey = SECRET", "[mcp_servers.a]\n[mcp_servers.a]"} {
		if got := summarize(
			t,
			"config.toml",
			text,
		); !strings.Contains(got, "line 2") ||
			strings.Contains(got, "SECRET") {
			t.Error(got)
		}
	}
}

func TestMergingLosesNoServerAndRenamesNoEarlierOne(t *testing.T) {
	server := rapid.Custom(func(t *rapid.T) Server {
		pick := func(values ...string) string { return rapid.SampledFrom(values).Draw(t, "value") }
		return Server{Name: pick("a", "b", "a-2", "a-x"), Command: pick("1", "2", "3"), Dir: pick("", "/x", "/")}
	})
	rapid.Check(t, func(t *rapid.T) {
		all := rapid.SliceOf(server).Draw(t, "servers")
		merged := Merge(all)
		byName := map[string]Server{}
		for _, s := range merged {
			byName[s.Name] = s
		}
		seen := map[string]bool{}
		distinct := map[string]bool{}
		for _, s := range all {
			if !seen[s.Name] && !byName[s.Name].Equal(s) {
				t.Fatalf("the first %s is now %+v", s.Name, byName[s.Name])
			}
			seen[s.Name] = true
			distinct[fmt.Sprint(s)] = true
		}
		if len(byName) != len(merged) || len(merged) != len(distinct) {
			t.Fatalf("%d servers became %d, with %d names", len(distinct), len(merged), len(byName))
		}
	})
}

func TestSpaceAroundAURLIsIgnored(t *testing.T) {
	path := filepath.Join(t.TempDir(), "mcp.json")
	if err := os.WriteFile(path, []byte(`{"servers":{"a":{"url":" https://a.example/mcp \n"}}}`), 0o600); err != nil {
		t.Fatal(err)
	}
	if servers, err := Load(path); err != nil || servers[0].URL != "https://a.example/mcp" {
		t.Error(servers, err)
	}
}
