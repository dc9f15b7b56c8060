package share

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"unicode"
)

const hiddenRule = "hidden files and folders are shared only if agentlink runs with --share-hidden"

var (
	// errHidden follows from a name alone, so it does not tell whether anything has that name.
	errHidden = errors.New(hiddenRule)
	// errHiddenOrMissing is also the answer for what does not exist, for the same reason.
	errHiddenOrMissing = errors.New("no such file or folder, or it is hidden; " + hiddenRule)
)

func isHidden(err error) bool { return errors.Is(err, errHidden) || errors.Is(err, errHiddenOrMissing) }

// hidesName reports whether any step of a path within a share begins with a dot.
func (f *Folders) hidesName(name string) bool {
	return !f.shareHidden && slices.ContainsFunc(split(name), func(step string) bool { return step[0] == '.' })
}

// lookupRequested is lookup for a name that did not come from the folder's own list, and so may be an alias.
func (it *Item) lookupRequested(name string) (fs.FileInfo, error) {
	info, err := it.lookup(name)
	if err == nil && mayBeAlias(name) && !it.listsVisibly(name, info) {
		return nil, errHiddenOrMissing
	}
	return info, err
}

// mayBeAlias reports whether name could open a hidden file or a part, whose own name is another. Windows, FAT
// and SMB have short names such as SSH~1, and HFS+ ignores invisible characters.
func mayBeAlias(name string) bool {
	return strings.ContainsFunc(name, func(r rune) bool { return r == '~' || unicode.Is(unicode.Cf, r) })
}

// listsVisibly reports whether the folder lists a file under a name that is not hidden.
func (it *Item) listsVisibly(name string, file fs.FileInfo) bool {
	names, _ := it.sortedNames() // what cannot be listed is refused
	return slices.Contains(names, name) || slices.ContainsFunc(names, func(listed string) bool {
		info, err := it.lookup(listed)
		return err == nil && os.SameFile(info, file)
	})
}

const maxLinks = 40

var errLoop = errors.New("too many links")

// isLink includes Windows' junctions, which are irregular files to Go.
func isLink(info fs.FileInfo) bool { return info.Mode()&(fs.ModeSymlink|fs.ModeIrregular) != 0 }

// resolve follows the links in name, from the folder at. It goes on past what does not exist, so that the
// error for a path outside does not tell whether it exists. It refuses a path through a hidden
// folder, which can be left again only by a link or by "..". Whether the end is hidden is the caller's to check.
func (f *Folders) resolve(at, name string) (string, error) {
	for steps, links := split(name), 0; len(steps) > 0; {
		step := steps[0]
		next := filepath.Join(at, step)
		steps = steps[1:]
		if step == ".." {
			if err := f.checkVisible(at); err != nil {
				return "", err
			}
		}
		target, err := os.Readlink(next)
		if err != nil {
			at = next
			continue
		}
		if err := f.checkVisible(next); err != nil {
			return "", err
		}
		links++
		if links > maxLinks {
			return "", errLoop
		}
		at, target = linkBase(at, target)
		steps = append(split(target), steps...)
	}
	return at, nil
}

// linkBase returns the folder from which a link in dir leads on, and the rest of its target.
func linkBase(dir, target string) (start, rest string) {
	volume := filepath.VolumeName(target)
	switch {
	case volume != "":
		return volume + string(filepath.Separator), target[len(volume):]
	case target != "" && os.IsPathSeparator(target[0]):
		return filepath.VolumeName(dir) + string(filepath.Separator), target
	}
	return dir, target
}

// checkVisible refuses a path that is hidden, or in a hidden folder, below a share.
// Only its last step may be a link. A share's ancestors are never hidden.
func (f *Folders) checkVisible(path string) error {
	leadsToShare := func(share folder) bool {
		_, ok := relativeTo(path, share.given)
		return ok
	}
	share, name := f.locate(path)
	if f.shareHidden || share == nil || name == "." || slices.ContainsFunc(f.folders, leadsToShare) {
		return nil
	}
	if f.hidesName(name) {
		return errHidden
	}
	parent, err := f.openBeneath(share, filepath.Dir(name))
	if err == nil {
		defer parent.Close()
		_, err = parent.lookupRequested(filepath.Base(name))
	}
	if isHidden(err) {
		return err
	}
	return nil
}

// lookupListed is lookup for a name from the folder's own list. It also refuses a link to or
// through a hidden path, since even the name of its target is not shared.
func (it *Item) lookupListed(name string) (fs.FileInfo, error) {
	info, err := it.lookup(name)
	if err != nil || it.folders.shareHidden || !isLink(info) {
		return info, err
	}
	target, err := it.folders.resolve(it.resolved, name)
	if errors.Is(err, errLoop) {
		return info, nil
	}
	if err != nil {
		return nil, err
	}
	return info, it.folders.checkVisible(target)
}
