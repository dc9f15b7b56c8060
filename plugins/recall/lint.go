package recall

import (
	"context"
	"regexp"
	"strconv"
	"strings"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/plugins/recall/internal/lint"
	"github.com/nexusd/nexusd/sdk"
)

const maxTerms, maxTerm = 64, 1000

func (in maintainInput) lintRule(all []*catalog.Entry) (lint.Rule, error) {
	var terms []lint.Term
	for _, term := range in.Terms {
		if len(term) > maxTerm || len(in.Terms) > maxTerms {
			return nil, sdk.Invalidf("lint takes %d terms, of %d bytes each.", maxTerms, maxTerm)
		}
		pattern := term
		if !in.Regex {
			pattern = regexp.QuoteMeta(term)
		}
		if compiled, err := regexp.Compile(pattern); err != nil {
			return nil, sdk.Invalidf("The term %.100q is no RE2 pattern: %v.", term, err)
		} else if !isBlank(term) {
			terms = append(terms, lint.Term{Text: term, Pattern: compiled})
		}
	}
	if len(terms) > 0 {
		return lint.Terms(terms), nil
	}
	return lint.Standard(all), nil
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
	rule, err := in.lintRule(all)
	if err != nil {
		return nil, err
	}
	entries := catalog.Below(all, in.Prefix)
	findings, scanned, size := []lint.Finding{}, 0, in.pageSize(in.MaxFindings)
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
		for i, finding := range rule(d) {
			if len(findings) == size {
				return page(strconv.Itoa(i) + " " + d.Path), nil
			}
			if d.Path != resumeAt || i >= skip {
				findings = append(findings, finding)
			}
		}
	}
	return page(""), nil
}
