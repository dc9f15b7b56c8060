// Package share gives read access to chosen folders, and to nothing else.
package share

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/nexusd/nexusd/agentlink/internal/home"
)

const longestPath = 4096

// Folders is a set of shared folders.
type Folders struct {
	folders []folder
	private []string
}

type folder struct {
	given string // absolute, as the owner wrote it
	real  string // with symbolic links resolved
	root  *os.Root
}

// Open shares dirs. The files and folders in private stay out of reach, wherever
// they lie and by whatever name they are asked for.
func Open(dirs, private []string) (*Folders, error) {
	// /proc holds this process's memory and environment.
	f := &Folders{private: append(slices.Clone(private), "/proc")}
	for _, dir := range dirs {
		if err := f.add(dir); err != nil {
			f.Close()
			return nil, fmt.Errorf("cannot share %s: %w", dir, cause(err))
		}
	}
	return f, nil
}

func (f *Folders) add(dir string) error {
	given, err := filepath.Abs(home.Expand(dir))
	if err != nil {
		return err
	}
	resolved, err := filepath.EvalSymlinks(given)
	if err != nil {
		return err
	}
	if f.hidden().covers(resolved) {
		return errPrivate
	}
	root, err := os.OpenRoot(resolved)
	if err == nil {
		f.folders = append(f.folders, folder{given, resolved, root})
	}
	return err
}

// Paths lists the shared folders.
func (f *Folders) Paths() []string {
	paths := make([]string, len(f.folders))
	for i, folder := range f.folders {
		paths[i] = folder.given
	}
	return paths
}

// Close releases the folders.
func (f *Folders) Close() {
	for _, folder := range f.folders {
		_ = folder.root.Close() // opened for reading
	}
}

var (
	errPrivate = errors.New("it is private to agentlink")
	errSpecial = errors.New("it is neither a regular file nor a folder")
)

// hiddenSet recognises private files by identity, which neither letter case nor
// a link can disguise.
type hiddenSet []fs.FileInfo

// hidden looks afresh each time, because saving a file replaces it.
func (f *Folders) hidden() hiddenSet {
	var set hiddenSet
	for _, path := range f.private {
		if info, err := os.Stat(path); err == nil {
			set = append(set, info)
		}
	}
	return set
}

func (h hiddenSet) has(info fs.FileInfo) bool {
	return slices.ContainsFunc(h, func(private fs.FileInfo) bool { return os.SameFile(private, info) })
}

// covers reports whether a resolved path, or a folder above it, is private.
func (h hiddenSet) covers(path string) bool {
	for {
		if info, err := os.Stat(path); err == nil && h.has(info) {
			return true
		}
		parent := filepath.Dir(path)
		if parent == path {
			return false
		}
		path = parent
	}
}

// Item is an open file or folder of a share.
type Item struct {
	// Path is absolute, and spelt as it was asked for.
	Path string
	Info fs.FileInfo

	file   *os.File
	root   *os.Root
	name   string // within root
	hidden hiddenSet
}

// Close releases the item.
func (it *Item) Close() { _ = it.file.Close() }

// Open opens path, which is absolute or relative to the first share.
func (f *Folders) Open(path string) (*Item, error) {
	if len(path) > longestPath {
		return nil, fmt.Errorf("the path is over %d bytes long", longestPath)
	}
	path = filepath.Clean(home.Expand(path))
	if !filepath.IsAbs(path) {
		path = filepath.Join(f.folders[0].given, path)
	}
	item, err := f.open(path)
	if err != nil {
		return nil, fmt.Errorf("cannot open %s: %w", path, cause(err))
	}
	return item, nil
}

func (f *Folders) open(path string) (*Item, error) {
	root, name := f.locate(path)
	if root != nil {
		// os.Root follows no absolute link, even one that stays within a share.
		root, name = f.locate(resolve(path))
	}
	if root == nil {
		return nil, fmt.Errorf("it is outside the shared folders (%s)", strings.Join(f.Paths(), ", "))
	}
	hidden := f.hidden()
	if hidden.covers(filepath.Join(root.Name(), name)) {
		return nil, errPrivate
	}
	item, err := openIn(root, name, hidden)
	if err == nil {
		item.Path = path
	}
	return item, err
}

// resolve follows the links in as much of path as exists, so that the answer for
// a place outside does not tell whether something is there.
func resolve(path string) string {
	resolved, err := filepath.EvalSymlinks(path)
	if parent := filepath.Dir(path); err != nil && parent != path {
		return filepath.Join(resolve(parent), filepath.Base(path))
	}
	return resolved
}

func (f *Folders) locate(path string) (*os.Root, string) {
	for _, folder := range f.folders {
		for _, base := range []string{folder.real, folder.given} {
			if name, err := filepath.Rel(base, path); err == nil && filepath.IsLocal(name) {
				return folder.root, name
			}
		}
	}
	return nil, ""
}

func openIn(root *os.Root, name string, hidden hiddenSet) (*Item, error) {
	// Opening a device can act on it, so look first.
	if info, err := root.Stat(name); err == nil && !isPlain(info) {
		return nil, errSpecial
	}
	// Without O_NONBLOCK a named pipe that took the file's place would block for ever.
	file, err := root.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	item := &Item{file: file, root: root, name: name, hidden: hidden}
	switch item.Info, err = file.Stat(); {
	case err != nil:
	case !isPlain(item.Info):
		err = errSpecial
	case hidden.has(item.Info):
		err = errPrivate
	default:
		return item, nil
	}
	item.Close()
	return nil, err
}

func isPlain(info fs.FileInfo) bool { return info.Mode().IsRegular() || info.IsDir() }

// cause strips the operation and path from an error, for messages that name the path.
func cause(err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return pathErr.Err
	}
	return err
}
