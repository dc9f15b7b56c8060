// Package unpack turns a tar from another machine into files and folders, and into nothing else.
package unpack

import (
	"archive/tar"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"path"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/nexusd/nexusd/internal/disk"
	"github.com/nexusd/nexusd/internal/filename"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	// maxFolderBytes bounds the memory for the folders of one archive, whose attributes are set at the end.
	maxFolderBytes = 64 << 20
	// entrySpace is about what a file or folder takes of a disk besides its content.
	entrySpace = 4096
	// maxSpareSpace is the most that unpacking leaves free. On a small disk it leaves a twentieth of what was free.
	maxSpareSpace = 256 << 20
	maxPath       = 4096
	parallelSyncs = 16
)

var (
	errLongPath  = errors.New("its path is too long")
	errNameTaken = errors.New("the target takes its name, or a folder's above it, for that of another entry")
)

// ErrNoTopFolder refuses an archive that may be a loose one.
var ErrNoTopFolder = errors.New("the archive must hold one folder, with everything else inside it")

// The reasons for which an entry has no place in a copy.
var (
	ErrLink    = errors.New("it is a link, and links are not copied")
	ErrSpecial = errors.New("it is neither a regular file nor a folder")
)

// Result is what an archive has become. Folders does not count the top one.
type Result struct {
	Files, Folders int
	Bytes          int64
	LeftOut        wire.LeftOut
}

// Check says why the entry that names lead to, below the top folder, must be left out.
type Check func(names []string, isFolder bool) error

type stagedFolder struct {
	path     string
	mode     fs.FileMode
	modified time.Time
}

type unpacker struct {
	Result
	staging *os.Root
	check   Check
	loose   bool

	top         string
	folders     []stagedFolder
	folderBytes int
	// current is the staged folder that the last file went into, at currentPath.
	current     *os.Root
	currentPath string
	room, spare int64
	buffer      []byte
	syncs       errgroup.Group
}

// Into fills an empty folder with what the archive's one top folder holds, and returns once all is on the disk.
// A loose archive has no top folder. It keeps times and permission bits. After an error, the caller removes the folder.
func Into(ctx context.Context, staging *os.Root, archive io.Reader, loose bool, check Check) (Result, error) {
	u := &unpacker{
		staging: staging, check: check, loose: loose, folders: []stagedFolder{{path: ".", mode: 0o755}},
		buffer: make([]byte, 256<<10),
	}
	u.syncs.SetLimit(parallelSyncs)
	u.spare = min(u.freeSpace()/20, maxSpareSpace)
	err := cmp.Or(u.readEntries(contextReader{ctx, archive}), u.syncs.Wait())
	if u.current != nil {
		_ = u.current.Close() // a folder
	}
	if err != nil {
		return Result{}, err
	}
	for _, folder := range u.folders {
		// The owner keeps all rights, or the folder could be neither updated nor cleared away.
		_ = staging.Chmod(folder.path, folder.mode|0o700) // as in disk.SetMode
		disk.SetModified(staging, folder.path, folder.modified)
	}
	return u.Result, disk.SyncAll(staging)
}

type contextReader struct {
	ctx context.Context
	io.Reader
}

func (r contextReader) Read(p []byte) (int, error) {
	if r.ctx.Err() != nil {
		return 0, context.Cause(r.ctx)
	}
	return r.Reader.Read(p)
}

func (u *unpacker) readEntries(archive io.Reader) error {
	for entries := tar.NewReader(archive); ; {
		header, err := entries.Next()
		switch {
		case err == io.EOF && u.top == "": //nolint:errorlint // a wrapped one is not the archive's end
			return ErrNoTopFolder
		case err == io.EOF: //nolint:errorlint // as above
			// A gzip's checksum follows the tar's padding.
			_, err = io.Copy(io.Discard, io.LimitReader(archive, 1<<20))
			return err
		case err != nil && !errors.Is(err, tar.ErrInsecurePath):
			return fmt.Errorf("the archive is not a whole tar: %w", err)
		case header.Typeflag == tar.TypeXGlobalHeader:
		default:
			if err := u.add(header, entries); err != nil {
				return err
			}
		}
	}
}

func (u *unpacker) add(header *tar.Header, content io.Reader) error {
	isFolder := header.Typeflag == tar.TypeDir
	if u.loose {
		header.Name = "./" + strings.TrimPrefix(header.Name, "./")
	}
	top, name, _ := strings.Cut(strings.Trim(header.Name, "/"), "/")
	u.top = cmp.Or(u.top, top)
	if top == "" || top != u.top || name == "" && !isFolder {
		return ErrNoTopFolder
	}
	folder := stagedFolder{cmp.Or(name, "."), header.FileInfo().Mode().Perm(), header.ModTime}
	if name == "" {
		u.folders[0] = folder
		return nil
	}
	if reason := u.refusal(header, name); reason != nil {
		u.LeftOut.Add(name, reason.Error())
		return nil
	}
	if err := u.takeSpace(header.Size); err != nil {
		return err
	}
	var err error
	if isFolder {
		err = u.addFolder(folder)
	} else {
		err = u.addFile(name, header, content)
	}
	switch {
	case errors.Is(err, fs.ErrExist) || errors.Is(err, syscall.ENOTDIR):
		u.LeftOut.Add(name, errNameTaken.Error())
	case errors.Is(err, syscall.ENAMETOOLONG) || errors.Is(err, syscall.EINVAL) || errors.Is(err, syscall.EILSEQ):
		u.LeftOut.Add(name, "the target's file system refuses its name")
	default:
		return err
	}
	return nil
}

// refusal says why an entry is left out.
func (u *unpacker) refusal(header *tar.Header, name string) error {
	switch header.Typeflag {
	case tar.TypeReg, tar.TypeGNUSparse, tar.TypeDir:
	case tar.TypeSymlink, tar.TypeLink:
		return ErrLink
	default:
		return ErrSpecial
	}
	if len(name) > maxPath {
		return errLongPath
	}
	names := strings.Split(name, "/")
	for _, name := range names {
		if err := filename.Check(name); err != nil {
			return err
		}
	}
	return u.check(names, header.Typeflag == tar.TypeDir)
}

func (u *unpacker) freeSpace() int64 {
	free, err := disk.FreeSpace(u.staging.Name())
	if err != nil {
		return math.MaxInt64 / 2
	}
	return int64(min(free, math.MaxInt64/2))
}

// takeSpace keeps a small gzip that holds a huge tar from filling the disk.
func (u *unpacker) takeSpace(size int64) error {
	if size > u.room-entrySpace {
		u.room = u.freeSpace() - u.spare
	}
	if size > u.room-entrySpace {
		return disk.ErrFull
	}
	u.room -= size + entrySpace
	return nil
}

func (u *unpacker) addFolder(folder stagedFolder) error {
	u.folderBytes += len(folder.path) + 64
	if u.folderBytes > maxFolderBytes {
		return errors.New("the archive has too many folders; send it in pieces")
	}
	if err := u.staging.MkdirAll(folder.path, 0o777); err != nil {
		return err
	}
	u.folders = append(u.folders, folder)
	u.Folders++
	return nil
}

// enter makes dir the current folder. An archive has most of a folder's files in a row.
func (u *unpacker) enter(dir string) error {
	if dir == u.currentPath {
		return nil
	}
	if err := u.staging.MkdirAll(dir, 0o777); err != nil {
		return err
	}
	next, err := u.staging.OpenRoot(dir)
	if err != nil {
		return err
	}
	if u.current != nil {
		_ = u.current.Close() // a folder
	}
	u.current, u.currentPath = next, dir
	return nil
}

func (u *unpacker) addFile(name string, header *tar.Header, content io.Reader) error {
	if err := u.enter(path.Dir(name)); err != nil {
		return err
	}
	// With O_NONBLOCK, Go does not spend four system calls on switching to it and back.
	file, err := u.current.OpenFile(path.Base(name), os.O_WRONLY|os.O_CREATE|os.O_EXCL|syscall.O_NONBLOCK, 0o600)
	if err != nil {
		return err
	}
	size, err := io.CopyBuffer(struct{ io.Writer }{file}, content, u.buffer)
	if err != nil {
		_ = file.Close() // err says more
		// Not wrapped, so that no cause can pass for a refused name and leave half a file in the folder.
		if disk.IsFull(err) {
			return disk.ErrFull
		}
		return fmt.Errorf("at %q in the archive: %s", name, err.Error())
	}
	u.Files++
	u.Bytes += size
	disk.SetMode(file, header.FileInfo().Mode())
	disk.SetModified(u.current, path.Base(name), header.ModTime)
	if disk.SyncsAll {
		return file.Close()
	}
	u.syncs.Go(func() error { return cmp.Or(file.Sync(), file.Close()) })
	return nil
}
