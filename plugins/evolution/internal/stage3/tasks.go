package stage3

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/nexusd/nexusd/sdk"
)

const (
	tasksPath    = "/internal/runtime/tasks"
	tasksListed  = 32
	tasksPerNode = 8
	maxFacts     = 64
	factBudget   = 4 << 10
	nodesAtOnce  = 4
	nodeTimeout  = 20 * time.Second
)

// taskIDPattern keeps an id from a node from changing the path of the request that uses it.
var taskIDPattern = regexp.MustCompile(`^\w[\w.-]{0,127}$`)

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
	failures := make([]error, len(nodes))
	var group errgroup.Group
	group.SetLimit(nodesAtOnce)
	for i, node := range nodes {
		group.Go(func() error {
			byNode[i], failures[i] = nodeTasks(ctx, node.ID)
			return nil
		})
	}
	_ = group.Wait() // failures has the errors
	for i, err := range failures {
		if err != nil {
			warnings = append(warnings,
				fmt.Sprintf("Tasks of %s were left out: %s", nodes[i].Name, redactBrief(sdk.Message(err))))
		}
	}
	for i := range tasksPerNode {
		for _, own := range byNode {
			if i < len(own) {
				tasks = append(tasks, own[i])
			}
		}
	}
	return tasks, warnings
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
