package store

import (
	"bytes"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/nexusd/nexusd/internal/atomicfile"
)

const (
	// FormatKey holds the record that says what the others are.
	FormatKey = "format"
	// SecretFile holds the sealing key.
	SecretFile = "sealing.key"
)

type formatRecord struct {
	// Version rises before a migration begins, so that an older broker refuses what is half done.
	Version int `json:"version"`
	// Reached is set during a migration, to the last format that the data wholly had.
	Reached int `json:"reached,omitempty"`
	// KeyCheck recognises the sealing key that belongs to this database.
	KeyCheck []byte `json:"key_check"`
}

func readFormat(s Store) (record formatRecord, err error) {
	err = s.View(func(tx Tx) error {
		record, err = GetJSON[formatRecord](tx, FormatKey)
		return err
	})
	return record, err
}

func keyCheck(secret []byte) []byte { return Sign(secret, "key check") }

func (r formatRecord) checkVersion(holder string) error {
	if r.Version > Format() {
		return fmt.Errorf(
			"%s has data format %d, but this nexusd knows only up to %d; run the newer nexusd that wrote it, "+
				"or restore a backup from before the upgrade", holder, r.Version, Format())
	}
	return nil
}

// CheckDump says why a dump with this value of FormatKey and this sealing key would not open.
func CheckDump(format, secret []byte) error {
	var record formatRecord
	if json.Unmarshal(format, &record) != nil || !hmac.Equal(keyCheck(cleanSecret(secret)), record.KeyCheck) {
		return errors.New("it lacks a database, or that database's sealing key")
	}
	return record.checkVersion("it")
}

// cleanSecret undoes what an editor does to a key that was put back by hand.
func cleanSecret(file []byte) []byte {
	return bytes.TrimSpace(bytes.TrimPrefix(file, []byte("\ufeff")))
}

// checkFormat returns the sealing key, and makes one only for a new database.
func checkFormat(s Store, dataDir string) (secret []byte, err error) {
	record, err := readFormat(s)
	isNew := errors.Is(err, ErrNotFound)
	if err != nil && !isNew {
		return nil, err
	}
	if err := record.checkVersion(dataDir); err != nil {
		return nil, err
	}
	path := filepath.Join(dataDir, SecretFile)
	secret, err = os.ReadFile(path)
	if isNew && errors.Is(err, os.ErrNotExist) {
		secret = []byte(rand.Text() + rand.Text() + "\n")
		err = atomicfile.WriteFile(path, secret, 0o600)
	}
	secret = cleanSecret(secret)
	switch {
	case err != nil:
		return nil, fmt.Errorf("the database needs its sealing key; restore the file from a backup: %w", err)
	case len(secret) < 32:
		return nil, fmt.Errorf("%s is too short to be a sealing key; restore it from a backup", path)
	case isNew:
		return secret, s.Update(func(tx Tx) error {
			return SetJSON(tx, FormatKey, formatRecord{Version: Format(), KeyCheck: keyCheck(secret)})
		})
	case !hmac.Equal(keyCheck(secret), record.KeyCheck):
		return nil, fmt.Errorf("%s is not this database's sealing key; restore the right one from a backup", path)
	}
	return secret, nil
}

// Sign returns the HMAC-SHA256 of text under key.
func Sign(key []byte, text string) []byte {
	mac := hmac.New(sha256.New, key)
	mac.Write([]byte(text))
	return mac.Sum(nil)
}
