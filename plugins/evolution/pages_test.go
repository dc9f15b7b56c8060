package evolution

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/nexusd/nexusd/plugins/evolution/internal/lifecycle"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

func TestRecordsAreFilteredInspectedAndRemoved(t *testing.T) {
	t.Parallel()
	c := newClient(t)
	contains(t, c.Visit(recordsPage).Body, "No lesson is recorded")
	c.AddNode(sdktest.Node{Name: "nas"})
	for n := range recordsPerPage {
		c.apply(change(n, 0, "Plain."))
	}
	odd := change(99, 0, "<b>Mount</b> first.")
	odd.NextState = "quarantine"
	odd.Record.Title = strings.Repeat("长", 5000)
	odd.Record.Type = "bug_pattern"
	odd.Record.Scope = "device"
	odd.Record.Project = "<b>home"
	odd.Record.Device = "node_nas"
	odd.Record.Evidence = []lifecycle.Evidence{
		{Ref: "task:7", Relation: "contradict", Rationale: "<b>It hung", RecordedAt: "some day"},
	}
	c.apply(odd)
	contains(t, c.Visit(recordsPage+"?page=2").Body, "51–51 of 51", `<option value="node_nas">nas<`, "bug pattern")
	for _, query := range []string{
		"q=mount", "q=" + idOf(99), "status=quarantine", "type=bug_pattern", "scope=device", "project=%3Cb%3Ehome",
		"device=node_nas",
	} {
		shown := c.Visit(recordsPage + "?" + query).Body
		contains(t, shown, idOf(99), "长…")
		equal(t, query, fmt.Sprint(strings.Count(shown, "lead-cell"), strings.Contains(shown, "<b>")), "1 false")
	}
	contains(t, c.Visit(recordsPage+"?project=gone").Body, "No record fits", `value="gone" selected`)
	contains(t, c.Visit(recordsPage+"?status=odd").Body, "is not a status")

	record := recordsPage + "/" + idOf(99)
	contains(t, c.Visit(record).Body, "&lt;b&gt;Mount", "&lt;b&gt;It hung", "Contradicts", "<dd>nas</dd>",
		"data-confirm")
	contains(t, c.Visit(record, "do", "remove").Notice, "removed")
	equal(t, "afterwards", fmt.Sprint(c.Visit(record).Status, c.Audited()[len(c.Audited())-1:]),
		"404 [evolution.record.remove "+idOf(99)+"]")
}

func TestADamagedRecordIsRemovedInThePage(t *testing.T) {
	t.Parallel()
	p := New()
	p.Start = func(ctx context.Context) error {
		_, err := sdk.Apply(ctx, sdk.Put("record/"+idOf(1), []byte("{")))
		return err
	}
	host := sdktest.New(t, p)
	record := recordsPage + "/" + idOf(1)
	contains(t, host.Visit(record).Body, "is damaged", `value="remove"`)
	contains(t, host.Visit(record, "do", "remove").Notice, "removed")
}

func TestStage3IsTestedAndRunInThePage(t *testing.T) {
	t.Parallel()
	c := newClient(t)
	contains(t, c.Visit(stage3Page).Body, "Nothing is sent", "has not run", "<nexus-settings></nexus-settings>")
	contains(t, c.Visit(stage3Page, "do", "run").Body, "has no model")
	c.endpoint(func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, `{"error": {"message": "<b>Bad the-key"}}`, http.StatusUnauthorized)
	})
	_, err := c.TestSettings("evolution", nil)
	contains(t, sdk.Message(err), "The test failed", "<b>Bad [REDACTED]")
	c.model(`{"candidates": []}`)
	report, err := c.TestSettings("evolution", map[string]any{"model": "typed"})
	contains(t, fmt.Sprint(report, err), "The endpoint works. The model typed answered")

	c.fakeAgentDock("a", 1, "Fact.")
	held, release := context.WithCancel(t.Context())
	defer release()
	c.endpoint(func(w http.ResponseWriter, _ *http.Request) {
		<-held.Done()
		fmt.Fprintf(w, `{"choices":[{"message":{"content":%q}}]}`,
			`{"candidates": [7, {"type": "runbook", "statement": "Rest."}]}`)
	})
	contains(t, c.Visit(stage3Page, "do", "run").Body, "Running", `data-live="1"`)
	contains(t, c.Visit(stage3Page, "do", "run").Body, "running already")
	release()
	for deadline := time.Now().Add(timeout); strings.Contains(c.Visit(stage3Page).Body, `data-live="1"`) &&
		time.Now().Before(deadline); {
		time.Sleep(10 * time.Millisecond)
	}
	contains(t, c.Visit(stage3Page).Body, "completed", "1 task", "2 candidates", "rejected", recordsPage+"/"+idOf(7),
		"When you start one")
	equal(t, "runs", len(ask[History](c, "GET", RunsPath, nil).Runs), 1)
	c.configure(map[string]any{"enabled": true})
	contains(t, c.Visit(stage3Page).Body, "Scheduled", "<dt>Next run</dt><dd><time")
}
