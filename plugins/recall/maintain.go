package recall

import (
	"cmp"
	"context"
	"math"
	"path"
	"regexp"
	"strconv"
	"strings"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/plugins/recall/internal/lint"
	"github.com/nexusd/nexusd/sdk"
)

const (
	defaultPage = 200
	maxPage     = 1000
)

var maintainTool = sdk.Tool{
	Name: "recall_maintain", Title: "Maintain Recall", Local: true, Lenient: true,
	Description: "Look after Recall. list shows documents and folders. " +
		"history shows one document's revisions, for recall_write's diff and restore. " +
		"lint finds broken links, duplicates, bad front matter and stale cards, or else the terms that you give. " +
		"embedding_status and reindex concern vector search. " +
		"An answer with a next_cursor has more: pass that as cursor.",
	Choices: map[string][]string{"action": {"list", "history", "lint", "embedding_status", "reindex", "reindex_cards"}},
}

type maintainInput struct {
	Action      string   `json:"action,omitempty" jsonschema:"default list"`
	Prefix      string   `json:"prefix,omitempty" jsonschema:"a folder, such as recall/docs/ops; default everything"`
	Path        string   `json:"path,omitempty" jsonschema:"history: the document"`
	Deleted     bool     `json:"deleted,omitempty" jsonschema:"list: the deleted documents, which undelete can bring back"`
	Terms       []string `json:"terms,omitempty" jsonschema:"lint: report the lines that hold one of these"`
	Regex       bool     `json:"regex,omitempty" jsonschema:"lint: the terms are RE2 patterns"`
	MaxEntries  int      `json:"max_entries,omitempty" jsonschema:"list, history: default 200, at most 1000"`
	MaxFindings int      `json:"max_findings,omitempty" jsonschema:"lint: default 200, at most 1000"`
	MaxResults  int      `json:"max_results,omitempty" jsonschema:"stands in for either"`
	Cursor      string   `json:"cursor,omitempty" jsonschema:"the next_cursor of the page before"`
}

// OnlyReads lets a read-only token do all but rebuild vectors.
func (in maintainInput) OnlyReads() bool { return !strings.HasPrefix(in.Action, "reindex") }

func (in maintainInput) pageSize(asked int) int {
	return limit(cmp.Or(asked, in.MaxResults), defaultPage, maxPage)
}

func (r *recall) maintain(ctx context.Context, in maintainInput) (out result, err error) {
	if in.Prefix, err = library.Prefix(cmp.Or(in.Path, in.Prefix)); err != nil {
		return nil, err
	}
	in.Action = cmp.Or(in.Action, "list")
	switch in.Action {
	case "list":
		out, err = r.list(ctx, in)
	case "history":
		out, err = history(ctx, in)
	case "lint":
		out, err = r.lint(ctx, in)
	case "embedding_status":
		out = embeddingStatus(r.vectors.Status(ctx, true))
	case "reindex":
		out, err = r.reindex(ctx, in.Prefix)
	case "reindex_cards":
		out, err = r.reindex(ctx, cmp.Or(in.Prefix, library.Cards))
	}
	if err != nil {
		return nil, err
	}
	out["recall_action"] = in.Action
	return withOrigin(ctx, out), nil
}

// paged marks a page as the last, if next is empty.
func paged(out result, next string) result {
	out["truncated"] = next != ""
	if next != "" {
		out["next_cursor"] = next
	}
	return out
}

var errCursor = sdk.Invalidf("The cursor is not a next_cursor of this action.")

type listed struct {
	Path     string `json:"path"`
	Name     string `json:"name"`
	Type     string `json:"type"`
	Size     int    `json:"size_bytes"`
	Modified string `json:"modified,omitempty"`
	Revision int    `json:"revision,omitempty"`
	Deleted  string `json:"deleted_at,omitempty"`
}

// list gives each folder just before its first document. A cursor is the last path, with a slash if it is a folder's.
func (r *recall) list(ctx context.Context, in maintainInput) (result, error) {
	if _, err := library.Prefix(in.Cursor); err != nil {
		return nil, errCursor
	}
	entries, err := r.catalog.Entries(ctx, in.Prefix)
	if err != nil {
		return nil, err
	}
	page := []listed{}
	last := in.Cursor
	size := in.pageSize(in.MaxEntries)
	for _, e := range entries[catalog.From(entries, in.Cursor):] {
		key := ""
		for segment := range strings.SplitAfterSeq(e.Path, "/") {
			key += segment
			if key <= last || strings.HasPrefix(in.Prefix+"/", key) && key != e.Path || e.Deleted() != in.Deleted {
				continue
			}
			if len(page) == size {
				return paged(result{"entries": page, "count": len(page)}, last), nil
			}
			page = append(page, listedAt(e, key))
			last = key
		}
	}
	return paged(result{"entries": page, "count": len(page)}, ""), nil
}

func listedAt(e *catalog.Entry, key string) listed {
	if folder, isFolder := strings.CutSuffix(key, "/"); isFolder {
		return listed{Path: folder, Name: path.Base(folder), Type: "directory"}
	}
	file := listed{
		Path: e.Path, Name: path.Base(e.Path), Type: "file", Size: e.Size, Modified: timestamp(e.Modified),
		Revision: e.Revision,
	}
	if e.Deleted() {
		file.Deleted = timestamp(e.Deletion)
	}
	return file
}

func history(ctx context.Context, in maintainInput) (result, error) {
	from, err := strconv.Atoi(cmp.Or(in.Cursor, strconv.Itoa(math.MaxInt)))
	if err != nil || from < 1 {
		return nil, errCursor
	}
	if in.Prefix == "" {
		return nil, sdk.Invalidf("history needs the path of a document.")
	}
	d, err := find(ctx, in.Prefix)
	if err != nil {
		return nil, err
	}
	size := in.pageSize(in.MaxEntries)
	next := ""
	revisions, err := d.History(ctx, from, size+1)
	if len(revisions) > size {
		next = strconv.Itoa(revisions[size].Number)
		revisions = revisions[:size]
	}
	return paged(result{"path": d.Path, "revisions": revisions, "count": len(revisions)}, next), err
}

const (
	maxTerms = 64
	maxTerm  = 1000
)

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
	return lint.DefaultRule(all), nil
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
	findings := []lint.Finding{}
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
