// Package backup packs all that a broker cannot make again, and unpacks it, with one layout for both stores. A backup
// is a gzipped tar archive, encrypted with age. docs/internals/storage.md describes its entries.
package backup

import (
	"archive/tar"
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"time"

	"filippo.io/age"
	"github.com/klauspost/compress/gzip"

	"github.com/nexusd/nexusd/broker/internal/platform/keyring"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/badger"
	"github.com/nexusd/nexusd/broker/internal/platform/store/sharedfile"
	"github.com/nexusd/nexusd/broker/internal/routing/job"
	"github.com/nexusd/nexusd/internal/atomicfile"
	"github.com/nexusd/nexusd/internal/disk"
)

const (
	labelEntry    = "nexusd-backup.json"
	recordsFolder = "records/"
	// layout rises with each change to the archive that an older nexusd would misread.
	layout = 1
	// partSize is what is gathered for one entry of records, since tar needs each size beforehand.
	partSize = 1 << 20
)

// folders are the data directory's plain files that belong in a backup.
var folders = []string{"tls", "acme", "plugins"}

// Label is an archive's first entry.
type Label struct {
	Layout    int       `json:"layout"`
	Format    int       `json:"data_format"`
	Version   string    `json:"nexusd_version"`
	CreatedAt time.Time `json:"created_at"`
}

// Source is a broker's open data.
type Source struct {
	Store            store.Store
	DataDir, Version string
	// Shared says that the store has the files too, and the data directory only copies of them.
	Shared bool
}

// Write streams an archive that is not yet encrypted. The caller keeps plugins from being installed or
// removed until it is told that the contents are fixed, which is before the first byte is written.
func (s Source) Write(w io.Writer, fixed func()) error {
	ctx := context.Background() // a client that leaves ends the backup by a failed write
	format, err := store.StoredFormat(ctx, s.Store)
	if err != nil {
		return err
	}
	packed, _ := gzip.NewWriterLevel(w, gzip.BestSpeed) // the level is valid
	label := Label{layout, format, s.Version, time.Now().UTC().Truncate(time.Second)}
	a := &archive{Writer: tar.NewWriter(packed), label: label}
	a.shared.Create = a.createShared
	if err := s.Store.Dump(ctx, func() error { return s.writeFiles(a, fixed) }, a.addRecord); err != nil {
		return err // without its trailer, the archive cannot pass for complete
	}
	if err := cmp.Or(a.shared.Close(), a.flushRecords(), a.Close()); err != nil {
		return err
	}
	return packed.Close()
}

func (s Source) writeFiles(a *archive, fixed func()) error {
	files, err := s.openFiles()
	for _, f := range files {
		defer f.Close()
	}
	if err != nil {
		return err
	}
	fixed()
	label, _ := json.Marshal(a.label) // it has only plain fields
	// The key in use is the right one, whatever has become of its file.
	key := []byte(s.Store.Keyring().Secret() + "\n")
	if err := cmp.Or(a.addBytes(labelEntry, label), a.addBytes(keyring.File, key)); err != nil {
		return err
	}
	for _, f := range files {
		if err := a.add(f.name, f.info.Mode().Perm(), f.info.Size(), f); err != nil {
			return err
		}
	}
	return nil
}

type openFile struct {
	*os.File
	name string
	info fs.FileInfo
}

// openFiles pins the files: each is only ever replaced whole, or removed.
func (s Source) openFiles() (files []openFile, err error) {
	if s.Shared {
		return nil, nil
	}
	collect := func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() && !strings.HasPrefix(entry.Name(), ".") &&
			!strings.HasPrefix(name, "acme/locks/") {
			var f openFile
			if f, err = s.open(name); err == nil {
				files = append(files, f)
			}
		}
		if errors.Is(err, fs.ErrNotExist) {
			return nil
		}
		return err
	}
	for _, folder := range folders {
		err = errors.Join(err, fs.WalkDir(os.DirFS(s.DataDir), folder, collect))
	}
	return files, err
}

func (s Source) open(name string) (f openFile, err error) {
	path := filepath.Join(s.DataDir, name)
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() { // opening a pipe would wait for ever
		return f, fmt.Errorf("%s is not a regular file, so it cannot be backed up; move it out of the data directory",
			path)
	}
	if f.File, err = os.Open(path); err != nil {
		return f, err
	}
	if f.info, err = f.Stat(); err != nil {
		return f, errors.Join(err, f.Close())
	}
	f.name = name
	return f, nil
}

type archive struct {
	*tar.Writer
	label   Label
	records []byte
	parts   int
	shared  sharedfile.Unpacker
}

func (a *archive) create(name string, mode fs.FileMode, size int64) error {
	return a.WriteHeader(&tar.Header{
		Typeflag: tar.TypeReg, Name: name, Mode: int64(mode), Size: size, ModTime: a.label.CreatedAt,
	})
}

func (a *archive) createShared(file sharedfile.Info) (io.Writer, error) {
	return a, a.create(file.Name, file.Mode.Perm(), file.Size)
}

func (a *archive) add(name string, mode fs.FileMode, size int64, content io.Reader) error {
	if err := a.create(name, mode, size); err != nil {
		return err
	}
	_, err := io.CopyN(a, content, size)
	return err
}

func (a *archive) addBytes(name string, data []byte) error {
	return a.add(name, 0o600, int64(len(data)), bytes.NewReader(data))
}

func (a *archive) addRecord(key string, value []byte) error {
	if strings.HasPrefix(key, job.KeyPrefix) { // they hold results, and a restored one could run again
		return nil
	}
	if strings.HasPrefix(key, sharedfile.Root) {
		return a.shared.Add(key, value)
	}
	a.records = append(binary.AppendUvarint(a.records, uint64(len(key))), key...)
	a.records = append(binary.AppendUvarint(a.records, uint64(len(value))), value...)
	if len(a.records) < partSize {
		return nil
	}
	return a.flushRecords()
}

func (a *archive) flushRecords() error {
	part := a.records
	a.records = a.records[:0]
	a.parts++
	return a.addBytes(fmt.Sprintf("%s%06d", recordsFolder, a.parts), part)
}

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
		if disk.SameDevice(filepath.Dir(path), dataDir) {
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
