package backup

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"path/filepath"

	"filippo.io/age"

	"github.com/nexusd/nexusd/broker/internal/platform/store/badger"
	"github.com/nexusd/nexusd/internal/atomicfile"
)

// maxWorkFactor keeps a damaged header from having scrypt take over 1 GiB.
const maxWorkFactor = 20

// File is a backup that has been verified.
type File struct {
	Summary
	content io.ReaderAt
	// identity spares the second reading another scrypt.
	identity age.Identity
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
	f.Summary, err = f.read(ctx, discard)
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
		_, err := f.read(ctx, sink{put, writeFile})
		return err
	})
}
