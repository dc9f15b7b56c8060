package protocol

import (
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestTheFirstRevisionGetsBatchesAndOnlyContentThatItHas(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewNode("n", testbed.WithTools(mock.Mirror))
	params := &sdk.CallToolParams{Name: "mirror", Arguments: map[string]any{
		"node_id": "n",
		"result": `{"content":[{"type":"audio","data":"AQID","mimeType":"audio/wav","annotations":{"priority":1}},` +
			`{"type":"resource_link","uri":"a://b"}]}`,
	}}
	session := b.SDKSession("2024-11-05", nil)
	content := must.Get(session.CallTool(t.Context(), params)).Content
	audio := content[0].(*sdk.EmbeddedResource)
	check.Equal(t, "audio", audio.Resource.MIMEType+string(audio.Resource.Blob), "audio/wav\x01\x02\x03")
	check.Equal(t, "its priority", audio.Annotations.Priority, 1)
	check.Contains(t, content[1].(*sdk.TextContent).Text, "a://b")
	check.Contains(t, must.Encode(must.Get(b.SDKSession("2025-03-26", nil).CallTool(t.Context(), params))),
		`"type":"audio"`)

	b.Restart()
	batch := "[" + testbed.RPC("1", "ping", "{}") + "," + testbed.RPC("2", "ping", "{}") + "]"
	b.PostMCP(batch, "Mcp-Session-Id", session.ID()).Contains(t, 200, `"id":1`, `"id":2`)
	b.PostMCP(batch, "Mcp-Protocol-Version", "2024-11-05").Contains(t, 200, `"id":1`, `"id":2`)
}

func TestOnlyOurOwnToolsReadArgumentsLeniently(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	echo := mock.Echo
	echo.InputSchema = []byte(`{"type":"object","properties":{"count":{"type":"integer"}}}`)
	b.NewNodeWithFile(b.URL, "f", 10, echo)
	const added = `"toolCallId":"c","sessionId":"s","chatInput":"hi"`
	for _, c := range []struct{ tool, arguments, want string }{
		{"agentdock_context", `"online":"true","offset":"0","stray":1`, `"name":"n"`},
		{"fleet_tools", `"tool":"echo","offset":"0","stray":1`, `"echo"`},
		{"list_dir", `"node_id":"n","max_entries":"5","stray":1`, `"f"`},
		{"agentdock_context", `"online":"True","offset":0.0`, `"name":"n"`},
		{"list_dir", `"node_id":"n","max_entries":5.0`, `"f"`},
		{"file_publish", `"node_id":"n","path":"f","retention_seconds":"60"`, "/artifacts/"},
		{
			"fleet_call",
			`"tool":"list_dir","nodes":"[\"n\"]","arguments":"{\"max_entries\":\"5\"}","wait_seconds":"30"`, `"ok":1`,
		},
		{"echo", `"node_id":"n","count":"5"`, `{"count":"5",` + added + `}`},
	} {
		arguments := "{" + c.arguments + "," + added + "}"
		check.Contains(t, b.Call(c.tool, arguments).Text(t), c.want)
		check.Contains(t, b.Call(c.tool, must.Encode(arguments)).Text(t), c.want)
	}
	dock := b.NewAgentDock("dock")
	dock.Tools["theirs"] = dock.Tools["echo"]
	dock.Connect()
	b.Call("theirs", must.Encode(`{"node_id":"dock"}`)).Fails(t, "must be a JSON object")
	b.Call("theirs", `{"node_id":"dock"}`).Text(t)
	check.Equal(t, "calls of another's tool", dock.Runs.Load(), 1)
	b.Call("list_dir", `{"node_id":"n","max_entries":"five"}`).Fails(t, "max_entries")
	b.Call("fleet_call", `{"tool":"list_dir","nodes":"n","args":{}}`).Fails(t, "args", "Nothing was run")
	b.Call("fleet_result", `{"handle":"h","cancel":"true","dry_run":true}`).Fails(t, "dry_run", "Nothing was run")
	b.Call("fleet_result", `{"handle":"h","stray":true}`).Fails(t, "no such handle")
}
