package audit

import (
	"strconv"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
)

// appendLine writes the record as a line of JSON. It runs for every call, where reflection shows in the call rate.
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
	text(`,"user":`, r.User)
	text(`,"user_id":`, r.UserID)
	text(`,"made_by":`, r.MadeBy)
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
	if r.Private {
		out = append(out, `,"private":true`...)
	}
	if r.PrivateWho {
		out = append(out, `,"private_who":true`...)
	}
	number(`,"n":`, int64(position), "")
	return append(out, "}\n"...)
}

// line is a stored record.
type line struct {
	Record
	Position int `json:"n"`
	size     int
}

// lenient keeps one odd line from making the log unreadable, and saves two checks.
var lenient = json.JoinOptions(jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))

// decode fills an empty line. A filter may decode the whole log, for which encoding/json takes three times as long.
func (l *line) decode(text []byte) error {
	l.size = len(text)
	return json.Unmarshal(text, l, lenient)
}
