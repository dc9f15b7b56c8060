// Package lint finds what is wrong with documents.
package lint

import (
	"cmp"
	"fmt"
	"regexp"
	"strings"
	"time"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/plugins/recall/internal/links"
	"github.com/nexusd/nexusd/plugins/recall/internal/markdown"
)

// A card is stale after this many days in the inbox, or without being verified or edited.
const (
	inboxDays   = 30
	currentDays = 180
)

const (
	maxText = 300
	// maxFindings bounds those of one document for terms, which a pattern can find on every line.
	maxFindings = 10_000
)

// Finding is one fault.
type Finding struct {
	Path string `json:"path"`
	Line int    `json:"line"`
	// Rule is term, broken_link, duplicate, bad_front_matter or stale_card.
	Rule string `json:"rule"`
	Term string `json:"term,omitempty"`
	Text string `json:"text"`
}

// Rule checks one document.
type Rule func(library.Document) []Finding

// Term is something to look for.
type Term struct {
	Text    string
	Pattern *regexp.Regexp
}

// Terms finds the lines that have one of terms.
func Terms(terms []Term) Rule {
	return func(d library.Document) (findings []Finding) {
		for i, line := range strings.Split(d.Text(), "\n") {
			for _, term := range terms {
				if len(findings) < maxFindings && term.Pattern.MatchString(line) {
					findings = append(findings,
						Finding{d.Path, i + 1, "term", term.Text, markdown.OneLine(line, maxText)})
				}
			}
		}
		return findings
	}
}

// DefaultRule has all other rules. all is every entry, by path.
func DefaultRule(all []*catalog.Entry) Rule {
	targets := links.All(all)
	firstWith := map[uint64]string{}
	fingerprints := map[string]uint64{}
	for _, e := range all {
		if !e.Deleted() {
			firstWith[e.Fingerprint] = cmp.Or(firstWith[e.Fingerprint], e.Path)
			fingerprints[e.Path] = e.Fingerprint
		}
	}
	return func(d library.Document) (findings []Finding) {
		report := func(rule string, line int, format string, args ...any) {
			findings = append(findings, Finding{
				Path: d.Path, Line: line, Rule: rule, Text: markdown.OneLine(fmt.Sprintf(format, args...), maxText),
			})
		}
		p := catalog.Parse(d.Path, d.Text())
		for _, problem := range frontMatterProblems(p) {
			report("bad_front_matter", 1, "The front matter is faulty: %s.", problem)
		}
		if fingerprint := fingerprints[d.Path]; fingerprint != 0 && firstWith[fingerprint] != d.Path {
			report("duplicate", 1, "It is a duplicate of %s.", firstWith[fingerprint])
		}
		if why := staleness(d, p); why != "" {
			report("stale_card", 1, "The card is stale: %s.", why)
		}
		for _, link := range p.Links() {
			if _, broken := targets.Follow(d.Path, link); broken {
				report("broken_link", link.Line, "The link to %s is broken: there is no such document.", link.Target)
			}
		}
		return findings
	}
}

func frontMatterProblems(p catalog.Parsed) (problems []string) {
	if p.Unclosed() {
		return []string{"no line of --- ends it"}
	}
	if p.Problems != nil {
		problems = strings.Split(p.Problems.Error(), "\n")
	}
	for _, key := range []string{"status", "scope", "confidence", "card_type"} {
		if p.Fields[key] != "" && p.Choice(key) == "" {
			problems = append(problems, fmt.Sprintf("%s is %.40q, and not one of %s", key, p.Fields[key],
				strings.Join(catalog.Choices[key], ", ")))
		}
	}
	for _, key := range []string{"verified_at", "created_at", "updated_at"} {
		if p.Fields[key] != "" && p.Fields.Time(key).IsZero() {
			problems = append(problems, key+" is not a date such as 2030-01-31")
		}
	}
	return problems
}

func staleness(d library.Document, p catalog.Parsed) string {
	if !catalog.IsCard(d.Path) {
		return ""
	}
	// A first revision may be an import, whose own dates say more than its time.
	touched := cmp.Or(p.Fields.Time("verified_at"), p.Fields.Time("updated_at"), p.Fields.Time("created_at"),
		d.Modified)
	if d.Number > 1 && d.Modified.After(touched) {
		touched = d.Modified
	}
	switch days, status := int(time.Since(touched).Hours()/24), p.Status(); {
	case status == "stale":
		return "its status says so"
	case status == "inbox" && days > inboxDays:
		return fmt.Sprintf("it has waited %d days for a review", days)
	case catalog.IsCurrent(status) && days > currentDays:
		return fmt.Sprintf("it was last verified or edited %d days ago", days)
	}
	return ""
}
