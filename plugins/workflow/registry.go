package workflow

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/vectors"
)

const (
	maxFamilies = 5000
	maxVersions = 1000 // of one id
)

// registry holds the rules. The tool only translates.
type registry struct {
	vectors vectors.Client

	// writing only spares this process's writers from retrying; the head keeps them right.
	writing sync.Mutex
	cached  atomic.Pointer[catalog]
}

type publication struct {
	template template
	// replaced is the version that was active before, if any.
	replaced string
	ignored  []string
}

func (r *registry) publish(ctx context.Context, d draft) (p publication, err error) {
	t, ignored, err := d.read()
	if err != nil {
		return p, err
	}
	err = r.change(ctx, t.ID, func(f family) ([]template, error) {
		if err := admit(ctx, f, t); err != nil {
			return nil, err
		}
		p = publication{template: t.entering(active), ignored: ignored}
		if f.Active == nil {
			return []template{p.template}, nil
		}
		previous, err := getVersion(ctx, t.ID, f.Active.Version)
		p.replaced = previous.Version
		return []template{previous.entering(retired), p.template}, err
	})
	return p, err
}

// admit says why t cannot join its family, if it cannot.
func admit(ctx context.Context, f family, t template) error {
	switch _, err := getVersion(ctx, t.ID, t.Version); {
	case err == nil:
		return sdk.Errorf(codeImmutable, "%s %s has been published, and a version never changes. Publish a new version.", t.ID, t.Version)
	case sdk.Code(err) != codeNotFound:
		return err
	case f.Active != nil && compareVersions(t.Version, f.Active.Version) < 0:
		return sdk.Errorf(codeLower, "%s %s is active, and %s is lower. Publish a higher version, or retire %[2]s first.", t.ID, f.Active.Version, t.Version)
	case f.Versions >= maxVersions:
		return sdk.Errorf(sdk.QuotaExceeded, "%s has %d versions, which is the limit. Publish under a new id.", t.ID, maxVersions)
	}
	return nil
}

func (r *registry) retire(ctx context.Context, id, version string) (t template, err error) {
	if err := checkNames(id, version); err != nil {
		return t, err
	}
	err = r.change(ctx, id, func(family) ([]template, error) {
		if t, err = getVersion(ctx, id, version); err != nil {
			return nil, err
		}
		if t.Status != active {
			return nil, sdk.Errorf(codeNotActive, "%s %s is already retired.", id, version)
		}
		t = t.entering(retired)
		return []template{t}, nil
	})
	return t, err
}

// change stores the versions that decide returns, all or none. If another
// process has written meanwhile, it decides again.
func (r *registry) change(ctx context.Context, id string, decide func(family) ([]template, error)) error {
	r.writing.Lock()
	defer r.writing.Unlock()
	for {
		h, headVersion, err := load[head](ctx, headKey)
		if err != nil {
			return err
		}
		f, _, err := load[family](ctx, familyKey(id))
		if err != nil {
			return err
		}
		changed, err := decide(f)
		if err != nil {
			return err
		}
		if f.Versions == 0 {
			if h.Families++; h.Families > maxFamilies {
				return sdk.Errorf(sdk.QuotaExceeded, "There are %d template ids, which is the limit. Publish a new version of one of them.", maxFamilies)
			}
		}
		h.Sequence++
		f.Sequence = h.Sequence
		ops := []sdk.Op{sdk.Put(headKey, encode(h)).IfVersion(headVersion)}
		for _, t := range changed {
			f.note(t)
			ops = append(ops, sdk.Put(versionKey(id, t.Version), encode(t)))
		}
		if _, err := sdk.Apply(ctx, append(ops, sdk.Put(familyKey(id), encode(f)))...); sdk.Code(err) != sdk.Conflict {
			return err
		}
	}
}
