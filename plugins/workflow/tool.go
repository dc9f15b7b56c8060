package workflow

import (
	"context"
	"encoding/json"

	"github.com/google/jsonschema-go/jsonschema"

	"github.com/nexusd/nexusd/sdk"
)

const toolName = "workflow_template_manage"

const toolDescription = "Find, read and publish workflow templates: reusable plans of steps and completion " +
	"conditions, shared by all nodes. " +
	"Before work of several steps, call match with the goal, then get the template that it recommends, or get_many " +
	"to merge two or three. " +
	"list shows what exists. publish adds a version, which never changes, and retires the lower one that was active. " +
	"retire withdraws a version, which stays readable. vector_index says whether matching also goes by meaning."

const templateDescription = "For publish. Required: id and version (A-Z a-z 0-9 . " +
	"- _), title, completion_conditions (1 to 10 strings) and " +
	"steps (1 to 8 of {id, title, phase}; a phase is check, execute, verify or closeout). " +
	"Optional: description, and match ({keywords: [...], devices: [...], type}), by which the action match finds it."

const compositionAdvice = "Merge these templates yourself: drop the steps that this goal does not need, remove " +
	"repeats, put the rest in order " +
	"and combine the completion conditions. " +
	"Then call task_create (on older nodes, task_manage with action create) with source_template_ids."

type input struct {
	Action     string                     `json:"action" jsonschema:"What to do."`
	Template   map[string]json.RawMessage `json:"template,omitempty"`
	ID         string                     `json:"template_id,omitempty" jsonschema:"For get and retire."`
	Version    string                     `json:"template_version,omitempty" jsonschema:"For retire, and for get, which without it returns the active version."`
	IDs        []string                   `json:"template_ids,omitempty" jsonschema:"For get_many: 2 or 3 ids of active templates."`
	Status     string                     `json:"template_status,omitempty" jsonschema:"For list: every version in this state. Without it, one entry for each id."`
	Offset     int                        `json:"offset,omitempty" jsonschema:"For list: the next_offset of the previous page."`
	AllowLong  *bool                      `json:"allow_long_template,omitempty" jsonschema:"For publish: allow more than 8 steps or 10 conditions."`
	LongReason string                     `json:"long_template_reason,omitempty" jsonschema:"Why the template must be long, in 12 characters or more."`
	Goal       string                     `json:"goal,omitempty" jsonschema:"For match: what is to be done, in a sentence or two."`
	Device     string                     `json:"device,omitempty" jsonschema:"For match: the device to work on. It is a hint, not a filter."`
	Type       string                     `json:"type,omitempty" jsonschema:"For match: the kind of task, as in a template's match.type."`
}

// OnlyReads lets a read-only token use all but these two actions.
func (in input) OnlyReads() bool { return in.Action != "publish" && in.Action != "retire" }

func addTool(p *sdk.Plugin, r *registry) {
	sdk.AddTool(p, sdk.Tool{
		Name: toolName, Title: "Workflow templates", Description: toolDescription, Local: true, Lenient: true,
		Choices: map[string][]string{
			"action":          {"match", "get", "get_many", "list", "publish", "retire", "vector_index"},
			"template_status": {active, retired},
		},
		// It is left open, so that the registry can name all of a template's problems at once.
		EditInput: func(schema *jsonschema.Schema) {
			schema.Properties["template"] = &jsonschema.Schema{Type: "object", Description: templateDescription}
		},
	}, func(ctx context.Context, in input) (any, error) { return runAction(ctx, r, in) })
}

// envelope starts every result.
type envelope struct {
	OK     bool   `json:"ok"`
	Action string `json:"action"`
	Source string `json:"source"`
}

type changeResult struct {
	envelope
	ID       string   `json:"template_id"`
	Summary  summary  `json:"template_summary"`
	Replaced string   `json:"retired_version,omitempty"`
	Ignored  []string `json:"ignored_fields,omitempty"`
	// template is for a call-back.
	template template
}

type getResult struct {
	envelope
	Template template `json:"template"`
	Summary  summary  `json:"template_summary"`
}

type getManyResult struct {
	envelope
	Templates           []template `json:"templates"`
	Count               int        `json:"count"`
	CompositionRequired bool       `json:"composition_required"`
	NextRequiredAction  string     `json:"next_required_action"`
}

type listResult struct {
	envelope
	listing
}

type matchResult struct {
	envelope
	matching
}

type vectorIndexResult struct {
	envelope
	vectorIndex
}

func runAction(ctx context.Context, r *registry, in input) (any, error) {
	e := envelope{true, in.Action, "nexus-registry"}
	switch in.Action {
	case "publish":
		if in.Template == nil {
			return nil, sdk.Errorf(codeInvalid, "publish needs a template.")
		}
		p, err := r.publish(ctx, draft{in.Template, in.AllowLong, in.LongReason})
		return changeResult{e, p.template.ID, p.template.summary(), p.replaced, p.ignored, p.template}, err
	case "retire":
		t, err := r.retire(ctx, clean(in.ID), clean(in.Version))
		return changeResult{envelope: e, ID: t.ID, Summary: t.summary(), template: t}, err
	case "get":
		t, err := get(ctx, clean(in.ID), clean(in.Version))
		return getResult{e, t, t.summary()}, err
	case "get_many":
		templates, err := getMany(ctx, in.IDs)
		return getManyResult{e, templates, len(templates), true, compositionAdvice}, err
	case "list":
		l, err := r.list(ctx, in.Status, in.Offset)
		return listResult{e, l}, err
	case "match":
		m, err := r.match(ctx, in.Goal, in.Type, in.Device)
		return matchResult{e, m}, err
	default: // the schema leaves only vector_index
		return vectorIndexResult{e, r.vectorIndex(ctx)}, nil
	}
}
