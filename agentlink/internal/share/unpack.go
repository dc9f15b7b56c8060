package share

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
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/nexusd/nexusd/agentlink/internal/disk"
)

const (
	// maxFolderBytes bounds the memory for the folders of one archive, whose attributes are set at the end.
	maxFolderBytes = 64 << 20
	// entrySpace is about what a file or folder takes of a disk besides its content.
	entrySpace = 4096
	// maxSpareSpace is the most that unpacking leaves free. On a small disk it leaves a twentieth of what was free.
	maxSpareSpace = 256 << 20
	parallelSyncs = 16
)

var (
	// ErrNoTopFolder is Unpack's refusal of an archive that UnpackLoose takes.
	ErrNoTopFolder = errors.New("the archive must hold one folder, with everything else inside it")
	errLink        = errors.New("it is a link, and links are not copied")
	errNameTaken   = errors.New("the target takes its name, or a folder's above it, for that of another entry")
)

// Unpacked is what an archive has become. Folders does not count the top one.
type Unpacked struct {
	Files, Folders int
	Bytes          int64
	LeftOut        LeftOut
}

type stagedFolder struct {
	path     string
	mode     fs.FileMode
	modified time.Time
}

// unpacker fills a staging folder from a tar.
type unpacker struct {
	Unpacked
	part    *Part
	writer  *writer
	target  place
	staging *os.Root

	loose       bool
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

// Unpack makes the part's target of a tar that holds one folder, and removes the part. A new folder appears whole.
// One that exists gets the files one by one, once all have been unpacked, and keeps its others.
func (p *Part) Unpack(ctx context.Context, archive io.Reader) (Unpacked, error) {
	return p.unpack(ctx, archive, false)
}

// UnpackLoose is Unpack for a tar that holds the folder's content, without the folder around it.
func (p *Part) UnpackLoose(ctx context.Context, archive io.Reader) (Unpacked, error) {
	return p.unpack(ctx, archive, true)
}

func (p *Part) unpack(ctx context.Context, archive io.Reader, loose bool) (Unpacked, error) {
	w, at, err := p.relocate()
	if err != nil {
		return Unpacked{}, err
	}
	defer at.dir.Close()
	u := &unpacker{part: p, writer: w, target: at, loose: loose, buffer: make([]byte, 256<<10)}
	u.syncs.SetLimit(parallelSyncs)
	defer p.dir.dir.RemoveAll(stagingName(p.name)) // RemovePart tries again
	if err := u.stage(ctx, archive); err != nil {
		return Unpacked{}, writeError(p.target.Path, err)
	}
	w, now, err := p.relocate()
	if err != nil {
		return Unpacked{}, err
	}
	defer now.dir.Close()
	u.writer = w
	if err := u.install(now); err != nil {
		return Unpacked{}, writeError(p.target.Path, err)
	}
	_ = p.file.Close() // it has been read
	return u.Unpacked, writeError(p.target.Path, removePart(p.dir.dir, p.name))
}

func (u *unpacker) stage(ctx context.Context, archive io.Reader) (err error) {
	dir, name := u.part.dir.dir, stagingName(u.part.name)
	if err := cmp.Or(dir.RemoveAll(name), dir.Mkdir(name, 0o700)); err != nil {
		return err
	}
	if u.staging, err = openFolder(dir, name); err != nil {
		return err
	}
	defer u.staging.Close()
	u.folders = []stagedFolder{{path: ".", mode: 0o755}}
	u.spare = min(u.freeSpace()/20, maxSpareSpace)
	err = cmp.Or(u.readEntries(contextReader{ctx, archive}), u.syncs.Wait())
	if u.current != nil {
		_ = u.current.Close() // a folder
	}
	if err != nil {
		return err
	}
	for _, folder := range u.folders {
		// The owner keeps all rights, or the folder could be neither updated nor cleared away.
		_ = u.staging.Chmod(folder.path, folder.mode|0o700) // as in setMode
		setModified(u.staging, folder.path, folder.modified)
	}
	return disk.SyncAll(u.part.file)
}

// openFolder opens a folder, and not one that a link in its place leads to.
func openFolder(dir *os.Root, name string) (*os.Root, error) {
	info, err := dir.Lstat(name)
	if err != nil {
		return nil, err
	}
	var folder Item
	if err := folder.openIn(dir, name, true); err != nil {
		return nil, err
	}
	if !isSame(info, folder.Info) {
		folder.Close()
		return nil, errReplaced
	}
	return folder.dir, nil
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
		u.LeftOut.Add(name, explain(reason).Error())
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
		return errLink
	default:
		return errSpecial
	}
	if len(name) > maxPath {
		return errLongPath
	}
	names := strings.Split(name, "/")
	if !u.target.isFolder() {
		return cmp.Or(checkNames(names), u.writer.checkReserved(u.target.dir, slices.Concat(u.target.rest, names)))
	}
	at, err := u.writer.descend(u.target.dir, names)
	if err != nil {
		return err
	}
	defer at.dir.Close()
	return at.admits(header.Typeflag == tar.TypeDir, true)
}

func (u *unpacker) freeSpace() int64 {
	free, err := u.part.FreeSpace()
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
		return ErrDiskFull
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
		if IsDiskFull(err) {
			return ErrDiskFull
		}
		return fmt.Errorf("at %q in the archive: %s", name, withoutPath(err).Error())
	}
	u.Files++
	u.Bytes += size
	setMode(file, header.FileInfo().Mode())
	setModified(u.current, path.Base(name), header.ModTime)
	if disk.SyncsAll {
		return file.Close()
	}
	u.syncs.Go(func() error { return cmp.Or(file.Sync(), file.Close()) })
	return nil
}

// install moves what is staged to the target.
func (u *unpacker) install(at place) error {
	dir, name := u.part.dir.dir, stagingName(u.part.name)
	if !at.isFolder() {
		defer syncFolder(dir)
		return dir.Rename(name, at.rest[0])
	}
	staged, err := openFolder(dir, name)
	if err != nil {
		return err
	}
	defer staged.Close()
	return cmp.Or(u.merge(staged, at.dir, ""), disk.SyncAll(u.part.file))
}

// merge moves the entries of staged, which is at dir below the top, into a folder that exists.
func (u *unpacker) merge(staged *os.Root, into *Item, dir string) error {
	from, err := staged.Open(".")
	if err != nil {
		return err
	}
	defer from.Close()
	to, err := into.dir.Open(".")
	if err != nil {
		return err
	}
	defer to.Close()
	entries, err := from.ReadDir(0)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		name := path.Join(dir, entry.Name())
		at, err := u.writer.descend(into, []string{entry.Name()})
		if err == nil {
			switch err = at.admits(entry.IsDir(), true); {
			case err == nil && at.isFolder():
				err = u.mergeChild(staged, entry.Name(), at.dir, name)
			case err == nil:
				err = disk.Move(u.part.dir.dir, from, to, entry.Name())
			}
			at.dir.Close()
		}
		if err != nil { // the others have moved, or still can
			u.LeftOut.Add(name, explain(err).Error())
			if !entry.IsDir() {
				u.Files--
			}
		}
	}
	return nil
}

func (u *unpacker) mergeChild(staged *os.Root, child string, into *Item, dir string) error {
	folder, err := openFolder(staged, child)
	if err != nil {
		return err
	}
	defer folder.Close()
	return u.merge(folder, into, dir)
}
