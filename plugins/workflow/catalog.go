package workflow

import (
	"context"
	"encoding/json"

	"github.com/nexusd/nexusd/sdk"
)

// catalog is every family, as of one head or a little later. It never changes.
type catalog struct {
	head        head
	headVersion uint64
	families    []*knownFamily // by id
}

type knownFamily struct {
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
	unchanged := map[string]*knownFamily{}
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
			known = &knownFamily{f, entry.Key, entry.Version, newMatcher(f.Match)}
		}
		c.families = append(c.families, known)
	}
	r.cached.Store(c)
	return c, nil
}

func (c *catalog) active() (families []*knownFamily) {
	for _, f := range c.families {
		if f.Active != nil {
			families = append(families, f)
		}
	}
	return families
}
