package e2e

import (
	"net/http"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
)

func TestAToolsFormNeverSwitchesToAnotherNode(t *testing.T) {
	t.Parallel()
	w, typed := newWorld(t), echo
	typed.InputSchema = []byte(`{"type":"object","properties":{"s":{"type":"string"}}}`)
	first, second := w.newNode("first", serving(typed)), w.newNode("second", serving(typed))
	v := w.newOwner()
	call := func(node string, more ...string) response {
		return v.submit("/console/tools/echo",
			append(more, "do", "call", "field.node_id", encode(node), "field.s", "kept")...)
	}
	call(second.NodeID).says(t, http.StatusOK, "Succeeded", " selected>second")
	v.submit("/console/tools/echo", "do", "call", "field.node_id", "third").says(t, http.StatusNotFound, "is gone")
	call(first.NodeID, "more", `{"node_id":"second"}`).says(t, http.StatusBadRequest, "Give it once")

	w.change("second", fleet.Change{Enabled: new(false)})
	refused := call(second.NodeID)
	refused.says(t, http.StatusForbidden, "The node second is gone", `<option value="">Choose`, "kept</textarea>")
	linked := v.get("/console/tools/echo?node=second")
	linked.says(t, http.StatusForbidden, "The node second is gone")
	lacks(t, refused.body+linked.body, " selected", "Succeeded")

	w.manage(http.MethodDelete, "/v1/nodes/second", nil, nil)
	call(second.NodeID).says(t, http.StatusNotFound, "is gone: it was removed", `<option value="">Choose`)
	w.change("first", fleet.Change{Enabled: new(false)})
	call(first.NodeID).says(t, http.StatusForbidden, "The node first is gone")
}

func TestAToolsSecretArgumentIsAPasswordFieldAndIsNotShownAgain(t *testing.T) {
	t.Parallel()
	w, typed := newWorld(t), echo
	typed.InputSchema = []byte(`{"type":"object","properties":{"a":{"type":"string","format":"password"},` +
		`"b":{"type":"string","writeOnly":true}}}`)
	n := w.newNode("n", serving(typed))
	refused := w.newOwner().submit("/console/tools/echo",
		"do", "call", "field.node_id", encode(n.NodeID), "field.a", "planted", "field.b", "planted", "more", "{")
	refused.says(t, http.StatusBadRequest, `name="field.a" type="password"`, `name="field.b" type="password"`)
	lacks(t, refused.body, "planted")
}
