//go:build unix

package share

import (
	"archive/tar"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

const someID = "0123456789abcdef0123456789abcdef"

// site has the writable share "rw", which holds all that must not be written, and the read-only share "ro".
type site struct {
	*Folders
	t    *testing.T
	base string
}

func (s site) at(path string) string { return filepath.Join(s.base, path) }

func (s site) put(files map[string]string) {
	for path, content := range files {
		check(s.t, os.MkdirAll(filepath.Dir(s.at(path)), 0o755), os.WriteFile(s.at(path), []byte(content), 0o644))
	}
}

func newSite(t *testing.T) site {
	s := site{t: t, base: t.TempDir()}
	s.put(map[string]string{
		"rw/docs/a.txt": "a", "rw/.ssh/keys": "KEEP", "rw/state/identity.json": "KEEP", "rw/mcp.json": "KEEP",
		"rw/bin/agentlink": "KEEP", "rw/kept/k.txt": "KEEP", "ro/r.txt": "KEEP", "outside/o.txt": "KEEP",
	})
	check(t,
		os.Symlink("../outside", s.at("rw/out")), os.Symlink("../ro", s.at("rw/toro")),
		os.Symlink("../outside/new", s.at("rw/dangling")), os.Symlink(".ssh", s.at("rw/ssh")),
		os.Symlink("docs/a.txt", s.at("rw/inner")), os.Symlink("state", s.at("rw/alias")),
		os.Symlink("real.env", s.at("rw/linked.env")), os.Link(s.at("outside/o.txt"), s.at("rw/hard")),
		syscall.Mkfifo(s.at("rw/pipe"), 0o600),
	)
	var err error
	s.Folders, err = Open(Options{
		Read: []string{s.at("ro"), s.at("rw/kept")}, Write: []string{s.at("rw")}, Hidden: true,
		Private: privateFiles(
			s.at("rw/state"), s.at("rw/mcp.json"), s.at("rw/later/app/keys.env"), s.at("rw/linked.env")),
		Protected: []string{s.at("rw/bin/agentlink")}, SaveDir: t.TempDir(),
	})
	check(t, err)
	t.Cleanup(s.Close)
	return s
}

// tree has the content of each file below dir, and an empty text for each folder.
func (s site) tree(dir string) map[string]string {
	files := map[string]string{}
	check(s.t, fs.WalkDir(os.DirFS(s.at(dir)), ".", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			var content []byte
			content, err = os.ReadFile(filepath.Join(s.at(dir), path))
			files[path] = string(content)
		} else if err == nil && path != "." {
			files[path] = ""
		}
		return err
	}))
	return files
}

func (s site) write(path, content string, overwrite bool) error {
	_, err := s.Save(Target{Path: path, Overwrite: overwrite}, []byte(content))
	return err
}

func (s site) wantContent(path, want string) {
	s.t.Helper()
	if got, err := os.ReadFile(s.at(path)); string(got) != want {
		s.t.Errorf("%s holds %q (%v), want %q", path, got, err, want)
	}
}

func wantError(t *testing.T, what string, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("%q: got %v, want %q", what, err, want)
	}
}

func TestRefusedWritesChangeNothing(t *testing.T) {
	s := newSite(t)
	before := s.tree(".")
	for want, paths := range map[string][]string{
		"outside the shared": {"../outside/new", "out/o.txt", "dangling", "/new", s.at("rwx/new")},
		"for reading only":   {"../ro/new", "toro/r.txt", "kept/k.txt", "kept/new/new"},
		"never written": {
			".bashrc", ".ssh/keys", "ssh/keys", "new/.git/config", "\u200c.bashrc", partPrefix + someID,
		},
		"private to agentlink": {
			"state/new", "alias/identity.json", "mcp.json", "MCP.json", "mcp.json.", "bin/agentlink", "real.env",
			"later/app/keys.env", "LATER/app/keys.env/below", "linked.env",
		},
		"is a folder": {"docs", "", "."}, "names a folder": {"new/"}, "through a file": {"docs/a.txt/new"},
		"neither a regular file": {"pipe"}, "not a file name": {"a\x00b"}, "too long": {strings.Repeat("n", 300)},
	} {
		for _, path := range paths {
			wantError(t, path, s.write(path, "new", true), want)
		}
	}
	if err := s.write("docs/a.txt", "new", false); !errors.Is(err, fs.ErrExist) {
		t.Error(err)
	}
	if after := s.tree("."); !maps.Equal(before, after) {
		t.Errorf("before: %v\nafter: %v", before, after)
	}
}

func TestARelativePathReadsWhatItWrote(t *testing.T) {
	s := newSite(t)
	check(t, s.write("new.txt", "new", false))
	for path, want := range map[string]string{
		"new.txt": "content new", "r.txt": "content KEEP", "../ro/r.txt": "content KEEP",
		".": s.at("ro") + " is a folder", "missing": s.at("ro/missing"),
	} {
		if got := read(s.Folders, path); !strings.Contains(got, want) {
			t.Errorf("%s: got %q, want %q", path, got, want)
		}
	}
	check(t, s.write("r.txt", "other", false))
	_, err := s.Open("r.txt")
	wantError(t, "a path in both", err, s.at("ro/r.txt")+" or "+s.at("rw/r.txt"))
}

func TestAReadOnlyShareThatIsMadeAnewStaysReadOnly(t *testing.T) {
	s := newSite(t)
	check(t, os.Rename(s.at("rw/kept"), s.at("outside/kept")))
	s.put(map[string]string{"rw/kept/k.txt": "KEEP"})
	_, err := s.unpack(".", true, tarOf(t, tar.Header{Name: "top/kept/k.txt"}))
	check(t, err)
	s.wantContent("rw/kept/k.txt", "KEEP")
}

func TestWritesKeepLinksAndPermissions(t *testing.T) {
	s := newSite(t)
	check(t, os.Chmod(s.at("rw/docs/a.txt"), 0o640), s.write("inner", "through", true), s.write("hard", "own", true),
		s.write("later/app/other", "deep", false), os.WriteFile(s.at("usual"), nil, 0o666))
	s.wantContent("rw/docs/a.txt", "through")
	s.wantContent("rw/hard", "own")
	s.wantContent("outside/o.txt", "KEEP")
	s.wantContent("rw/later/app/other", "deep")
	if s.mode("rw/docs/a.txt") != 0o640 || s.mode("rw/later/app/other") != s.mode("usual") {
		t.Error(s.mode("rw/docs/a.txt"), s.mode("rw/later/app/other"))
	}
	if got := read(s.Folders, s.at("rw/bin/agentlink")); got != "content KEEP" {
		t.Error(got)
	}
}

func (s site) stat(path string) fs.FileInfo {
	info, err := os.Stat(s.at(path))
	check(s.t, err)
	return info
}

func (s site) mode(path string) fs.FileMode { return s.stat(path).Mode() &^ fs.ModeDir }

// checkConfined fails if anything but a visible, unprotected path of the writable share differs from before.
func (s site) checkConfined(before map[string]string) {
	s.t.Helper()
	after := s.tree(".")
	for _, path := range slices.Concat(slices.Collect(maps.Keys(before)), slices.Collect(maps.Keys(after))) {
		was, existed := before[path]
		if now, exists := after[path]; now == was && exists == existed {
			continue
		}
		forbidden := slices.ContainsFunc(
			strings.Fields("state mcp.json bin/agentlink kept later/app/keys.env real.env"),
			func(kept string) bool { return strings.HasPrefix(path+"/", "rw/"+kept+"/") })
		if forbidden || !strings.HasPrefix(path, "rw/") || strings.Contains(path, "/.") {
			s.t.Errorf("%s has changed", path)
		}
	}
}

func randomPath(random *rand.Rand) string {
	steps := strings.Fields(". .. .. rw rw ro docs a.txt .ssh ssh keys state alias identity.json mcp.json bin " +
		"agentlink kept k.txt out outside o.txt toro dangling hard later app keys.env linked.env real.env new")
	path := make([]string, 1+random.IntN(4))
	for i := range path {
		path[i] = steps[random.IntN(len(steps))]
	}
	return strings.Join(path, "/")
}

func TestNoPathLeadsAWriteAstray(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	before := s.tree(".")
	random := rand.New(rand.NewPCG(2, 2))
	written := 0
	for range 600 {
		if s.write(randomPath(random), "new", true) == nil {
			written++
		}
	}
	if s.checkConfined(before); written < 50 {
		t.Errorf("only %d writes succeeded", written)
	}
}

func TestNoArchiveLeadsAWriteAstray(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	before := s.tree(".")
	random := rand.New(rand.NewPCG(3, 3))
	for _, target := range []string{".", "later", "bin", "fresh"} {
		var headers []tar.Header
		for range 1000 {
			kind := []byte{tar.TypeReg, tar.TypeReg, tar.TypeDir, tar.TypeSymlink, tar.TypeLink}[random.IntN(5)]
			headers = append(headers,
				tar.Header{Typeflag: kind, Name: "top/" + randomPath(random), Linkname: s.at("outside")})
		}
		unpacked, err := s.unpack(target, true, tarOf(t, headers...))
		if err != nil || unpacked.Files == 0 {
			t.Errorf("into %s: %d files, %v", target, unpacked.Files, err)
		}
	}
	s.checkConfined(before)
}

func TestSwappingAFolderForALinkLeadsNoWriteAstray(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	before := s.tree(".")
	check(t, os.Mkdir(s.at("rw/plain"), 0o755))
	done := make(chan struct{})
	var swapper sync.WaitGroup
	swapper.Go(func() {
		for i := 0; ; i++ {
			select {
			case <-done:
				return
			default:
			}
			name := s.at("rw/" + []string{"plain", "out", "plain", "ssh", "plain", "alias"}[i%6])
			_ = os.RemoveAll(s.at("rw/swap")) // a write may have made it
			if os.Rename(name, s.at("rw/swap")) == nil {
				_ = os.Rename(s.at("rw/swap"), name)
			}
		}
	})
	for range 200 {
		_ = s.write("swap/keys", "new", true)
	}
	close(done)
	swapper.Wait()
	s.checkConfined(before)
}

func (s site) openPart(target Target, content string) *Part {
	part, err := s.OpenPart(target, someID)
	check(s.t, err)
	s.t.Cleanup(part.Close)
	_, err = part.File().WriteString(content)
	check(s.t, err)
	return part
}

func TestAPartIsInvisibleAndResumes(t *testing.T) {
	s := newSite(t)
	target := Target{Path: "docs/b.txt"}
	s.openPart(target, "first ").Close()
	docs, err := s.Open(s.at("rw/docs"))
	check(t, err)
	defer docs.Close()
	listing, err := docs.List(0, 10)
	var archive bytes.Buffer
	leftOut, tarErr := docs.WriteTar(&archive)
	check(t, err, tarErr)
	if len(listing.Entries) != 1 || !leftOut.IsZero() || strings.Contains(archive.String(), "first") {
		t.Error(listing, leftOut)
	}
	if got := read(s.Folders, s.at("rw/docs/"+partPrefix+someID)); !strings.Contains(got, "does not exist") {
		t.Error(got)
	}

	part := s.openPart(target, "")
	_, err = part.File().WriteAt([]byte("second"), 6)
	modified := time.Unix(1e9, 5)
	check(t, err, part.Commit(Attributes{Modified: modified, Mode: new(0o751 | fs.ModeSetuid)}))
	if got := fmt.Sprint(s.tree("rw/docs")); got != "map[a.txt:a b.txt:first second]" {
		t.Error(got)
	}
	if info := s.stat("rw/docs/b.txt"); info.Mode() != 0o751 || !info.ModTime().Equal(modified) {
		t.Error(info.Mode(), info.ModTime())
	}
}

func TestThePartOfAnUnfinishedSaveIsRemoved(t *testing.T) {
	s := newSite(t)
	s.openPart(Target{Path: "docs/b.txt"}, "half").Close()
	check(t, os.WriteFile(filepath.Join(s.saveDir, someID), []byte(s.at("rw/docs/b.txt")), 0o600))
	s.RemoveUnsaved()
	if notes, err := os.ReadDir(s.saveDir); len(s.tree("rw/docs")) != 1 || len(notes) != 0 {
		t.Error(s.tree("rw/docs"), notes, err)
	}
}

func TestAPartIsNeverALinkToAnotherFile(t *testing.T) {
	for _, link := range []func(string, string) error{os.Link, os.Symlink} {
		s := newSite(t)
		check(t, link(s.at("rw/mcp.json"), s.at("rw/"+partPrefix+someID)))
		check(t, s.openPart(Target{Path: "new"}, "new").Commit(Attributes{}))
		s.wantContent("rw/mcp.json", "KEEP")
		s.wantContent("rw/new", "new")
	}
}

func TestACommitChecksAgain(t *testing.T) {
	s := newSite(t)
	part := s.openPart(Target{Path: "docs/b.txt"}, "new")
	s.put(map[string]string{"rw/docs/b.txt": "came first"})
	if err := part.Commit(Attributes{}); !errors.Is(err, fs.ErrExist) {
		t.Error(err)
	}
	check(t, s.RemovePart("docs/b.txt", someID), s.RemovePart("docs/b.txt", someID))
	if got := fmt.Sprint(s.tree("rw/docs")); got != "map[a.txt:a b.txt:came first]" {
		t.Error(got)
	}

	part = s.openPart(Target{Path: "docs/a.txt", Overwrite: true}, "new")
	check(t, os.Rename(s.at("rw/docs"), s.at("outside/docs")))
	wantError(t, "a moved folder", part.Commit(Attributes{}), "was moved")
	s.wantContent("outside/docs/a.txt", "a")
}

func TestOneOfManyWritersGetsANewName(t *testing.T) {
	s := newSite(t)
	errs := make([]error, 8)
	var writers sync.WaitGroup
	for i := range errs {
		writers.Go(func() { errs[i] = s.write("made/now", fmt.Sprint(i), false) })
	}
	writers.Wait()
	winner := slices.Index(errs, nil)
	for i, err := range errs {
		if i != winner && !errors.Is(err, fs.ErrExist) {
			t.Error(i, err)
		}
	}
	if got := s.tree("rw/made"); len(got) != 1 || got["now"] != fmt.Sprint(winner) {
		t.Error(got)
	}
}

// tarOf gives each file the content "new".
func tarOf(t testing.TB, headers ...tar.Header) []byte {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, header := range headers {
		header.Typeflag, header.Mode = cmp.Or(header.Typeflag, tar.TypeReg), 0o755
		if header.Typeflag == tar.TypeReg {
			header.Size = 3
		}
		check(t, w.WriteHeader(&header))
		_, err := w.Write([]byte("new")[:header.Size])
		check(t, err)
	}
	check(t, w.Close())
	return archive.Bytes()
}

func (s site) unpack(path string, overwrite bool, archive []byte) (Unpacked, error) {
	part, err := s.OpenPart(Target{Path: path, Overwrite: overwrite, Folder: true}, someID)
	if err != nil {
		return Unpacked{}, err
	}
	defer part.Discard()
	return part.Unpack(s.t.Context(), bytes.NewReader(archive))
}

func TestAFolderIsCopiedWithTimesAndModes(t *testing.T) {
	s := newSite(t)
	s.put(map[string]string{"ro/sub/run.sh": "run", "ro/.env": "hidden"})
	modified := time.Unix(1e9, 123456789)
	check(t, os.Mkdir(s.at("ro/empty"), 0o750), os.Chmod(s.at("ro/sub/run.sh"), 0o775|fs.ModeSetuid),
		os.Symlink("r.txt", s.at("ro/link")), syscall.Mkfifo(s.at("ro/pipe"), 0o600))
	timed := []string{"sub/run.sh", "sub", "."}
	for _, path := range timed {
		check(t, os.Chtimes(s.at("ro/"+path), modified, modified))
	}
	source, err := s.Open(s.at("ro"))
	check(t, err)
	defer source.Close()
	var archive bytes.Buffer
	leftOut, err := source.WriteTar(&archive)
	unpacked, unpackErr := s.unpack("new/copy", false, archive.Bytes())
	check(t, err, unpackErr)
	const want = "{0 [{pipe it is neither a regular file nor a folder}] 0} {2 2 7 {0 [" +
		"{.env hidden files and folders are never written} {link it is a link, and links are not copied}] 0}} " +
		"map[copy: copy/empty: copy/r.txt:KEEP copy/sub: copy/sub/run.sh:run]"
	if got := fmt.Sprint(leftOut, unpacked, s.tree("rw/new")); got != want {
		t.Error(got)
	}
	for _, path := range timed {
		if got := s.stat("rw/new/copy/" + path).ModTime(); !got.Equal(modified) {
			t.Error(path, got)
		}
	}
	if s.mode("rw/new/copy/sub/run.sh") != 0o775 || s.mode("rw/new/copy/empty") != s.mode("ro/empty") {
		t.Error("the modes differ")
	}
	if _, err := s.unpack("new/copy", false, archive.Bytes()); !errors.Is(err, fs.ErrExist) {
		t.Error(err)
	}
}

func TestUnpackingIntoAFolderKeepsItsOtherFiles(t *testing.T) {
	s := newSite(t)
	s.put(map[string]string{"rw/docs/sub/old": "old", "rw/docs/sub/both": "old", "rw/docs/dir/x": "old"})
	unpacked, err := s.unpack("docs", true, tarOf(t,
		tar.Header{Name: "./sub/both"}, tar.Header{Name: "./sub/deep/new"}, tar.Header{Name: "./dir"},
		tar.Header{Name: "./a.txt/below"}, tar.Header{Name: "./sub/both"}))
	check(t, err)
	const want = "map[a.txt:a dir: dir/x:old sub: sub/both:new sub/deep: sub/deep/new:new sub/old:old]"
	if got := fmt.Sprint(s.tree("rw/docs")); got != want || unpacked.Files != 2 || len(unpacked.LeftOut.Entries) != 3 {
		t.Error(got, unpacked)
	}
}

func TestABadArchiveLeavesNothing(t *testing.T) {
	s := newSite(t)
	before := s.tree(".")
	good := tarOf(t, tar.Header{Name: "top/a.txt"}, tar.Header{Name: "top/b.txt"})
	var huge bytes.Buffer
	check(t, tar.NewWriter(&huge).WriteHeader(&tar.Header{Name: "top/huge", Size: 1 << 60}))
	for want, archives := range map[string][][]byte{
		"must hold one folder": {
			nil, tarOf(t, tar.Header{Name: "file"}), tarOf(t, tar.Header{Name: "a/a.txt"}, tar.Header{Name: "b/b"}),
		},
		"unexpected EOF": {good[:1024+512+1], good[:1024+100]}, "disk is full": {huge.Bytes()},
		"not a whole tar": {bytes.Repeat([]byte("text"), 500)},
	} {
		for _, archive := range archives {
			for _, target := range []string{"docs", "new"} {
				_, err := s.unpack(target, true, archive)
				wantError(t, target, err, want)
			}
		}
	}
	if after := s.tree("."); !maps.Equal(before, after) {
		t.Errorf("before: %v\nafter: %v", before, after)
	}
}

func BenchmarkUnpackSmallFiles(b *testing.B) {
	folders, err := Open(Options{Write: []string{b.TempDir()}, Private: privateFiles()})
	check(b, err)
	defer folders.Close()
	var headers []tar.Header
	for i := range 10_000 {
		headers = append(headers, tar.Header{Name: fmt.Sprintf("top/%d/%d", i/100, i)})
	}
	archive := tarOf(b, headers...)
	for i := 0; b.Loop(); i++ {
		part, err := folders.OpenPart(Target{Path: fmt.Sprint(i), Folder: true}, someID)
		check(b, err)
		_, err = part.Unpack(b.Context(), bytes.NewReader(archive))
		part.Close()
		check(b, err)
	}
}
