package recall

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

func (m memory) importDir(dir string, overwrite bool) Report {
	m.t.Helper()
	report, err := m.folder(dir).Import(m.t.Context(), "", overwrite)
	equal(m.t, "import", err, nil)
	return report
}

func (m memory) save(dir, name, text string) {
	equal(m.t, "write", os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600), nil)
}

func (m memory) holds(name, want string) {
	m.t.Helper()
	equal(m.t, name, strings.TrimSpace(m.call("recall_read", args{"path": "recall/docs/" + name}).text("recall.body")),
		want)
}

// forgetReceipts leaves documents as an import that kept none did.
func (m memory) forgetReceipts(names ...string) {
	p := New()
	sdk.AddTool(p, sdk.Tool{Name: "forget"}, func(ctx context.Context, _ struct{}) (string, error) {
		var ops []sdk.Op
		for _, name := range names {
			key := "receipt/recall/docs/" + name
			if _, err := sdk.Get(ctx, key); err != nil {
				return "", err
			}
			ops = append(ops, sdk.Delete(key))
		}
		_, err := sdk.Apply(ctx, ops...)
		return "", err
	})
	equal(m.t, "install", m.Install(p), nil)
	_, err := m.Call(sdktest.Owner, "forget", nil)
	equal(m.t, "forget", err, nil)
}

func TestImportingAgainKeepsWhatWasEditedMovedOrDeleted(t *testing.T) {
	m := newMemory(t)
	dir := folderOf(t, map[string]string{
		"edited.md": "a", "both.md": "b", "deleted.md": "c", "purged.md": "d", "moved.md": "e", "saved.md": "f",
		"restored.md": "g",
	})
	m.importDir(dir, false)
	m.put("recall/docs/edited.md", "mine", "recall/docs/both.md", "mine", "recall/docs/restored.md", "mine")
	m.write("restore", "recall/docs/restored.md", "revision", 1)
	m.write("delete", "recall/docs/deleted.md")
	m.write("delete", "recall/docs/purged.md")
	equal(t, "purge", m.do(t.Context(), PurgePath, PurgeRequest{"recall/docs/purged.md"}, &Purged{}),
		nil)
	m.Visit(below("move", "recall/docs/moved.md"), "folder", "recall/docs", "name", "there.md")
	for _, name := range []string{"both.md", "saved.md", "restored.md"} {
		m.save(dir, name, "theirs")
	}

	report := m.importDir(dir, false)
	equal(t, "the counts", fmt.Sprint(report.Created, report.Updated, len(report.Kept)), "0 2 5")
	contains(t, fmt.Sprint(report.Kept), "{edited.md It was changed in Recall.",
		"{both.md It was changed both in Recall and in the folder.",
		"{deleted.md It was deleted", "{purged.md It was deleted", "{moved.md It was moved to recall/docs/there.md")
	for name, want := range map[string]string{
		"edited.md": "mine", "both.md": "mine", "saved.md": "theirs", "restored.md": "theirs",
	} {
		m.holds(name, want)
	}
	for _, name := range []string{"deleted.md", "purged.md", "moved.md"} {
		m.refused("recall_read", args{"path": "recall/docs/" + name}, sdk.NotFound)
	}

	equal(t, "forced", m.importDir(dir, true), Report{Created: 3, Updated: 2, Unchanged: 2, Into: "recall/docs"})
	m.save(dir, "both.md", "later")
	equal(t, "after that", m.importDir(dir, false).Updated, 1)
}

func TestTwoFoldersFilesOfOneNameConflict(t *testing.T) {
	m := newMemory(t)
	first := folderOf(t, map[string]string{"README.md": "one"})
	second := folderOf(t, map[string]string{"README.md": "two"})
	m.importDir(first, false)
	contains(t, fmt.Sprint(m.importDir(second, false).Kept), "README.md", "another folder")
	m.holds("README.md", "one")

	link := filepath.Join(t.TempDir(), "link")
	equal(t, "link", os.Symlink(first, link), nil)
	m.save(first, "README.md", "one, later")
	equal(t, "the first folder by another path", m.importDir(link, false).Updated, 1)

	m.importDir(second, true)
	equal(t, "the first, once the second has taken over", len(m.importDir(first, false).Kept), 1)
	m.holds("README.md", "two")
}

func TestAnExportCanBeEditedAndImportedAndUndoesNoLaterEdit(t *testing.T) {
	m := newMemory(t)
	vault := folderOf(t, map[string]string{"imported.md": "a"})
	m.importDir(vault, false)
	m.put("recall/docs/saved.md", "b", "recall/docs/edited.md", "c")
	var out string
	for range 2 * maxCopies {
		out = t.TempDir()
		_, err := m.folder(out).Export(t.Context(), false)
		equal(t, "export", err, nil)
	}
	m.save(vault, "imported.md", "from the vault")
	equal(t, "the vault, after many exports", m.importDir(vault, false).Updated, 1)
	m.save(out, "recall/docs/saved.md", "from the export")
	m.put("recall/docs/edited.md", "mine")
	_, err := m.folder(out).Export(t.Context(), false) // it leaves the files that differ
	equal(t, "export", err, nil)
	m.importDir(out, false)
	for name, want := range map[string]string{
		"imported.md": "from the vault", "saved.md": "from the export", "edited.md": "mine",
	} {
		m.holds(name, want)
	}
}

func TestAnImportReplacesOnlyTextThatItsFolderHas(t *testing.T) {
	for seed := range uint64(8) {
		m := newMemory(t)
		random := rand.New(rand.NewPCG(seed, 1))
		dirs := []string{t.TempDir(), t.TempDir()}
		// Every text is unique, and belongs to whoever wrote it: a folder, or Recall, which is 2.
		files := []string{"", ""}
		text := ""
		author := -1
		for step := range 30 {
			who := random.IntN(3)
			fresh := fmt.Sprint("text ", step)
			switch {
			case who == 2 && random.IntN(3) == 0:
				m.put("recall/docs/a.md", fresh)
				text, author = fresh, who
			case who == 2:
			case files[who] == "" || random.IntN(2) == 0:
				m.save(dirs[who], "a.md", fresh)
				files[who] = fresh
			default:
				overwrite := random.IntN(4) == 0
				takes := overwrite || author == -1 || author == who
				equal(t, fmt.Sprint("reported at step ", step, " of seed ", seed),
					len(m.importDir(dirs[who], overwrite).Kept) == 0, takes)
				if takes {
					text, author = files[who], who
				}
				m.holds("a.md", text)
			}
		}
	}
}

func TestDocumentsImportedWithoutAReceiptAreJudgedByTheirRevisions(t *testing.T) {
	m := newMemory(t)
	dir := folderOf(t, map[string]string{"edited.md": "a", "saved.md": "b", "README.md": "c"})
	m.importDir(dir, false)
	m.forgetReceipts("edited.md", "saved.md", "README.md")
	m.put("recall/docs/edited.md", "mine")
	_, err := m.folder(t.TempDir()).Export(t.Context(), false)
	equal(t, "export", err, nil)

	other := folderOf(t, map[string]string{"README.md": "another"})
	then := time.Now().Add(-time.Hour)
	equal(t, "time", os.Chtimes(filepath.Join(other, "README.md"), then, then), nil)
	contains(t, fmt.Sprint(m.importDir(other, false).Kept), "another folder")

	m.save(dir, "saved.md", "theirs")
	report := m.importDir(dir, false)
	equal(t, "the counts", fmt.Sprint(report.Updated, report.Unchanged, len(report.Kept)), "1 1 1")
	m.holds("edited.md", "mine")
	m.holds("saved.md", "theirs")

	m.save(other, "README.md", "another, and new")
	equal(t, "once its folder is known", len(m.importDir(other, false).Kept), 1)
}

func TestAFolderWhoseFilesAllChangeIsUpdatedWhole(t *testing.T) {
	m := newMemory(t)
	dir := t.TempDir()
	for _, text := range []string{"one", "two"} {
		for i := range 130 {
			m.save(dir, fmt.Sprint(i, ".md"), text)
		}
		report := m.importDir(dir, false)
		equal(t, text, report.Created+report.Updated, 130)
	}
}

func TestExportsDoNotMakeAMovedFolderUnknown(t *testing.T) {
	m := newMemory(t)
	dir := folderOf(t, map[string]string{"a.md": "a"})
	m.importDir(dir, false)
	moved := filepath.Join(t.TempDir(), "moved")
	equal(t, "move", os.Rename(dir, moved), nil)
	m.importDir(moved, false)
	for range 2 * maxCopies {
		_, err := m.folder(t.TempDir()).Export(t.Context(), false)
		equal(t, "export", err, nil)
	}
	m.save(moved, "a.md", "later")
	equal(t, "updated", m.importDir(moved, false).Updated, 1)
}

func TestANewerFolderDoesNotReplaceADocumentThatHasNoReceipt(t *testing.T) {
	m := newMemory(t)
	first := folderOf(t, map[string]string{"README.md": "one", "a.md": "a"})
	m.importDir(first, false)
	m.forgetReceipts("README.md", "a.md")

	second := folderOf(t, map[string]string{"README.md": "two", "b.md": "b"})
	for range 2 { // the second time, b.md matches a document too
		contains(t, fmt.Sprint(m.importDir(second, false).Kept), "README.md", "another folder")
		m.holds("README.md", "one")
	}

	moved := filepath.Join(t.TempDir(), "moved")
	equal(t, "move", os.Rename(first, moved), nil)
	m.save(moved, "README.md", "one, later")
	equal(t, "its own folder, elsewhere", m.importDir(moved, false).Updated, 1)
}

func TestAnImportWithoutSourcesUpdatesADocumentThatHasNoReceipt(t *testing.T) {
	m := newMemory(t)
	for _, text := range []string{"one", "two"} {
		batch := Batch{Files: []File{{Path: "recall/docs/a.md", Content: []byte(text)}}}
		equal(t, "import", m.do(t.Context(), ImportPath, batch, &ImportAnswer{}), nil)
		m.holds("a.md", text)
		m.forgetReceipts("a.md")
	}
}
