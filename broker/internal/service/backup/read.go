package backup

import (
	"archive/tar"
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"filippo.io/age"
	"github.com/klauspost/compress/gzip"

	"github.com/nexusd/nexusd/broker/internal/platform/keyring"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/badger"
	"github.com/nexusd/nexusd/broker/internal/platform/store/postgres"
	"github.com/nexusd/nexusd/broker/internal/platform/store/sharedfile"
	"github.com/nexusd/nexusd/internal/atomicfile"
)

const (
	maxField = 64 << 20 // a key or a value of the store
	maxText  = 64 << 10 // the label or the sealing key
)

// Summary describes an archive that has been read to its end.
type Summary struct {
	Label
	Records int `json:"records"`
	Files   int `json:"files"`
}

// sink takes an archive's contents.
type sink struct {
	record func(key string, value []byte) error
	file   func(name string, mode fs.FileMode, content io.Reader) error
	// secret, unless it is nil, gets the sealing key's file at the end.
	secret *[]byte
}

var discard = sink{
	record: func(string, []byte) error { return nil },
	file:   func(string, fs.FileMode, io.Reader) error { return nil },
}

var errNoArchive = errors.New("it is not a backup of nexusd")

// read fails unless the archive is whole, and holds a data directory that this program would open.
func read(r io.Reader, into sink) (Summary, error) {
	unpacked, err := gzip.NewReader(r)
	if errors.Is(err, gzip.ErrHeader) {
		return Summary{}, errNoArchive
	} else if err != nil {
		return Summary{}, err
	}
	a := &reader{Reader: tar.NewReader(unpacked), into: into}
	if err := a.readLabel(); err != nil {
		return Summary{}, err
	}
	for {
		header, err := a.Next()
		if errors.Is(err, io.EOF) {
			break
		}
		if err == nil {
			err = a.readEntry(header)
		}
		if err != nil {
			return Summary{}, err
		}
	}
	// Nothing is kept, and the checksums are at the end.
	if _, err := io.Copy(io.Discard, unpacked); err != nil {
		return Summary{}, err
	}
	if into.secret != nil {
		*into.secret = a.secret
	}
	return a.summary, store.CheckDump(a.format, a.secret)
}

type reader struct {
	*tar.Reader
	into           sink
	summary        Summary
	format, secret []byte
}

func (a *reader) readLabel() error {
	header, err := a.Next()
	switch {
	case err != nil && !errors.Is(err, tar.ErrHeader):
		return err
	case err != nil || header.Name != labelEntry:
		return errNoArchive
	}
	if err := json.NewDecoder(io.LimitReader(a, maxText)).Decode(&a.summary.Label); err != nil {
		return err
	}
	if a.summary.Layout != layout {
		return fmt.Errorf("it was made by nexusd %.40q, in a layout that this one does not know; use that version "+
			"or a later one", a.summary.Version)
	}
	return nil
}

func (a *reader) readEntry(header *tar.Header) (err error) {
	var content io.Reader = a
	folder, _, nested := strings.Cut(header.Name, "/")
	switch {
	case header.Typeflag == tar.TypeReg && strings.HasPrefix(header.Name, recordsFolder):
		return a.readRecords()
	case header.Typeflag == tar.TypeReg && header.Name == keyring.File:
		if a.secret, err = io.ReadAll(io.LimitReader(a, maxText)); err != nil {
			return err
		}
		content = bytes.NewReader(a.secret)
	case header.Typeflag != tar.TypeReg || !nested || !slices.Contains(folders, folder) || !fs.ValidPath(header.Name):
		return fmt.Errorf("it holds %.200q, which is no file of a data directory", header.Name)
	}
	a.summary.Files++
	return a.into.file(header.Name, fs.FileMode(header.Mode)&0o755, content)
}

func (a *reader) readRecords() error {
	for part := bufio.NewReader(a); ; a.summary.Records++ {
		if _, err := part.Peek(1); errors.Is(err, io.EOF) {
			return nil
		}
		key, err := readField(part)
		if err != nil {
			return err
		}
		value, err := readField(part)
		if err != nil {
			return err
		}
		if string(key) == store.FormatKey {
			a.format = value
		}
		if err := a.into.record(string(key), value); err != nil {
			return err
		}
	}
}

func readField(r *bufio.Reader) ([]byte, error) {
	size, err := binary.ReadUvarint(r)
	if err != nil {
		return nil, err
	}
	if size > maxField {
		return nil, errors.New("one of its records is damaged")
	}
	field := make([]byte, size)
	_, err = io.ReadFull(r, field)
	return field, err
}

// maxWorkFactor keeps a damaged header from having scrypt take over 1 GiB.
const maxWorkFactor = 20

// File is a backup that has been verified.
type File struct {
	Summary
	content io.ReaderAt
	// identity spares the second reading another scrypt.
	identity age.Identity
	secret   []byte
}

// Verify reads a backup to its end, and writes nothing.
func Verify(ctx context.Context, content io.ReaderAt, passphrase string) (*File, error) {
	f := &File{content: content}
	header, err := age.ExtractHeader(f.reader(ctx))
	if err != nil {
		return nil, errors.New("it is not a backup of nexusd, or its start is damaged")
	}
	identity, err := age.NewScryptIdentity(passphrase)
	if err != nil {
		return nil, err
	}
	identity.SetMaxWorkFactor(maxWorkFactor)
	key, err := age.DecryptHeader(header, identity)
	if _, wrong := errors.AsType[*age.NoIdentityMatchError](err); wrong {
		return nil, errors.New("the passphrase is wrong")
	} else if err != nil {
		return nil, damaged(err)
	}
	freeScryptMemory()
	f.identity = age.NewInjectedFileKeyIdentity(key)
	f.Summary, err = f.read(ctx, sink{discard.record, discard.file, &f.secret})
	return f, err
}

func damaged(err error) error { return fmt.Errorf("it is damaged or cut short: %w", err) }

func (f *File) reader(ctx context.Context) io.Reader {
	whole := io.NewSectionReader(f.content, 0, math.MaxInt64)
	return readerFunc(func(buffer []byte) (int, error) {
		if ctx.Err() != nil {
			return 0, ctx.Err()
		}
		return whole.Read(buffer)
	})
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(buffer []byte) (int, error) { return f(buffer) }

func (f *File) read(ctx context.Context, into sink) (Summary, error) {
	plain, err := age.Decrypt(f.reader(ctx), f.identity)
	if err != nil {
		return Summary{}, damaged(err)
	}
	return read(readerFunc(func(buffer []byte) (n int, err error) {
		n, err = plain.Read(buffer)
		if err != nil && err != io.EOF && ctx.Err() == nil { //nolint:errorlint // age wraps the EOF of a short file
			err = damaged(errors.New(err.Error()))
		}
		return n, err
	}), into)
}

// Restore fills an empty directory. The data keeps its format, so the nexusd that made the backup can open it.
func (f *File) Restore(ctx context.Context, dataDir string) error {
	writeFile := func(name string, mode fs.FileMode, content io.Reader) error {
		path := filepath.Join(dataDir, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
			return err
		}
		return atomicfile.Write(path, mode, func(file io.Writer) error {
			_, err := io.Copy(badger.LimitToFreeSpace(file, dataDir), content)
			return err
		})
	}
	return badger.Load(dataDir, func(put func(string, []byte) error) error {
		_, err := f.read(ctx, sink{record: put, file: writeFile})
		return err
	})
}

// RestoreShared is Restore into an empty PostgreSQL database. It writes the sealing key to keyFile, unless that has it.
func (f *File) RestoreShared(ctx context.Context, url, keyFile string) (err error) {
	keys := keyring.Parse(f.secret)
	// The key comes first, so that no database is left without it.
	switch existing, readErr := os.ReadFile(keyFile); {
	case errors.Is(readErr, fs.ErrNotExist):
		if err := keyring.Save(keyFile, f.secret); err != nil {
			return fmt.Errorf("cannot write the backup's sealing key to %s: %w", keyFile, err)
		}
		defer func() {
			if err != nil && !errors.Is(err, postgres.ErrLoadUnknown) {
				err = errors.Join(err, os.Remove(keyFile))
			}
		}()
	case readErr != nil:
		return readErr
	case keyring.Parse(existing).Secret() != keys.Secret():
		return fmt.Errorf("%s is not the backup's sealing key; name a new file, to which that key is then written",
			keyFile)
	}
	return postgres.Load(ctx, url, keys, func(put func(string, []byte) error) error {
		_, err := f.read(ctx, sink{record: put, file: func(name string, mode fs.FileMode, content io.Reader) error {
			if name == keyring.File {
				return nil
			}
			return sharedfile.Pack(name, mode, content, put)
		}})
		return err
	})
}
