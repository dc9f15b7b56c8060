package recall

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

func (m memory) do(ctx context.Context, path string, body, answer any) error {
	encoded, _ := json.Marshal(body)
	request, _ := http.NewRequestWithContext(ctx, http.MethodPost, m.URL+path, bytes.NewReader(encoded))
	request.Header.Set("Authorization", "Bearer "+sdktest.OwnerToken)
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	equal(m.t, path, response.StatusCode, http.StatusOK)
	return json.NewDecoder(response.Body).Decode(answer)
}

// commandFolder is a folder that the commands import and export.
type commandFolder struct {
	host *sdktest.Host
	dir  string
}

func (m memory) folder(dir string) commandFolder { return commandFolder{m.Host, dir} }

func (f commandFolder) run(ctx context.Context, args ...string) (report Report, err error) {
	out := f.host.RunContext(ctx, strings.NewReader(""), append([]string{"recall", "--json"}, args...)...)
	if out.Stderr != "" {
		return report, errors.New(out.Stderr)
	}
	err = json.Unmarshal([]byte(out.Stdout), &report)
	return report, err
}

func (f commandFolder) Import(ctx context.Context, into string, overwrite bool) (Report, error) {
	return f.run(ctx, "import", f.dir, "--into", into, fmt.Sprint("--overwrite=", overwrite))
}

func (f commandFolder) Export(ctx context.Context, overwrite bool) (Report, error) {
	return f.run(ctx, "export", f.dir, fmt.Sprint("--overwrite=", overwrite))
}

func folderOf(t *testing.T, files map[string]string) string {
	dir := t.TempDir()
	for name, content := range files {
		path := filepath.Join(dir, name)
		equal(t, "mkdir", os.MkdirAll(filepath.Dir(path), 0o700), nil)
		equal(t, "write", os.WriteFile(path, []byte(content), 0o600), nil)
	}
	return dir
}

func filesIn(t *testing.T, dir string) map[string]string {
	files := map[string]string{}
	equal(t, "walk", fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			content, err := os.ReadFile(filepath.Join(dir, name))
			files[name] = string(content)
			return err
		}
		return err
	}), nil)
	return files
}

func (m memory) importFiles(files map[string]string) Report {
	m.t.Helper()
	report, err := m.folder(folderOf(m.t, files)).Import(m.t.Context(), "", false)
	equal(m.t, "import", err, nil)
	return report
}

func TestFilesAsPeopleSaveThemReadLikeCleanOnesAndLeaveAsTheyCame(t *testing.T) {
	const clean = "---\nstatus: deprecated\ntags: a, b\n---\n\n# Title\n\nSome 文字.\n"
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	files := map[string]string{"profile.md": "me", "recall/empty.md": ""}
	forms := map[string]string{
		"clean.md": clean, "bom.md": "\ufeff" + clean, "CRLF.MD": strings.ReplaceAll(clean, "\n", "\r\n"),
		"cr.txt":                      strings.ReplaceAll(clean, "\n", "\r"),
		"Мои заметки/utf 16.markdown": utf16, "list.md": strings.Replace(clean, " a, b", "\n- a\n- 'b' # why", 1),
		"flow.md":  strings.Replace(clean, "a, b", `[a, "b"]`, 1),
		"case.md":  strings.Replace(clean, "status", "Status", 1),
		"blank.md": "\n" + strings.ReplaceAll(clean, "---\n", "--- \n\n"),
	}
	for name, content := range forms {
		files["recall/"+name] = content
	}
	for i := range 600 {
		files[fmt.Sprintf("recall/many/%d.md", i)] = strings.Repeat("x ", i*10)
	}
	m := newMemory(t)
	equal(t, "report", m.importFiles(files), Report{Created: len(files)})
	for name := range forms {
		out := m.call("recall_read", args{"path": "recall/" + name})
		equal(t, name, out.text("recall.body")+out.text("recall.frontmatter")+out.text("recall.title"),
			"# Title\n\nSome 文字.\nmap[status:deprecated tags:a, b]Title")
	}
	equal(t, "all are found", len(m.call("recall_search", args{"query": "文字"}).each("results", "path")), len(forms))
	equal(t, "again", m.importFiles(files), Report{Unchanged: len(files)})

	dir := filepath.Join(t.TempDir(), "out")
	report, err := m.folder(dir).Export(t.Context(), false)
	equal(t, "export", fmt.Sprint(report, err), fmt.Sprint(Report{Created: len(files)}, nil))
	equal(t, "the same bytes", filesIn(t, dir), files)

	m.write("patch", "recall/CRLF.MD", "old", "Title\n\nSome", "new", "Other")
	report, _ = m.folder(dir).Export(t.Context(), false)
	equal(t, "a file that differs stays",
		fmt.Sprint(len(report.LeftOut), filesIn(t, dir)["recall/CRLF.MD"] == forms["CRLF.MD"]), "1 true")
	report, _ = m.folder(dir).Export(t.Context(), true)
	equal(t, "unless asked", report.Updated, 1)
}

func TestAnExportNamesEachFileThatItCouldNotWrite(t *testing.T) {
	files := map[string]string{}
	for _, name := range strings.Fields("A a b blocked/c differs link/d same z") {
		files["recall/"+name+".md"] = name
	}
	m := newMemory(t)
	m.importFiles(files)
	dir := folderOf(t, map[string]string{
		"recall/A.md": "a", "recall/blocked": "a file", "recall/differs.md": "differs, and goes on",
		"recall/same.md": "same", "real/other.md": "",
	})
	// Where letter case matters, a hard link makes two names one file.
	if err := os.Link(dir+"/recall/A.md", dir+"/recall/a.md"); !errors.Is(err, fs.ErrExist) {
		equal(t, "link", err, nil)
	}
	equal(t, "symlink", os.Symlink("../real", dir+"/recall/link"), nil)
	out := m.Run("recall", "export", dir, "--overwrite")
	sdktest.Contains(t, out.Stdout, "recall/a.md: A different file", "recall/blocked/c.md: It failed to open",
		"recall/link/d.md: It was refused", "2 new, 2 updated, 1 unchanged, 3 left out")
	equal(t, "status", out.Status, 1)
	for _, name := range []string{"recall/A.md", "recall/b.md", "recall/differs.md", "recall/z.md"} {
		content, _ := os.ReadFile(filepath.Join(dir, name))
		equal(t, name, string(content), files[name])
	}
}

func TestWhatAnImportLeavesOutIsNamed(t *testing.T) {
	dir := folderOf(t, map[string]string{
		"profile.md": "someone's", ".obsidian/app.json": "{}", "photo.png": "x", "big.md": strings.Repeat("x", 1<<20+1),
		"latin.md": "caf\xe9",
		"key.md":   "ghp_" + strings.Repeat("a1", 18), "private-notes/notes/a.md": "x", "e\u0301.md": "one",
		"é.md": "two", `a\b.md`: "x",
	})
	equal(t, "link", os.Symlink("profile.md", filepath.Join(dir, "link.md")), nil)
	then := time.Date(2020, 1, 2, 3, 4, 5, 0, time.UTC)
	equal(t, "time", os.Chtimes(filepath.Join(dir, "profile.md"), then, then), nil)
	m := newMemory(t)
	report, err := m.folder(dir).Import(t.Context(), "vault/", false)
	equal(t, "report", fmt.Sprint(report.Created, len(report.LeftOut), err), "3 8 <nil>")
	contains(t, fmt.Sprint(report.LeftOut), "{.obsidian/ It is hidden",
		"{big.md It would have 1048577 bytes", "{latin.md It is not UTF-8",
		"{key.md The document would hold what looks like a GitHub token",
		"{private-notes/ It holds private", "another spelling", "{link.md It is a link", "backslash")
	equal(t, "its time", m.call("recall_read", args{"path": "recall/vault/profile.md"}).text("recall.modified"),
		"2020-01-02T03:04:05Z")
	equal(t, "a vault with a folder named recall",
		m.importFiles(map[string]string{"profile.md": "x", "a.md": "x", "recall/n.md": "x"}).Into, "recall/docs")
	m.refused("recall_read", args{"path": "profile.md"}, sdk.NotFound)
}

func TestAPurgeErasesHistoryAndKeepsTheLatest(t *testing.T) {
	m := newMemory(t)
	m.put("recall/a/kept.md", "oops", "recall/a/kept.md", "fine", "recall/a/gone.md", "oops", "recall/b.md", "one",
		"recall/b.md", "two")
	m.write("delete", "recall/a/gone.md")
	var purged Purged
	equal(t, "purge", m.do(t.Context(), PurgePath, PurgeRequest{"recall/a"}, &purged), nil)
	equal(t, "erased", purged.Revisions, 3)
	m.refused("recall_read", args{"path": "recall/a/kept.md", "revision": 1}, sdk.NotFound)
	m.refused("recall_read", args{"path": "recall/a/gone.md", "revision": 1}, sdk.NotFound)
	m.refused("recall_write", edit("undelete", "recall/a"), sdk.NotFound)
	equal(t, "the latest", m.found("fine"), "a/kept")
	equal(t, "another's history", m.call("recall_read", args{"path": "recall/b.md", "revision": 1}).text("recall.body"),
		"one\n")
	m.put("recall/a/gone.md", "again")
	equal(t, "a new life", m.call("recall_maintain", args{"action": "history", "path": "recall/a/gone.md"}).
		each("revisions", "action"), "[replace]")
}

func (m memory) exported() map[string]string {
	m.t.Helper()
	dir := m.t.TempDir()
	_, err := m.folder(dir).Export(m.t.Context(), false)
	equal(m.t, "export", err, nil)
	return filesIn(m.t, dir)
}

func (m memory) purge(path string) {
	m.t.Helper()
	equal(m.t, "purge", m.do(m.t.Context(), PurgePath, PurgeRequest{path}, &Purged{}), nil)
}
