package mcp

import (
	"bytes"
	"encoding/json"
	"fmt"

	"github.com/go-json-experiment/json/jsontext"
)

// Kind returns '{', '[', '"', '0', 't', 'f' or 'n' for a value, and 0 for none.
func Kind(value []byte) byte { return byte(jsontext.Value(value).Kind()) }

// Absent reports whether a value is missing or null.
func Absent(value Raw) bool { return len(value) == 0 || string(value) == "null" }

// AsObject returns the members of value, or nil if it is not an object.
func AsObject(value Raw) Object {
	if Kind(value) != '{' {
		return nil
	}
	object, _ := ParseObject(value)
	return object
}

// Quote encodes a string. Invalid UTF-8 becomes U+FFFD.
func Quote(text string) Raw { return appendQuoted(make([]byte, 0, len(text)+2), text) }

func appendQuoted(out []byte, text string) []byte {
	out, _ = jsontext.AppendQuote(out, text)
	return out
}

// Unquote returns the string in value, or "" if it is not one.
func Unquote(value Raw) string {
	if Kind(value) != '"' {
		return ""
	}
	text, _ := jsontext.AppendUnquote(make([]byte, 0, 64), value)
	return string(text)
}

// Array encodes elements as an array.
func Array(elements []Raw) Raw {
	out := []byte{'['}
	for i, element := range elements {
		if i > 0 {
			out = append(out, ',')
		}
		out = append(out, element...)
	}
	return append(out, ']')
}

// Encode encodes a value of the program's own. It panics if JSON cannot hold it.
func Encode(value any) Raw {
	var out bytes.Buffer
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(value); err != nil {
		panic(fmt.Sprintf("mcp: encode %T: %v", value, err))
	}
	return bytes.TrimSuffix(out.Bytes(), []byte("\n"))
}

// OneLine makes JSON fit for stdio and SSE, in place. In valid JSON a line
// break can only be white space between tokens.
func OneLine(value []byte) []byte {
	for _, lineBreak := range []byte("\n\r") {
		for rest := value; ; {
			i := bytes.IndexByte(rest, lineBreak)
			if i < 0 {
				break
			}
			rest[i] = ' '
			rest = rest[i+1:]
		}
	}
	return value
}
