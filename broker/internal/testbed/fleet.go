package testbed

import (
	"cmp"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// FleetResult is the result of fleet_call or fleet_result.
type FleetResult struct {
	Handle  string
	Results []struct {
		NodeID       string `json:"node_id"`
		Name, Status string
		Result       struct{ Content []struct{ Text string } }
		Error        struct{ Code string }
	}
}

// String gives each row as its node, its status, and its text or code.
func (f FleetResult) String() string {
	var rows []string
	for _, r := range f.Results {
		row := strings.TrimSpace(cmp.Or(r.Name, r.NodeID) + " " + r.Status + " " + r.Error.Code)
		for _, block := range r.Result.Content {
			row += " " + block.Text
		}
		rows = append(rows, row)
	}
	return strings.Join(rows, "; ")
}

// Fleet calls fleet_call or fleet_result, which must succeed.
func (c Client) Fleet(tool, arguments string) FleetResult {
	c.T.Helper()
	return must.Decode[FleetResult](c.Call(tool, arguments).Text(c.T))
}
