package mcp

import (
	"bytes"
	"encoding/json"
	"reflect"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/nexusd/nexusd/internal/bounds"
)

var seeds = []string{
	``, `{}`, `[]`, `null`, `{"a":1,}`, `{"a":1} x`, `{"a":[1,2}`, `{1:2}`, "{\r\n\"a\" : \"\\n\" }\n",
	`{"a":1,"\u0061":2}`,
	`{"jsonrpc":"2.0","id":9007199254740993,"method":"tools/call","params":{"name":"\ud83d","arguments":{"n":1e400}}}`,
	`{"jsonrpc":"2.0","id":"a","result":{"content":[]}}`,
	`{"jsonrpc":"2.0","id":null,"error":{"code":-1,"message":"m","data":[]}}`,
	`{"jsonrpc":"2.0","id":1,"error":"text"}`, `{"jsonrpc":"2.0","method":"n"}`, `[[[[[1]]]],{"a":"[[[["}]`,
}

func addSeeds(f *testing.F) {
	for _, seed := range seeds {
		f.Add([]byte(seed))
	}
}

// decoded is the standard library's reading of data, as an independent reference.
func decoded(t *testing.T, data []byte) (value any) {
	t.Helper()
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	if err := decoder.Decode(&value); err != nil {
		t.Fatalf("%v: %q", err, data)
	}
	return value
}

func depth(data []byte) (deepest int) {
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	for level := 0; ; deepest = max(deepest, level) {
		token, err := decoder.Token()
		switch {
		case err != nil:
			return deepest
		case token == json.Delim('{'), token == json.Delim('['):
			level++
		case token == json.Delim('}'), token == json.Delim(']'):
			level--
		}
	}
}

func FuzzValues(f *testing.F) {
	addSeeds(f)
	f.Fuzz(func(t *testing.T, data []byte) {
		before, valid := bytes.Clone(data), json.Valid(data)
		object, objectErr := ParseObject(data)
		elements, arrayErr := ParseArray(data)
		if (objectErr == nil) != (valid && Kind(data) == '{') || (arrayErr == nil) != (valid && Kind(data) == '[') {
			t.Fatalf("valid: %v; as object: %v; as array: %v", valid, objectErr, arrayErr)
		}
		deeper := bounds.DeeperThan(data, 3)
		if !bytes.Equal(data, before) {
			t.Fatal("parsing changed its input")
		}
		if !valid {
			return
		}
		if deeper != (depth(data) > 3) {
			t.Fatalf("deeper than 3: %v, at depth %d", deeper, depth(data))
		}
		again := OneLine(bytes.Clone(data))
		if objectErr == nil {
			again = OneLine(object.JSON())
		} else if arrayErr == nil {
			again = OneLine(Array(elements))
		}
		if bytes.ContainsAny(again, "\r\n") || !reflect.DeepEqual(decoded(t, again), decoded(t, data)) {
			t.Fatalf("it came back as %q", again)
		}
	})
}

func FuzzParseMessage(f *testing.F) {
	addSeeds(f)
	f.Fuzz(func(t *testing.T, data []byte) {
		message, malformed := ParseMessage(data)
		if malformed != nil {
			decoded(t, Message{ID: message.ID, Error: malformed}.JSON())
			return
		}
		encoded := message.JSON()
		decoded(t, encoded)
		again, malformed := ParseMessage(encoded)
		if message.ID == nil && message.Method == "" {
			return // an answer to nothing, which is never sent on
		}
		if malformed != nil || !bytes.Equal(again.ID, message.ID) || again.Method != message.Method ||
			!bytes.Equal(again.JSON(), encoded) {
			t.Fatalf("%q became %q: %v", data, encoded, malformed)
		}
	})
}

func FuzzText(f *testing.F) {
	for _, seed := range []string{"", "plain", " lead", "Zürich", "a\r\nb", "=?base64?YQ==?=", `"\`} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		header := EncodeHeader(text)
		if DecodeHeader(header) != text || strings.ContainsAny(header, "\r\n\x00") {
			t.Fatalf("header %q", header)
		}
		if quoted := Quote(text); !json.Valid(quoted) || utf8.ValidString(text) && Unquote(quoted) != text {
			t.Fatalf("quoted as %s", quoted)
		}
	})
}

func TestTheLastOfRepeatedNamesCountsAndAllAreTaken(t *testing.T) {
	object := AsObject(Raw(`{"id":1,"b":2,"\u0069d":3}`))
	if taken := string(object.Take("id")); taken != "3" || string(object.JSON()) != `{"b":2}` {
		t.Fatalf("took %s and left %s", taken, object.JSON())
	}
}
