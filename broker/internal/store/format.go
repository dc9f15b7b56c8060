package store

import (
	"bytes"
	"cmp"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
)

const (
	// format rises with each change that an older broker would misread.
	format     = 1
	formatKey  = "format"
	secretFile = "sealing.key"
)

type formatRecord struct {
	Version int `json:"version"`
	// KeyCheck recognises the sealing key that belongs to this database.
	KeyCheck []byte `json:"key_check"`
}

// checkFormat returns the sealing key, and makes one only for a new database.
func checkFormat(s Store, dataDir string) (secret []byte, err error) {
	path := filepath.Join(dataDir, secretFile)
	err = s.Update(func(tx Tx) error {
		record, err := GetJSON[formatRecord](tx, formatKey)
		isNew := errors.Is(err, ErrNotFound)
		if err != nil && !isNew {
			return err
		}
		if record.Version > format {
			return fmt.Errorf("%s has data format %d, but this nexusd knows only up to %d; run the newer nexusd that wrote it",
				dataDir, record.Version, format)
		}
		secret, err = os.ReadFile(path)
		if isNew && errors.Is(err, os.ErrNotExist) {
			secret = []byte(rand.Text() + rand.Text() + "\n")
			err = WriteFile(path, secret, 0o600)
		}
		if err != nil {
			return fmt.Errorf("the database needs its sealing key; restore the file from a backup: %w", err)
		}
		if secret = bytes.TrimSpace(secret); len(secret) < 32 {
			return fmt.Errorf("%s is too short to be a sealing key; restore it from a backup", path)
		}
		check := Sign(secret, "key check")
		if isNew {
			return SetJSON(tx, formatKey, formatRecord{format, check})
		}
		if !hmac.Equal(check, record.KeyCheck) {
			return fmt.Errorf("%s is not this database's sealing key; restore the right one from a backup", path)
		}
		return nil
	})
	return secret, err
}

// Sign returns the HMAC-SHA256 of text under key.
func Sign(key []byte, text string) []byte {
	mac := hmac.New(sha256.New, key)
	mac.Write([]byte(text))
	return mac.Sum(nil)
}

// WriteFile writes one of the data directory's plain files, so that a crash
// leaves it whole or absent.
func WriteFile(path string, data []byte, mode os.FileMode) error {
	file, err := os.CreateTemp(filepath.Dir(path), ".new-*")
	if err != nil {
		return err
	}
	defer os.Remove(file.Name())
	_, err = file.Write(data)
	if err := cmp.Or(err, file.Chmod(mode), file.Sync(), file.Close()); err != nil {
		return err
	}
	return Rename(file.Name(), path)
}

// Rename returns when the new name is on disk.
func Rename(from, path string) error {
	if err := os.Rename(from, path); err != nil {
		return err
	}
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	return cmp.Or(dir.Sync(), dir.Close())
}
