//go:build python

package plugins

import (
	"context"
	"net/http"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker/internal/cli/scaffold"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestANewPythonProjectPassesItsTestAndRuns(t *testing.T) {
	t.Parallel()
	check.Contains(t, followNewProject(testbed.NewMachine(t, authorEnv()...), scaffold.Python), "Ran 1 test", "OK")
}

// The parts share one folder and one broker, since installing the dependencies is what takes time.
func TestPythonPluginsOnTheBroker(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t, append(authorEnv(), "OTEL_EXPORTER_OTLP_ENDPOINT="+mock.NewCollector(t).URL)...)
	d.Sh(`mkdir folder && cp "$ROOT"/examples/hello-python/plugin.py "$ROOT"/examples/hello-python/run folder &&
		python3 -m pip install --quiet --target folder/lib "$ROOT/sdk/python"`)
	check.Equal(t, "the example is under 20 lines", must.Decode[int](d.Sh("wc -l < folder/plugin.py")) < 20, true)
	check.Contains(t, d.ShFails("folder/run"), "nexusd plugin install")
	d.Sh("nexusd plugin install folder")
	check.Equal(t, "hello", d.Call("hello", `{"name":"Ada"}`).Text(t), "Hello, Ada!")
	d.Call("hello", `{"name":1}`).Fails(t, "INVALID_ARGUMENT", "name: Input should be a valid string")
	check.Contains(t, d.ListTools(), "Greet someone.")

	d.WriteFile("folder/plugin.py", "import absent_library")
	check.Contains(t, d.ShFails("nexusd plugin install folder"), "No module named 'absent_library'")
	d.Sh(`cp "$ROOT/sdk/python/tests/fixture.py" folder/plugin.py`)
	check.Contains(t, d.Sh("nexusd plugin install folder"), "snake.careful", "echo* on tag:prod", "snake.r*")
	logs := d.Start("nexusd plugin logs snake").Output

	checkPythonServices(t, d)
	checkPythonSettings(t, d)
	checkPythonFleet(t, d)
	checkPythonGuard(t, d)
	checkPythonConcurrency(t, d, logs)
	checkPythonFailures(t, d, logs)
	checkPythonUsers(t, d)

	pid := d.Plugin("snake").PID
	d.CrashAndRestart()
	check.Eventually(t, "the plugin to end with its broker", func() bool { return !alive(pid) })
	check.Equal(t, "the stored count", d.Call("read", `{"key":"count"}`).Text(t), "20")
	check.Equal(t, "exit status", d.Process.Stop(syscall.SIGTERM), 0)
}

func awaitStored(t *testing.T, d *testbed.Daemon, key, want string) {
	check.Eventually(t, key+" to be "+want, func() bool { return d.Call("read", `{"key":"`+key+`"}`).Text(t) == want })
}

func checkPythonServices(t *testing.T, d *testbed.Daemon) {
	check.Equal(t, "the rules of the tests' host", d.Call("exercise", `{}`).Text(t), "exercised")
	awaitStored(t, d, "started", "true")
	awaitStored(t, d, "background", `"plugin"`)
	d.Sh("nexusd call ring")
	awaitStored(t, d, "heard", `["snake.rang","It rang.","/bell",{"times":"2"},true]`)

	const trace = "00-0af7651916cd43dd8448eb211c80319c-"
	params := `{"name":"trace","_meta":{"traceparent":"` + trace + `b7ad6b7169203331-01","tracestate":"a=b"}}`
	traced := d.PostMCP(testbed.RPC("1", "tools/call", params)).Body
	check.Contains(t, traced, `"traceparent":"`+trace, `"tracestate":"a=b"`)

	reader := d.WithToken(d.NewToken("ada --read-only"))
	check.Equal(t, "the caller", reader.Call("whoami", `{}`).Text(t), `{"kind":"token","name":"ada","permissions":[]}`)
	reader.Call("write_anyway", `{}`).Fails(t, "FORBIDDEN")
	for _, tool := range []string{"count", "show_settings"} {
		check.Equal(t, "it sees "+tool, reader.HasTool(tool), false)
	}
	large := strings.Repeat("é", 3<<20)
	repeated := d.Call("repeat", `{"json":"`+large+`"}`).Text(t)
	check.Equal(t, "a message over gRPC's default limit came back", repeated == large, true)
}

func checkPythonSettings(t *testing.T, d *testbed.Daemon) {
	shown := d.Sh("nexusd plugin config snake keep=2 key=12345")
	check.Contains(t, shown, "(secret, set)", "how many to keep")
	check.Lacks(t, shown+d.SignInOwner().Get("/console/plugins/snake").Body, `"12345"`)
	check.Contains(t, d.ShFails("nexusd plugin config snake keep=0"), "INVALID_ARGUMENT", "keep")
	check.Contains(t, d.ShFails(`nexusd plugin config snake 'keep="2"'`), "INVALID_ARGUMENT", "keep")
	check.Equal(t, "the settings", d.Sh("nexusd call show_settings"), "2 12345\n")
	d.Sh("nexusd plugin restart snake")
	check.Equal(t, "those of the next process", d.Sh("nexusd call show_settings"), "2 12345\n")
}

func checkPythonConcurrency(t *testing.T, d *testbed.Daemon, logs *check.Transcript) {
	var counts, blocked []<-chan testbed.CallResult
	for range 80 { // more than there are threads
		blocked = append(blocked, d.CallAsync("block", `{}`))
	}
	check.Eventually(t, "blocked threads", func() bool { return strings.Count(logs.String(), "blocking") == 32 })
	for range 20 {
		counts = append(counts, d.CallAsync("count", `{}`))
	}
	sum := 0
	for _, count := range counts {
		sum += must.Get(strconv.Atoi(check.Receive(t, count).Text(t)))
	}
	check.Equal(t, "each number from 1 to 20", sum, 210)
	d.Sh(`nexusd call block '{"release":true}'`)
	for _, call := range blocked {
		check.Equal(t, "released by another caller", check.Receive(t, call).Text(t), "True")
	}

	ctx, cancel := context.WithCancel(t.Context())
	meta := strings.Replace(testbed.ModernMeta, "{", `{"progressToken":1,`, 1)
	hang := testbed.RPC("1", "tools/call", `{"name":"misbehave","arguments":{"how":"hang"},`+meta+`}`)
	headers := append(testbed.ModernHeaders("tools/call", "misbehave"), "Accept", "text/event-stream")
	d.OpenStreamContext(ctx, http.MethodPost, hang, headers...).Await(t, "this takes a while")
	logs.Await(t, "info  hanging")
	cancel()
	logs.Await(t, "warn  cancelled")
	d.Sh("nexusd plugin restart snake") // which cancels the background work
	check.Lacks(t, d.Sh("nexusd plugin logs snake --follow=false"), "CancelledError")
}

func checkPythonFailures(t *testing.T, d *testbed.Daemon, logs *check.Transcript) {
	long := "x" + strings.Repeat("é", 50_000)
	d.Call("misbehave", `{"how":"refuse","text":"`+long+`"}`).Fails(t, "NO_WAY", "xé")
	d.Call("misbehave", `{"how":"raise","text":"an argument"}`).Fails(t, "INTERNAL", "err_")
	logs.Await(t, "a handler raised KeyError")
	logs.Await(t, "raise KeyError(text)")
	check.Lacks(t, logs.String()+d.Process.Output.String(), "an argument")
	check.Contains(t, logs.String(), `File "plugin.py"`)
	check.Lacks(t, logs.String(), "_grpc.py")
	d.Call("halve", `{"number":1e999}`).Fails(t, "INVALID_ARGUMENT", "too large")
	d.Call("misbehave", `{"how":"group"}`).Fails(t, "FORBIDDEN")
	d.Call("misbehave", `{"how":"stray"}`).Fails(t, "INTERNAL")
	check.Contains(t, d.Call("misbehave", `{"how":"cat"}`).Body, `"content":[]`)
	d.Call("misbehave", `{"how":"exit"}`).Fails(t, "OUTCOME_UNKNOWN")
	logs.Await(t, "exit status 3")
	check.Equal(t, "after its restart", d.Call("repeat", `{"json":"a","copy":2}`).Text(t), "aa")
}

func checkPythonFleet(t *testing.T, d *testbed.Daemon) {
	d.Pair("pi")
	config := agentlink.Config{StateDir: d.StateDir, Tools: []agentlink.Tool{mock.Echo}}
	t.Cleanup(testbed.RunUntilStopped(t, func(ctx context.Context) error { return agentlink.Run(ctx, config) }))
	d.AwaitOnline()
	check.Equal(t, "a call to a node", d.Call("relay", `{"node":"pi"}`).Text(t), `{"nodes":["pi"]}`)
	check.Contains(t, d.Sh("nexusd audit --action snake"), "snake.relayed")
}

func checkPythonGuard(t *testing.T, d *testbed.Daemon) {
	say := func(word string) string { return `{"node_id":"pi","say":"` + word + `"}` }
	check.Equal(t, "on a node that it does not watch", d.Call("echo", say("rm")).Text(t), `{"say":"rm"}`)
	d.Sh("nexusd node tag pi prod")
	for word, want := range map[string]string{"ls": `{"say":"ls"}`, "hi": `{"say":"hello"}`, "hunter2": "masked"} {
		check.Equal(t, word, d.Call("echo", say(word)).Text(t), want)
	}
	d.Call("echo", say("rm")).Fails(t, "everything may not remove on pi.")
	d.Call("echo", say("bug")).Fails(t, "snake.careful")

	held := d.CallAsync("echo", say("reboot"))
	var waiting []approval.Call
	check.Eventually(t, "the call to wait for the owner", func() bool {
		waiting = must.Decode[[]approval.Call](d.Sh("nexusd approval list --json"))
		return len(waiting) == 1
	})
	check.Contains(t, d.Sh("nexusd approval list"), "It would reboot.", "reboot gently")
	d.Sh("nexusd approval allow " + waiting[0].ID)
	check.Equal(t, "the approved call", check.Receive(t, held).Text(t), `{"say":"reboot gently"}`)
}

func checkPythonUsers(t *testing.T, d *testbed.Daemon) {
	d.Sh(`cp "$ROOT/sdk/python/tests/diary.py" folder/plugin.py && nexusd plugin install folder`)
	ada := d.NewUser("ada --role member")
	adas := ada.NewToken(admin.TokenRequest{Name: "hers"})
	check.Equal(t, "the caller", adas.Call("diary_who", `{}`).Text(t),
		"ada member of ['ada', 'admin'] after ['FORBIDDEN']")
	check.Contains(t, adas.Call("diary_write", `{"text":"hers"}`).Body, `"content":[]`)
	check.Equal(t, "the first user's", d.Call("diary_read", `{}`).Text(t), "[]")
	check.Equal(t, "for_user", d.Call("diary_read", `{"user_id":"`+ada.ID+`"}`).Text(t), "['hers']")
	check.Contains(t, adas.Call("diary_give", `{"user_id":"user_first"}`).Body, `"content":[]`)
	check.Equal(t, "both afterwards", adas.Call("diary_read", `{}`).Text(t)+d.Call("diary_read", `{}`).Text(t),
		"[]['hers']")
	check.Equal(t, "a delegated token sees it", d.WithToken(d.NewToken("made --user ada")).HasTool("diary_read"), false)
	d.Sh("nexusd user remove ada")
	d.Call("diary_read", `{"user_id":"`+ada.ID+`"}`).Fails(t, "UNKNOWN_USER")
}
