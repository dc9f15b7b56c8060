package authz

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// toolsOf returns the tools of a node whose servers each have all of these. Those named read* only read.
func toolsOf(servers []string, names ...string) []catalog.Tool {
	var described []wire.Server
	for _, name := range servers {
		server := wire.Server{Name: name}
		for _, tool := range names {
			server.Tools = append(server.Tools, mcp.Raw(fmt.Sprintf(
				`{"name":%q,"inputSchema":{"type":"object"},"annotations":{"readOnlyHint":%t}}`,
				tool, strings.HasPrefix(tool, "read"))))
		}
		described = append(described, server)
	}
	return (&catalog.Catalog{MaxTools: 100}).Succeed(described, &catalog.Set{}).Tools
}

func TestTheZeroScopeAllowsNothingAndAnEmptySpecEverything(t *testing.T) {
	var stored ScopeSpec
	if err := json.Unmarshal([]byte(`{"read_only":false,"approve":false}`), &stored); err != nil {
		t.Fatal(err)
	}
	tool := &toolsOf([]string{"s"}, "read")[0]
	for name, c := range map[string]struct {
		scope Scope
		want  bool
	}{
		"zero":            {Scope{}, false},
		"read-only alone": {Scope{ReadOnly: true}, false}, "stored": {stored.Scope(), true},
		"full": {FullScope(), true},
	} {
		s := c.scope
		got := []bool{
			s.AllowsNode(
				Node{ID: "n", Tags: []string{"t"}},
			),
			s.AllowsTool(tool),
			s.AllowsShadowedTool(tool),
			s.AllowsAnyTool(),
			s.AllowsOnNode(
				Node{ID: "n", Tags: nil},
				nil,
			),
			s.PluginAccess("p", "p_get") > NoAccess,
			s.PluginAccess("p", "") > NoAccess,
		}
		if slices.Contains(got, !c.want) {
			t.Errorf("%s: got %v, want all %t", name, got, c.want)
		}
	}
}

func TestPluginAccess(t *testing.T) {
	for text, want := range map[string]Level{
		`{}`:                                 WriteAccess,
		`{"read_only":true}`:                 ReadAccess,
		`{"permissions":["p.read"]}`:         WriteAccess,
		`{"tools":["*"]}`:                    WriteAccess,
		`{"tools":["!other"]}`:               WriteAccess,
		`{"tools":["other"]}`:                NoAccess,
		`{"nodes":["n"]}`:                    NoAccess,
		`{"nodes":["n"],"tools":["*"]}`:      NoAccess,
		`{"nodes":["n"],"tools":["[a-z]*"]}`: NoAccess,
		`{"nodes":["n"],"tools":["!other"]}`: NoAccess,
		`{"nodes":["n"],"tools":["p_*"]}`:    WriteAccess,

		`{"tools":["other"],"permissions":["p.read"]}`:               ReadAccess,
		`{"nodes":["n"],"permissions":["q.write","p.private"]}`:      NoAccess,
		`{"nodes":["n"],"permissions":["p.read","p.write"]}`:         WriteAccess,
		`{"nodes":["n"],"permissions":["p.write"],"read_only":true}`: ReadAccess,
		`{"tools":["!P_*"],"permissions":["p.write"]}`:               NoAccess,
	} {
		var spec ScopeSpec
		if err := json.Unmarshal([]byte(text), &spec); err != nil {
			t.Fatal(err)
		}
		if got := spec.Scope().PluginAccess("p", "p_edit"); got != want {
			t.Errorf("%s: got level %d, want %d", text, got, want)
		}
	}
}

func TestAnExclusionDoesNotTakeAServerByPartOfItsName(t *testing.T) {
	tool := &toolsOf([]string{"files"}, "read")[0]
	for pattern, want := range map[string]bool{"!f*": true, "!*_read": true, "!files_*": false} {
		if got := new((ScopeSpec{Tools: []string{pattern}}).Scope()).AllowsTool(tool); got != want {
			t.Errorf("%s: got %t, want %t", pattern, got, want)
		}
	}
}

func randomSpec(random *rand.Rand) ScopeSpec {
	some := func(items ...string) []string {
		return slices.DeleteFunc(items, func(string) bool { return random.IntN(4) > 0 })
	}
	return ScopeSpec{
		Nodes: some("n", "m", "tag:lab"),
		Tools: some("*", "read*", "wipe", "a_*", "disk.wipe", "p_*", "p_edit",
			"!wipe", "!b_*", "!*_edit", "!disk_wipe"),
		ReadOnly: random.IntN(3) == 0, Permissions: some("p.read", "p.write", "q.write"),
	}
}

var (
	someNames = []string{"read", "wipe", "disk.wipe", strings.Repeat("long", 12)}
	someTools = slices.Concat(toolsOf([]string{"a"}, someNames...), toolsOf([]string{"a", "b.c"}, someNames...))
)

// reach lists a level for each thing that a scope could allow.
func reach(spec ScopeSpec, oneServer bool) (levels []Level) {
	scope := spec.Scope()
	scope.OneServer = oneServer
	for _, tool := range someTools {
		levels = append(
			levels,
			map[bool]Level{true: WriteAccess}[scope.AllowsOnNode(Node{ID: "n", Tags: []string{"lab"}}, &tool)],
		)
	}
	return append(levels,
		scope.PluginAccess("p", "p_edit"), scope.PluginAccess("p", "p_get"), scope.PluginAccess("p", ""))
}

func TestOrderChangesNothingAndNarrowingNeverWidens(t *testing.T) {
	random := rand.New(rand.NewPCG(14, 2))
	for range 1000 {
		spec, oneServer := randomSpec(random), random.IntN(2) == 0
		before := reach(spec, oneServer)

		shuffled := spec
		shuffled.Tools = slices.Clone(spec.Tools)
		random.Shuffle(len(spec.Tools), func(i, j int) {
			shuffled.Tools[i], shuffled.Tools[j] = shuffled.Tools[j], shuffled.Tools[i]
		})
		if !slices.Equal(reach(shuffled, oneServer), before) {
			t.Fatalf("%+v differs from %+v", shuffled, spec)
		}

		excluding, reading, unpermitted, oneNode := spec, spec, spec, spec
		excluding.Tools = append(slices.Clone(spec.Tools), "!"+someTools[random.IntN(len(someTools))].Name)
		reading.ReadOnly, unpermitted.Permissions = true, nil
		if len(spec.Nodes) == 0 {
			oneNode.Nodes = []string{"n"}
		}
		for _, narrower := range []ScopeSpec{excluding, reading, unpermitted, oneNode} {
			for i, level := range reach(narrower, oneServer) {
				if level > before[i] {
					t.Fatalf("%+v reaches further than %+v at %d", narrower, spec, i)
				}
			}
		}
	}
}

func TestAnExclusionByAnyNameHoldsUnderEveryOther(t *testing.T) {
	random := rand.New(rand.NewPCG(14, 3))
	for range 1000 {
		named, spec := someTools[random.IntN(len(someTools))], randomSpec(random)
		name := []string{named.Name, named.Full, named.Original}[random.IntN(3)]
		spec.Tools = append(spec.Tools, "!"+name, name)
		scope := spec.Scope()
		scope.OneServer = random.IntN(2) == 0
		for _, tool := range someTools {
			if tool.Server == named.Server && tool.Original == named.Original && scope.AllowsTool(&tool) {
				t.Fatalf("%+v allows %s", spec, tool.Name)
			}
		}
	}
}

func TestWideningNeverNarrows(t *testing.T) {
	random := rand.New(rand.NewPCG(14, 4))
	for range 1000 {
		spec, oneServer := randomSpec(random), random.IntN(2) == 0
		before := reach(spec, oneServer)

		// An empty list means all, so a first entry would narrow it.
		moreNodes, moreTools, permitted := spec, spec, spec
		if len(spec.Nodes) > 0 {
			moreNodes.Nodes = append(slices.Clone(spec.Nodes), "tag:lab")
		}
		if len(spec.Scope().included) > 0 {
			moreTools.Tools = append(slices.Clone(spec.Tools), someTools[random.IntN(len(someTools))].Name)
		}
		permitted.Permissions = append(slices.Clone(spec.Permissions), "p.read")
		for _, wider := range []ScopeSpec{moreNodes, moreTools, permitted} {
			for i, level := range reach(wider, oneServer) {
				if level < before[i] {
					t.Fatalf("%+v reaches less far than %+v at %d", wider, spec, i)
				}
			}
		}
	}
}

func TestWhatEveryScopeKeeps(t *testing.T) {
	random := rand.New(rand.NewPCG(14, 5))
	for range 1000 {
		spec := randomSpec(random)
		scope, tool := spec.Scope(), &someTools[random.IntN(len(someTools))]
		allowed := scope.AllowsTool(tool)

		var stored ScopeSpec
		if err := json.Unmarshal(mcp.Encode(spec), &stored); err != nil {
			t.Fatal(err)
		}
		for rule, broken := range map[string]bool{
			"it is valid":                    spec.Check() != nil,
			"storing it changes nothing":     !slices.Equal(reach(stored, false), reach(spec, false)),
			"read-only allows no other tool": spec.ReadOnly && allowed && !tool.ReadOnly,
			"read-only writes to no plugin":  spec.ReadOnly && scope.PluginAccess("p", "p_edit") == WriteAccess,
			"any tool means each tool":       scope.AllowsAnyTool() && !allowed,
			"shadowing allows nothing more":  scope.AllowsShadowedTool(tool) && !allowed,
			"an unlisted node is out of reach": len(spec.Nodes) > 0 &&
				scope.AllowsOnNode(Node{ID: "x", Tags: []string{"n"}}, tool),
		} {
			if broken {
				t.Fatalf("%+v, with %s, breaks the rule that %s", spec, tool.Name, rule)
			}
		}
	}
}

func TestMalformedPatternsAreRefused(t *testing.T) {
	for _, pattern := range []string{"", " ", "!", "!!a", "a!", "a b", "[a", `a\`} {
		if (ScopeSpec{Tools: []string{"read", pattern}}).Check() == nil {
			t.Errorf("%q is accepted", pattern)
		}
	}
}

func TestAWildcardCrossesTheSlashesInAName(t *testing.T) {
	tool := &toolsOf([]string{"s"}, "GET:/items/{id}")[0]
	for pattern, want := range map[string]bool{"!GET:*": false, "!*/items/*": false, "GET:*": true, "!POST:*": true} {
		if got := new((ScopeSpec{Tools: []string{pattern}}).Scope()).AllowsTool(tool); got != want {
			t.Errorf("%s allows it: %v", pattern, got)
		}
	}
}
