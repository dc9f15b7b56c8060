package plugins

import (
	"encoding/json"
	"net/http"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/fixture"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestMalformedJSONFromAPluginFailsOnlyItsRequest(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.NewAgentDock("dock", "").Connect()
	testbed.FixturePlugin()
	d.Sh(`printf '#!/bin/sh\nexec fixture-plugin raw\n' >raw && nexusd plugin install raw`)
	arguments := func(field, bytes string) string {
		return must.Encode(fixture.RawRequest{Field: field, Bytes: []byte(bytes), Node: "dock"})
	}
	send := func(field, bytes string) testbed.CallResult { return d.Call("raw_send", arguments(field, bytes)) }
	contextHasAWarning := func() {
		t.Helper()
		check.Contains(t, d.Call("agentdock_context", "{}").Text(t), "INVALID_RESULT", `"dock"`)
	}

	for _, malformed := range []string{`{"a":`, `{} {}`, `{"progress":1,"a":tru}`, "\x00"} {
		for _, field := range []string{"body_json", "arguments_json", "input_json"} {
			send(field, malformed).Fails(t, "INVALID_ARGUMENT", field)
		}
		send("result_json", malformed).Fails(t, "INVALID_RESULT")
		send("value_json", malformed).Fails(t, "INVALID_RESULT")
		contextHasAWarning()
		params := `{"name":"raw_send","_meta":{"progressToken":1},"arguments":` +
			arguments("progress_json", malformed) + `}`
		answer := d.PostMCP(testbed.RPC("1", "tools/call", params),
			"Accept", "application/json, text/event-stream").Body
		check.Contains(t, answer, `"sent"`)
		check.Lacks(t, answer, "notifications/progress")
	}
	send("body_json", "\"\xff\"").Fails(t, "INVALID_ARGUMENT", "UTF-8")

	deep := strings.Repeat(`{"a":`, 300) + "1" + strings.Repeat("}", 300)
	check.Equal(t, "deep, but JSON", json.Valid([]byte(deep)), true)
	for _, field := range []string{"body_json", "arguments_json", "input_json"} {
		send(field, deep).Fails(t, "REQUEST_TOO_LARGE")
	}
	send("value_json", deep).Text(t)
	contextHasAWarning()
	check.Equal(t, "huge headers", d.WithToken("").Get("/raw").Status, http.StatusBadGateway)

	send("arguments_json", `{"node_id":"dock"}`).Text(t)
	check.Lacks(t, d.Process.Output.String(), "panic", "plugin failed")
}
