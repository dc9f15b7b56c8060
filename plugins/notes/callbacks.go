package notes

import (
	"net/http"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/textutil"
)

var callbackStatuses = map[string]int{
	codeNotFound: http.StatusNotFound, codeExists: http.StatusConflict, codeFailed: http.StatusInternalServerError,
	codeBodyMissing: http.StatusInternalServerError, codeIdentityInvalid: http.StatusServiceUnavailable,
}

// addCallbacks translates the requests of AgentDock nodes. docs/reference/callbacks.md lists them.
func addCallbacks(p *sdk.Plugin, v *vault) {
	for _, route := range [][2]string{
		{"search", "search"}, {"read", "read"}, {"write", "write"}, {"delete", "delete"}, {"status", "status"},
		{"maintenance", "maintain"},
	} {
		p.Handle("POST /v1/private-notes/"+route[0],
			sdk.Callback(callbackStatuses, func(r *http.Request, in input) (any, error) {
				if err := sdk.RequireOfNode(r.Context(), permission, "use private notes"); err != nil {
					return nil, err
				}
				// Here the path names the action, and "action" its variant.
				in.Action, in.StatusAction, in.MaintenanceAction = route[1], in.Action, in.Action
				out, err := runAction(r.Context(), v, in)
				if err != nil {
					return nil, err
				}
				return cutForNode(out, max(in.Offset, 0)), nil
			}), sdk.AgentDockNodes)
	}
}

// cutForNode shortens the results that can outgrow what a node reads.
func cutForNode(out any, offset int) any {
	switch whole := out.(type) {
	case readResult:
		return sdk.CutForNode(len(whole.Content), func(n int) any {
			cut := whole
			cut.Content, cut.Truncated = textutil.Truncate(whole.Content, n), whole.Truncated || n < len(whole.Content)
			return cut
		})
	case searchResult:
		return sdk.CutForNode(whole.Count, func(n int) any {
			cut := whole
			cut.Results, cut.Count = whole.Results[:n], n
			return cut
		})
	case statusResult:
		if whole.page != nil {
			return sdk.CutForNode(whole.Count, func(n int) any {
				cut := whole
				if n < whole.Count {
					cut.page = &page{whole.Notes[:n], n, offset + n}
				}
				return cut
			})
		}
	}
	return out
}
