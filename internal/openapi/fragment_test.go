package openapi

import (
	"encoding/json"
	"reflect"
	"strings"
	"testing"
)

func TestPluginsWhoseTypesShareANameKeepTheirOwn(t *testing.T) {
	part := func(plugin string, body reflect.Type) Part {
		return Part{plugin, Fragment([]Operation{{Pattern: "POST /v1/" + plugin, ID: "add", Body: body, Answer: body}})}
	}
	type Item struct{ Children []Item }
	first := part("a", reflect.TypeFor[Item]())
	var second Part
	{
		type Item struct{ Text string }
		second = part("b", reflect.TypeFor[Item]())
	}
	var document fragment
	if err := json.Unmarshal(Document(nil, []Part{first, second}), &document); err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		described any
		want      string
	}{
		{document.Paths["/v1/a"], `schemas/OpenapiItem"`}, {document.Paths["/v1/a"], `"add"`},
		{document.Paths["/v1/b"], `schemas/b.OpenapiItem"`}, {document.Paths["/v1/b"], `"b.add"`},
		{document.Components.Schemas["OpenapiItem"], "Children"},
		{document.Components.Schemas["b.OpenapiItem"], "Text"},
	} {
		if got := string(encode(c.described)); !strings.Contains(got, c.want) {
			t.Errorf("%s lacks %s", got, c.want)
		}
	}
}
