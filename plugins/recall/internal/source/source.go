// Package source lists the files that an import is given, in a folder, a zip or a browser's upload.
package source

import (
	"io"
	"io/fs"
	"slices"
	"strings"
	"time"
)

// Item is a file, a folder or a link.
type Item struct {
	// Name is its path within the source, with slashes.
	Name string
	Type fs.FileMode
	// Open is for a regular file. Size is what the source claims.
	Open func() (content io.ReadCloser, size int64, modified time.Time, err error)
	// Err is why it cannot be read, if that is known already.
	Err error
}

// Folder lists a folder's items, but nothing within the folders for which enter is false.
func Folder(files fs.FS, enter func(name string) bool) (items []Item, err error) {
	err = fs.WalkDir(files, ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case name == ".":
			return err
		case err != nil: // the second visit, to a folder that cannot be listed
			items[len(items)-1].Err = err
			return fs.SkipDir
		}
		items = append(items, Item{Name: name, Type: entry.Type(), Open: opener(files, name)})
		if entry.IsDir() && !enter(name) {
			return fs.SkipDir
		}
		return nil
	})
	return items, err
}

func opener(files fs.FS, name string) func() (io.ReadCloser, int64, time.Time, error) {
	return func() (io.ReadCloser, int64, time.Time, error) {
		file, err := files.Open(name)
		if err != nil {
			return nil, 0, time.Time{}, err
		}
		info, err := file.Stat()
		if err != nil {
			_ = file.Close() // nothing was read
			return nil, 0, time.Time{}, err
		}
		return file, info.Size(), info.ModTime(), nil
	}
}

// IsClutter reports whether a name is one that macOS or Windows gives to its own records of a folder.
func IsClutter(name string) bool {
	return strings.HasPrefix(name, "._") ||
		slices.Contains([]string{"__macosx", ".ds_store", "thumbs.db", "desktop.ini", "icon\r"}, strings.ToLower(name))
}

// Unwrap takes off the folder that holds all items, if it is a wrapper, and returns that name.
func Unwrap(items []Item, isWrapper func(folder string) bool) (inner []Item, folder string) {
	for _, item := range items {
		top, _, nested := strings.Cut(item.Name, "/")
		switch {
		case IsClutter(top) || item.Err != nil && !nested:
		case !nested && !item.Type.IsDir(), folder != "" && top != folder, !isWrapper(top), strings.HasPrefix(top, "."):
			return items, ""
		default:
			folder = top
		}
	}
	for _, item := range items {
		if item.Name != folder {
			item.Name = strings.TrimPrefix(item.Name, folder+"/")
			inner = append(inner, item)
		}
	}
	return inner, folder
}
