package e2e

import (
	"encoding/json"
	"net/http"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/e2e/fixture"
)

func TestMalformedJSONFromAPluginFailsOnlyItsRequest(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	h.newDock("dock", "").connect()
	h.sh(`printf '#!/bin/sh\nexec fixture-plugin raw\n' >raw && nexusd plugin install raw`)
	arguments := func(field, bytes string) string {
		return encode(fixture.RawRequest{Field: field, Bytes: []byte(bytes), Node: "dock"})
	}
	send := func(field, bytes string) outcome { return h.call("raw_send", arguments(field, bytes)) }
	contextHasAWarning := func() {
		t.Helper()
		contains(t, h.call("agentdock_context", "{}").text(t), "INVALID_RESULT", `"dock"`)
	}

	for _, malformed := range []string{`{"a":`, `{} {}`, `{"progress":1,"a":tru}`, "\x00"} {
		for _, field := range []string{"body_json", "arguments_json", "input_json"} {
			send(field, malformed).fails(t, "INVALID_ARGUMENT", field)
		}
		send("result_json", malformed).fails(t, "INVALID_RESULT")
		send("value_json", malformed).fails(t, "INVALID_RESULT")
		contextHasAWarning()
		params := `{"name":"raw_send","_meta":{"progressToken":1},"arguments":` + arguments("progress_json",
			malformed) + `}`
		answer := h.post(rpc("1", "tools/call", params), "Accept", "application/json, text/event-stream").body
		contains(t, answer, `"sent"`)
		lacks(t, answer, "notifications/progress")
	}
	send("body_json", "\"\xff\"").fails(t, "INVALID_ARGUMENT", "UTF-8")

	deep := strings.Repeat(`{"a":`, 300) + "1" + strings.Repeat("}", 300)
	equal(t, "deep, but JSON", json.Valid([]byte(deep)), true)
	for _, field := range []string{"body_json", "arguments_json", "input_json"} {
		send(field, deep).fails(t, "REQUEST_TOO_LARGE")
	}
	send("value_json", deep).text(t)
	contextHasAWarning()
	equal(t, "huge headers", h.as("").get("/raw").status, http.StatusBadGateway)

	send("arguments_json", `{"node_id":"dock"}`).text(t)
	lacks(t, h.broker.output.String(), "panic", "plugin failed")
}
