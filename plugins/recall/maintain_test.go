package recall

import (
	"flag"
	"fmt"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/sdk"
)

// seeded makes rapid's checks the same on every run, unless a seed is asked for.
func seeded(t *testing.T) {
	if flag.Lookup("rapid.seed").Value.String() == "0" {
		equal(t, "seeding", flag.Set("rapid.seed", "1"), nil)
	}
}

// pages returns one field of all items, read a few at a time.
func (m memory) pages(arguments args, list string, fields ...string) (all []string) {
	m.t.Helper()
	for arguments["cursor"] = ""; arguments["cursor"] != "<nil>"; {
		out := m.call("recall_maintain", arguments)
		for i := range out.each(list, "path") {
			var values []string
			for _, field := range fields {
				values = append(values, out.text(fmt.Sprint(list, ".", i, ".", field)))
			}
			all = append(all, strings.Join(values, ":"))
		}
		arguments["cursor"] = out.text("next_cursor")
		equal(m.t, "truncated", out.text("truncated"), arguments["cursor"] != "<nil>")
	}
	return all
}

func TestListsAreTheSameAtAnyPageSize(t *testing.T) {
	m := newMemory(t)
	m.put("profile.md", "x", "recall/a.md", "x", "recall/a/b/c.md", "x", "recall/a/d.md", "x", "recall/a b/e.txt", "x",
		"recall/gone/f.md", "x")
	m.write("delete", "recall/gone")
	for prefix, want := range map[string]string{
		"": "[profile.md recall recall/a b recall/a b/e.txt recall/a.md recall/a recall/a/b " +
			"recall/a/b/c.md recall/a/d.md]",
		"recall/a/":     "[recall/a/b recall/a/b/c.md recall/a/d.md]",
		"recall/a.md":   "[recall/a.md]",
		"recall/absent": "[]",
	} {
		for size := range 5 {
			equal(t, prefix, m.pages(args{"prefix": prefix, "max_entries": size}, "entries", "path"), want)
		}
	}
}

func TestLint(t *testing.T) {
	m := newMemory(t)
	m.put(
		"recall/v/My Note.md", "---\ntags:\n  - a\n---\n# One\n\nThe same text.",
		"recall/v/copy.md", "# Two\n\nthe same\ntext.",
		"recall/v/links.md", "---\n---\n[ok](My%20Note.md#one) [ok](<./My Note.md>) [ok](recall/v/copy.md) [[my "+
			"note|ok]] ![[photo.png]] [web](https://example.com/a.md)\n"+
			"`[[code]]` [[ -f x ]] <!-- [a](no.md) "+
			"-->\n\n```\n[code](no.md)\n```\n[gone](../gone.md)\n[[Nowhere#h]] [ref][r]\n\n[r]: lost.md",
		"recall/v/sub/a.md", "A\n===\n\nOS: Debian", "recall/v/sub/b.md", "# B\n\nOS: Debian", "recall/v/sub/c.md",
		"[shortest](copy.md)",
		"recall/v/yaml.md", "---\ntitle: a: b\nstatus: fine\nverified_at: soon\n---\nyaml",
		"recall/managed/cards/p/active/runbook/old.md", "---\nupdated_at: 2001-01-01\n---\nold",
		"recall/managed/cards/p/active/runbook/new.md", "new",
	)
	m.importFiles(map[string]string{"recall/v/open.md": "---\ntitle: never closed\n\ntext"})
	for _, size := range []int{0, 1, 2} {
		equal(t, "findings",
			strings.Join(m.pages(args{"action": "lint", "max_findings": size}, "findings", "path", "rule", "line"),
				"\n"),
			"recall/managed/cards/p/active/runbook/old.md:stale_card:1\nrecall/v/copy.md:duplicate:1\n"+
				"recall/v/links.md:broken_link:9\nrecall/v/links.md:broken_link:10\nrecall/v/links.md:broken_link:12\n"+
				"recall/v/open.md:bad_front_matter:1\n"+
				strings.TrimSpace(strings.Repeat("recall/v/yaml.md:bad_front_matter:1\n", 3)))
	}
	equal(t, "an underlined title", m.call("recall_read", args{"path": "recall/v/sub/a.md"}).text("recall.title"), "A")
	equal(t, "terms", m.pages(args{"action": "lint", "terms": []string{"The s", "[[code"}}, "findings", "term", "line"),
		"[The s:7 [[code:4]")
	equal(t, "patterns", m.pages(args{
		"action": "lint", "terms": []string{"^old$"}, "regex": true, "prefix": "recall/managed",
	}, "findings", "text"), "[old]")
	m.refused("recall_maintain", args{"action": "lint", "terms": []string{"("}, "regex": true}, sdk.InvalidArgument,
		"RE2")
}
