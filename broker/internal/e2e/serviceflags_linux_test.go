package e2e

import (
	"testing"

	"github.com/nexusd/nexusd/broker"
)

func TestAServiceKeepsShareHiddenAndIsolation(t *testing.T) {
	t.Parallel()
	w, d := newWorld(t, func(c *broker.Config) { c.SelfSigned = false }), newUserHome(t)
	d.sh(w.newCode().Command + " --name n")
	installed := d.sh("AGENTLINK_SHARE_HIDDEN=true agentlink service install --json --isolation credential -- cat")
	definition := d.sh("cat '" + decode[struct{ Definition string }](installed).Definition + "'")
	contains(t, definition, "--share-hidden=true", "--isolation=credential")
}
