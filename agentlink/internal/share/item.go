package share

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

// maxReplacements bounds the tries at a name that keeps getting another file while it is opened.
const maxReplacements = 8

var errReplaced = errors.New("it was replaced while it was opened; try again")

// Item is an open file or folder of a share.
type Item struct {
	// Path is absolute, and spelt as it was asked for.
	Path string
	Info fs.FileInfo

	file     *os.File // of a file
	dir      *os.Root // of a folder
	resolved string   // Path without links
	folders  *Folders
	private  privateSet
	writable bool // of a folder
}

// Close releases the item.
func (it *Item) Close() {
	if it.dir != nil {
		_ = it.dir.Close()
	} else {
		_ = it.file.Close()
	}
}

// openBeneath opens name one step at a time and follows no link, so that what it
// checks at each step is what it opens, whatever changes meanwhile.
func (f *Folders) openBeneath(share *folder, name string) (*Item, error) {
	item := &Item{resolved: share.real, folders: f, private: f.privateFiles()}
	if err := item.openIn(share.root, ".", true); err != nil {
		return nil, err
	}
	item.writable = f.writableAt(item.Info, item.resolved, false)
	for _, step := range split(name) {
		parent := item
		info, err := parent.lookupRequested(step)
		if err == nil {
			item, err = parent.openChild(step, info)
		}
		parent.Close()
		if err != nil {
			return nil, err
		}
	}
	return item, nil
}

// lookup describes an entry of a folder, if it is shared.
func (it *Item) lookup(name string) (fs.FileInfo, error) {
	if it.dir == nil {
		return nil, syscall.ENOTDIR
	}
	if it.folders.hidesName(name) {
		return nil, errHidden
	}
	if isPart(name) {
		return nil, fs.ErrNotExist
	}
	info, err := it.dir.Lstat(name)
	switch {
	case err != nil:
		return nil, err
	case !it.folders.shareHidden && hasHiddenAttribute(info):
		return nil, errHiddenOrMissing
	case it.private.has(info):
		return nil, errPrivate
	}
	return info, nil
}

// openChild opens the very entry that lookup described.
func (it *Item) openChild(name string, info fs.FileInfo) (*Item, error) {
	for range maxReplacements {
		// Opening a device can act on it.
		if !info.Mode().IsRegular() && !info.IsDir() {
			return nil, errSpecial
		}
		child := &Item{resolved: filepath.Join(it.resolved, name), folders: it.folders, private: it.private}
		openErr := child.openIn(it.dir, name, info.IsDir())
		if openErr == nil {
			if isSame(info, child.Info) {
				child.writable = info.IsDir() && it.folders.writableAt(child.Info, child.resolved, it.writable)
				return child, nil
			}
			child.Close()
		}
		// Saving a file often replaces it.
		now, err := it.lookupRequested(name)
		if err != nil {
			return nil, err
		}
		if openErr != nil && isSame(info, now) {
			return nil, openErr
		}
		info = now
	}
	return nil, errReplaced
}

func isSame(a, b fs.FileInfo) bool { return os.SameFile(a, b) && a.Mode().Type() == b.Mode().Type() }

// openIn does not block on a named pipe that has replaced the item:
// a file is opened with O_NONBLOCK, and "/." opens only a folder.
func (it *Item) openIn(parent *os.Root, name string, isDir bool) (err error) {
	if isDir {
		it.dir, err = parent.OpenRoot(name + "/.")
	} else {
		it.file, err = parent.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	}
	if err != nil {
		return err
	}
	if isDir {
		it.Info, err = it.dir.Stat(".")
	} else {
		it.Info, err = it.file.Stat()
	}
	if err != nil {
		it.Close()
	}
	return err
}
