package catalog

import (
	"strings"

	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// ListViews answers resources/list, or resources/templates/list, where the only resources are views.
func ListViews(method string, views []wire.View) mcp.Raw {
	if method == mcp.ListTemplates {
		return mcp.Raw(`{"resourceTemplates":[]}`)
	}
	resources := []map[string]string{}
	for _, view := range views {
		resources = append(resources, map[string]string{
			"uri": view.URI, "name": strings.TrimPrefix(view.URI, "ui://"), "mimeType": view.MIMEType,
		})
	}
	return mcp.Encode(map[string]any{"resources": resources})
}

// ErrNoView refuses a resources/read.
func ErrNoView(uri string) error {
	return mcp.Errorf(mcp.CodeResourceNotFound, "There is no resource %.200q.", uri)
}
