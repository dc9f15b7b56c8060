package badger

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	badgerdb "github.com/dgraph-io/badger/v4"
	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/platform/datadir"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/atomicfile"
)

// loadingFile marks a data directory that Load has not finished.
const loadingFile = "restore-unfinished"

// CheckEmpty refuses a directory that holds anything. It need not exist.
func CheckEmpty(dataDir string) error {
	entries, err := contents(dataDir)
	if len(entries) > 0 {
		return fmt.Errorf("%s is not empty: it holds %s; stop its broker and move its contents away, or name a "+
			"new --data-dir", dataDir, entries[0].Name())
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// contents leaves out what a new volume has, and the lock.
func contents(dataDir string) ([]fs.DirEntry, error) {
	entries, err := os.ReadDir(dataDir)
	ignored := func(e fs.DirEntry) bool { return e.Name() == "lost+found" || e.Name() == datadir.LockFile }
	return slices.DeleteFunc(entries, ignored), err
}

// Load makes a data directory of an empty one. fill gives it the records of a Dump, and writes its plain
// files. A failure leaves the directory empty, and a crash leaves one that does not open.
func Load(dataDir string, fill func(put func(key string, value []byte) error) error) (err error) {
	if err := CheckEmpty(dataDir); err != nil {
		return err
	}
	lock, err := datadir.Lock(dataDir)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, lock.Unlock()) }()
	if err := cmp.Or(CheckEmpty(dataDir), checkSpace(dataDir, 0, store.Ordinary)); err != nil {
		return err
	}
	marker := filepath.Join(dataDir, loadingFile)
	if err := atomicfile.WriteFile(marker, nil, 0o600); err != nil {
		return err
	}
	if err = loadRecords(dataDir, fill); err != nil {
		entries, _ := contents(dataDir)
		isMarker := func(entry fs.DirEntry) bool { return entry.Name() == loadingFile }
		for _, entry := range slices.DeleteFunc(entries, isMarker) {
			if removeErr := os.RemoveAll(filepath.Join(dataDir, entry.Name())); removeErr != nil {
				return errors.Join(err, removeErr) // the marker stays, so that the rest is never opened
			}
		}
	}
	return errors.Join(err, os.Remove(marker), atomicfile.SyncDir(dataDir))
}

func loadRecords(dataDir string, fill func(put func(key string, value []byte) error) error) error {
	db, err := openBadger(dataDir, zerolog.Nop())
	if err != nil {
		return err
	}
	// Badger's own WriteBatch counts no large value, and would hold gigabytes.
	const batchBytes = 512 << 10
	const batchKeys = 1_000
	var batch []*badgerdb.Entry
	var size int
	commit := func() error {
		if err := checkSpace(dataDir, int64(size), store.Ordinary); err != nil {
			return err
		}
		return db.Update(func(txn *badgerdb.Txn) (err error) {
			for _, entry := range batch {
				err = cmp.Or(err, txn.SetEntry(entry))
			}
			batch, size = nil, 0
			return err
		})
	}
	err = fill(func(key string, value []byte) error {
		batch = append(batch, badgerdb.NewEntry([]byte(key), value))
		size += len(key) + len(value)
		if size < batchBytes && len(batch) < batchKeys {
			return nil
		}
		return commit()
	})
	if err == nil {
		err = commit()
	}
	return errors.Join(err, db.Close())
}
