package recall

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/aymanbagabas/go-udiff"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/plugins/recall/internal/markdown"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/textutil"
)

const maxFacts = 100

func (in writeInput) creates() bool { return in.Action == "plan" || in.Action == "create" }

func uniqueName() string {
	return time.Now().UTC().Format("20060102-150405-") + strings.ToLower(rand.Text()[:8])
}

func (in writeInput) documentPath() (string, error) {
	if strings.TrimSpace(in.Path) == "" && (in.creates() || in.Action == "replace") {
		return library.Inbox + "/" + uniqueName() + ".md", nil
	}
	return library.DocumentPath(in.Path)
}

func (in writeInput) checkConfirmed(path string) error {
	if in.Confirmed || library.Within(path, library.Inbox) {
		return nil
	}
	return needsConfirmation("Only a document under %s/ is created without confirmation.", library.Inbox)
}

func (r *recall) editMarkdown(ctx context.Context, in writeInput) (result, error) {
	path, err := in.documentPath()
	if err != nil {
		return nil, err
	}
	commit := in.writes()
	if in.Action == "create" && !in.DryRun {
		if err := in.checkConfirmed(path); err != nil {
			return nil, err
		}
		commit = true
	}
	var facts []markdown.Fact
	next := func(current library.Document) (text string, err error) {
		text, facts, err = in.nextText(current)
		return text, err
	}
	if in.Action == "restore" {
		old, now, err := in.restoring(ctx, path)
		if err != nil {
			return nil, err
		}
		if now.Path != path {
			path, in.ExpectedRevision = now.Path, &now.Number
		}
		next = func(library.Document) (string, error) { return old.Text(), nil }
	}
	o, err := r.change(ctx, in, path, commit, next)
	if err != nil {
		return nil, err
	}

	old := textOf(o.before)
	out := result{"path": path, "changed": o.text != old}
	isFact := in.Action == "update_fact"
	if isFact {
		out["updates"], out["confirmed"] = facts, in.Confirmed
	}
	if isFact || !commit && o.before.Exists() {
		out["diff"], out["truncated"] = unifiedDiff(path, old, o.text, in.MaxBytes)
	}
	if commit && (o.text != old || !isFact) {
		out["recall"] = show(o.after)
		out["written"] = true
		return out, nil
	}
	out["dry_run"], out["confirmed"], out["revision"] = true, in.Confirmed, o.before.Number
	if !isFact {
		out["proposed_content"] = o.text
		out["overwrite"] = o.before.Exists()
	}
	return out, nil
}

// restoring returns the revision to restore, and the document that gets its text: the same one, wherever it has moved.
func (in writeInput) restoring(ctx context.Context, path string) (old, now library.Document, err error) {
	if in.Revision == 0 {
		return old, now, sdk.Invalidf("restore needs a revision. The action history of recall_maintain lists them.")
	}
	d, err := library.Get(ctx, path)
	if err := cmp.Or(err, in.checkRevision(d)); err != nil {
		return old, now, err
	}
	if old, err = d.At(ctx, in.Revision); err != nil {
		return old, now, err
	}
	now, err = d.Successor(ctx, in.Revision)
	return old, now, err
}

// nextText is the text that the action makes of a document.
func (in writeInput) nextText(d library.Document) (text string, _ []markdown.Fact, err error) {
	switch {
	case in.creates() && d.Exists():
		err = library.ExistsError(d.Path, "Use the action replace, append or patch.")
	case in.creates() || in.Action == "replace":
		text, err = in.wholeText(d)
	case !d.Exists():
		err = d.Missing()
	case in.Action == "update_fact":
		return in.updateFacts(d.Text())
	case in.Action == "patch":
		text, _, err = in.patch(d.Text())
	case isBlank(in.Append) && isBlank(in.Content):
		err = sdk.Invalidf("There is nothing to append: give append or content.")
	default:
		text = markdown.Append(d.Text(), firstText(in.Append, in.Content))
	}
	return text, nil, err
}

func isBlank(text string) bool { return strings.Trim(text, " \t\r\n\ufeff") == "" }

// firstText returns the first text that is not blank, with LF line ends.
func firstText(texts ...string) string {
	if at := slices.IndexFunc(texts, func(text string) bool { return !isBlank(text) }); at >= 0 {
		return markdown.Decode([]byte(texts[at]))
	}
	return ""
}

// wholeText gives content that has no front matter that of the document, or else a new one.
func (in writeInput) wholeText(current library.Document) (string, error) {
	text := markdown.Tidy(in.Content)
	switch {
	case text == "":
		return "", sdk.Invalidf("The content is blank.")
	case markdown.Split(text).Block != "":
	case !current.Exists():
		text = in.newFrontMatter(current.Path) + "\n" + text
	default:
		if old := markdown.Split(current.Text()); old.Block != "" {
			text = strings.TrimSuffix(old.Block, "\n") + "\n" + strings.TrimSuffix(old.Rest, old.Body()) + text
		}
	}
	d := markdown.Split(text)
	for _, field := range [][2]string{
		{"scope", in.Scope}, {"project", in.Project}, {"status", in.Status}, {"source", in.Source},
		{"confidence", in.Confidence}, {"tags", strings.Join(in.tags(), ",")},
	} {
		if field[1] != "" {
			d = d.With(field[0], field[1])
		}
	}
	return d.Text(), nil
}

func (in writeInput) newFrontMatter(path string) string {
	scope := "global"
	for target, itsScope := range map[string]string{
		library.Profile: "profile", library.Inbox: "inbox", projects: "project", library.Cards: "project",
		library.Docs + "/devices": "device", operations: "ops",
	} {
		if library.Within(path, target) && !isBlank(in.Path) {
			scope = itsScope
		}
	}
	now := timestamp(time.Now())
	return markdown.NewBlock(
		"type", cmp.Or(in.documentType, catalog.DocumentType), "scope", scope,
		"status", catalog.Parse(path, "").Status(), "source", catalog.DocumentSource, "confidence", "medium",
		"created_at", now, "updated_at", now)
}

func (in writeInput) tags() (tags []string) {
	for _, tag := range in.Tags {
		tags = append(tags, strings.ToLower(strings.TrimSpace(tag)))
	}
	slices.Sort(tags)
	return slices.DeleteFunc(slices.Compact(tags), func(tag string) bool { return tag == "" })
}

// patch applies its three steps in turn, and counts what they change.
func (in writeInput) patch(text string) (_ string, changes int, err error) {
	// A replacement that is merely missing must not erase anything.
	if in.Old != "" && in.New == nil || !isBlank(in.Section) && in.SectionContent == nil && isBlank(in.Content) {
		return "", 0, sdk.Invalidf(`old needs new, and section needs section_content, so nothing was changed. ` +
			`Give "" to erase. append by itself adds to the end.`)
	}
	if in.Old != "" {
		old := markdown.Unix(in.Old)
		replacement := markdown.Unix(*in.New)
		changes = strings.Count(text, old)
		if changes == 0 {
			return "", 0, sdk.Errorf("TEXT_NOT_FOUND",
				"The document does not hold the text of old, so nothing was changed. It must match exactly.")
		}
		if size := len(text) + changes*(len(replacement)-len(old)); size > library.MaxSize {
			return "", 0, library.TooLarge(size)
		}
		text = strings.ReplaceAll(text, old, replacement)
	}
	if !isBlank(in.Section) {
		content := firstText(*cmp.Or(in.SectionContent, new("")), in.Content)
		if text, err = markdown.ReplaceSection(text, in.Section, content); err != nil {
			return "", 0, err
		}
		changes++
	}
	if !isBlank(in.Append) {
		text = markdown.Append(text, firstText(in.Append))
		changes++
	}
	if changes == 0 {
		return "", 0, sdk.Invalidf("%s needs old with new, section with section_content, or append.", in.Action)
	}
	return text, changes, nil
}

func (in writeInput) updateFacts(text string) (_ string, updates []markdown.Fact, err error) {
	values := map[string]string{}
	if !isBlank(in.Key) && !isBlank(in.Value) {
		values[strings.TrimSpace(in.Key)] = in.Value
	}
	for key, raw := range in.Facts {
		value := string(raw)
		_ = json.Unmarshal(raw, &value) // what is no string stays as it was written
		values[strings.TrimSpace(key)] = value
	}
	if len(values) == 0 || len(values) > maxFacts {
		return "", nil, sdk.Invalidf("update_fact needs a key with a value, or up to %d facts.", maxFacts)
	}
	for _, key := range slices.Sorted(maps.Keys(values)) {
		var update markdown.Fact
		if text, update, err = in.setFact(text, key, markdown.Unix(strings.TrimSpace(values[key]))); err != nil {
			return "", nil, err
		}
		updates = append(updates, update)
	}
	return text, updates, nil
}

// setFact treats specially the keys that have a meaning only in front matter, and checks their values there.
func (in writeInput) setFact(text, key, value string) (string, markdown.Fact, error) {
	section := strings.TrimSpace(in.Section)
	choices := catalog.Choices[key]
	switch d := markdown.Split(text); {
	case section != "" || choices == nil && key != "verified_at":
	case choices != nil && !slices.Contains(choices, strings.ToLower(value)):
		rest, fact, err := markdown.SetFact(d.Rest, "", key, value, in.AppendIfMissing)
		if sdk.Code(err) == markdown.FactNotFound {
			err = sdk.Invalidf("In front matter, %s is one of %s, and the body has no such line. Nothing was changed.",
				key, strings.Join(choices, ", "))
		}
		return d.Block + rest, fact, err
	case in.AppendIfMissing:
		if _, fact, _ := markdown.SetFact(text, "", key, value, false); !fact.Found && !strings.Contains(value, "\n") {
			fact.Changed = true
			return d.With(key, value).Text(), fact, nil
		}
	}
	return markdown.SetFact(text, section, key, value, in.AppendIfMissing)
}

func unifiedDiff(path, old, next string, maxBytes int) (diff string, truncated bool) {
	whole := udiff.Unified(path, path, old, next)
	diff = textutil.Truncate(whole, limit(maxBytes, 60_000, 4*library.MaxSize))
	return diff, len(diff) < len(whole)
}

// diffAction compares a revision with another, or the document with a proposal.
func diffAction(ctx context.Context, in writeInput) (result, error) {
	latest, err := find(ctx, in.Path)
	if err != nil {
		return nil, err
	}
	from, err := atRevision(ctx, latest, in.Revision)
	if err != nil {
		return nil, err
	}
	var next string
	old := from.Text()
	changes := 0
	switch {
	case !isBlank(in.Content) && isBlank(in.Section):
		next, err = in.wholeText(from)
	case in.Revision == 0 && in.ToRevision == 0 || in.Old != "" || !isBlank(in.Section+in.Append):
		next, changes, err = in.patch(old)
	case in.ToRevision != 0:
		latest, err = latest.At(ctx, in.ToRevision)
		fallthrough
	default:
		next = latest.Text()
	}
	if err == nil && len(next) > library.MaxSize {
		err = library.TooLarge(len(next))
	}
	if err != nil {
		return nil, err
	}
	diff, truncated := unifiedDiff(from.Path, old, next, in.MaxBytes)
	return result{
		"path": from.Path, "revision": from.Number, "deleted": latest.Deleted, "changed": old != next, "diff": diff,
		"truncated": truncated, "change_count": changes,
	}, nil
}
