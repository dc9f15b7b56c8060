package recall

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/plugins/recall/internal/markdown"
	"github.com/nexusd/nexusd/sdk"
)

const (
	// A card is stale after this many days in the inbox, or without being verified or edited.
	inboxDays   = 30
	currentDays = 180

	maxTerms       = 64
	maxTerm        = 1000
	maxFindingText = 300
	// maxFindings bounds those of one document for terms, which a pattern can find on every line.
	maxFindings = 10_000
)

// finding is one fault.
type finding struct {
	Path string `json:"path"`
	Line int    `json:"line"`
	// Rule is term, broken_link, duplicate, bad_front_matter or stale_card.
	Rule string `json:"rule"`
	Term string `json:"term,omitempty"`
	Text string `json:"text"`
}

// lint's cursor is how many of a document's findings to skip, a space, and its path.
func (r *recall) lint(ctx context.Context, in maintainInput) (result, error) {
	count, resumeAt, _ := strings.Cut(in.Cursor, " ")
	skip, err := strconv.Atoi(count)
	if err != nil && in.Cursor != "" {
		return nil, errCursor
	}
	all, err := r.catalog.Entries(ctx, "")
	if err != nil {
		return nil, err
	}
	links, err := r.catalog.Links(ctx)
	if err != nil {
		return nil, err
	}
	rule, err := newLintRule(in.Terms, in.Regex, all, links)
	if err != nil {
		return nil, err
	}
	entries := catalog.Below(all, in.Prefix)
	findings := []finding{}
	scanned := 0
	size := in.pageSize(in.MaxFindings)
	page := func(next string) result {
		return paged(result{
			"terms": append([]string{}, in.Terms...), "regex": in.Regex, "files_scanned": scanned,
			"finding_count": len(findings), "findings": findings,
		}, next)
	}
	for d, err := range library.GetMany(ctx, catalog.Paths(entries[catalog.From(entries, resumeAt):], false)) {
		if err != nil {
			return nil, err
		}
		if !d.Exists() {
			continue
		}
		scanned++
		for i, f := range rule(d) {
			if len(findings) == size {
				return page(strconv.Itoa(i) + " " + d.Path), nil
			}
			if d.Path != resumeAt || i >= skip {
				findings = append(findings, f)
			}
		}
	}
	return page(""), nil
}

// lintRule checks one document.
type lintRule func(library.Document) []finding

// newLintRule finds the lines that have one of terms, or without any, all other faults. all is every entry, by path.
func newLintRule(terms []string, regex bool, all []*catalog.Entry, links *catalog.Links) (lintRule, error) {
	patterns := map[string]*regexp.Regexp{}
	for _, term := range terms {
		if len(term) > maxTerm || len(terms) > maxTerms {
			return nil, sdk.Invalidf("lint takes %d terms, of %d bytes each.", maxTerms, maxTerm)
		}
		pattern := term
		if !regex {
			pattern = regexp.QuoteMeta(term)
		}
		var err error
		if patterns[term], err = regexp.Compile(pattern); err != nil {
			return nil, sdk.Invalidf("The term %.100q is no RE2 pattern: %v.", term, err)
		}
	}
	terms = slices.DeleteFunc(slices.Clone(terms), isBlank)
	if len(terms) == 0 {
		return defaultLintRule(all, links), nil
	}
	return func(d library.Document) (findings []finding) {
		for i, line := range strings.Split(d.Text(), "\n") {
			for _, term := range terms {
				if len(findings) < maxFindings && patterns[term].MatchString(line) {
					text := markdown.OneLine(line, maxFindingText)
					findings = append(findings, finding{d.Path, i + 1, "term", term, text})
				}
			}
		}
		return findings
	}, nil
}

func defaultLintRule(all []*catalog.Entry, links *catalog.Links) lintRule {
	firstWith := map[uint64]string{}
	fingerprints := map[string]uint64{}
	for _, e := range all {
		if !e.Deleted() {
			firstWith[e.Fingerprint] = cmp.Or(firstWith[e.Fingerprint], e.Path)
			fingerprints[e.Path] = e.Fingerprint
		}
	}
	return func(d library.Document) (findings []finding) {
		report := func(rule string, line int, format string, args ...any) {
			text := markdown.OneLine(fmt.Sprintf(format, args...), maxFindingText)
			findings = append(findings, finding{Path: d.Path, Line: line, Rule: rule, Text: text})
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
			if _, broken := links.Follow(d.Path, link); broken {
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
