package workflow

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/nexusd/nexusd/sdk"
)

const (
	maxTemplateBytes = 64 << 10
	maxSteps         = 8
	maxConditions    = 10
	maxLabels        = 64 // keywords, and devices
	maxContractItems = 16
	// maxNamed bounds the problems, and the ignored fields, that one answer names.
	maxNamed = 100

	// In characters.
	maxName        = 128
	maxLabel       = 100
	maxTitle       = 200
	maxDescription = 2000
	minLongReason  = 12
)

var (
	nameForm      = regexp.MustCompile(`^[A-Za-z0-9._-]+$`)
	evolutionForm = regexp.MustCompile(`^evo_[0-9a-f]{16,64}$`)
	phases        = []string{"check", "execute", "verify", "closeout"}
)

// isName reports whether text can be an id or a version. Dots alone could not be a segment of a URL.
func isName(text string) bool {
	return len(text) <= maxName && nameForm.MatchString(text) && strings.Trim(text, ".") != ""
}

func (r *reading) demand(holds bool, field, format string, args ...any) {
	if !holds && !r.mistyped[field] {
		r.problems = append(r.problems, field+" "+fmt.Sprintf(format, args...))
	}
}

func (r *reading) demandName(field, text string) {
	r.demand(text != "", field, "is required")
	r.demand(text == "" || isName(text), field, "may have up to %d of A-Z a-z 0-9 . - _, and not dots alone", maxName)
}

func (r *reading) demandShort(field, text string, most int) {
	r.demand(utf8.RuneCountInString(text) <= most, field, "is longer than %d characters", most)
}

func (r *reading) validate(t template) error {
	r.demandName("id", t.ID)
	r.demandName("version", t.Version)
	r.demand(t.Title != "", "title", "is required")
	r.demandShort("title", t.Title, maxTitle)
	r.demandShort("description", t.Description, maxDescription)
	r.demand(t.SourceEvolutionID == "" || evolutionForm.MatchString(t.SourceEvolutionID),
		"source_evolution_id", "must be evo_ and 16 to 64 lower-case hex digits")
	r.validateLength(t)
	r.validateMatch(t.Match)
	r.validateContract(t.Contract)
	r.validateSteps(t.Steps)
	if len(r.problems) == 0 {
		return nil
	}
	if more := len(r.problems) - maxNamed; more > 0 {
		r.problems = append(r.problems[:maxNamed], fmt.Sprintf("and %d more", more))
	}
	return sdk.Errorf(codeInvalid, "The template was not published: %s.", strings.Join(r.problems, "; "))
}

func (r *reading) validateLength(t template) {
	count := func(field string, entries, most int) {
		r.demand(entries > 0, field, "needs at least one entry")
		r.demand(entries <= most || t.AllowLong, field,
			"has %d entries, and more than %d need allow_long_template with a long_template_reason", entries, most)
	}
	count("completion_conditions", len(t.Conditions), maxConditions)
	count("steps", len(t.Steps), maxSteps)
	r.demand(!t.AllowLong || utf8.RuneCountInString(t.LongReason) >= minLongReason,
		"long_template_reason", "needs at least %d characters when allow_long_template is set", minLongReason)
	r.demand(len(encode(t)) <= maxTemplateBytes, "the whole", "is larger than %d KiB as JSON", maxTemplateBytes>>10)
}

func (r *reading) validateMatch(rules matchRules) {
	labels := func(field string, labels []string) {
		r.demand(len(labels) <= maxLabels, field, "has more than %d entries", maxLabels)
		for _, label := range labels {
			r.demandShort(fmt.Sprintf("%s %.20q", field, label), label, maxLabel)
		}
	}
	labels("match.keywords", rules.Keywords)
	labels("match.devices", rules.Devices)
	r.demandShort("match.type", rules.Type, maxLabel)
	for _, keyword := range rules.Keywords {
		r.demand(len(wordsOf(keyword)) > 0, "match.keywords", "%.20q holds no word, so it could never match", keyword)
	}
}

func (r *reading) validateContract(c *contract) {
	if c == nil {
		return
	}
	count := func(name string, items []string) {
		r.demand(len(items) > 0 && len(items) <= maxContractItems, "contract."+name, "needs 1 to %d entries",
			maxContractItems)
	}
	count("inputs", c.Inputs)
	count("outputs", c.Outputs)
	count("authority", c.Authority)
	count("forbidden_changes", c.ForbiddenChanges)
	count("validation", c.Validation)
}

func (r *reading) validateSteps(steps []step) {
	seen := map[string]bool{}
	for i, s := range steps {
		r.demandName(stepField(i, "id"), s.ID)
		r.demand(s.ID == "" || !seen[s.ID], stepField(i, "id"), "repeats %.40q", s.ID)
		seen[s.ID] = true
		r.demand(s.Title != "", stepField(i, "title"), "is required")
		r.demand(slices.Contains(phases, s.Phase), stepField(i, "phase"), "must be one of %s",
			strings.Join(phases, ", "))
	}
}
