package evolution

import (
	"cmp"
	"context"
	"embed"
	"fmt"
	"html/template"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nexusd/nexusd/plugins/evolution/internal/lifecycle"
	"github.com/nexusd/nexusd/plugins/evolution/internal/stage3"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/page"
)

const (
	recordsPage = "/evolution/records"
	stage3Page  = "/evolution/stage3"

	recordsPerPage = 50
	runsPerPage    = 10
	// A filter offers this many values, of up to this many bytes.
	maxChoices     = 200
	maxChoiceBytes = 200
)

//go:embed pages
var pageFiles embed.FS

var templates = sync.OnceValue(func() page.Templates {
	return page.Parse(pageFiles, "pages/*.html",
		template.FuncMap{"clip": clip, "words": words, "parseTime": parseTime, "badgeClass": badgeClass})
})

func addPages(p *sdk.Plugin, job *stage3.Job) {
	s := stage3Pages{job}
	routes := page.Routes(map[string]page.Handler{
		"GET " + recordsPage:            showRecords,
		"GET " + recordsPage + "/{id}":  showRecord,
		"POST " + recordsPage + "/{id}": submitRemoval,
		"GET " + stage3Page:             page.View(s.show).Show,
		"POST " + stage3Page:            page.View(s.show).Submit(s.submit),
	})
	p.AddPage(sdk.Page{Path: recordsPage, Title: "Evolution records", SectionOf: "Recall", Members: true}, routes)
	p.AddPage(sdk.Page{Path: stage3Page, Title: "Stage 3", SectionOf: "Settings: AI & Vector"}, routes)
}

// clip is for lists, since a node may put 512 KiB into any one field.
func clip(limit int, text string) string {
	if start := fmt.Sprintf("%.*s", limit, text); start != text {
		return start + "…"
	}
	return text
}

func words(name string) string { return strings.ReplaceAll(name, "_", " ") }

// parseTime is zero if a node has sent something other than a time.
func parseTime(text string) time.Time {
	parsed, _ := time.Parse(time.RFC3339, text)
	return parsed
}

// badgeClass is the class of a badge: for a record's status, a run's outcome or a candidate's.
func badgeClass(state string) string {
	switch state {
	case "verified", "active", stage3.Completed, "proposed":
		return "good"
	case "provisional", stage3.Running, stage3.Interrupted, "rejected":
		return "warn"
	case "quarantine", stage3.Failed:
		return "bad"
	}
	return ""
}

// filter is one field by which records can be selected.
type filter struct {
	Name, Chosen string
	Choices      []string
}

func filterBy(r *http.Request, name string, all []Record, field func(Record) string) filter {
	f := filter{Name: name, Chosen: r.FormValue(name)}
	for _, record := range all {
		value := field(record)
		if value != "" && len(value) <= maxChoiceBytes && len(f.Choices) < maxChoices &&
			!slices.Contains(f.Choices, value) {
			f.Choices = append(f.Choices, value)
		}
	}
	if f.Chosen != "" && !slices.Contains(f.Choices, f.Chosen) {
		f.Choices = append(f.Choices, f.Chosen)
	}
	slices.Sort(f.Choices)
	return f
}

func oneOrNone(value string) []string {
	if value == "" {
		return nil
	}
	return []string{value}
}

func showRecords(w http.ResponseWriter, r *http.Request) error {
	all, err := lifecycle.Heads(r.Context(), Query{})
	if err != nil {
		return err
	}
	q := Query{
		Text: strings.TrimSpace(r.FormValue("q")), Statuses: oneOrNone(r.FormValue("status")),
		Types: oneOrNone(r.FormValue("type")), Scope: r.FormValue("scope"), Project: r.FormValue("project"),
		Device: r.FormValue("device"),
	}
	found, problem := lifecycle.Heads(r.Context(), q)
	pager := page.Paginate(r, len(found), recordsPerPage)
	return templates().For(r).ShowProblem(w, "records.html", map[string]any{
		"Any": len(all) > 0, "Text": q.Text, "Records": found[pager.Start:pager.End], "Pager": pager,
		"Devices": deviceNames(r.Context()),
		"Filters": []filter{
			{"status", r.FormValue("status"), lifecycle.Statuses},
			filterBy(r, "type", all, func(r Record) string { return r.Type }),
			filterBy(r, "scope", all, func(r Record) string { return r.Scope }),
			filterBy(r, "project", all, func(r Record) string { return r.Project }),
			filterBy(r, "device", all, func(r Record) string { return r.Device }),
		},
	}, problem)
}

// nodeNames are by id.
type nodeNames map[string]string

func deviceNames(ctx context.Context) nodeNames {
	nodes, _ := sdk.Nodes(ctx) // then their ids are shown
	names := nodeNames{}
	for _, node := range nodes {
		names[node.ID] = node.Name
	}
	return names
}

// Of leaves a device that is no node's id as the record has it.
func (n nodeNames) Of(device string) string { return cmp.Or(n[device], device) }

func showRecord(w http.ResponseWriter, r *http.Request) error {
	record, err := lifecycle.Get(r.Context(), r.PathValue("id"))
	if sdk.Code(err) == sdk.Failed { // a damaged one can still be removed
		return templates().For(r).ShowProblem(w, "removal", r.PathValue("id"), err)
	}
	if err != nil {
		return err
	}
	return templates().For(r).Show(w, "record.html",
		map[string]any{"Record": record, "Devices": deviceNames(r.Context())})
}

func submitRemoval(w http.ResponseWriter, r *http.Request) error {
	if sdk.CallerOf(r.Context()).Kind != sdk.OwnerCaller {
		return sdk.Errorf(sdk.Forbidden, "Only an admin may remove a record.")
	}
	if err := lifecycle.Remove(r.Context(), r.PathValue("id")); err != nil {
		return err
	}
	return page.Done(w, recordsPage, "The record is removed.")
}

type stage3Pages struct{ job *stage3.Job }

func (s stage3Pages) show(w http.ResponseWriter, r *http.Request, problem error) error {
	state := s.job.State() // first, so that a run which is over by it is over in the history too
	history, err := s.job.History(r.Context(), struct{}{})
	pager := page.Paginate(r, len(history.Runs), runsPerPage)
	return templates().For(r).ShowProblem(w, "stage3.html", map[string]any{
		"State": state, "History": history, "Due": history.Enabled && !history.NextRunAt.After(time.Now()),
		"Runs": history.Runs[pager.Start:pager.End], "Pager": pager,
	}, cmp.Or(problem, err)) // the settings are still useful without the history
}

func (s stage3Pages) submit(w http.ResponseWriter, r *http.Request) error {
	if r.PostFormValue("do") != "run" {
		return sdk.Invalidf("The form is damaged. Load the page again.")
	}
	if err := s.job.Start(r.Context()); err != nil {
		return err
	}
	return page.Done(w, stage3Page, "The run has begun. It goes on if you leave this page.")
}
