//go:build unix

package sdk_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"
	"time"
	"unicode/utf8"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

func noErrors(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func treeOf(t *testing.T, files map[string]string) string {
	dir := t.TempDir()
	for name, content := range files {
		path := filepath.Join(dir, name)
		noErrors(t, os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(content), 0o700))
	}
	return dir
}

// contentsOf has what each regular file below dir holds, and the name of each folder.
func contentsOf(t *testing.T, dir string) map[string]string {
	files := map[string]string{}
	noErrors(t, fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		var content []byte
		if err == nil && entry.Type().IsRegular() {
			content, err = os.ReadFile(filepath.Join(dir, name))
		}
		files[name] = string(content)
		return err
	}))
	return files
}

type copyArgs struct {
	From sdk.InputDir  `arg:"SOURCE_DIR"`
	To   sdk.OutputDir `arg:"TARGET_DIR"`
}

func TestFoldersAreReadAndWritten(t *testing.T) {
	files := map[string]string{"a.md": "a", "empty": "", "sub/文/large": strings.Repeat("0123456789", 60_000)}
	for i := range 1001 {
		files[fmt.Sprint("many/", i)] = ""
	}
	from, to := treeOf(t, files), treeOf(t, map[string]string{"a.md": "longer, and a program"})
	then := time.Unix(1e9, 0)
	host := withCommand(t, func(_ context.Context, term *sdk.Terminal, in copyArgs) error {
		from, errFrom := term.OpenDir(in.From)
		to, errTo := term.CreateDir(in.To)
		if err := errors.Join(errFrom, errTo); err != nil {
			return err
		}
		return fs.WalkDir(from, ".", func(name string, entry fs.DirEntry, err error) error {
			if err != nil || entry.IsDir() {
				return err
			}
			content, err := fs.ReadFile(from, name)
			return errors.Join(err, to.WriteFile(name, content, then))
		})
	})
	wantOutput(t, host.Run("do", from, to), sdktest.Output{})
	info, err := os.Stat(filepath.Join(to, "a.md"))
	if err != nil || !info.ModTime().Equal(then) || info.Mode() != 0o600 {
		t.Errorf("a.md is %v, %v", info, err)
	}
	if !maps.Equal(contentsOf(t, to), contentsOf(t, from)) {
		t.Error("the copy differs")
	}
	sdktest.Contains(t, host.Run("do", from, from).Stderr, "two different purposes")
	sdktest.Contains(t, host.Run("do", "", to).Stderr, "cannot be empty")
	sdktest.Contains(t, host.Run("do", from+"/none", to).Stderr, "no such file")
}

func TestAFolderIsAFileSystem(t *testing.T) {
	host := withCommand(t, func(_ context.Context, term *sdk.Terminal, in copyArgs) error {
		dir, err := term.OpenDir(in.From)
		if err != nil {
			return err
		}
		if _, err := dir.Open("none"); !errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("a missing file: %w", err)
		}
		return fstest.TestFS(dir, "a", ".b/c")
	})
	wantOutput(t, host.Run("do", treeOf(t, map[string]string{"a": "1", ".b/c": "22"}), "unused"), sdktest.Output{})
}

func TestNoNameLeadsOutOfAFolderOrToAHiddenFile(t *testing.T) {
	top := treeOf(t, map[string]string{"outside/key": "secret", "in/.git/config": "config", "in/sub/a": "a"})
	in := filepath.Join(top, "in")
	noErrors(t, os.Symlink("../outside", in+"/out"), os.Symlink(top+"/outside/key", in+"/key"),
		os.Symlink("../outside/new", in+"/dangling"), os.Symlink(".git", in+"/git"),
		os.Symlink(".git/config", in+"/config"), syscall.Mkfifo(in+"/pipe", 0o600))
	before := contentsOf(t, top)
	names := []string{top + "/outside/key", "../outside/key", "out/key", "git/config", "sub/../../outside/key"}
	parts := []string{
		"..", ".", "", "outside", "key", "out", "dangling", "git", ".git", "config", "pipe", "sub", ".bashrc", "a\x1b",
		`..\a`, "\xff",
	}
	random := rand.New(rand.NewPCG(1, 2))
	for i := range 500 {
		name := parts[i%len(parts)]
		for range min(i/len(parts), random.IntN(3)) {
			name += "/" + parts[random.IntN(len(parts))]
		}
		names = append(names, name)
	}
	type input struct {
		Dir sdk.OutputDir `arg:"DIR"`
	}
	host := withCommand(t, func(_ context.Context, term *sdk.Terminal, in input) error {
		dir, err := term.CreateDir(in.Dir)
		if err != nil {
			return err
		}
		for _, name := range names {
			content, _ := fs.ReadFile(dir, name)
			term.Printf("%s", content)
			if _, err := dir.ReadDir(name); err == nil && (name == "out" || name == "..") {
				return fmt.Errorf("%s was listed", name)
			}
			// Most are refused, and the test looks at what came of the others.
			_ = dir.WriteFile(name, []byte("written"), time.Time{})
			_ = dir.MkdirAll(name + "/sub")
		}
		return nil
	})
	got := host.Run("do", in)
	sdktest.Contains(t, fmt.Sprint(got.Status, got.Stdout), "0", "config", "written")
	sdktest.Lacks(t, got.Stdout+got.Stderr, "secret", "nexusd:")
	for name, content := range contentsOf(t, top) {
		old, existed := before[name]
		allowed := strings.HasPrefix(name, "in/") && !strings.Contains(name, "/.") &&
			!strings.ContainsAny(name, "\x1b\\") && utf8.ValidString(name)
		if (!existed || old != content) && !allowed {
			t.Errorf("%q was written", name)
		}
	}
}

func TestACommandReachesOnlyWhatWasNamedForThatUse(t *testing.T) {
	type input struct {
		Text string         `arg:"TEXT"`
		File sdk.InputFile  `arg:"FILE"`
		Dir  sdk.InputDir   `arg:"DIR"`
		Out  sdk.OutputFile `arg:"OUT_FILE"`
	}
	top := treeOf(t, map[string]string{"text": "secret", "file": "file", "dir/a": "a", "old": "secret"})
	noErrors(t, os.Symlink("target", top+"/link"))
	before := contentsOf(t, top)
	host := withCommand(t, func(_ context.Context, term *sdk.Terminal, in input) error {
		for _, path := range []string{in.Text, string(in.File), string(in.Dir), string(in.Out), top + "/dir/a", top} {
			if file, err := term.Open(sdk.InputFile(path)); err == nil {
				_, _ = io.Copy(term, file)
			}
			if dir, err := term.CreateDir(sdk.OutputDir(path)); err == nil {
				_ = dir.WriteFile("a", []byte("written"), time.Time{})
				_ = dir.MkdirAll("new")
			}
			if path != string(in.Out) {
				_, _ = term.Create(sdk.OutputFile(path), func(w io.Writer) error {
					_, err := io.WriteString(w, "written")
					return err
				})
			}
		}
		return nil
	})
	for _, out := range []string{"old", "link", "new"} {
		wantOutput(t, host.Run("do", top+"/text", top+"/file", top+"/dir", top+"/"+out), sdktest.Output{Stdout: "file"})
		if after := contentsOf(t, top); !maps.Equal(after, before) {
			t.Errorf("with %s, the files are now %q", out, after)
		}
	}
}

func TestAnOutputFileIsWholeOrAbsent(t *testing.T) {
	type input struct {
		File sdk.OutputFile `arg:"FILE"`
		Fail bool           `flag:"fail"`
	}
	host := withCommand(t, func(_ context.Context, term *sdk.Terminal, in input) error {
		size, err := term.Create(in.File, func(w io.Writer) error {
			if _, err := w.Write(make([]byte, 1<<20)); err != nil || !in.Fail {
				return err
			}
			return errors.New("cut short")
		})
		term.Println(size, errors.Is(err, fs.ErrExist))
		return err
	})
	path := filepath.Join(t.TempDir(), "out")
	wantOutput(t, host.Run("do", path, "--fail"),
		sdktest.Output{Stdout: "0 false\n", Stderr: "nexusd: cut short\n", Status: 1})
	wantOutput(t, host.Run("do", path), sdktest.Output{Stdout: "1048576 false\n"})
	sdktest.Contains(t, host.Run("do", path).Stdout, "0 true")
	if info, err := os.Stat(path); err != nil || info.Size() != 1<<20 || info.Mode() != 0o600 {
		t.Errorf("got %v, %v", info, err)
	}
}

func TestEachOfManyFilesGetsItsOwnContentOrError(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	var files []sdk.DirFile
	var names []string
	for i := range 1200 {
		size := random.IntN(100)
		if random.IntN(40) == 0 {
			size = []int{256<<10 - 1, 256 << 10, 256<<10 + 1, 600 << 10}[random.IntN(4)]
		}
		name := fmt.Sprint([]string{"", "a/", "a/b/", ".hidden", "file/"}[random.IntN(5)], i)
		files = append(files, sdk.DirFile{Name: name, Data: []byte(strings.Repeat(name, size)[:size])})
		names = append(names, name)
	}
	isBad := func(name string) bool { return name[0] == '.' || name[0] == 'f' }
	host := withCommand(t, func(_ context.Context, term *sdk.Terminal, in copyArgs) error {
		dir, err := term.CreateDir(in.To)
		if err != nil {
			return err
		}
		for i, err := range dir.WriteFiles(files) {
			if failed, ok := errors.AsType[*fs.PathError](err); ok && failed.Path != names[i] ||
				isBad(names[i]) != (err != nil) {
				term.Println("writing", names[i], err)
			}
		}
		dir.ReadAhead(names)
		for i, file := range files {
			if random.IntN(10) == 0 { // skip it, and read out of turn
				file = files[random.IntN(i+1)]
			}
			content, err := fs.ReadFile(dir, file.Name)
			if isBad(file.Name) != (err != nil) || err == nil && string(content) != string(file.Data) {
				term.Println("reading", file.Name, len(content), err)
			}
		}
		return nil
	})
	wantOutput(t, host.Run("do", "unused", treeOf(t, map[string]string{"file": ""})), sdktest.Output{})
}

func TestReadingAheadIsBoundedAndSeesTheCommandsWrites(t *testing.T) {
	large := strings.Repeat("x", 256<<10-1)
	top := treeOf(t, map[string]string{"a": "1", "b": "22", "c": large, "d": large, "e": large, "f": large, "g": "7"})
	host := withCommand(t, func(_ context.Context, term *sdk.Terminal, in copyArgs) error {
		dir, err := term.CreateDir(in.To)
		if err != nil {
			return err
		}
		read := func(name string) {
			content, err := fs.ReadFile(dir, name)
			term.Println(name, len(content), errors.Is(err, fs.ErrNotExist))
		}
		dir.ReadAhead(strings.Fields("a b c d e f g"))
		read("a")
		err = errors.Join(os.Remove(top+"/b"), os.Remove(top+"/f"))
		read("b") // it came with a
		read("f") // it did not fit
		err = errors.Join(err, dir.WriteFile("g", []byte("new"), time.Time{}))
		read("g")
		return err
	})
	wantOutput(t, host.Run("do", "unused", top), sdktest.Output{Stdout: "a 1 false\nb 2 false\nf 0 true\ng 3 false\n"})
}
