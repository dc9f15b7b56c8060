package filecopy

import (
	"bufio"
	"cmp"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"path"
	"path/filepath"
	"strings"
	"time"

	"github.com/nexusd/nexusd/internal/disk"
	"github.com/nexusd/nexusd/internal/filename"
	"github.com/nexusd/nexusd/internal/unpack"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	partPrefix = ".nexusd-part-"
	// partLifetime is how long an untouched part is kept for its copy to be resumed.
	partLifetime = 24 * time.Hour
)

// localTarget is the path of a copy on this machine.
type localTarget struct {
	path      string      // absolute
	old       fs.FileInfo // nil if nothing is there
	overwrite bool
}

// findLocalTarget returns where a copy with this name goes.
func findLocalTarget(to location, name string, overwrite bool) (t localTarget, err error) {
	if t.path, err = filepath.Abs(to.path); err != nil {
		return t, err
	}
	// Only a link that the user has named is followed.
	if resolved, err := filepath.EvalSymlinks(t.path); err == nil {
		t.path = resolved
	}
	if info, err := os.Stat(t.path); err == nil && info.IsDir() && name != "" {
		if err := filename.Check(name); err != nil {
			return t, fmt.Errorf("%w; give the copy a name", err)
		}
		t.path = filepath.Join(t.path, name)
	} else if to.endsInSeparator(to.path) && (err != nil || !info.IsDir()) {
		return t, fmt.Errorf("%s is not a folder", to)
	}
	if _, err := os.Stat(filepath.Dir(t.path)); err != nil {
		return t, err
	}
	t.overwrite = overwrite
	if t.old, err = os.Lstat(t.path); errors.Is(err, fs.ErrNotExist) {
		return t, nil
	} else if err == nil && !overwrite {
		err = t.existsError()
	}
	return t, err
}

func (t localTarget) existsError() error {
	return fmt.Errorf("%s exists already; add --overwrite to replace it", t.path)
}

func (t localTarget) admits(isFolder bool) error {
	if err := checkReplaces(t.old, isFolder); err != nil {
		return fmt.Errorf("cannot write %s: %w", t.path, err)
	}
	return nil
}

// checkReplaces lets a file replace only a file, and a folder add only to a folder.
func checkReplaces(old fs.FileInfo, isFolder bool) error {
	switch {
	case old == nil || isFolder && old.IsDir() || !isFolder && old.Mode().IsRegular():
		return nil
	case isFolder:
		return errors.New("what is there is not a folder")
	}
	return errors.New("what is there is not a regular file")
}

// localPart is a download on its way to its target. It lies beside that, or inside if it is a folder already.
type localPart struct {
	localTarget
	dir  *os.Root
	name string
	file *os.File
	// keep leaves it for a later command to resume.
	keep bool
}

func (t localTarget) isFolder() bool { return t.old != nil && t.old.IsDir() }

// openPart finds what an earlier command has left of the content with this hash.
func (t localTarget) openPart(sum string) (p *localPart, err error) {
	dir := filepath.Dir(t.path)
	if t.isFolder() {
		dir = t.path
	}
	forTarget := fmt.Sprintf("%s%.8x-", partPrefix, sha256.Sum256([]byte(t.path)))
	p = &localPart{localTarget: t, name: forTarget + sum[:16]}
	if p.dir, err = os.OpenRoot(dir); err != nil {
		return nil, err
	}
	if p.file, err = disk.OpenPart(p.dir, p.name); err == nil && !disk.TryLock(p.file) {
		err = cmp.Or(p.file.Close(), errors.New("another nexusd cp is making the same copy"))
	}
	if err != nil {
		_ = p.dir.Close() // a folder
		return nil, fmt.Errorf("cannot write to %s: %w", dir, err)
	}
	removeAbandoned(p.dir, p.name, forTarget)
	return p, nil
}

// removeAbandoned removes the parts that no command is using, if they are old or begin with forTarget.
func removeAbandoned(dir *os.Root, own, forTarget string) {
	entries, _ := fs.ReadDir(dir.FS(), ".") // nothing is cleared away in a folder that cannot be listed
	for _, entry := range entries {
		name := entry.Name()
		if !strings.HasPrefix(name, partPrefix) || name == own || !entry.Type().IsRegular() {
			continue
		}
		file, err := dir.OpenFile(name, os.O_RDWR, 0)
		if err != nil { // it may be another user's
			continue
		}
		info, err := file.Stat()
		isOld := err == nil && time.Since(info.ModTime()) > partLifetime
		abandoned := (isOld || strings.HasPrefix(name, forTarget)) && disk.TryLock(file)
		if file.Close() == nil && abandoned {
			_ = disk.RemovePart(dir, name) // a later command tries again
		}
	}
}

func (p *localPart) stagingName() string { return disk.StagingName(p.name) }

func (p *localPart) close() {
	_ = p.dir.RemoveAll(p.stagingName()) // first, since a later command finds it only by its part
	info, err := p.file.Stat()
	_ = p.file.Close() // commit has closed it, or it is verified when it is opened again
	if !p.keep || err != nil || info.Size() == 0 {
		_ = p.dir.Remove(p.name) // commit has renamed it, or a later command clears it away
	}
	_ = p.dir.Close()
}

func (p *localPart) commit(attributes disk.Attributes) error {
	if err := p.file.Sync(); err != nil {
		return err
	}
	err := disk.CommitPart(p.dir, p.name, p.file,
		disk.Target{Attributes: attributes, Name: filepath.Base(p.path), Old: p.old, Overwrite: p.overwrite})
	if errors.Is(err, fs.ErrExist) {
		return p.existsError()
	}
	return err
}

// unpack makes the target of a .tar.gz. A new folder appears whole, and one that exists keeps its other files.
func (p *localPart) unpack(ctx context.Context) (stored wire.Stored, err error) {
	result, err := p.stage(ctx, false)
	if errors.Is(err, unpack.ErrNoTopFolder) { // only agentlink is known to pack the folder itself
		result, err = p.stage(ctx, true)
	}
	if err != nil {
		return stored, err
	}
	if p.isFolder() {
		err = cmp.Or(p.merge("."), disk.SyncAll(p.dir))
	} else {
		err = p.dir.Rename(p.stagingName(), filepath.Base(p.path))
		disk.SyncFolder(p.dir)
	}
	return wire.Stored{Size: result.Bytes, Files: result.Files, Folders: result.Folders, LeftOut: result.LeftOut}, err
}

func (p *localPart) stage(ctx context.Context, loose bool) (result unpack.Result, err error) {
	archive, err := gzip.NewReader(bufio.NewReaderSize(io.NewSectionReader(p.file, 0, math.MaxInt64), bufferSize))
	if err != nil {
		return result, fmt.Errorf("the node's archive is not a .tar.gz: %w", err)
	}
	if err := cmp.Or(p.dir.RemoveAll(p.stagingName()), p.dir.Mkdir(p.stagingName(), 0o700)); err != nil {
		return result, err
	}
	staging, err := p.dir.OpenRoot(p.stagingName())
	if err != nil {
		return result, err
	}
	defer staging.Close()
	return unpack.Into(ctx, staging, archive, loose, p.checkEntry)
}

// checkEntry keeps an entry from replacing something of another kind, or from passing through a link.
func (p *localPart) checkEntry(names []string, isFolder bool) error {
	if strings.HasPrefix(names[0], partPrefix) {
		return errors.New("it is part of an unfinished copy")
	}
	for i := 1; p.isFolder() && i <= len(names); i++ {
		old, err := p.dir.Lstat(path.Join(names[:i]...))
		if errors.Is(err, fs.ErrNotExist) {
			return nil
		}
		if err := cmp.Or(err, checkReplaces(old, isFolder || i < len(names))); err != nil {
			return err
		}
	}
	return nil
}

// merge moves what is staged at dir into the same folder of the target.
func (p *localPart) merge(dir string) error {
	folder, err := p.dir.Open(path.Join(p.stagingName(), dir))
	if err != nil {
		return err
	}
	names, err := folder.Readdirnames(0)
	if err := cmp.Or(err, folder.Close()); err != nil {
		return err
	}
	for _, name := range names {
		name = path.Join(dir, name)
		if old, statErr := p.dir.Lstat(name); statErr == nil && old.IsDir() {
			err = p.merge(name)
		} else {
			err = p.dir.Rename(path.Join(p.stagingName(), name), name)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
