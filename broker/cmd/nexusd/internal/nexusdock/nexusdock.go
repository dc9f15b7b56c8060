// Package nexusdock reads NexusDock's folders, and hands what is in them to the
// plugins' import routes. It only reads, and writes no file. docs/guides/migration.md is its manual.
package nexusdock

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/plugins/evolution"
	"github.com/nexusd/nexusd/plugins/recall"
	"github.com/nexusd/nexusd/plugins/workflow"
	"github.com/nexusd/nexusd/sdk"
)

// Import is one run. Either folder may be missing, and so may the identity.
type Import struct {
	RecallDir, DataDir, IdentityFile string
	DryRun                           bool
	// Overwrite lets documents and records win over what was changed or removed here.
	Overwrite bool
	// Do makes one request with a JSON body and answer.
	Do func(ctx context.Context, method, path string, body, answer any) error
	// Progress is told how many files are done.
	Progress func(done, total int)
}

// item is a file that goes to a plugin by itself.
type item struct {
	from  *folder
	name  string
	route string // the path of a POST
	tally *Tally
	// request makes the route's body of the file.
	request func(file) (map[string]any, error)
}

// Run reports what it has done even if it fails. What is wrong with one file is no failure.
func (m Import) Run(ctx context.Context) (*Report, error) {
	report := &Report{DryRun: m.DryRun, LeftOut: []Remark{}, Kept: []Remark{}, Adjusted: []Remark{}}
	keys, err := readIdentityFile(m.IdentityFile)
	if err != nil {
		return report, err
	}
	var items []item
	var documents *folder
	if m.RecallDir != "" {
		if documents, err = openRecallDir(m.RecallDir, report); err != nil {
			return report, err
		}
		defer documents.Close()
		items = append(records(documents, m.Overwrite), privateNotes(documents, keys)...)
	}
	if m.DataDir != "" {
		data, err := openDataDir(m.DataDir, report)
		if err != nil {
			return report, err
		}
		defer data.Close()
		items = append(items, templates(data)...)
	}
	done := 0
	if documents != nil {
		err := m.sendDocuments(ctx, documents, func(sent, total int) {
			done = sent
			m.Progress(sent, total+len(items))
		})
		if err != nil {
			return report, err
		}
	}
	for i, it := range items {
		if err := m.send(ctx, it); err != nil {
			return report, err
		}
		m.Progress(done+i+1, done+len(items))
	}
	return report, nil
}

func (m Import) sendDocuments(ctx context.Context, from *folder, progress func(done, total int)) error {
	dir, err := filepath.Abs(from.Name())
	if err == nil {
		dir, err = filepath.EvalSymlinks(dir)
	}
	if err != nil {
		return err
	}
	send := func(ctx context.Context, batch recall.Batch) (answer recall.ImportAnswer, err error) {
		err = m.Do(ctx, http.MethodPost, recall.ImportPath, batch, &answer)
		return answer, err
	}
	source := recall.Folder{Files: from.FS(), Path: dir, Send: send, Progress: progress}
	sent, err := source.Migrate(ctx, isNoDocument, m.DryRun, m.Overwrite)
	from.report.Recall = Tally{sent.Created, sent.Updated, sent.Unchanged, len(sent.Kept)}
	for _, kept := range sent.Kept {
		from.report.Kept = append(from.report.Kept, from.remark(kept.File, kept.Cause))
	}
	for _, moved := range sent.Moved {
		from.report.Adjusted = append(from.report.Adjusted, from.remark(moved.File, moved.Cause))
	}
	for _, left := range sent.LeftOut {
		from.leaveOut(left.File, explain(left.File, left.Cause))
	}
	return from.refused(".", "Its documents are not all imported. ", err)
}

func (m Import) send(ctx context.Context, it item) error {
	var body map[string]any
	f, err := it.from.read(it.name)
	if err == nil {
		body, err = it.request(f)
	}
	if err != nil {
		it.from.leaveOut(it.name, causeOf(err))
		return nil
	}
	body["dry_run"] = m.DryRun
	var answer struct{ Outcome, Cause string }
	if err := m.Do(ctx, http.MethodPost, it.route, body, &answer); err != nil {
		return it.from.refused(it.name, "", err)
	}
	it.from.report.count(it.tally, answer.Outcome, it.from.remark(it.name, answer.Cause))
	return nil
}

// brokerFailures are errors that are not the file's fault.
var brokerFailures = []fault.Code{
	fault.PluginUnavailable, fault.Unavailable, fault.NotFound, fault.Internal, fault.Cancelled, sdk.Failed,
	sdk.QuotaExceeded, fault.DiskFull, "PRIVATE_NOTES_AGE_IDENTITY_INVALID",
}

// refused reports the broker's refusal of name. It returns any other error, after which nothing would get through.
func (f *folder) refused(name, preface string, err error) error {
	refusal, ok := errors.AsType[*fault.Error](err)
	if !ok {
		return err
	}
	f.leaveOut(name, preface+refusal.Message)
	f.report.Incomplete = f.report.Incomplete || slices.Contains(brokerFailures, refusal.Code)
	return nil
}

// Report is what an import did, or in a dry run would do.
type Report struct {
	DryRun    bool  `json:"dry_run"`
	Recall    Tally `json:"recall"`
	Evolution Tally `json:"evolution"`
	Workflow  Tally `json:"workflow"`
	Notes     Tally `json:"notes"`
	// Kept gave way to what is here. Adjusted came in, but not quite as they were.
	Kept     []Remark `json:"kept"`
	Adjusted []Remark `json:"adjusted"`
	LeftOut  []Remark `json:"left_out"`
	// Incomplete says that the broker could not take files that may be sound.
	Incomplete bool `json:"incomplete"`
}

// Tally counts the files of one kind.
type Tally struct {
	Imported  int `json:"imported"`
	Updated   int `json:"updated"`
	Unchanged int `json:"unchanged"`
	Kept      int `json:"kept"`
}

// Remark says why something happened to a file.
type Remark struct {
	File  string `json:"file"`
	Cause string `json:"cause"`
}

func (r *Report) count(tally *Tally, outcome string, remark Remark) {
	switch outcome {
	case "imported":
		tally.Imported++
	case "updated":
		tally.Updated++
	case "unchanged":
		tally.Unchanged++
	default:
		tally.Kept++
		r.Kept = append(r.Kept, remark)
		return
	}
	if remark.Cause != "" {
		r.Adjusted = append(r.Adjusted, remark)
	}
}

func templates(from *folder) (items []item) {
	var names []string
	var interrupted string
	from.walk(".", func(name string) bool {
		switch {
		case isJSONIn(publishedDir, name):
			names = append(names, name)
		case strings.EqualFold(name, intentName):
			interrupted = interruptedPublish(from, name)
		default:
			return false
		}
		return true
	})
	// NexusDock would let that version retire the others, so it goes last.
	var last []item
	for _, name := range names {
		latest := strings.EqualFold(path.Base(name), interrupted)
		it := item{from, name, workflow.ImportPath, &from.report.Workflow,
			func(f file) (map[string]any, error) {
				template, err := f.object()
				return map[string]any{"template": template, "modified": f.modified, "latest": latest}, err
			}}
		if latest {
			last = append(last, it)
		} else {
			items = append(items, it)
		}
	}
	return append(items, last...)
}

// interruptedPublish returns the file name of the version that was being published.
func interruptedPublish(from *folder, name string) string {
	var intent struct{ ID, Version string }
	var object json.RawMessage
	f, err := from.read(name)
	if err == nil {
		object, err = f.object()
	}
	if err == nil && json.Unmarshal(object, &intent) != nil {
		err = problem("Its id and version are not text.")
	}
	if err != nil {
		from.leaveOut(name, causeOf(err))
		return ""
	}
	return intent.ID + "@" + intent.Version + ".json"
}

func records(from *folder, overwrite bool) (items []item) {
	from.walk(recordsDir, func(name string) bool {
		if !isJSONIn(recordsDir, name) {
			return false
		}
		items = append(items, item{from, name, evolution.ImportPath, &from.report.Evolution,
			func(f file) (map[string]any, error) {
				record, err := f.object()
				return map[string]any{"record": record, "overwrite": overwrite}, err
			}})
		return true
	})
	return items
}
