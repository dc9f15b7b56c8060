package nexusdock

import (
	"cmp"
	"encoding/json"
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

// NexusDock's paths, in lower case.
const (
	recordsDir   = "recall/managed/lifecycle"
	privateDir   = "private-notes"
	plainDir     = privateDir + "/notes"
	encryptedDir = privateDir + "/encrypted"
	identityName = privateDir + "/.keys/private-notes-age-identity.txt"

	workflowDir  = "workflow-templates"
	publishedDir = workflowDir + "/published"
	intentName   = workflowDir + "/.publish-intent.json"
)

const (
	rebuilt   = "It is a search index, which is built again here."
	generated = "NexusDock generates it, and it is no note."
	journal   = "It belongs to nexus.db."
)

// knownCauses are for what stays behind by design.
var knownCauses = map[string]string{ //nolint:gosec // the names of files, and advice
	".git":    "Git history does not come over: each document starts at its present text.",
	".recall": rebuilt,

	privateDir + "/.gitignore": generated,
	privateDir + "/readme.md":  generated,
	privateDir + "/rules.md":   generated,
	privateDir + "/.keys/recipients.txt": "Notes are encrypted to this broker's key. " +
		"An export takes other keys with --recipient.",

	workflowDir + "/drafts": "Drafts do not come over. " +
		"Publish those that you want with workflow_template_manage.",
	workflowDir + "/vector-index.json": rebuilt,

	"nexus.db": "Settings, the account, tokens, clients' sign-ins and devices do not come over. " +
		`Use "nexusd plugin config", "nexusd admin init", "nexusd token create" and "nexusd pair".`,
	"nexus.db-wal": journal, "nexus.db-shm": journal, "nexus.db-journal": journal,
	"secrets/mcp-access-token":        `Tokens do not come over. Give each client its own, with "nexusd token create".`,
	"secrets/runtime-ai-settings.key": "It opens the API keys in nexus.db, which do not come over. Enter them again.",
}

func knownCause(name string) string {
	return knownCauses[strings.ToLower(strings.TrimSuffix(name, "/"))]
}

func explain(name, otherwise string) string { return cmp.Or(knownCause(name), otherwise) }

func isNoDocument(name string) bool { return within(name, recordsDir) || within(name, privateDir) }

// isJSONIn passes over the files that macOS adds to a copy.
func isJSONIn(dir, name string) bool {
	name = strings.ToLower(name)
	return path.Dir(name) == dir && path.Ext(name) == ".json" && !strings.HasPrefix(path.Base(name), "._")
}

// open refuses a folder that has visible entries, but none of markers.
func open(flag, dir string, report *Report, markers ...string) (*folder, error) {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", flag, err)
	}
	entries, err := fs.ReadDir(root.FS(), ".")
	entries = slices.DeleteFunc(entries, func(e fs.DirEntry) bool { return e.Name()[0] == '.' })
	isMarker := func(e fs.DirEntry) bool { return slices.Contains(markers, strings.ToLower(e.Name())) }
	if err == nil && len(entries) > 0 && !slices.ContainsFunc(entries, isMarker) {
		err = fmt.Errorf("%s is not that folder of NexusDock's, since it has none of %s", dir,
			strings.Join(markers, ", "))
	}
	if err != nil {
		defer root.Close()
		return nil, fmt.Errorf("%s: %w", flag, err)
	}
	return &folder{root, report}, nil
}

func openDataDir(dir string, report *Report) (*folder, error) {
	return open("--nexus-data", dir, report, "nexus.db", workflowDir, "secrets")
}

func openRecallDir(dir string, report *Report) (*folder, error) {
	// NexusDock's folder is named recall and holds another, so its parent is easily taken for it.
	inner := filepath.Join(dir, "recall")
	for _, marker := range []string{"recall/docs", "recall/managed", privateDir} {
		_, err := os.Stat(filepath.Join(inner, marker))
		if err == nil && !exists(inner, "docs") && !exists(inner, "managed") {
			return nil, fmt.Errorf("--recall-dir: NexusDock's folder seems to be %s; name that one", inner)
		}
	}
	return open("--recall-dir", dir, report, "profile.md", "recall", privateDir)
}

func exists(dir, name string) bool {
	_, err := os.Lstat(filepath.Join(dir, name))
	return err == nil
}
