package workflow

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"

	"github.com/nexusd/nexusd/sdk"
)

const (
	pageSize = 100
	// A model merges this many templates well.
	minMerged = 2
	maxMerged = 3
)

func checkName(argument, name string) error {
	if name == "" {
		return sdk.Invalidf("%s is required.", argument)
	}
	if !isName(name) {
		return sdk.Errorf(codeNotFound,
			"No template has the %s %.140q. The action list shows those that exist.", argument, name)
	}
	return nil
}

func checkNames(id, version string) error {
	return cmp.Or(checkName("template_id", id), checkName("template_version", version))
}

// get returns a version, or the active one if version is empty.
func get(ctx context.Context, id, version string) (template, error) {
	if version == "" {
		return getActive(ctx, id)
	}
	if err := checkNames(id, version); err != nil {
		return template{}, err
	}
	return getVersion(ctx, id, version)
}

func getVersion(ctx context.Context, id, version string) (template, error) {
	t, stored, err := load[template](ctx, versionKey(id, version))
	if err == nil && stored == 0 {
		err = sdk.Errorf(codeNotFound,
			"There is no version %s of a template %s. The action list shows those that exist.", version, id)
	}
	return t, err
}

func getActive(ctx context.Context, id string) (template, error) {
	if err := checkName("template_id", id); err != nil {
		return template{}, err
	}
	for {
		f, _, err := load[family](ctx, familyKey(id))
		switch {
		case err != nil:
			return template{}, err
		case f.Versions == 0:
			return template{}, sdk.Errorf(codeNotFound,
				"There is no template %s. The action list shows those that exist.", id)
		case f.Active == nil:
			return template{}, sdk.Errorf(codeNotActive,
				"Every version of %s is retired. To read one, get it with a template_version, such as %s.", id,
				f.Highest.Version)
		}
		// It may have been replaced between the two reads.
		if t, err := getVersion(ctx, id, f.Active.Version); err != nil || t.Status == active {
			return t, err
		}
	}
}

// getMany returns the active versions of ids, in their order.
func getMany(ctx context.Context, ids []string) (templates []template, err error) {
	var distinct []string
	for _, id := range ids {
		id = clean(id)
		if id != "" && len(distinct) <= maxMerged && !slices.Contains(distinct, id) {
			distinct = append(distinct, id)
		}
	}
	if len(distinct) < minMerged || len(distinct) > maxMerged {
		return nil, sdk.Invalidf(
			"template_ids needs %d or %d different ids. For one template, use get.", minMerged, maxMerged)
	}
	templates = make([]template, len(distinct))
	for i, id := range distinct {
		if templates[i], err = getActive(ctx, id); err != nil {
			return nil, err
		}
	}
	return templates, nil
}

type listing struct {
	envelope
	Templates  []summary `json:"templates"`
	Count      int       `json:"count"`
	Total      int       `json:"total"`
	NextOffset int       `json:"next_offset,omitempty"`
}

// list returns up to size of the versions that have status. With no status, it has one entry for each id.
func (r *registry) list(ctx context.Context, status string, offset, size int) (listing, error) {
	c, err := r.catalog(ctx)
	if err != nil {
		return listing{}, err
	}
	l := listing{envelope: envelopeOf("list"), Templates: []summary{}}
	offset = max(offset, 0)
	for _, f := range c.families {
		overview := f.overview()
		entries := []summary{overview}
		count := 1
		switch {
		case status == retired:
			count = overview.RetiredCount
		case status == active && f.Active == nil:
			continue
		case status == active:
			entries[0] = *f.Active
		}
		skip := max(offset-l.Total, 0)
		remaining := size - len(l.Templates)
		l.Total += count
		if skip >= count || remaining == 0 {
			continue
		}
		if status == retired {
			if entries, err = retiredVersions(ctx, overview.ID); err != nil {
				return listing{}, err
			}
		}
		l.Templates = append(l.Templates, entries[skip:min(skip+remaining, count)]...)
	}
	l.Count = len(l.Templates)
	if offset+l.Count < l.Total {
		l.NextOffset = offset + l.Count
	}
	return l, nil
}

// retiredVersions puts the lowest first. Nothing is deleted, so there are at least as many as any catalog has counted.
func retiredVersions(ctx context.Context, id string) (versions []summary, err error) {
	for entry, err := range sdk.Scan(ctx, sdk.Range{Prefix: versionKey(id, "")}) {
		if err != nil {
			return nil, err
		}
		var t template
		if err := json.Unmarshal(entry.Value, &t); err != nil {
			return nil, errDamaged(entry.Key, err)
		}
		if t.Status == retired {
			versions = append(versions, t.summary())
		}
	}
	slices.SortStableFunc(versions, func(a, b summary) int { return compareVersions(a.Version, b.Version) })
	return versions, nil
}
