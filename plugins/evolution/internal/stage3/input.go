package stage3

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/nexusd/nexusd/plugins/evolution/internal/lifecycle"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/secrets"
	"github.com/nexusd/nexusd/sdk/textutil"
)

const (
	templateTool = "workflow_template_manage"

	maxRecords   = 50
	maxTemplates = 30
	maxTags      = 32

	maxText  = 2048
	maxBrief = 300
	// maxScanned bounds the work that one huge text from a node can cause.
	maxScanned = 8 * maxText

	tasksPath    = "/internal/runtime/tasks"
	tasksListed  = 32
	tasksPerNode = 8
	maxFacts     = 64
	factBudget   = 4 << 10
	nodesAtOnce  = 4
	nodeTimeout  = 20 * time.Second
)

// privateLabels, as a record's scope or one of its tags, keep it from the model.
var privateLabels = []string{"local_only", "sensitive", "private", "secret"}

// input is all that the model sees.
type input struct {
	Records   []record   `json:"lifecycle"`
	Tasks     []task     `json:"tasks"`
	Templates []template `json:"workflows"`
}

type record struct {
	ID              string   `json:"evolution_id"`
	Type            string   `json:"type"`
	Statement       string   `json:"statement"`
	Scope           string   `json:"scope"`
	Project         string   `json:"project"`
	Device          string   `json:"device,omitempty"`
	Status          string   `json:"status"`
	SupportCount    int      `json:"support_count"`
	ContradictCount int      `json:"contradict_count"`
	Tags            []string `json:"tags,omitempty"`
}

type template struct {
	ID          string   `json:"id"`
	Version     string   `json:"version"`
	Title       string   `json:"title"`
	Description string   `json:"description,omitempty"`
	Keywords    []string `json:"keywords,omitempty"`
}

// gather goes on without a node or the templates, and warns of that.
func gather(ctx context.Context, nodes []sdk.Node, budget int) (in input, warnings []string, err error) {
	heads, err := lifecycle.Heads(ctx, lifecycle.Query{})
	if err != nil {
		return in, nil, err
	}
	tasks, warnings := fleetTasks(ctx, nodes)
	templates, err := activeTemplates(ctx)
	if err != nil {
		warnings = append(warnings, "Workflow templates were left out: "+redactBrief(sdk.Message(err)))
	}
	all := input{shareable(heads), tasks, templates}
	in = all.fit(budget)
	if warning := all.leftOut(in); warning != "" {
		warnings = slices.Insert(warnings, 0, warning)
	}
	return in, warnings, nil
}

func encode(value any) string {
	encoded, _ := json.Marshal(value) // strings and integers always encode
	return string(encoded)
}

func isPrivate(label string) bool {
	return slices.Contains(privateLabels, strings.ToLower(strings.TrimSpace(label)))
}

func shareable(heads []lifecycle.Record) (records []record) {
	for _, r := range heads {
		if len(records) < maxRecords && !isPrivate(r.Scope) && !slices.ContainsFunc(r.Tags, isPrivate) {
			redactEach(&r.Type, &r.Statement, &r.Scope, &r.Project, &r.Device)
			records = append(records, record{
				r.ID, r.Type, r.Statement, r.Scope, r.Project, r.Device, r.Status, r.SupportCount, r.ContradictCount,
				redactList(r.Tags, maxTags, maxText),
			})
		}
	}
	return records
}

func activeTemplates(ctx context.Context) ([]template, error) {
	result, err := sdk.CallTool(ctx, templateTool, map[string]string{"action": "list", "template_status": "active"})
	if err != nil {
		return nil, err
	}
	var listing struct{ Templates []template }
	if result.IsError || json.Unmarshal(result.Structured, &listing) != nil {
		return nil, sdk.Errorf(sdk.Failed, "%s gave no list.", templateTool)
	}
	templates := listing.Templates[:min(len(listing.Templates), maxTemplates)]
	for i := range templates {
		t := &templates[i]
		redactEach(&t.ID, &t.Version, &t.Title, &t.Description)
		t.Keywords = redactList(t.Keywords, maxTags, maxText)
	}
	return templates, nil
}

// redact redacts before it shortens, since half a secret may no longer look like one.
func redact(text string) string {
	text = textutil.Truncate(strings.TrimSpace(text), maxScanned)
	return textutil.Truncate(secrets.Redact(text), maxText)
}

func redactEach(texts ...*string) {
	for _, text := range texts {
		*text = redact(*text)
	}
}

// redactList keeps positions, by which evidence is cited. It takes only as many texts as fit the budget.
func redactList(texts []string, limit, budget int) (redacted []string) {
	for _, text := range texts[:min(len(texts), limit)] {
		text = redact(text)
		budget -= len(text)
		if budget < 0 {
			break
		}
		redacted = append(redacted, text)
	}
	return redacted
}

// redactBrief redacts and shortens a node's or a model's text for the history.
func redactBrief(text string) string { return textutil.Truncate(redact(text), maxBrief) }

// taskIDPattern keeps an id from a node from changing the path of the request that uses it.
var taskIDPattern = textutil.NewRegexp(`^\w[\w.-]{0,127}$`)

type review struct {
	Revision string   `json:"review_revision"`
	Verified []string `json:"verified_facts,omitempty"`
	Risks    []string `json:"open_risks,omitempty"`
	Missing  []string `json:"missing_checks,omitempty"`
}

// task is a reviewed task, as the model sees it.
type task struct {
	NodeID       string `json:"node_id"`
	ID           string `json:"task_id"`
	Title        string `json:"title"`
	Goal         string `json:"goal"`
	Summary      string `json:"summary,omitempty"`
	Status       string `json:"status"`
	ReviewStatus string `json:"review_status"`
	review
	UpdatedAt string `json:"updated_at"`
}

// listedTask has its id as id, or on older nodes as task_id.
type listedTask struct {
	task
	NewerID string `json:"id"`
}

func (t task) updated() time.Time {
	at, _ := time.Parse(time.RFC3339, t.UpdatedAt) // an unreadable time sorts last
	return at
}

// fleetTasks takes turns among the nodes, so that each one's newest come first.
func fleetTasks(ctx context.Context, nodes []sdk.Node) (tasks []task, warnings []string) {
	byNode := make([][]task, len(nodes))
	warnings = make([]string, len(nodes))
	var group errgroup.Group
	group.SetLimit(nodesAtOnce)
	for i, node := range nodes {
		group.Go(func() error {
			var err error
			if byNode[i], err = nodeTasks(ctx, node.ID); err != nil {
				warnings[i] = fmt.Sprintf("Tasks of %s were left out: %s", node.Name, redactBrief(sdk.Message(err)))
			}
			return nil
		})
	}
	_ = group.Wait() // failures are warnings
	for i := range tasksPerNode {
		for _, own := range byNode {
			if i < len(own) {
				tasks = append(tasks, own[i])
			}
		}
	}
	return tasks, slices.DeleteFunc(warnings, func(warning string) bool { return warning == "" })
}

// nodeTasks returns what it could read, and the first failure.
func nodeTasks(ctx context.Context, node string) (tasks []task, failure error) {
	ctx, cancel := context.WithTimeout(ctx, nodeTimeout)
	defer cancel()
	var list struct{ Tasks []listedTask }
	err := sdk.RequestNode(ctx, node, http.MethodGet, fmt.Sprintf("%s?limit=%d", tasksPath, tasksListed), nil, &list)
	if sdk.Code(err) == sdk.NotFound {
		return nil, nil // agentlink has no tasks
	} else if err != nil {
		return nil, err
	}
	listed := list.Tasks[:min(len(list.Tasks), tasksListed)]
	slices.SortStableFunc(listed, func(a, b listedTask) int { return b.updated().Compare(a.updated()) })
	for _, item := range listed {
		t := item.task
		t.NodeID = node
		t.ID = cmp.Or(item.NewerID, t.ID)
		if len(tasks) == tasksPerNode || t.ReviewStatus != "pass" && t.ReviewStatus != "failed" ||
			!taskIDPattern.MatchString(t.ID) {
			continue
		}
		var detail struct {
			Task struct {
				Review review `json:"final_review"`
			}
		}
		if err := sdk.RequestNode(ctx, node, http.MethodGet, tasksPath+"/"+t.ID, nil, &detail); err != nil {
			failure = cmp.Or(failure, err)
		} else if detail.Task.Review.Revision != "" {
			t.review = detail.Task.Review
			redactEach(&t.ID, &t.Title, &t.Goal, &t.Summary, &t.Status, &t.Revision, &t.UpdatedAt)
			t.Verified = redactList(t.Verified, maxFacts, factBudget)
			t.Risks = redactList(t.Risks, maxFacts, factBudget)
			t.Missing = redactList(t.Missing, maxFacts, factBudget)
			tasks = append(tasks, t)
		}
	}
	return tasks, failure
}

// citable maps each reference that points into tasks to the node that it came from.
func citable(tasks []task) map[string]string {
	nodeOf := map[string]string{}
	for _, t := range tasks {
		for kind, facts := range map[string][]string{"verified": t.Verified, "risk": t.Risks, "missing": t.Missing} {
			for i := range facts {
				nodeOf[fmt.Sprintf("task:%s:review:%s:%s:%d", t.ID, t.Revision, kind, i)] = t.NodeID
			}
		}
	}
	return nodeOf
}
