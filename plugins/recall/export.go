package recall

import (
	"archive/zip"
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/sdk"
)

// ExportRequest asks for the files whose paths follow After.
type ExportRequest struct {
	After string `json:"after"`
}

func (r *recall) exportFiles(ctx context.Context, in ExportRequest) (page Batch, err error) {
	files, err := r.catalog.Files(ctx, "")
	if err != nil {
		return page, err
	}
	paths := catalog.Paths(files, false)
	start, _ := slices.BinarySearch(paths, in.After+"\x00")
	page, _, err = readBatch(ctx, paths[start:])
	page.Total = len(paths)
	return page, err
}

// readBatch reads files until a batch is full, and returns the paths that are left.
func readBatch(ctx context.Context, paths []string) (page Batch, rest []string, err error) {
	page.Files = []File{}
	for len(paths) > 0 && len(page.Files) == 0 { // all of a part may have been deleted meanwhile
		for d, err := range library.GetMany(ctx, paths[:min(len(paths), batchFiles)]) {
			if paths = paths[1:]; err != nil {
				return page, nil, err
			}
			if !d.Exists() {
				continue
			}
			content := bytes.NewBuffer(make([]byte, 0, d.Size))
			if err := d.CopyTo(ctx, content); err != nil {
				return page, nil, err
			}
			if page.add(File{Path: d.Path, Content: content.Bytes(), Modified: d.Modified}) {
				break
			}
		}
	}
	return page, paths, nil
}

// exporting is one export to a folder or a zip.
type exporting struct {
	// from is the folder whose files are written, under their paths within it. It is empty for all of Recall.
	from  string
	paths []string
	// identity is as an import of the result would have it.
	identity string
	// write fails only if no further file can be written either.
	write    func(name string, file File) (Imported, error)
	progress func(done, total int)
}

// planExport refuses a folder that has nothing, before any output is made.
func (r *recall) planExport(ctx context.Context, typed string) (out exporting, err error) {
	if out.from, err = folderPath(typed); err != nil {
		return out, err
	}
	files, err := r.catalog.Files(ctx, out.from)
	out.paths = catalog.Paths(files, false)
	if err == nil && out.from != "" && (len(out.paths) == 0 || out.paths[0] == out.from) {
		err = sdk.Errorf(sdk.NotFound, "Recall has no folder %s.", out.from)
	}
	return out, err
}

// exportAll writes the latest revision of each file. After an error, the report has what was done until then.
func (r *recall) exportAll(ctx context.Context, out exporting) (report Report, err error) {
	report.LeftOut = []LeftOut{}
	for rest := out.paths; len(rest) > 0; {
		var page Batch
		if page, rest, err = readBatch(ctx, rest); err != nil {
			return report, err
		}
		written := Batch{Exported: true}
		for _, file := range page.Files {
			name := strings.TrimPrefix(file.Path, pathPrefix(out.from))
			result, err := out.write(name, file)
			if err != nil {
				return report, err
			}
			report.count(name, result)
			if file.Source = path.Join(out.identity, name); result.Outcome != leftOut {
				written.add(file)
			}
		}
		// An export must work when storage is full. Without this record, importing an edited file reports a conflict.
		_, _ = r.importFiles(ctx, written)
		out.progress(len(out.paths)-len(rest), len(out.paths))
	}
	return report, nil
}

// exportToFolder leaves alone a file that is there and differs, unless overwrite is set.
func (r *recall) exportToFolder(ctx context.Context, out exporting, dir *sdk.Dir, overwrite bool) (Report, error) {
	if out.from == "" {
		if err := dir.MkdirAll(library.Root); err != nil {
			return Report{}, err
		}
	}
	// Where letter case makes no difference, two paths can be one file.
	exported := map[string]bool{}
	out.identity = dir.Path
	out.write = func(name string, file File) (Imported, error) {
		folded := strings.ToLower(name)
		result := writeFile(dir, name, file, overwrite && !exported[folded])
		exported[folded] = true
		return result, context.Cause(ctx)
	}
	return r.exportAll(ctx, out)
}

func writeFile(dir *sdk.Dir, name string, file File, overwrite bool) Imported {
	result := Imported{Outcome: created}
	switch there, err := fs.ReadFile(dir, name); {
	case errors.Is(err, fs.ErrNotExist):
	case err != nil:
		return failed(err)
	case bytes.Equal(there, file.Content):
		return Imported{Outcome: unchanged}
	case !overwrite:
		return Imported{leftOut, "A different file of that name is there. --overwrite replaces it."}
	default:
		result.Outcome = updated
	}
	if err := dir.WriteFile(name, file.Content, file.Modified); err != nil {
		return failed(err)
	}
	return result
}

// exportToZip wraps a folder's files in a folder of its name, as a file manager does.
func (r *recall) exportToZip(ctx context.Context, out exporting, name string, w io.Writer) (Report, error) {
	archive := zip.NewWriter(w)
	out.identity = zipIdentity(name)
	out.write = func(name string, file File) (Imported, error) {
		header := &zip.FileHeader{Name: name, Modified: file.Modified}
		if out.from != "" {
			header.Name = path.Base(out.from) + "/" + name
		}
		if library.IsDocument(name) { // most attachments are compressed already
			header.Method = zip.Deflate
		}
		header.SetMode(0o600)
		entry, err := archive.CreateHeader(header)
		if err == nil {
			_, err = entry.Write(file.Content)
		}
		return Imported{Outcome: created}, err
	}
	report, err := r.exportAll(ctx, out)
	return report, cmp.Or(err, archive.Close())
}
