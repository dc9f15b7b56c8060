package workflow

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/sdk/vectors"
)

const (
	// A page of the largest templates stays within 2 MiB.
	changesPage = 32
	// More are asked for than shown, since keywords and type reorder them.
	maxNeighbours = 5 * maxCandidates
)

// changes tells the vector plugin what to embed: one item for each id, deleted while no version is active.
func (r *registry) changes(ctx context.Context, after uint64) (vectors.Changes, error) {
	c, err := r.catalog(ctx)
	if err != nil {
		return vectors.Changes{}, err
	}
	// The scan may have seen one change past the head and missed an earlier one, so those wait for the next call.
	changed := slices.DeleteFunc(slices.Clone(c.families), func(f *cachedFamily) bool {
		return f.Sequence <= after || f.Sequence > c.head.Sequence
	})
	slices.SortFunc(changed, func(a, b *cachedFamily) int { return cmp.Compare(a.Sequence, b.Sequence) })
	page := vectors.Changes{Items: []vectors.Item{}, Total: len(c.active)}
	for _, f := range changed[:min(len(changed), changesPage)] {
		item := vectors.Item{ID: f.Highest.ID, Sequence: f.Sequence, Deleted: f.Active == nil}
		if f.Active != nil {
			t, err := getVersion(ctx, f.Active.ID, f.Active.Version)
			if err != nil {
				return vectors.Changes{}, err
			}
			item.Title = t.Title
			item.Text = embeddedText(t)
		}
		page.Items = append(page.Items, item)
	}
	return page, nil
}

func embeddedText(t template) string {
	lines := []string{t.Description, strings.Join(t.Match.Keywords, ", ")}
	for _, s := range t.Steps {
		lines = append(lines, "- "+s.Title)
	}
	for _, condition := range t.Conditions {
		lines = append(lines, "- "+condition)
	}
	return strings.TrimSpace(strings.Join(lines, "\n"))
}

// neighbours are the templates nearest to a goal, by id.
type neighbours map[string]vectors.Hit

func (r *registry) nearest(ctx context.Context, goal string) (neighbours, vectors.Status) {
	if goal == "" {
		return nil, r.vectorStatus(ctx)
	}
	answer := r.vectors.Search(ctx, vectors.Query{Text: goal, Limit: maxNeighbours})
	near := neighbours{}
	for _, hit := range answer.Hits {
		near[hit.ID] = hit
	}
	return near, answer.Status
}

// hit ignores the vector of a version that has since been replaced.
func (n neighbours) hit(f *cachedFamily) vectors.Hit {
	if hit := n[f.Active.ID]; hit.Sequence == f.Sequence {
		return hit
	}
	return vectors.Hit{}
}

// vectorStatus does not wait for a vector plugin that is frozen.
func (r *registry) vectorStatus(ctx context.Context) vectors.Status {
	ctx, cancel := context.WithTimeout(ctx, vectors.QueryTimeout)
	defer cancel()
	return r.vectors.Status(ctx, false)
}

func searchable(status vectors.Status) bool {
	return status.State == vectors.Ready || status.State == vectors.Building
}

type vectorState struct {
	Status string `json:"vector_index_status"`
	Items  int    `json:"vector_index_items"`
	Model  string `json:"embedding_model"`
	Note   string `json:"vector_note,omitempty"`
}

// stateOf uses NexusDock's names for an index that is being built.
func stateOf(status vectors.Status) vectorState {
	state := vectorState{string(status.State), status.Items, status.Model, status.Reason}
	switch {
	case !searchable(status):
		state.Note = strings.TrimSpace("Matching uses keywords, type and device only. " + status.Reason)
	case status.State == vectors.Building && status.Items == 0:
		state.Status = "missing"
	case status.State == vectors.Building:
		state.Status = "stale"
	}
	return state
}

type vectorIndex struct {
	Available bool `json:"vector_index_available"`
	vectorState
	Dimension int    `json:"dimension,omitempty"`
	UpdatedAt string `json:"updated_at,omitempty"`
}

func (r *registry) vectorIndex(ctx context.Context) vectorIndex {
	status := r.vectorStatus(ctx)
	return vectorIndex{status.State == vectors.Ready, stateOf(status), status.Dimension, status.UpdatedAt}
}
