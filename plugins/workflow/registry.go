package workflow

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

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
	t.PublishedBy = userOf(ctx)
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
		return edit{adds: true, versions: []template{previous.retiredBy(ctx, now()), out.template}}, err
	})
	return out, err
}

func userOf(ctx context.Context) string { return sdk.CallerOf(ctx).User.Name }

func (t template) retiredBy(ctx context.Context, when time.Time) template {
	t.RetiredBy = userOf(ctx)
	return t.withStatus(retired, when)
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
		t = t.retiredBy(ctx, now())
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

// importedKey is there for each version that was not published here.
func importedKey(id, version string) string { return "imported/" + id + "/" + version }

// ImportRequest offers one version to the import route.
type ImportRequest struct {
	// Template is one version as it was stored elsewhere, with its status and times.
	Template map[string]json.RawMessage `json:"template"`
	// Modified stands in for a missing time.
	Modified time.Time `json:"modified"`
	// Latest says that it was its id's last publish, whatever the times say.
	Latest bool `json:"latest"`
	DryRun bool `json:"dry_run"`
}

// ImportAnswer says what became of it.
type ImportAnswer struct {
	// Outcome is imported, updated, unchanged or kept.
	Outcome string `json:"outcome"`
	// Cause says why it was kept, or how it differs from what was sent.
	Cause string `json:"cause,omitempty"`
}

func (in ImportRequest) read() (t template, ignored []string, err error) {
	if t, ignored, err = (input{Template: in.Template}).readTemplate(); err != nil {
		return t, nil, err
	}
	var state struct {
		Status      string    `json:"status"`
		PublishedAt time.Time `json:"published_at"`
		RetiredAt   time.Time `json:"retired_at"`
	}
	err = json.Unmarshal(encode(in.Template), &state)
	status := strings.ToLower(clean(state.Status))
	if err != nil || status != active && status != retired {
		return t, nil, sdk.Errorf(codeInvalid,
			"status must be active or retired, and published_at and retired_at times such as 2026-09-01T08:00:00Z.")
	}
	fallback := cmp.Or(in.Modified.UTC(), now()).Truncate(time.Second)
	t = t.withStatus(active, cmp.Or(state.PublishedAt.UTC(), fallback))
	if status == retired {
		t = t.withStatus(retired, cmp.Or(state.RetiredAt.UTC(), fallback))
	}
	return t, ignored, nil
}

func (r *registry) importVersion(ctx context.Context, in ImportRequest) (answer ImportAnswer, err error) {
	t, ignored, err := in.read()
	if err != nil {
		return answer, err
	}
	t.PublishedBy = userOf(ctx)
	if t.Status == retired {
		t.RetiredBy = t.PublishedBy
	}
	err = r.change(ctx, t.ID, func(f family) (edit, error) {
		e := edit{also: []sdk.Op{sdk.PutJSON(importedKey(t.ID, t.Version), true)}, dryRun: in.DryRun}
		here, err := getVersion(ctx, t.ID, t.Version)
		if sdk.Code(err) == codeNotFound {
			e.adds = true
			answer.Outcome = "imported"
			e.versions, answer.Cause, err = importNew(ctx, f, t, in.Latest)
		} else if err == nil {
			e.versions, answer, err = importAgain(ctx, here, t)
		}
		return e, err
	})
	if answer.Outcome == "imported" && len(ignored) > 0 {
		dropped := " Unknown fields were dropped: " + strings.Join(ignored, ", ") + "."
		answer.Cause = strings.TrimSpace(answer.Cause + dropped)
	}
	return answer, err
}

// importAgain decides about a version that is here already. All that it can do is to retire an imported one.
func importAgain(ctx context.Context, here, t template) (changed []template, _ ImportAnswer, _ error) {
	switch {
	case here.hashAs(active) != t.hashAs(active):
		return nil, ImportAnswer{"kept", "A different template has this id and version here."}, nil
	case here.Status == t.Status:
		return nil, ImportAnswer{Outcome: "unchanged"}, nil
	case here.Status == retired:
		return nil, ImportAnswer{"kept", "It is retired here."}, nil
	}
	if imported, _, err := load[bool](ctx, importedKey(t.ID, t.Version)); !imported {
		return nil, ImportAnswer{"kept", "It was published here, and stays active."}, err
	}
	return []template{here.retiredBy(ctx, t.RetiredAt)}, ImportAnswer{Outcome: "updated"}, nil
}

// importNew adds a version. Of two that are active, one published here stays so, or else the later.
func importNew(ctx context.Context, f family, t template, latest bool) (changed []template, cause string, _ error) {
	if t.Status == retired || f.Active == nil {
		return []template{t}, "", nil
	}
	current, err := getVersion(ctx, t.ID, f.Active.Version)
	if err != nil {
		return nil, "", err
	}
	imported, _, err := load[bool](ctx, importedKey(t.ID, current.Version))
	later := cmp.Or(t.PublishedAt.Compare(current.PublishedAt), compareVersions(t.Version, current.Version)) > 0
	if imported && (latest || later) {
		cause = fmt.Sprintf("It retires version %s, which was active here.", current.Version)
		return []template{t, current.retiredBy(ctx, t.PublishedAt)}, cause, err
	}
	when := slices.MaxFunc([]time.Time{current.PublishedAt, t.PublishedAt}, time.Time.Compare)
	cause = fmt.Sprintf("It comes in retired, because version %s is active.", current.Version)
	return []template{t.retiredBy(ctx, when)}, cause, err
}
