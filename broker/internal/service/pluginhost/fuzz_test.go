package pluginhost

import (
	"encoding/json"
	"errors"
	"net/http"
	"net/url"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/hostcore"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// FuzzDeclaration checks that a manifest is refused with a code, or can be listed, routed to and configured.
// Its JSON fields are arguments of their own, where a mutation does not break the message around them.
func FuzzDeclaration(f *testing.F) {
	seed := orPanic(proto.Marshal(&pb.Manifest{
		Name: "p", CredentialKinds: []string{"agent"}, Uses: &pb.Uses{Tools: []string{"e[a-c]*"}},
		Permissions: []*pb.Permission{{Name: "secrets", Holders: []string{protocol.Node}}},
		Tools:       []*pb.Tool{{Name: "t", Permission: "secrets"}, {Name: "u", Endpoint: "/p/mcp"}},
		Endpoints:   []*pb.Endpoint{{Path: "/p/mcp", Callers: []string{"credential:agent"}}},
		Pages:       []*pb.Page{{Path: "/plugins/p", Title: "P"}},
		Routes: []*pb.Route{
			{Pattern: "GET /v1/p/{rest...}", Callers: []string{protocol.Public}},
			{Pattern: "/plugins/p", Callers: []string{protocol.Owner}},
		},
	}))
	const definition = `{"inputSchema":{"type":"object","properties":{"a b":{"$ref":"#"}}},` +
		`"annotations":{"title":null}}`
	for _, schema := range []string{
		`{"properties":{"a":{"type":"integer","default":1},"key":{"items":{"writeOnly":true}}},"required":["a"]}`,
		`{"properties":{"a":{"$ref":"#/properties/a"}}}`, `{"properties":{"a":null}}`, `{"allOf":[null]}`, `true`,
		`{"a":`,
		`{"$defs":{"d":{"$dynamicAnchor":"d","pattern":"^a+$"}},` +
			`"properties":{"a":{"$dynamicRef":"#d","multipleOf":0}}}`,
	} {
		f.Add(seed, definition, schema, `[1,{"a":"b"}]`)
	}
	f.Add(seed, `{"inputSchema":{"type":"object"},"INPUTSCHEMA":7}`, ``, `1e999`)
	state := newTestState(f, nil)
	host := &Host{}
	host.plugins.Store(&map[string]*plugin{})
	f.Fuzz(func(t *testing.T, encoded []byte, definition, schema, setting string) {
		manifest := &pb.Manifest{}
		if proto.Unmarshal(encoded, manifest) != nil {
			return
		}
		manifest.SettingsSchemaJson = []byte(schema)
		for _, tool := range manifest.GetTools() {
			tool.DefinitionJson = []byte(definition)
		}
		d, err := hostcore.Declare(manifest)
		if _, coded := errors.AsType[*fault.Error](err); err != nil && !coded {
			t.Fatalf("a refusal with no code: %v", err)
		}
		if err != nil || host.checkConflicts(d) != nil {
			return
		}
		for _, tool := range d.GetTools() {
			if listed := orPanic(definitionOf(tool)).JSON(); !json.Valid(listed) {
				t.Fatalf("listed as %s", listed)
			}
		}
		for _, prefix := range d.Prefixes {
			d.PageOf(&http.Request{Method: http.MethodGet, URL: &url.URL{Path: prefix}})
		}
		shown := orPanic(state.Settings(d))
		orPanic(json.Marshal(shown))
		apply := func(settings []byte) error {
			if !json.Valid(settings) {
				t.Fatalf("the plugin is given %s", settings)
			}
			return nil
		}
		saveNothing := func(func(hostcore.Tx) error) error { return nil }
		for name := range shown.Values {
			// it may refuse
			_ = state.Configure(d, map[string]json.RawMessage{name: []byte(setting)}, apply, saveNothing)
		}
	})
}
