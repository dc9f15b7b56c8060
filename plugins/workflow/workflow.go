// Package workflow is the bundled plugin that keeps the fleet's workflow templates,
// and finds the one that fits a goal. docs/guides/workflow.md is its manual.
package workflow

import (
	"context"
	"fmt"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/vectors"
)

const pluginName = "workflow"

const (
	codeInvalid   = "INVALID_WORKFLOW_TEMPLATE"
	codeImmutable = "WORKFLOW_VERSION_IMMUTABLE"
	codeLower     = "WORKFLOW_HIGHER_VERSION_ACTIVE"
	codeNotFound  = "WORKFLOW_TEMPLATE_NOT_FOUND"
	codeNotActive = "WORKFLOW_TEMPLATE_NOT_ACTIVE"
	codeDamaged   = "WORKFLOW_REGISTRY_FAILED"
)

// New returns the plugin.
func New() *sdk.Plugin {
	p := sdk.New(pluginName)
	p.Description = "Versioned workflow templates, matched to a goal."
	r := &registry{vectors: vectors.Client{Source: pluginName}}
	addCallbacks(p, r)
	sdk.AddTool(p, manageTool, r.manage)
	p.Handle("POST /v1/workflow/import", sdk.JSON(r.importVersion), sdk.Owner)
	addPages(p, r)
	vectors.Offer(p, r.changes)
	p.SharedContext = r.sharedContext
	return p
}

// sharedBudget is the broker's limit for a plugin's part, less the size of the warning.
const sharedBudget = 16<<10 - 256

var sharedRules = []string{
	"Before technical work of several steps, call " + toolName +
		" with action match and your goal. If no template fits, do it as a plain task.",
	"If several templates fit, fetch them with get_many, merge them into one plan yourself, and pass their ids as " +
		"source_template_ids when you create the task.",
}

type contextPart struct {
	Templates []sharedTemplate `json:"workflow_templates"`
	Rules     []string         `json:"rules"`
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
	families := c.active()
	part := contextPart{Templates: []sharedTemplate{}, Rules: sharedRules}
	size := len(encode(part))
	for _, f := range families {
		entry := sharedTemplate{f.Active.ID, f.Active.Title}
		size += len(encode(entry)) + len(",")
		if size > sharedBudget {
			const format = "workflow_templates shows %d of %d active templates. " +
				"The actions match and list reach them all."
			part.Warnings = []sharedWarning{{pluginName, fmt.Sprintf(format, len(part.Templates), len(families))}}
			break
		}
		part.Templates = append(part.Templates, entry)
	}
	return part, nil
}
