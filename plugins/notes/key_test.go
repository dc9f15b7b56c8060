package notes

import (
	"archive/tar"
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"testing"

	"filippo.io/age"

	"github.com/nexusd/nexusd/sdk"
)

var (
	syncing  = args{"action": "maintain"}
	checking = args{"action": "status"}
)

func TestInitIsHarmless(t *testing.T) {
	f := newFixture(t)
	first := f.do(args{"action": "maintain", "maintenance_action": "init"})
	equal(t, first.IdentityCreated && strings.HasPrefix(first.Recipient, "age1"), true)
	f.do(writingOf("a.md", "text", nil))
	before := f.stored()
	for action, count := range map[string]int{"init": 0, "init-encryption": 0, "sync-encrypted": 1, "encrypt-all": 1} {
		equal(t, f.do(args{"action": "maintain", "maintenance_action": action}).maintenance,
			maintenance{envelope{}, "age/X25519", first.Recipient, false, count})
	}
	equal(t, f.stored(), before)
}

func TestSwitchingToAnOutsideKeySurvivesAStopHalfWay(t *testing.T) {
	f := newFixture(t)
	const count = rekeyNotes + 20
	for i := range count {
		f.do(writingOf(fmt.Sprint(i, ".md"), fmt.Sprint("text ", i), nil))
	}
	allReadable := func() {
		for i := range count {
			equal(t, f.body(fmt.Sprint(i, ".md")), fmt.Sprint("text ", i))
		}
	}
	id := f.do(readingOf("7.md")).ID
	oldKey := must(age.ParseX25519Identity(f.stored()[identityKey]))
	external := newIdentity()
	path := keyFile(t, "\ufeff# created: today\r\n"+external.String()+"\r\n")
	equal(t, f.setIdentityFile(path), nil)
	f.inside(func(ctx context.Context) error {
		return f.vault.update(ctx, func(x *index) (change, error) {
			return reencrypt(ctx, x.underOldKeys(), x.keys()[0])
		})
	})
	f.restart(false)
	halfWay := f.do(checking)
	equal(t, fmt.Sprint(halfWay.UnderOldKeys, halfWay.Healthy), "20 false")
	allReadable()

	// Another new key must not take over while some notes need the first.
	equal(t, f.setIdentityFile(keyFile(t, newIdentity().String())), nil)
	f.refuses(syncing, codeIdentityInvalid)
	equal(t, f.setIdentityFile(path), nil)

	equal(t, f.do(syncing).maintenance,
		maintenance{envelope{}, "age/X25519", external.Recipient().String(), false, count})
	allReadable()
	equal(t, f.do(readingOf("7.md")).ID, id)
	equal(t, f.do(checking).Healthy, true)
	stored := f.stored()
	delete(stored, headKey)
	equal(t, len(stored), 2*count)
	for _, record := range stored {
		sealed := strings.TrimPrefix(record, external.Recipient().String()[:labelLength]+"\n")
		_, withOld := age.Decrypt(strings.NewReader(sealed), oldKey)
		_, withNew := age.Decrypt(strings.NewReader(sealed), external)
		equal(t, withOld != nil && withNew == nil, true)
	}
}

func TestLargeNotesChangeKeyInSeveralBatches(t *testing.T) {
	f := newFixture(t)
	text := strings.Repeat("x", maxBody)
	for i := range 17 {
		f.do(writingOf(fmt.Sprint(i, ".md"), text, nil))
	}
	equal(t, f.setIdentityFile(keyFile(t, newIdentity().String())), nil)
	equal(t, f.do(syncing).EncryptedCount, 17)
	equal(t, f.body("16.md") == text, true)
}

func TestAMissingOrWrongKeyChangesNothing(t *testing.T) {
	f := newFixture(t)
	right := newIdentity()
	path := keyFile(t, right.String())
	equal(t, f.setIdentityFile(path), nil)
	f.do(writingOf("a.md", "text", nil))
	before := f.stored()
	equal(t, before[identityKey], "")
	locked := func(cause string) {
		t.Helper()
		for range 2 {
			for _, action := range []string{"search", "read", "write", "delete", "status", "maintain"} {
				text := f.refuses(writingOf("a.md", "new", args{
					"action": action, "query": "a", "overwrite": true, "maintenance_action": "init",
				}), codeIdentityInvalid)
				contains(t, text, cause)
				lacks(t, text, path, "AGE-SECRET-KEY-1")
			}
			for _, route := range []string{"export", "identity"} {
				status, _, err := f.post("/v1/notes/"+route, "")
				equal(t, err == nil && status >= http.StatusBadRequest, true)
			}
			f.restart(true)
		}
		equal(t, f.stored(), before)
	}
	needed := right.Recipient().String()[:labelLength]
	equal(t, os.Remove(path), nil)
	locked("no such file")
	equal(t, os.WriteFile(path, []byte(right.String()[:40]), 0o600), nil)
	locked("not as age-keygen writes it")
	equal(t, os.WriteFile(path, []byte(newIdentity().String()), 0o600), nil)
	locked(needed)
	equal(t, f.setIdentityFile(""), nil)
	locked(needed)
	equal(t, f.setIdentityFile(keyFile(t, right.String())), nil)
	equal(t, f.body("a.md"), "text")
}

func TestUnusableSettingsAreRefused(t *testing.T) {
	f := newFixture(t)
	equal(t, sdk.Code(f.setIdentityFile("key.txt")), sdk.InvalidArgument)
	for _, path := range []string{
		t.TempDir(), t.TempDir() + "/missing", keyFile(t, ""), keyFile(t, newIdentity().Recipient().String()),
	} {
		equal(t, sdk.Code(f.setIdentityFile(path)), codeIdentityInvalid)
	}
	equal(t, f.do(checking).KeySource, "none")
}

func TestRotatingAnOutsideKey(t *testing.T) {
	f := newFixture(t)
	old := newIdentity().String()
	next := must(age.GenerateHybridIdentity()).String()
	path := keyFile(t, old)
	equal(t, f.setIdentityFile(path), nil)
	f.do(writingOf("a.md", "text", nil))
	equal(t, os.WriteFile(path, []byte(next+"\n"+old), 0o600), nil)
	equal(t, f.do(syncing).Algorithm, "age/MLKEM768-X25519")
	equal(t, os.WriteFile(path, []byte(next), 0o600), nil)
	equal(t, f.body("a.md"), "text")
}

func TestExportToRecipients(t *testing.T) {
	f := newFixture(t)
	path := f.do(writingOf(strings.Repeat("长", 80)+"/-a b.md", "text", nil)).Path
	first := newIdentity()
	second := newIdentity()
	status, sealed, err := f.post("/v1/notes/export",
		fmt.Sprintf(`{"recipients":[%q,%q]}`, first.Recipient(), second.Recipient()))
	equal(t, fmt.Sprint(status, err), "200 <nil>")
	archive := tar.NewReader(must(age.Decrypt(strings.NewReader(sealed), second)))
	header := must(archive.Next())
	equal(t, fmt.Sprint(header.Name, header.FileInfo().Mode()), path+"-rw-------")
	equal(t, string(must(io.ReadAll(archive))), f.do(readingOf(path)).Content)
	contains(t, strings.Join(f.Audited(), "\n"), "notes.export 1 notes to "+second.Recipient().String()[:labelLength])

	for body, cause := range map[string]string{
		fmt.Sprintf(`{"recipients":[%q]}`, first): "Recipient 1 is not", `{"recipients":[""]}`: "Recipient 1 is not",
		`{"recipient":"age1"}`: "The body must",
		fmt.Sprintf(`{"recipients":[%q,%q]}`, first.Recipient(),
			must(age.GenerateHybridIdentity()).Recipient()): "cannot share",
	} {
		status, answer, err := f.post("/v1/notes/export", body)
		equal(t, fmt.Sprint(status, err), "400 <nil>")
		contains(t, answer, cause)
		lacks(t, answer, first.String())
	}
}

func TestAnExportThatFailsCannotPassForWhole(t *testing.T) {
	f := newFixture(t)
	f.do(writingOf("a.md", strings.Repeat("x", maxBody), nil))
	id := f.do(writingOf("b.md", "text", nil)).ID
	record := f.stored()[metadataKey(id)]
	f.inside(func(ctx context.Context) error {
		_, err := sdk.Apply(ctx, sdk.Put(metadataKey(id), []byte(record)), sdk.Put(documentKey(id), []byte("damaged")),
			sdk.Put(headKey, nil))
		return err
	})
	contains(t, f.refuses(readingOf("b.md"), codeFailed), id)
	status, _, err := f.post("/v1/notes/export", "")
	equal(t, fmt.Sprint(status, err), "200 unexpected EOF")
}
