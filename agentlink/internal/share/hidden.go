package share

import (
	"errors"
	"io/fs"
	"os"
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
	if err == nil && !it.folders.shareHidden && mayBeAlias(name) && !it.listsVisibly(name, info) {
		return nil, errHiddenOrMissing
	}
	return info, err
}

// mayBeAlias reports whether name could open a file whose own name begins with a dot. Windows, FAT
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
