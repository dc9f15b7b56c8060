package notes

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"regexp"
	"strings"
	"testing"

	"filippo.io/age"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

// as returns the same broker, as this caller uses it.
func (f *fixture) as(caller sdktest.Caller) *fixture {
	other := *f
	other.Host, other.caller = f.As(caller), caller
	return &other
}

func (f *fixture) identity() Identity {
	f.t.Helper()
	status, body, err := f.post("/v1/notes/identity", "")
	equal(f.t, fmt.Sprint(status, err), "200 <nil>")
	var identity Identity
	equal(f.t, json.Unmarshal([]byte(body), &identity), nil)
	return identity
}

func TestEachPersonHasNotesAndAKeyOfTheirOwn(t *testing.T) {
	admin := newFixture(t)
	ben := admin.as(admin.AddUser("ben", sdk.Member))
	id := ben.do(writingOf("a.md", "ben's text", args{"title": "Planted"})).ID
	status := admin.do(args{"action": "status", "status_action": "list"})
	equal(t, fmt.Sprintln(status.NotesCount, status.Notes, status.KeySource), "0 [] none\n")
	for _, query := range []string{"planted", id} {
		equal(t, len(admin.do(args{"action": "search", "query": query}).Results), 0)
	}
	admin.refuses(readingOf("a.md"), codeNotFound)
	equal(t, admin.Visit(pageOfNote(id), "do", "reveal").Status, http.StatusNotFound)
	code, _ := admin.CallBack("POST /v1/private-notes/read", `{"path":"a.md"}`, "notes.private")
	equal(t, code, http.StatusNotFound)
	_, fromNode := ben.CallBack("POST /v1/private-notes/read", `{"path":"a.md"}`, "notes.private")
	contains(t, fromNode, "ben's text")

	admin.do(writingOf("a.md", "the admin's text", nil))
	equal(t, admin.body("a.md")+", "+ben.body("a.md"), "the admin's text, ben's text")
	_, export, _ := ben.post("/v1/notes/export", "")
	opens := func(f *fixture) bool {
		_, err := age.Decrypt(strings.NewReader(export), must(age.ParseX25519Identity(f.identity().Identity)))
		return err == nil
	}
	equal(t, fmt.Sprint(opens(ben), opens(admin)), "true false")
}

func TestACredentialOrNodeMadeByAnotherReachesNoNotes(t *testing.T) {
	f := newFixture(t)
	caller := f.AddUser("ben", sdk.Member)
	f.as(caller).do(writingOf("a.md", "text", nil))
	caller.Token, caller.Permissions = "laptop", []string{"notes.private"}
	equal(t, f.as(caller).body("a.md"), "text")
	caller.Delegated = true
	_, err := f.Call(caller, toolName, readingOf("a.md"))
	equal(t, sdk.Code(err), "UNKNOWN_TOOL")
	status, _ := f.As(caller).CallBack("POST /v1/private-notes/read", `{"path":"a.md"}`, "notes.private")
	equal(t, status, http.StatusForbidden)
}

func TestTheIdentityFileNeitherOpensNorLocksOthersNotes(t *testing.T) {
	first := newFixture(t)
	ben := first.as(first.AddUser("ben", sdk.Admin))
	first.do(writingOf("a.md", "first", nil))
	ben.do(writingOf("a.md", "before", nil))
	own := ben.identity()
	path := keyFile(t, newIdentity().String())
	equal(t, first.setIdentityFile(path), nil)
	first.restart(true)
	equal(t, first.do(syncing).Recipient != own.Recipient, true)
	equal(t, ben.do(syncing).Recipient, own.Recipient)
	lacks(t, ben.Visit(listPage).Body, "key file")

	equal(t, os.Remove(path), nil)
	first.refuses(checking, codeIdentityInvalid)
	equal(t, ben.body("a.md"), "before")
	equal(t, ben.identity(), own)
}

func TestTheEditorDoesNotCountOthersWrites(t *testing.T) {
	f := newFixture(t)
	written := f.do(writingOf("a.md", "text", nil))
	seen := regexp.MustCompile(`name="seen" value="(\d+)"`).FindStringSubmatch(
		f.Visit(pageOfNote(written.ID), "do", "edit").Body)[1]
	equal(t, seen != fmt.Sprint(f.vault.cached.Load().byPath[written.Path].version), true)
}

func TestMemoryForgetsAUserWhoHasLeft(t *testing.T) {
	f := newFixture(t)
	for _, name := range []string{"stays", "disabled", "removed"} {
		f.as(f.AddUser(name, sdk.Member)).do(writingOf("a.md", "text", nil))
	}
	f.DisableUser("user_disabled", true)
	f.RemoveUser("user_removed")
	f.inside(f.vaults.forgetAbsent)
	var kept []any
	for id := range f.vaults.others.Range {
		kept = append(kept, id)
	}
	equal(t, kept, []any{"user_stays"})
	f.DisableUser("user_disabled", false)
	equal(t, f.as(sdktest.Caller{UserID: "user_disabled"}).body("a.md"), "text")
}
