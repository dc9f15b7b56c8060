package servers

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// entryOf writes a server as an entry of a config file. more is further members.
func entryOf(server mcpconfig.Server, more string) string {
	if server.URL != "" {
		return fmt.Sprintf(`%q:{"url":%q,%s}`, server.Name, server.URL, more)
	}
	return fmt.Sprintf(`%q:{"command":%q,"env":%s,%s}`, server.Name, server.Command, must.Encode(server.Env), more)
}

func loadConfig(t *testing.T, text string) []mcpconfig.Server {
	path := filepath.Join(t.TempDir(), "mcp.json")
	must.Do(os.WriteFile(path, []byte(text), 0o600))
	return must.Get(mcpconfig.Load(path))
}

func TestToolsThatAConfigWithholdsAreNeitherListedNorCalled(t *testing.T) {
	t.Parallel()
	entry := func(name, more string) string {
		return entryOf(mock.LegacyServer(name, mock.Definition(name+"_read"), mock.Definition(name+"_wipe")), more)
	}
	servers := loadConfig(t, `{"mcp":{"excluded":["d"]},"mcpServers":{`+strings.Join([]string{
		entry("a", `"excludeTools":["a_wipe"]`), entry("b", `"includeTools":["b_read"]`),
		entry("c", `"disabledTools":["c_wipe"]`), entry("d", `"type":"stdio"`), entry("e", `"sandboxEnabled":true`),
	}, ",")+`}}`)
	b := testbed.NewBroker(t)
	b.NewNode("n", testbed.WithServers(servers...))
	b.AwaitTools("agentdock_context a_read b_read c_read")
	for _, name := range []string{"a", "b", "c"} {
		own := b.AtServer("n", name)
		wipe := name + "_wipe"
		check.Equal(t, "on its own endpoint", own.ToolNames(), name+"_read")
		check.Contains(t, own.Call(name+"_read", "{}").Text(t), name+"_read")
		check.Equal(t, "a call there", own.Call(wipe, "{}").Succeeded(), false)
		check.Equal(t, "a call on /mcp", b.Call(wipe, `{"node_id":"n"}`).Succeeded(), false)
		check.Lacks(t, b.Call("fleet_call", `{"nodes":"n","tool":"`+wipe+`"}`).Body, `\"arguments\"`)
	}
	check.Eventually(t, "the reason", func() bool {
		return strings.Contains(must.Encode(b.NodeInfo("n").Servers), "sandbox")
	})
}

// While a server starts, the broker still has the list from before the config changed.
func TestTheNodeItselfRefusesAWithheldTool(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	server := mock.LegacyServer("s", mock.Definition("wipe"))
	n := b.NewNode("n", testbed.WithServers(server))
	b.AwaitTools("agentdock_context wipe")
	server.Env[mock.RoleVariable] = "broken"
	n.Restart(testbed.WithServers(loadConfig(t, `{"servers":{`+entryOf(server, `"excludeTools":["wipe"]`)+`}}`)...))
	check.Contains(t, b.Call("wipe", `{"node_id":"n"}`).Body, "UNKNOWN_TOOL")
}

func TestAnEnvFilesValuesReachTheServerLiterally(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	envFile := filepath.Join(t.TempDir(), ".env")
	const lines = "KEY=pa$word\nDIR=C:\\new\nLINK=${KEY}$HOME\n"
	must.Do(os.WriteFile(envFile, []byte(lines), 0o600))
	entry := entryOf(mock.LegacyServer("s", mock.Definition("t")), `"envFile":`+must.Encode(envFile))
	b.NewNode("n", testbed.WithServers(loadConfig(t, `{"servers":{`+entry+`}}`)...))
	b.AwaitTools("agentdock_context t")
	check.Contains(t, b.Call("t", `{"node_id":"n","do":"env"}`).Text(t), strings.Fields(lines)...)
}
