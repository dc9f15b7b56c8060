package workflow

import (
	"context"
	"fmt"
)

// sharedBudget is the broker's limit for a plugin's part, less room for the warning.
const sharedBudget = 16<<10 - 256

var sharedRules = []string{
	"Before technical work of several steps, call " + toolName +
		" with action match and your goal. If no template fits, do it as a plain task.",
	"If several templates fit, fetch them with get_many, merge them into one plan yourself, and pass their ids as " +
		"source_template_ids when you create the task.",
}

type sharedPart struct {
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
	part := sharedPart{Templates: []sharedTemplate{}, Rules: sharedRules}
	size := len(encode(part))
	for _, f := range families {
		entry := sharedTemplate{f.Active.ID, f.Active.Title}
		size += len(encode(entry)) + len(",")
		if size > sharedBudget {
			part.Warnings = []sharedWarning{{pluginName, fmt.Sprintf(
				"workflow_templates shows %d of %d active templates. The actions match and list reach them all.", len(
					part.Templates), len(families))}}
			break
		}
		part.Templates = append(part.Templates, entry)
	}
	return part, nil
}
