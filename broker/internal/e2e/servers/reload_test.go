package servers

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/gofrs/flock"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func toolEntry(name, more string) string {
	return entryOf(mock.LegacyServer(name, mock.Definition(name)), `"type":"stdio"`+more)
}

func configOf(entries ...string) string { return `{"mcpServers":{` + strings.Join(entries, ",") + `}}` }

// save replaces a file, as most editors do.
func save(path, text string) {
	must.Do(os.WriteFile(path+".new", []byte(text), 0o600))
	must.Do(os.Rename(path+".new", path))
}

func TestASaveChangesOnlyTheServersThatItTouches(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	first, second := filepath.Join(dir, "first.json"), filepath.Join(dir, "second.json")
	slow := entryOf(mock.StdioServer("slow", "sdk"), `"type":"stdio"`)
	save(first, configOf(slow, toolEntry("a", ""), toolEntry("b", "")))
	save(second, configOf(toolEntry("a", ""))) // the same server, known to two editors
	b := testbed.NewBroker(t)
	n := b.NewNode("n", agentlink.Config{ConfigFiles: []string{first, second}, Shares: []string{dir}})
	awaitTools := func(names string) {
		t.Helper()
		b.AwaitTools("agentdock_context " + names +
			" count file_find file_publish grow hang hangs list_dir read_file whoami")
	}
	awaitTools("a b")
	pid := func(tool string) string { return b.Call(tool, `{"node_id":"n","do":"pid"}`).Text(t) }
	pidOfA, pidOfB := pid("a"), pid("b")
	other := b.NamedToken("other")
	running := other.CallAsync("hang", `{"node_id":"n"}`)
	b.AwaitHangs(1, 0)

	keys := filepath.Join(dir, "keys.env")
	save(keys, "KEY=one")
	changed := toolEntry("b", `,"envFile":"keys.env"`)
	save(first, configOf(slow, changed, toolEntry("c", "")))
	awaitTools("a b c")
	check.Equal(t, "a, which the second file still has", pid("a"), pidOfA)
	check.Equal(t, "b is new", pid("b") != pidOfB, true)
	for _, private := range []string{"first.json", "second.json", "keys.env"} {
		other.Call("read_file", `{"node_id":"n","path":"`+private+`"}`).Fails(t, "private")
	}
	save(keys, "KEY=another")
	check.Eventually(t, "the new key", func() bool {
		return strings.Contains(b.Call("b", `{"node_id":"n","do":"env"}`).Body, "KEY=another")
	})

	pidOfB = pid("b")
	for text, cause := range map[string]string{
		`{"mcpServers": {`: "line 2", "": "is empty", `{"mcpServer": {}}`: `no "mcpServers"`,
		configOf(slow, toolEntry("b", `,"args":"-y"`), toolEntry("c", "")): "cannot be a JSON string",
		configOf(toolEntry("agentlink", "")):                               "empty or taken",
	} {
		must.Do(os.WriteFile(first, []byte(text), 0o600))
		check.Eventually(t, cause, func() bool { return strings.Contains(b.NodeInfo("n").Warning, cause) })
		check.Contains(t, b.ManageNode("GET mcp", nil), "The last good configuration stays in use")
		check.Equal(t, "b after a broken save", pid("b"), pidOfB)
	}
	n.Log.Await(t, "keeping the last good configuration")

	save(first, configOf(slow, changed))
	awaitTools("a b")
	check.Eventually(t, "no warning", func() bool { return b.NodeInfo("n").Warning == "" })
	b.AwaitHangs(1, 0)
	save(first, configOf())
	check.Receive(t, running).Fails(t, "OUTCOME_UNKNOWN", "stopped or restarted")
}

func TestAServerWithARegistrysNameCanBeManaged(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.Pair("n")
	d.WriteFile("a.json", configOf(`"io.github.a/b":{"command":"sh","args":["-c","echo no luck >&2"]}`))
	d.Start("agentlink run --mcp-config a.json")
	d.AwaitOnline()
	check.Eventually(t, "its log", func() bool {
		return strings.Contains(d.Sh("nexusd mcp logs n io.github.a/b"), "no luck")
	})
	for command, want := range map[string]string{"inspect": "restarts:", "disable": "github.a/b"} {
		check.Contains(t, d.Sh("nexusd mcp "+command+" n io.github.a/b"), want)
	}
}

func TestSIGHUPReadsTheFilesAgain(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.Pair("n")
	d.WriteFile("a.json", configOf(toolEntry("a", "")))
	d.WriteFile("config.toml", "[mcp_servers.codex]\ncommand = 'sh'\nargs = ['-c', 'echo no luck >&2; exit 4']")
	node := d.Start("agentlink run --mcp-config a.json --mcp-config '~/config.toml'")
	d.AwaitTools(testbed.WithBundledTools("agentdock_context a"))
	check.Contains(t, d.Sh("nexusd mcp list n"), "RESTARTS", "exit status 4")
	check.Contains(t, d.Sh("nexusd mcp logs n codex"), "no luck\n")
	check.Contains(t, d.Sh("nexusd mcp inspect n codex"), "exit status:", "restarts:")

	// Neither the size nor the time of the file shows this change.
	path := filepath.Join(d.Home(), "a.json")
	saved := must.Get(os.Stat(path)).ModTime()
	must.Do(os.WriteFile(path+".new", []byte(configOf(toolEntry("b", ""))), 0o600))
	must.Do(os.Chtimes(path+".new", saved, saved))
	must.Do(os.Rename(path+".new", path))
	must.Do(node.Signal(syscall.SIGHUP))
	d.AwaitTools(testbed.WithBundledTools("agentdock_context b"))
	check.Lacks(t, node.Output.String(), "no luck")
	check.Equal(t, "the exit status", node.Stop(syscall.SIGTERM), 0)
}

func TestNoServerOutlivesAgentlink(t *testing.T) {
	t.Parallel()
	m := testbed.NewMachine(t)
	m.Serve("--listen 127.0.0.1:0")
	m.Pair("n")
	// Each ignores SIGTERM and the end of its input, and holds a lock.
	m.WriteFile("stubborn", "trap '' TERM HUP; exec flock \"$1\" sh -c 'touch \"$0.held\"; sleep 120' \"$1\"")
	wrappers := map[string]string{"wrapped": "sh stubborn wrapped; :", "detached": "setsid -w sh stubborn detached; :"}
	var entries []string
	for name, script := range wrappers {
		entries = append(entries, fmt.Sprintf(`%q:{"command":"sh","args":["-c",%q]}`, name, script))
	}
	m.WriteFile("mcp.json", configOf(entries...))
	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGQUIT, syscall.SIGTERM} {
		node := m.Start("agentlink run --mcp-config mcp.json")
		for name := range wrappers {
			check.Eventually(t, name+" to start", func() bool {
				return os.Remove(filepath.Join(m.Home(), name+".held")) == nil
			})
		}
		node.Stop(signal)
		for name := range wrappers {
			lock := flock.New(filepath.Join(m.Home(), name))
			check.Eventually(t, fmt.Sprint(name, " to end after ", signal), func() bool {
				return must.Get(lock.TryLock())
			})
			must.Do(lock.Unlock())
		}
	}
}
