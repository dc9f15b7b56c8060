// Package workflow is the bundled plugin that keeps the fleet's workflow templates,
// and finds the one that fits a goal. docs/guides/workflow.md is its manual.
package workflow

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"

	"github.com/google/jsonschema-go/jsonschema"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/vectors"
)

const (
	pluginName      = "workflow"
	toolName        = "workflow_template_manage"
	writePermission = "write"

	codeInvalid   = "INVALID_WORKFLOW_TEMPLATE"
	codeImmutable = "WORKFLOW_VERSION_IMMUTABLE"
	codeLower     = "WORKFLOW_HIGHER_VERSION_ACTIVE"
	codeNotFound  = "WORKFLOW_TEMPLATE_NOT_FOUND"
	codeNotActive = "WORKFLOW_TEMPLATE_NOT_ACTIVE"
	codeDamaged   = "WORKFLOW_REGISTRY_FAILED"
)

// ImportPath takes a person's POST of an ImportRequest.
const ImportPath = "/v1/workflow/import"

// New returns the plugin.
func New() *sdk.Plugin {
	p := sdk.New(pluginName)
	p.Description = "Versioned workflow templates, matched to a goal."
	r := &registry{vectors: vectors.Client{Source: pluginName}}
	addCallbacks(p, r)
	sdk.AddTool(p, manageTool, r.manage)
	sdk.AddOperation[ImportRequest, ImportAnswer](p, sdk.Operation{
		Pattern: "POST " + ImportPath, ID: "importTemplate", Summary: "Import one version of a template",
		Required: []string{"template"}, Members: true,
	}, sdk.JSON(r.importVersion))
	addPages(p, r)
	vectors.Offer(p, r.changes)
	p.SharedContext = r.sharedContext
	return p
}

// sharedBudget is the broker's limit for a plugin's part, less the size of the warning.
const sharedBudget = 16<<10 - 256

// sharedRules are left out while there is no template to match.
var sharedRules = []string{
	"Before work of several steps, call " + toolName + " with action match. " +
		"If several fit, merge them with get_many, and give the task their ids as source_template_ids.",
}

type contextPart struct {
	Templates []sharedTemplate `json:"workflow_templates"`
	Rules     []string         `json:"rules,omitempty"`
	Warnings  []sharedWarning  `json:"warnings,omitempty"`
}

type sharedTemplate struct {
	Name        string `json:"name"`
	Description string `json:"description"`
}

type sharedWarning struct {
	Source  string `json:"source"`
	Message string `json:"message"`
}

func (r *registry) sharedContext(ctx context.Context) (any, error) {
	c, err := r.catalog(ctx)
	if err != nil {
		return nil, err
	}
	part := contextPart{Templates: []sharedTemplate{}}
	if len(c.active) > 0 {
		part.Rules = sharedRules
	}
	size := len(encode(part))
	for _, f := range c.active {
		entry := sharedTemplate{f.Active.ID, f.Active.Title}
		size += len(encode(entry)) + len(",")
		if size > sharedBudget {
			const format = "workflow_templates shows %d of %d active templates. " +
				"The actions match and list reach them all."
			part.Warnings = []sharedWarning{{pluginName, fmt.Sprintf(format, len(part.Templates), len(c.active))}}
			break
		}
		part.Templates = append(part.Templates, entry)
	}
	return part, nil
}

var manageTool = sdk.Tool{
	Name: toolName, Local: true, Lenient: true,
	Description: "Reusable workflow plans. Before work of several steps, match your goal, " +
		"then get the best template, or get_many to merge 2 or 3. publish adds a version and retires the one before.",
	Choices: map[string][]string{
		"action":          {"match", "get", "get_many", "list", "publish", "retire", "vector_index"},
		"template_status": {active, retired},
	},
	// The template's schema is left open, so that the registry can name all of its problems at once.
	EditInput: func(schema *jsonschema.Schema) {
		schema.Properties["template"] = &jsonschema.Schema{Type: "object", Description: templateDescription}
	},
}

const templateDescription = "{id, version: string, title, completion_conditions: [1-10 strings], " +
	"steps: [1-8 {id, title, phase: check|execute|verify|closeout}], " +
	"description?, match?: {keywords: [], devices: [], type}}"

const compositionAdvice = "Merge these templates yourself: drop the steps that this goal does not need, " +
	"remove repeats, put the rest in order and combine the completion conditions. " +
	"Then call task_create (on older nodes, task_manage with action create) with source_template_ids."

type input struct {
	Action     string                     `json:"action"`
	Template   map[string]json.RawMessage `json:"template,omitempty"`
	ID         string                     `json:"template_id,omitempty"`
	Version    string                     `json:"template_version,omitempty"`
	IDs        []string                   `json:"template_ids,omitempty"`
	Status     string                     `json:"template_status,omitempty"`
	Offset     int                        `json:"offset,omitempty"`
	AllowLong  *bool                      `json:"allow_long_template,omitempty"`
	LongReason string                     `json:"long_template_reason,omitempty"`
	Goal       string                     `json:"goal,omitempty"`
	Device     string                     `json:"device,omitempty"`
	Type       string                     `json:"type,omitempty"`
}

// OnlyReads lets a read-only token use all but these two actions.
func (in input) OnlyReads() bool { return in.Action != "publish" && in.Action != "retire" }

// envelope starts every result.
type envelope struct {
	OK     bool   `json:"ok"`
	Action string `json:"action"`
	Source string `json:"source"`
}

func envelopeOf(action string) envelope { return envelope{true, action, "nexus-registry"} }

type changeResult struct {
	envelope
	ID       string   `json:"template_id"`
	Summary  summary  `json:"template_summary"`
	Replaced string   `json:"retired_version,omitempty"`
	Ignored  []string `json:"ignored_fields,omitempty"`
	// template is for a call-back.
	template template
}

func changeResultOf(action string, t template) changeResult {
	return changeResult{envelope: envelopeOf(action), ID: t.ID, Summary: t.summary(), template: t}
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

func (r *registry) manage(ctx context.Context, in input) (any, error) {
	e := envelopeOf(in.Action)
	switch in.Action {
	case "publish":
		return r.publish(ctx, in)
	case "retire":
		t, err := r.retire(ctx, clean(in.ID), clean(in.Version))
		return changeResultOf("retire", t), err
	case "get":
		t, err := get(ctx, clean(in.ID), clean(in.Version))
		return getResult{e, t, t.summary()}, err
	case "get_many":
		templates, err := getMany(ctx, in.IDs)
		return getManyResult{e, templates, len(templates), true, compositionAdvice}, err
	case "list":
		return r.list(ctx, in.Status, in.Offset, pageSize)
	case "match":
		return r.match(ctx, in.Goal, in.Type, in.Device)
	default: // the schema leaves only vector_index
		return struct {
			envelope
			vectorIndex
		}{e, r.vectorIndex(ctx)}, nil
	}
}

var callbackStatuses = map[string]int{
	codeNotFound: http.StatusNotFound, codeImmutable: http.StatusConflict, codeLower: http.StatusConflict,
	codeDamaged: http.StatusInternalServerError,
}

// addCallbacks translates the requests of AgentDock nodes. docs/reference/callbacks.md lists them.
func addCallbacks(p *sdk.Plugin, r *registry) {
	p.AddNodePermission(writePermission, "Publish and retire workflow templates.")
	handle := func(method, suffix string, handler func(*http.Request, input) (any, error)) {
		p.Handle(method+" /v1/workflow-templates"+suffix, sdk.Callback(callbackStatuses, handler), sdk.AgentDockNodes)
	}
	action := func(name string) func(*http.Request, input) (any, error) {
		return func(req *http.Request, in input) (any, error) {
			in.Action = name
			in.ID = req.PathValue("id")
			in.Version = req.PathValue("version")
			if in.OnlyReads() {
				return r.manage(req.Context(), in)
			}
			return changeForNode(req.Context(), r, in)
		}
	}
	handle(http.MethodGet, "/{id}/{version}", action("get"))
	handle(http.MethodPost, "/{id}/{version}/retire", action("retire"))
	handle(http.MethodPost, "/publish", action("publish"))
	handle(http.MethodPost, "/match", action("match"))
	handle(http.MethodGet, "", func(req *http.Request, _ input) (any, error) {
		return listForNode(req.Context(), r, req.URL.Query().Get("status"))
	})
	handle(http.MethodGet, "/vector-index", func(req *http.Request, _ input) (any, error) {
		index := r.vectorIndex(req.Context())
		return struct {
			vectorIndex
			Usable bool `json:"available"`
		}{index, index.Available}, nil
	})
}

// changeForNode adds the whole template to the tool's result.
func changeForNode(ctx context.Context, r *registry, in input) (any, error) {
	if err := sdk.RequireOfNode(ctx, writePermission, in.Action+" workflow templates"); err != nil {
		return nil, err
	}
	out, err := r.manage(ctx, in)
	if err != nil {
		return nil, err
	}
	changed := out.(changeResult)
	_ = sdk.Audit(ctx, in.Action, "") // the change is made either way
	return struct {
		changeResult
		Template template `json:"template"`
	}{changed, changed.template}, nil
}

type nodeListing struct {
	Items     []summary `json:"items,omitzero"`
	Templates []summary `json:"templates"`
	Count     int       `json:"count"`
	Total     int       `json:"total"`
}

// listForNode has no pages, since a node looks a version up in one answer. To fit, it
// gives up the details, then the second copy, and only then entries.
func listForNode(ctx context.Context, r *registry, status string) (any, error) {
	if status != "" && status != active && status != retired {
		return nil, sdk.Invalidf("status is %s or %s.", active, retired)
	}
	l, err := r.list(ctx, status, 0, maxFamilies)
	if err != nil {
		return nil, err
	}
	both := nodeListing{l.Templates, l.Templates, l.Count, l.Total}
	if sdk.FitsNode(both) {
		return both, nil
	}
	for i := range l.Templates {
		l.Templates[i].Description, l.Templates[i].Keywords = "", nil
	}
	if sdk.FitsNode(both) {
		return both, nil
	}
	return sdk.CutForNode(l.Count, func(n int) any { return nodeListing{nil, l.Templates[:n], n, l.Total} }), nil
}
