// Package folder packs a plugin that is a folder into one tar file, and unpacks it. The broker stores, checks and
// backs up that file as it does a plugin that is one program.
package folder

import (
	"archive/tar"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// Launcher is the program, at the top of a folder, that starts the plugin.
const Launcher = "run"

const (
	maxEntries = 100_000
	maxBytes   = 1 << 30
)

// CheckLauncher says why a folder could not be started.
func CheckLauncher(folder fs.FS) error {
	info, err := fs.Stat(folder, Launcher)
	switch {
	case errors.Is(err, fs.ErrNotExist) || err == nil && !info.Mode().IsRegular():
		return fmt.Errorf(`the folder has no launcher, a program named %q; for a plugin in Go, run "go build" `+
			"and install the program", Launcher)
	case err == nil && info.Mode()&0o100 == 0:
		return fmt.Errorf(`the folder's launcher is not executable; run "chmod +x %s"`, Launcher)
	}
	return err
}

// contents checks the entries of one folder, on their way in or out.
type contents struct {
	entries int
	bytes   int64
}

func (c *contents) admit(entry *tar.Header) error {
	name := path.Clean(entry.Name)
	c.entries++
	c.bytes += min(entry.Size, maxBytes+1)
	switch {
	case c.entries > maxEntries || c.bytes > maxBytes:
		return fmt.Errorf("a plugin's folder may hold %d GiB in %d files", maxBytes>>30, maxEntries)
	case !filepath.IsLocal(name):
		return fmt.Errorf("%.200q lies outside the folder", name)
	case entry.Typeflag == tar.TypeSymlink:
		if path.IsAbs(entry.Linkname) || !filepath.IsLocal(path.Dir(name)+"/"+entry.Linkname) {
			return fmt.Errorf("%.200q links to %.200q; a link must be relative and stay inside the folder",
				name, entry.Linkname)
		}
	case entry.Typeflag != tar.TypeReg && entry.Typeflag != tar.TypeDir:
		return fmt.Errorf("%.200q is not a file, a folder or a symbolic link", name)
	}
	return nil
}

// leftOut is true of every hidden name at the top. Further down libraries have such names, so there it is true only of
// those that are known to hold secrets or the author's tools.
func leftOut(name string) bool {
	base := path.Base(name)
	return strings.HasPrefix(name, ".") || strings.HasPrefix(base, ".env.") ||
		slices.Contains([]string{".env", ".envrc", ".git", ".venv"}, base)
}

// Pack writes a folder as a tar.
func Pack(w io.Writer, folder fs.FS) error {
	archive := tar.NewWriter(w)
	var packed contents
	err := fs.WalkDir(folder, ".", func(name string, entry fs.DirEntry, err error) error {
		switch hidden := leftOut(name); {
		case name == ".":
			return err
		case hidden && entry.IsDir():
			return fs.SkipDir
		case hidden || err != nil:
			return err
		}
		header, err := headerOf(folder, name, entry)
		if err == nil {
			err = packed.admit(header)
		}
		if err == nil {
			err = archive.WriteHeader(header)
		}
		if err != nil || header.Typeflag != tar.TypeReg {
			return err
		}
		file, err := folder.Open(name)
		if err != nil {
			return err
		}
		defer file.Close()
		if size, err := io.Copy(archive, file); err != nil || size != header.Size {
			return fmt.Errorf("reading %s: %w", name, cmp.Or(err, io.ErrUnexpectedEOF))
		}
		return nil
	})
	if err != nil {
		return err // without its end, the archive cannot pass for complete
	}
	return archive.Close()
}

func headerOf(folder fs.FS, name string, entry fs.DirEntry) (*tar.Header, error) {
	info, err := entry.Info()
	if err != nil {
		return nil, err
	}
	header := &tar.Header{Name: name, Mode: int64(info.Mode().Perm()), Typeflag: tar.TypeFifo} // which admit refuses
	switch info.Mode().Type() {
	case 0:
		// Python uses a compiled file only if it names its source's time, in whole seconds.
		header.Typeflag, header.Size, header.ModTime = tar.TypeReg, info.Size(), info.ModTime().Truncate(time.Second)
	case fs.ModeDir:
		header.Typeflag = tar.TypeDir
		if _, err := fs.Stat(folder, name+"/pyvenv.cfg"); err == nil {
			return nil, fmt.Errorf(`%s is a virtual environment, which cannot be moved; name it .venv to leave it `+
				`out, and add dependencies with "pip install --target lib"`, name)
		}
	case fs.ModeSymlink:
		header.Typeflag = tar.TypeSymlink
		header.Linkname, err = fs.ReadLink(folder, name)
	}
	return header, err
}

// IsPacked tells a tar from a program, by the checksum of its first header.
func IsPacked(file io.ReaderAt) bool {
	_, err := tar.NewReader(io.NewSectionReader(file, 0, maxBytes)).Next()
	return err == nil
}

// Unpack fills an empty folder, for its owner alone and with files that are read-only. All writes pass through limit.
func Unpack(dir string, packed io.Reader, limit func(io.Writer) io.Writer) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	var unpacked contents
	var links []string
	for archive := tar.NewReader(packed); ; {
		entry, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return cmp.Or(checkLinks(root, links), CheckLauncher(root.FS()))
		}
		if err != nil {
			return fmt.Errorf("its archive is damaged: %w", err)
		}
		if err := unpacked.admit(entry); err != nil {
			return err
		}
		if err := create(root, entry, archive, limit); err != nil {
			return err
		}
		if entry.Typeflag == tar.TypeSymlink {
			links = append(links, path.Clean(entry.Name))
		}
	}
}

// checkLinks finds a link that leaves the folder by way of another, which its own text does not show.
func checkLinks(root *os.Root, links []string) error {
	for _, name := range links {
		if _, err := root.Stat(name); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("the link %.200q must stay inside the folder: %w", name, errors.Unwrap(err))
		}
	}
	return nil
}

func create(root *os.Root, entry *tar.Header, content io.Reader, limit func(io.Writer) io.Writer) error {
	name := path.Clean(entry.Name)
	if entry.Typeflag == tar.TypeDir {
		return root.MkdirAll(name, 0o700)
	}
	if err := root.MkdirAll(path.Dir(name), 0o700); err != nil {
		return err
	}
	if entry.Typeflag == tar.TypeSymlink {
		return root.Symlink(entry.Linkname, name)
	}
	file, err := root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o400|entry.FileInfo().Mode()&0o100)
	if err != nil {
		return err
	}
	_, err = io.Copy(limit(file), content)
	return cmp.Or(err, file.Close(), root.Chtimes(name, entry.ModTime, entry.ModTime))
}
