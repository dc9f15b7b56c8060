package access

import (
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
)

func TestADefaultPermissionComesOnlyWithATokenThatIsNotNarrowed(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	for i, flags := range []string{
		"+", "+--expires 1h", "+--tool private_note_manage --read-only", "+--read-only --permission notes.private",
		"---without notes.private", "---read-only", "---tool '*'", "---node tag:lab",
		"---permission notes.private --without notes.private",
	} {
		names := d.WithToken(d.NewToken(strings.Repeat("t", i+1) + " " + flags[1:])).ToolNames()
		check.Equal(t, flags, strings.Contains(names, "private_note_manage"), flags[0] == '+')
	}
	check.Contains(t, d.ShFails("nexusd token create typo --without note.private"), "No plugin has the permission")
}
