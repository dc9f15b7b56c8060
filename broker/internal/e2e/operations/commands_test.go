package operations

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestDemoPrintsACurlLineThatWorks(t *testing.T) {
	t.Parallel()
	m := testbed.NewMachine(t)
	demo := m.Start("nexusd demo --listen 127.0.0.1:0")
	dataDir := demo.Find(t, `--data-dir (\S+)\n`)
	curl := demo.Find(t, `(curl .*)`)
	check.Contains(t, demo.Output.String(), "MCP URL  http://127.0.0.1:", `"mcpServers"`, "Token    nxm_")
	check.Contains(t, m.Sh(curl), "Hello from the other end of the tunnel.")
	link := must.Decode[testbed.PublishedFile](string(must.Decode[testbed.CallResult](
		m.Sh(strings.Replace(curl, "read_file", "file_publish", 1))).Result.StructuredContent)).URL
	check.Equal(t, "download", m.Sh("curl -sO "+link+" && cat hello.txt"), "Hello from the other end of the tunnel.\n")
	check.Contains(t, m.Sh("nexusd node list --data-dir "+dataDir), "demo", "online")
	enter := "curl -sL -b no-cookies-yet '" + demo.Find(t, `Console  (\S+)`) + "'"
	check.Contains(t, m.Sh(enter), "<h1>Overview</h1>", "1 of 1")
	check.Contains(t, m.Sh(enter), "unknown or used")

	check.Equal(t, "exit status", demo.Stop(syscall.SIGINT), 0)
	_, err := os.Stat(filepath.Dir(dataDir))
	check.Equal(t, "its folder is gone", os.IsNotExist(err), true)
}

func TestANewUsersFirstHour(t *testing.T) {
	t.Parallel()
	m := testbed.NewMachine(t, "NEXUS_SELF_SIGNED=true\r", "AGENTLINK_SHARE=files")
	check.Contains(t, m.ShFails("nexusd node list"), "no broker is running")
	check.Contains(t, m.ShFails("agentlink run"), "not paired", "nexusd pair")
	broker, address := m.Serve("--listen 127.0.0.1:0")
	check.Equal(t, "an empty list", m.Sh("nexusd node list --json"), "[]\n")
	check.Contains(t, m.Sh("nexusd pair --json"), `"code"`, `"endpoint"`, `"expires_at"`, `"command"`, `"ca_pin"`)
	m.Pair("laptop")
	check.Contains(t, m.ShFails("agentlink status"), "offline", "agentlink run")

	data := testbed.RandomBytes(1 << 20)
	m.Sh("mkdir files")
	m.WriteFile("files/a.bin", string(data))
	config := "\ufeff// mine\r\n{\"servers\": {\"fixture\": {\"command\": \"sh\", \"args\": [\"-c\", " +
		must.Encode(mock.ServerCommand()) + ",],},},}\r\n"
	m.WriteFile("files/mcp.json", config)
	node := m.Start("agentlink run --mcp-config files/mcp.json")
	m.AwaitOnline()
	check.Contains(t, m.Sh("agentlink status --json"), `"online": true`)
	check.Contains(t, m.Sh("nexusd node list --json"), `"id": "node_`, `"name": "laptop"`, `"enabled": true`,
		`"transport": "tcp"`)
	check.Equal(t, "a warning for root only",
		strings.Contains(node.Output.String(), "running as root"), os.Geteuid() == 0)
	m.NewClient(address, m.NewToken("all")).AwaitTools(
		testbed.WithBundledTools(
			"agentdock_context count file_find file_publish grow hang hangs list_dir read_file whoami"))

	check.Contains(t, m.Sh(`echo '{"node_id":"laptop"}' | nexusd call list_dir -`), `"name": "a.bin"`)
	check.Contains(t, m.ShFails(`nexusd call read_file '{"node_id":"laptop","path":"mcp.json"}'`),
		"private to agentlink")
	check.Contains(t, m.ShFails(`nexusd call read_file '{node_id:laptop}'`), "must be a JSON object")
	link := must.Decode[testbed.PublishedFile](
		m.Sh(`nexusd call file_publish '{"node_id":"laptop","path":"a.bin"}'`)).URL
	m.Sh(fmt.Sprintf(`head -c 300001 files/a.bin > a.bin && `+
		`curl -sSf --cacert "$NEXUS_DATA_DIR/tls/ca.pem" -C - -O %s && cmp a.bin files/a.bin`, link))

	m.Sh("nexusd node rename laptop desk && nexusd node tag desk home")
	reader := m.NewClient(address,
		m.NewToken("reader --node tag:home --tool 'read_*' --tool count --read-only --expires 30d"))
	check.Equal(t, "scope", reader.ToolNames(), "agentdock_context read_file")
	check.Contains(t, m.Sh("nexusd token list"), "reader", "tag:home", "read_*,count (read-only)")
	m.Sh("nexusd token revoke reader && nexusd node disable desk")
	check.Contains(t, m.ShFails("agentlink status"), "disabled")
	m.Sh("nexusd node enable desk")
	m.AwaitOnline()
	check.Contains(t, m.Sh("nexusd audit"), "token.revoke", "rename to desk", "file_publish", "download")

	check.Equal(t, "agentlink's exit status", node.Stop(syscall.SIGTERM), 0)
	check.Contains(t, m.Sh("nexusd node remove desk && nexusd node list"), "Removed", "No node is paired")
	check.Equal(t, "nexusd's exit status", broker.Stop(syscall.SIGTERM), 0)
	for line := range strings.Lines(broker.Output.String() + node.Output.String()) {
		check.Equal(t, "off a terminal the log is JSON: "+line, json.Valid([]byte(line)), true)
	}
}

func TestTokensAndPairingsSurviveSIGKILL(t *testing.T) {
	t.Parallel()
	m := testbed.NewMachine(t)
	flags := fmt.Sprint("--self-signed --listen 127.0.0.1:", testbed.FreePort())
	broker, address := m.Serve(flags)
	spent := must.Decode[struct{ Command string }](m.Sh("nexusd pair --json")).Command
	m.Sh(spent + " --name n")
	node := m.Start("agentlink run -- " + mock.ServerCommand())
	kept := m.NewClient(address, m.NewToken("kept"))
	revoked := m.NewClient(address, m.NewToken("revoked"))
	kept.AwaitTools(testbed.WithBundledTools(mock.SDKTools))
	unspent := must.Decode[struct{ Command string }](m.Sh("nexusd pair --json")).Command
	m.Sh("nexusd token revoke revoked")

	broker.Stop(syscall.SIGKILL)
	m.Serve(flags)
	kept.AwaitTools(testbed.WithBundledTools(mock.SDKTools))
	m.AwaitOnline()
	kept.Call("whoami", `{"node_id":"n"}`).Text(t)
	check.Equal(t, "revoked", revoked.Call("whoami", `{"node_id":"n"}`).Status, 401)
	check.Contains(t, m.ShFails(spent), "PAIRING_CODE_INVALID")
	m.Sh(unspent + " --state-dir second")

	hanging := kept.CallAsync("hang", `{"node_id":"n"}`)
	check.Eventually(t,
		"the call to start", func() bool { return kept.Call("hangs", `{"node_id":"n"}`).Text(t) == "1 0" })
	node.Stop(syscall.SIGKILL)
	m.Start("agentlink run -- " + mock.ServerCommand())
	check.Receive(t, hanging).Fails(t, "OUTCOME_UNKNOWN", "restarted")
	check.Equal(t, "it was not run again", kept.Call("hangs", `{"node_id":"n"}`).Text(t), "0 0")
}

func TestSIGTERMDrains(t *testing.T) {
	t.Parallel()
	m := testbed.NewMachine(t)
	g := mock.NewGate()
	broker, address := m.Serve("--self-signed --listen 127.0.0.1:0")
	b := &testbed.Broker{Client: m.NewClient(address, m.NewToken("all"))}
	b.Config.DataDir = m.DataDir
	b.NewNode("n", testbed.WithTools(g.Tool()))
	called := b.StartGatedCall(g)

	must.Do(broker.Signal(syscall.SIGTERM))
	check.Eventually(t, "the listener to close", func() bool {
		conn, err := net.Dial("tcp", address)
		return err != nil || conn.Close() != nil
	})
	g.Release()
	check.Receive(t, called).Text(t)
	check.Equal(t, "exit status", broker.ExitStatus(), 0)
	m.Serve("--listen 127.0.0.1:0")
	check.Contains(t, m.Sh("nexusd audit --tool wait"), " ok ")
}

func TestMistakesGetAClearMessage(t *testing.T) {
	t.Parallel()
	m := testbed.NewMachine(t)
	_, address := m.Serve("--listen 127.0.0.1:0")
	m.Pair("n")
	m.Sh(`printf '{"mcpServers": {\n"a": }}' > broken.json`)
	for script, want := range map[string]string{
		"nexusd serve --listen 127.0.0.1:0":                 "another nexusd is already running on",
		"nexusd serve --data-dir other --listen " + address: "another program is listening",
		"nexusd serve --listen 0.0.0.0:0":                   "--self-signed",
		"nexusd serve --public-url https://a.example/nexus": "no path",
		"nexusd serve --max-node-calls 0":                   "--max-node-calls is 0",
		"nexusd serve --max-request-size lots":              "such as 16MiB",
		"env NEXUS_SELF_SIGNED=perhaps nexusd serve":        "NEXUS_SELF_SIGNED",
		"nexusd serve --data-dir ''":                        "--data-dir is needed",
		"nexusd node renam a b":                             "unknown command",
		"nexusd node rename n":                              "usage: nexusd node rename NODE NAME",
		"nexusd node disable nobody":                        "No node has",
		"nexusd token create t --node ''":                   "--node is empty",
		"nexusd token create t --expires ''":                "--expires is empty",
		"nexusd token create t --expires soon":              "such as 90m",
		"nexusd token create t --expires 0s":                "not in the future",
		"nexusd call nothing":                               "no tool named",
		"agentlink pair":                                    "--endpoint and --code are needed",
		"agentlink run Documents":                           "after --share",
		"agentlink run --share missing":                     "cannot share missing: no such file",
		"agentlink run --share \"$AGENTLINK_STATE_DIR\"":    "private to agentlink",
		"agentlink run --mcp-config broken.json":            "line 2",
		"agentlink run --transport pigeon":                  "choose tcp or quic",
	} {
		check.Contains(t, script+": "+m.ShFails(script), want)
	}
	check.Equal(t, "socket's mode",
		must.Get(os.Stat(filepath.Join(m.DataDir, "run", "nexusd.sock"))).Mode().Perm(), 0o600)
	check.Equal(t, "data directory's mode", must.Get(os.Stat(m.DataDir)).Mode().Perm(), 0o700)

	node := m.Start("agentlink run")
	m.AwaitOnline()
	check.Contains(t, node.Output.String(), "nothing is exposed")
	check.Contains(t, m.Sh("nexusd call agentdock_context"), `"capabilities": []`)
}
