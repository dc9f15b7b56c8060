package notes

import (
	"crypto/hmac"
	"crypto/sha256"
	"fmt"
	"testing"
)

func TestEmptyTextErasesNoNote(t *testing.T) {
	f := newFixture(t)
	note := pageOfNote(f.do(writingOf("a.md", "hunter2", args{"title": "Router"})).ID)
	for _, blank := range []string{"", " \r\n\t", "\ufeff"} {
		contains(t, f.Visit(note, saving(f.Visit(note, "do", "edit").Body, "text", blank)...).Body, "The text is empty")
		f.refuses(writingOf("a.md", "---\ntitle: Router\n---\n"+blank, args{"overwrite": true}), codeMissingContent)
	}
	equal(t, f.body("a.md"), "hunter2")
}

func TestAnImportKnowsWhatWasDeletedUnderEarlierKeys(t *testing.T) {
	f := newFixture(t)
	var deleted []string
	previous := ""
	for round := range 3 {
		path := fmt.Sprint("notes/", round, ".md")
		f.importNote(path, importedNote("2025", "gone"), false)
		f.do(args{"action": "delete", "confirmed": true, "path": path})
		f.importNote(importedPath, importedNote(fmt.Sprint(2025+round), "text"), false)
		deleted = append(deleted, path)

		next := newIdentity().String()
		equal(t, f.setIdentityFile(keyFile(t, next+"\n"+previous)), nil)
		f.do(syncing)
		equal(t, f.setIdentityFile(keyFile(t, next)), nil)
		previous = next
		for _, path := range deleted {
			contains(t, f.importNote(path, importedNote("2025", "gone"), false), "deleted here")
		}
	}
	contains(t, f.importNote(importedPath, importedNote("2030", "newer"), false), `"updated"`)
}

func TestAReceiptSecretGivesTheDigestsOfItsIdentity(t *testing.T) {
	identity := newIdentity().String()
	keys := parseKeys(identity)
	mac := hmac.New(sha256.New, []byte(identity))
	mac.Write([]byte("nexusd import receipt path\na.md"))
	equal(t, keys[0].receiptSecret().digest("path", []byte("a.md")), mac.Sum(nil))
}
