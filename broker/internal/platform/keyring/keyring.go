// Package keyring derives all of a broker's signing and encryption keys from one secret, the sealing key.
package keyring

import (
	"bytes"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/nexusd/nexusd/internal/atomicfile"
	"github.com/nexusd/nexusd/internal/seal"
)

// File is the name of the sealing key's file in a data directory.
const File = "sealing.key"

// Keyring holds the sealing key.
type Keyring struct{ secret []byte }

// Parse reads a key file's contents. It ignores what an editor adds to a key that was put back by hand.
func Parse(file []byte) Keyring {
	return Keyring{bytes.TrimSpace(bytes.TrimPrefix(file, []byte("\ufeff")))}
}

// Load reads a key file. If it is missing and create is set, Load makes one.
func Load(path string, create bool) (Keyring, error) {
	file, err := os.ReadFile(path)
	if create && errors.Is(err, os.ErrNotExist) {
		file = []byte(rand.Text() + rand.Text() + "\n")
		if err = Save(path, file); errors.Is(err, os.ErrExist) { // a broker that shares the file was first
			file, err = os.ReadFile(path)
		} else if err != nil {
			return Keyring{}, fmt.Errorf("cannot write a new sealing key to %s: %w", path, err)
		}
	}
	if err != nil {
		return Keyring{}, fmt.Errorf("the database needs its sealing key; restore the file from a backup: %w", err)
	}
	keys := Parse(file)
	if len(keys.secret) < 32 {
		return Keyring{}, fmt.Errorf("%s is too short to be a sealing key; restore it from a backup", path)
	}
	return keys, nil
}

// Save writes a key file, and never replaces one.
func Save(path string, file []byte) error {
	return atomicfile.WriteNew(path, 0o600, func(w io.Writer) error {
		_, err := w.Write(file)
		return err
	})
}

// Secret returns the sealing key itself. Only a backup needs it.
func (k Keyring) Secret() string { return string(k.secret) }

// Key returns the 32-byte key for purpose. Stored data depends on it, so a purpose must never be reworded.
func (k Keyring) Key(purpose string) []byte { return Sign(k.secret, purpose) }

// Sealer encrypts with the key for purpose.
func (k Keyring) Sealer(purpose string) seal.Sealer { return seal.New(k.Key(purpose)) }

// Sign returns the HMAC-SHA256 of text under key.
func Sign(key []byte, text string) []byte {
	mac := hmac.New(sha256.New, key)
	mac.Write([]byte(text))
	return mac.Sum(nil)
}
