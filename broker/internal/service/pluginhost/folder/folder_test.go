package folder

import (
	"archive/tar"
	"bytes"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"testing"
	"testing/fstest"
	"time"

	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func unlimited(w io.Writer) io.Writer { return w }

func link(target string) *fstest.MapFile {
	return &fstest.MapFile{Mode: fs.ModeSymlink, Data: []byte(target)}
}

func TestAFolderArrivesWithoutItsHiddenNames(t *testing.T) {
	source := fstest.MapFS{
		"run": link("bin/start"), "bin/start": {Mode: 0o777 | fs.ModeSetuid, Data: []byte("#!/bin/sh")},
		"lib/a.py": {Mode: 0o644, ModTime: time.Unix(1000, 9e8)}, "lib/.libs/z.so": {}, "lib/up": link("../bin"),
		"empty": {Mode: fs.ModeDir}, ".env": {}, ".venv/pyvenv.cfg": {}, ".venv/bin/python": link("/usr/bin/python3"),
		"bin/.env": {}, "bin/.env.local": {}, "lib/.git/config": {}, "lib/.venv/pyvenv.cfg": {},
	}
	var packed, again bytes.Buffer
	must.Do(Pack(&packed, source))
	must.Do(Pack(&again, source))
	check.Equal(t, "the same folder gives the same bytes", again.String(), packed.String())
	check.Equal(t, "it is told from a program", IsPacked(bytes.NewReader(packed.Bytes())), true)

	dir := t.TempDir()
	must.Do(Unpack(dir, &packed, unlimited))
	var listing []string
	must.Do(fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if entry.Type() == fs.ModeSymlink {
			listing = append(listing, name+">"+must.Get(os.Readlink(dir+"/"+name)))
		} else if name != "." {
			listing = append(listing, fmt.Sprintf("%s:%o", name, must.Get(entry.Info()).Mode()&^fs.ModeDir))
		}
		return err
	}))
	check.Equal(t, "the copy", strings.Join(listing, " "),
		"bin:700 bin/start:500 empty:700 lib:700 lib/.libs:700 lib/.libs/z.so:400 "+
			"lib/a.py:400 lib/up>../bin run>bin/start")
	check.Equal(t, "the time that __pycache__ names", must.Get(os.Stat(dir+"/lib/a.py")).ModTime().Unix(), 1000)
}

func TestPackRefusesWhatCannotBeMoved(t *testing.T) {
	for want, source := range map[string]fstest.MapFS{
		"venv is a virtual environment": {"venv/pyvenv.cfg": {}, "venv/bin/python": link("/usr/bin/python3")},
		`links to "/etc"`:               {"lib/a": link("/etc")},
		`links to "../../b"`:            {"lib/a": link("../../b")},
		"not a file, a folder or":       {"socket": {Mode: fs.ModeSocket}},
	} {
		check.Contains(t, fmt.Sprint(Pack(io.Discard, source)), want)
	}
}

func TestUnpackRefusesABadArchive(t *testing.T) {
	for want, entries := range map[string][]tar.Header{
		"outside the folder": {{Name: "../run"}},
		"must be relative":   {{Name: "a", Typeflag: tar.TypeSymlink, Linkname: ".."}},
		"escapes": {
			{Name: "a", Typeflag: tar.TypeSymlink, Linkname: "."},
			{Name: "b", Typeflag: tar.TypeSymlink, Linkname: "a/.."},
			{Name: "b/run"},
		},
		`"b" must stay inside`: {
			{Name: "b", Typeflag: tar.TypeSymlink, Linkname: "a/../sealing.key"},
			{Name: "a", Typeflag: tar.TypeSymlink, Linkname: "."},
		},
		"file exists":     {{Name: "run"}, {Name: "./run"}},
		"may hold 1 GiB":  {{Name: "run", Size: maxBytes + 1}},
		"unexpected EOF":  {{Name: "run", Size: 10}},
		"has no launcher": {{Name: "run/", Typeflag: tar.TypeDir}},
		"chmod +x run":    {{Name: "run", Mode: 0o644}},
	} {
		var packed bytes.Buffer
		archive := tar.NewWriter(&packed)
		for _, entry := range entries {
			must.Do(archive.WriteHeader(&entry))
		}
		check.Contains(t, fmt.Sprint(Unpack(t.TempDir(), &packed, unlimited)), want)
	}
}

func TestTheNumberOfEntriesIsBounded(t *testing.T) {
	nearlyFull := contents{entries: maxEntries - 1}
	entry := &tar.Header{Name: "a", Typeflag: tar.TypeReg}
	check.Equal(t, "the last", nearlyFull.admit(entry), nil)
	check.Contains(t, fmt.Sprint(nearlyFull.admit(entry)), "100000 files")
}

func TestAProgramIsNoArchive(t *testing.T) {
	self := must.Get(os.ReadFile(must.Get(os.Executable())))
	for _, program := range []string{"", "#!/bin/sh\n" + strings.Repeat("#ustar\x00", 200), string(self[:4096])} {
		check.Equal(t, "packed", IsPacked(strings.NewReader(program)), false)
	}
}
