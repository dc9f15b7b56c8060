package evolution

import (
	"cmp"
	"context"
	"net/http"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/plugins/evolution/internal/lifecycle"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/page"
)

const (
	recordsOfAPage = 50
	// A filter offers this many values, of up to this many bytes.
	maxChoices, maxChoiceBytes = 200, 200
)

// filter is one field by which records can be selected.
type filter struct {
	Name, Chosen string
	Choices      []string
}

func filterBy(r *http.Request, name string, all []Record, field func(Record) string) filter {
	f := filter{Name: name, Chosen: r.FormValue(name)}
	for _, record := range all {
		if value := field(record); value != "" && len(value) <= maxChoiceBytes && len(f.Choices) < maxChoices && !slices.Contains(f.Choices, value) {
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
	pager := page.Paginate(r, len(found), recordsOfAPage)
	return templates.ShowProblem(w, "records.html", map[string]any{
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
		return templates.ShowProblem(w, "removal", r.PathValue("id"), err)
	}
	if err != nil {
		return err
	}
	return templates.Show(w, "record.html", map[string]any{"Record": record, "Devices": deviceNames(r.Context())})
}

func submitRemoval(w http.ResponseWriter, r *http.Request) error {
	if err := lifecycle.Remove(r.Context(), r.PathValue("id")); err != nil {
		return err
	}
	return page.Done(w, recordsPage, "The record is removed.")
}
