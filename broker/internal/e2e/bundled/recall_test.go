package bundled

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestRecallServesEveryActionOnAFreshBroker(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	session := d.SDKSession("2025-11-25", nil)
	var all string
	for _, step := range [][3]string{
		{"recall_write", `{"target":"markdown","action":"plan","path":"$","content":"x"}`, `"dry_run":true`},
		{
			"recall_write",
			`{"target":"markdown","action":"create","path":"$","confirmed":true,` +
				`"content":"# Journal\n\n## Proxy\n\nport: 80"}`, `"revision":1`,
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
			`{"target":"markdown","action":"replace","path":"$","confirmed":true,"content":"Oops",` +
				`"expected_revision":4}`, `"revision":5`,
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
			`{"target":"card","action":"create","confirmed":true,"title":"Reload",` +
				`"content":"Reload the proxy after a change."}`, `runbook/reload.md`,
		},
		{"recall_search", `{"query":"which proxies?"}`, `"count":2`},
		{"recall_read", `{"path":"$","include_raw":true}`, `"raw_content":"---\ntype: recall\n`},
		{"recall_maintain", `{}`, `"name":"journal.md"`},
		{"recall_maintain", `{"action":"history","path":"$"}`, `"action":"restore","author":"everything"`},
		{"recall_maintain", `{"action":"embedding_status"}`, `"configured":false`},
		{"agentdock_context", `{}`, `{"name":"` + testbed.Journal + `","description":"Journal — Proxy"}`},
	} {
		text := testbed.SDKText(t, session, &sdk.CallToolParams{
			Name: step[0], Arguments: must.Decode[any](strings.ReplaceAll(step[1], "$", testbed.Journal)),
		})
		check.Contains(t, text, step[2])
		all += text
	}
	check.Lacks(t, all, filepath.Dir(d.DataDir))
	d.RecallEdit("replace", testbed.Journal, `"content":"x","expected_revision":1`).Fails(t, "CONFLICT", "revision 8")
	d.Call("recall_maintain", `{"action":"reindex"}`).Fails(t, "EMBEDDING_DISABLED")
	check.Contains(t, d.Call("recall_search", `{"query":"proxy","node_id":"laptop"}`).Body, "were ignored: node_id")
	check.Lacks(t, d.Process.Output.String(), "Reload the proxy")
}

// appendBeside has 8 writers append to one document while disturb runs, and expects each acknowledged line once.
func appendBeside(t *testing.T, d *testbed.Daemon, mayFail bool, disturb func(awaitWrites func())) {
	d.RecallEdit("create", testbed.Journal, `"content":"# Journal"`).Text(t)
	var current atomic.Pointer[testbed.Client]
	var acknowledged sync.Map
	var count atomic.Int64
	var stop atomic.Bool
	var writers sync.WaitGroup
	current.Store(new(d.Client))
	for writer := range 8 {
		writers.Go(func() {
			for i := 0; !stop.Load(); i++ {
				line := fmt.Sprintf("writer%dline%d", writer, i)
				o := current.Load().RecallEdit("append", testbed.Journal, fmt.Sprintf(`"append":%q`, line))
				if o.Succeeded() {
					acknowledged.Store(line, true)
					count.Add(1)
				} else if !mayFail {
					t.Errorf("an append failed: %v %s", o.Err, o.Body)
					return
				}
			}
		})
	}
	func() {
		defer writers.Wait()
		defer stop.Store(true)
		disturb(func() {
			current.Store(new(d.Client))
			goal := count.Load() + 40
			check.Eventually(t, "more appends", func() bool { return count.Load() >= goal })
		})
	}()
	body := d.RecallRead(testbed.Journal)
	acknowledged.Range(func(line, _ any) bool {
		check.Equal(t, fmt.Sprint("copies of ", line), strings.Count(body, "\n"+line.(string)+"\n"), 1)
		return true
	})
	lines := strings.Fields(body)
	check.Contains(t, d.RecallSearch(lines[len(lines)-1]), `"count":1`)
}

func TestRecallLosesNoAppendOfEightWritersAlsoAcrossARestart(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	appendBeside(t, d, false, func(awaitWrites func()) {
		awaitWrites()
		d.Sh("nexusd plugin restart recall")
		awaitWrites()
	})
}

func TestRecallKeepsWhatItAcknowledgedThroughSIGKILL(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	appendBeside(t, d, true, func(awaitWrites func()) {
		awaitWrites()
		crashPlugin(d, "recall")
		awaitWrites()
		d.CrashAndRestart()
		awaitWrites()
	})
}

func TestRecallsIndexRebuildsItself(t *testing.T) {
	testbed.NeedsOneBroker(t, "it replaces a file in the cache of the broker that runs Recall")
	t.Parallel()
	d := testbed.NewDaemon(t)
	other := testbed.NewDaemon(t)
	snapshotOf := func(d *testbed.Daemon, word string) []byte {
		d.RecallEdit("create", "recall/"+word+"s.md", `"content":"`+word+`"`).Text(t)
		d.RecallEdit("create", testbed.Journal, `"content":"`+word+`"`).Text(t)
		must.Do(os.RemoveAll(filepath.Join(d.DataDir, "cache", "recall")))
		d.Sh("nexusd plugin restart recall")
		check.Eventually(t, "a snapshot", func() bool {
			return len(must.Get(filepath.Glob(filepath.Join(d.DataDir, "cache", "recall", "index")))) == 1
		})
		return must.Get(os.ReadFile(filepath.Join(d.DataDir, "cache", "recall", "index")))
	}
	behind := snapshotOf(d, "walrus")
	foreign := snapshotOf(other, "penguin")
	d.RecallEdit("replace", testbed.Journal, `"content":"giraffe"`).Text(t)
	for what, snapshot := range map[string][]byte{
		"behind": behind, "of another database": foreign, "cut": behind[:len(behind)/2], "empty": nil,
	} {
		d.Sh("nexusd plugin disable recall")
		must.Do(os.WriteFile(filepath.Join(d.DataDir, "cache", "recall", "index"), snapshot, 0o600))
		d.Sh("nexusd plugin enable recall")
		for word, count := range map[string]int{"giraffe": 1, "walrus": 1, "penguin": 0} {
			check.Equal(t, word+" with an index that is "+what,
				must.Decode[struct{ Count int }](d.RecallSearch(word)).Count, count)
		}
		check.Lacks(t, d.Call("recall_maintain", "{}").Text(t), "penguin")
	}
}

func TestRecallImportsAndExportsAFolder(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.Sh(`mkdir -p vault/.obsidian 'vault/My Notes' && printf '\357\273\277---\r\ntags:\r\n  ` +
		`- zoo\r\n---\r\n# Okapi\r\n' > 'vault/My Notes/Ökapi.MD' && touch vault/a.png`)
	check.Contains(t, d.Sh("nexusd recall import vault --into recall/vault"),
		"Left out .obsidian/: It is hidden.", "2 new, 0 updated, 0 unchanged, 1 left out")
	check.Contains(t, d.RecallSearch("zoo"), `"title":"Okapi"`)
	d.Sh(`nexusd recall export out && cmp 'vault/My Notes/Ökapi.MD' 'out/recall/vault/My Notes/Ökapi.MD'`)
	d.Sh("cmp vault/a.png out/recall/vault/a.png")
	check.Contains(t, d.Sh("nexusd recall import out --json"), `"unchanged": 2`)
	check.Contains(t, d.ShFails("nexusd recall import absent"), "no such file")
	check.Contains(t, d.ShFails("nexusd recall purge recall/vault"), "--yes")
	check.Equal(t, "an MCP token on the owner's route", d.Do("POST", "/v1/recall/export", "{}").Status, 401)
}

func TestRecallFinishesAMoveAfterACrash(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.Sh(`mkdir -p v/a want/b/c && echo home | tee v/Home.md > want/Home.md && for i in $(seq 600); do ` +
		`echo "[$i](../Home.md)" > v/a/$i.md; echo "[$i](../../Home.md)" > want/b/c/$i.md; done`)
	d.Sh("nexusd recall import v --into v")
	web, pid := d.SignInOwner(), d.Plugin("recall").PID
	var moving sync.WaitGroup
	moving.Go(func() { web.Submit("/recall/library/move?path=recall/v/a", "folder", "recall/v/b", "name", "c") })
	await := func(name, link string) {
		check.Eventually(t, name, func() bool {
			return strings.Contains(d.Sh(`nexusd call recall_read '{"path":"recall/v/b/c/`+name+`"}' || true`), link)
		})
	}
	await("1.md", "Home.md")
	must.Do(syscall.Kill(pid, syscall.SIGKILL))
	moving.Wait()
	await("99.md", "../../Home.md") // the last in order
	d.Sh("nexusd recall export got --from v && diff -r want got")
}

func TestBundledPluginsAreProcessesAndCannotBeReplaced(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	pids := map[int]bool{d.Process.Pid: true}
	for _, name := range []string{"recall", "vector", "workflow", "notes", "evolution", "live", "notify"} {
		p := d.Plugin(name)
		check.Equal(t, name, p.State == "running" && p.Bundled && !pids[p.PID], true)
		pids[p.PID] = true
	}
	check.Contains(t, d.ShFails("nexusd plugin remove --purge recall"), "part of nexusd")
	d.Sh(`printf '#!/bin/sh\nexec %s bundled-plugin notes\n' "$(command -v nexusd)" > impostor`)
	check.Contains(t, d.ShFails("nexusd plugin install impostor"), "cannot be replaced")

	d.Sh("nexusd plugin disable recall")
	d.Process.Stop(syscall.SIGTERM)
	d.StartBroker()
	check.Equal(t, "after a restart", d.Plugin("recall").State, "disabled")
	d.Pair("dock")
	d.Env = append(d.Env, "TOOLS="+mock.Definition("Recall_Search")+","+mock.Definition("good"))
	d.Start("agentlink run -- " + strings.Replace(mock.ServerCommand(), "=sdk", "=legacy", 1))
	d.AwaitTools("agentdock_context private_note_manage workflow_template_manage good")
}

// crashPlugin kills a plugin's process, and waits for the next.
func crashPlugin(d *testbed.Daemon, name string) {
	d.T.Helper()
	old := d.Plugin(name).PID
	check.Equal(d.T, name+" is running", old > 0, true)
	must.Do(syscall.Kill(old, syscall.SIGKILL))
	check.Eventually(d.T, "a new process of "+name, func() bool {
		return !slices.Contains([]int{0, old}, d.Plugin(name).PID)
	})
}
