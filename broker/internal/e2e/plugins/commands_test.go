package plugins

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/coder/websocket"
	"google.golang.org/protobuf/proto"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/fixture"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
)

// installWithCommand returns the command line that installs a plugin with a group of commands.
func installWithCommand(m *testbed.Machine, plugin, command string) string {
	m.WriteFile(plugin, testbed.FixtureScript(fixture.Options{Name: plugin, Command: command}, ""))
	must.Do(os.Chmod(filepath.Join(m.Home(), plugin), 0o700))
	return "nexusd plugin install " + plugin
}

func TestAnInstalledPluginsCommands(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	check.Contains(t, d.ShFails("nexusd hi"), "unknown command")
	check.Contains(t, d.Sh(installWithCommand(d.Machine, "alpha", "hi")), "nexusd hi")

	greeting := must.Decode[fixture.Greeting](d.Sh("nexusd hi greet Ada --json"))
	check.Equal(t, "it runs in the broker's process of the plugin", greeting,
		fixture.Greeting{Text: "fine Ada of owner", PID: d.Plugin("alpha").PID})
	check.Equal(t, "a variable", d.Sh("NEXUS_MOOD=grim nexusd hi greet Ada"), "grim Ada of owner\n")
	check.Equal(t, "a pipe as a file", d.Sh(`printf 'a\033[2J\n' | nexusd hi greet Ada --notes /dev/stdin`),
		"a\ufffd[2J\nfine Ada of owner\n")
	check.Lacks(t, d.Sh("echo private >f && NEXUS_NOTES=f nexusd hi greet Ada"), "private")

	large := make([]byte, 20<<20) // over the limit of a request
	must.Get(rand.Read(large))
	d.WriteFile("large", string(large))
	d.Sh("nexusd hi save copy <large && cmp large copy")
	check.Contains(t, d.ShFails("nexusd hi save f <large"), "open f: file exists")
	check.Equal(t, "a secret", d.Sh("echo hunter2 | nexusd hi secret"), "7 bytes\n")
	audited := d.Sh("nexusd audit --action command.alpha")
	check.Contains(t, audited, "hi save", "hi secret")
	check.Lacks(t, audited+d.Process.Output.String(), "hi greet", "hunter2")

	d.Pair("pi")
	check.Equal(t, "its completion", d.Sh("nexusd __complete hi greet ''"), "Ada\n:4\n")
	check.Equal(t, "the broker's completion", d.Sh("nexusd __complete hi greet Ada ''"), "pi\n:4\n")
	check.Lacks(t, d.Sh("nexusd __complete hi greet --lang ''"), "python")

	d.Sh("nexusd plugin disable alpha")
	check.Contains(t, d.ShFails("nexusd hi greet Ada"), "PLUGIN_UNAVAILABLE")
	check.Equal(t, "exit status", d.Process.Stop(syscall.SIGTERM), 0)
	check.Contains(t, d.Sh("nexusd --help"), "Commands of alpha", "Move Markdown folders")
	check.Contains(t, d.Sh(`dir=$NEXUS_DATA_DIR; NEXUS_DATA_DIR=none nexusd hi greet --data-dir "$dir" --help`),
		"nexusd hi greet NAME [NODE]", "--notes file", `(default "fine")`)
	check.Contains(t, d.Sh("nexusd __complete hi ''"), "greet\tGreet someone")
	check.Equal(t, "choices", d.Sh("nexusd __complete hi greet --mood g"), "grim\n:4\n")
	check.Contains(t, d.ShFails("nexusd hi greet Ada"), "no broker is running")

	list, here := filepath.Join(d.DataDir, "commands.json"), "NEXUS_DATA_DIR="+d.DataDir+" "
	for _, damaged := range []string{
		`{"alpha":[{"name":"hi","summary":"\u001b[2J"}]}`, `{"alpha":[null]}`, `{"alpha":`,
		`{"alpha":[{"name":"token","summary":"Commands of alpha"}]}`,
	} {
		must.Do(os.WriteFile(list, []byte(damaged), 0o600))
		check.Lacks(t, d.Sh(here+"nexusd --help"), "\x1b", "Commands of alpha")
	}
	help := d.Sh("nexusd chat --help")
	for _, plugin := range []string{"alpha", "live"} {
		must.Do(os.WriteFile(list, []byte(`{"`+plugin+`":[{"name":"chat","summary":"Chat","arguments":`+
			`[{"name":"dir","type":"output-dir","placeholder":"DIR"}]}]}`), 0o600))
		check.Equal(t, "a bundled command, whatever the list says", d.Sh(here+"nexusd chat --help"), help)
	}
	d.StartBroker()
	check.Contains(t, d.Sh("nexusd --help"), "Commands of alpha")
	d.Sh("nexusd plugin remove alpha")
	check.Contains(t, d.ShFails("nexusd hi"), "unknown command")
}

func TestAClashOfCommandsRefusesTheInstall(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.Sh(installWithCommand(d.Machine, "alpha", "hi"))
	for command, owner := range map[string]string{
		"token": "the broker", "import": "the broker", "help": "the broker", "completion": "the broker",
		"bundled-plugin": "the broker", "chat": "the plugin live", "hi": "the plugin alpha",
	} {
		check.Contains(t, d.ShFails(installWithCommand(d.Machine, "beta", command)),
			"CONFLICT", "the command "+command+", which "+owner+" already has")
	}
	d.Sh(installWithCommand(d.Machine, "alpha", "hello"))
	d.Sh(installWithCommand(d.Machine, "beta", "hi"))
	check.Contains(t, d.Sh("nexusd hi"), "Commands of beta")
	check.Contains(t, d.SignInOwner().Get("/v1/openapi.json").Body, `"/v1/alpha/greeting"`, `"/v1/beta/greeting"`,
		`"getGreeting"`, `"beta.getGreeting"`, `"FixtureGreeting"`)
}

func TestInstalledPluginsFromBeforeTheirNamesWereBundled(t *testing.T) {
	testbed.NeedsOneBroker(t, "two programs take turns with one data directory")
	t.Parallel()
	d := &testbed.Daemon{Machine: testbed.NewMachine(t), T: t}
	earlier := testbed.NewBroker(t, func(c *broker.Config) { c.DataDir = d.DataDir })
	earlier.Install(fixture.Options{Name: "notify", Command: "hi"}, fixture.Options{Name: "alpha", Command: "chat"},
		fixture.Options{Name: "beta", Route: "GET /v1/notes/beta"})
	earlier.Stop()
	d.StartBroker()
	check.Equal(t, "its own command", d.Sh("nexusd hi greet Ada"), "fine Ada of owner\n")
	check.Contains(t, d.ShFails("nexusd notify list"), "is left out", "plugin remove --purge notify")
	check.Contains(t, d.ShFails("nexusd notes identity"), "is left out", "plugin remove --purge beta")
	check.Contains(t, d.ShFails(installWithCommand(d.Machine, "gamma", "notify")), "the bundled plugin notify already")
	// A command alone leaves no bundled plugin out.
	check.Contains(t, d.Sh("nexusd plugin disable live && nexusd plugin enable live && nexusd chat list"), "no thread")
}

func TestACommandThatIsCutShortLeavesNoFile(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t, "NEXUS_DRAIN_TIMEOUT=100ms")
	d.Sh(installWithCommand(d.Machine, "alpha", "hi"))
	start := func(flags string) (*testbed.Process, *os.File) {
		stdin, typing, err := os.Pipe()
		must.Do(err)
		defer stdin.Close()
		t.Cleanup(func() { _ = typing.Close() })
		cmd := d.Command("exec nexusd hi save out " + flags)
		cmd.Stdin = stdin
		saving := d.StartCommand(cmd, "hi save")
		saving.Output.Await(t, "reading")
		d.Sh("test -f out")
		return saving, typing
	}
	d.Sh("mkfifo unopened")
	for _, flags := range []string{"", "--secret", "--from /dev/stdin", "--from unopened"} {
		saving, _ := start(flags)
		check.Equal(t, "interrupted with "+flags, saving.Stop(syscall.SIGINT), 1)
		d.Sh("test ! -e out")
	}

	unread, stdout, err := os.Pipe()
	must.Do(errors.Join(err, unread.Close()))
	defer stdout.Close()
	var stderr strings.Builder
	cmd := d.Command("exec nexusd hi save out")
	cmd.Stdout, cmd.Stderr = stdout, &stderr
	check.Equal(t, "a closed pipe", fmt.Sprint(cmd.Run(), stderr.String()), "exit status 141")
	d.Sh("test ! -e out")

	saving, typing := start("")
	check.Equal(t, "the broker stops meanwhile", d.Process.Stop(syscall.SIGTERM), 0)
	must.Do(typing.Close())
	saving.Output.Await(t, "nexusd: ")
	d.Sh("test ! -e out")
}

func TestAStoppingBrokerLetsACommandEnd(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.Sh("nexusd agent create bot && nexusd chat send bot Hello")
	following := d.Start("nexusd chat read bot --follow")
	following.Output.Await(t, "Hello")
	check.Equal(t, "the broker's exit status", d.Process.Stop(syscall.SIGTERM), 0)
	check.Equal(t, "the command's", following.ExitStatus(), 1)
	check.Contains(t, following.Output.String(), "run the command again")
}

func TestACommandRunsOverHTTPSButNotFromAPage(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t, "NEXUS_AUTH_TOKEN="+testbed.APIToken)
	d.Sh(installWithCommand(d.Machine, "alpha", "hi"))
	dial := func(token string, header http.Header) (*websocket.Conn, int) {
		header.Set("Authorization", "Bearer "+token)
		//nolint:bodyclose // Dial does
		conn, resp, _ := websocket.Dial(t.Context(), d.URL+"/v1/plugins/alpha/command",
			&websocket.DialOptions{HTTPClient: d.HTTP, HTTPHeader: header})
		return conn, resp.StatusCode
	}
	_, status := dial(d.Token, http.Header{})
	check.Equal(t, "an MCP token", status, http.StatusUnauthorized)
	_, status = dial(testbed.APIToken, http.Header{"Origin": {d.URL}})
	check.Equal(t, "a page", status, http.StatusForbidden)

	run := func(ctx context.Context, start *pb.CommandStart) (printed string) {
		conn, _ := dial(testbed.APIToken, http.Header{})
		defer conn.CloseNow()
		input := &pb.CommandInput{Input: &pb.CommandInput_Start{Start: start}}
		must.Do(conn.Write(ctx, websocket.MessageBinary, must.Get(proto.Marshal(input))))
		for output := (&pb.CommandOutput{}); output.GetExit() == nil; {
			_, message, err := conn.Read(ctx)
			must.Do(err)
			must.Do(proto.Unmarshal(message, output))
			printed += string(output.GetStdout()) + output.GetExit().GetMessage()
		}
		// The exit may cross a reply. The broker must read on, or it would never see its client leave.
		input = &pb.CommandInput{Input: &pb.CommandInput_Reply{}}
		must.Do(conn.Write(ctx, websocket.MessageBinary, must.Get(proto.Marshal(input))))
		check.Equal(t, "hanging up", conn.Close(websocket.StatusNormalClosure, ""), nil)
		return strings.TrimSpace(printed)
	}
	check.Equal(t, "the answer", run(t.Context(), &pb.CommandStart{
		Command: "hi greet", ArgumentsJson: []byte(`{"name":"Ada","mood":"grim"}`), Caller: &pb.Caller{Kind: "node"},
	}), "grim Ada of owner")
	for _, start := range []*pb.CommandStart{nil, {Command: "hi"}, {Command: "hi save", Complete: "file"}} {
		check.Contains(t, run(t.Context(), start), "NOT_FOUND")
	}
	check.Contains(t, run(t.Context(), &pb.CommandStart{Command: "hi greet"}), "INVALID_ARGUMENT")
}
