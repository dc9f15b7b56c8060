//go:build unix

package filecopy

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/disk"
)

func TestAColonNamesANodeUnlessItIsADrivesOrFollowsASlash(t *testing.T) {
	for text, want := range map[string][2]string{ // the node on Linux and on Windows
		"nas:a": {"nas", "nas"}, "nas:": {"nas", "nas"}, `pc:C:\a`: {"pc", "pc"}, "a": {}, ":a": {}, "./a:b": {},
		"/a:b": {}, `C:\a`: {"C", ""}, "c:a": {"c", ""}, "1:a": {"1", "1"}, `.\a:b`: {`.\a`, ""},
		`\\?\C:\a`: {`\\?\C`, ""},
	} {
		check.Equal(t, text, [2]string{parseLocation("linux", text).node, parseLocation("windows", text).node}, want)
	}
}

func TestANodesPathFollowsItsOwnSystem(t *testing.T) {
	for _, c := range []struct {
		system, path, name string
		absolute           bool
	}{
		{"linux", "a/b/", "b", false}, {"linux", `a\b`, `a\b`, false}, {"linux", "/a", "a", true},
		{"linux", "~/a", "a", true}, {"linux", "~a", "~a", false}, {"linux", "~", "n", true},
		{"linux", "", "n", false}, {"linux", "a/..", "n", false}, {"linux", "a/.", "", false},
		{"windows", `C:\a\b`, "b", true}, {"windows", `~\a\`, "a", true}, {"windows", `\\host\a`, "a", true},
		{"windows", `a\b`, "b", false}, {"windows", `C:\`, "n", true},
	} {
		l := location{node: "n", path: c.path, system: c.system}
		check.Equal(t, "the name of "+c.path, copyName(l), c.name)
		check.Equal(t, c.path+" is absolute", l.isAbsolute(), c.absolute)
	}
	check.Equal(t, "a local name", copyName(location{path: "/a/b/.."}), "a")
}

func TestATarResumesAtAnyOffset(t *testing.T) {
	dir := t.TempDir()
	must.Do(os.WriteFile(dir+"/a", bytes.Repeat([]byte("0123456789"), bufferSize/4), 0o600))
	must.Do(os.WriteFile(dir+"/b", nil, 0o600))
	tree := must.Get(readTree(t.Context(), dir))
	var whole bytes.Buffer
	must.Do(tree.write(t.Context(), &whole, 0))
	for _, offset := range []int{1, 512, bufferSize, bufferSize + 1, whole.Len() - 1} {
		var rest bytes.Buffer
		must.Do(tree.write(t.Context(), &rest, int64(offset)))
		check.Equal(t, "the rest", bytes.Equal(rest.Bytes(), whole.Bytes()[offset:]), true)
	}
}

func randomArchive(random *rand.Rand, outside string) []byte {
	steps := strings.Fields(". .. .. a b link sub file outside victim")
	steps = append(steps, "", outside)
	var data bytes.Buffer
	compressed := gzip.NewWriter(&data)
	archive := tar.NewWriter(compressed)
	for range 300 {
		header := tar.Header{Name: "top", Linkname: outside, Mode: 0o6777}
		header.Typeflag = []byte{tar.TypeReg, tar.TypeReg, tar.TypeDir, tar.TypeSymlink, tar.TypeLink}[random.IntN(5)]
		for range random.IntN(3) {
			header.Name += "/" + steps[random.IntN(len(steps))]
		}
		header.Name += "/" + steps[random.IntN(len(steps)-2)]
		must.Do(archive.WriteHeader(&header))
	}
	must.Do(archive.Close())
	must.Do(compressed.Close())
	return data.Bytes()
}

func TestNoNameFromANodeLeavesTheTarget(t *testing.T) {
	base := t.TempDir()
	outside := filepath.Join(base, "outside")
	must.Do(os.MkdirAll(base+"/old/sub", 0o700))
	must.Do(os.Mkdir(outside, 0o700))
	must.Do(os.WriteFile(outside+"/victim", []byte("KEEP"), 0o600))
	must.Do(os.Symlink(outside, base+"/old/link"))
	must.Do(os.Symlink(outside+"/victim", base+"/old/sub/file"))
	random := rand.New(rand.NewPCG(5, 5))
	for _, name := range []string{"old", "new", "old", "new"} {
		target := must.Get(findLocalTarget(location{path: base}, name, true))
		part := must.Get(target.openPart(strings.Repeat("0", 64)))
		must.Get(part.file.Write(randomArchive(random, outside)))
		stored := must.Get(part.unpack(t.Context()))
		part.close()
		check.Equal(t, "some are copied and some not", stored.Files > 0 && len(stored.LeftOut.Entries) > 0, true)
	}
	check.Equal(t, "entries", len(must.Get(os.ReadDir(base)))+len(must.Get(os.ReadDir(outside))), 4)
	check.Equal(t, "the file outside", string(must.Get(os.ReadFile(outside+"/victim"))), "KEEP")
	must.Do(filepath.WalkDir(base+"/new", func(path string, entry fs.DirEntry, err error) error {
		check.Equal(t, path, must.Get(entry.Info()).Mode()&^(fs.ModeDir|fs.ModePerm), 0)
		return err
	}))

	for _, name := range []string{"..", "../victim", "/etc/victim"} {
		_, err := findLocalTarget(location{path: base}, name, true)
		check.Contains(t, err.Error(), "not a file name")
	}
	linked := must.Get(findLocalTarget(location{path: base + "/old"}, "link", true))
	check.Contains(t, linked.admits(true).Error(), "not a folder")
}

func openLocalPart(dir, name, digit string) (*localPart, error) {
	return must.Get(findLocalTarget(location{path: dir}, name, true)).openPart(strings.Repeat(digit, 64))
}

func TestTwoCommandsNeverShareAPart(t *testing.T) {
	dir := t.TempDir()
	first := must.Get(openLocalPart(dir, "a", "0"))
	defer first.close()
	must.Get(first.file.WriteString("whole"))
	_, err := openLocalPart(dir, "a", "0")
	check.Contains(t, err.Error(), "another nexusd cp")
	must.Get(openLocalPart(dir, "a", "1")).close()
	must.Do(first.commit(disk.Attributes{}))

	replaced := must.Get(openLocalPart(dir, "a", "0"))
	defer replaced.close()
	must.Do(replaced.dir.Remove(replaced.name))
	must.Do(replaced.dir.WriteFile(replaced.name, []byte("half"), 0o600))
	check.Contains(t, replaced.commit(disk.Attributes{}).Error(), "were removed")
	check.Equal(t, "the copy", string(must.Get(os.ReadFile(dir+"/a"))), "whole")
}

func TestWhatAKilledCommandLeftIsRemoved(t *testing.T) {
	dir := t.TempDir()
	kill := func(name string, age time.Duration) string {
		part := must.Get(openLocalPart(dir, name, "0"))
		defer part.dir.Close()
		must.Do(part.dir.MkdirAll(part.stagingName()+"/half", 0o700))
		must.Do(part.dir.Chtimes(part.name, time.Time{}, time.Now().Add(-age)))
		must.Do(part.file.Close())
		return filepath.Join(dir, part.name)
	}
	recent := kill("recent", 0)
	kill("changed", 0)
	kill("old", partLifetime+time.Hour)
	must.Get(openLocalPart(dir, "changed", "1")).close()
	check.Equal(t, "what is left", strings.Join(must.Get(filepath.Glob(dir+"/*")), " "),
		recent+" "+disk.StagingName(recent))
}
