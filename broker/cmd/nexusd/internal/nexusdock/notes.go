package nexusdock

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path"
	"strings"

	"filippo.io/age"
	"golang.org/x/text/unicode/norm"

	"github.com/nexusd/nexusd/plugins/notes"
)

// privateNotes prefers a note's plaintext, since NexusDock serves only that and its age file may be older.
// Age files are opened here, in memory, so that the old key never reaches the broker.
func privateNotes(from *folder, keys []age.Identity) (items []item) {
	var plain, encrypted []string
	from.walk(privateDir, func(name string) bool {
		extension := strings.ToLower(path.Ext(name))
		switch {
		case within(name, plainDir) && extension == ".md":
			plain = append(plain, name)
		case within(name, encryptedDir) && extension == ".age":
			encrypted = append(encrypted, name)
		case strings.EqualFold(name, identityName):
			keys = append(keys, ownIdentity(from, name)...)
		default:
			return false
		}
		return true
	})
	taken := map[string]string{}
	add := func(name, notePath string, backup bool, open func(file) (file, error)) {
		taken[notePath] = name
		items = append(items, item{from, name, notes.ImportPath, &from.report.Notes,
			func(f file) (map[string]any, error) {
				f, err := open(f)
				if err != nil {
					return nil, err
				}
				text, err := f.text()
				return map[string]any{"path": notePath, "content": text, "modified": f.modified, "backup": backup}, err
			}})
	}
	for _, name := range plain {
		if other := taken[notePath(name)]; other != "" {
			from.leaveOut(name, "Its name is another spelling of "+other+".")
			continue
		}
		if info, err := from.Stat(name); err == nil && info.Size() == 0 {
			from.leaveOut(name, "It is empty. If there is an encrypted copy, that is taken instead.")
			continue
		}
		add(name, notePath(name), false, func(f file) (file, error) { return f, nil })
	}
	for _, name := range encrypted {
		if p := notePath(strings.TrimSuffix(name, path.Ext(name))); taken[p] == "" {
			add(name, p, true, func(f file) (file, error) { return decrypt(f, keys) })
		}
	}
	return items
}

// notePath takes a name below plainDir or encryptedDir.
func notePath(name string) string {
	parts := strings.SplitN(name, "/", 3)
	return "notes/" + norm.NFC.String(parts[len(parts)-1])
}

func decrypt(f file, keys []age.Identity) (file, error) {
	if len(keys) == 0 {
		return f, problem("It is encrypted, and there is no key. Name NexusDock's " + path.Base(identityName) +
			" with --identity.")
	}
	plaintext, err := age.Decrypt(bytes.NewReader(f.content), keys...)
	if _, ok := errors.AsType[*age.NoIdentityMatchError](err); ok {
		return f, problem("It is encrypted to another key. Name that one with --identity.")
	}
	if err == nil {
		f.content, err = readAll(plaintext)
	}
	if err != nil { // age's own error may quote the file
		return f, problem("It is damaged, or not an age file.")
	}
	return f, nil
}

func ownIdentity(from *folder, name string) (keys []age.Identity) {
	f, err := from.read(name)
	if err == nil {
		keys, err = parseIdentities(f)
	}
	if err != nil {
		from.leaveOut(name, causeOf(err))
		return nil
	}
	from.leaveOut(name, "The key only opens the old age files. Notes are encrypted to this broker's key.")
	return keys
}

// readIdentityFile also takes a pipe, so that a key need not be on disk.
func readIdentityFile(name string) (keys []age.Identity, err error) {
	if name == "" {
		return nil, nil
	}
	if strings.HasPrefix(strings.ToUpper(name), "AGE-SECRET-KEY-") { // an error of Open would repeat it
		return nil, errors.New("--identity takes the name of a file, not the key itself")
	}
	opened, err := os.Open(name)
	if err != nil {
		return nil, fmt.Errorf("--identity: %w", err)
	}
	defer opened.Close()
	content, err := readAll(opened)
	if err == nil {
		keys, err = parseIdentities(file{content: content})
	}
	if err != nil {
		return nil, fmt.Errorf("--identity %s: %w", name, err)
	}
	return keys, nil
}

func parseIdentities(f file) (keys []age.Identity, err error) {
	text, err := f.text()
	if err == nil {
		keys, err = age.ParseIdentities(bytes.NewReader(text))
	}
	if err != nil { // it could quote a secret
		return nil, problem("It is not an age identity: lines of AGE-SECRET-KEY-..., with no passphrase.")
	}
	return keys, nil
}
