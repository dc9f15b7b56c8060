package evolution

import (
	"encoding/json"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/time/rate"
	"pgregory.net/rapid"

	"github.com/nexusd/nexusd/plugins/evolution/internal/lifecycle"
	"github.com/nexusd/nexusd/sdk"
)

func TestARefusedChangeHasAFlatCodeAndChangesNothing(t *testing.T) {
	owner := newClient(t)
	c := owner.node("a")
	created := c.apply(change(1, 0, "Back up first.")).Record
	for _, test := range []struct {
		want, cause string
		edit        func(*lifecycle.Change)
	}{
		{"409 LIFECYCLE_REVISION_CONFLICT", "revision 1", func(c *lifecycle.Change) { c.ExpectedRevision = 0 }},
		{"409 LIFECYCLE_POLICY_VERSION_CONFLICT", "v2", func(c *lifecycle.Change) { c.PolicyVersion = "v2" }},
		{"409 LIFECYCLE_OPERATION_CONFLICT", "other content", func(c *lifecycle.Change) {
			c.OperationID = "op_00000000"
		}},
		{"400 LIFECYCLE_TRANSITION_FAILED", "never change", func(c *lifecycle.Change) { c.Record.Device = "b" }},
		{"400 INVALID_ARGUMENT", "not a status", func(c *lifecycle.Change) { c.NextState = "done" }},
		{"400 INVALID_ARGUMENT", "evolution_id", func(c *lifecycle.Change) { c.Record.ID = "evo_1" }},
		{"400 INVALID_ARGUMENT", "operation_id", func(c *lifecycle.Change) { c.OperationID = "" }},
		{"400 INVALID_ARGUMENT", "evidence[0]", func(c *lifecycle.Change) {
			c.Record.Evidence = []lifecycle.Evidence{{Ref: "x"}}
		}},
		{"413 REQUEST_TOO_LARGE", "512 KiB", func(c *lifecycle.Change) {
			c.Record.Title = strings.Repeat("x", 512<<10)
		}},
		{"413 REQUEST_TOO_LARGE", "2 MiB", func(c *lifecycle.Change) { c.Record.Title = strings.Repeat("x", 2<<20) }},
	} {
		next := change(1, 1, "Back up first.")
		test.edit(&next)
		a := c.do("POST", nodeTransition, next)
		equal(t, test.cause, a.flat(), test.want)
		contains(t, a.body, test.cause)
	}
	equal(t, "the record", fmt.Sprint(ask[Record](owner, "GET", RecordPath+idOf(1), nil)), fmt.Sprint(created))
	equal(t, "a node on the owner's route", c.do("DELETE", RecordPath+idOf(1), nil).status, 401)
}

func TestEachOperationCountsOnce(t *testing.T) {
	c := newClient(t)
	records := 0
	rapid.Check(t, func(r *rapid.T) {
		records++
		var revision int64
		for _, back := range rapid.SliceOfN(rapid.Int64Range(-1, 2), 1, 6).Draw(r, "steps") {
			expected := max(revision-back, 0)
			next := change(records, expected, "Lesson.")
			if expected > revision {
				equal(t, "a revision from the future", c.do("POST", nodeTransition, next).status, 409)
				continue
			}
			repeat := expected < revision
			revision = max(revision, expected+1)
			got := c.apply(next)
			if got.Idempotent != repeat || got.Record.Revision != revision ||
				int64(len(got.Record.Operations)) != revision {
				r.Fatalf("got %+v at revision %d", got, revision)
			}
		}
	})
}

func TestOneOfManyWritersWins(t *testing.T) {
	c := newClient(t)
	var writers sync.WaitGroup
	var won atomic.Int32
	for i := range 8 {
		writers.Go(func() {
			next := change(1, 0, "Lesson.")
			next.OperationID += fmt.Sprint(i)
			if a := c.node(fmt.Sprint(i)).do("POST", nodeTransition, next); a.status == 200 {
				won.Add(1)
			} else {
				equal(t, "a loser", a.flat(), "409 LIFECYCLE_REVISION_CONFLICT")
			}
		})
	}
	writers.Wait()
	equal(t, "winners", won.Load(), 1)
}

func TestQueriesRankByWholeWords(t *testing.T) {
	c := newClient(t).node("a")
	for i, statement := range []string{
		"Build with go vet.", "Mango is a fruit.", "重启之前先备份数据库", "?!", "Build Ⱥ daily.",
	} {
		next := change(i, 0, statement)
		if i == 1 {
			next.NextState, next.Record.CanonicalKey = "retired", "vet-fruit"
		}
		c.apply(next)
	}
	for want, q := range map[string]Query{
		"0": {Text: "GO"}, "2": {Text: "请备份一下"}, "3": {Text: "?!"}, "4": {Text: "ⱥ"}, "10": {Text: "vet-fruit"},
		"014": {Text: "Build with go vet."}, "43201": {}, "43": {Limit: 2}, "1": {Statuses: []string{"retired"}},
		"": {ID: idOf(9)},
	} {
		got := ""
		for _, r := range ask[lifecycle.Found](c, "POST", nodeQuery, q).Records {
			got += r.ID[len(r.ID)-1:]
		}
		equal(t, fmt.Sprint(q), got, want)
	}
	contains(t, c.do("POST", nodeQuery, Query{Project: "none"}).body, `"records":[]`)
}

func TestANodeUsesUpOnlyItsOwnQuota(t *testing.T) {
	owner := newClient(t)
	large := func(n int) lifecycle.Change {
		next := change(n, 0, "Lesson.")
		next.Record.Evidence = []lifecycle.Evidence{{Ref: strings.Repeat("x", 500<<10), Relation: "support"}}
		return next
	}
	for n := range 32 {
		owner.node("a").apply(large(n))
	}
	equal(t, "past the quota", owner.node("a").do("POST", nodeTransition, large(32)).flat(), "507 QUOTA_EXCEEDED")
	owner.node("b").apply(large(33))
	equal(t, "records in 4 MiB", ask[lifecycle.Found](owner, "POST", nodeQuery, Query{Limit: 50}).Count, 8)
	ask[any](owner, "DELETE", RecordPath+idOf(0), nil)
	owner.node("a").apply(large(32))
	equal(t, "records", ask[Listing](owner, "POST", QueryPath, Query{Limit: 1}).Total, 33)
}

func TestANodeUsesUpOnlyItsOwnRate(t *testing.T) {
	g := &nodeLimiters{}
	p := New()
	g.byNode.Store("node_a", newNodeLimiter(rate.NewLimiter(0, 1)))
	p.Handle("POST /internal/recall/gated", callback(g, lifecycle.Find), sdk.AgentDockNodes)
	c := newClient(t)
	equal(t, "installing", c.Install(p), nil)
	for _, step := range [][2]string{{"a", "200"}, {"a", "429 RATE_LIMITED"}, {"b", "200"}} {
		equal(t, step[0], c.node(step[0]).do("POST", "/internal/recall/gated", Query{}).flat(), step[1])
	}
}

func TestAnImportKeepsHistoryAndReplacesNothing(t *testing.T) {
	c := newClient(t)
	const file = `{"evolution_id": "evo_0000000000000001", "type": "runbook", "statement": "Lesson.",
		"scope": "project", "project": "shop",
		"status": "verified", "policy_version": "v1", "revision": 7,
		"created_at": "2026-01-02T03:04:05Z", "updated_at": "2026-02-02T03:04:05.5Z",
		"applied_operations": [{"id": "op_00000006", "digest": "theirs"}]}`
	bring := func(file string, dry bool) string {
		return c.do("POST", ImportPath, map[string]any{"record": json.RawMessage(file), "dry_run": dry}).body
	}
	contains(t, bring(file, true), `"imported"`)
	equal(t, "after a dry run", c.do("GET", RecordPath+idOf(1), nil).status, 404)
	contains(t, bring(file, false), `"imported"`)
	contains(t, bring(file, false), `"unchanged"`)
	contains(t, c.do("GET", RecordPath+idOf(1), nil).body, `"revision":7`, "2026-02-02T03:04:05.5Z", "theirs")
	contains(t, bring(strings.Replace(file, "2026-01-02T", "", 1), true), "INVALID_ARGUMENT", "created_at")

	next := change(1, 7, "Lesson.")
	equal(t, "created", c.apply(next).Record.CreatedAt, "2026-01-02T03:04:05Z")
	equal(t, "an operation from before", c.apply(change(1, 6, "Lesson.")).Idempotent, true)
	next.NextState = "retired"
	equal(t, "one from since, changed", c.do("POST", nodeTransition, next).flat(), "409 LIFECYCLE_OPERATION_CONFLICT")
	contains(t, bring(file, false), `"kept"`)
}
