package recall

import (
	"archive/zip"
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"html"
	"io"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/page"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

func noise(size int) string {
	content := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(content) // it never fails
	return string(content)
}

// sampleVault has what an import keeps.
func sampleVault() map[string]string {
	return map[string]string{
		"Home.md": "\ufeff## Start\r\n![[cat 1.PNG|200]] [[Café]] ![plan](files/plan.pdf) " +
			"[[Board.canvas]]\r\n",
		"notes/Café.md":      "![](../files/cat%201.PNG)",
		"notes/Empty.md":     "",
		"Board.canvas":       `{"nodes":[{"type":"file","file":"Home.md"}]}`,
		"files/cat 1.PNG":    "\x89PNG\x00\xff",
		"files/plan.pdf":     noise(1<<20 + 7),
		"files/empty.bin":    "",
		"files/v1.2/LICENSE": "Free",
	}
}

func withFiles(files map[string]string, more ...string) map[string]string {
	for pair := range slices.Chunk(more, 2) {
		files[pair[0]] = pair[1]
	}
	return files
}

func (m memory) command(arguments ...string) Report {
	m.t.Helper()
	report, err := m.folder("").run(m.t.Context(), arguments...)
	equal(m.t, fmt.Sprint(arguments), err, nil)
	return report
}

func (m memory) exportOf(folder string) map[string]string {
	m.t.Helper()
	dir := m.t.TempDir()
	m.command("export", dir, "--from", folder)
	return filesIn(m.t, dir)
}

func sameFiles(t *testing.T, got, want map[string]string) {
	t.Helper()
	equal(t, "names", slices.Sorted(maps.Keys(got)), slices.Sorted(maps.Keys(want)))
	equal(t, "the same bytes", maps.Equal(got, want), true)
}

func TestAVaultComesInAndGoesOutWhole(t *testing.T) {
	t.Parallel()
	dir := folderOf(t, withFiles(sampleVault(), ".obsidian/plugins/p/data.json", "{}", ".trash/Old.md", "x",
		"files/Thumbs.db", "x", "key.json", `"ghp_`+strings.Repeat("a1", 18)+`"`, "film.mp4", ""))
	equal(t, "a large file", os.Truncate(filepath.Join(dir, "film.mp4"), library.MaxAttachment+1), nil)
	equal(t, "an empty folder", os.Mkdir(filepath.Join(dir, "later"), 0o700), nil)
	m := newMemory(t)
	report := m.command("import", dir, "--into", "v")
	equal(t, "counts", fmt.Sprint(report.Created, len(report.LeftOut)), "8 6")
	contains(t, fmt.Sprint(report.LeftOut), "{.obsidian/ It is hidden. It holds Obsidian's settings",
		"{.trash/ It is hidden. It holds the notes that were deleted", "{files/Thumbs.db It is macOS's or Windows'",
		"{key.json It holds what looks like a key", "{film.mp4 It has 33554433 bytes", "{later/ It is an empty folder")
	sameFiles(t, m.exportOf("v"), sampleVault())
	equal(t, "again", m.command("import", dir, "--into", "v").Unchanged, 8)

	image := `<img src="` + html.EscapeString(fileOf("recall/v/files/cat 1.PNG"))
	contains(t, m.visit(pageOf("recall/v/Home.md")), `class="title">Home<`, image)
	contains(t, m.visit(pageOf("recall/v/notes/Café.md")), image)
	equal(t, "links", m.linksOn("recall/v/Home.md"), "[v/notes/Café.md v/files/plan.pdf v/Board.canvas]")
	equal(t, "backlinks", m.backlinks("recall/v/files/cat 1.PNG"), "[v/Home.md v/notes/Café.md]")
	equal(t, "a download", m.Visit(fileOf("recall/v/files/plan.pdf")).Body == sampleVault()["files/plan.pdf"], true)
	contains(t, m.visit(pageOf("recall/v")), "3 documents, 5 attachments")

	equal(t, "what models see", m.pages(args{"action": "list", "prefix": "recall/v"}, "entries", "name"),
		"[Home.md notes Café.md Empty.md]")
	m.refused("recall_read", args{"path": "recall/v/Board.canvas"}, "INVALID_PATH")

	m.move("recall/v/files/cat 1.PNG", "recall/v/tom.png")
	contains(t, m.raw("recall/v/Home.md")+m.raw("recall/v/notes/Café.md"), "![[tom.png|200]]", "![](../tom.png)")
	m.move("recall/v", "recall/w")
	m.write("delete", "recall/w")
	m.write("undelete", "recall/w")
	equal(t, "after all that", m.exportOf("w")["files/plan.pdf"] == sampleVault()["files/plan.pdf"], true)
}

func TestAPurgeErasesAnAttachmentsBytesUnlessAnotherHasThem(t *testing.T) {
	t.Parallel()
	p := New()
	sdk.AddTool(p, sdk.Tool{Name: "blobs"}, func(ctx context.Context, _ struct{}) (args, error) {
		var stored []string
		for entry, err := range sdk.Scan(ctx, sdk.Range{Prefix: "blob/"}) {
			if stored = append(stored, string(entry.Value)); err != nil {
				return nil, err
			}
		}
		return args{"stored": slices.Sorted(slices.Values(stored))}, nil
	})
	m := memory{sdktest.New(t, p), t}
	dir := folderOf(t, map[string]string{"a/1.png": "shared", "a/2.png": "own", "b/1.png": "shared"})
	m.command("import", dir, "--into", "v")
	equal(t, "an edit", os.WriteFile(filepath.Join(dir, "b/1.png"), []byte("newer"), 0o600), nil)
	equal(t, "updated", m.command("import", dir, "--into", "v").Updated, 1)
	conflict := m.command("import", folderOf(t, map[string]string{"b/1.png": "refused"}), "--into", "v")
	equal(t, "conflicts", len(conflict.Kept), 1)
	m.write("delete", "recall/v/a")
	m.purge("recall/v/a")
	equal(t, "stored", m.call("blobs", args{}).text("stored"), "[newer shared]")
	m.purge("recall/v")
	equal(t, "stored", m.call("blobs", args{}).text("stored"), "[newer]")
}

func TestALinkByNameStaysInItsVault(t *testing.T) {
	t.Parallel()
	m := newMemory(t)
	one := map[string]string{"a/Home.md": "[[Plan]] [[Theirs]] [[/b/c/Plan]]", "b/c/Plan.md": "x"}
	m.command("import", folderOf(t, one), "--into", "vaults/one")
	m.command("import", folderOf(t, map[string]string{"Plan.md": "x", "Theirs.md": "x"}), "--into", "vaults/two")
	m.command("import", folderOf(t, map[string]string{"More.md": "[[Plan]]"}), "--into", "vaults/one/part")
	m.command("import", folderOf(t, map[string]string{
		"x/.obsidian/app.json": "{}", "x/In.md": "[[Out]]", "y/Out.md": "x", "Top.md": "[[Theirs]]",
	}))
	m.put("recall/own/Note.md", "[[Theirs]]")
	for from, want := range map[string]string{
		"vaults/one/a/Home.md":    "[vaults/one/b/c/Plan.md vaults/one/a/Theirs.md vaults/one/b/c/Plan.md]",
		"vaults/one/part/More.md": "[vaults/one/b/c/Plan.md]", "docs/x/In.md": "[docs/x/Out.md]",
		"docs/Top.md": "[docs/Theirs.md]", "own/Note.md": "[vaults/two/Theirs.md]",
	} {
		equal(t, from, m.linksOn("recall/"+from), want)
	}
	m.move("recall/vaults", "recall/moved")
	equal(t, "after a move", m.linksOn("recall/moved/one/a/Home.md")[1], "moved/one/a/Theirs.md")
	equal(t, "which rewrites nothing", m.exportOf("moved/one")["a/Home.md"], one["a/Home.md"])
}

// The records are those that the first release writes for two imported vaults, and for a move.
func TestTheFirstReleasesNotesGetTitlesAndLinks(t *testing.T) {
	t.Parallel()
	const when = `"time":"2026-05-01T10:00:00Z"`
	p := New()
	p.Start = func(ctx context.Context) error {
		ops := []sdk.Op{
			sdk.Put("sequence", []byte("5")),
			sdk.Put("revision/recall/one/Old.md\n0000000000000001",
				[]byte(`{"revision":1,"action":"import",`+when+`,"prefix":4,"suffix":0}`+"\n")),
		}
		for i, d := range [][3]string{
			{"one/a/Home.md", `"revision":1,"action":"import"`, "## Part\n[[Old]] [[Theirs]]"},
			{"two/Theirs.md", `"revision":1,"action":"import"`, "x"},
			{"two/Old.md", `"revision":1,"action":"import"`, "x"},
			{"one/Old.md", `"revision":2,"action":"move","deleted":true,"deletion":"2026-05-01T10:00:00Z",` +
				`"moved_to":"recall/one/New.md"`, "text"},
			{"one/New.md", `"revision":1,"action":"move","moved_from":"recall/one/Old.md"`, "text"},
		} {
			ops = append(ops,
				sdk.Put("document/recall/"+d[0], fmt.Appendf(nil, `{%s,%s,"size_bytes":%d,"sequence":%d}`+"\n%s",
					d[1], when, len(d[2]), i+1, d[2])),
				sdk.Put(fmt.Sprintf("change/%016x", i+1),
					fmt.Appendf(nil, `{"path":"recall/%s","sequence":%d,%s}`+"\n", d[0], i+1, when)))
		}
		_, err := sdk.Apply(ctx, ops...)
		return err
	}
	m := memory{sdktest.New(t, p), t}
	equal(t, "title", m.call("recall_read", args{"path": "recall/one/a/Home.md"}).text("recall.title"), "Home")
	equal(t, "links", m.linksOn("recall/one/a/Home.md"), "[one/New.md one/a/Theirs.md]")
	equal(t, "backlinks", m.backlinks("recall/one/New.md"), "[one/a/Home.md]")
	m.put("recall/one/New.md", "edited")
	equal(t, "restored at", m.write("restore", "recall/one/Old.md", "revision", 1).text("path"), "recall/one/New.md")
	equal(t, "restored", m.raw("recall/one/New.md"), "text")
}

// zipOf writes headers as they are, and returns the path of the zip.
func zipOf(t *testing.T, headers ...zip.FileHeader) string {
	var archive bytes.Buffer
	w := zip.NewWriter(&archive)
	for _, header := range headers {
		content := []byte("x")
		if strings.HasSuffix(header.Name, "/") {
			content = nil
		}
		header.CRC32 = crc32.ChecksumIEEE(content)
		header.CompressedSize64, header.UncompressedSize64 = uint64(len(content)), uint64(len(content))
		entry, err := w.CreateRaw(&header)
		equal(t, "header", err, nil)
		_, err = entry.Write(content)
		equal(t, "content", err, nil)
	}
	equal(t, "zip", w.Close(), nil)
	return filepath.Join(folderOf(t, map[string]string{"My notes.zip": archive.String()}), "My notes.zip")
}

func TestZipsAsMacOSAndWindowsMakeThem(t *testing.T) {
	t.Parallel()
	named := func(names ...string) (headers []zip.FileHeader) {
		for _, name := range names {
			headers = append(headers, zip.FileHeader{Name: name})
		}
		return headers
	}
	const gbk = "\xb1\xca\xbc\xc7.md"
	unicodePath := binary.LittleEndian.AppendUint32([]byte("\x75\x70\x0e\x00\x01"), crc32.ChecksumIEEE([]byte(gbk)))
	for name, c := range map[string]struct {
		headers        []zip.FileHeader
		language       string
		files, leftOut string
	}{
		"macOS": {
			headers: named("V/", "V/Cafe\u0301.md", "V/.DS_Store", "__MACOSX/V/._Cafe\u0301.md", "__MACOSX/._V"),
			files:   "[recall/V/Café.md]", leftOut: "[.DS_Store __MACOSX/]",
		},
		"Windows": {
			headers: named(`a\Caf`+"\x82.md", `a\Gr`+"\x81\xe1e.md", `b\`, "desktop.ini", "Top.md"),
			files:   "[recall/My notes/Top.md recall/My notes/a/Café.md recall/My notes/a/Grüße.md]",
			leftOut: "[b/ desktop.ini]", language: "western",
		},
		"no language is guessed": {
			headers: named("Caf\x82.md", "a.md"), files: "[recall/My notes/a.md]", leftOut: "[Caf\ufffd.md]",
		},
		"another language": {
			headers: named(gbk), language: "simplified-chinese", files: "[recall/My notes/笔记.md]", leftOut: "[]",
		},
		"with a Unicode path": {
			headers: []zip.FileHeader{{Name: gbk, Extra: append(unicodePath, "笔记.md"...)}},
			files:   "[recall/My notes/笔记.md]", leftOut: "[]",
		},
		"a vault with one folder": {
			headers: named(".obsidian/a", ".obsidian/b", "N/a.md"), files: "[recall/My notes/N/a.md]",
			leftOut: "[.obsidian/]",
		},
		"an export": {headers: named("recall/x/a.md"), files: "[recall/x/a.md]", leftOut: "[]"},
		"what cannot be read": {
			headers: append(named("a.md", "a.md", "../up.md", "/root.md"),
				zip.FileHeader{Name: "locked.md", Flags: 1}, zip.FileHeader{Name: "packed.md", Method: 9}),
			files: "[recall/My notes/a.md]", leftOut: "[../up.md /root.md locked.md a.md packed.md]",
		},
	} {
		m := newMemory(t)
		var leftOut []string
		for _, left := range m.command("import", "--zip", zipOf(t, c.headers...), "--zip-names", c.language).LeftOut {
			leftOut = append(leftOut, left.File)
		}
		equal(t, name, slices.Sorted(maps.Keys(m.exported())), c.files)
		contains(t, fmt.Sprint(leftOut), c.leftOut)
	}
}

// upload sends files as the console's script does.
func (m memory) upload(files map[string]string, fields ...any) string {
	m.t.Helper()
	var list []args
	content := ""
	for _, name := range slices.Sorted(maps.Keys(files)) {
		list = append(list, args{"name": name, "size": len(files[name]), "modified": 1_600_000_000_000})
		content += files[name]
	}
	whole, _ := json.Marshal(list)
	whole = append(whole, content...)
	fields = append(fields, "upload", "u")
	const pieceBytes = 400 << 10
	for offset := 0; offset < len(whole); offset += pieceBytes {
		piece := base64.StdEncoding.EncodeToString(whole[offset:min(offset+pieceBytes, len(whole))])
		for range 2 { // as after a lost answer
			shown := m.visit(transferPage, append(fields, "offset", offset, "total", len(whole), "piece", piece)...)
			if !strings.HasPrefix(shown, "200") {
				return shown
			}
		}
	}
	return m.visit(transferPage, fields...)
}

func unzipped(t *testing.T, archive string) map[string]string {
	reader, err := zip.NewReader(strings.NewReader(archive), int64(len(archive)))
	equal(t, "zip", err, nil)
	files := map[string]string{}
	for _, file := range reader.File {
		entry, err := file.Open()
		equal(t, "open", err, nil)
		content, err := io.ReadAll(entry)
		equal(t, "read", err, nil)
		files[file.Name] = string(content)
	}
	return files
}

func TestTheConsoleImportsAndExportsAsTheCommandsDo(t *testing.T) {
	t.Parallel()
	m := newMemory(t)
	contains(t, m.visit(transferPage, "do", "export"), "Recall is empty")
	chosen := map[string]string{}
	for name, content := range sampleVault() {
		chosen["My <vault>/"+name] = content
	}
	contains(t, m.upload(chosen, "into", "a/../b"), `data-field="into"`)
	contains(t, m.upload(map[string]string{"a.zip": "no zip"}), `data-field="zip"`, "not a zip")
	contains(t, m.visit(transferPage, "upload", "other"), "409", "interrupted")
	contains(t, m.upload(withFiles(maps.Clone(chosen), "My <vault>/.<b>", "")), "Imported My &lt;vault&gt;", "8 new",
		"1 left out", "<bdi>.&lt;b&gt;</bdi><small>It is hidden.")

	contains(t, m.visit(transferPage, "do", "export", "from", "none"), `data-field="from"`, "no folder recall/none")
	shown := m.visit(transferPage, "do", "export", "from", "My <vault>")
	name := html.UnescapeString(regexp.MustCompile(`Exported (.*\.zip)`).FindStringSubmatch(shown)[1])
	download := page.Link(transferPage+"/zip", "name", name)
	archive := m.Visit(download).Body
	sameFiles(t, unzipped(t, archive), chosen)
	file := filepath.Join(t.TempDir(), "out.zip")
	m.command("export", "--zip", file, "--from", "My <vault>")
	sameFiles(t, unzipped(t, filesIn(t, filepath.Dir(file))["out.zip"]), chosen)

	m.put("recall/My <vault>/notes/Empty.md", "Written here")
	contains(t, m.upload(map[string]string{name: archive}), "7 unchanged", "1 in conflict", "was changed in Recall")
	contains(t, m.visit(download), "404", "no longer kept")
	contains(t, m.upload(chosen), "1 in conflict")
	contains(t, m.upload(chosen, "overwrite", "on"), "1 updated")
}

func TestTheConsoleShowsATransfersProgressAndWhyItStopped(t *testing.T) {
	t.Parallel()
	r, own, p := &recall{}, &transfers{}, sdk.New(name)
	r.transfers.Store(sdk.FirstUser, own)
	addPages(p, r)
	host := sdktest.New(t, p)
	ada := host.As(host.AddUser("ada", sdk.Admin))
	shown := func() string {
		sdktest.Lacks(t, ada.Visit(transferPage).Body, "Importing vault", "vault stopped")
		return host.Visit(transferPage).Body
	}
	equal(t, "run", own.run(transfer{Name: "vault"}, func(_ *transfer, progress func(done, total int)) error {
		progress(480, 2000)
		contains(t, shown(), "Importing vault", `value="480" max="2000"`, "480 of 2,000 files")
		equal(t, "a second one", own.run(transfer{}, nil), errBusy)
		return sdk.Errorf(sdk.QuotaExceeded, "The storage is full.")
	}), nil)
	contains(t, shown(), "The import of vault stopped", "The storage is full. What was imported stays.")
}

func TestAVaultsLinksLeadIntoAFolderThatWasOnceOpenedAsAVault(t *testing.T) {
	t.Parallel()
	m := newMemory(t)
	m.command("import", folderOf(t, map[string]string{
		"Home.md": "[[Plan]]", "work/.obsidian/app.json": "{}", "work/Plan.md": "x",
	}), "--into", "v")
	equal(t, "links", m.linksOn("recall/v/Home.md"), "[v/work/Plan.md]")
}

func TestSecretsStayOutInAnyWrapping(t *testing.T) {
	t.Parallel()
	m := newMemory(t)
	report := m.command("import", "--zip", zipOf(t, zip.FileHeader{Name: "private-notes/notes/bank.md"}))
	contains(t, fmt.Sprint(report.Created, report.LeftOut), "0 [{private-notes/ It holds private notes")
	contains(t, m.upload(map[string]string{"Private notes/bank.md": "x"}), "0 new", "It holds private notes")
	key := "TOKEN=ghp_" + strings.Repeat("a1", 18)
	report = m.command("import", folderOf(t, map[string]string{
		"latin.env": "# caf\xe9\n" + key,
		"utf16.env": "\xff\xfe" + strings.Join(strings.Split(key, ""), "\x00") + "\x00",
	}))
	equal(t, "left out", len(report.LeftOut), 2)
}

func TestAnOlderZipOfTheSameNameUndoesNothing(t *testing.T) {
	t.Parallel()
	m := newMemory(t)
	zipped := func(text string, day int) string {
		var archive bytes.Buffer
		w := zip.NewWriter(&archive)
		entry, err := w.CreateHeader(&zip.FileHeader{
			Name: "a.md", Modified: time.Date(2020, 1, day, 0, 0, 0, 0, time.UTC),
		})
		equal(t, "header", err, nil)
		_, err = entry.Write([]byte(text))
		equal(t, "zip", cmp.Or(err, w.Close()), nil)
		return filepath.Join(folderOf(t, map[string]string{"v.zip": archive.String()}), "v.zip")
	}
	m.command("import", "--zip", zipped("Monday", 6))
	equal(t, "a newer one", m.command("import", "--zip", zipped("Tuesday", 7)).Updated, 1)
	contains(t, fmt.Sprint(m.command("import", "--zip", zipped("Monday", 6)).Kept), "is older")
	equal(t, "kept", m.raw("recall/v/a.md"), "Tuesday")
	equal(t, "on request", m.command("import", "--zip", zipped("Monday", 6), "--overwrite").Updated, 1)
}

func TestASmallZipCannotFillTheStorage(t *testing.T) {
	t.Parallel()
	var archive bytes.Buffer
	w := zip.NewWriter(&archive)
	for i := range 100 {
		_, err := w.CreateRaw(&zip.FileHeader{
			Name: fmt.Sprint(i, ".md"), Method: zip.Deflate, UncompressedSize64: 1 << 20,
		})
		equal(t, "header", err, nil)
	}
	equal(t, "zip", w.Close(), nil)
	contains(t, newMemory(t).upload(map[string]string{"v.zip": archive.String()}), "over 100 times its size")
}
