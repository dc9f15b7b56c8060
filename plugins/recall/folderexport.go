package recall

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io/fs"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/nexusd/nexusd/plugins/recall/internal/library"
)

// Export writes every document under its path. A file that is there and differs is left alone, unless overwrite is set.
func (f Folder) Export(ctx context.Context, overwrite bool) (report Report, err error) {
	var page Batch
	if err := f.Do(ctx, http.MethodPost, ExportPath, ExportRequest{}, &page); err != nil {
		return report, err
	}
	if err := os.MkdirAll(filepath.Join(f.Dir, library.Root), 0o700); err != nil {
		return report, err
	}
	dir, err := f.realDir()
	if err != nil {
		return report, err
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return report, err
	}
	defer root.Close()
	report.LeftOut = []LeftOut{}
	// Where letter case makes no difference, two paths can be one file.
	exported := map[string]bool{}
	for done := 0; len(page.Files) > 0; {
		written := Batch{Exported: true}
		for _, file := range page.Files {
			folded := strings.ToLower(file.Path)
			result := writeFile(root, file, overwrite && !exported[folded])
			report.count(file.Path, result)
			exported[folded], file.Source = true, filepath.Join(dir, file.Path)
			if result.Outcome != leftOut {
				written.add(file)
			}
		}
		// An export must work when storage is full. Without this record, importing an edited file reports a conflict.
		_ = f.Do(ctx, http.MethodPost, ImportPath, written, &ImportAnswer{})
		done += len(page.Files)
		f.Progress(done, max(done, page.Total))
		request := ExportRequest{page.Files[len(page.Files)-1].Path}
		page = Batch{}
		if err := f.Do(ctx, http.MethodPost, ExportPath, request, &page); err != nil {
			return report, err
		}
	}
	return report, nil
}

func writeFile(root *os.Root, file File, overwrite bool) Imported {
	result := Imported{Outcome: "created"}
	switch there, err := root.ReadFile(file.Path); {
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
	if err := cmp.Or(root.MkdirAll(path.Dir(file.Path), 0o700), root.WriteFile(file.Path, file.Content, 0o600), root.Chtimes(file.Path, file.Modified, file.Modified)); err != nil {
		return failed(err)
	}
	return result
}
