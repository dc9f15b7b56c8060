package console

import (
	"net/http"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/sdk/page"
)

const recordsPerPage = 50

func (c *Console) showActivity(v *request) error {
	var filter []any
	asked := func(name string) string {
		filter = append(filter, name, v.Query(name))
		return strings.TrimSpace(v.Query(name))
	}
	q := audit.Query{
		Who: asked("who"), Node: asked("node"), Tool: asked("tool"), Action: asked("action"), Outcome: asked("outcome"),
		Limit: recordsPerPage,
	}
	leaf, err := c.Audit.Browse(v.Query("from"), q)
	if err != nil {
		return err
	}
	return v.show("activity.html", map[string]any{
		"Approvals": c.Approvals.List(), "Log": leaf, "Filtered": q != audit.Query{Limit: recordsPerPage},
		"Newest": page.Link(activityPath, filter...),
		"Older":  page.Link(activityPath, append(filter, "from", leaf.Older)...),
	})
}

func (c *Console) decide(v *request) error {
	verdict := v.PostFormValue("do")
	notice := map[string]string{
		"allow": "The call is allowed, and runs.", "deny": "The call is denied, and did not run.",
	}[verdict]
	return v.again(v.change(http.MethodPost, route("approvals", v.PostFormValue("id"), verdict), nil), notice)
}
