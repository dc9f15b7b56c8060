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

	// writing only avoids retries within this process; the condition on the head keeps writes correct.
	writing sync.Mutex
	cached  atomic.Pointer[catalog]
}

func (r *registry) publish(ctx context.Context, in input) (out changeResult, err error) {
	if in.Template == nil {
		return out, sdk.Errorf(codeInvalid, "publish needs a template.")
	}
	t, ignored, err := in.readTemplate()
	if err != nil {
		return out, err
	}
	err = r.change(ctx, t.ID, func(f family) (edit, error) {
		if err := checkPublishable(ctx, f, t); err != nil {
			return edit{}, err
		}
		out = changeResultOf("publish", t.withStatus(active, now()))
		out.Ignored = ignored
		if f.Active == nil {
			return edit{adds: true, versions: []template{out.template}}, nil
		}
		previous, err := getVersion(ctx, t.ID, f.Active.Version)
		out.Replaced = previous.Version
		return edit{adds: true, versions: []template{previous.withStatus(retired, now()), out.template}}, err
	})
	return out, err
}

// checkPublishable says why t cannot join its family, if it cannot.
func checkPublishable(ctx context.Context, f family, t template) error {
	switch _, err := getVersion(ctx, t.ID, t.Version); {
	case err == nil:
		return sdk.Errorf(codeImmutable,
			"%s %s has been published, and a version never changes. Publish a new version.", t.ID, t.Version)
	case sdk.Code(err) != codeNotFound:
		return err
	case f.Active != nil && compareVersions(t.Version, f.Active.Version) < 0:
		return sdk.Errorf(codeLower,
			"%s %s is active, and %s is lower. Publish a higher version, or retire %[2]s first.", t.ID,
			f.Active.Version, t.Version)
	}
	return nil
}

func (r *registry) retire(ctx context.Context, id, version string) (t template, err error) {
	if err := checkNames(id, version); err != nil {
		return t, err
	}
	err = r.change(ctx, id, func(family) (edit, error) {
		if t, err = getVersion(ctx, id, version); err != nil {
			return edit{}, err
		}
		if t.Status != active {
			return edit{}, sdk.Errorf(codeNotActive, "%s %s is already retired.", id, version)
		}
		t = t.withStatus(retired, now())
		return edit{versions: []template{t}}, nil
	})
	return t, err
}

// edit is what one change writes to a family. Without versions it does nothing.
type edit struct {
	versions []template
	// adds says that one of them is new.
	adds bool
	also []sdk.Op
	// dryRun only checks the limits.
	dryRun bool
}

// change stores the edit that decide returns, all or nothing. If another
// process has written meanwhile, it decides again.
func (r *registry) change(ctx context.Context, id string, decide func(family) (edit, error)) error {
	r.writing.Lock()
	defer r.writing.Unlock()
	_, err := sdk.Update(ctx, func() ([]sdk.Op, error) {
		h, headVersion, err := load[head](ctx, headKey)
		if err != nil {
			return nil, err
		}
		f, _, err := load[family](ctx, familyKey(id))
		if err != nil {
			return nil, err
		}
		e, err := decide(f)
		if err == nil && e.adds {
			err = countVersion(&h, &f, id)
		}
		if err != nil || len(e.versions) == 0 || e.dryRun {
			return nil, err
		}
		h.Sequence++
		f.Sequence = h.Sequence
		ops := append([]sdk.Op{sdk.PutJSON(headKey, h).IfVersion(headVersion)}, e.also...)
		for _, t := range e.versions {
			f.addVersion(t)
			ops = append(ops, sdk.PutJSON(versionKey(id, t.Version), t))
		}
		return append(ops, sdk.PutJSON(familyKey(id), f)), nil
	})
	return err
}

// countVersion counts a new version, or refuses it at a limit.
func countVersion(h *head, f *family, id string) error {
	f.Versions++
	if f.Versions == 1 {
		h.Families++
	}
	switch {
	case f.Versions > maxVersions:
		return sdk.Errorf(sdk.QuotaExceeded,
			"%s has %d versions, which is the limit. Publish under a new id.", id, maxVersions)
	case f.Versions == 1 && h.Families > maxFamilies:
		return sdk.Errorf(sdk.QuotaExceeded,
			"There are %d template ids, which is the limit. Publish a new version of one of them.", maxFamilies)
	}
	return nil
}
