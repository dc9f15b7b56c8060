package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
)

// entryOf writes a server as an entry of a config file. more is further members.
func entryOf(server mcpconfig.Server, more string) string {
	if server.URL != "" {
		return fmt.Sprintf(`%q:{"url":%q,%s}`, server.Name, server.URL, more)
	}
	return fmt.Sprintf(`%q:{"command":%q,"env":%s,%s}`, server.Name, server.Command, encode(server.Env), more)
}

func loadConfig(t *testing.T, text string) []mcpconfig.Server {
	path := filepath.Join(t.TempDir(), "mcp.json")
	must(os.WriteFile(path, []byte(text), 0o600))
	return value(mcpconfig.Load(path))
}

func TestToolsThatAConfigWithholdsAreNeitherListedNorCalled(t *testing.T) {
	t.Parallel()
	entry := func(name, more string) string {
		return entryOf(legacy(name, definition(name+"_read"), definition(name+"_wipe")), more)
	}
	servers := loadConfig(t, `{"mcp":{"excluded":["d"]},"mcpServers":{`+strings.Join([]string{
		entry("a", `"excludeTools":["a_wipe"]`), entry("b", `"includeTools":["b_read"]`),
		entry("c", `"disabledTools":["c_wipe"]`), entry("d", `"type":"stdio"`), entry("e", `"sandboxEnabled":true`),
	}, ",")+`}}`)
	w := newWorld(t)
	w.newNode("n", attaching(servers...))
	w.awaitNames("agentdock_context a_read b_read c_read")
	for _, name := range []string{"a", "b", "c"} {
		own, wipe := w.at("n", name), name+"_wipe"
		equal(t, "on its own endpoint", own.names(), name+"_read")
		contains(t, own.call(name+"_read", "{}").text(t), name+"_read")
		equal(t, "a call there", own.call(wipe, "{}").succeeded(), false)
		equal(t, "a call on /mcp", w.call(wipe, `{"node_id":"n"}`).succeeded(), false)
		lacks(t, w.call("fleet_call", `{"nodes":"n","tool":"`+wipe+`"}`).body, `\"arguments\"`)
	}
	eventually(t, "the reason", func() bool { return strings.Contains(encode(w.info("n").Servers), "sandbox") })
}

// While a server starts, the broker still has the list from before the config changed.
func TestTheNodeItselfRefusesAWithheldTool(t *testing.T) {
	t.Parallel()
	w, server := newWorld(t), legacy("s", definition("wipe"))
	n := w.newNode("n", attaching(server))
	w.awaitNames("agentdock_context wipe")
	server.Env[roleVariable] = "broken"
	n.restartWith(attaching(loadConfig(t, `{"servers":{`+entryOf(server, `"excludeTools":["wipe"]`)+`}}`)...))
	contains(t, w.call("wipe", `{"node_id":"n"}`).body, "UNKNOWN_TOOL")
}

func TestAnEnvFilesValuesReachTheServerLiterally(t *testing.T) {
	t.Parallel()
	w, envFile := newWorld(t), filepath.Join(t.TempDir(), ".env")
	const lines = "KEY=pa$word\nDIR=C:\\new\nLINK=${KEY}$HOME\n"
	must(os.WriteFile(envFile, []byte(lines), 0o600))
	entry := entryOf(legacy("s", definition("t")), `"envFile":`+encode(envFile))
	w.newNode("n", attaching(loadConfig(t, `{"servers":{`+entry+`}}`)...))
	w.awaitNames("agentdock_context t")
	contains(t, w.call("t", `{"node_id":"n","do":"env"}`).text(t), strings.Fields(lines)...)
}
