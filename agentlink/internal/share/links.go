package share

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
)

const maxLinks = 40

var errLoop = errors.New("too many links")

// isLink includes Windows' junctions, which are irregular files to Go.
func isLink(info fs.FileInfo) bool { return info.Mode()&(fs.ModeSymlink|fs.ModeIrregular) != 0 }

// resolve follows the links in name, from the folder at. It goes on past what does not exist, so that the
// answer for a place outside does not tell whether something is there. It refuses a way through a hidden
// place, which can be left again only by a link or by "..". Whether the end is hidden is the caller's to check.
func (f *Folders) resolve(at, name string) (string, error) {
	for steps, links := split(name), 0; len(steps) > 0; {
		step, next := steps[0], filepath.Join(at, steps[0])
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
// Only its last step may be a link. The way to a share is never hidden.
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

// checkLink refuses an entry that is a link to or through a hidden place. Even its target's name is not shared.
func (it *Item) checkLink(name string, info fs.FileInfo) error {
	if it.folders.shareHidden || !isLink(info) {
		return nil
	}
	target, err := it.folders.resolve(it.resolved, name)
	if errors.Is(err, errLoop) {
		return nil
	}
	if err != nil {
		return err
	}
	return it.folders.checkVisible(target)
}
