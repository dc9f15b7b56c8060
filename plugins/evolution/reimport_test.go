package evolution

import (
	"encoding/json"
	"testing"
)

func TestAnImportBringsNoRemovedRecordBackUnlessForced(t *testing.T) {
	c := newClient(t)
	const file = `{"evolution_id": "evo_0000000000000001", "type": "runbook", "statement": "Lesson.",
		"scope": "project",
		"project": "shop", "status": "verified", "policy_version": "v1", "revision": 7,
		"created_at": "2026-01-02T03:04:05Z", "updated_at": "2026-02-02T03:04:05Z"}`
	bring := func(overwrite bool) string {
		return c.do("POST", ImportPath, map[string]any{"record": json.RawMessage(file), "overwrite": overwrite}).body
	}
	bring(false)
	c.do("DELETE", RecordPath+idOf(1), nil)
	contains(t, bring(false), `"kept"`, "removed here")
	equal(t, "the record", c.do("GET", RecordPath+idOf(1), nil).status, 404)
	contains(t, bring(true), `"imported"`)
	c.apply(change(1, 7, "Lesson."))
	contains(t, bring(false), `"kept"`, "--overwrite")
	contains(t, bring(true), `"updated"`)
}
