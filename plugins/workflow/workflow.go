// Package workflow is the bundled plugin that keeps the fleet's workflow templates,
// and finds the one that fits a goal. docs/guides/workflow.md is its manual.
package workflow

import (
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
	addTool(p, r)
	addImportRoute(p, r)
	addPages(p, r)
	vectors.Offer(p, r.changes)
	p.SharedContext = r.sharedContext
	return p
}
