package workflow

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/sdk/textutil"
)

// draft is a template as its author sent it.
type draft struct {
	members map[string]json.RawMessage
	// allowLong and longReason, if set, replace the template's own.
	allowLong  *bool
	longReason string
}

// reading is a draft being read. It goes on after a problem, so that one answer names them all.
type reading struct {
	problems []string
	// mistyped holds the fields that have been blamed for their type, and need no second complaint.
	mistyped map[string]bool
	ignored  []string
}

// object is a JSON object of a draft. Its members are removed as they are read.
type object struct {
	*reading
	prefix  string
	members map[string]json.RawMessage
}

// read returns the valid template that d describes, and the fields that no template has.
func (d draft) read() (t template, ignored []string, err error) {
	r := &reading{mistyped: map[string]bool{}}
	top := object{r, "", maps.Clone(d.members)}
	for _, setByServer := range []string{"status", "hash", "published_at", "retired_at"} {
		delete(top.members, setByServer)
	}
	t = template{
		ID: top.text("id"), Version: top.text("version"), Title: top.text("title"),
		Description: top.text("description"), SourceEvolutionID: top.text("source_evolution_id"),
		Conditions: top.texts("completion_conditions"),
		AllowLong:  take[bool](top, "allow_long_template", "true or false"),
		LongReason: top.text("long_template_reason"),
	}
	if d.allowLong != nil {
		t.AllowLong = *d.allowLong
	}
	if reason := clean(d.longReason); reason != "" {
		t.LongReason = reason
	}

	rules := top.object("match")
	t.Match = matchRules{Keywords: rules.texts("keywords"), Devices: rules.texts("devices"), Type: rules.text("type")}
	rules.finish()
	for i, members := range take[[]map[string]json.RawMessage](top, "steps",
		"a list of objects with id, title and phase") {
		s := object{r, stepField(i, ""), members}
		t.Steps = append(t.Steps, step{s.text("id"), s.text("title"), strings.ToLower(s.text("phase"))})
		s.finish()
	}
	if c := top.object("contract"); len(c.members) > 0 {
		t.Contract = &contract{
			c.texts("inputs"), c.texts("outputs"), c.texts("authority"), c.texts("forbidden_changes"),
			c.texts("validation"), c.text("next_skill"),
		}
		c.finish()
	}
	top.finish()
	return t, r.ignored[:min(len(r.ignored), maxNamed)], r.validate(t)
}

func stepField(index int, name string) string { return fmt.Sprintf("steps[%d].%s", index, name) }

func take[T any](o object, name, form string) (value T) {
	raw, present := o.members[name]
	delete(o.members, name)
	if present && json.Unmarshal(raw, &value) != nil {
		o.demand(false, o.prefix+name, "must be %s", form)
		o.mistyped[o.prefix+name] = true
		return *new(T)
	}
	return value
}

func (o object) text(name string) string { return clean(take[string](o, name, "a string")) }

// texts drops blanks, and repeats in any letter case.
func (o object) texts(name string) (distinct []string) {
	seen := map[string]bool{"": true}
	for _, text := range take[[]string](o, name, "a list of strings") {
		text = clean(text)
		if folded := textutil.Fold(text); !seen[folded] {
			seen[folded], distinct = true, append(distinct, text)
		}
	}
	return distinct
}

func (o object) object(name string) object {
	return object{o.reading, o.prefix + name + ".", take[map[string]json.RawMessage](o, name, "an object")}
}

func (o object) finish() {
	for _, name := range slices.Sorted(maps.Keys(o.members)) {
		o.ignored = append(o.ignored, fmt.Sprintf("%s%.64s", o.prefix, name))
	}
}

// clean removes what an editor adds: a BOM, CRs and surrounding space.
func clean(text string) string { return strings.TrimSpace(textutil.Normalize(text)) }
