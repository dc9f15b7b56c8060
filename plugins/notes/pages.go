package notes

import (
	"context"
	"embed"
	"net/http"
	"strconv"
	"strings"
	"sync"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/page"
)

const (
	listPage     = "/notes"
	rowsPerPage  = 50
	tagSeparator = ", "
)

//go:embed pages
var pageFiles embed.FS

var templates = sync.OnceValue(func() page.Templates {
	return page.Parse(pageFiles, "pages/*.html", nil)
})

// Only a POST can bring a note's text, so no link, prefetch or reload of a list does.
func addPages(p *sdk.Plugin, all *vaults) {
	own := func(method func(*vault, http.ResponseWriter, *http.Request) error) page.Handler {
		return func(w http.ResponseWriter, r *http.Request) error { return method(all.of(r.Context()), w, r) }
	}
	p.AddPage(sdk.Page{Path: listPage, Title: "Private notes", Members: true}, page.Routes(map[string]page.Handler{
		"GET " + listPage:            own((*vault).showList),
		"GET " + listPage + "/new":   showNew,
		"POST " + listPage + "/new":  own((*vault).submitEditor),
		"GET " + listPage + "/{id}":  own((*vault).serveNote),
		"POST " + listPage + "/{id}": own((*vault).serveNote),
	}))
}

func pageOfNote(id string) string { return listPage + "/" + id }

type listView struct {
	report
	Query string
	Rows  []summary
	Pager page.Pager
	// Cut says that the search has found as many as it returns.
	Cut bool
	// ChoosesKey says that identity_file is the reader's to set.
	ChoosesKey bool
}

func (v *vault) showList(w http.ResponseWriter, r *http.Request) (err error) {
	ctx := r.Context()
	view := listView{Query: oneLine(r.FormValue("q"))}
	view.ChoosesKey = sdk.UserID(ctx) == sdk.FirstUser && sdk.CallerOf(ctx).Kind == sdk.OwnerCaller
	view.report, err = v.status(ctx, "check", 0)
	if sdk.Code(err) == codeIdentityInvalid {
		return templates().ShowProblem(w, "locked.html", view, err)
	}
	if err != nil {
		return err
	}
	if view.Query != "" {
		found, problem := v.search(ctx, view.Query, maxResults)
		view.Rows, view.Cut = found.Results, found.Count == maxResults
		return templates().ShowProblem(w, "list.html", view, problem)
	}
	x, err := v.open(ctx)
	if err != nil {
		return err
	}
	notes := x.sorted()
	view.Pager = page.Paginate(r, len(notes), rowsPerPage)
	view.Rows = pageOf(notes[view.Pager.Start:view.Pager.End], 0).Notes
	return templates().Show(w, "list.html", view)
}

func (v *vault) byID(ctx context.Context, id string) (*note, error) {
	x, err := v.open(ctx)
	if err != nil {
		return nil, err
	}
	for _, n := range x.byPath {
		if n.id == id {
			return n, nil
		}
	}
	return nil, sdk.Errorf(sdk.NotFound, "There is no such note. It may have been deleted.")
}

type noteView struct {
	Note    summary
	Damaged bool
	// Revealed is nil until the user asks.
	Revealed *editor
}

func (v *vault) serveNote(w http.ResponseWriter, r *http.Request) error {
	ctx := r.Context()
	do := r.PostFormValue("do")
	if do == "save" {
		return v.submitEditor(w, r)
	}
	n, err := v.byID(ctx, r.PathValue("id"))
	if err != nil {
		return err
	}
	view := noteView{Note: n.summarize(0), Damaged: n.damaged}
	switch do {
	case "reveal", "edit":
		if view.Revealed, err = v.reveal(ctx, n); err == nil && do == "edit" {
			return templates().Show(w, "editor.html", view.Revealed)
		}
	case "delete":
		if _, err = v.delete(ctx, n.Path, true); err == nil {
			return page.Done(w, listPage, "The note is deleted.")
		}
	}
	return templates().ShowProblem(w, "note.html", view, err)
}

// editor is a note as the fields of a form. ID is empty for a new one.
type editor struct {
	ID, Folder, Title, Summary, Tags, Text string
	// Others is the rest of the front matter, as YAML.
	Others string
	Seen   uint64
	// Refused means that the form holds unsaved text. Outdated means that the user has not seen the version in Seen.
	Refused, Outdated bool
}

// reveal reads a note into an editor. The read is audited.
func (v *vault) reveal(ctx context.Context, n *note) (*editor, error) {
	read, err := v.read(ctx, n.Path, maxBody)
	if err != nil {
		return nil, err
	}
	fields, body := splitDocument(read.Content)
	m, err := describe(fields)
	if err != nil || len(fields) == 0 { // an imported one may have its metadata in the index alone
		m = n.metadata
	}
	e := &editor{
		ID: n.id, Title: m.Title, Summary: m.Summary, Tags: strings.Join(m.Tags, tagSeparator), Text: body,
		Seen: read.stamp,
	}
	for _, name := range leadingFields {
		if name != "type" || fields.isWhole() {
			delete(fields, name)
		}
	}
	if len(fields) == 0 {
		return e, nil
	}
	others, err := writeFrontMatter(fields)
	e.Others = string(others)
	return e, err
}

func editorFromForm(r *http.Request) editor {
	seen, _ := strconv.ParseUint(r.PostFormValue("seen"), 10, 64) // a new note has none
	return editor{
		ID: r.PathValue("id"), Folder: r.PostFormValue("folder"), Title: r.PostFormValue("title"),
		Summary: r.PostFormValue("summary"), Tags: r.PostFormValue("tags"), Text: page.Text(r, "text"),
		Others: page.Text(r, "others"), Seen: seen, Refused: true,
	}
}

// save makes a new note if old has no path. It sends whole front matter, so that an emptied field is
// removed, and a text that starts with "---" stays text.
func (v *vault) save(ctx context.Context, e editor, old metadata) (writeReceipt, error) {
	fields := frontMatter{}
	if strings.TrimSpace(e.Others) != "" {
		fields = parseFrontMatter(e.Others)
		if fields == nil {
			return writeReceipt{}, sdk.Errorf(codeMetadataInvalid,
				"The other fields must be lines of YAML such as “pin: 0012”, each name once, and without comments "+
					"or anchors.")
		}
	}
	tags := old.Tags // a client's may have commas in them
	if e.Tags != strings.Join(tags, tagSeparator) {
		tags = strings.Split(oneLine(e.Tags), ",")
	}
	fields["title"] = quoted(oneLine(e.Title))
	fields["summary"] = quoted(oneLine(e.Summary))
	fields["tags"] = quotedList(tags)
	if fields["type"] == nil {
		fields["type"] = bare(noteType)
	}
	content, err := joinDocument(fields, e.Text)
	if err != nil {
		return writeReceipt{}, err
	}
	in := input{Path: old.Path, Category: e.Folder, Content: string(content), Confirmed: true, seen: e.Seen}
	in.Overwrite = old.Path != ""
	return v.write(ctx, in)
}

func showNew(w http.ResponseWriter, _ *http.Request) error {
	return templates().Show(w, "editor.html", editor{Folder: defaultCategory})
}

func (v *vault) submitEditor(w http.ResponseWriter, r *http.Request) (err error) {
	e := editorFromForm(r)
	old := &note{}
	if e.ID != "" {
		old, err = v.byID(r.Context(), e.ID)
	}
	var written writeReceipt
	if err == nil {
		written, err = v.save(r.Context(), e, old.metadata)
	}
	switch sdk.Code(err) {
	case "":
		return page.Done(w, pageOfNote(written.ID), "The note is saved.")
	case codeExists: // the original advice of this and the next is for a model
		err = page.At("title", sdk.Errorf(sdk.Conflict,
			"That folder already has a note with this title. Choose another title or folder."))
	case codeMissingPath:
		err = page.At("title", sdk.Errorf(codeMissingPath, "The title needs a letter or a digit."))
	case codeMissingContent, sdk.TooLarge:
		err = page.At("text", err)
	case codeMetadataInvalid:
		err = page.At("others", err)
	case codeChanged:
		e.Seen, e.Outdated = old.stamp(), true
	case sdk.NotFound:
		e.ID = ""
		e.Seen = 0
		e.Folder = defaultCategory
		err = sdk.Errorf(sdk.NotFound, "The note has been deleted meanwhile. You can save your text as a new one.")
	}
	return templates().ShowProblem(w, "editor.html", e, err)
}
