package job

import (
	"cmp"
	"fmt"
	"strconv"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

const maxProgressMessage = 200

// Progress is the latest that a running call has reported.
type Progress struct {
	Progress float64 `json:"progress"`
	Total    float64 `json:"total,omitempty"`
	Message  string  `json:"message,omitempty"`
}

// String is the message, or else the numbers.
func (p Progress) String() string {
	switch {
	case p.Message != "":
		return p.Message
	case p.Total > 0:
		return fmt.Sprintf("%g of %g", p.Progress, p.Total)
	}
	return fmt.Sprintf("%g", p.Progress)
}

func parseProgress(params mcp.Raw) *Progress {
	o := mcp.AsObject(params)
	number := func(name string) float64 {
		if value, err := strconv.ParseFloat(string(o.Get(name)), 64); err == nil {
			return max(value, 0) // a call that waits for approval counts up to zero
		}
		return 0
	}
	return &Progress{number("progress"), number("total"), catalog.Clip(o.Text("message"), maxProgressMessage)}
}

// Summary describes a job to its caller or to management, without its arguments and results.
type Summary struct {
	Handle string `json:"handle"`
	Tool   string `json:"tool"`
	// Node is the name of the node, if there is exactly one.
	Node   string `json:"node,omitempty"`
	Status Status `json:"status"`
	// Counts has the number of calls in each state, if there are several.
	Counts map[Status]int `json:"counts,omitempty"`
	// Progress is that of the one call, or else says how many have ended.
	Progress  *Progress `json:"progress,omitempty"`
	StartedAt time.Time `json:"started_at"`
	UpdatedAt time.Time `json:"updated_at"`
}

// Where names the node, or counts the nodes. It is empty for a central tool.
func (s Summary) Where() string {
	if s.Counts == nil {
		return s.Node
	}
	return fmt.Sprint(s.Counts[Running]+s.Counts[Succeeded]+s.Counts[Failed], " nodes")
}

// State is all that the views of a job need to know.
type State struct {
	Summary
	Who, WhoID string
	// Caller is the credential, which says whose job it is.
	Caller *authn.Principal `json:"-"`
	Client Client
	Kind   Kind
	// Endpoint is NODE_ID/SERVER for a call at a server's own endpoint.
	Endpoint       string
	Fleet, Private bool
	// Asking says that a question waits for the client.
	Asking bool
	// Failure is the code of the first row that has failed. A tool's own error counts as fault.Failed.
	Failure fault.Code
}

// State describes the job now.
func (j *Job) State() State {
	defer j.lock()()
	s := State{
		Who: j.caller.Name, WhoID: j.Owner, Client: j.Client, Kind: j.Kind, Fleet: j.isFleet(), Private: j.Call.Private,
		Asking: len(j.events.questions) > 0, Caller: j.caller,
	}
	s.Summary = Summary{
		Handle: j.id, Tool: j.Call.Tool, Status: Succeeded, Counts: map[Status]int{},
		StartedAt: j.Created.UTC().Truncate(time.Millisecond), UpdatedAt: j.updated.UTC().Truncate(time.Millisecond),
	}
	rows := j.allRows()
	for _, r := range rows {
		shown := r.show()
		s.Counts[shown.Status]++
		if shown.Status == Failed && s.Failure == "" {
			s.Failure = cmp.Or(shown.Error, &fault.Error{Code: fault.Failed}).Code
		}
	}
	switch {
	case j.running > 0:
		s.Status = Running
		s.Progress = &Progress{Progress: float64(len(rows) - j.running), Total: float64(len(rows))}
	case j.Cancelled:
		s.Status = Cancelled
	case s.Failure != "":
		s.Status = Failed
	}
	if len(rows) == 1 {
		s.Node, s.Progress, s.Counts = rows[0].Name, rows[0].latestProgress(), nil
	}
	if j.Call.AtServer {
		s.Endpoint = rows[0].NodeID + "/" + rows[0].Server
	}
	return s
}
