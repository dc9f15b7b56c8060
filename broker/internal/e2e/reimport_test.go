package e2e

import (
	"strings"
	"testing"
)

func TestImportingAFolderAgainReportsConflictsUntilItIsForced(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	h.sh("mkdir one two; echo first >one/README.md; echo first >one/plan.md; echo second >two/README.md")
	h.sh("nexusd recall import one")
	h.recallEdit("append", "recall/docs/plan.md", `"append":"Mine."`).text(t)
	contains(t, h.sh("nexusd recall import two"), "Conflict README.md: ", "another folder", "1 in conflict",
		"--overwrite")

	again := h.sh("echo later >one/README.md; cd one && nexusd recall import .")
	contains(t, again, "Conflict plan.md: It was changed in Recall.", "0 new, 1 updated")
	contains(t, h.recallRead("recall/docs/plan.md"), "Mine.")
	contains(t, h.sh("nexusd recall import one --overwrite"), "1 updated, 1 unchanged")
	lacks(t, h.recallRead("recall/docs/plan.md"), "Mine.")
}

const removedRecordID = "evo_00000000000000ff"

func (k *kept) importRemovedRecord() string {
	return k.owns("/v1/evolution/import", `{"record":`+strings.Replace(oldRecord, oldRecordID, removedRecordID, 1)+`}`)
}

func (k *kept) importFrom(source, text string) string {
	file := map[string]any{"path": "recall/receipt.md", "content": []byte(text), "source": source}
	return k.owns("/v1/recall/import", encode(map[string]any{"files": []any{file}}))
}

func makeReceipts(k *kept) {
	k.importFrom("/vault/receipt.md", "one")
	k.importRemovedRecord()
	k.sh("nexusd evolution remove " + removedRecordID)
	k.sh("nexusd notes export kept-notes.age")
}

func useReceipts(k *kept) {
	contains(k.t, k.importFrom("/other/receipt.md", "two"), "another folder")
	contains(k.t, k.importFrom("/vault/receipt.md", "two"), "updated")
	contains(k.t, k.importRemovedRecord(), "removed here")
	contains(k.t, k.refused(`nexusd plugin config notes identity_file="$PWD/key.txt"`), "an earlier export needs")
}
