package recall

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/sdk/sdktest"
)

func TestSearch(t *testing.T) {
	m := newMemory(t)
	m.put(
		"recall/backup.md", "# Database backups\n\nWe bought a disk, and bring dumps back with pg_restore on 10.0.0.1.",
		"recall/restore.md", "# Restore\n\nRestore photos, restore mail, and restore the pg cluster on 10.0.1.0.",
		"recall/tls.md", "# Certificates\n\nThe proxy is reloaded after renewing. It is what it is.",
		"recall/zh.md", "# 反向代理\n\n用nginx做反向代理，猫也喜欢。",
		"recall/acronyms.md", "OOMKilled on two GPUs, says the IT desk's HTTPServer.",
		"recall/rules.md", "---\nNote: mind\n\nthe zebras\n\n---\n\nrest",
		"recall/zh2.md", "# 管理\n\n现代的道理。",
		"recall/code.md",
		"---\ntags: [Kubernetes, café]\n---\nCall getUserName in C++, by e-mail. Ⱥ ȺȺȺ İstanbul ΟΔΟΣ Привет",
	)
	for query, want := range map[string]string{
		"certificate reloading":                 "tls",
		"When do we reload the proxy, and why?": "tls",
		"what it is":                            "tls acronyms",
		"buying disks":                          "backup",
		"certifcate":                            "tls",
		"databsae":                              "backup",
		"oom":                                   "acronyms", "GPU": "acronyms", "gpus": "acronyms",
		"server": "acronyms", "zebra": "rules", "我的猫叫什么": "zh", "Who is IT, at the desk": "acronyms tls",
		"kube":              "code",
		"pg_restore":        "backup restore",
		"10.0.0.1":          "backup restore",
		"代理":                "zh",
		"猫":                 "zh",
		"怎么配置nginx反向代理":     "zh",
		"ＮＧＩＮＸ":             "zh",
		"CAFE":              "code",
		"c++":               "code",
		"email":             "code",
		"getusername":       "code",
		"ⱥⱥⱥ istanbul οδος": "code",
		"привте":            "code",
		"active confirmed medium recall scope md": "",
	} {
		equal(t, query, m.found(query), want)
	}
	hit := m.call("recall_search", args{"query": "Certificates proxy absent"}).at("results.0")
	equal(t, "a hit", hit.text("title")+hit.text("matched_terms")+hit.text("matched_fields"),
		"Certificates[certificates proxy][title body]")
	equal(t, "its link", hit.text("url"), m.URL+"?path=recall%2Ftls.md#recall/library")
	for _, query := range []string{"", " ?！", strings.Repeat("a ", 9000)} {
		_, err := m.Call(sdktest.Owner, "recall_search", args{"query": query})
		equal(t, "refused", err != nil, true)
	}
}

func TestSnippetsLieAroundTheMatch(t *testing.T) {
	m := newMemory(t)
	filler := strings.Repeat("Ⱥ filler words, 填充 ", 300)
	m.put(opsPage, "One needle. "+filler+"The golden needles are here. "+filler)
	snippet := m.call("recall_search", args{"query": "golden needle"}).text("results.0.snippet")
	contains(t, snippet, "The golden needles are here.")
	equal(t, "cut at both ends",
		strings.HasPrefix(snippet, "…") && strings.HasSuffix(snippet, "…") && len(snippet) < 600, true)
}

func TestKindsAndStanding(t *testing.T) {
	m := newMemory(t)
	m.put("recall/a.md", "---\nStatus: Deprecated\ntitle: x: y\n---\n# Deploy\n\ndeploy deploy deploy", "recall/b.md",
		"Among many other things, one can deploy here.",
		"recall/managed/cards/p/active/runbook/c.md", "---\n---\ndeploy")
	equal(t, "the deprecated one is last", strings.HasSuffix(m.found("deploy"), " a"), true)
	search := func(a args) []string {
		a["query"] = "deploy"
		return m.call("recall_search", a).each("results", "path")
	}
	equal(t, "markdown", search(args{"kind": "Markdown", "max_results": 1}), "[recall/b.md]")
	equal(t, "cards", search(args{"kind": "card", "max_results": -1}), "[recall/managed/cards/p/active/runbook/c.md]")
	equal(t, "a folder", len(search(args{"prefix": "recall/managed/", "kind": nil})), 1)
	m.write("patch", "recall/b.md", "old", "deploy", "new", "ship")
	equal(t, "at once after a write", m.found("ship")+"/"+fmt.Sprint(len(search(args{}))), "b/2")
}

func TestTheContextIndex(t *testing.T) {
	m := newMemory(t)
	shared := func() (a answer) {
		raw, err := m.SharedContext(sdktest.Owner, name)
		equal(t, "error", err, nil)
		equal(t, "JSON", json.Unmarshal(raw, &a.value), nil)
		return a
	}
	equal(t, "empty", shared().text("recall"), "map[enabled:true items:[]]")
	m.put("profile.md", "# Profile\n\nLikes short answers.\n\nMore.",
		"recall/docs/projects/shop/project.md", "# Shop\n## Stack\n## Deploy",
		"recall/docs/inbox/new.md", "Unconfirmed", "recall/docs/ops/old.md", "---\nstatus: deprecated\n---\nx",
		"recall/managed/cards/shop/inbox/runbook/a.md", "---\n---\n# Waiting",
		"recall/managed/cards/shop/inbox/runbook/b.md", "---\nstatus: active\ntags: [x]\n---\n# Promoted")
	equal(t, "items", strings.Join(shared().each("recall.items", "description"), "|"),
		"Profile — Likes short answers.|Shop — Stack; Deploy|Promoted · card · x")
	for i := range 40 {
		m.put(fmt.Sprintf("recall/docs/projects/p%d/runbooks/r.md", i), fmt.Sprint("# Runbook ", i))
	}
	a := shared()
	equal(t, "the newest runbooks",
		a.text("recall.items.2.description")+fmt.Sprint(len(a.each("recall.items", "name"))), "Runbook 39 · runbook9")
	contains(t, a.text("warnings.0.message"), "9 of 43")
}
