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

// packer writes an archive, and counts what it leaves out as hidden.
type archiveWriter struct {
	*tar.Writer
	hidden int
}

// WriteSnapshot writes a file as it is, and a folder as a .tar.gz. A hidden folder that it leaves out counts as one.
func (it *Item) WriteSnapshot(w io.Writer) (hiddenLeftOut int, err error) {
	if !it.Info.IsDir() {
		return 0, it.copyTo(w)
	}
	compressed, err := gzip.NewWriterLevel(w, gzip.BestSpeed)
	if err != nil {
		return 0, err
	}
	archive := &archiveWriter{Writer: tar.NewWriter(compressed)}
	err = cmp.Or(it.archive(archive, it.baseName()), archive.Close(), compressed.Close())
	return archive.hidden, err
}

// copyTo stops at the size that the file had when opened, so a growing log ends.
func (it *Item) copyTo(w io.Writer) error {
	_, err := io.CopyN(w, it.file, it.Info.Size())
	if errors.Is(err, io.EOF) {
		return fmt.Errorf("%s shrank while it was read; try again", it.Path)
	}
	return err
}

func (it *Item) archive(archive *archiveWriter, name string) error {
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
func (it *Item) archiveChild(archive *archiveWriter, name, child string) error {
	var item *Item
	info, err := it.lookup(child)
	if err == nil {
		err = it.checkLink(child, info)
	}
	if err == nil && info.Mode().Type() == fs.ModeSymlink {
		target, err := it.dir.Readlink(child)
		if err != nil {
			return err
		}
		return writeHeader(archive, name, info, filepath.ToSlash(target))
	}
	if err == nil {
		item, err = it.openChild(child, info)
	}
	switch {
	case isHidden(err):
		archive.hidden++
		return nil
	case errors.Is(err, errPrivate) || errors.Is(err, errSpecial) || errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil:
		return fmt.Errorf("cannot read %s: %w", filepath.Join(it.Path, child), withoutPath(err))
	}
	defer item.Close()
	item.Path = filepath.Join(it.Path, child)
	return item.archive(archive, name)
}

func writeHeader(archive *archiveWriter, name string, info fs.FileInfo, linkTarget string) error {
	header, err := tar.FileInfoHeader(info, linkTarget)
	if err != nil {
		return err
	}
	header.Name = name
	if info.IsDir() {
		header.Name += "/"
	}
	return archive.WriteHeader(header)
}
