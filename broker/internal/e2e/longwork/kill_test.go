package longwork

import (
	"context"
	"fmt"
	"strings"
	"syscall"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// newDaemon starts the real nexusd at a fixed address, and a node in this process.
func newDaemon(t *testing.T, w work) *testbed.Daemon {
	machine := testbed.NewMachine(t, "NEXUS_KEEP_ALIVE=2s", "NEXUS_DRAIN_TIMEOUT=100ms")
	d := &testbed.Daemon{Machine: machine, T: t, Address: fmt.Sprint("127.0.0.1:", testbed.FreePort())}
	d.StartBroker()
	d.Token = d.NewToken("everything")
	d.Pair("n")
	config := w.config()
	config.StateDir = d.StateDir
	t.Cleanup(testbed.RunUntilStopped(t, func(ctx context.Context) error { return agentlink.Run(ctx, config) }))
	d.AwaitOnline()
	return d
}

func TestTheOfficialGoClientGetsItsResultAcrossAKillOrAnUpgrade(t *testing.T) {
	t.Parallel()
	testbed.NeedsOneBroker(t, "while all brokers are down the balancer answers 503, at which this client gives up")
	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
		t.Run(signal.String(), func(t *testing.T) {
			t.Parallel()
			w := newWork()
			d := newDaemon(t, w)
			progressed := make(chan struct{}, 10)
			client := d.SDKSession("2025-11-25", &sdk.ClientOptions{
				ProgressNotificationHandler: func(context.Context, *sdk.ProgressNotificationClientRequest) {
					progressed <- struct{}{}
				},
			})
			params := &sdk.CallToolParams{Name: "wait", Arguments: map[string]int{"mark": 1}}
			params.SetProgressToken("p")
			called := testbed.Async(func() string {
				result, err := client.CallTool(t.Context(), params)
				return fmt.Sprint(must.Encode(result), err)
			})
			check.Receive(t, w.Started)
			awaitListed(d.Client, "running")
			w.steps <- 1
			check.Receive(t, progressed)
			d.Process.Stop(signal)
			w.Release()
			d.StartBroker()
			check.Contains(t, check.Receive(t, called), marked)
			w.ranOnce(t)
		})
	}
}

func TestWhatIsOnDiskAfterAKill(t *testing.T) {
	t.Parallel()
	w := newWork()
	d := newDaemon(t, w)
	s := newSession(d.Client)
	done := s.startTask("echo", `{"word":"wombatresult"}`)
	check.Contains(t, s.task("tasks/result", done), "wombatresult")
	s.startTask("wait", `{"word":"wombatargument"}`)
	private := s.startTask("private_note_manage",
		`{"action":"write","path":"quokkafolder/a.md","content":"platypustext","confirmed":true}`)
	check.Contains(t, s.task("tasks/result", private), "quokkafolder")
	inHandle := handleIn(t, d.Call("fleet_call",
		`{"tool":"wait","arguments":{"word":"wombatargument"},"wait_seconds":0}`).Text(t))
	passedOn := s.startTask("fleet_result", fmt.Sprintf(`{"handle":%q}`, private))
	check.Contains(t, s.task("tasks/result", passedOn), "quokkafolder")

	d.CrashAndRestart()
	s.Client = d.Client
	check.Contains(t, s.task("tasks/result", done), "wombatresult")
	check.Contains(t, s.task("tasks/result", private), "RESULT_LOST")
	check.Contains(t, s.task("tasks/result", passedOn), "RESULT_LOST")
	check.Equal(t, "files in clear", fmt.Sprint(d.FilesContaining("wombat")), "[]")
	d.CheckNoNoteLeaked()

	testbed.NeedsOneBroker(t, "the rest restores into a data directory")
	d.Sh("NEXUS_BACKUP_PASSPHRASE='a passphrase for the test' nexusd backup b")
	d.Process.Stop(syscall.SIGTERM)
	d.Sh(`rm -r "$NEXUS_DATA_DIR" && NEXUS_BACKUP_PASSPHRASE='a passphrase for the test' nexusd restore b`)
	d.StartBroker()
	check.Equal(t, "jobs after a restore", len(list(d.Client)), 0)
	check.Equal(t, "a handle after a restore", strings.Contains(fetch(d.Client, inHandle, 0).Body, "NOT_FOUND"), true)
}

func TestTheOwnerSeesAndCancelsRunningWork(t *testing.T) {
	t.Parallel()
	w := newWork()
	d := newDaemon(t, w)
	check.Contains(t, d.Sh("nexusd job list"), "No job is running.")
	handle := startHandle(d.Client)
	w.steps <- 4
	check.Eventually(t, "its progress", func() bool { return strings.Contains(d.Sh("nexusd job list"), "step 4") })
	check.Contains(t, d.Sh("nexusd job list"), handle, "everything", "wait", "running")
	check.Lacks(t, d.Sh("nexusd job list --json"), "mark")

	check.Contains(t, d.Sh("nexusd job cancel "+handle), "Cancelled "+handle)
	check.Receive(t, w.Cancelled)
	check.Contains(t, fetch(d.Client, handle, 0).Text(t), "CANCELLED")
	check.Contains(t, d.ShFails("nexusd job cancel "+handle+" job_0"), "has ended already", "No job has that handle")
	check.Contains(t, d.Sh("nexusd audit --action job --json"), "job.cancel", handle)
	check.Equal(t, "running", strings.TrimSpace(d.Sh("nexusd job list --json")), "[]")
	check.Contains(t, d.Sh("nexusd job list --all"), "cancelled")
	d.Sh("nexusd token revoke everything")
	check.Equal(t, "after a revocation", strings.TrimSpace(d.Sh("nexusd job list --all --json")), "[]")
}
