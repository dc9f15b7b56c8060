package operations

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// shortDir is one that any user can enter, and whose path is short enough for sockets.
func shortDir(t *testing.T) string {
	dir := must.Get(os.MkdirTemp("/tmp", "nx"))
	t.Cleanup(func() { must.Do(os.RemoveAll(dir)) })
	must.Do(os.Chmod(dir, 0o755))
	return dir
}

func TestABrokerNeedsOnlyItsDataDirectory(t *testing.T) {
	t.Parallel()
	m := testbed.NewMachine(t, "TMPDIR=/nonexistent")
	dir := shortDir(t)
	m.Env = append(m.Env, "NEXUS_DATA_DIR="+dir, "HOME=/nonexistent")
	check.Contains(t, m.ShFails("nexusd health"), "no broker is running")
	stale := filepath.Join(dir, "run", "plugins", "of-a-crash")
	must.Do(os.MkdirAll(stale, 0o700))
	server, _ := m.Serve("--self-signed --listen 127.0.0.1:0")
	check.Eventually(t, "the health check to pass", func() bool { return m.Command("nexusd health").Run() == nil })
	check.Contains(t, m.Sh(`nexusd call recall_search '{"query":"anything"}'`), "anything")
	check.Equal(t, "plugins have their sockets there",
		len(must.Get(filepath.Glob(dir+"/run/plugins/*/plugin*"))) > 0, true)
	check.Equal(t, "the folder is no link", must.Get(os.Lstat(dir+"/run/plugins")).IsDir(), true)
	check.Equal(t, "what a crash left", len(must.Get(filepath.Glob(stale))), 0)
	check.Equal(t, "exit status", server.Stop(syscall.SIGTERM), 0)
	check.Equal(t, "after the stop", len(must.Get(filepath.Glob(dir+"/run/*"))), 0)
}

// userHome is an ordinary user's home, with fakes of systemd's commands. Root plays nobody.
type userHome struct {
	*testbed.Machine
	home string
}

func newUserHome(t *testing.T) userHome {
	u := userHome{testbed.NewMachine(t), shortDir(t)}
	u.StateDir = filepath.Join(u.home, "state")
	u.Sh(`mkdir bin 'my 100% files' && echo hello > 'my 100% files/a.txt' && cp "$(command -v agentlink)" bin/ &&
		printf '#!/bin/sh\necho "$*" >> ~/calls\n' > bin/systemctl &&
		printf '#!/bin/sh\nexit 1\n' > bin/loginctl && chmod 755 bin/*`)
	u.Env = []string{"HOME=" + u.home, "PATH=" + u.home + "/bin:relative:/usr/bin:/bin"}
	if os.Geteuid() == 0 {
		check.Contains(t, u.ShFails("agentlink service install"), "root's rights", "--user")
		check.Contains(t, u.ShFails("env SUDO_USER=nobody agentlink service install"), "not paired", "as nobody")
		u.Sh("chown -R 65534:65534 .")
		u.Attributes = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
	}
	return u
}

func TestAUsersServiceDoesWhatRunWould(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("it installs a systemd unit")
	}
	t.Parallel()
	b := testbed.NewBroker(t, func(c *broker.Config) { c.SelfSigned = false })
	u := newUserHome(t)
	check.Contains(t, u.ShFails("agentlink service install"), "not paired")
	check.Contains(t, u.Sh(b.NewPairingCode().Command+" --name n"), "service install")
	for arguments, cause := range map[string]string{
		"--share missing": "cannot share", "--transport udp": "choose tcp or quic",
		"--mcp-config missing": "MCP config",
		"-- no-such-server":    "not found", "--user root": "needs sudo", "--keep-env UNSET=key": "export UNSET first",
		"stray": "unexpected argument",
	} {
		check.Contains(t, u.ShFails("agentlink service install "+arguments), cause)
	}
	u.Sh("test ! -e calls -a ! -e .config/systemd")

	u.Sh(`printf '#!/bin/sh\nprintf "[%%s]" "$PWD" "$KEY" "$KEPT" "$OTHER" "$@" > ~/seen.new; ` +
		`mv ~/seen.new ~/seen; cat' > bin/server &&
		chmod 755 bin/server &&
		echo '{"mcpServers": {"s": {"command": "server", "args": ["a b"], "env": {"KEY": "${TOKEN}"}}}}' > mcp.json`)
	check.Contains(t, u.Sh(`TOKEN=t0ken KEPT=k3pt OTHER=o AGENTLINK_SHARE='my 100% files' agentlink service install `+
		`--mcp-config '~/mcp.json' --keep-env KEPT`), "started it as you", "sudo loginctl enable-linger")
	check.Contains(t, u.Sh("cat calls"), "--user enable agentlink.service\n--user restart agentlink.service\n")
	unit := u.Sh("cat .config/systemd/user/agentlink.service")
	check.Lacks(t, unit, "t0ken", "k3pt", "User=")
	check.Contains(t, u.Sh("ls -l .config/agentlink/service.json"), "-rw-------")
	check.Lacks(t, u.Sh("cat .config/agentlink/service.json"), "relative")

	// As systemd would start it: elsewhere, and with none of the shell's variables.
	command := "env -i -C / HOME=" + u.home
	for _, word := range regexp.MustCompile(`"(?:[^"\\]|\\.)*"`).FindAllString(strings.Split(unit, "ExecStart=")[1],
		-1) {
		command += fmt.Sprintf(" '%s'", strings.ReplaceAll(must.Get(strconv.Unquote(word)), "%%", "%"))
	}
	node := u.Start(command)
	b.AwaitOnline("n", true)
	check.Contains(t, b.Call("read_file", `{"node_id":"n","path":"a.txt"}`).Text(t), "hello")
	check.Eventually(t, "the server to start", func() bool { return u.Command("test -e seen").Run() == nil })
	check.Equal(t, "what the server got", u.Sh("cat seen"), "["+u.home+"][t0ken][k3pt][][a b]")
	check.Equal(t, "exit status", node.Stop(syscall.SIGTERM), 0)

	check.Contains(t, u.Sh("agentlink service uninstall && cat calls"), "--user disable --now agentlink.service")
	check.Equal(t, "what is left",
		u.Sh("ls .config/agentlink; ls .config/systemd/user"), "identity.json\nrunning.lock\n")
	check.Contains(t, u.ShFails("agentlink service uninstall"), "there is no")
}

func TestTheEmbeddingExamplePairsAndServes(t *testing.T) {
	t.Parallel()
	testbed.Build("examples/embedded-node")
	b := testbed.NewBroker(t)
	m := testbed.NewMachine(t)
	check.Contains(t, m.ShFails("embedded-node"), "-endpoint")
	pairing := b.NewPairingCode()
	first := m.Start(fmt.Sprintf("embedded-node -endpoint %s -code %s -ca-pin %s -name n", b.URL, pairing.Code,
		pairing.CAPin))
	first.Output.Await(t, "paired")
	first.Stop(syscall.SIGINT)
	m.Start("embedded-node")
	check.Eventually(t, "a call", func() bool { return b.Call("greet", `{"node_id":"n","name":"Ada"}`).Succeeded() })
	check.Contains(t, b.Call("greet", `{"node_id":"n","name":"Ada"}`).Text(t), "Hello, Ada")
	check.Contains(t,
		b.Get(must.Decode[testbed.PublishedFile](b.Call("goroutine_dump", `{"node_id":"n"}`).Text(t)).URL).Body,
		"goroutine")
}
