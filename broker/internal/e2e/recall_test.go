package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
)

const journal = "recall/docs/ops/journal.md"

// recallEdit makes a confirmed change. more is further JSON members.
func (c client) recallEdit(action, path, more string) outcome {
	return c.call("recall_write",
		fmt.Sprintf(`{"target":"markdown","action":%q,"path":%q,"confirmed":true,%s}`, action, path, more))
}

func (c client) recallRead(path string) string {
	c.t.Helper()
	return decode[struct{ Recall struct{ Body string } }](c.call("recall_read",
		fmt.Sprintf(`{"path":%q}`, path)).text(c.t)).Recall.Body
}

func (c client) recallSearch(query string) string {
	c.t.Helper()
	return c.call("recall_search", fmt.Sprintf(`{"query":%q}`, query)).text(c.t)
}

func TestRecallServesEveryActionOnAFreshBroker(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	session := h.sdkSession("2025-11-25", nil)
	var all string
	for _, step := range [][3]string{
		{"recall_write", `{"target":"markdown","action":"plan","path":"$","content":"x"}`, `"dry_run":true`},
		{
			"recall_write",
			`{"target":"markdown","action":"create","path":"$","confirmed":true,"content":"# Journal\n\n## Proxy\n\nport: 80"}`, `"revision":1`,
		},
		{
			"recall_write",
			`{"target":"markdown","action":"append","path":"$","confirmed":true,"append":"See [[nowhere]]."}`,
			`"revision":2`,
		},
		{
			"recall_write",
			`{"target":"markdown","action":"patch","path":"$","confirmed":true,"old":"See","new":"Read"}`,
			`Read [[nowhere]]`,
		},
		{
			"recall_write",
			`{"target":"markdown","action":"update_fact","path":"$","confirmed":true,"key":"port","value":"443"}`,
			`"written":true`,
		},
		{"recall_maintain", `{"action":"lint"}`, `"rule":"broken_link"`},
		{
			"recall_write",
			`{"target":"markdown","action":"replace","path":"$","confirmed":true,"content":"Oops","expected_revision":4}`, `"revision":5`,
		},
		{
			"recall_write", `{"target":"markdown","action":"diff","path":"$","revision":1,"to_revision":4}`,
			`-port: 80\n+port: 443`,
		},
		{
			"recall_write", `{"target":"markdown","action":"restore","path":"$","confirmed":true,"revision":4}`,
			`port: 443`,
		},
		{
			"recall_write", `{"target":"markdown","action":"delete","path":"recall/docs","confirmed":true}`,
			`"file_count":1`,
		},
		{
			"recall_write", `{"target":"markdown","action":"undelete","path":"recall/docs","confirmed":true}`,
			`"undeleted":true`,
		},
		{
			"recall_write",
			`{"target":"card","action":"plan","title":"Reload","content":"Reload the proxy after a change."}`,
			`"create_card"`,
		},
		{
			"recall_write",
			`{"target":"card","action":"create","confirmed":true,"title":"Reload","content":"Reload the proxy after a change."}`, `runbook/reload.md`,
		},
		{"recall_search", `{"query":"which proxies?"}`, `"count":2`},
		{"recall_read", `{"path":"$","include_raw":true}`, `"raw_content":"---\ntype: recall\n`},
		{"recall_maintain", `{}`, `"name":"journal.md"`},
		{"recall_maintain", `{"action":"history","path":"$"}`, `"action":"restore","author":"everything"`},
		{"recall_maintain", `{"action":"embedding_status"}`, `"configured":false`},
		{"agentdock_context", `{}`, `{"name":"` + journal + `","description":"Journal — Proxy"}`},
	} {
		text := sdkText(t, session,
			&sdk.CallToolParams{Name: step[0], Arguments: decode[any](strings.ReplaceAll(step[1], "$", journal))})
		contains(t, text, step[2])
		all += text
	}
	lacks(t, all, filepath.Dir(h.dataDir))
	h.recallEdit("replace", journal, `"content":"x","expected_revision":1`).fails(t, "CONFLICT", "revision 8")
	h.call("recall_maintain", `{"action":"reindex"}`).fails(t, "EMBEDDING_DISABLED")
	contains(t, h.call("recall_search", `{"query":"proxy","node_id":"laptop"}`).body, "were ignored: node_id")
	lacks(t, h.broker.output.String(), "Reload the proxy")
}

// appendBeside has 8 writers append to one document while disturb runs, and demands each acknowledged line once.
func appendBeside(t *testing.T, h *hub, mayFail bool, disturb func(awaitWrites func())) {
	h.recallEdit("create", journal, `"content":"# Journal"`).text(t)
	var current atomic.Pointer[client]
	var acknowledged sync.Map
	var count atomic.Int64
	var stop atomic.Bool
	var writers sync.WaitGroup
	current.Store(new(h.client))
	for writer := range 8 {
		writers.Go(func() {
			for i := 0; !stop.Load(); i++ {
				line := fmt.Sprintf("writer%dline%d", writer, i)
				if o := current.Load().recallEdit("append", journal, fmt.Sprintf(`"append":%q`, line)); o.succeeded() {
					acknowledged.Store(line, true)
					count.Add(1)
				} else if !mayFail {
					t.Errorf("an append failed: %v %s", o.err, o.body)
					return
				}
			}
		})
	}
	func() {
		defer writers.Wait()
		defer stop.Store(true)
		disturb(func() {
			current.Store(new(h.client))
			goal := count.Load() + 40
			eventually(t, "more appends", func() bool { return count.Load() >= goal })
		})
	}()
	body := h.recallRead(journal)
	acknowledged.Range(func(line, _ any) bool {
		equal(t, fmt.Sprint("copies of ", line), strings.Count(body, "\n"+line.(string)+"\n"), 1)
		return true
	})
	lines := strings.Fields(body)
	contains(t, h.recallSearch(lines[len(lines)-1]), `"count":1`)
}

func TestRecallLosesNoAppendOfEightWritersAlsoAcrossARestart(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	appendBeside(t, h, false, func(awaitWrites func()) {
		awaitWrites()
		h.sh("nexusd plugin restart recall")
		awaitWrites()
	})
}

func TestRecallKeepsWhatItAcknowledgedThroughSIGKILL(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	appendBeside(t, h, true, func(awaitWrites func()) {
		awaitWrites()
		h.crashPlugin("recall")
		awaitWrites()
		h.crashBroker()
		awaitWrites()
	})
}

func TestRecallsIndexRebuildsItself(t *testing.T) {
	t.Parallel()
	h, other := newHub(t), newHub(t)
	snapshotOf := func(h *hub, word string) []byte {
		h.recallEdit("create", "recall/"+word+"s.md", `"content":"`+word+`"`).text(t)
		h.recallEdit("create", journal, `"content":"`+word+`"`).text(t)
		must(os.RemoveAll(filepath.Join(h.dataDir, "cache", "recall")))
		h.sh("nexusd plugin restart recall")
		eventually(t, "a snapshot", func() bool {
			return len(value(filepath.Glob(filepath.Join(h.dataDir, "cache", "recall", "index")))) == 1
		})
		return value(os.ReadFile(filepath.Join(h.dataDir, "cache", "recall", "index")))
	}
	behind, foreign := snapshotOf(h, "walrus"), snapshotOf(other, "penguin")
	h.recallEdit("replace", journal, `"content":"giraffe"`).text(t)
	for what, snapshot := range map[string][]byte{
		"behind": behind, "of another database": foreign, "cut": behind[:len(behind)/2], "empty": nil,
	} {
		h.sh("nexusd plugin disable recall")
		must(os.WriteFile(filepath.Join(h.dataDir, "cache", "recall", "index"), snapshot, 0o600))
		h.sh("nexusd plugin enable recall")
		for word, count := range map[string]int{"giraffe": 1, "walrus": 1, "penguin": 0} {
			equal(t, word+" with an index that is "+what, decode[struct{ Count int }](h.recallSearch(word)).Count,
				count)
		}
		lacks(t, h.call("recall_maintain", "{}").text(t), "penguin")
	}
}

func TestRecallImportsAndExportsAFolder(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	h.sh(`mkdir -p vault/.obsidian 'vault/My Notes' && printf '\357\273\277---\r\ntags:\r\n  - zoo\r\n---\r\n# Okapi\r\n' > 'vault/My Notes/Ökapi.MD' && touch vault/a.png`)
	contains(t, h.sh("nexusd recall import vault --into recall/vault"),
		"Left out .obsidian/: It is hidden.", "Left out a.png", "1 new, 0 updated, 0 unchanged, 2 left out")
	contains(t, h.recallSearch("zoo"), `"title":"Okapi"`)
	h.sh(`nexusd recall export out && cmp 'vault/My Notes/Ökapi.MD' 'out/recall/vault/My Notes/Ökapi.MD'`)
	contains(t, h.sh("nexusd recall import out --json"), `"unchanged": 1`)
	contains(t, h.refused("nexusd recall import absent"), "no such file")
	contains(t, h.refused("nexusd recall purge recall/vault"), "--yes")
	equal(t, "an MCP token on the owner's route", h.do("POST", "/v1/recall/export", "{}").status, 401)
}

func TestBundledPluginsAreProcessesThatStayInPlace(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	pids := map[int]bool{h.broker.Pid: true}
	for _, name := range []string{"recall", "vector", "workflow", "notes", "evolution", "live"} {
		p := h.plugin(name)
		equal(t, name, p.State == "running" && p.Bundled && !pids[p.PID], true)
		pids[p.PID] = true
	}
	contains(t, h.refused("nexusd plugin remove --purge recall"), "part of nexusd")
	h.sh(`printf '#!/bin/sh\nexec %s bundled-plugin notes\n' "$(command -v nexusd)" > impostor`)
	contains(t, h.refused("nexusd plugin install impostor"), "cannot be replaced")

	h.sh("nexusd plugin disable recall")
	h.broker.end(syscall.SIGTERM)
	h.startBroker()
	equal(t, "after a restart", h.plugin("recall").State, "disabled")
	h.pair("dock")
	h.env = append(h.env, "TOOLS="+definition("Recall_Search")+","+definition("good"))
	h.start("agentlink run -- " + strings.Replace(serverCommand(), "=sdk", "=legacy", 1))
	h.awaitNames("agentdock_context private_note_manage workflow_template_manage good")
}
