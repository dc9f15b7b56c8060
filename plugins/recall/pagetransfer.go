package recall

import (
	"cmp"
	"context"
	"encoding/base64"
	"io"
	"net/http"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/text/cases"
	textlanguage "golang.org/x/text/language"

	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/plugins/recall/internal/source"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/page"
)

// spoolLife is how long an unfinished upload and an exported zip are kept.
const spoolLife = time.Hour

// transfers has a user's one upload in the console, and their latest import or export. Each runs within its form's
// request.
type transfers struct {
	mu     sync.Mutex
	upload *upload
	latest transfer
}

func (r *recall) transfersOf(req *http.Request) *transfers {
	own, _ := r.transfers.LoadOrStore(sdk.CallerOf(req.Context()).User.ID, &transfers{})
	return own.(*transfers)
}

func (r *recall) expireTransfers(before time.Time) {
	for _, own := range r.transfers.Range {
		own.(*transfers).expire(before)
	}
}

// upload is what has arrived of the files that a browser sends in pieces.
type upload struct {
	id      string
	spool   *spool
	touched time.Time
}

// transfer is an import or an export, as its page shows it.
type transfer struct {
	// Name is that of the folder or the zip. It is empty if there was no transfer yet.
	Name              string
	Exporting, Active bool
	Done, Total       int
	Report            Report
	// Failure is why it stopped.
	Failure string
	Ended   time.Time
	// ZipSize is zero if there is no zip to download.
	ZipSize int64

	zip *spool
}

func (t *transfers) dropUpload() {
	if t.upload != nil {
		t.upload.spool.drop()
	}
	t.upload = nil
}

func (t *transfers) dropZip() {
	if t.latest.zip != nil {
		t.latest.zip.drop()
	}
	t.latest.zip, t.latest.ZipSize = nil, 0
}

// expire frees the disk of what was last used before a time.
func (t *transfers) expire(before time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.upload != nil && t.upload.touched.Before(before) {
		t.dropUpload()
	}
	if t.latest.Ended.Before(before) {
		t.dropZip()
	}
}

var errUploadLost = sdk.Errorf(sdk.Conflict,
	"The upload was interrupted by another, or by a restart. Nothing was imported; try again.")

// addPiece may be repeated for the same piece. A first piece replaces any other upload.
func (t *transfers) addPiece(ctx context.Context, all *spools, id string, offset int64, piece []byte) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if offset == 0 {
		spool, err := all.open(ctx)
		if err != nil {
			return err
		}
		t.dropUpload()
		t.upload = &upload{id: id, spool: spool}
	}
	u, end := t.upload, offset+int64(len(piece))
	switch {
	case u == nil || u.id != id || offset > u.spool.size:
		return errUploadLost
	case end > maxSpool:
		return errSpoolFull
	}
	if _, err := u.spool.WriteAt(piece, offset); err != nil {
		t.dropUpload()
		return err
	}
	u.touched = time.Now()
	return nil
}

// takeUpload hands over an upload, whose spool the caller must drop.
func (t *transfers) takeUpload(id string) (*upload, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	u := t.upload
	if u == nil || u.id != id {
		return nil, errUploadLost
	}
	t.upload = nil
	return u, nil
}

func (t *transfers) current() transfer {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.latest
}

var errBusy = sdk.Errorf(sdk.Conflict, "Another import or export is running. Try again when it has ended.")

// run shows the progress of work, and then what it has made of the transfer. Its failure is shown there too.
func (t *transfers) run(started transfer, work func(*transfer, func(done, total int)) error) error {
	t.mu.Lock()
	if t.latest.Active {
		t.mu.Unlock()
		return errBusy
	}
	t.dropZip()
	t.latest = started
	t.latest.Active = true
	t.mu.Unlock()
	defer func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		started.Ended = time.Now()
		t.latest = started
	}()
	err := work(&started, func(done, total int) {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.latest.Done, t.latest.Total = done, total
	})
	if err != nil {
		started.Failure = sdk.Message(err)
	}
	return nil
}

func languageLabel(language string) string {
	return cases.Title(textlanguage.English).String(strings.ReplaceAll(language, "-", " "))
}

func (r *recall) showTransfer(w http.ResponseWriter, req *http.Request, problem error) error {
	view := struct {
		transfer
		Folder    string
		Languages []string
		// Rows has the conflicts, which are Conflicts of them, and then what was left out.
		Rows      []LeftOut
		Conflicts int
		Pager     page.Pager
	}{transfer: r.transfersOf(req).current(), Folder: req.FormValue("from"), Languages: source.Languages()}
	rows := slices.Concat(view.Report.Kept, view.Report.LeftOut)
	view.Pager = page.Paginate(req, len(rows), rowsPerPage)
	view.Rows, view.Conflicts = rows[view.Pager.Start:view.Pager.End], len(view.Report.Kept)-view.Pager.Start
	return templates().For(req).ShowProblem(w, "transfer.html", view, problem)
}

func (r *recall) submitTransfer(w http.ResponseWriter, req *http.Request) (err error) {
	switch {
	case req.PostFormValue("do") == "export":
		err = r.exportForDownload(req)
	case sdk.CallerOf(req.Context()).ReadOnly:
		err = errReadOnly
	case req.PostFormValue("upload") == "":
		err = sdk.Invalidf("Uploading needs JavaScript. Without it, use nexusd recall import.")
	case req.PostForm.Has("piece"):
		err = r.receivePiece(req)
	default:
		err = r.importUpload(req)
	}
	if err != nil {
		return err
	}
	return page.Done(w, transferPage, "")
}

// receivePiece checks the rest of the form too, so that a mistake in it costs no whole upload.
func (r *recall) receivePiece(req *http.Request) error {
	_, err := folderPath(req.PostFormValue("into"))
	piece, errPiece := base64.StdEncoding.DecodeString(req.PostFormValue("piece"))
	offset, errOffset := strconv.ParseUint(req.PostFormValue("offset"), 10, 62)
	total, errTotal := strconv.ParseUint(req.PostFormValue("total"), 10, 62)
	switch {
	case err != nil:
		return page.At("into", err)
	case cmp.Or(errPiece, errOffset, errTotal, source.CheckLanguage(req.PostFormValue("language"))) != nil:
		return sdk.Invalidf("The form is damaged. Load the page again.")
	case total > maxSpool:
		return errSpoolFull
	case offset == 0 && r.transfersOf(req).current().Active:
		return errBusy
	}
	return r.transfersOf(req).addPiece(req.Context(), &r.spools, req.PostFormValue("upload"), int64(offset), piece)
}

func (r *recall) importUpload(req *http.Request) error {
	u, err := r.transfersOf(req).takeUpload(req.PostFormValue("upload"))
	if err != nil {
		return err
	}
	defer u.spool.drop()
	files, err := source.Upload(u.spool, u.spool.size)
	if err != nil || len(files) == 0 {
		return cmp.Or(err, sdk.Invalidf("Choose a folder or a zip."))
	}
	var in importing
	name, _, isFolder := strings.Cut(files[0].Name, "/")
	if isFolder {
		in = fromUpload(name, files)
	} else if in, err = fromZip(name, files[0].Content, files[0].Size, req.PostFormValue("language")); err != nil {
		return page.At("zip", err)
	}
	in.into, in.options.Overwrite = req.PostFormValue("into"), req.PostForm.Has("overwrite")
	return r.transfersOf(req).run(transfer{Name: name}, func(t *transfer, progress func(done, total int)) (err error) {
		in.progress = progress
		t.Report, err = r.importAll(req.Context(), in)
		return err
	})
}

// fromUpload is the import of a folder that a browser has sent, and of which it tells only the name.
func fromUpload(name string, files []source.Uploaded) importing {
	in := importing{identity: uploadSource + name, fallback: ownFolder(name)}
	for _, file := range files {
		if isWrapper(name) {
			file.Name = strings.TrimPrefix(file.Name, name+"/")
		}
		in.items = append(in.items, file.Item())
	}
	return in
}

func (r *recall) exportForDownload(req *http.Request) error {
	ctx := req.Context()
	out, err := r.planExport(ctx, req.PostFormValue("from"))
	if err == nil && len(out.paths) == 0 {
		err = sdk.Errorf(sdk.NotFound, "Recall is empty, so there is nothing to export.")
	}
	if err != nil {
		return page.At("from", err)
	}
	// The time keeps this zip apart from every other, whose older files must not pass for edits of these.
	name := path.Base(cmp.Or(out.from, library.Root)) + time.Now().UTC().Format("-20060102-150405.zip")
	started := transfer{Name: name, Exporting: true}
	return r.transfersOf(req).run(started, func(t *transfer, progress func(int, int)) error {
		spool, err := r.spools.open(ctx)
		if err != nil {
			return err
		}
		out.progress = progress
		if t.Report, err = r.exportToZip(ctx, out, name, spool); err != nil {
			spool.drop()
			return err
		}
		t.zip, t.ZipSize = spool, spool.size
		return nil
	})
}

func (r *recall) serveZip(w http.ResponseWriter, req *http.Request) error {
	t := r.transfersOf(req).current()
	if t.zip == nil || t.Name != req.FormValue("name") {
		return sdk.Errorf(sdk.NotFound, "That zip is no longer kept. Export again.")
	}
	if err := sdk.Audit(req.Context(), "download", t.Name); err != nil {
		return err
	}
	offer(w, t.Name, t.ZipSize)
	_, _ = io.Copy(w, io.NewSectionReader(t.zip, 0, t.ZipSize)) // the browser sees that the length is wrong
	return nil
}
