package hostcore

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	pb "github.com/nexusd/nexusd/sdk/pluginv1"
)

// configured declares a schema, and sets one setting in a new state.
func configured(t *testing.T, schema, name, value string) (Settings, error) {
	t.Helper()
	d, err := Declare(&pb.Manifest{Name: "p", SettingsSchemaJson: []byte(schema)})
	if err != nil {
		t.Fatal(err)
	}
	s, _ := newServices(t)
	state := s.in.state
	changes := map[string]json.RawMessage{name: json.RawMessage(value)}
	refusal := state.Configure(d, changes, func([]byte) error { return nil }, state.KV.Update)
	shown, err := state.Settings(d)
	if err != nil {
		t.Fatal(err)
	}
	return shown, refusal
}

func TestASecretSettingIsNotShownWhereverItsSchemaSaysSo(t *testing.T) {
	const schema = `{"properties": {"it": %s, "plain": {"$ref": "#/$defs/tree"}}, "$defs": {
		"key": {"$anchor": "named", "writeOnly": true, "pattern": "2$"},
		"a/b c": {"$dynamicAnchor": "dynamic", "$ref": "#/$defs/key"},
		"login": {"properties": {"next": {"$ref": "#/$defs/login"}, "key": {"$ref": "#/$defs/key"}}},
		"other": {"$id": "urn:other", "$ref": "#/$defs/own", "$defs": {"own": {"writeOnly": true, "pattern": "2$"}}},
		"tree": {"items": {"$ref": "#/$defs/tree"}}}}`
	for setting, value := range map[string]string{
		`{"$ref": "#/$defs/key"}`:                                             `"hunter2"`,
		`{"$ref": "#/$defs/a~1b%20c"}`:                                        `"hunter2"`,
		`{"$ref": "#named"}`:                                                  `"hunter2"`,
		`{"$dynamicRef": "#dynamic"}`:                                         `"hunter2"`,
		`{"$ref": "urn:other"}`:                                               `"hunter2"`,
		`{"anyOf": [{"$ref": "#/$defs/login"}, {"type": "null"}]}`:            `{"key": "hunter2"}`,
		`{"if": true, "then": {"writeOnly": true, "pattern": "2$"}}`:          `"hunter2"`,
		`{"patternProperties": {"^k": {"writeOnly": true, "pattern": "2$"}}}`: `{"key": "hunter2"}`,
	} {
		shown, err := configured(t, fmt.Sprintf(schema, setting), "it", value)
		_, plainIsShown := shown.Values["plain"]
		if err != nil || !shown.Secrets["it"] || shown.Values["it"] != nil || !plainIsShown {
			t.Errorf("%s: shown %s, secret %v, %v", setting, shown.Values, shown.Secrets, err)
		}
		_, err = configured(t, fmt.Sprintf(schema, setting), "it", strings.ReplaceAll(value, "2", "3"))
		if err == nil || strings.Contains(err.Error(), "hunter") {
			t.Errorf("%s: a wrong value got %v", setting, err)
		}
	}
}

func TestASecretSettingIsNotShownIfTheSchemasRootSaysSo(t *testing.T) {
	const marked = `{"properties": {"it": {"writeOnly": true}}}`
	for _, keyword := range []string{
		`"patternProperties": {"^it$": {"writeOnly": true}}`, `"allOf": [` + marked + `]`,
		`"$ref": "#/$defs/all", "$defs": {"all": ` + marked + `}`,
	} {
		shown, err := configured(t, `{"properties": {"it": {"type": "string"}}, `+keyword+`}`, "it", `"hunter2"`)
		if err != nil || !shown.Secrets["it"] || shown.Values["it"] != nil {
			t.Errorf("%s: shown %s, secret %v, %v", keyword, shown.Values, shown.Secrets, err)
		}
	}
}
