package evolution

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/nexusd/nexusd/plugins/evolution/internal/stage3"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

// model sets up a chat API that gives one reply, and returns the inputs that it gets.
func (c client) model(reply string) <-chan string {
	inputs := make(chan string, 16)
	c.endpoint(func(w http.ResponseWriter, r *http.Request) {
		var request struct{ Messages []struct{ Content string } }
		equal(c.t, "decoding", json.NewDecoder(r.Body).Decode(&request), nil)
		equal(c.t, "the request", r.URL.Path+" "+r.Header.Get("Authorization"), "/v1/chat/completions Bearer the-key")
		send(c.t, inputs, request.Messages[1].Content)
		content, _ := json.Marshal(reply)
		fmt.Fprintf(w, `{"choices":[{"message":{"content":%s}}]}`, content)
	})
	return inputs
}

func (c client) endpoint(handler http.HandlerFunc) {
	server := httptest.NewServer(handler)
	c.t.Cleanup(server.Close)
	c.configure(map[string]any{"endpoint": server.URL, "model": "m", "api_key": "the-key"})
}

func (c client) configure(changes map[string]any) {
	_, err := c.Configure("evolution", changes)
	equal(c.t, "configuring", err, nil)
}

// dock adds a node with reviewed tasks, and returns the proposals that it gets.
func (c client) fakeAgentDock(name string, tasks int, fact string) <-chan string {
	proposals := make(chan string, 16)
	c.AddNode(sdktest.Node{Name: name, Tools: map[string]sdktest.NodeTool{"evolve": {}},
		Runtime: func(_, target string, body json.RawMessage) (any, error) {
			switch target {
			case "/internal/runtime/tasks?limit=32":
				list := []map[string]string{{"id": "unreviewed", "review_status": "not_started"}}
				for i := range tasks {
					list = append(list, map[string]string{
						[]string{"id", "task_id"}[i%2]: fmt.Sprint(name, i), "review_status": "pass", "goal": fact,
					})
				}
				return map[string]any{"tasks": list}, nil
			case "/internal/runtime/evolve":
				if strings.Contains(string(body), "Refuse") {
					return nil, sdk.Errorf("BAD_SCOPE", "No.")
				}
				send(c.t, proposals, string(body))
				return map[string]any{"changed": true, "evolution_id": idOf(7)}, nil
			}
			return map[string]any{
				"task": map[string]any{
					"final_review": map[string]any{"review_revision": "r1", "open_risks": []string{fact, fact, fact}},
				},
			}, nil
		}})
	return proposals
}

func (c client) run() Run { return ask[Run](c, "POST", RunsPath, nil) }

func TestStage3IsOffUntilConfigured(t *testing.T) {
	c := newClient(t)
	contains(t, c.do("POST", RunsPath, nil).body, "STAGE3_NOT_CONFIGURED")
	for name, value := range map[string]any{
		"enabled": true, "endpoint": "http://me:pw@127.0.0.1", "interval_minutes": 59, "timeout_seconds": 0,
		"context_tokens": 2047,
	} {
		_, err := c.Configure("evolution", map[string]any{name: value})
		contains(t, fmt.Sprint(err), name)
	}
	inputs := c.model(`{"candidates": []}`)
	contains(t, c.run().Message, "No online node")
	c.fakeAgentDock("a", 0, "")
	contains(t, c.run().Message, "nothing to learn")
	equal(t, "calls", len(inputs), 0)
	equal(t, "the test", ask[TestResult](c, "POST", TestPath, nil).OK, true)
}

func TestARunSendsNoSecretAndSurvivesBadCandidates(t *testing.T) {
	c := newClient(t)
	workflow := sdk.New("workflow")
	sdk.AddTool(workflow,
		sdk.Tool{Name: "workflow_template_manage", ReadOnly: true, Lenient: true},
		func(context.Context, struct{}) (any, error) {
			return json.RawMessage(`{"templates": [{"id": "deploy", "description": "token=hunter2"}]}`), nil
		})
	equal(t, "installing", c.Install(workflow), nil)
	private := change(1, 0, "hunter2")
	private.Record.Tags = []string{"Private"}
	c.apply(private)
	c.apply(change(2, 0, "Known, with secret: hunter2"))
	c.AddNode(sdktest.Node{Name: "a-link"})
	c.AddNode(sdktest.Node{Name: "a-off", Offline: true, Tools: map[string]sdktest.NodeTool{"evolve": {}}})
	c.AddNode(sdktest.Node{Name: "a-old", Tools: map[string]sdktest.NodeTool{"evolve": {}}})
	first := c.fakeAgentDock("b", 10, "password=hunter2")
	second := c.fakeAgentDock("c", 1, "Disk is low.")
	inputs := c.model("<think>maybe {a}</think>```json\n" +
		`{"candidates": [7, {"type": "gossip", "statement": "x"}, {"type": "skill", "statement": "x", "tags": "y"},
		{"type": "skill", "statement": "Refuse this."},
		{"type": "runbook", "statement": "Use token=hunter2"},
		{"type": "runbook", "statement": "Use a token.", "tags": ["token=hunter2"],
			"status": "verified", "device": "node_a-off"},
		{"type": "runbook", "statement": "Free disk.",
			"evidence_refs": ["task:c0:review:r1:risk:2", "task:c0:review:r1:risk:3"]}]}` + "\n```")

	run := c.run()
	input := receive(t, "the model's input", inputs)
	contains(t, input, "Known", `"deploy"`, `"b7"`, "Disk is low.")
	equal(t, "a secret in the input", strings.Contains(input, "hunter2"), false)
	equal(t, "the run", fmt.Sprint(run.Outcome, run.Sent.Records, run.Sent.Tasks, run.Sent.Templates, run.Warnings),
		"completed1 9 1 []")
	outcomes := ""
	for _, d := range run.Candidates {
		outcomes += d.Outcome + ":" + d.Node + " "
	}
	equal(t, "outcomes", outcomes, "rejected: rejected: rejected: failed:b rejected: proposed:b proposed:c ")
	equal(t, "to b", receive(t, "a proposal to b", first),
		`{"intent":"propose","candidate":{"type":"runbook","statement":"Use a token.",`+
			`"device":"node_a-off","tags":["token=[REDACTED]"]}}`)
	contains(t, receive(t, "a proposal to c", second), `"evidence_refs":["task:c0:review:r1:risk:2"]`)
}

func TestAWordyNodeDoesNotCrowdOutAnother(t *testing.T) {
	c := newClient(t)
	for _, name := range []string{"a", "b", "c"} {
		c.fakeAgentDock(name, 8, strings.Repeat("word ", 600))
	}
	c.fakeAgentDock("z", 1, "Brief.")
	inputs := c.model(`{"candidates": []}`)
	contains(t, strings.Join(c.run().Warnings, ""), "Workflow templates were left out")
	input := receive(t, "the model's input", inputs)
	contains(t, input, "Brief.", `"a0"`, `"b0"`, `"c0"`)
	equal(t, "the input fits the default context", len(input) < 8<<10, true)

	c.configure(map[string]any{"context_tokens": 128_000})
	run := c.run()
	equal(t, "tasks in a large context", run.Sent.Tasks, 25)
	equal(t, "they are not shortened", run.Sent.Bytes > 25*4<<10, true)
}

// strictModel refuses what OpenAI's reasoning models and LM Studio refuse, and cuts its input as Ollama does. It takes
// a token for three bytes of ASCII, and two for any other character.
func strictModel(w http.ResponseWriter, r *http.Request) {
	var request struct {
		Temperature *float64
		Format      *struct{ Type string } `json:"response_format"`
		Messages    []struct{ Content string }
	}
	_ = json.NewDecoder(r.Body).Decode(&request)
	if request.Temperature != nil || request.Format != nil && request.Format.Type == "json_object" {
		http.Error(w, `{"error": "Unsupported parameter."}`, http.StatusBadRequest)
		return
	}
	thirds := 0
	for _, character := range request.Messages[0].Content + request.Messages[1].Content {
		if thirds++; character > unicode.MaxASCII {
			thirds += 5
		}
	}
	const contextTokens, answerTokens = 4096, 800
	read, reason := min(thirds/3, contextTokens), "stop"
	if read < contextTokens && read+answerTokens > contextTokens {
		reason = "length"
	}
	fmt.Fprintf(w, `{"choices": [{"finish_reason": %q, "message": {"content": %q}}], "usage": {"prompt_tokens": %d}}`,
		reason, `Sure: {"candidates": [{"type": "runbook", "statement": "Free disk."}]}`, read)
}

func TestTheDefaultsSuitStrictServersAndACutInputFails(t *testing.T) {
	for _, words := range []string{"The disk filled up again. ", "磁盘又满了。"} {
		c := newClient(t)
		for n := range 20 {
			c.apply(change(n+1, 0, strings.Repeat(words, 5)))
		}
		proposals := c.fakeAgentDock("a", 8, strings.Repeat(words, 70))
		c.endpoint(strictModel)
		run := c.run()
		equal(t, "the run", run.Outcome+run.Message, "completed")
		equal(t, "tasks and records were sent", run.Sent.Tasks >= 3 && run.Sent.Records > 0, true)
		contains(t, strings.Join(run.Warnings, ""), "of 8 tasks", "raise context_tokens")
		receive(t, "the proposal", proposals)

		c.configure(map[string]any{"context_tokens": 32_000})
		run = c.run()
		contains(t, run.Outcome+run.Message, stage3.Failed, "cut the input: it read 4096 tokens")
		equal(t, "proposals from a cut input", len(proposals), 0)
	}
}

func TestAFailingEndpointIsExplained(t *testing.T) {
	c := newClient(t)
	c.fakeAgentDock("a", 1, "Fact.")
	for want, reply := range map[string]answer{
		"Bad key [REDACTED]": {401, `{"error": {"message": "Bad key the-key"}}`}, "redirect": {307, ""},
		"No model [REDACTED]": {400, `{"error": "No model the-key"}`},
		"Unexpected endpoint": {200, `{"error": "Unexpected endpoint"}`},
		"cut off": {
			200, `{"choices": [{"finish_reason": "length", "message": {"content": "{\"candidates\": []}"}}]}`,
		},
		"content filter":        {200, `{"choices": [{"finish_reason": "content_filter", "message": {}}]}`},
		"not a chat completion": {200, "<html>"},
		"larger than 4 MiB":     {200, strings.Repeat(" ", 5<<20)},
		"candidates":            {200, `{"choices": [{"message": {"content": "Hello"}}]}`},
	} {
		c.endpoint(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Location", "/elsewhere")
			w.WriteHeader(reply.status)
			fmt.Fprint(w, reply.body)
		})
		run := c.run()
		contains(t, run.Outcome+run.Message, stage3.Failed, want)
		contains(t, ask[TestResult](c, "POST", TestPath, nil).Message, want)
	}
}

func TestTheScheduleSurvivesARestartInMidRun(t *testing.T) {
	c := newClient(t)
	asked := make(chan struct{}, 4)
	c.fakeAgentDock("a", 1, "Fact.")
	c.endpoint(func(_ http.ResponseWriter, r *http.Request) {
		var body any
		equal(t, "decoding", json.NewDecoder(r.Body).Decode(&body), nil)
		send(t, asked, struct{}{})
		select {
		case <-r.Context().Done():
		case <-t.Context().Done():
		}
	})
	c.configure(map[string]any{"enabled": true})
	receive(t, "the scheduled run", asked)
	equal(t, "a second run at once", c.do("POST", RunsPath, nil).status, 409)

	equal(t, "restarting", c.Install(New()), nil)
	c.model(`{"candidates": []}`)
	equal(t, "the next run, after the schedule has had its turn", c.run().Number, 2)
	h := ask[History](c, "GET", RunsPath, nil)
	equal(t, "the first run", h.Runs[1].Trigger+" "+h.Runs[1].Outcome, "schedule interrupted")
	equal(t, "the pause", h.NextRunAt.Sub(h.Runs[0].FinishedAt), 6*time.Hour)
}
