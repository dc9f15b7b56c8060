package recall

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/sdk"
)

// Folder is one whose documents are imported.
type Folder struct {
	Files fs.FS
	// Path is its absolute path, without links, which tells it from other folders.
	Path string
	// Send imports one batch.
	Send func(context.Context, Batch) (ImportAnswer, error)
	// Progress is told how many files are done.
	Progress func(done, total int)
}

// Report is what an import or an export did.
type Report struct {
	Created   int       `json:"created"`
	Updated   int       `json:"updated"`
	Unchanged int       `json:"unchanged"`
	LeftOut   []LeftOut `json:"left_out"`
	// Kept are the files that gave way to what is here.
	Kept []LeftOut `json:"kept,omitempty"`
	// Moved are those that a migration gave another path.
	Moved []LeftOut `json:"moved,omitempty"`
	// Into is where an import put the folder's files, or "" if they kept their paths.
	Into string `json:"into,omitempty"`
}

// LeftOut is a file that was not moved.
type LeftOut struct {
	File  string `json:"file"`
	Cause string `json:"cause"`
}

func (r *Report) count(file string, result Imported) {
	switch result.Outcome {
	case "created":
		r.Created++
	case "updated":
		r.Updated++
	case unchanged:
		r.Unchanged++
	case kept:
		r.Kept = append(r.Kept, LeftOut{file, result.Cause})
	default:
		r.LeftOut = append(r.LeftOut, LeftOut{file, result.Cause})
	}
}

func failed(err error) Imported {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return Imported{leftOut, fmt.Sprintf("It failed to %s: %v.", strings.TrimSuffix(pathErr.Op, "at"), pathErr.Err)}
	}
	if errors.Is(err, fs.ErrPermission) { // nexusd refuses it
		return Imported{leftOut, fmt.Sprintf("It was refused: %v.", err)}
	}
	return Imported{leftOut, sdk.Message(err)}
}

// Import brings the folder's documents in under into. If that is empty, a folder
// that is laid out as an export keeps its paths, and any other goes under recall/docs.
// A document that was changed, moved or deleted since is kept, unless overwrite is set.
func (f Folder) Import(ctx context.Context, into string, overwrite bool) (report Report, err error) {
	names, err := documentsIn(f.Files, func(string) bool { return false }, &report)
	if err == nil {
		report.Into, err = destination(names, into)
	}
	if err != nil {
		return report, err
	}
	err = f.send(ctx, names, Batch{Overwrite: overwrite}, &report)
	return report, err
}

// Migrate brings in NexusDock's folder, and keeps whatever was changed or deleted here. It skips, without reporting
// them, the names for which elsewhere is true.
func (f Folder) Migrate(
	ctx context.Context, elsewhere func(name string) bool, dryRun, overwrite bool,
) (report Report, err error) {
	names, err := documentsIn(f.Files, elsewhere, &report)
	if err != nil {
		return report, err
	}
	// Other files are moved under recall/docs. They go last, so that they cannot take the path
	// of a file that belongs there.
	outside := slices.DeleteFunc(slices.Clone(names), keepsPath)
	names = append(slices.DeleteFunc(names, func(name string) bool { return !keepsPath(name) }), outside...)
	err = f.send(ctx, names, Batch{Migrate: true, DryRun: dryRun, Overwrite: overwrite}, &report)
	return report, err
}

// send starts each batch as a copy of empty.
func (f Folder) send(ctx context.Context, names []string, empty Batch, report *Report) error {
	batch := empty
	var sent []string
	taken := map[string]string{}
	for i, name := range names {
		file, err := readFile(f.Files, name, report.Into)
		file.Source = path.Join(f.Path, name)
		if other := taken[file.Path]; err == nil && other != "" {
			err = sdk.Invalidf("Its name is another spelling of %s.", other)
		}
		full := false
		if err != nil {
			report.count(name, failed(err))
		} else {
			full = batch.add(file)
			sent = append(sent, name)
			taken[file.Path] = name
		}
		if !full && i < len(names)-1 {
			continue
		}
		answer, err := f.Send(ctx, batch)
		if err != nil {
			return err
		}
		for j, result := range answer.Results {
			report.count(sent[j], result)
			if empty.Migrate && result.Outcome == "created" && !keepsPath(sent[j]) {
				report.Moved = append(report.Moved, LeftOut{sent[j], "It is now " + batch.Files[j].Path + "."})
			}
		}
		batch, sent = empty, nil
		f.Progress(i+1, len(names))
	}
	return nil
}

func destination(names []string, into string) (string, error) {
	into = strings.Trim(into, " /")
	if into == "" && isExport(names) {
		return "", nil
	}
	into = cmp.Or(into, library.Docs)
	if !library.Within(into, library.Root) {
		into = library.Root + "/" + into
	}
	if _, err := library.CleanPath(into + "/name.md"); err != nil {
		return "", err
	}
	return library.CleanPath(into)
}

// isExport tells an export, or NexusDock's folder, from a vault that happens to have a folder named recall.
func isExport(names []string) bool {
	return !slices.ContainsFunc(names, func(name string) bool { return !keepsPath(name) }) ||
		slices.ContainsFunc(names, func(name string) bool {
			return library.Within(name, library.Docs) || library.Within(name, library.Cards)
		})
}

func keepsPath(name string) bool {
	return name == library.Profile || library.Within(name, library.Root)
}

// documentsIn lists the files to import, and reports the rest.
func documentsIn(files fs.FS, skip func(name string) bool, report *Report) (names []string, err error) {
	report.LeftOut = []LeftOut{}
	err = fs.WalkDir(files, ".", func(name string, entry fs.DirEntry, err error) error {
		if name == "." {
			return err
		}
		var result Imported
		switch {
		case skip(name) && entry.IsDir():
			return fs.SkipDir
		case skip(name):
			return nil
		case err != nil:
			result = failed(err)
		case strings.HasPrefix(entry.Name(), "."):
			result.Cause = "It is hidden."
		case entry.IsDir() && library.NamesPrivateNotes(entry.Name()):
			result.Cause = "It holds private notes, which do not belong in Recall."
		case entry.IsDir():
			return nil
		case !entry.Type().IsRegular():
			result.Cause = "It is a link or a special file."
		case !library.IsDocument(name):
			result.Cause = "It is not a .md, .markdown or .txt file."
		default:
			names = append(names, name)
			return nil
		}
		if !entry.IsDir() {
			report.count(name, result)
			return nil
		}
		report.count(name+"/", result)
		return fs.SkipDir
	})
	return names, err
}

func readFile(files fs.FS, name, into string) (file File, err error) {
	if into == "" && !keepsPath(name) {
		into = library.Docs
	}
	if file.Path, err = library.DocumentPath(path.Join(into, name)); err != nil {
		return file, err
	}
	opened, err := files.Open(name)
	if err != nil {
		return file, err
	}
	defer opened.Close()
	info, err := opened.Stat()
	if err != nil {
		return file, err
	}
	if info.Size() > library.MaxSize {
		return file, library.TooLarge(int(info.Size()))
	}
	if info.ModTime().Before(time.Now()) && info.ModTime().Unix() > 0 {
		file.Modified = info.ModTime()
	}
	file.Content, err = io.ReadAll(io.LimitReader(opened, library.MaxSize+1))
	return file, err
}

// export writes every document under its path. A file that is there and differs is left alone, unless overwrite is set.
func (r *recall) export(ctx context.Context, dir *sdk.Dir, overwrite bool) (report Report, err error) {
	page, err := r.exportFiles(ctx, ExportRequest{})
	if err != nil {
		return report, err
	}
	if err := dir.MkdirAll(library.Root); err != nil {
		return report, err
	}
	report.LeftOut = []LeftOut{}
	// Where letter case makes no difference, two paths can be one file.
	exported := map[string]bool{}
	for done := 0; len(page.Files) > 0; {
		written := Batch{Exported: true}
		for _, file := range page.Files {
			folded := strings.ToLower(file.Path)
			result := writeFile(dir, file, overwrite && !exported[folded])
			report.count(file.Path, result)
			exported[folded] = true
			file.Source = path.Join(dir.Path, file.Path)
			if result.Outcome != leftOut {
				written.add(file)
			}
		}
		// An export must work when storage is full. Without this record, importing an edited file reports a conflict.
		_, _ = r.importFiles(ctx, written)
		done += len(page.Files)
		sdk.Progress(ctx, float64(done), float64(max(done, page.Total)), "Exporting")
		if page, err = r.exportFiles(ctx, ExportRequest{page.Files[len(page.Files)-1].Path}); err != nil {
			return report, err
		}
	}
	return report, nil
}

func writeFile(dir *sdk.Dir, file File, overwrite bool) Imported {
	result := Imported{Outcome: "created"}
	switch there, err := fs.ReadFile(dir, file.Path); {
	case errors.Is(err, fs.ErrNotExist):
	case err != nil:
		return failed(err)
	case bytes.Equal(there, file.Content):
		return Imported{Outcome: unchanged}
	case !overwrite:
		return Imported{leftOut, "A different file of that name is there. --overwrite replaces it."}
	default:
		result.Outcome = "updated"
	}
	if err := dir.WriteFile(file.Path, file.Content, file.Modified); err != nil {
		return failed(err)
	}
	return result
}
