package recall

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

const opsPage = "recall/docs/ops/page.md"

func TestConfirmationRules(t *testing.T) {
	m := newMemory(t)
	m.refused("recall_write", edit("create", opsPage, "content", "x", "confirmed", false), "CONFIRMATION_REQUIRED")
	plan := m.write("plan", opsPage, "content", "planned")
	equal(t, "a plan", plan.text("dry_run"), true)
	contains(t, plan.text("proposed_content"), "scope: ops\n", "\n---\n\nplanned\n")
	m.write("create", opsPage, "content", "x", "dry_run", true)
	m.refused("recall_read", args{"path": opsPage}, sdk.NotFound)

	first := m.write("create", "", "content", "one", "confirmed", false)
	second := m.write("create", "", "content", "two", "confirmed", false)
	contains(t, first.text("recall.path"), "recall/docs/inbox/")
	equal(t, "two creates in one second", first.text("recall.path") == second.text("recall.path"), false)

	m.write("create", opsPage, "content", "port: 1")
	before := m.raw(opsPage)
	m.refused("recall_write", edit("create", opsPage, "content", "y", "overwrite", true), "ALREADY_EXISTS")
	m.refused("recall_write", edit("plan", opsPage, "content", "y"), "ALREADY_EXISTS")
	m.refused("recall_write", edit("delete", opsPage, "confirmed", false), "CONFIRMATION_REQUIRED", "1 document")
	for _, action := range []string{"replace", "append", "patch", "update_fact"} {
		for _, preview := range [][]any{{"confirmed", false}, {"dry_run", true}} {
			out := m.write(action, opsPage,
				append(preview, "content", "port: 2", "old", "1", "new", "2", "key", "port", "value", "2")...)
			equal(t, action+" previews", out.text("dry_run"), true)
			contains(t, out.text("diff"), "--- "+opsPage, "+port: 2")
		}
	}
	equal(t, "would delete", m.write("delete", opsPage, "dry_run", true).text("would_delete"), true)
	equal(t, "after all previews", m.raw(opsPage), before)
}

func TestEdits(t *testing.T) {
	const front = "---\nstatus: active\ntags:\n  - a\n  - b\n---\n"
	const body = "# T\n\n## A\n\n- port: 1\n\n```sh\n# A comment\n```\n\n### Deep\n\nx\n\n## B\n\nport = 2\n名字：旧\n"
	change := func(old, next string) string { return strings.Replace(front+body, old, next, 1) }
	for name, c := range map[string]struct {
		action string
		with   []any
		want   string
	}{
		"append":         {"append", []any{"append", "more\r\nlines"}, front + body + "more\nlines\n"},
		"append content": {"append", []any{"content", "more"}, front + body + "more\n"},
		"every occurrence": {
			"patch", []any{"old", "port", "new", "Port"}, strings.ReplaceAll(front+body, "port", "Port"),
		},
		"section": {
			"patch", []any{"section", "A", "section_content", "new"},
			front + "# T\n\n## A\n\nnew\n\n## B\n\nport = 2\n名字：旧\n",
		},
		"last section": {
			"patch", []any{"section", "## B", "content", "new"}, change("port = 2\n名字：旧\n", "new\n"),
		},
		"fact": {"update_fact", []any{"key", "port", "value", "9"}, change("- port: 1", "- port: 9")},
		"fact in a section": {
			"update_fact", []any{"section", "B", "facts", args{"port": 9, "名字": "新"}},
			change("port = 2\n名字：旧", "port = 9\n名字：新"),
		},
		"fact in YAML": {
			"update_fact", []any{"key", "tags", "value", "a: #b"}, change("\n  - a\n  - b", ` "a: #b"`),
		},
		"fact over a list": {
			"update_fact", []any{"key", "tags", "value", "c"}, change("tags:\n  - a\n  - b", "tags: c"),
		},
		"missing fact": {
			"update_fact", []any{"key", "k", "value", "v", "append_if_missing", true}, front + body + "k: v\n",
		},
		"missing, in section": {
			"update_fact", []any{"section", "B", "key", "k", "value", "v", "append_if_missing", true},
			change("## B\n", "## B\nk: v\n"),
		},
		"replace the body": {"replace", []any{"content", "\ufeffnew\r\n\r\n"}, front + "new\n"},
		"erase":            {"patch", []any{"old", "port = 2\n", "new", ""}, change("port = 2\n", "")},
		"new field": {
			"update_fact", []any{"key", "confidence", "value", "high", "append_if_missing", true},
			change("  - b\n", "  - b\nconfidence: high\n"),
		},
		"replace with fields": {
			"replace", []any{"content", "new", "status", "deprecated", "tags", []string{"c"}},
			"---\nstatus: deprecated\ntags: c\n---\nnew\n",
		},
		"replace all": {" REPLACE ", []any{"content", "---\na: b\n---\nnew"}, "---\na: b\n---\nnew\n"},
	} {
		t.Run(name, func(t *testing.T) {
			m := newMemory(t)
			m.put(opsPage, front+body)
			equal(t, "the result", m.write(c.action, opsPage, c.with...).text("recall.content"), c.want)
			equal(t, "what is stored", m.raw(opsPage), c.want)
		})
	}
}

func TestABadEditChangesNothing(t *testing.T) {
	m := newMemory(t)
	m.put(opsPage, "# T\n\n```\n# Code\n```\na: 1\n"+strings.Repeat("z", 5000))
	before := m.raw(opsPage)
	for code, arguments := range map[string][]args{
		"TEXT_NOT_FOUND":    {edit("patch", opsPage, "old", "absent", "new", "", "append", "x")},
		"SECTION_NOT_FOUND": {edit("patch", opsPage, "old", "a: 1", "new", "b", "section", "Code", "content", "x")},
		"FACT_NOT_FOUND":    {edit("update_fact", opsPage, "facts", args{"a": 2, "b": 3})},
		sdk.Conflict: {
			edit("replace", opsPage, "content", "x", "expected_revision", 2),
			edit("delete", opsPage, "expected_revision", 0),
		},
		sdk.NotFound: {
			edit("append", "recall/absent.md", "append", "x"), edit("restore", opsPage, "revision", 7),
			edit("undelete", opsPage),
		},
		sdk.TooLarge: {
			edit("append", opsPage, "append", strings.Repeat("y", library.MaxSize-100)),
			edit("patch", opsPage, "old", "z", "new", strings.Repeat("y", library.MaxSize)),
		},
		sdk.InvalidArgument: {
			edit("replace", opsPage, "content", " \n"), edit("patch", opsPage),
			edit("update_fact", opsPage, "key", "a", "value", "1\nb: 2"), edit("rename", opsPage),
			edit("patch", opsPage, "section", "T", "append", "x"),
			edit("patch", opsPage, "old", "a: 1", "content", "x"),
			edit("update_fact", opsPage, "key", "status", "value", "stopped"),
			edit("append", opsPage, "append", 5), edit("append", opsPage, "target", "card"), edit("delete", "recall"),
		},
		"NOT_TEXT": {edit("append", opsPage, "append", "a\x00b")},
	} {
		for _, a := range arguments {
			m.refused("recall_write", a, code)
		}
	}
	equal(t, "the document", m.raw(opsPage), before)
}

func TestPaths(t *testing.T) {
	m := newMemory(t)
	for _, path := range []string{
		"/etc/passwd.md", "recall/../x.md", "recall/.git/x.md", "recall//x.md", `recall\x.md`, "notes/x.md",
		"recall/x.exe", "recall/a.md/b.md", "recall/managed/lifecycle/x.md", "recall/a\nb.md",
		"recall/" + strings.Repeat("a", 300) + ".md", "recallx/a.md",
	} {
		m.refused("recall_write", edit("create", path, "content", "x"), "INVALID_PATH")
	}
	m.refused("recall_read", args{"path": "private-notes/notes/a.md"}, "INVALID_PATH", "private_note_manage")
	m.put("recall/any/where/Cafe\u0301 笔记.MD", "x", "profile.md", "me")
	contains(t, m.raw("./recall/any/where/Café 笔记.MD"), "x")
}

func TestCredentialsAreRefusedAndProseIsNot(t *testing.T) {
	m := newMemory(t)
	random := strings.Repeat("A1b2C3d4", 8)
	m.put(opsPage, "Rotate the password and the private key; a token looks like ghp_"+strings.Repeat("x", 36)+
		", a key starts with -----BEGIN RSA PRIVATE KEY----- and task-"+random+
		" is done with sk-learn or sk-ant-api03-your-key-goes-here-please.")
	for _, secret := range []string{
		"-----BEGIN OPENSSH PRIVATE KEY-----\r\n" + random, `"-----BEGIN PRIVATE KEY-----\n` + random,
		"ghp_" + random[:36], "AKIA" + strings.ToUpper(random[:16]),
		"key=sk-proj-" + random, `log\nghp_` + random[:36], "a%3Dghp_" + random[:36], "sk-" + random[:48],
		"xoxb-12345-" + random, "nxm_" + strings.Repeat("ab12", 12), "eyJ" + random + ".eyJ" + random + "." + random,
	} {
		for _, a := range []args{
			edit("append", opsPage, "append", secret), edit("plan", "", "content", secret),
			edit("patch", opsPage, "old", "Rotate", "new", secret),
			{
				"target": "card", "action": "create", "confirmed": true, "title": "T", "content": "short",
				"evidence": secret,
			},
		} {
			m.refused("recall_write", a, "CREDENTIAL_REFUSED", "private_note_manage")
			_, err := m.Call(sdktest.Owner, "recall_write", a)
			equal(t, "the message repeats it", strings.Contains(err.Error(), secret[len(secret)-12:]), false)
		}
	}
}

func TestCards(t *testing.T) {
	m := newMemory(t)
	card := func(more ...any) args {
		return edit("create", "",
			append([]any{
				"target", "card", "title", "Reload the proxy", "content",
				"Reload the proxy after replacing a certificate.",
			}, more...)...)
	}
	preview := m.call("recall_write", card("confirmed", false))
	equal(t, "the plan", preview.text("capture_plan.recommended_action"), "create_card")
	const path = "recall/managed/cards/global/inbox/runbook/reload-the-proxy.md"
	equal(t, "the path", m.call("recall_write", card()).text("recall.path"), path)
	contains(t, m.raw(path), "type: recall-card\ncard_type: runbook\nscope: project\nproject: global\nstatus: inbox\n",
		"\n# Reload the proxy\n")
	m.refused("recall_write", card(), "ALREADY_EXISTS", "overwrite")
	equal(t, "overwritten", m.call("recall_write", card("overwrite", true, "tags", []string{"B", "a"})).
		text("recall.frontmatter.tags"), "a,b")
	similar := m.call("recall_write", card("action", "plan", "title", "Proxy certificates"))
	equal(t, "similar", similar.text("similar_results.0.path")+" "+similar.text("capture_plan.recommended_action"),
		path+" review_similar_then_merge_or_supersede")

	m.refused("recall_write", card("title", "Short", "content", "tiny"), "CARD_HAS_WARNINGS", "under 20")
	m.refused("recall_write", card("title", "Bold", "status", "verified"), "CARD_HAS_WARNINGS", "evidence")
	out := m.call("recall_write", card("title", "重启 代理", "content", "", "summary", "tiny", "allow_warnings", true,
		"type", "decision", "project", "My Shop",
		"evidence", "a\nstatus: verified"))
	equal(t, "a path in any script", out.text("card.path"), "recall/managed/cards/my-shop/inbox/decision/重启-代理.md")
	equal(t, "text stays text", out.text("recall.frontmatter.status")+" "+out.text("recall.frontmatter.evidence"),
		"inbox a\nstatus: verified")
}

func TestDeletingAFolderSaysHowMuchAndIsUndone(t *testing.T) {
	m := newMemory(t)
	for i := range 130 {
		m.put(fmt.Sprintf("recall/a/%d/n.md", i), "---\n---\nzebra")
	}
	m.put("recall/a.md", "zebra", "recall/ab/n.md", "zebra")
	m.write("delete", "recall/a/7/n.md")
	m.refused("recall_write", edit("delete", "recall/a/", "confirmed", false), "CONFIRMATION_REQUIRED",
		"129 documents (1806 bytes)")
	equal(t, "removed", m.write("delete", "recall/a").text("file_count"), 129)
	equal(t, "what is left", len(strings.Fields(m.found("zebra"))), 2)
	m.refused("recall_read", args{"path": "recall/a/1/n.md"}, sdk.NotFound, "undelete")
	equal(t, "listed as deleted", m.call("recall_maintain", args{"prefix": "recall/a/7", "deleted": true}).
		each("entries", "path"), "[recall/a/7/n.md]")

	equal(t, "a preview", m.write("undelete", "recall/a", "confirmed", false).text("dry_run"), true)
	back := m.write("undelete", "recall/a")
	equal(t, "brought back, and not the earlier one", back.text("file_count")+" "+back.text("deleted_earlier"), "129 1")
	equal(t, "its text", m.raw("recall/a/1/n.md"), "---\n---\nzebra\n")
	equal(t, "its history", m.call("recall_maintain", args{"action": "history", "path": "recall/a/1/n.md"}).
		each("revisions", "action"), "[undelete delete replace]")
}

func TestEveryRevisionReadsBackAsItWasWritten(t *testing.T) {
	m := newMemory(t)
	documents := 0
	seeded(t)
	rapid.Check(t, func(r *rapid.T) {
		documents++
		path := fmt.Sprintf("recall/%d.md", documents)
		m.put(path, "---\n---\nstart")
		texts := []string{m.raw(path)}
		for range rapid.IntRange(1, 8).Draw(r, "steps") {
			text := rapid.StringMatching(`[aé界][aé界\n]{0,6}`).Draw(r, "text")
			switch rapid.IntRange(0, 3).Draw(r, "action") {
			case 0:
				m.write("append", path, "append", text)
			case 1:
				m.write("replace", path, "content", text, "expected_revision", len(texts))
			case 2:
				m.write("restore", path, "revision", rapid.IntRange(1, len(texts)).Draw(r, "revision"))
			case 3:
				m.write("delete", path)
				m.write("undelete", path)
				texts = append(texts, m.raw(path), m.raw(path))
			}
			if now := m.raw(path); now != texts[len(texts)-1] {
				texts = append(texts, now)
			}
		}
		var numbers []string
		for cursor := ""; cursor != "<nil>"; {
			history := m.call("recall_maintain",
				args{"action": "history", "path": path, "max_entries": 3, "cursor": cursor})
			numbers = append(numbers, history.each("revisions", "revision")...)
			cursor = history.text("next_cursor")
		}
		slices.Reverse(numbers)
		equal(t, "revisions", len(numbers), len(texts))
		for i, text := range texts {
			equal(t, "the number", numbers[i], i+1)
			equal(t, "a revision", m.call("recall_read", args{"path": path, "revision": i + 1, "include_raw": true}).
				text("recall.raw_content"), text)
			equal(t, "its diff", m.write("diff", path, "revision", i+1).text("changed"), text != texts[len(texts)-1])
		}
	})
}

func TestAppendsCostOnlyWhatTheyAdd(t *testing.T) {
	m := memory{sdktest.New(t), t}
	m.Quota = 300_000
	equal(t, "install", m.Install(New()), nil)
	m.put(opsPage, strings.Repeat("word ", 40_000))
	for i := range 50 {
		m.write("append", opsPage, "append", fmt.Sprint("line ", i))
	}
	m.refused("recall_write", edit("replace", opsPage, "content", strings.Repeat("other", 40_000)), sdk.QuotaExceeded)
}

func TestAReadOnlyTokenPreviewsAndNeverWrites(t *testing.T) {
	m := newMemory(t)
	reader := sdktest.Caller{Token: "reader", ReadOnly: true}
	m.put(opsPage, "text")
	for want, calls := range map[string]map[string]args{
		"": {
			"recall_write":    edit("APPEND", opsPage, "content", "x", "confirmed", false),
			"recall_maintain": {"action": "lint"}, "recall_search": {"query": "text"},
		},
		sdk.Forbidden: {
			"recall_write":    edit("create", "", "content", "x", "confirmed", false),
			"recall_maintain": {"action": " Reindex"},
		},
	} {
		for tool, arguments := range calls {
			_, err := m.Call(reader, tool, arguments)
			equal(t, tool, sdk.Code(err), want)
		}
	}
}
