package console

import (
	"net/http"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestAToolsFormNeverSwitchesToAnotherNode(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	typed := mock.Echo
	typed.InputSchema = []byte(`{"type":"object","properties":{"s":{"type":"string"}}}`)
	first := b.NewNode("first", testbed.WithTools(typed))
	second := b.NewNode("second", testbed.WithTools(typed))
	web := b.SignInOwner()
	call := func(node string, more ...string) testbed.Response {
		return web.Submit("/console/tools/echo",
			append(more, "do", "call", "field.node_id", must.Encode(node), "field.s", "kept")...)
	}
	call(second.NodeID).Contains(t, http.StatusOK, "Succeeded", " selected>second")
	web.Submit("/console/tools/echo", "do", "call", "field.node_id", "third").Contains(t, http.StatusNotFound,
		"is gone")
	call(first.NodeID, "more", `{"node_id":"second"}`).Contains(t, http.StatusBadRequest, "Give it once")

	b.ChangeNode("second", fleet.Change{Enabled: new(false)})
	refused := call(second.NodeID)
	refused.Contains(t, http.StatusForbidden, "The node second is gone", `<option value="">Choose`, "kept</textarea>")
	linked := web.Get("/console/tools/echo?node=second")
	linked.Contains(t, http.StatusForbidden, "The node second is gone")
	check.Lacks(t, refused.Body+linked.Body, " selected", "Succeeded")

	b.Manage(http.MethodDelete, "/v1/nodes/second", nil, nil)
	call(second.NodeID).Contains(t, http.StatusNotFound, "is gone: it was removed", `<option value="">Choose`)
	b.ChangeNode("first", fleet.Change{Enabled: new(false)})
	call(first.NodeID).Contains(t, http.StatusForbidden, "The node first is gone")
}

func TestAToolsSecretArgumentIsAPasswordFieldAndIsNotShownAgain(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	typed := mock.Echo
	typed.InputSchema = []byte(`{"type":"object","properties":{"a":{"type":"string","format":"password"},` +
		`"b":{"type":"string","writeOnly":true}}}`)
	n := b.NewNode("n", testbed.WithTools(typed))
	refused := b.SignInOwner().Submit("/console/tools/echo",
		"do", "call", "field.node_id", must.Encode(n.NodeID), "field.a", "planted", "field.b", "planted", "more", "{")
	refused.Contains(t, http.StatusBadRequest, `name="field.a" type="password"`, `name="field.b" type="password"`)
	check.Lacks(t, refused.Body, "planted")
}
