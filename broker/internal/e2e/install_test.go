package e2e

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
)

// shortDir is one that any user can enter, and that has room for sockets.
func shortDir(t *testing.T) string {
	dir := value(os.MkdirTemp("/tmp", "nx"))
	t.Cleanup(func() { must(os.RemoveAll(dir)) })
	must(os.Chmod(dir, 0o755))
	return dir
}

func TestABrokerNeedsOnlyItsDataDirectory(t *testing.T) {
	t.Parallel()
	m, dir := newMachine(t, "TMPDIR=/nonexistent"), shortDir(t)
	m.env = append(m.env, "NEXUS_DATA_DIR="+dir, "HOME=/nonexistent")
	contains(t, m.refused("nexusd health"), "no broker is running")
	stale := filepath.Join(dir, "run", "plugins", "of-a-crash")
	must(os.MkdirAll(stale, 0o700))
	server, _ := m.serve("--self-signed --listen 127.0.0.1:0")
	eventually(t, "the health check to pass", func() bool { return m.command("nexusd health").Run() == nil })
	contains(t, m.sh(`nexusd call recall_search '{"query":"anything"}'`), "anything")
	equal(t, "plugins have their sockets there", len(value(filepath.Glob(dir+"/run/plugins/*/plugin*"))) > 0, true)
	equal(t, "the folder is no link", value(os.Lstat(dir+"/run/plugins")).IsDir(), true)
	equal(t, "what a crash left", len(value(filepath.Glob(stale))), 0)
	equal(t, "exit status", server.end(syscall.SIGTERM), 0)
	equal(t, "after the stop", len(value(filepath.Glob(dir+"/run/*"))), 0)
}

// userHome is an ordinary user's home, with fakes of systemd's commands. Root plays nobody.
type userHome struct {
	*machine
	home string
}

func newUserHome(t *testing.T) userHome {
	d := userHome{newMachine(t), shortDir(t)}
	d.stateDir = filepath.Join(d.home, "state")
	d.sh(`mkdir bin 'my 100% files' && echo hello > 'my 100% files/a.txt' && cp "$(command -v agentlink)" bin/ &&
		printf '#!/bin/sh\necho "$*" >> ~/calls\n' > bin/systemctl && printf '#!/bin/sh\nexit 1\n' > bin/loginctl && chmod 755 bin/*`)
	d.env = []string{"HOME=" + d.home, "PATH=" + d.home + "/bin:relative:/usr/bin:/bin"}
	if os.Geteuid() == 0 {
		contains(t, d.refused("agentlink service install"), "root's rights", "--user")
		contains(t, d.refused("env SUDO_USER=nobody agentlink service install"), "not paired", "as nobody")
		d.sh("chown -R 65534:65534 .")
		d.credential = &syscall.Credential{Uid: 65534, Gid: 65534}
	}
	return d
}

func TestAUsersServiceDoesWhatRunWould(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("it installs a systemd unit")
	}
	t.Parallel()
	w, d := newWorld(t, func(c *broker.Config) { c.SelfSigned = false }), newUserHome(t)
	contains(t, d.refused("agentlink service install"), "not paired")
	contains(t, d.sh(w.newCode().Command+" --name n"), "service install")
	for arguments, cause := range map[string]string{
		"--share missing": "cannot share", "--transport udp": "choose tcp or quic",
		"--mcp-config missing": "MCP config",
		"-- no-such-server":    "not found", "--user root": "needs sudo", "--keep-env UNSET=key": "export UNSET first",
		"stray": "unexpected argument",
	} {
		contains(t, d.refused("agentlink service install "+arguments), cause)
	}
	d.sh("test ! -e calls -a ! -e .config/systemd")

	d.sh(`printf '#!/bin/sh\nprintf "[%%s]" "$PWD" "$KEY" "$KEPT" "$OTHER" "$@" > ~/seen.new; mv ~/seen.new ~/seen; cat' > bin/server && chmod 755 bin/server &&
		echo '{"mcpServers": {"s": {"command": "server", "args": ["a b"], "env": {"KEY": "${TOKEN}"}}}}' > mcp.json`)
	contains(t,
		d.sh(`TOKEN=t0ken KEPT=k3pt OTHER=o AGENTLINK_SHARE='my 100% files' agentlink service install --mcp-config '~/mcp.json' --keep-env KEPT`),
		"started it as you", "sudo loginctl enable-linger")
	contains(t, d.sh("cat calls"), "--user enable agentlink.service\n--user restart agentlink.service\n")
	unit := d.sh("cat .config/systemd/user/agentlink.service")
	lacks(t, unit, "t0ken", "k3pt", "User=")
	contains(t, d.sh("ls -l .config/agentlink/service.json"), "-rw-------")
	lacks(t, d.sh("cat .config/agentlink/service.json"), "relative")

	// As systemd would start it: elsewhere, and with none of the shell's variables.
	command := "env -i -C / HOME=" + d.home
	for _, word := range regexp.MustCompile(`"(?:[^"\\]|\\.)*"`).FindAllString(strings.Split(unit, "ExecStart=")[1],
		-1) {
		command += fmt.Sprintf(" '%s'", strings.ReplaceAll(value(strconv.Unquote(word)), "%%", "%"))
	}
	node := d.start(command)
	w.awaitOnline("n", true)
	contains(t, w.call("read_file", `{"node_id":"n","path":"a.txt"}`).text(t), "hello")
	eventually(t, "the server to start", func() bool { return d.command("test -e seen").Run() == nil })
	equal(t, "what the server got", d.sh("cat seen"), "["+d.home+"][t0ken][k3pt][][a b]")
	equal(t, "exit status", node.end(syscall.SIGTERM), 0)

	contains(t, d.sh("agentlink service uninstall && cat calls"), "--user disable --now agentlink.service")
	equal(t, "what is left", d.sh("ls .config/agentlink; ls .config/systemd/user"), "identity.json\nrunning.lock\n")
	contains(t, d.refused("agentlink service uninstall"), "there is no")
}

func TestTheEmbeddingExamplePairsAndServes(t *testing.T) {
	t.Parallel()
	w, m := newWorld(t), newMachine(t)
	contains(t, m.refused("embedded-node"), "-endpoint")
	pairing := w.newCode()
	first := m.start(fmt.Sprintf("embedded-node -endpoint %s -code %s -ca-pin %s -name n", w.url, pairing.Code,
		pairing.CAPin))
	first.output.await(t, "paired")
	first.end(syscall.SIGINT)
	m.start("embedded-node")
	eventually(t, "a call", func() bool { return w.call("greet", `{"node_id":"n","name":"Ada"}`).succeeded() })
	contains(t, w.call("greet", `{"node_id":"n","name":"Ada"}`).text(t), "Hello, Ada")
	contains(t, w.get(decode[published](w.call("goroutine_dump", `{"node_id":"n"}`).text(t)).URL).body, "goroutine")
}
