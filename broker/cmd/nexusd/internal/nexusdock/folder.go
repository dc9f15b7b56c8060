package nexusdock

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// maxFile only bounds memory. Each plugin has its own, lower limit.
const maxFile = 2 << 20

// folder is a source. Names within it have slashes, and cannot lead out of it.
type folder struct {
	*os.Root
	report *Report
}

type file struct {
	content  []byte
	modified time.Time
}

// problem is a sentence about a file.
type problem string

func (p problem) Error() string { return string(p) }

func causeOf(err error) string {
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		return fmt.Sprintf("It cannot be read: %v.", failure.Err)
	}
	return err.Error()
}

func (f *folder) remark(name, cause string) Remark {
	path := filepath.Join(f.Name(), name)
	if strings.HasSuffix(name, "/") {
		path += string(filepath.Separator)
	}
	return Remark{path, cause}
}

func (f *folder) leaveOut(name, cause string) {
	f.report.LeftOut = append(f.report.LeftOut, f.remark(name, cause))
}

// within reports whether name, in any letter case, is dir or lies below it.
func within(name, dir string) bool {
	return dir == "." || strings.HasPrefix(strings.ToLower(name)+"/", dir+"/")
}

// walk offers each regular file under dir to take, and reports all that is not taken.
func (f *folder) walk(dir string, take func(name string) bool) {
	// it returns no error of its own
	_ = fs.WalkDir(f.FS(), ".", func(name string, entry fs.DirEntry, err error) error {
		isDir := entry != nil && entry.IsDir()
		switch {
		case !within(name, dir):
			if isDir && !within(dir, strings.ToLower(name)) {
				return fs.SkipDir
			}
		case err != nil:
			f.leaveOut(name, causeOf(err))
		case isDir && knownCause(name) != "":
			f.leaveOut(name+"/", knownCause(name))
			return fs.SkipDir
		case isDir:
		case !entry.Type().IsRegular():
			f.leaveOut(name, "It is a link or a special file.")
		case !take(name):
			f.leaveOut(name, explain(name, "It is not a file that NexusDock reads there."))
		}
		return nil
	})
}

func (f *folder) read(name string) (file, error) {
	opened, err := f.Open(name)
	if err != nil {
		return file{}, err
	}
	defer opened.Close()
	info, err := opened.Stat()
	if err != nil {
		return file{}, err
	}
	content, err := readAll(opened)
	return file{content, info.ModTime()}, err
}

func readAll(r io.Reader) ([]byte, error) {
	content, err := io.ReadAll(io.LimitReader(r, maxFile+1))
	if len(content) > maxFile {
		return nil, problem("It is too large: over 2 MiB.")
	}
	return content, err
}

// text is the content as UTF-8, without a byte order mark.
func (f file) text() ([]byte, error) {
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), f.content)
	if err != nil || !utf8.Valid(text) {
		return nil, problem("It is not UTF-8 text. Save it as UTF-8.")
	}
	return text, nil
}

func (f file) object() (json.RawMessage, error) {
	text, err := f.text()
	if err != nil {
		return nil, err
	}
	if err := json.Unmarshal(text, new(map[string]json.RawMessage)); err != nil {
		if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
			return nil, problem(fmt.Sprintf("Its JSON is damaged at byte %d: %v.", syntax.Offset, syntax))
		}
		return nil, problem("It is not a JSON object.")
	}
	return text, nil
}
