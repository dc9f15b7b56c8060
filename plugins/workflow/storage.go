package workflow

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"

	"github.com/nexusd/nexusd/sdk"
)

const (
	headKey       = "head"
	familyPrefix  = "family/"
	versionPrefix = "version/"

	pageSize = 100
	// A model merges this many templates well.
	minMerged = 2
	maxMerged = 3
)

func familyKey(id string) string { return familyPrefix + id }

func versionKey(id, version string) string { return versionPrefix + id + "/" + version }

// head is written by every change, on condition that it is as it was read. So
// changes happen one at a time, and its version says whether a cache is current.
type head struct {
	Sequence uint64 `json:"sequence"`
	Families int    `json:"families"`
}

// family is what listing and matching need of all the versions of one id.
type family struct {
	// Sequence is that of the family's last change.
	Sequence uint64 `json:"sequence"`
	Versions int    `json:"versions"`
	// Active is nil when all are retired. Match is its rules.
	Active  *summary   `json:"active,omitempty"`
	Match   matchRules `json:"match"`
	Highest summary    `json:"highest"`
}

// addVersion records a version that has just been added or retired.
func (f *family) addVersion(t template) {
	s := t.summary()
	if t.Status == active {
		f.Active, f.Match = &s, t.Match
	} else if f.Active != nil && f.Active.Version == t.Version {
		f.Active, f.Match = nil, matchRules{}
	}
	if f.Highest.ID == "" || compareVersions(t.Version, f.Highest.Version) >= 0 {
		f.Highest = s
	}
}

// overview represents the family in a list: the active version, or else the highest.
func (f family) overview() summary {
	s := f.Highest
	if f.Active != nil {
		s = *f.Active
		s.ActiveCount = 1
	}
	s.VersionCount, s.RetiredCount = f.Versions, f.Versions-s.ActiveCount
	return s
}

// load is sdk.GetJSON with this plugin's error for a damaged value.
func load[T any](ctx context.Context, key string) (T, uint64, error) {
	value, version, err := sdk.GetJSON[T](ctx, key)
	if err != nil && version != 0 {
		err = errDamaged(key, err)
	}
	return value, version, err
}

func errDamaged(key string, cause error) error {
	return sdk.Errorf(codeDamaged,
		"The stored record %q is damaged: %v. Restore the broker's data from a backup.", key, cause)
}

// catalog is an immutable list of every family, as of one head or slightly later.
type catalog struct {
	head        head
	headVersion uint64
	// Both lists are sorted by id.
	families, active []*cachedFamily
}

type cachedFamily struct {
	family
	key     string
	version uint64
	matcher matcher
}

// catalog costs one read while nothing has changed, in this process or another.
func (r *registry) catalog(ctx context.Context) (*catalog, error) {
	h, headVersion, err := load[head](ctx, headKey)
	if err != nil {
		return nil, err
	}
	unchanged := map[string]*cachedFamily{}
	if old := r.cached.Load(); old != nil {
		if old.headVersion == headVersion {
			return old, nil
		}
		for _, f := range old.families {
			unchanged[f.key] = f
		}
	}
	c := &catalog{head: h, headVersion: headVersion}
	for entry, err := range sdk.Scan(ctx, sdk.Range{Prefix: familyPrefix}) {
		if err != nil {
			return nil, err
		}
		known := unchanged[entry.Key]
		if known == nil || known.version != entry.Version {
			var f family
			if err := json.Unmarshal(entry.Value, &f); err != nil {
				return nil, errDamaged(entry.Key, err)
			}
			known = &cachedFamily{f, entry.Key, entry.Version, newMatcher(f.Match)}
		}
		c.families = append(c.families, known)
		if known.Active != nil {
			c.active = append(c.active, known)
		}
	}
	r.cached.Store(c)
	return c, nil
}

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
