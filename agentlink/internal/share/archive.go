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

	"github.com/nexusd/nexusd/internal/filename"
	"github.com/nexusd/nexusd/internal/wire"
)

// LeftOut is what a copy of a folder lacks.
type LeftOut = wire.LeftOut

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

// Mode has the permission bits that a copy of the item gets.
func (it *Item) Mode() fs.FileMode { return filename.Permissions(it.Info) }

// archiveWriter writes an archive, and notes what it leaves out.
type archiveWriter struct {
	*tar.Writer
	// forCopy keeps exact times, and goes on past what cannot be read, since the caller is told of all that is missing.
	forCopy bool
	leftOut LeftOut
}

// WriteSnapshot writes a file as it is, and a folder as a .tar.gz.
func (it *Item) WriteSnapshot(w io.Writer) (LeftOut, error) {
	if !it.Info.IsDir() {
		return LeftOut{}, it.copyTo(w)
	}
	compressed, _ := gzip.NewWriterLevel(w, gzip.BestSpeed) // it fails only for an invalid level
	archive := &archiveWriter{Writer: tar.NewWriter(compressed)}
	err := cmp.Or(it.archive(archive, it.baseName()), archive.Close(), compressed.Close())
	return archive.leftOut, err
}

// WriteTar writes a folder as a plain tar, for Part.Unpack on another node.
func (it *Item) WriteTar(w io.Writer) (LeftOut, error) {
	archive := &archiveWriter{Writer: tar.NewWriter(w), forCopy: true}
	err := cmp.Or(it.archive(archive, it.baseName()), archive.Close())
	return archive.leftOut, err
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
	if err := archive.add(name, it.Info, ""); err != nil {
		return err
	}
	if !it.Info.IsDir() {
		return it.copyTo(archive)
	}
	children, err := it.sortedNames()
	if err != nil {
		return archive.unreadable(name, it.Path, err)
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
	info, err := it.lookupListed(child)
	if err == nil && info.Mode().Type() == fs.ModeSymlink {
		target, err := it.dir.Readlink(child)
		if err != nil {
			return archive.unreadable(name, filepath.Join(it.Path, child), err)
		}
		return archive.add(name, info, filepath.ToSlash(target))
	}
	if err == nil {
		item, err = it.openChild(child, info)
	}
	switch {
	case isHidden(err) || errors.Is(err, errPrivate) && archive.forCopy:
		archive.leftOut.Hidden++
		return nil
	case errors.Is(err, errSpecial):
		archive.omit(name, err)
		return nil
	case errors.Is(err, errPrivate) || errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil:
		return archive.unreadable(name, filepath.Join(it.Path, child), err)
	}
	defer item.Close()
	item.Path = filepath.Join(it.Path, child)
	return item.archive(archive, name)
}

func (archive *archiveWriter) omit(name string, reason error) {
	_, belowTop, _ := strings.Cut(name, "/")
	archive.leftOut.Add(cmp.Or(belowTop, "."), reason.Error())
}

func (archive *archiveWriter) unreadable(name, path string, err error) error {
	if !archive.forCopy {
		return fmt.Errorf("cannot read %s: %w", path, withoutPath(err))
	}
	archive.omit(name, fmt.Errorf("it cannot be read: %w", withoutPath(err)))
	return nil
}

func (archive *archiveWriter) add(name string, info fs.FileInfo, linkTarget string) error {
	header, err := tar.FileInfoHeader(info, linkTarget)
	if err != nil {
		return err
	}
	header.Name = name
	if info.IsDir() {
		header.Name += "/"
	}
	header.Mode = header.Mode&^int64(fs.ModePerm) | int64(filename.Permissions(info))
	if archive.forCopy {
		header = &tar.Header{
			Typeflag: header.Typeflag, Name: header.Name, Linkname: linkTarget, Size: header.Size, Mode: header.Mode,
			ModTime: header.ModTime, Format: tar.FormatPAX,
		}
	}
	return archive.WriteHeader(header)
}
