package workflow

import (
	"context"
	"net/http"

	"github.com/nexusd/nexusd/sdk"
)

const writePermission = "write"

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
			in.Action, in.ID, in.Version = name, req.PathValue("id"), req.PathValue("version")
			if in.OnlyReads() {
				return runAction(req.Context(), r, in)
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
	out, err := runAction(ctx, r, in)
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
	l, err := r.listUpTo(ctx, status, 0, maxFamilies)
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
