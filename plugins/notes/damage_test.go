package notes

import (
	"archive/tar"
	"context"
	"fmt"
	"io"
	"strings"
	"testing"

	"filippo.io/age"

	"github.com/nexusd/nexusd/sdk"
)

// damage alters stored values, and has the plugin load them.
func (f *fixture) damage(alter func(string) string, keys ...string) {
	stored := f.stored()
	for _, key := range keys {
		f.inside(func(ctx context.Context) error {
			_, err := sdk.Apply(ctx, sdk.Put(key, []byte(alter(stored[key]))))
			return err
		})
	}
	f.restart(false)
}

func flipping(at int) func(string) string {
	return func(value string) string {
		altered := []byte(value)
		altered[(at+len(altered))%len(altered)] ^= 1
		return string(altered)
	}
}

func emptying(string) string { return "" }

func TestDamagedMetadataBlocksNoNoteAndLosesNoText(t *testing.T) {
	for name, alter := range map[string]func(string) string{
		"its end": flipping(-1), "its header": flipping(labelLength + 5), "all": emptying,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t)
			f.do(writingOf("a.md", "sound", nil))
			id := f.do(writingOf("b.md", "rescued", args{"title": "Bank"})).ID
			f.damage(alter, metadataKey(id))
			standIn := "notes/damaged/" + id + ".md"

			f.do(writingOf("c.md", "new", nil))
			equal(t, f.body("a.md")+f.body(standIn), "soundrescued")
			status := f.do(checking)
			equal(t, fmt.Sprint(status.NotesCount, status.Healthy, status.Damaged), "3 false ["+standIn+"]")

			reader := newIdentity()
			_, sealed, err := f.post("/v1/notes/export", fmt.Sprintf(`{"recipients":[%q]}`, reader.Recipient()))
			equal(t, err, nil)
			archive := tar.NewReader(must(age.Decrypt(strings.NewReader(sealed), reader)))
			for must(archive.Next()).Name != standIn {
				continue
			}
			contains(t, string(must(io.ReadAll(archive))), "title: 'Bank'", "rescued")

			f.do(writingOf(standIn, "again", args{"overwrite": true}))
			equal(t, f.do(checking).Healthy, true)
			equal(t, f.do(args{"action": "search", "query": "bank"}).Results[0].ID, id)
		})
	}
}

func TestADamagedLabelIsNoMissingKey(t *testing.T) {
	f := newFixture(t)
	f.damage(flipping(10), metadataKey(f.do(writingOf("a.md", "text", nil)).ID))
	equal(t, f.body("a.md"), "text")
}

func TestALostTextHoldsNoOtherNoteUnderTheOldKey(t *testing.T) {
	for name, keysOf := range map[string]func(id string) []string{
		"the text":     func(id string) []string { return []string{documentKey(id)} },
		"both records": func(id string) []string { return []string{documentKey(id), metadataKey(id)} },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t)
			id := f.do(writingOf("lost.md", "text", nil)).ID
			for i := range 5 {
				f.do(writingOf(fmt.Sprint(i, ".md"), "text", nil))
			}
			f.damage(emptying, keysOf(id)...)
			equal(t, f.setIdentityFile(keyFile(t, newIdentity().String())), nil)
			contains(t, f.refuses(syncing, codeFailed), id)
			equal(t, f.do(checking).UnderOldKeys, 1)

			f.do(args{
				"action": "delete", "confirmed": true,
				"path": f.do(args{"action": "search", "query": id}).Results[0].Path,
			})
			equal(t, f.do(syncing).EncryptedCount, 5)
			equal(t, f.do(checking).Healthy, true)
		})
	}
}
