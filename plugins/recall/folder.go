package recall

import (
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
	"github.com/nexusd/nexusd/plugins/recall/internal/source"
	"github.com/nexusd/nexusd/sdk"
)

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
	case created:
		r.Created++
	case updated:
		r.Updated++
	case unchanged:
		r.Unchanged++
	case kept:
		r.Kept = append(r.Kept, LeftOut{file, result.Cause})
	default:
		r.LeftOut = append(r.LeftOut, LeftOut{file, result.Cause})
	}
}

func (r *Report) done() int { return r.Created + r.Updated + r.Unchanged }

func failed(err error) Imported {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return Imported{leftOut, fmt.Sprintf("It failed to %s: %v.", strings.TrimSuffix(pathErr.Op, "at"), pathErr.Err)}
	}
	if errors.Is(err, fs.ErrPermission) { // nexusd refuses it
		return Imported{leftOut, fmt.Sprintf("It was refused: %v.", err)}
	}
	if sdk.Code(err) == sdk.Failed {
		return Imported{leftOut, fmt.Sprintf("It cannot be read: %v.", err)}
	}
	return Imported{leftOut, sdk.Message(err)}
}

// importing is one import of a folder, a zip or an upload.
type importing struct {
	items []source.Item
	// identity tells the source from others. That of a folder is its absolute path.
	identity string
	// into is the folder that the user asked for. Without it, an export keeps its paths, and all else goes to
	// fallback.
	into, fallback string
	// options are those of each batch.
	options  Batch
	send     func(context.Context, Batch) (ImportAnswer, error)
	progress func(done, total int)
	// readAhead, if set, is told which files will be opened.
	readAhead func(names []string)
}

// importAll brings in a source's files. What was changed, moved or deleted here since is kept, unless the options
// say to overwrite. After an error, the report has what was done until then.
func (r *recall) importAll(ctx context.Context, in importing) (report Report, err error) {
	in.send = r.importFiles
	files := sift(in.items, &report)
	if report.Into, err = destination(files, in.into, in.fallback); err != nil {
		return report, err
	}
	// The vaults come first, so that no link leads astray after an import that has stopped.
	if len(files) > 0 {
		err = library.ChangeVaults(ctx, func(known []string) []string {
			return append(known, vaultsOf(in.items, report.Into, known)...)
		})
	}
	if err == nil {
		err = in.sendAll(ctx, files, &report)
	}
	return report, err
}

// vaultsOf returns the folders that have Obsidian's settings, and into, unless that is a part of a known vault.
func vaultsOf(items []source.Item, into string, known []string) (vaults []string) {
	if into != "" && !slices.ContainsFunc(known, func(vault string) bool {
		return vault != library.Docs && library.Within(into, vault)
	}) {
		vaults = append(vaults, into)
	}
	for _, item := range items {
		if above, _, found := strings.Cut("/"+item.Name+"/", "/"+obsidianSettings+"/"); found {
			vault, err := library.CleanPath(pathOf(strings.TrimPrefix(above, "/"), into))
			if err == nil && !slices.Contains(vaults, vault) {
				vaults = append(vaults, vault)
			}
		}
	}
	return vaults
}

// Folder is one of NexusDock's, whose documents are migrated.
type Folder struct {
	Files fs.FS
	// Path is its absolute path, without links, which tells it from other folders.
	Path string
	// Send imports one batch.
	Send func(context.Context, Batch) (ImportAnswer, error)
	// Progress is told how many files are done.
	Progress func(done, total int)
}

// Migrate brings in NexusDock's folder, and keeps whatever was changed or deleted here. It skips, without reporting
// them, the names for which elsewhere is true.
func (f Folder) Migrate(
	ctx context.Context, elsewhere func(name string) bool, dryRun, overwrite bool,
) (report Report, err error) {
	items, err := source.Folder(f.Files, func(name string) bool { return !elsewhere(name) && isEntered(name) })
	if err != nil {
		return report, err
	}
	// NexusDock's own layout has empty folders, which are no news.
	items = slices.DeleteFunc(items, func(item source.Item) bool {
		return elsewhere(item.Name) || item.Type.IsDir() && item.Err == nil && isEntered(item.Name)
	})
	for i, item := range items {
		if item.Type.IsRegular() && !library.IsDocument(item.Name) {
			items[i].Err = sdk.Invalidf("It is not a .md, .markdown or .txt file.")
		}
	}
	// Other files are moved under recall/docs. They go last, so that they cannot take the path
	// of a file that belongs there.
	var inside, outside []source.Item
	for _, file := range sift(items, &report) {
		if keepsPath(file.Name) {
			inside = append(inside, file)
		} else {
			outside = append(outside, file)
		}
	}
	in := importing{
		identity: f.Path, options: Batch{Migrate: true, DryRun: dryRun, Overwrite: overwrite}, send: f.Send,
		progress: f.Progress,
	}
	err = in.sendAll(ctx, append(inside, outside...), &report)
	return report, err
}

func (in importing) sendAll(ctx context.Context, files []source.Item, report *Report) error {
	if in.readAhead != nil {
		var names []string
		for _, item := range files {
			names = append(names, item.Name)
		}
		in.readAhead(names)
	}
	batch := in.options
	var sent []string
	taken := map[string]string{}
	for i, item := range files {
		file, err := readFile(item, report.Into)
		file.Source = path.Join(in.identity, item.Name)
		if other := taken[file.Path]; err == nil && other != "" {
			err = sdk.Invalidf("Its name is another spelling of %s.", other)
		}
		full := false
		if err != nil {
			report.count(item.Name, failed(err))
		} else {
			full = batch.add(file)
			sent = append(sent, item.Name)
			taken[file.Path] = item.Name
		}
		if !full && i < len(files)-1 {
			continue
		}
		answer, err := in.send(ctx, batch)
		if err != nil {
			return err
		}
		for j, result := range answer.Results {
			report.count(sent[j], result)
			if batch.Migrate && result.Outcome == created && !keepsPath(sent[j]) {
				report.Moved = append(report.Moved, LeftOut{sent[j], "It is now " + batch.Files[j].Path + "."})
			}
		}
		batch, sent = in.options, nil
		in.progress(i+1, len(files))
	}
	return nil
}

// folderPath is a folder that a person has typed, which may leave out recall/.
func folderPath(typed string) (string, error) {
	folder := strings.Trim(strings.ReplaceAll(typed, `\`, "/"), " /")
	if folder == "" {
		return "", nil
	}
	if !library.Within(folder, library.Root) {
		folder = library.Root + "/" + folder
	}
	if library.IsDocument(folder) {
		return "", sdk.Errorf("INVALID_PATH", "The folder %.200q has the extension of a document.", typed)
	}
	return library.CleanPath(folder)
}

func destination(files []source.Item, into, fallback string) (string, error) {
	into, err := folderPath(into)
	if into != "" || err != nil || isExport(files) {
		return into, err
	}
	return fallback, nil
}

// isExport tells an export, or NexusDock's folder, from a vault that happens to have a folder named recall.
func isExport(files []source.Item) bool {
	return !slices.ContainsFunc(files, func(f source.Item) bool { return !keepsPath(f.Name) }) ||
		slices.ContainsFunc(files, func(f source.Item) bool {
			return library.Within(f.Name, library.Docs) || library.Within(f.Name, library.Cards)
		})
}

func keepsPath(name string) bool {
	return name == library.Profile || library.Within(name, library.Root)
}

func pathOf(name, into string) string {
	if into == "" && !keepsPath(name) {
		into = library.Docs
	}
	return path.Join(into, name)
}

const obsidianSettings = ".obsidian"

// whyNot says why a file or a folder of this name is left out, or is empty.
func whyNot(name string, isFolder bool) string {
	switch {
	case name == obsidianSettings:
		return "It is hidden. It holds Obsidian's settings and plugins, which can have keys in them."
	case name == ".trash":
		return "It is hidden. It holds the notes that were deleted in Obsidian."
	case source.IsClutter(name):
		return "It is macOS's or Windows' own record of a folder."
	case strings.HasPrefix(name, "."):
		return "It is hidden."
	case isFolder && library.NamesPrivateNotes(name):
		return "It holds private notes, which do not belong in Recall."
	}
	return ""
}

func isEntered(folder string) bool { return whyNot(path.Base(folder), true) == "" }

// exclusion returns the outermost part of an item's path that is left out, and why.
func exclusion(item source.Item) (name, cause string) {
	if item.Type.IsDir() {
		item.Name += "/"
	}
	for segment := range strings.SplitAfterSeq(item.Name, "/") {
		name += segment
		base, isFolder := strings.CutSuffix(segment, "/")
		if cause := whyNot(base, isFolder); cause != "" && base != ".." {
			return name, cause
		}
	}
	switch {
	case item.Err != nil:
		return name, failed(item.Err).Cause
	case !item.Type.IsRegular() && !item.Type.IsDir():
		return name, "It is a link or a special file."
	}
	return name, ""
}

// sift returns the files to import, and reports the rest. A folder that is left out is named once.
func sift(items []source.Item, report *Report) (files []source.Item) {
	report.LeftOut = []LeftOut{}
	filled, named := map[string]bool{}, map[string]bool{}
	for _, item := range items {
		for folder := path.Dir(item.Name); !filled[folder]; folder = path.Dir(folder) {
			filled[folder] = true
		}
	}
	for _, item := range items {
		name, cause := exclusion(item)
		if cause == "" && item.Type.IsDir() && !filled[item.Name] && item.Name != library.Root {
			cause = "It is an empty folder."
		}
		switch {
		case cause != "" && !named[name]:
			named[name] = item.Err == nil // names that could not be decoded may look alike
			report.count(name, Imported{leftOut, cause})
		case cause == "" && !item.Type.IsDir():
			files = append(files, item)
		}
	}
	return files
}

func readFile(item source.Item, into string) (file File, err error) {
	if file.Path, err = library.FilePath(pathOf(item.Name, into)); err != nil {
		return file, err
	}
	content, size, modified, err := item.Open()
	if err != nil {
		return file, err
	}
	defer content.Close()
	if err := library.CheckSize(file.Path, size); err != nil {
		return file, err
	}
	if modified.Before(time.Now()) && modified.Unix() > 0 {
		file.Modified = modified
	}
	file.Content, err = io.ReadAll(io.LimitReader(content, library.MaxAttachment+1))
	return file, cmp.Or(err, library.CheckSize(file.Path, int64(len(file.Content))))
}

// ownFolder is where a source goes that brings a name: under that name, if it can be a folder's.
func ownFolder(name string) string {
	if folder, err := folderPath(name); err == nil && folder != library.Root && name != "managed" {
		return cmp.Or(folder, library.Docs)
	}
	return library.Docs
}

// isWrapper reports whether the one folder of a zip or an upload is no part of its files' paths. That of an export is,
// and so is one that must be left out.
func isWrapper(folder string) bool {
	return folder != library.Root && !library.NamesPrivateNotes(folder)
}

// fromZip is the import of an archive. One that only wraps a folder is the import of that folder.
func fromZip(name string, archive io.ReaderAt, size int64, language string) (importing, error) {
	items, err := source.Zip(archive, size, language)
	items, folder := source.Unwrap(items, isWrapper)
	fallback := ownFolder(cmp.Or(folder, strings.TrimSuffix(name, path.Ext(name))))
	return importing{items: items, identity: zipIdentity(name), fallback: fallback}, err
}

// These start the identity of a source that is known by its name alone.
const (
	zipSource    = "zip:"
	uploadSource = "upload:"
)

// A zip is known by its name alone, since a browser tells no more.
func zipIdentity(name string) string { return zipSource + name }
