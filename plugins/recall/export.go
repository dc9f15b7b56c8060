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

	"github.com/klauspost/compress/flate"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/sdk"
)

// ExportRequest asks for the files whose paths follow After.
type ExportRequest struct {
	After string `json:"after"`
}

func (r *recall) exportFiles(ctx context.Context, in ExportRequest) (page Batch, err error) {
	paths, err := r.catalog.AllPaths(ctx)
	if err != nil {
		return page, err
	}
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
	// write has a result for each file. It fails only if no further file can be written either.
	write    func(files []sdk.DirFile) ([]Imported, error)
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
		var files []sdk.DirFile
		for _, file := range page.Files {
			name := strings.TrimPrefix(file.Path, pathPrefix(out.from))
			files = append(files, sdk.DirFile{Name: name, Data: file.Content, Modified: file.Modified})
		}
		results, err := out.write(files)
		if err != nil {
			return report, err
		}
		written := Batch{Exported: true}
		for i, result := range results {
			name, file := files[i].Name, page.Files[i]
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
	folder := &exportFolder{dir: dir, overwrite: overwrite, exported: map[string]bool{}}
	out.identity = dir.Path
	out.write = func(files []sdk.DirFile) ([]Imported, error) { return folder.write(files), context.Cause(ctx) }
	return r.exportAll(ctx, out)
}

type exportFolder struct {
	dir       *sdk.Dir
	overwrite bool
	// exported has the names in small letters. Where letter case makes no difference, two paths can be one file.
	exported map[string]bool
}

// write compares and writes the files together, but for those which an earlier one may have replaced.
func (f *exportFolder) write(files []sdk.DirFile) []Imported {
	var names []string
	for _, file := range files {
		names = append(names, file.Name)
	}
	f.dir.ReadAhead(names)
	results := make([]Imported, len(files))
	var changed []sdk.DirFile
	var resultOf []*Imported
	flush := func() {
		for i, err := range f.dir.WriteFiles(changed) {
			if err != nil {
				*resultOf[i] = failed(err)
			}
		}
		changed, resultOf = nil, nil
	}
	for i, file := range files {
		folded := strings.ToLower(file.Name)
		if f.exported[folded] {
			flush()
		}
		results[i] = outcomeOfWriting(f.dir, file, f.overwrite && !f.exported[folded])
		f.exported[folded] = true
		if results[i].Outcome == created || results[i].Outcome == updated {
			changed, resultOf = append(changed, file), append(resultOf, &results[i])
		}
	}
	flush()
	return results
}

// outcomeOfWriting compares a file with the one that is there.
func outcomeOfWriting(dir fs.FS, file sdk.DirFile, overwrite bool) Imported {
	var there []byte
	opened, err := dir.Open(file.Name)
	if err == nil {
		defer opened.Close()
		there, err = io.ReadAll(io.LimitReader(opened, int64(len(file.Data))+1)) // it may have any size
	}
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return Imported{Outcome: created}
	case err != nil:
		return failed(err)
	case bytes.Equal(there, file.Data):
		return Imported{Outcome: unchanged}
	case !overwrite:
		return Imported{leftOut, "A different file of that name is there. --overwrite replaces it."}
	}
	return Imported{Outcome: updated}
}

// exportToZip wraps a folder's files in a folder of its name, as a file manager does.
func (r *recall) exportToZip(ctx context.Context, out exporting, name string, w io.Writer) (Report, error) {
	archive := zip.NewWriter(w)
	// The standard compressor takes longer to reset than a note takes to compress.
	compressor, _ := flate.NewWriter(nil, flate.DefaultCompression) // the level is valid
	archive.RegisterCompressor(zip.Deflate, func(entry io.Writer) (io.WriteCloser, error) {
		compressor.Reset(entry)
		return compressor, nil
	})
	out.identity = zipIdentity(name)
	out.write = func(files []sdk.DirFile) ([]Imported, error) {
		for _, file := range files {
			header := &zip.FileHeader{Name: file.Name, Modified: file.Modified}
			if out.from != "" {
				header.Name = path.Base(out.from) + "/" + file.Name
			}
			if library.IsDocument(file.Name) { // most attachments are compressed already
				header.Method = zip.Deflate
			}
			header.SetMode(0o600)
			entry, err := archive.CreateHeader(header)
			if err == nil {
				_, err = entry.Write(file.Data)
			}
			if err != nil {
				return nil, err
			}
		}
		return slices.Repeat([]Imported{{Outcome: created}}, len(files)), nil
	}
	report, err := r.exportAll(ctx, out)
	return report, cmp.Or(err, archive.Close())
}
