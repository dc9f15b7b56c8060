package servers

import (
	"context"
	"encoding/json"
	"net/http/httptest"
	"strings"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/tasktest"
)

// withTaskServer runs a test for each design of tasks. requests has the methods that the server "s" has been sent.
func withTaskServer(t *testing.T, test func(t *testing.T, b *testbed.Broker, requests *check.Transcript)) {
	t.Parallel()
	for _, era := range []string{mock.ModernRevision, mock.LegacyRevision} {
		t.Run(era, func(t *testing.T) {
			t.Parallel()
			requests := &check.Transcript{}
			server := &tasktest.Server{Legacy: era == mock.LegacyRevision, Log: requests}
			t.Cleanup(server.Close)
			listener := httptest.NewServer(server)
			t.Cleanup(listener.Close)
			b := testbed.NewBroker(t)
			b.NewNode("n", testbed.WithServers(mcpconfig.Server{Name: "s", URL: listener.URL}))
			check.Eventually(t, "the tools", func() bool { return strings.Contains(b.ToolNames(), "confirm_delete") })
			test(t, b, requests)
		})
	}
}

func TestClientsWithoutTasksCallToolsThatOnlyRunAsTasks(t *testing.T) {
	withTaskServer(t, func(t *testing.T, b *testbed.Broker, _ *check.Transcript) {
		for _, era := range []string{mock.ModernRevision, mock.LegacyRevision} {
			for _, endpoint := range []testbed.Client{b.NamedToken("of-" + era), b.AtServer("n", "s")} {
				var asked check.Transcript
				session := endpoint.SDKSession(era, answering(era, &asked))
				call := &sdk.CallToolParams{Name: "confirm_delete", Arguments: map[string]any{"filename": "a.txt"}}
				check.Equal(t, "the result", testbed.SDKText(t, session, call), "a.txt: "+era)
				check.Equal(t, "the questions", asked.String(), "a.txt\n")
			}
		}
		b.Call("failing_job", "{}").Fails(t, "The job failed.")
		check.Contains(t, b.Call("protocol_error_job", "{}").Body, `"code":-32603`, "The job crashed.")
		check.Contains(t, b.Call("fleet_call", `{"tool":"echo_params","nodes":"n"}`).Text(t), `"status":"ok"`)
	})
}

func TestAServersTaskShowsProgressAndEndsWithItsCall(t *testing.T) {
	withTaskServer(t, func(t *testing.T, b *testbed.Broker, requests *check.Transcript) {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		var progress check.Transcript
		session := b.SDKSession(mock.LegacyRevision, &sdk.ClientOptions{
			ProgressNotificationHandler: func(_ context.Context, r *sdk.ProgressNotificationClientRequest) {
				must.Get(progress.Write([]byte(r.Params.Message)))
			},
		})
		call := &sdk.CallToolParams{Name: "endless_job", Arguments: map[string]any{"status": "Linking"}}
		call.SetProgressToken("p")
		ended := testbed.Async(func() error {
			_, err := session.CallTool(ctx, call)
			return err
		})
		check.Eventually(t, "progress", func() bool { return progress.String() == "Linking" })
		cancel()
		<-ended
		check.Eventually(t, "the cancel", func() bool { return strings.Contains(requests.String(), mcp.CancelTask) })
	})
}

func TestCancellingAClientsTaskCancelsTheServersWhileItAsks(t *testing.T) {
	withTaskServer(t, func(t *testing.T, b *testbed.Broker, requests *check.Transcript) {
		send := func(method, name, params string) mcp.Object {
			meta := `"_meta":{"` + mcp.MetaVersion + `":"` + mcp.Modern + `","` + mcp.MetaCapabilities +
				`":{"elicitation":{},"extensions":{"` + mcp.TasksExtension + `":{}}}}`
			body := testbed.RPC("1", method, "{"+params+","+meta+"}")
			answer := b.PostMCP(body, testbed.ModernHeaders(method, name)...)
			return mcp.AsObject(mcp.Raw(answer.Body)).Object("result")
		}
		// The question comes at once, and must still be the task's.
		created := send(mcp.CallTool, "confirm_delete", `"name":"confirm_delete","arguments":{"filename":"a.txt"}`)
		check.Equal(t, "the answer", created.Text("resultType"), mcp.TaskResultType)
		id := created.Text("taskId")
		check.Eventually(t, "the question", func() bool {
			return strings.Contains(string(send(mcp.GetTask, id, `"taskId":"`+id+`"`).Get("inputRequests")), "a.txt")
		})
		send(mcp.CancelTask, id, `"taskId":"`+id+`"`)
		check.Eventually(t, "the cancel", func() bool { return strings.Contains(requests.String(), mcp.CancelTask) })
	})
}

func TestOnlyTheRevisionThatNeedsItIsToldThatEveryToolCanBeATask(t *testing.T) {
	withTaskServer(t, func(t *testing.T, b *testbed.Broker, _ *check.Transcript) {
		for _, endpoint := range []testbed.Client{b.Client, b.AtServer("n", "s")} {
			for _, revision := range testbed.Revisions {
				params, headers := "{}", []string{"Mcp-Protocol-Version", revision}
				if revision == mock.ModernRevision {
					params, headers = "{"+testbed.ModernMeta+"}", append(headers, "Mcp-Method", "tools/list")
				}
				body := endpoint.PostMCP(testbed.RPC("1", "tools/list", params), headers...).Body
				check.Contains(t, body, `"greet"`, `"failing_job"`)
				check.Lacks(t, body, `"taskSupport":"required"`)
				for _, raw := range must.Decode[struct {
					Result struct{ Tools []json.RawMessage }
				}](body).Result.Tools {
					tool := mcp.AsObject(raw)
					switch name := tool.Text("name"); {
					case revision == mcp.LatestLegacy:
						check.Equal(t, name, string(tool.Get("execution")), `{"taskSupport":"optional"}`)
					case name == "greet" || name == "fleet_call":
						check.Equal(t, name+" in "+revision, string(tool.Get("execution")), "")
					}
				}
			}
		}
	})
}
