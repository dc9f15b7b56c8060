package filecopy

import (
	"archive/tar"
	"bufio"
	"cmp"
	"context"
	"io"
	"io/fs"
	"path"
	"path/filepath"
	"strings"
	"time"

	"github.com/nexusd/nexusd/internal/filename"
	"github.com/nexusd/nexusd/internal/unpack"
	"github.com/nexusd/nexusd/internal/wire"
)

// tree is a local folder as it was once listed, so that its tar has the same length each time it is written.
type tree struct {
	root    string
	entries []treeEntry
	// size is about that of the tar.
	size    int64
	leftOut wire.LeftOut
}

type treeEntry struct {
	path     string // below the root, with slashes
	size     int64
	mode     fs.FileMode
	modified time.Time
}

func readTree(ctx context.Context, root string) (*tree, error) {
	root, err := filepath.EvalSymlinks(root)
	if err != nil {
		return nil, err
	}
	t := &tree{root: root}
	return t, filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err := cmp.Or(err, ctx.Err()); err != nil {
			return err
		}
		name, err := filepath.Rel(root, path)
		if err != nil {
			return err
		}
		return t.add(filepath.ToSlash(name), entry)
	})
}

func (t *tree) add(path string, entry fs.DirEntry) error {
	switch {
	case path != "." && strings.HasPrefix(entry.Name(), "."): // the node would refuse it, so it stays on this machine
		t.leftOut.Add(path, "hidden files and folders are never written")
		if entry.IsDir() {
			return fs.SkipDir
		}
	case entry.Type() == fs.ModeSymlink:
		t.leftOut.Add(path, unpack.ErrLink.Error())
	case !entry.IsDir() && !entry.Type().IsRegular():
		t.leftOut.Add(path, unpack.ErrSpecial.Error())
	default:
		info, err := entry.Info()
		if err != nil {
			return err
		}
		added := treeEntry{path, info.Size(), info.Mode().Type() | filename.Permissions(info), info.ModTime()}
		if info.IsDir() {
			added.size = 0
		}
		t.entries = append(t.entries, added)
		t.size += added.size + 2048
	}
	return nil
}

// write is the content of the folder's upload.
func (t *tree) write(ctx context.Context, w io.Writer, offset int64) error {
	buffered := bufio.NewWriterSize(&skipper{w, offset}, bufferSize)
	archive := tar.NewWriter(buffered)
	for _, entry := range t.entries {
		if err := cmp.Or(ctx.Err(), t.writeEntry(ctx, archive, entry)); err != nil {
			return err
		}
	}
	return cmp.Or(archive.Close(), buffered.Flush())
}

func (t *tree) writeEntry(ctx context.Context, archive *tar.Writer, entry treeEntry) error {
	header := &tar.Header{
		Typeflag: tar.TypeReg, Name: path.Join("top", entry.path), Size: entry.size, Mode: int64(entry.mode.Perm()),
		ModTime: entry.modified, Format: tar.FormatPAX,
	}
	if entry.mode.IsDir() {
		header.Typeflag = tar.TypeDir
		return archive.WriteHeader(header)
	}
	if err := archive.WriteHeader(header); err != nil {
		return err
	}
	return fileContent(filepath.Join(t.root, entry.path), entry.size)(ctx, archive, 0)
}

// skipper drops the first bytes that are written to it.
type skipper struct {
	io.Writer
	skip int64
}

func (s *skipper) Write(p []byte) (int, error) {
	dropped := int(min(s.skip, int64(len(p))))
	s.skip -= int64(dropped)
	if dropped == len(p) {
		return dropped, nil
	}
	n, err := s.Writer.Write(p[dropped:])
	return dropped + n, err
}
