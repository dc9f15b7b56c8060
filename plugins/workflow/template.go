package workflow

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/textutil"
)

const (
	active  = "active"
	retired = "retired"
)

// template is one version. The hash depends on the order of these fields.
type template struct {
	ID                string     `json:"id"`
	Version           string     `json:"version"`
	Title             string     `json:"title"`
	Description       string     `json:"description,omitempty"`
	SourceEvolutionID string     `json:"source_evolution_id,omitempty"`
	Status            string     `json:"status"`
	Match             matchRules `json:"match"`
	Conditions        []string   `json:"completion_conditions"`
	Steps             []step     `json:"steps"`
	Contract          *contract  `json:"contract,omitempty"`
	AllowLong         bool       `json:"allow_long_template,omitempty"`
	LongReason        string     `json:"long_template_reason,omitempty"`
	Hash              string     `json:"hash,omitempty"`
	PublishedAt       time.Time  `json:"published_at,omitzero"`
	RetiredAt         time.Time  `json:"retired_at,omitzero"`
	// These name users as they were then called. An imported version names whoever imported it.
	PublishedBy string `json:"published_by,omitempty"`
	RetiredBy   string `json:"retired_by,omitempty"`
}

type matchRules struct {
	Keywords []string `json:"keywords,omitempty"`
	Devices  []string `json:"devices,omitempty"`
	Type     string   `json:"type,omitempty"`
}

type step struct {
	ID    string `json:"id"`
	Title string `json:"title"`
	Phase string `json:"phase"`
}

type contract struct {
	Inputs           []string `json:"inputs"`
	Outputs          []string `json:"outputs"`
	Authority        []string `json:"authority"`
	ForbiddenChanges []string `json:"forbidden_changes"`
	Validation       []string `json:"validation"`
	NextSkill        string   `json:"next_skill,omitempty"`
}

// withStatus returns t with a new status, the time of that change, and a new hash.
func (t template) withStatus(status string, when time.Time) template {
	t.Status = status
	if status == active {
		t.PublishedAt = when
	} else {
		t.RetiredAt = when
	}
	t.Hash = t.hashAs(status)
	return t
}

// hashAs is the hash that t has with this status. It covers none of the times and users.
func (t template) hashAs(status string) string {
	t.Status = status
	t.Hash, t.PublishedAt, t.RetiredAt = "", time.Time{}, time.Time{}
	t.PublishedBy, t.RetiredBy = "", ""
	return fmt.Sprintf("sha256:%x", sha256.Sum256(encode(t)))
}

func now() time.Time { return time.Now().UTC().Truncate(time.Second) }

type summary struct {
	ID          string    `json:"id"`
	Version     string    `json:"version"`
	Title       string    `json:"title"`
	Description string    `json:"description,omitempty"`
	Status      string    `json:"status"`
	SizeBytes   int       `json:"size_bytes"`
	UpdatedAt   time.Time `json:"updated_at"`
	UpdatedBy   string    `json:"updated_by,omitempty"`
	StepCount   int       `json:"step_count"`
	Keywords    []string  `json:"keywords,omitempty"`
	// Only a list with one entry to an id has the counts.
	VersionCount int `json:"version_count,omitempty"`
	ActiveCount  int `json:"active_count,omitempty"`
	RetiredCount int `json:"retired_count,omitempty"`
}

func (t template) summary() summary {
	updated, by := t.PublishedAt, t.PublishedBy
	if t.Status == retired {
		updated, by = t.RetiredAt, t.RetiredBy
	}
	return summary{
		ID: t.ID, Version: t.Version, Title: t.Title, Description: t.Description, Status: t.Status,
		SizeBytes: len(encode(t)), UpdatedAt: updated, UpdatedBy: by, StepCount: len(t.Steps),
		Keywords: t.Match.Keywords,
	}
}

// encode is for this package's own types, which always encode. It escapes <, > and &, as the hash needs.
func encode(value any) []byte {
	encoded, _ := json.Marshal(value)
	return encoded
}

var (
	releasePattern = textutil.NewRegexp(`^v?(\d+(?:\.\d+)*)`)
	partPattern    = textutil.NewRegexp(`\d+|[a-z]+`)
)

// compareVersions orders as Semantic Versioning does, but takes any version that a
// template may have: v2, 1.0, 1.2.3.4, 2027.01.05 and rc10 after rc9.
func compareVersions(a, b string) int {
	releaseA, suffixA := splitVersion(a)
	releaseB, suffixB := splitVersion(b)
	if order := slices.CompareFunc(releaseA, releaseB, compareParts); order != 0 {
		return order
	}
	if len(suffixA) == 0 || len(suffixB) == 0 {
		return cmp.Compare(len(suffixB), len(suffixA)) // a release follows its pre-releases
	}
	return slices.CompareFunc(suffixA, suffixB, compareParts)
}

// splitVersion returns the leading numbers, less zeros at their end, and the numbers and words after them.
func splitVersion(version string) (release, suffix []string) {
	version = strings.ToLower(version)
	if found := releasePattern.FindStringSubmatch(version); found != nil {
		release = strings.Split(found[1], ".")
		version = version[len(found[0]):]
	}
	for len(release) > 0 && strings.Trim(release[len(release)-1], "0") == "" {
		release = release[:len(release)-1]
	}
	return release, partPattern.FindAllString(version, -1)
}

// compareParts puts numbers, of any length, before words.
func compareParts(a, b string) int {
	if a[0] > '9' || b[0] > '9' {
		return strings.Compare(a, b)
	}
	a = strings.TrimLeft(a, "0")
	b = strings.TrimLeft(b, "0")
	return cmp.Or(cmp.Compare(len(a), len(b)), strings.Compare(a, b))
}

// draftParser collects a draft's problems, so that one answer names them all.
type draftParser struct {
	problems []string
	// mistyped holds the fields that have the wrong type, and so need no second message.
	mistyped map[string]bool
	ignored  []string
}

type jsonObject = map[string]json.RawMessage

// object is a JSON object of a draft. Its members are removed as they are read.
type object struct {
	*draftParser
	prefix  string
	members jsonObject
}

// readTemplate returns the valid template that its author sent, and the fields that no template has. AllowLong and
// LongReason, if set, replace the template's own.
func (in input) readTemplate() (t template, ignored []string, err error) {
	p := &draftParser{mistyped: map[string]bool{}}
	top := object{p, "", maps.Clone(in.Template)}
	for _, setByServer := range []string{"status", "hash", "published_at", "retired_at", "published_by", "retired_by"} {
		delete(top.members, setByServer)
	}
	t = template{
		ID: top.text("id"), Version: top.text("version"), Title: top.text("title"),
		Description: top.text("description"), SourceEvolutionID: top.text("source_evolution_id"),
		Conditions: top.texts("completion_conditions"),
		AllowLong:  take[bool](top, "allow_long_template", "true or false"),
		LongReason: top.text("long_template_reason"),
	}
	t.AllowLong = *cmp.Or(in.AllowLong, &t.AllowLong)
	t.LongReason = cmp.Or(clean(in.LongReason), t.LongReason)

	rules := top.object("match")
	t.Match = matchRules{Keywords: rules.texts("keywords"), Devices: rules.texts("devices"), Type: rules.text("type")}
	rules.finish()
	for i, members := range take[[]jsonObject](top, "steps", "a list of objects with id, title and phase") {
		s := object{p, stepField(i, ""), members}
		t.Steps = append(t.Steps, step{s.text("id"), s.text("title"), strings.ToLower(s.text("phase"))})
		s.finish()
	}
	c := top.object("contract")
	if len(c.members) > 0 {
		t.Contract = &contract{
			c.texts("inputs"), c.texts("outputs"), c.texts("authority"), c.texts("forbidden_changes"),
			c.texts("validation"), c.text("next_skill"),
		}
		c.finish()
	}
	top.finish()
	return t, p.ignored[:min(len(p.ignored), maxReported)], p.validate(t)
}

func stepField(index int, name string) string { return fmt.Sprintf("steps[%d].%s", index, name) }

func take[T any](o object, name, form string) (value T) {
	raw, present := o.members[name]
	delete(o.members, name)
	if present && json.Unmarshal(raw, &value) != nil {
		o.require(false, o.prefix+name, "must be %s", form)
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
			seen[folded] = true
			distinct = append(distinct, text)
		}
	}
	return distinct
}

func (o object) object(name string) object {
	return object{o.draftParser, o.prefix + name + ".", take[jsonObject](o, name, "an object")}
}

func (o object) finish() {
	for _, name := range slices.Sorted(maps.Keys(o.members)) {
		o.ignored = append(o.ignored, fmt.Sprintf("%s%.64s", o.prefix, name))
	}
}

// clean removes what an editor adds: a BOM, CRs and surrounding space.
func clean(text string) string { return strings.TrimSpace(textutil.Normalize(text)) }

const (
	maxTemplateBytes = 64 << 10
	maxSteps         = 8
	maxConditions    = 10
	maxLabels        = 64 // keywords, and devices
	maxContractItems = 16
	// maxReported bounds the problems, and the ignored fields, that one answer names.
	maxReported = 100

	// In characters.
	maxName        = 128
	maxLabel       = 100
	maxTitle       = 200
	maxDescription = 2000
	minLongReason  = 12
)

var (
	namePattern        = textutil.NewRegexp(`^[A-Za-z0-9._-]+$`)
	evolutionIDPattern = textutil.NewRegexp(`^evo_[0-9a-f]{16,64}$`)
	phases             = []string{"check", "execute", "verify", "closeout"}
)

// isName reports whether text can be an id or a version. Dots alone could not be a segment of a URL.
func isName(text string) bool {
	return len(text) <= maxName && namePattern.MatchString(text) && strings.Trim(text, ".") != ""
}

func (p *draftParser) require(holds bool, field, format string, args ...any) {
	if !holds && !p.mistyped[field] {
		p.problems = append(p.problems, field+" "+fmt.Sprintf(format, args...))
	}
}

func (p *draftParser) requireName(field, text string) {
	p.require(text != "", field, "is required")
	p.require(text == "" || isName(text), field, "may have up to %d of A-Z a-z 0-9 . - _, and not dots alone", maxName)
}

func (p *draftParser) requireMaxLength(field, text string, limit int) {
	p.require(utf8.RuneCountInString(text) <= limit, field, "is longer than %d characters", limit)
}

func (p *draftParser) validate(t template) error {
	p.requireName("id", t.ID)
	p.requireName("version", t.Version)
	p.require(t.Title != "", "title", "is required")
	p.requireMaxLength("title", t.Title, maxTitle)
	p.requireMaxLength("description", t.Description, maxDescription)
	p.require(t.SourceEvolutionID == "" || evolutionIDPattern.MatchString(t.SourceEvolutionID),
		"source_evolution_id", "must be evo_ and 16 to 64 lower-case hex digits")
	p.validateLength(t)
	p.validateMatch(t.Match)
	if t.Contract != nil {
		p.validateContract(t.Contract)
	}
	p.validateSteps(t.Steps)
	if len(p.problems) == 0 {
		return nil
	}
	if more := len(p.problems) - maxReported; more > 0 {
		p.problems = append(p.problems[:maxReported], fmt.Sprintf("and %d more", more))
	}
	return sdk.Errorf(codeInvalid, "The template was not published: %s.", strings.Join(p.problems, "; "))
}

func (p *draftParser) validateLength(t template) {
	count := func(field string, entries, limit int) {
		p.require(entries > 0, field, "needs at least one entry")
		p.require(entries <= limit || t.AllowLong, field,
			"has %d entries, and more than %d need allow_long_template with a long_template_reason", entries, limit)
	}
	count("completion_conditions", len(t.Conditions), maxConditions)
	count("steps", len(t.Steps), maxSteps)
	p.require(!t.AllowLong || utf8.RuneCountInString(t.LongReason) >= minLongReason,
		"long_template_reason", "needs at least %d characters when allow_long_template is set", minLongReason)
	p.require(len(encode(t)) <= maxTemplateBytes, "the whole", "is larger than %d KiB as JSON", maxTemplateBytes>>10)
}

func (p *draftParser) validateMatch(rules matchRules) {
	labels := func(field string, labels []string) {
		p.require(len(labels) <= maxLabels, field, "has more than %d entries", maxLabels)
		for _, label := range labels {
			p.requireMaxLength(fmt.Sprintf("%s %.20q", field, label), label, maxLabel)
		}
	}
	labels("match.keywords", rules.Keywords)
	labels("match.devices", rules.Devices)
	p.requireMaxLength("match.type", rules.Type, maxLabel)
	for _, keyword := range rules.Keywords {
		p.require(len(wordsOf(keyword)) > 0, "match.keywords", "%.20q holds no word, so it could never match", keyword)
	}
}

func (p *draftParser) validateContract(c *contract) {
	count := func(name string, items []string) {
		p.require(len(items) > 0 && len(items) <= maxContractItems, "contract."+name, "needs 1 to %d entries",
			maxContractItems)
	}
	count("inputs", c.Inputs)
	count("outputs", c.Outputs)
	count("authority", c.Authority)
	count("forbidden_changes", c.ForbiddenChanges)
	count("validation", c.Validation)
}

func (p *draftParser) validateSteps(steps []step) {
	seen := map[string]bool{}
	for i, s := range steps {
		p.requireName(stepField(i, "id"), s.ID)
		p.require(s.ID == "" || !seen[s.ID], stepField(i, "id"), "repeats %.40q", s.ID)
		seen[s.ID] = true
		p.require(s.Title != "", stepField(i, "title"), "is required")
		p.require(slices.Contains(phases, s.Phase), stepField(i, "phase"), "must be one of %s",
			strings.Join(phases, ", "))
	}
}
