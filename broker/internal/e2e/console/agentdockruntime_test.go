package console

import (
	"context"
	"encoding/json"
	"fmt"
	"net/url"
	"strings"
	"sync"
	"time"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// agentDockRuntime is the runtime API of an AgentDock. It answers a request such as "GET /tasks" or
// "POST /mcp enable wiki" from a table, and notes each with its query or body.
type agentDockRuntime struct {
	*testbed.AgentDock
	answers sync.Map // from a request to JSON, or to a dockError
	asked   check.Transcript
}

const deploySkill = "\ufeff---\r\nname: deploy\r\ndescription: Ship a service\r\n---\r\n# Deploying\r\n\r\nRead " +
	"[the checklist](references/check%20list.md#top) first, **then** run `scripts/ship.sh`.\r\n\r\n" +
	"1. Build the image.\r\n2. Roll it out to one machine, and watch its errors for ten minutes.\r\n"

// newAgentDockRuntime has the tasks, Skills and servers of one that is in use. It is yet to connect.
func newAgentDockRuntime(c testbed.Client, code, name string) *agentDockRuntime {
	r := &agentDockRuntime{AgentDock: c.PairAgentDock(code, name)}
	r.Operations["runtime.request"] = r.serve
	ago := func(d time.Duration) string { return `"` + time.Now().Add(-d).Format(time.RFC3339Nano) + `"` }
	const wiki = `{"name":"wiki","description":"The team's handbook","transport":"streamable_http",` +
		`"source_type":"standalone","enabled":true,"status":"auth_required","tool_count":0}`
	for request, answer := range map[string]string{
		"GET /tasks": `{"count":4,"tasks":[
			{"task_id":"tsk_old","title":"Rotate the backup keys","status":"completed","phase":"closeout",
				"completed_step_count":2,"step_count":2,"updated_at":` + ago(200*time.Hour) + `},
			{"id":"tsk_db","title":"Move the database to the new disk","status":"blocked",
				"blocker":"The new disk is not mounted.","phase":"execute","completed_step_count":1,"step_count":3,
				"updated_at":` + ago(5*time.Minute) + `},
			{"id":"tsk_docs","title":"Write the release notes for 2.4","goal":"Tell users what changed",
				"status":"active","phase":"check","completed_step_count":0,"step_count":4,
				"updated_at":` + ago(time.Hour) + `},
			{"id":"tsk_tls","title":"Renew the mail certificate","summary":"Renewed, and the timer is enabled.",
				"status":"completed","phase":"closeout","updated_at":` + ago(30*time.Hour) + `}]}`,
		"GET /tasks/tsk_db": `{"task":{"id":"tsk_db","title":"Move the database to the new disk",
			"goal":"PostgreSQL runs from /srv/fast, and no row is lost.","project":"shop","status":"blocked",
			"phase":"execute",
			"blocker":"The new disk is not mounted.","created_at":` + ago(3*time.Hour) + `,"updated_at":` +
			ago(5*time.Minute) + `,"conditions":[{"id":"c1","text":"The row counts match."}],
			"steps":[{"id":"s1","title":"Take a backup","status":"completed"},
				{"id":"s2","title":"Copy the data directory","status":"in_progress"},
				{"id":"s3","title":"Switch over","status":"pending"}],
			"events":[{"type":"created","summary":"The task was created.","created_at":` + ago(3*time.Hour) +
			`},{"type":"blocked","summary":"/srv/fast is missing.","created_at":` + ago(5*time.Minute) + `}],
			"final_review":{"status":"failed","summary":"The copy did not finish.",
				"verified_facts":["The backup restores."],"open_risks":["The old disk is 96% full."]}}}`,
		"DELETE /tasks/tsk_db": `{"task_id":"tsk_db"}`,
		"GET /skills": `{"skills":[{"skill":"deploy","name":"deploy",
			"description":"Ship a service to production, one machine at a time.","skill_ref":"skill://managed/deploy",
			"source_type":"managed","file_count":3},
			{"skill":"triage","name":"triage","description":"Sort new bug reports by their harm.",
				"skill_ref":"skill://plugin/desk/triage","source_type":"plugin","plugin_name":"desk","file_count":1}]}`,
		"GET /skills/deploy": `{"skill":"deploy","name":"deploy",
			"description":"Ship a service to production, one machine at a time.","skill_ref":"skill://managed/deploy",
			"source_type":"managed","document":{"name":"deploy"},
			"files":[{"path":"SKILL.md","size_bytes":240},{"path":"references/check list.md","size_bytes":1800},
				{"path":"scripts/ship.sh","size_bytes":90000}]}`,
		"GET /skills/deploy/files/SKILL.md": `{"file":{"path":"SKILL.md","content":` + must.Encode(deploySkill) + `}}`,
		"GET /skills/deploy/files/scripts/ship.sh": `{"file":{"path":"scripts/ship.sh",
			"content":"#!/bin/sh\n# **as it is**\n","truncated":true}}`,
		"GET /mcp": `{"servers":[{"name":"git","description":"Reads and searches repositories","transport":"stdio",
			"source_type":"standalone","enabled":true,"status":"ready","tool_count":12},` + wiki + `,
			{"name":"desk.mail","display_name":"mail","transport":"stdio","source_type":"plugin","plugin_name":"desk",
				"enabled":false,"status":"idle"}]}`,
		"GET /mcp/wiki": `{"server":` + wiki +
			`,"config":{"url":"https://wiki.example.com/mcp","header_env":{"X-Team":"WIKI_TEAM"},"timeout_ms":30000}}`,
		"POST /mcp env_list wiki": `{"items":[{"key":"WIKI_REGION","configured":true},` +
			`{"key":"WIKI_TEAM","configured":false}]}`,
		"POST /mcp authorize wiki": `{"authorization_url":"https://login.example.com/authorize?state=s&client_id=c",` +
			`"expires_at":` + ago(-10*time.Minute) + `}`,
	} {
		r.answers.Store(request, answer)
	}
	return r
}

func (r *agentDockRuntime) serve(_ context.Context, arguments string) any {
	request := must.Decode[struct {
		Method, Path string
		Query        url.Values
		Body         json.RawMessage
	}](arguments)
	key := request.Method + " " + strings.TrimPrefix(request.Path, "/internal/runtime")
	if request.Body != nil {
		body := must.Decode[struct{ Action, Name string }](string(request.Body))
		key += " " + body.Action + " " + body.Name
	}
	fmt.Fprintf(&r.asked, "%s %s%s\n", key, request.Query.Encode(), request.Body)
	switch answer, _ := r.answers.Load(key); answer := answer.(type) {
	case string:
		return json.RawMessage(answer)
	case testbed.AgentDockError:
		return answer
	}
	return testbed.AgentDockError{Code: "NOT_FOUND", Category: "not_found", Message: "no such route"}
}

func (r *agentDockRuntime) requests() int { return strings.Count(r.asked.String(), "\n") }
