package protocol

import (
	"net/http"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
)

func TestADeletedSessionStaysDeletedAfterACrash(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	deleted := d.NewSession()
	open := d.NewSession()
	other := d.WithToken(d.NewToken("other"))
	check.Equal(t, "another's DELETE", other.Do(http.MethodDelete, "/mcp", "", open...).Status, http.StatusNotFound)
	check.Equal(t, "its own DELETE", d.Do(http.MethodDelete, "/mcp", "", deleted...).Status, http.StatusNoContent)
	d.CrashAndRestart()
	check.Equal(t, "the deleted session", d.SessionWorks(deleted), false)
	check.Equal(t, "the open session", d.SessionWorks(open), true)
}
