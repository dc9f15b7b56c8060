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

// note takes in a version that has just been added or retired.
func (f *family) note(t template) {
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

// overview stands for the family in a list: the active version, or else the highest.
func (f family) overview() summary {
	s := f.Highest
	if f.Active != nil {
		s = *f.Active
		s.ActiveCount = 1
	}
	s.VersionCount, s.RetiredCount = f.Versions, f.Versions-s.ActiveCount
	return s
}

// load returns the zero value, and version zero, for a missing key.
func load[T any](ctx context.Context, key string) (value T, version uint64, err error) {
	entry, err := sdk.Get(ctx, key)
	if sdk.Code(err) == sdk.NotFound {
		return value, 0, nil
	}
	if err == nil {
		value, err = decode[T](entry)
	}
	return value, entry.Version, err
}

func decode[T any](entry sdk.Entry) (value T, err error) {
	if err := json.Unmarshal(entry.Value, &value); err != nil {
		return value, sdk.Errorf(codeDamaged,
			"The stored record %q is damaged: %v. Restore the broker's data from a backup.", entry.Key, err)
	}
	return value, nil
}
