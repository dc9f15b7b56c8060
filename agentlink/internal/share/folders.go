// Package share reads and writes files in chosen folders, and nowhere else.
package share

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/internal/home"
)

const maxPath = 4096

// Options say what is shared.
type Options struct {
	// Read are folders to read, and Write folders to read and write. Where they nest, the innermost decides.
	Read, Write []string
	// Hidden lets the hidden files below a share be read. They are never written.
	Hidden bool
	// Private lists, at any time, the files and folders that stay out of reach, wherever
	// they lie and by whatever name they are asked for.
	Private func() []string
	// Protected are like Private, but may be read.
	Protected []string
	// SaveDir is a private folder for the notes of Save.
	SaveDir string
}

// Folders is a set of shared folders.
type Folders struct {
	folders     []folder
	private     func() []string
	protected   []string
	saveDir     string
	shareHidden bool
}

type folder struct {
	given    string // absolute, as the owner wrote it
	real     string // with symbolic links resolved
	root     *os.Root
	info     fs.FileInfo
	writable bool
}

// Open shares the folders.
func Open(opts Options) (*Folders, error) {
	f := &Folders{private: opts.Private, protected: opts.Protected, saveDir: opts.SaveDir, shareHidden: opts.Hidden}
	for i, dir := range slices.Concat(opts.Read, opts.Write) {
		if err := f.add(dir, i >= len(opts.Read)); err != nil {
			f.Close()
			return nil, fmt.Errorf("cannot share %s: %w", dir, withoutPath(err))
		}
	}
	return f, nil
}

func (f *Folders) add(dir string, writable bool) error {
	if writable && dir == "" { // an unset variable in a script must not open the current folder
		return errors.New("the name of a writable folder is empty")
	}
	given, err := filepath.Abs(home.Expand(dir))
	if err != nil {
		return err
	}
	resolved, err := filepath.EvalSymlinks(given)
	if err != nil {
		return err
	}
	if f.privateFiles().covers(resolved) {
		return errPrivate
	}
	root, err := os.OpenRoot(resolved)
	if err != nil {
		return err
	}
	info, err := root.Stat(".")
	f.folders = append(f.folders, folder{given, resolved, root, info, writable})
	return err
}

// Share describes a shared folder.
type Share struct {
	Path     string `json:"path"`
	Writable bool   `json:"writable"`
}

// Shares lists the shared folders, each once.
func (f *Folders) Shares() (shares []Share) {
	for _, folder := range f.folders {
		share := Share{folder.given, f.writableAt(folder.info, folder.real, false)}
		if !slices.Contains(shares, share) {
			shares = append(shares, share)
		}
	}
	return shares
}

// Writable reports whether any share can be written.
func (f *Folders) Writable() bool { return len(f.writablePaths()) > 0 }

func (f *Folders) writablePaths() (paths []string) {
	for _, folder := range f.folders {
		if folder.writable {
			paths = append(paths, folder.given)
		}
	}
	return paths
}

// writableAt reports whether a folder can be written: as its parent, unless it is a share itself.
// That is told by identity, which letter case cannot disguise, and by path, since a share may have been made anew.
func (f *Folders) writableAt(dir fs.FileInfo, resolved string, parent bool) bool {
	for _, folder := range slices.Backward(f.folders) { // the writable ones are last
		if os.SameFile(folder.info, dir) || folder.real == resolved {
			return folder.writable
		}
	}
	return parent
}

// Paths lists the shared folders.
func (f *Folders) Paths() (paths []string) {
	for _, folder := range f.folders {
		paths = append(paths, folder.given)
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
	errPrivate  = errors.New("it is private to agentlink")
	errLongPath = fmt.Errorf("the path is over %d bytes long", maxPath)
	errSpecial  = errors.New("it is neither a regular file nor a folder")
)

// privateSet recognises private files by identity, which neither letter case nor a link can disguise.
type privateSet []fs.FileInfo

// privateFiles looks afresh each time, because saving a file replaces it.
func (f *Folders) privateFiles() (set privateSet) {
	// /proc holds this process's memory and environment.
	for _, path := range append(f.private(), "/proc") {
		if info, err := os.Stat(path); err == nil {
			set = append(set, info)
		}
	}
	return set
}

func (p privateSet) has(info fs.FileInfo) bool {
	return slices.ContainsFunc(p, func(private fs.FileInfo) bool { return os.SameFile(private, info) })
}

// covers reports whether a resolved path, or a folder above it, is private.
func (p privateSet) covers(path string) bool {
	for {
		if info, err := os.Stat(path); err == nil && p.has(info) {
			return true
		}
		parent := filepath.Dir(path)
		if parent == path {
			return false
		}
		path = parent
	}
}

// Open opens a path. A relative one starts at the first share, or at the first writable one, where it would have
// been written. It is refused if it fits both, so that nobody writes one file and reads back another.
func (f *Folders) Open(path string) (*Item, error) {
	first, writable := f.folders[0].given, f.writablePaths()
	item, err := f.openFrom(first, path)
	if len(writable) == 0 || writable[0] == first || filepath.Clean(path) == "." || filepath.IsAbs(home.Expand(path)) {
		return item, err
	}
	written, writtenErr := f.openFrom(writable[0], path)
	switch {
	case writtenErr != nil:
		return item, err
	case err != nil:
		return written, nil
	}
	defer written.Close()
	if os.SameFile(item.Info, written.Info) {
		return item, nil
	}
	item.Close()
	return nil, fmt.Errorf("%s could be %s or %s; give the absolute path", path, item.Path, written.Path)
}

func (f *Folders) openFrom(base, path string) (*Item, error) {
	path, err := absolute(path, base)
	if err != nil {
		return nil, err
	}
	item, err := f.open(path)
	if errors.Is(err, fs.ErrNotExist) && !f.shareHidden {
		err = errHiddenOrMissing
	}
	if err != nil {
		return nil, fmt.Errorf("cannot open %s: %w", path, withoutPath(err))
	}
	item.Path = path
	return item, nil
}

func absolute(path, base string) (string, error) {
	if len(path) > maxPath {
		return "", errLongPath
	}
	path = filepath.Clean(home.Expand(path))
	if !filepath.IsAbs(path) {
		path = filepath.Join(base, path)
	}
	return path, nil
}

func (f *Folders) open(path string) (*Item, error) {
	share, name, err := f.follow(path)
	if err != nil {
		return nil, err
	}
	return f.openBeneath(share, name)
}

// follow returns the share that an absolute path leads to, and a name in it that has no links.
func (f *Folders) follow(path string) (*folder, string, error) {
	share, name := f.locate(path)
	if share == nil {
		return nil, "", f.outsideError()
	}
	resolved, err := f.resolve(share.real, name)
	if err != nil {
		return nil, "", err
	}
	share, name = f.locate(resolved)
	if share == nil {
		return nil, "", f.outsideError()
	}
	if f.hidesName(name) {
		return nil, "", errHidden
	}
	if f.privateFiles().covers(resolved) {
		return nil, "", errPrivate
	}
	return share, name, nil
}

func (f *Folders) outsideError() error {
	return fmt.Errorf("it is outside the shared folders (%s)", strings.Join(f.Paths(), ", "))
}

// locate returns the innermost share that holds path, so that a hidden folder can be shared beside its parent.
func (f *Folders) locate(path string) (share *folder, name string) {
	for i, candidate := range f.folders {
		for _, base := range []string{candidate.real, candidate.given} {
			within, ok := relativeTo(base, path)
			if ok && (share == nil || len(split(within)) < len(split(name))) {
				share, name = &f.folders[i], within
			}
		}
	}
	return share, name
}

func relativeTo(base, path string) (name string, ok bool) {
	name, err := filepath.Rel(base, path)
	return name, err == nil && filepath.IsLocal(name)
}

// split returns the names that a path goes through.
func split(path string) []string {
	names := strings.Split(filepath.ToSlash(path), "/")
	return slices.DeleteFunc(names, func(name string) bool { return name == "" || name == "." })
}

// withoutPath strips the operation and path from an error, for messages that name the path.
func withoutPath(err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	} else if linkErr, ok := errors.AsType[*os.LinkError](err); ok {
		err = linkErr.Err
	}
	return home.ExplainDenial(err)
}
