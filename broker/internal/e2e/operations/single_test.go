package operations

import (
	"net/http"
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
)

func TestASingleBrokerShowsNothingOfAClusterUnasked(t *testing.T) {
	testbed.NeedsOneBroker(t, "it is about what a single broker leaves out")
	t.Parallel()
	b := testbed.NewBroker(t)
	m := testbed.NewMachine(t, "NEXUS_DATA_DIR="+b.Config.DataDir)
	check.Contains(t, m.Sh("nexusd cluster list"), "This broker is in no cluster.")
	check.Equal(t, "its JSON", m.Sh("nexusd cluster list --json"), "[]\n")
	report := runDoctor(b, time.Second)
	check.Equal(t, "the doctor's findings", reported(report, "cluster")+reported(report, "database"), "")
	web := b.SignInOwner()
	check.Lacks(t, web.Get("/console/nodes").Body, "/console/brokers")
	check.Lacks(t, web.Get("/metrics").Body, "nexusd_member", "broker=")
	disabled := web.Submit("/console/nodes/"+b.Pair("n", b.URL).NodeID, "do", "disable")
	disabled.Contains(t, http.StatusSeeOther)
	check.Equal(t, "cookies for a notice", disabled.Header.Get("Set-Cookie"), "")
}
