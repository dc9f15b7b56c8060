package operations

import (
	"testing"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestAServiceKeepsItsShareFlagsAndIsolation(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, func(c *broker.Config) { c.SelfSigned = false })
	u := newUserHome(t)
	u.Sh(b.NewPairingCode().Command + " --name n")
	installed := u.Sh("mkdir in out && AGENTLINK_SHARE_HIDDEN=true AGENTLINK_SHARE_WRITE=in:out " +
		"agentlink service install --json --isolation credential -- cat")
	definition := u.Sh("cat '" + must.Decode[struct{ Definition string }](installed).Definition + "'")
	check.Contains(t, definition, "--share-hidden=true", "--isolation=credential", "--share-write=/", "/in", "/out")
}
