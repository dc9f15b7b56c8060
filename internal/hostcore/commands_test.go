package hostcore

import (
	"encoding/json"
	"strings"
	"testing"

	pb "github.com/nexusd/nexusd/sdk/pluginv1"
)

func TestWrongCommandsAreRefused(t *testing.T) {
	one := func(members string) string { return `{"name":"a","summary":"s",` + members + `}` }
	flag := func(members string) string { return one(`"flags":[{"name":"f",` + members + `}]`) }
	argument := func(members string) string { return one(`"arguments":[{"name":"x",` + members + `}]`) }
	const (
		a    = `{"name":"a","summary":"s"}`
		ab   = `{"name":"a b","summary":"s"}`
		next = `},{"name":"y","type":"string","placeholder":"Y"`
	)
	for _, c := range [][2]string{
		{a + "," + ab, ""},
		{argument(`"type":"input-dir","placeholder":"SOURCE_DIR"` + next), ""},
		{ab, "must follow its group"},
		{flag(`"type":"string"`) + "," + ab, "must follow its group"},
		{`{"name":" a","summary":"s"}`, "must follow its group"},
		{a + "," + a, "of its own"},
		{a + `,{"name":"b","summary":"s","aliases":["a"]}`, "of its own"},
		{`{"name":"__complete","summary":"s"}`, "of its own"},
		{`null`, "of its own"},
		{`{"name":"a"}`, "summary"},
		{one(`"example":"\u001b[2J"`), "control characters"},
		{one(`"flags":[{"name":"auth-token","type":"string"}]`), "nexusd itself"},
		{one(`"flags":[{"name":"data-dir","type":"string"}]`), "nexusd itself"},
		{flag(`"type":"string"},{"name":"f","type":"string"`), "of its own"},
		{flag(`"type":"string","shorthand":"x"},{"name":"g","type":"string","shorthand":"x"`), "of its own"},
		{flag(`"type":"string","shorthand":"h"`), "other than h"},
		{flag(`"type":"string","help":"a\rb"`), "one line"},
		{flag(`"type":"text"`), "unknown type"},
		{flag(`"type":"secret-name"`), "only an argument"},
		{flag(`"type":"integer","default_value":"x"`), "cannot have the value"},
		{flag(`"type":"string","default_value":"\u001b"`), "cannot have the value"},
		{flag(`"type":"string","default_value":"x","choices":["y"]`), "cannot have the value"},
		{flag(`"type":"string","default_value":"x","repeated":true`), "no default"},
		{flag(`"type":"input-file","default_value":"/etc/passwd"`), "only the user can name"},
		{flag(`"type":"output-dir","choices":["/"]`), "only the user can name"},
		{argument(`"type":"string"`), "in capitals"},
		{argument(`"type":"input-file","placeholder":"PROFILE"`), "ends in _FILE"},
		{argument(`"type":"output-dir","placeholder":"FILE"`), "ends in _DIR"},
		{argument(`"type":"string","placeholder":"X","optional":true` + next), "out of order"},
		{argument(`"type":"string","placeholder":"X","repeated":true` + next), "out of order"},
		{argument(`"type":"secret-name","placeholder":"X"` + next), "last argument"},
	} {
		manifest := &pb.Manifest{Name: "p"}
		if err := json.Unmarshal([]byte("["+c[0]+"]"), &manifest.Commands); err != nil {
			t.Fatal(err)
		}
		_, err := Declare(manifest)
		if (err == nil) != (c[1] == "") || err != nil && !strings.Contains(err.Error(), c[1]) {
			t.Errorf("%s: got %v, want %q", c[0], err, c[1])
		}
	}
}

func TestAPluginDescribesOnlyItsOwnRoutes(t *testing.T) {
	for description, valid := range map[string]bool{
		`{"paths":{"/v1/p/a":{"get":{}}}}`: true, `{"paths":{"/v1/tokens":{"get":{}}}}`: false, `{"paths":[]}`: false,
	} {
		routes := []*pb.Route{{Pattern: "GET /v1/p/a", Callers: []string{"owner"}}}
		_, err := Declare(&pb.Manifest{Name: "p", Routes: routes, OpenapiJson: []byte(description)})
		if (err == nil) != valid {
			t.Errorf("%s: %v", description, err)
		}
	}
}
