package share

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"unicode"

	"golang.org/x/text/unicode/norm"

	"github.com/nexusd/nexusd/internal/disk"
	"github.com/nexusd/nexusd/internal/filename"
)

// refusal is an error that errors.Is takes for kind, without its words.
type refusal struct {
	reason string
	kind   error
}

func (r refusal) Error() string { return r.reason }
func (r refusal) Unwrap() error { return r.kind }

var (
	errExists     = refusal{"it exists already; set overwrite to replace it", fs.ErrExist}
	errIsFolder   = refusal{"it is a folder, which a file cannot replace", fs.ErrExist}
	errIsFile     = refusal{"it is a file, which a folder cannot replace", fs.ErrExist}
	errBelowFile  = errors.New("its path leads through a file")
	errHiddenName = errors.New("hidden files and folders are never written")
	errNoWriting  = errors.New("no folder is shared for writing; start agentlink with --share-write")
)

// writer finds the places that may be written. It knows the private files as they were when it was made.
type writer struct {
	// folders hides what is hidden, and takes what is protected for private.
	folders  *Folders
	reserved []reservedPath
}

// reservedPath guards a private path by its name, since a file that is missing, or is being saved, has no identity.
type reservedPath struct {
	below fs.FileInfo // the deepest folder above it that exists
	names []string    // folded
}

func (f *Folders) newWriter() *writer {
	private := slices.Concat(f.private(), f.protected)
	w := &writer{folders: &Folders{folders: f.folders, private: func() []string { return private }}}
	for _, path := range private {
		if path != "" {
			w.reserve(path)
		}
	}
	return w
}

func (w *writer) reserve(path string) {
	path, err := filepath.Abs(path)
	if err != nil {
		return
	}
	unrestricted := &Folders{shareHidden: true}
	if resolved, err := unrestricted.resolve(linkBase("", path)); err == nil {
		path = resolved
	}
	for names := []string(nil); filepath.Dir(path) != path; path = filepath.Dir(path) {
		names = slices.Insert(names, 0, fold(filepath.Base(path)))
		if info, err := os.Stat(filepath.Dir(path)); err == nil {
			w.reserved = append(w.reserved, reservedPath{info, names})
			return
		}
	}
}

// fold gives the same text for all names that some file system takes for the same.
func fold(name string) string {
	return strings.Map(func(r rune) rune {
		if unicode.Is(unicode.Cf, r) {
			return -1
		}
		return unicode.ToLower(unicode.ToUpper(r))
	}, norm.NFD.String(strings.TrimRight(name, ". ")))
}

// checkReserved refuses names, which lead on from dir, if they reach a private path.
func (w *writer) checkReserved(dir *Item, names []string) error {
	for _, r := range w.reserved {
		if len(names) >= len(r.names) && os.SameFile(r.below, dir.Info) &&
			slices.EqualFunc(names[:len(r.names)], r.names, func(name, want string) bool {
				return fold(name) == want
			}) {
			return errPrivate
		}
	}
	return nil
}

func checkNames(names []string) error {
	for _, name := range names {
		if err := filename.Check(name); err != nil {
			return err
		}
		// HFS+ ignores invisible characters.
		if strings.HasPrefix(strings.TrimLeftFunc(name, func(r rune) bool { return unicode.Is(unicode.Cf, r) }), ".") {
			return errHiddenName
		}
	}
	return nil
}

// place is where a path leads in a writable share. Whoever gets one closes its dir.
type place struct {
	// dir is the deepest folder on the path that exists, and rest the names below it.
	dir  *Item
	rest []string
	// old is the file at the path, if there is one.
	old fs.FileInfo
}

func (p place) isFolder() bool { return len(p.rest) == 0 }

// locate checks an absolute path against every rule for writing, and changes nothing.
func (w *writer) locate(path string) (place, error) {
	share, name, err := w.folders.follow(path)
	if err != nil {
		return place{}, err
	}
	top, err := w.folders.openBeneath(share, ".")
	if err != nil {
		return place{}, err
	}
	defer top.Close()
	return w.descend(top, split(name))
}

// descend goes down from a folder one step at a time, and follows no link.
func (w *writer) descend(from *Item, names []string) (place, error) {
	if err := checkNames(names); err != nil {
		return place{}, err
	}
	dir := *from
	if err := dir.openIn(from.dir, ".", true); err != nil {
		return place{}, err
	}
	p := place{dir: &dir, rest: names}
	var err error
	for moved := true; moved && err == nil && len(p.rest) > 0; {
		moved, err = w.step(&p)
	}
	if err == nil && !p.dir.writable {
		err = fmt.Errorf("it is shared for reading only; the writable folders are %s",
			strings.Join(w.folders.writablePaths(), ", "))
	}
	if err != nil {
		p.dir.Close()
		return place{}, err
	}
	return p, nil
}

// step enters the next folder of p.rest, if there is one.
func (w *writer) step(p *place) (moved bool, err error) {
	if err := w.checkReserved(p.dir, p.rest); err != nil {
		return false, err
	}
	info, err := p.dir.lookupRequested(p.rest[0])
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return false, nil
	case err != nil:
		return false, err
	case info.Mode().IsRegular() && len(p.rest) == 1:
		p.old = info
		return false, nil
	}
	child, err := p.dir.openChild(p.rest[0], info)
	if err != nil {
		return false, err
	}
	if child.dir == nil {
		child.Close()
		return false, errBelowFile
	}
	p.dir.Close()
	p.dir, p.rest = child, p.rest[1:]
	return true, nil
}

// makeParents makes the missing folders above the place, and enters them.
func (w *writer) makeParents(p *place) error {
	for len(p.rest) > 1 {
		if err := p.dir.dir.Mkdir(p.rest[0], 0o777); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
		disk.SyncFolder(p.dir.dir)
		moved, err := w.step(p)
		if err != nil {
			return err
		}
		if !moved {
			return errReplaced
		}
	}
	return nil
}

// admits says why the place cannot take a file, or a folder.
func (p place) admits(folder, overwrite bool) error {
	switch {
	case p.isFolder() && !folder:
		return errIsFolder
	case p.old != nil && folder:
		return errIsFile
	case (p.isFolder() || p.old != nil) && !overwrite:
		return errExists
	}
	return nil
}

// explain words the cause of a failed write for the caller.
func explain(err error) error {
	switch {
	case isHidden(err):
		return errHiddenName
	case IsDiskFull(err):
		return ErrDiskFull
	}
	return withoutPath(err)
}

func writeError(path string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("cannot write %s: %w", path, explain(err))
}
