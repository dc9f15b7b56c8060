package storage

import (
	"net/http"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestImportingAFolderAgainReportsConflictsUntilItIsForced(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.Sh("mkdir one two; echo first >one/README.md; echo first >one/plan.md; echo second >two/README.md")
	d.Sh("nexusd recall import one")
	d.RecallEdit("append", "recall/docs/plan.md", `"append":"Mine."`).Text(t)
	check.Contains(t, d.Sh("nexusd recall import two"), "Conflict README.md: ", "another folder", "1 in conflict",
		"--overwrite")

	again := d.Sh("echo later >one/README.md; cd one && nexusd recall import .")
	check.Contains(t, again, "Conflict plan.md: It was changed in Recall.", "0 new, 1 updated")
	check.Contains(t, d.RecallRead("recall/docs/plan.md"), "Mine.")
	check.Contains(t, d.Sh("nexusd recall import one --overwrite"), "1 updated, 1 unchanged")
	check.Lacks(t, d.RecallRead("recall/docs/plan.md"), "Mine.")
}

const removedRecordID = "evo_00000000000000ff"

func (d *archivedBroker) importRemovedRecord() string {
	return d.postAsOwner("/v1/evolution/import",
		`{"record":`+strings.Replace(oldRecord, oldRecordID, removedRecordID, 1)+`}`)
}

func (d *archivedBroker) importFrom(source, text string) string {
	file := map[string]any{"path": "recall/receipt.md", "content": []byte(text), "source": source}
	return d.postAsOwner("/v1/recall/import", must.Encode(map[string]any{"files": []any{file}}))
}

func makeReceipts(d *archivedBroker) {
	d.importFrom("/vault/receipt.md", "one")
	d.importRemovedRecord()
	d.Sh("nexusd evolution remove " + removedRecordID)
	d.Sh("nexusd notes export kept-notes.age")
}

func useReceipts(d *archivedBroker) {
	check.Contains(d.T, d.importFrom("/other/receipt.md", "two"), "another folder")
	check.Contains(d.T, d.importFrom("/vault/receipt.md", "two"), "updated")
	check.Contains(d.T, d.importRemovedRecord(), "removed here")
	check.Contains(d.T, d.ShFails(`nexusd plugin config notes identity_file="$PWD/key.txt"`), "an earlier export needs")
}

func makeVaults(d *archivedBroker) {
	d.Sh("mkdir vault-a vault-b && echo '[[Elsewhere]]' > vault-a/Home.md && echo pixels > vault-a/cat.png && " +
		"echo far > vault-b/Elsewhere.md && nexusd recall import vault-a --into vaults/a && " +
		"nexusd recall import vault-b --into vaults/b")
}

func useVaults(d *archivedBroker) {
	d.checkCall("recall_maintain", `{"action":"lint","prefix":"recall/vaults"}`, "The link to Elsewhere is broken")
	check.Contains(d.T, d.Sh("nexusd recall export vault-out --from vaults/a && cat vault-out/cat.png"), "pixels")
}

// makeMove leaves Recall stopped in the middle of a move, so it comes after all else that needs Recall. If the move
// was too quick, the archive lacks its key, and must be written again.
func makeMove(d *archivedBroker) {
	d.Sh(`mkdir -p v/a && echo home > v/Home.md && for i in $(seq 200); do echo "[x](../Home.md)" > v/a/$i.md; done`)
	d.Sh("nexusd recall import v --into v")
	pid, cookies := d.Plugin("recall").PID, d.secrets["cookies"]
	account := d.WithToken("").Get("/console/account", "Cookie", cookies).Body
	form := testbed.Form("folder", "recall/v/b", "name", "c",
		"csrf_token", regexp.MustCompile(`name="csrf_token" value="(\w+)"`).FindStringSubmatch(account)[1])
	ended := testbed.Async(func() error {
		resp, err := d.WithToken("").Open(d.T.Context(), http.MethodPost, "/recall/library/move?path=recall/v/a",
			form.Encode(), "Cookie", cookies, "Content-Type", "application/x-www-form-urlencoded")
		if err == nil {
			err = resp.Body.Close()
		}
		return err
	})
	d.T.Cleanup(func() { <-ended })
	for !d.Call("recall_read", `{"path":"recall/v/b/c/1.md"}`).Succeeded() && len(ended) == 0 {
		continue // any pause would be too long
	}
	must.Do(syscall.Kill(pid, syscall.SIGSTOP))
}

func useMove(d *archivedBroker) {
	check.Eventually(d.T, "the rest of the move", func() bool {
		return strings.Contains(d.Call("recall_read", `{"path":"recall/v/b/c/99.md"}`).Body, "../../Home.md")
	})
}
