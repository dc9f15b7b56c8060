package share

import (
	"archive/tar"
	"cmp"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"path/filepath"
	"strings"
)

// SnapshotName is the file name of the item's snapshot.
func (it *Item) SnapshotName() string {
	if it.Info.IsDir() {
		return it.baseName() + ".tar.gz"
	}
	return it.baseName()
}

func (it *Item) baseName() string {
	return cmp.Or(strings.Trim(filepath.Base(it.Path), string(filepath.Separator)), "root")
}

// WriteSnapshot writes a file as it is, and a folder as a .tar.gz.
func (it *Item) WriteSnapshot(w io.Writer) error {
	if !it.Info.IsDir() {
		return it.copyTo(w)
	}
	compressed, err := gzip.NewWriterLevel(w, gzip.BestSpeed)
	if err != nil {
		return err
	}
	archive := tar.NewWriter(compressed)
	return cmp.Or(it.archive(archive, it.baseName()), archive.Close(), compressed.Close())
}

// copyTo stops at the size that the file had when opened, so a growing log ends.
func (it *Item) copyTo(w io.Writer) error {
	_, err := io.CopyN(w, it.file, it.Info.Size())
	if errors.Is(err, io.EOF) {
		return fmt.Errorf("%s shrank while it was read; try again", it.Path)
	}
	return err
}

func (it *Item) archive(archive *tar.Writer, name string) error {
	if err := writeHeader(archive, name, it.Info, ""); err != nil {
		return err
	}
	if !it.Info.IsDir() {
		return it.copyTo(archive)
	}
	children, err := it.sortedNames()
	if err != nil {
		return err
	}
	for _, child := range children {
		if err := it.archiveChild(archive, path.Join(name, child), child); err != nil {
			return err
		}
	}
	return nil
}

// archiveChild stores a symbolic link as a link. It leaves out what is private,
// and sockets, pipes and devices, which have no content.
func (it *Item) archiveChild(archive *tar.Writer, name, child string) error {
	inRoot := filepath.Join(it.name, child)
	if info, err := it.root.Lstat(inRoot); err == nil && info.Mode().Type() == fs.ModeSymlink {
		target, err := it.root.Readlink(inRoot)
		if err != nil {
			return err
		}
		return writeHeader(archive, name, info, filepath.ToSlash(target))
	}
	item, err := openIn(it.root, inRoot, it.hidden)
	if errors.Is(err, errPrivate) || errors.Is(err, errSpecial) || errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return fmt.Errorf("cannot read %s: %w", filepath.Join(it.Path, child), cause(err))
	}
	defer item.Close()
	item.Path = filepath.Join(it.Path, child)
	return item.archive(archive, name)
}

func writeHeader(archive *tar.Writer, name string, info fs.FileInfo, linkTarget string) error {
	header, err := tar.FileInfoHeader(info, linkTarget)
	if err != nil {
		return err
	}
	if header.Name = name; info.IsDir() {
		header.Name += "/"
	}
	return archive.WriteHeader(header)
}
