package agentdock

import (
	"bytes"
	"encoding/json"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/core/link"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

func FuzzHello(f *testing.F) {
	f.Add([]byte(`{"type":"node.hello","protocol_version":"2","hello":{"device_id":"d",` +
		`"bridge_capabilities":["bridge.artifact.read.v1"],"tools":[{"name":"t","inputSchema":{}}],` +
		`"ui_resources":[{"uri":"ui://a","mime_type":"text/html;profile=mcp-app"}]}}`))
	f.Add([]byte(`{"type":"node.hello","protocol_version":"3","hello":{"tools":7}}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		first, err := parseFirst(data)
		if err != nil {
			return
		}
		manifest := first.Hello.manifest()
		mcp.Encode(manifest) // as it is stored
		for _, view := range (&catalog.Catalog{MaxTools: 10}).Succeed(manifest.Servers, &catalog.Set{}).Views {
			if !strings.HasPrefix(view.URI, "ui://") {
				t.Fatalf("took the view %q", view.URI)
			}
		}
	})
}

// FuzzAnswer checks that a message gives a call valid JSON, a coded failure or nothing, and leaves no memory reserved.
func FuzzAnswer(f *testing.F) {
	const limit = 2 << 20
	for _, padding := range []uint32{0, memory.Small, 2 * limit} {
		f.Add([]byte(`{"type":"tool.result","request_id":"req_1",`), padding,
			[]byte(`"result":{"artifact_id":"a","size_bytes":1,"data_base64":"QQ=="}}`))
		f.Add([]byte(`{`), padding,
			[]byte(`"type":"tool.error","request_id":"req_1","error":{"code":"INTERNAL","message":7}}`))
	}
	f.Fuzz(func(t *testing.T, head []byte, padding uint32, tail []byte) {
		hub := &Hub{Host: link.NewHost(link.Options{
			MaxCalls: 1, MaxResult: limit, Results: memory.NewPool(limit), Manifests: memory.NewPool(limit),
		})}
		c, r := newConnection(&peer{hub: hub, node: &fleet.Node{ID: "n"}}), &request{credential: "a"}
		defer c.end(nil)
		if _, err := c.register(r); err != nil {
			t.Fatal(err)
		}
		_ = c.readMessage(
			bytes.NewReader(bytes.Join([][]byte{head, bytes.Repeat([]byte(" "), int(padding%(3*limit))), tail}, nil)))
		select {
		case o := <-r.outcome:
			if o.err == nil && !json.Valid(o.result) || o.err != nil && fault.CodeOf(o.err) == fault.Internal {
				t.Fatalf("the call got %.100s, %v", o.result, o.err)
			}
			_ = decodeChunk(o.result, wire.FileRead{ID: "a", Size: 1}, make([]byte, 1))
		default:
		}
		r.reservation.Release()
		for holder, pool := range map[string]*memory.Pool{"a": hub.Results, "n": hub.Manifests} {
			for _, whole := range []int64{memory.Medium, limit} {
				if _, free := pool.Try(holder, whole); !free {
					t.Fatalf("%s still holds memory", holder)
				}
			}
		}
	})
}
