package e2e

import (
	"net/http"
	"testing"
)

func (c client) sessionWorks(session []string) bool {
	return c.post(rpc("1", "ping", "{}"), session...).status == http.StatusOK
}

func TestADeletedSessionStaysDeletedAfterACrash(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	deleted, open := h.beginSession(), h.beginSession()
	other := h.as(h.newToken("other"))
	equal(t, "another's DELETE", other.do(http.MethodDelete, "/mcp", "", open...).status, http.StatusNotFound)
	equal(t, "its own DELETE", h.do(http.MethodDelete, "/mcp", "", deleted...).status, http.StatusNoContent)
	h.crashBroker()
	equal(t, "the deleted session", h.sessionWorks(deleted), false)
	equal(t, "the open session", h.sessionWorks(open), true)
}
