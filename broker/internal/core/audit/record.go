package audit

import (
	"strconv"
	"time"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/nexusd/nexusd/internal/fault"
)

// Outcomes other than a fault's code.
const (
	OK = "ok"
	// ToolError is a call that the tool itself answered with a failure.
	ToolError = "tool_error"
	// InputRequired is a call that ended with a question to its client.
	InputRequired = "input_required"
	// Running is a call, a download or a change on a node that has not ended yet. Another record follows when it does.
	Running = "running"
	// Received is a request to a plugin's route, which is recorded before the plugin gets it.
	Received = "received"
)

// Record is one entry of the log.
type Record struct {
	Time   time.Time `json:"time"`
	Who    string    `json:"who"`
	WhoID  string    `json:"who_id,omitzero"`
	Action string    `json:"action"`
	Tool   string    `json:"tool,omitzero"`
	Node   string    `json:"node,omitzero"`
	NodeID string    `json:"node_id,omitzero"`
	// Subject is what a management change was made to, if that is not a node, or the server whose endpoint was used.
	Subject string `json:"subject,omitzero"`
	// Via is the plugin or fleet tool that made a call on the caller's behalf.
	Via          string  `json:"via,omitzero"`
	Outcome      string  `json:"outcome"`
	DurationMS   float64 `json:"duration_ms,omitzero"`
	RequestBytes int64   `json:"request_bytes,omitzero"`
	ResultBytes  int64   `json:"result_bytes,omitzero"`
}

// Failed reports whether the outcome is a failure.
func (r *Record) Failed() bool {
	return r.Outcome != OK && r.Outcome != InputRequired && r.Outcome != Running && r.Outcome != Received
}

// Finish fills in the duration since r.Time, and the outcome that err stands for.
func (r *Record) Finish(err error) {
	r.DurationMS = float64(time.Since(r.Time).Microseconds()) / 1000
	r.Outcome = OK
	if err != nil {
		r.Outcome = string(fault.CodeOf(err))
	}
}

// appendLine writes the record as a line of JSON. It runs for every call, where
// reflection shows in the call rate.
func (r *Record) appendLine(out []byte, position int) []byte {
	text := func(name, value string) {
		if value != "" {
			out, _ = jsontext.AppendQuote(append(out, name...), value) // bad UTF-8 becomes U+FFFD
		}
	}
	number := func(name string, value int64, exponent string) {
		if value != 0 {
			out = append(strconv.AppendInt(append(out, name...), value, 10), exponent...)
		}
	}
	out = r.Time.UTC().Truncate(time.Millisecond).AppendFormat(append(out, `{"time":"`...), time.RFC3339Nano)
	out = append(out, '"')
	text(`,"who":`, r.Who)
	text(`,"who_id":`, r.WhoID)
	text(`,"action":`, r.Action)
	text(`,"tool":`, r.Tool)
	text(`,"node":`, r.Node)
	text(`,"node_id":`, r.NodeID)
	text(`,"subject":`, r.Subject)
	text(`,"via":`, r.Via)
	text(`,"outcome":`, r.Outcome)
	number(`,"duration_ms":`, int64(r.DurationMS*1000+0.5), "e-3")
	number(`,"request_bytes":`, r.RequestBytes, "")
	number(`,"result_bytes":`, r.ResultBytes, "")
	number(`,"n":`, int64(position), "")
	return append(out, "}\n"...)
}
