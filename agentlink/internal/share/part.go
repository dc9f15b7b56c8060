package share

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/nexusd/nexusd/internal/disk"
	"github.com/nexusd/nexusd/internal/lazyregexp"
)

// ErrDiskFull is the cause of a write that found no room.
var ErrDiskFull = errors.New("the node's disk is full; free some space there and try again")

// IsDiskFull reports whether err means that there is no room for a file.
func IsDiskFull(err error) bool { return errors.Is(err, ErrDiskFull) || disk.IsFull(err) }

// Target is a file or folder to be written.
type Target struct {
	// Path is absolute, or relative to the first writable share.
	Path      string
	Overwrite bool
	// Folder says that the part is a tar, and Path the folder that it becomes.
	Folder bool
}

// Attributes are what a file keeps besides its content.
type Attributes = disk.Attributes

const partPrefix = ".agentlink-part-"

var partID = lazyregexp.New(`^[0-9a-f]{32}$`)

// isPart reports whether a name is that of a part or its staging folder, which no tool shows.
func isPart(name string) bool {
	mayBe := name != "" && (name[0] == '.' || name[0] >= 0x80) // most names are spared the folding
	return mayBe && strings.HasPrefix(fold(name), partPrefix)
}

// Part is a file on its way into a share. It lies in its target's folder, so that one rename puts it in place.
type Part struct {
	folders *Folders
	target  Target // with an absolute path
	dir     *Item
	name    string
	file    *os.File
}

// CheckTarget returns the target's absolute path, or why it cannot be written now. It changes nothing.
func (f *Folders) CheckTarget(t Target) (string, error) {
	_, at, err := f.locateTarget(&t)
	if err != nil {
		return "", err
	}
	at.dir.Close()
	return t.Path, nil
}

func (f *Folders) absoluteTarget(path string) (string, error) {
	writable := f.writablePaths()
	if len(writable) == 0 {
		return "", errNoWriting
	}
	return absolute(path, writable[0])
}

// locateTarget also makes the target's path absolute.
func (f *Folders) locateTarget(t *Target) (*writer, place, error) {
	path, err := f.absoluteTarget(t.Path)
	if err != nil {
		return nil, place{}, err
	}
	if !t.Folder && t.Path != "" && os.IsPathSeparator(t.Path[len(t.Path)-1]) {
		return nil, place{}, fmt.Errorf("cannot write %s: it names a folder; add the file's name", t.Path)
	}
	t.Path = path
	w := f.newWriter()
	at, err := w.locate(path)
	if err == nil {
		if err = at.admits(t.Folder, t.Overwrite); err != nil {
			at.dir.Close()
		}
	}
	return w, at, writeError(path, err)
}

// OpenPart makes the part with this id, which is 32 hex digits, or opens it again as it was left.
// It makes the missing folders above the target.
func (f *Folders) OpenPart(t Target, id string) (*Part, error) {
	if !partID.MatchString(id) {
		return nil, fmt.Errorf("%q is not the id of a part", id)
	}
	w, at, err := f.locateTarget(&t)
	if err != nil {
		return nil, err
	}
	p := &Part{folders: f, target: t, name: partPrefix + id}
	if err = w.makeParents(&at); err == nil {
		p.dir = at.dir
		p.file, err = disk.OpenPart(at.dir.dir, p.name)
	}
	if err != nil {
		at.dir.Close()
		return nil, writeError(t.Path, err)
	}
	return p, nil
}

// RemovePart removes a part of the target at path, with its staging folder. It is no error if there is none.
func (f *Folders) RemovePart(path, id string) error {
	path, err := f.absoluteTarget(path)
	if err != nil {
		return err
	}
	if !partID.MatchString(id) {
		return fmt.Errorf("%q is not the id of a part", id)
	}
	share, name, err := f.newWriter().folders.follow(path)
	if err != nil {
		return writeError(path, err)
	}
	// The part is beside its target, or inside it if that was a folder already.
	steps := split(name)
	for _, names := range [][]string{steps, steps[:max(len(steps)-1, 0)]} {
		item, openErr := f.openBeneath(share, strings.Join(names, "/"))
		if openErr != nil {
			continue
		}
		if item.writable {
			err = cmp.Or(err, disk.RemovePart(item.dir, partPrefix+id))
		}
		item.Close()
	}
	return writeError(path, err)
}

// File is the part's content, open for reading and writing.
func (p *Part) File() *os.File { return p.file }

// FreeSpace is how many more bytes the part's disk can take.
func (p *Part) FreeSpace() (uint64, error) { return disk.FreeSpace(p.dir.resolved) }

// Close releases the part, and leaves it on the disk.
func (p *Part) Close() {
	_ = p.file.Close() // Commit has closed it, or it will be checked when it is opened again
	p.dir.Close()
}

// Discard closes the part and removes it, unless it has been committed.
func (p *Part) Discard() {
	_ = p.file.Close() // its content is not wanted
	_ = disk.RemovePart(p.dir.dir, p.name)
	p.dir.Close()
}

var errMoved = errors.New("its folder was moved or replaced during the transfer; start again")

// relocate applies every rule again, since hours may have passed in which the part's folder left the share.
func (p *Part) relocate() (*writer, place, error) {
	target := p.target
	w, at, err := p.folders.locateTarget(&target)
	if err != nil {
		return nil, place{}, err
	}
	inPlace := len(at.rest) <= 1 && os.SameFile(at.dir.Info, p.dir.Info)
	if !inPlace && at.isFolder() { // it may have been made beside the part since
		parent, err := w.locate(filepath.Dir(at.dir.resolved))
		if inPlace = err == nil && os.SameFile(parent.dir.Info, p.dir.Info); err == nil {
			parent.dir.Close()
		}
	}
	if !inPlace {
		at.dir.Close()
		return nil, place{}, writeError(target.Path, errMoved)
	}
	return w, at, nil
}

// Commit gives the part its target's name, and returns once both are on the disk.
func (p *Part) Commit(attributes Attributes) error {
	// This takes long, so it comes before the checks.
	if err := p.file.Sync(); err != nil {
		return writeError(p.target.Path, err)
	}
	_, at, err := p.relocate()
	if err != nil {
		return err
	}
	defer at.dir.Close()
	err = disk.CommitPart(p.dir.dir, p.name, p.file,
		disk.Target{Attributes: attributes, Name: at.rest[0], Old: at.old, Overwrite: p.target.Overwrite})
	if errors.Is(err, fs.ErrExist) {
		err = errExists
	}
	return writeError(p.target.Path, err)
}
