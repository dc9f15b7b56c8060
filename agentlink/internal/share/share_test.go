//go:build unix

package share

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

func check(t testing.TB, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// newHome shares a home folder that holds agentlink's state and every kind of link.
func newHome(t *testing.T) (folders *Folders, base string) {
	base = t.TempDir()
	at := func(path string) string { return filepath.Join(base, path) }
	for path, content := range map[string]string{
		"home/notes/a.txt": "a", "home/.config/state/identity.json": "SECRET",
		"home/.config/state/published/x": "SECRET", "second/b.txt": "b", "outside/c.txt": "SECRET",
		"homely/d.txt": "SECRET",
	} {
		check(t, os.MkdirAll(filepath.Dir(at(path)), 0o700), os.WriteFile(at(path), []byte(content), 0o600))
	}
	identity := at("home/.config/state/identity.json")
	check(t,
		os.Symlink("notes/a.txt", at("home/relative")), os.Symlink(at("second/b.txt"), at("home/absolute")),
		os.Symlink("../outside", at("home/out")), os.Symlink(".config/state", at("home/alias")),
		os.Symlink("loop", at("home/loop")), os.Link(identity, at("home/hard")), syscall.Mkfifo(at("home/pipe"), 0o600),
	)
	folders, err := Open(Options{
		Read: []string{at("home"), at("second")}, Private: privateFiles(filepath.Dir(identity), identity), Hidden: true,
	})
	check(t, err)
	t.Cleanup(folders.Close)
	return folders, base
}

func read(folders *Folders, path string) string {
	item, err := folders.Open(path)
	if err != nil {
		return err.Error()
	}
	defer item.Close()
	text, err := item.ReadText(0, 100)
	if err != nil {
		return err.Error()
	}
	return "content " + text.Content
}

func TestPathsAreConfined(t *testing.T) {
	folders, base := newHome(t)
	for path, want := range map[string]string{
		"notes/a.txt": "content a", "relative": "content a", "notes/../notes/a.txt": "content a",
		base + "/second/b.txt": "content b", "../second/b.txt": "content b", "absolute": "content b",

		"../outside/c.txt": "outside the shared", "../outside/none": "outside the shared",
		base + "/homely/d.txt": "outside the shared", "out/c.txt": "outside the shared",
		"out/none": "outside the shared", "/": "outside the shared",

		".config/state/identity.json": "private", ".config/state/published/x": "private", ".config/state": "private",
		".config/state/none": "private", "alias/published/x": "private", "hard": "private",

		"pipe": "neither a regular file", "loop": "too many", "none": "no such file", "notes": "is a folder",
		"a\x00b": "invalid",
	} {
		if got := read(folders, path); !strings.Contains(got, want) {
			t.Errorf("%q: got %q, want %q", path, got, want)
		}
	}
}

func TestNoPathReachesASecret(t *testing.T) {
	folders, _ := newHome(t)
	steps := strings.Fields(". .. .. home .config state identity.json published x alias out c.txt outside hard notes")
	random := rand.New(rand.NewPCG(1, 1))
	for range 5000 {
		path := make([]string, 1+random.IntN(5))
		for i := range path {
			path[i] = steps[random.IntN(len(steps))]
		}
		if got := read(folders, strings.Join(path, "/")); strings.Contains(got, "SECRET") {
			t.Fatalf("%s gave %s", strings.Join(path, "/"), got)
		}
	}
}

func TestSharingEverythingStillHidesThisProcess(t *testing.T) {
	folders, err := Open(Options{Read: []string{"/"}, Private: privateFiles(), Hidden: true})
	check(t, err)
	defer folders.Close()
	if got := read(folders, "/proc/self/environ"); !strings.HasPrefix(got, "cannot open") {
		t.Fatal(got)
	}
}

func TestListingsAndArchivesLeaveOutWhatIsPrivate(t *testing.T) {
	folders, _ := newHome(t)
	open := func() *Item {
		item, err := folders.Open("")
		check(t, err)
		t.Cleanup(item.Close)
		return item
	}
	var listed []string
	for listing := (Listing{Truncated: true}); listing.Truncated; {
		var err error
		listing, err = open().List(listing.NextOffset, 2)
		check(t, err)
		for _, entry := range listing.Entries {
			listed = append(listed, entry.Name+":"+entry.Type)
		}
	}
	const wantListed = "[.config:directory absolute:symlink alias:symlink loop:symlink notes:directory " +
		"out:symlink pipe:other relative:symlink]"
	if got := fmt.Sprint(listed); got != wantListed {
		t.Error(got)
	}

	var snapshot bytes.Buffer
	home := open()
	_, err := home.WriteSnapshot(&snapshot)
	check(t, err)
	unpacked, err := gzip.NewReader(&snapshot)
	check(t, err)
	archived := []string{home.SnapshotName()}
	for archive := tar.NewReader(unpacked); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			break
		}
		content, readErr := io.ReadAll(archive)
		check(t, err, readErr)
		archived = append(archived, header.Name+string(content))
	}
	const wantArchived = "[home.tar.gz home/ home/.config/ home/absolute home/alias home/loop home/notes/ " +
		"home/notes/a.txta home/out home/relative]"
	if got := fmt.Sprint(archived); got != wantArchived {
		t.Error(got)
	}
}

func TestTextIsPagedOnWholeCharacters(t *testing.T) {
	folders, base := newHome(t)
	const content = "\ufeffaé漢😀\r\nb😀😀é"
	check(t, os.WriteFile(base+"/home/text", []byte(content), 0o600),
		os.WriteFile(base+"/home/binary", []byte("a\xff"), 0o600))
	item, err := folders.Open("text")
	check(t, err)
	defer item.Close()
	for limit := 1; limit <= len(content)+1; limit++ {
		var joined string
		for text := (Text{Truncated: true}); text.Truncated; joined += text.Content {
			text, err = item.ReadText(text.NextOffset, limit)
			check(t, err)
		}
		if joined != content {
			t.Fatalf("in pages of %d: %q", limit, joined)
		}
	}
	if got := read(folders, "binary"); !strings.Contains(got, "use file_publish") {
		t.Error(got)
	}
}

func privateFiles(paths ...string) func() []string { return func() []string { return paths } }
