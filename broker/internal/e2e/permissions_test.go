package e2e

import (
	"strings"
	"testing"
)

func TestAStandardPermissionComesOnlyWithATokenThatIsNotNarrowed(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	for i, flags := range []string{
		"+", "+--expires 1h", "+--tool private_note_manage --read-only", "+--read-only --permission notes.private",
		"---without notes.private", "---read-only", "---tool '*'", "---node tag:lab",
		"---permission notes.private --without notes.private",
	} {
		names := h.as(h.newToken(strings.Repeat("t", i+1) + " " + flags[1:])).names()
		equal(t, flags, strings.Contains(names, "private_note_manage"), flags[0] == '+')
	}
	contains(t, h.refused("nexusd token create typo --without note.private"), "No plugin has the permission")
}
