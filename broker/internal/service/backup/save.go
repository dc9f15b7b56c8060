package backup

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"syscall"

	"filippo.io/age"

	"github.com/nexusd/nexusd/broker/internal/platform/store/badger"
	"github.com/nexusd/nexusd/internal/atomicfile"
)

const (
	// passphraseWorkFactor is scrypt's cost for a passphrase that a person chose. It takes 128 MiB: age's default
	// takes twice that, which a small server may not have.
	passphraseWorkFactor = 17
	// keyWorkFactor is for a sealing key, which nobody can guess.
	keyWorkFactor = 10
	// upgradeFolder, in the data directory, has the backups that migrations took.
	upgradeFolder = "backups"
)

// Archiver streams an archive, as Source.Write does.
type Archiver func(io.Writer) error

// Archive is the Archiver of a source whose plugins are not being changed.
func (s Source) Archive(w io.Writer) error { return s.Write(w, func() {}) }

// Encrypt writes a backup to w. It checks the archive as a restore would, and leaves a bad one unfinished.
func Encrypt(w io.Writer, passphrase string, archive Archiver) (Summary, error) {
	return encrypt(w, passphrase, passphraseWorkFactor, archive)
}

func encrypt(w io.Writer, passphrase string, work int, archive Archiver) (Summary, error) {
	recipient, err := age.NewScryptRecipient(passphrase)
	if err != nil {
		return Summary{}, err
	}
	recipient.SetWorkFactor(work)
	encrypted, err := age.Encrypt(w, recipient)
	if err != nil {
		return Summary{}, err
	}
	freeScryptMemory()
	plain, pipe := io.Pipe()
	var archiving sync.WaitGroup
	archiving.Go(func() { pipe.CloseWithError(archive(pipe)) })
	defer archiving.Wait()
	defer plain.Close()
	summary, err := read(io.TeeReader(plain, encrypted), discard)
	if err != nil {
		return Summary{}, err
	}
	return summary, encrypted.Close()
}

// freeScryptMemory keeps the garbage collector from letting the heap grow to twice what scrypt took.
func freeScryptMemory() { runtime.GC() }

// CheckNew refuses a path at which Save would fail, so that this is known before a passphrase is typed.
func CheckNew(path string) error {
	if _, err := os.Lstat(path); err == nil {
		return errExists(path)
	}
	if folder, err := os.Stat(filepath.Dir(path)); err != nil || !folder.IsDir() {
		return fmt.Errorf("%s is not a folder that this user can reach", filepath.Dir(path))
	}
	return nil
}

func errExists(path string) error {
	return fmt.Errorf("%s exists, and a backup never overwrites; name a new file", path)
}

// Save is Encrypt into a new file, which appears whole or not at all. It does not fill the disk of dataDir.
func Save(path, dataDir, passphrase string, archive Archiver) (summary Summary, err error) {
	err = atomicfile.WriteNew(path, 0o600, func(file io.Writer) error {
		if sameDevice(filepath.Dir(path), dataDir) {
			file = badger.LimitToFreeSpace(file, dataDir)
		}
		summary, err = Encrypt(file, passphrase, archive)
		return err
	})
	if errors.Is(err, fs.ErrExist) {
		err = errExists(path)
	}
	return summary, err
}

func sameDevice(a, b string) bool {
	var first, second syscall.Stat_t
	return syscall.Stat(a, &first) == nil && syscall.Stat(b, &second) == nil && first.Dev == second.Dev
}

// BeforeUpgrade saves a backup in the data directory, with the sealing key for its passphrase, and returns its path.
// formats names the state that is about to be left. An earlier backup of that state is only older, and is replaced.
func (s Source) BeforeUpgrade(formats string) (string, error) {
	dir := filepath.Join(s.DataDir, upgradeFolder)
	path := filepath.Join(dir, formats+".backup")
	leftovers, _ := fs.Glob(os.DirFS(dir), atomicfile.TempPattern) // the pattern is sound
	for _, name := range leftovers {
		_ = os.Remove(filepath.Join(dir, name)) // it only wastes space
	}
	err := os.MkdirAll(dir, 0o700)
	if err == nil {
		err = atomicfile.Write(path, 0o600, func(file io.Writer) error {
			_, err := encrypt(badger.LimitToFreeSpace(file, s.DataDir), s.Store.Keyring().Secret(), keyWorkFactor,
				s.Archive)
			return err
		})
	}
	if err != nil {
		return "", fmt.Errorf("the data needs a migration, but its backup failed, so nothing was changed: %w", err)
	}
	return path, nil
}
