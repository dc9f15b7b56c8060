package e2e

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

func TestDemoPrintsACurlLineThatWorks(t *testing.T) {
	t.Parallel()
	m := newMachine(t)
	demo := m.start("nexusd demo --listen 127.0.0.1:0")
	dataDir := demo.find(t, `--data-dir (\S+)\n`)
	curl := demo.find(t, `(curl .*)`)
	contains(t, demo.output.String(), "MCP URL  http://127.0.0.1:", `"mcpServers"`, "Token    nxm_")
	contains(t, m.sh(curl), "Hello from the other end of the tunnel.")
	link := decode[published](string(decode[outcome](m.sh(strings.Replace(curl, "read_file", "file_publish", 1))).
		Result.StructuredContent)).URL
	equal(t, "download", m.sh("curl -sO "+link+" && cat hello.txt"), "Hello from the other end of the tunnel.\n")
	contains(t, m.sh("nexusd node list --data-dir "+dataDir), "demo", "online")
	enter := "curl -sL -b no-cookies-yet '" + demo.find(t, `Console  (\S+)`) + "'"
	contains(t, m.sh(enter), "<h1>Overview</h1>", "1 of 1")
	contains(t, m.sh(enter), "unknown or used")

	equal(t, "exit status", demo.end(syscall.SIGINT), 0)
	_, err := os.Stat(filepath.Dir(dataDir))
	equal(t, "its folder is gone", os.IsNotExist(err), true)
}

func TestANewUsersFirstHour(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "NEXUS_SELF_SIGNED=true\r", "AGENTLINK_SHARE=files")
	contains(t, m.refused("nexusd node list"), "no broker is running")
	contains(t, m.refused("agentlink run"), "not paired", "nexusd pair")
	broker, address := m.serve("--listen 127.0.0.1:0")
	equal(t, "an empty list", m.sh("nexusd node list --json"), "[]\n")
	contains(t, m.sh("nexusd pair --json"), `"code"`, `"endpoint"`, `"expires_at"`, `"command"`, `"ca_pin"`)
	m.pair("laptop")
	contains(t, m.refused("agentlink status"), "offline", "agentlink run")

	data := randomBytes(1 << 20)
	m.sh("mkdir files")
	must(os.WriteFile(filepath.Join(m.stateDir, "..", "files", "a.bin"), data, 0o600))
	config := "\ufeff// mine\r\n{\"servers\": {\"fixture\": {\"command\": \"sh\", \"args\": [\"-c\", " +
		encode(serverCommand()) + ",],},},}\r\n"
	must(os.WriteFile(filepath.Join(m.stateDir, "..", "files", "mcp.json"), []byte(config), 0o600))
	node := m.start("agentlink run --mcp-config files/mcp.json")
	m.awaitOnline()
	contains(t, m.sh("agentlink status --json"), `"online": true`)
	contains(t, m.sh("nexusd node list --json"), `"id": "node_`, `"name": "laptop"`, `"enabled": true`,
		`"transport": "tcp"`)
	equal(t, "a warning for root only", strings.Contains(node.output.String(), "running as root"), os.Geteuid() == 0)
	m.client(address, m.newToken("all")).
		awaitNames(besideBundled("agentdock_context count file_publish grow hang hangs list_dir read_file whoami"))

	contains(t, m.sh(`echo '{"node_id":"laptop"}' | nexusd call list_dir -`), `"name": "a.bin"`)
	contains(t, m.refused(`nexusd call read_file '{"node_id":"laptop","path":"mcp.json"}'`), "private to agentlink")
	contains(t, m.refused(`nexusd call read_file '{node_id:laptop}'`), "must be a JSON object")
	link := decode[published](m.sh(`nexusd call file_publish '{"node_id":"laptop","path":"a.bin"}'`)).URL
	m.sh(fmt.Sprintf(
		`head -c 300001 files/a.bin > a.bin && curl -sSf --cacert "$NEXUS_DATA_DIR/tls/ca.pem" -C - -O %s && cmp a.bin files/a.bin`, link))

	m.sh("nexusd node rename laptop desk && nexusd node tag desk home")
	reader := m.client(address,
		m.newToken("reader --node tag:home --tool 'read_*' --tool count --read-only --expires 30d"))
	equal(t, "scope", reader.names(), "agentdock_context read_file")
	contains(t, m.sh("nexusd token list"), "reader", "tag:home", "read_*,count (read-only)")
	m.sh("nexusd token revoke reader && nexusd node disable desk")
	contains(t, m.refused("agentlink status"), "disabled")
	m.sh("nexusd node enable desk")
	m.awaitOnline()
	contains(t, m.sh("nexusd audit"), "token.revoke", "rename to desk", "file_publish", "download")

	equal(t, "agentlink's exit status", node.end(syscall.SIGTERM), 0)
	contains(t, m.sh("nexusd node remove desk && nexusd node list"), "Removed", "No node is paired")
	equal(t, "nexusd's exit status", broker.end(syscall.SIGTERM), 0)
	for line := range strings.Lines(broker.output.String() + node.output.String()) {
		equal(t, "off a terminal the log is JSON: "+line, json.Valid([]byte(line)), true)
	}
}

func TestTokensAndPairingsSurviveSIGKILL(t *testing.T) {
	t.Parallel()
	m := newMachine(t)
	flags := fmt.Sprint("--self-signed --listen 127.0.0.1:", freePort())
	broker, address := m.serve(flags)
	spent := decode[struct{ Command string }](m.sh("nexusd pair --json")).Command
	m.sh(spent + " --name n")
	node := m.start("agentlink run -- " + serverCommand())
	kept, revoked := m.client(address, m.newToken("kept")), m.client(address, m.newToken("revoked"))
	kept.awaitNames(besideBundled(sdkTools))
	unspent := decode[struct{ Command string }](m.sh("nexusd pair --json")).Command
	m.sh("nexusd token revoke revoked")

	broker.end(syscall.SIGKILL)
	m.serve(flags)
	kept.awaitNames(besideBundled(sdkTools))
	m.awaitOnline()
	kept.call("whoami", `{"node_id":"n"}`).text(t)
	equal(t, "revoked", revoked.call("whoami", `{"node_id":"n"}`).status, 401)
	contains(t, m.refused(spent), "PAIRING_CODE_INVALID")
	m.sh(unspent + " --state-dir second")

	hanging := kept.callAsync("hang", `{"node_id":"n"}`)
	eventually(t, "the call to start", func() bool { return kept.call("hangs", `{"node_id":"n"}`).text(t) == "1 0" })
	node.end(syscall.SIGKILL)
	m.start("agentlink run -- " + serverCommand())
	receive(t, hanging).fails(t, "OUTCOME_UNKNOWN", "restarted")
	equal(t, "it was not run again", kept.call("hangs", `{"node_id":"n"}`).text(t), "0 0")
}

func TestSIGTERMDrains(t *testing.T) {
	t.Parallel()
	m, g := newMachine(t), newGate()
	broker, address := m.serve("--self-signed --listen 127.0.0.1:0")
	w := &world{client: m.client(address, m.newToken("all"))}
	w.config.DataDir = m.dataDir
	w.newNode("n", serving(g.tool()))
	called := w.startWait(g)

	must(broker.Signal(syscall.SIGTERM))
	eventually(t, "the listener to close", func() bool {
		conn, err := net.Dial("tcp", address)
		return err != nil || conn.Close() != nil
	})
	g.release()
	receive(t, called).text(t)
	equal(t, "exit status", broker.wait(), 0)
	m.serve("--listen 127.0.0.1:0")
	contains(t, m.sh("nexusd audit --tool wait"), " ok ")
}

func TestMistakesGetAClearMessage(t *testing.T) {
	t.Parallel()
	m := newMachine(t)
	_, address := m.serve("--listen 127.0.0.1:0")
	m.pair("n")
	m.sh(`printf '{"mcpServers": {\n"a": }}' > broken.json`)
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
		contains(t, script+": "+m.refused(script), want)
	}
	equal(t, "socket's mode", value(os.Stat(filepath.Join(m.dataDir, "run", "nexusd.sock"))).Mode().Perm(), 0o600)
	equal(t, "data directory's mode", value(os.Stat(m.dataDir)).Mode().Perm(), 0o700)

	node := m.start("agentlink run")
	m.awaitOnline()
	contains(t, node.output.String(), "nothing is exposed")
	contains(t, m.sh("nexusd call agentdock_context"), `"capabilities": []`)
}
