package audit

import (
	"bytes"
	"encoding/json"
	"strconv"
	"strings"
	"time"

	"github.com/go-json-experiment/json/jsontext"
)

const lineEnd = "}\n"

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
	return append(out, lineEnd...)
}

// line is a stored record.
type line struct {
	Record
	Position int `json:"n"`
	size     int
}

// decode fills an empty line. A filter decodes the whole log, for which encoding/json is ten times too slow, so that
// gets only what is unusual.
func (l *line) decode(text []byte) (err error) {
	if bytes.IndexByte(text, '\\') >= 0 || !l.decodePlain(string(text)) {
		*l = line{}
		err = json.Unmarshal(text, l)
	}
	l.size = len(text)
	return err
}

// decodePlain reads what appendLine writes, if no text in it has an escape.
func (l *line) decodePlain(text string) bool {
	rest, ok := strings.CutPrefix(text, `{"`)
	for ok {
		end := strings.IndexByte(rest, '"')
		if end < 0 || len(rest) < end+3 || rest[end+1] != ':' {
			return false
		}
		name := rest[:end]
		if rest = rest[end+2:]; rest[0] == '"' {
			end = strings.IndexByte(rest[1:], '"') + 2
			ok = end > 1 && l.setText(name, rest[1:end-1])
		} else {
			end = strings.IndexByte(rest, ',')
			if end < 0 {
				end = max(len(rest)-len(lineEnd), 0)
			}
			ok = l.setNumber(name, rest[:end])
		}
		if ok && rest[end:] == lineEnd {
			return true
		}
		rest, ok = rest[min(end+2, len(rest)):], ok && strings.HasPrefix(rest[end:], `,"`)
	}
	return false
}

func (l *line) setText(name, value string) bool {
	var err error
	switch name {
	case "time":
		l.Time, err = time.Parse(time.RFC3339, value)
	case "who":
		l.Who = value
	case "who_id":
		l.WhoID = value
	case "user":
		l.User = value
	case "user_id":
		l.UserID = value
	case "made_by":
		l.MadeBy = value
	case "action":
		l.Action = value
	case "tool":
		l.Tool = value
	case "node":
		l.Node = value
	case "node_id":
		l.NodeID = value
	case "subject":
		l.Subject = value
	case "via":
		l.Via = value
	case "outcome":
		l.Outcome = value
	default:
		return false
	}
	return err == nil
}

// setNumber also takes the marks, which are only ever true.
func (l *line) setNumber(name, value string) bool {
	var err error
	switch name {
	case "duration_ms":
		l.DurationMS, err = strconv.ParseFloat(value, 64)
	case "request_bytes":
		l.RequestBytes, err = strconv.ParseInt(value, 10, 64)
	case "result_bytes":
		l.ResultBytes, err = strconv.ParseInt(value, 10, 64)
	case "n":
		l.Position, err = strconv.Atoi(value)
	case "private":
		l.Private = true
		return value == "true"
	case "private_who":
		l.PrivateWho = true
		return value == "true"
	default:
		return false
	}
	return err == nil
}
