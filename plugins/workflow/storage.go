package workflow

import (
	"context"
	"encoding/json"

	"github.com/nexusd/nexusd/sdk"
)

const (
	headKey       = "head"
	familyPrefix  = "family/"
	versionPrefix = "version/"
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
	families    []*cachedFamily // by id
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
	}
	r.cached.Store(c)
	return c, nil
}

func (c *catalog) active() (families []*cachedFamily) {
	for _, f := range c.families {
		if f.Active != nil {
			families = append(families, f)
		}
	}
	return families
}
