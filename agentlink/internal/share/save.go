package share

import (
	"crypto/rand"
	"encoding/hex"
	"os"
	"path/filepath"
)

// Save writes a whole file, and returns its absolute path. While it works, a note in
// Options.SaveDir names its part, so that RemoveUnsaved finds what a crash has left.
func (f *Folders) Save(t Target, content []byte) (string, error) {
	path, err := f.CheckTarget(t)
	if err != nil {
		return "", err
	}
	var random [16]byte
	_, _ = rand.Read(random[:]) // never fails
	id := hex.EncodeToString(random[:])
	// The write goes on without its note, since the state's disk may be full while the share's is not.
	note := filepath.Join(f.saveDir, id)
	if os.MkdirAll(f.saveDir, 0o700) == nil {
		_ = os.WriteFile(note, []byte(path), 0o600)
		defer os.Remove(note)
	}
	part, err := f.OpenPart(t, id)
	if err != nil {
		return "", err
	}
	defer part.Discard()
	if _, err := part.file.Write(content); err != nil {
		return "", writeError(path, err)
	}
	return path, part.Commit(Attributes{})
}

// RemoveUnsaved removes the parts of the calls of Save that an earlier process did not finish.
func (f *Folders) RemoveUnsaved() {
	notes, _ := os.ReadDir(f.saveDir) // there is none before the first Save
	for _, entry := range notes {
		note := filepath.Join(f.saveDir, entry.Name())
		if path, err := os.ReadFile(note); err == nil {
			_ = f.RemovePart(string(path), entry.Name()) // it is no longer shared, and so out of reach
		}
		_ = os.Remove(note)
	}
}
