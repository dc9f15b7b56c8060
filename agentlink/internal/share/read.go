package share

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"time"
	"unicode/utf8"
)

// Entry is one row of a Listing.
type Entry struct {
	Name     string    `json:"name"`
	Type     string    `json:"type"`
	Size     int64     `json:"size_bytes"`
	Modified time.Time `json:"modified"`
}

// Listing is a page of a folder.
type Listing struct {
	Path       string  `json:"path"`
	Entries    []Entry `json:"entries"`
	Truncated  bool    `json:"truncated"`
	NextOffset int     `json:"next_offset,omitempty"`
	Writable   bool    `json:"writable,omitempty"`
	// Shares are all of the node's, when no path was given and this folder is not the only, read-only one.
	Shares []Share `json:"shares,omitempty"`
}

// Shares lists all shares of the node that the item is on.
func (it *Item) Shares() []Share { return it.folders.Shares() }

func (it *Item) sortedNames() ([]string, error) {
	dir, err := it.dir.Open(".")
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	names, err := dir.Readdirnames(0)
	names = slices.DeleteFunc(names, isPart)
	slices.Sort(names)
	return names, err
}

// List returns up to limit entries by name, from offset on.
func (it *Item) List(offset, limit int) (Listing, error) {
	if !it.Info.IsDir() {
		return Listing{}, fmt.Errorf("%s is a file; use read_file or file_publish", it.Path)
	}
	names, err := it.sortedNames()
	names = slices.DeleteFunc(names, it.folders.hidesName) // before paging, or the offsets would show them
	if err != nil {
		return Listing{}, fmt.Errorf("cannot list %s: %w", it.Path, withoutPath(err))
	}
	listing := Listing{Path: it.Path, Entries: []Entry{}, Writable: it.writable}
	for i := offset; i < len(names); i++ {
		info, err := it.lookupListed(names[i])
		switch {
		case errors.Is(err, fs.ErrNotExist) || errors.Is(err, errPrivate) || isHidden(err):
		case err != nil:
			return Listing{}, fmt.Errorf("cannot list %s: %w", it.Path, withoutPath(err))
		case len(listing.Entries) == limit:
			listing.Truncated = true
			listing.NextOffset = i
			return listing, nil
		default:
			listing.Entries = append(listing.Entries, describe(names[i], info))
		}
	}
	return listing, nil
}

func describe(name string, info fs.FileInfo) Entry {
	entry := Entry{Name: name, Type: "other", Modified: info.ModTime().UTC().Truncate(time.Second)}
	switch info.Mode().Type() {
	case 0:
		entry.Type = "file"
		entry.Size = info.Size()
	case fs.ModeDir:
		entry.Type = "directory"
	case fs.ModeSymlink:
		entry.Type = "symlink"
	}
	return entry
}

// Text is a part of a text file.
type Text struct {
	Path       string `json:"path"`
	Content    string `json:"content"`
	Size       int64  `json:"size_bytes"`
	Truncated  bool   `json:"truncated"`
	NextOffset int64  `json:"next_offset,omitempty"`
}

// ReadText returns about limit bytes from offset on, ending on a whole character.
func (it *Item) ReadText(offset int64, limit int) (Text, error) {
	if it.Info.IsDir() {
		return Text{}, fmt.Errorf("%s is a folder; use list_dir or file_publish", it.Path)
	}
	limit = max(limit, utf8.UTFMax)
	data, err := io.ReadAll(io.NewSectionReader(it.file, offset, int64(limit)+1))
	if err != nil {
		return Text{}, fmt.Errorf("cannot read %s: %w", it.Path, withoutPath(err))
	}
	text := Text{Path: it.Path, Size: it.Info.Size(), Truncated: len(data) > limit}
	if text.Truncated {
		end := limit
		for end > limit-(utf8.UTFMax-1) && !utf8.RuneStart(data[end]) {
			end--
		}
		data = data[:end]
		text.NextOffset = offset + int64(end)
	}
	if offset > 0 && len(data) > 0 && !utf8.RuneStart(data[0]) {
		return Text{}, fmt.Errorf("offset %d is inside a character of %s; use a next_offset from an earlier read",
			offset, it.Path)
	}
	if !utf8.Valid(data) || bytes.IndexByte(data, 0) >= 0 {
		return Text{}, fmt.Errorf("%s is not UTF-8 text; use file_publish to download it", it.Path)
	}
	text.Content = string(data)
	return text, nil
}

// ReadAt reads a file.
func (it *Item) ReadAt(p []byte, offset int64) (int, error) { return it.file.ReadAt(p, offset) }
