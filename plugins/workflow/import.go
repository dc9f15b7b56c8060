package workflow

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"time"

	"github.com/nexusd/nexusd/sdk"
)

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
	if t, ignored, err = (draft{members: in.Template}).read(); err != nil {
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
	fallback := cmp.Or(in.Modified.UTC(), time.Now().UTC()).Truncate(time.Second)
	t = t.withStatus(active)
	t.PublishedAt = cmp.Or(state.PublishedAt.UTC(), fallback)
	if status == retired {
		t = t.retiredOn(cmp.Or(state.RetiredAt.UTC(), fallback))
	}
	return t, ignored, nil
}

func (t template) retiredOn(when time.Time) template {
	t = t.withStatus(retired)
	t.RetiredAt = when
	return t
}

// content is what never changes of a version.
func (t template) content() []byte {
	t.Status = ""
	t.Hash = ""
	t.PublishedAt = time.Time{}
	t.RetiredAt = time.Time{}
	return encode(t)
}

func (r *registry) importVersion(ctx context.Context, in ImportRequest) (ImportAnswer, error) {
	t, ignored, err := in.read()
	if err != nil {
		return ImportAnswer{}, err
	}
	var a importPlan
	err = r.change(ctx, t.ID, func(f family) (edit, error) {
		a = importPlan{template: t, latest: in.Latest, family: f}
		err := a.decide(ctx)
		mark := sdk.PutJSON(importedKey(t.ID, t.Version), true)
		return edit{versions: a.changed, adds: a.Outcome == "imported", also: []sdk.Op{mark}, dryRun: in.DryRun}, err
	})
	if a.Outcome == "imported" && len(ignored) > 0 {
		a.Cause = strings.TrimSpace(a.Cause + " Unknown fields were dropped: " + strings.Join(ignored, ", ") + ".")
	}
	return a.ImportAnswer, err
}

// importPlan is one attempt to import a version.
type importPlan struct {
	template template
	latest   bool
	family   family

	changed []template
	ImportAnswer
}

func (a *importPlan) decide(ctx context.Context) error {
	t := a.template
	here, err := getVersion(ctx, t.ID, t.Version)
	switch {
	case sdk.Code(err) == codeNotFound:
		return a.join(ctx)
	case err != nil:
		return err
	case !bytes.Equal(here.content(), t.content()):
		a.ImportAnswer = ImportAnswer{"kept", "A different template has this id and version here."}
	case here.Status == t.Status:
		a.Outcome = "unchanged"
	case here.Status == retired:
		a.ImportAnswer = ImportAnswer{"kept", "It is retired here."}
	default:
		imported, err := wasImported(ctx, here)
		a.ImportAnswer = ImportAnswer{"kept", "It was published here, and stays active."}
		if imported {
			a.ImportAnswer = ImportAnswer{Outcome: "updated"}
			a.changed = []template{here.retiredOn(t.RetiredAt)}
		}
		return err
	}
	return nil
}

// join adds a new version. Of two that are active, one published here stays so, or else the later.
func (a *importPlan) join(ctx context.Context) error {
	t, f := a.template, a.family
	a.Outcome = "imported"
	a.changed = []template{t}
	if t.Status == retired || f.Active == nil {
		return nil
	}
	current, err := getVersion(ctx, t.ID, f.Active.Version)
	if err != nil {
		return err
	}
	imported, err := wasImported(ctx, current)
	if imported &&
		(a.latest ||
			cmp.Or(t.PublishedAt.Compare(current.PublishedAt), compareVersions(t.Version, current.Version)) > 0) {
		a.changed = append(a.changed, current.retiredOn(t.PublishedAt))
		a.Cause = fmt.Sprintf("It retires version %s, which was active here.", current.Version)
		return err
	}
	when := current.PublishedAt
	if when.Before(t.PublishedAt) {
		when = t.PublishedAt
	}
	a.changed[0] = t.retiredOn(when)
	a.Cause = fmt.Sprintf("It comes in retired, because version %s is active.", current.Version)
	return err
}

func wasImported(ctx context.Context, t template) (bool, error) {
	imported, _, err := load[bool](ctx, importedKey(t.ID, t.Version))
	return imported, err
}
