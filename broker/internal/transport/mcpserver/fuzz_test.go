package mcpserver

import (
	"bytes"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/internal/mcp"
)

// FuzzEnvelope checks that a client's message is refused with valid JSON, or forwarded without this hop's members.
func FuzzEnvelope(f *testing.F) {
	const call = `{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"t","Name":"u","arguments":{},` +
		`"_meta":{"progressToken":1,` +
		`"io.modelcontextprotocol/protocolVersion":"2026-07-28",` +
		`"io.modelcontextprotocol/clientCapabilities":{"tasks":{}}}}}`
	f.Add([]byte(call), mcp.Modern, "t")
	f.Add([]byte(call), mcp.March2025, "=?base64?dA==?=")
	f.Add([]byte(`{"jsonrpc":"2.0","id":"a","method":"initialize","params":{"protocolVersion":7}}`), "", "")
	f.Add([]byte(`{"jsonrpc":"2.0","id":[],"error":{"code":"x"}}`), "1", "")
	f.Fuzz(func(t *testing.T, body []byte, version, name string) {
		r := httptest.NewRequest(http.MethodPost, "/mcp", nil)
		r.Header.Set(mcp.HeaderVersion, version)
		r.Header.Set(mcp.HeaderMethod, mcp.CallTool)
		r.Header.Set(mcp.HeaderName, name)
		x, refused := new(Server).parse(r, &authn.Principal{}, body)
		if refused != nil {
			w := httptest.NewRecorder()
			refuse(w, x.ID, refused)
			if !json.Valid(w.Body.Bytes()) {
				t.Fatalf("refused with %s", w.Body)
			}
			return
		}
		forwarded := x.forwarded()
		chooses := func(m mcp.Member) bool { return x.Method == mcp.CallTool && strings.EqualFold(m.Name, "name") }
		if forwarded != nil && !json.Valid(forwarded) || slices.ContainsFunc(mcp.AsObject(forwarded), chooses) {
			t.Fatalf("forwarded %s", forwarded)
		}
	})
}

// FuzzResult checks that whatever object a node answers with, each revision gets valid JSON.
func FuzzResult(f *testing.F) {
	f.Add([]byte(`{"content":[{"type":"resource_link"},1],"structuredContent":[1],"ttlMs":1}`))
	f.Add([]byte(`{"messages":[{"content":{"type":"resource_link"}},null],"content":"resource_link","resultType":1}`))
	f.Fuzz(func(t *testing.T, raw []byte) {
		for _, version := range allVersions {
			for _, method := range []string{mcp.CallTool, mcp.ReadResource} {
				result := mcp.AsObject(bytes.Clone(raw))
				if fitted := adaptResult(result, method, version).JSON(); !json.Valid(fitted) {
					t.Fatalf("%s gets %s", version, fitted)
				}
			}
		}
	})
}
