package catalog

import (
	"encoding/json"
	"flag"
	"regexp"
	"strings"
	"testing"
	"unicode/utf8"

	jsonv2 "github.com/go-json-experiment/json"
	"pgregory.net/rapid"

	"github.com/nexusd/nexusd/internal/mcp"
)

func TestMain(m *testing.M) {
	_ = flag.Set("rapid.seed", "1") // the command line can still choose another
	m.Run()
}

func named(name string) string { return `{"name":` + string(mcp.Quote(name)) + `,"inputSchema":{}}` }

func TestNamesAreFitted(t *testing.T) {
	for name, want := range map[string]string{
		"team/push": `^team_push$`, "GET:/items/{id}": `^GET_items_id_$`, "say hello": `^say_hello$`, "a.b": `^a_b$`,
		"查询天气": `^tool_[0-9a-f]{6}$`, "größe": `^gr_e_[0-9a-f]{6}$`, strings.Repeat("n", 500): `^n{33}_[0-9a-f]{6}$`,
	} {
		if got := build(named(name)).Tools[0].Name; !regexp.MustCompile(want).MatchString(got) {
			t.Errorf("%.40s is listed as %s", name, got)
		}
	}
	one, other := &build(named("查询天气")).Tools[0], &build(named("删除文件")).Tools[0]
	if got := Merge([]*Tool{one}, 1, "").Text("description"); one.Name == other.Name || got != "查询天气" {
		t.Errorf("tools in another script are listed as %s and %s, the first described as %q",
			one.Name, other.Name, got)
	}
}

func TestAnyNamesAreListedApartAndReachTheirOwnTool(t *testing.T) {
	listable := regexp.MustCompile(`^[A-Za-z0-9_-]{1,40}$`)
	name := rapid.OneOf(rapid.StringN(1, 60, -1), rapid.StringOfN(rapid.RuneFrom([]rune("a_./ é")), 1, 3, -1))
	rapid.Check(t, func(t *rapid.T) {
		names := rapid.SliceOfNDistinct(name, 1, 20, rapid.ID).Draw(t, "names")
		var definitions []string
		for _, name := range names {
			definitions = append(definitions, named(name))
		}
		set := build(definitions...)
		for _, name := range names {
			tool := set.FindOriginal("s", name)
			if tool == nil || !listable.MatchString(tool.Name) || set.Find(tool.Name) != tool ||
				set.Find(name) != tool {
				t.Fatalf("%q is %+v", name, tool)
			}
		}
	})
}

func TestADefinitionIsAlwaysWellFormedText(t *testing.T) {
	part := rapid.SampledFrom([]string{"a", "é", "\xe9", "\xff\xfe", `\ud83d`, `\ude00`, `\\`, "ud83d", `\n`, `\u00e9`})
	rapid.Check(t, func(t *rapid.T) {
		text := `"` + strings.Join(rapid.SliceOf(part).Draw(t, "parts"), "") + `"`
		got := build(`{"name":"t","inputSchema":{},"description":` + text + `}`).Tools[0].Unmerged().Get("description")
		var strict, lenient string
		if err := jsonv2.Unmarshal(got, &strict); err != nil {
			t.Fatalf("%q: %v", got, err)
		}
		if json.Unmarshal([]byte(text), &lenient) != nil || utf8.ValidString(text) && strict != lenient {
			t.Fatalf("%s became %s", text, got)
		}
	})
}
