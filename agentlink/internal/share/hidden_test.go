//go:build unix

package share

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
)

// shareOf opens folders below a home that has hidden files, and links of every kind.
func shareOf(t *testing.T, shares ...string) (folders *Folders, home string) {
	home = filepath.Join(t.TempDir(), ".home")
	for path, content := range map[string]string{
		"notes/a.txt": "a", "notes/a.txt~": "backup", "notes/.git/config": "SECRET",
		".ssh/key": "SECRET", ".env": "SECRET",
		".config/other/key": "SECRET", ".config/app/b.txt": "b", ".config/app/.token": "SECRET",
	} {
		path = filepath.Join(home, path)
		check(t, os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(content), 0o600))
	}
	for link, target := range map[string]string{
		"plain": "notes/a.txt", "notes/up": "..", "to-file": ".env", "to-folder": ".ssh",
		"absolute": home + "/.ssh/key",
		"chain":    "to-file", "dangling": ".none", ".hidden-link": "notes", ".ssh/back": "../notes",
		"through-link": ".ssh/back/a.txt", "through-folder": ".ssh/../notes/a.txt", "to-app": ".config/app",
		".config/app/out": "../other/key",
	} {
		check(t, os.Symlink(target, filepath.Join(home, link)))
	}
	for i := range shares {
		shares[i] = filepath.Join(home, shares[i])
	}
	folders, err := Open(Options{Read: shares, Private: privateFiles()})
	check(t, err)
	t.Cleanup(folders.Close)
	return folders, home
}

func TestWhatIsHiddenIsRefusedAlikeWhetherItExistsOrNot(t *testing.T) {
	folders, home := shareOf(t, ".")
	for _, path := range strings.Fields(`.env .none .ssh .ssh/key .ssh/none .env/x notes/.git/config notes/../.env
		notes/up/.env to-file to-folder to-folder/key to-folder/none to-folder/back/a.txt absolute chain dangling
		.hidden-link/a.txt through-link through-folder to-app/b.txt`) {
		want := "cannot open " + filepath.Join(home, path) + ": " + hiddenRule
		if got := read(folders, path); got != want {
			t.Errorf("%s: %s", path, got)
		}
	}
	for path, want := range map[string]string{
		"plain": "content a", "notes/up/notes/a.txt": "content a", "notes/a.txt~": "content backup",
	} {
		if got := read(folders, path); got != want {
			t.Errorf("%s: %s", path, got)
		}
	}
	// An attribute shows only on a file that exists, so a missing one gets the same answer.
	if got := read(folders, "none"); !strings.HasSuffix(got, errHiddenOrMissing.Error()) {
		t.Error(got)
	}
}

func TestAHiddenFolderCanBeSharedBesideItsParent(t *testing.T) {
	for _, shares := range [][]string{{".", ".config/app", ".hidden-link"}, {".hidden-link", ".config/app", "."}} {
		folders, home := shareOf(t, shares...)
		for path, want := range map[string]string{
			".config/app/b.txt": "content b", "to-app/b.txt": "content b", ".hidden-link/a.txt": "content a",
			".config": hiddenRule, ".config/other/key": hiddenRule,
			".config/app/.token": hiddenRule, ".config/app/out": hiddenRule,
		} {
			if got := read(folders, filepath.Join(home, path)); !strings.HasSuffix(got, want) {
				t.Errorf("%s: %s", path, got)
			}
		}
	}
}

// archiveOf returns the names and contents in a folder's archive.
func archiveOf(folders *Folders, path string) (entries []string, hidden int, err error) {
	item, err := folders.Open(path)
	if err != nil {
		return nil, 0, err
	}
	defer item.Close()
	var snapshot bytes.Buffer
	leftOut, err := item.WriteSnapshot(&snapshot)
	unpacked, unpackErr := gzip.NewReader(&snapshot)
	if unpackErr != nil {
		return nil, 0, unpackErr
	}
	archive := tar.NewReader(unpacked)
	for header, end := archive.Next(); end == nil; header, end = archive.Next() {
		content, _ := io.ReadAll(archive) // the caller checks it
		entries = append(entries, header.Name+string(content))
	}
	return entries, leftOut.Hidden, err
}

func TestListingsAndArchivesLeaveOutWhatIsHidden(t *testing.T) {
	folders, _ := shareOf(t, ".")
	home, err := folders.Open("")
	check(t, err)
	defer home.Close()
	var pages []string
	for listing := (Listing{Truncated: true}); listing.Truncated; pages = append(pages, listing.Entries[0].Name) {
		listing, err = home.List(listing.NextOffset, 1)
		check(t, err)
	}
	if fmt.Sprint(pages) != "[notes plain]" {
		t.Error(pages)
	}
	entries, hidden, err := archiveOf(folders, "")
	check(t, err)
	const want = "[.home/ .home/notes/ .home/notes/a.txta .home/notes/a.txt~backup .home/notes/up .home/plain]"
	if fmt.Sprint(entries) != want || hidden != 13 {
		t.Error(entries, hidden)
	}
}

func TestNoPathReachesAHiddenFile(t *testing.T) {
	folders, _ := shareOf(t, ".", ".config/app")
	steps := strings.Fields(`. .. .home notes up .git config .ssh key .env
		to-folder to-app out other .config app back chain`)
	random := rand.New(rand.NewPCG(1, 1))
	for range 5000 {
		path := make([]string, 1+random.IntN(4))
		for i := range path {
			path[i] = steps[random.IntN(len(steps))]
		}
		if got := read(folders, strings.Join(path, "/")); strings.Contains(got, "SECRET") {
			t.Fatalf("%s gave %s", strings.Join(path, "/"), got)
		}
	}
}

func TestAFolderThatTurnsIntoALinkGivesNothingAway(t *testing.T) {
	folders, home := shareOf(t, ".")
	at := func(name string) string { return filepath.Join(home, name) }
	check(t, os.Mkdir(at("folder"), 0o700), os.WriteFile(at("folder/key"), nil, 0o600),
		syscall.Mkfifo(at("pipe"), 0o600))
	var swapping sync.WaitGroup
	t.Cleanup(swapping.Wait)
	swapping.Go(func() {
		for t.Context().Err() == nil {
			for _, name := range []string{"folder", "to-folder", "folder", "pipe"} {
				_, _ = os.Rename(at(name), at("changing")), os.Rename(at("changing"), at(name))
			}
		}
	})
	for i := range 4000 {
		got := read(folders, "changing/key")
		if i%40 == 0 {
			entries, _, _ := archiveOf(folders, "") // it may fail, but not leak
			got += fmt.Sprint(entries)
		}
		if strings.Contains(got, "SECRET") {
			t.Fatal(got)
		}
	}
}

// No file system of the tests has short names, so this gives the file that one would open.
func TestAShortNameCountsAsItsFilesOwnName(t *testing.T) {
	folders, home := shareOf(t, ".")
	folder, err := folders.Open("")
	check(t, err)
	defer folder.Close()
	for alias, name := range map[string]string{"SSH~1": ".ssh", "\u200c.ssh": ".ssh", "NOTES~1": "notes"} {
		info, err := os.Lstat(filepath.Join(home, name))
		check(t, err)
		if !mayBeAlias(alias) || folder.listsVisibly(alias, info) != (name == "notes") {
			t.Errorf("%q for %s", alias, name)
		}
	}
}
