package plugins

import (
	"fmt"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/cli/scaffold"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/fixture"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// authorEnv lets go and pip find this user's caches and configuration. $ROOT is the checkout.
func authorEnv() []string {
	notTheirs := regexp.MustCompile(`^(PATH=|PYTHONPATH=|NEXUS_|AGENTLINK_|OTEL_)`)
	return append(slices.DeleteFunc(os.Environ(), notTheirs.MatchString), "ROOT="+testbed.ModuleRoot())
}

// followNewProject runs, outside the checkout, each step that "nexusd plugin new" prints. It returns their output.
func followNewProject(m *testbed.Machine, language string) (output string) {
	t := m.T
	m.Sh(`ln -s "$ROOT" 'the source'`)
	project := must.Decode[scaffold.Project](m.Sh("nexusd plugin new my-first --json --checkout 'the source' --lang " +
		language))
	broker, _ := m.Serve("--listen 127.0.0.1:0")
	last := len(project.Steps) - 1
	for _, step := range project.Steps[:last] {
		output += m.Sh("cd my-first && " + step + " 2>&1")
	}
	check.Contains(t, output, "Installed my-first 0.1.0", "Hello, Ada! You are number 1.")
	check.Contains(t, m.Sh("cat my-first/README.md"), project.Steps...)
	m.Start(project.Steps[last]).Output.Await(t, "info  greeted")
	m.Sh("nexusd plugin config my-first greeting=Ahoy")
	check.Equal(t, "the next call", m.Sh(project.Steps[last-1]), "Ahoy, Ada! You are number 2.\n")
	check.Equal(t, "exit status", broker.Stop(syscall.SIGTERM), 0)
	return output
}

func TestANewGoProjectPassesItsTestAndRuns(t *testing.T) {
	t.Parallel()
	m := testbed.NewMachine(t, append(authorEnv(), "CGO_ENABLED=0", "GOWORK=off", "GOPROXY=off")...)
	check.Contains(t, followNewProject(m, scaffold.Go), "PASS\nok")
	check.Equal(t, "unformatted files", m.Sh(`"$(go env GOROOT)/bin/gofmt" -l my-first`), "")

	m.Env = append(m.Env, "NEXUS_CHECKOUT="+testbed.ModuleRoot())
	for arguments, want := range map[string]string{
		"my-first": "already exists", "../up": "must be a small letter", "a --lang rust": "go or python",
		"a --checkout my-first": "not the top folder",
	} {
		check.Contains(t, m.ShFails("nexusd plugin new "+arguments), want)
	}
	check.Contains(t, m.Sh("nexusd plugin new second"), "cd second\n  go test\n")
}

func TestLogsFollowAPluginThroughItsProcesses(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	install := func(first string) {
		d.WriteFile("alpha", testbed.FixtureScript(testbed.Alpha, first))
		d.Sh("nexusd plugin install alpha")
	}
	install(`printf 'first \033[2J words\n'`)
	logs := d.Start("nexusd plugin logs alpha")
	logs.Output.Await(t, "info  first \ufffd[2J words")

	install(`echo '{"level":"WARN","msg":"  second","n":1}'`)
	logs.Output.Await(t, `warn    second {"n":1}`)
	must.Do(syscall.Kill(d.Plugin("alpha").PID, syscall.SIGKILL))
	logs.Output.Await(t, "error [broker] the plugin failed, and starts again in 100ms")
	check.Eventually(
		t,
		"a third process",
		func() bool { return strings.Count(logs.Output.String(), "is running") == 3 },
	)
	check.Equal(t, "exit status", logs.Stop(syscall.SIGINT), 0)
	check.Equal(t, "a line comes once", strings.Count(logs.Output.String(), "first"), 1)

	last := must.Decode[pluginhost.LogLine](d.Sh("nexusd plugin logs alpha --follow=false --limit 1 --json"))
	check.Equal(
		t,
		"the last line",
		last.Message(),
		fmt.Sprintf("[broker] process %d is running", d.Plugin("alpha").PID),
	)
	check.Contains(t, d.SignInOwner().Get("/console/plugins/alpha").Body, "first", "second", "the plugin failed")
	check.Equal(t, "for a token", d.Get("/v1/plugins/alpha/logs").Status, http.StatusUnauthorized)
	check.Contains(t, d.ShFails("nexusd plugin logs nobody"), "No plugin is named")
	check.Contains(t, d.ShFails("nexusd plugin logs alpha --limit 1001"), "from 1 to 1000")
}

func TestInstallShowsWhatAPluginAsksForAndShadows(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	for _, name := range []string{"pi", "nas"} {
		b.NewNode(
			name,
			testbed.WithTools(mock.Renamed(mock.NewGate().Tool(), "Alpha_Do", false), mock.NewGate().Tool()),
		)
	}
	m := testbed.NewMachine(t, "NEXUS_DATA_DIR="+b.Config.DataDir)
	m.WriteFile("alpha", testbed.FixtureScript(testbed.Alpha, ""))
	plain := func(script string) string { return strings.Join(strings.Fields(m.Sh(script)), " ") }

	preview, found := strings.CutPrefix(plain("nexusd plugin install alpha --dry-run"),
		"This would install alpha 1. Nothing was changed.")
	check.Equal(t, "it says that it changed nothing", found, true)
	check.Contains(
		t,
		preview,
		"Shadows Alpha_Do of nas, pi,",
		"Permission alpha.secrets",
		"for anyone, with no credential",
		"Calls tools",
		"Manages nodes",
	)
	check.Equal(t, "shadowed tools", strings.Count(preview, "Shadows"), 1)
	check.Lacks(t, plain("nexusd plugin list"), "alpha")
	check.Equal(t, "the nodes' tool is still listed", b.HasTool("Alpha_Do"), true)
	check.Contains(t, plain("nexusd audit --action plugin"), "plugin.inspect sha256:")

	check.Equal(t, "the install", plain("nexusd plugin install alpha"), "Installed alpha 1. It is running."+preview)
	check.Equal(t, "the nodes' tool is hidden", b.HasTool("Alpha_Do"), false)
	check.Contains(t, b.SignInOwner().Get("/console/plugins/alpha").Body, "Alpha_Do of nas, pi")

	m.WriteFile("beta", testbed.FixtureScript(fixture.Options{Name: "beta", Route: "GET /alpha/x"}, ""))
	check.Contains(t, m.ShFails("nexusd plugin install beta --dry-run"), "which the plugin alpha already has")
}
