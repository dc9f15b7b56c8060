package catalog

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/storetest"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// serverOf takes tools by name, or as whole definitions.
// Build is Succeed for a node that keeps the new Set. previous may be nil.
func (c *Catalog) Build(servers []wire.Server, previous *Set) *Set {
	previous = cmp.Or(previous, &Set{})
	defer c.Release(previous)
	return c.Succeed(servers, previous)
}

func serverOf(entry, program string, tools ...string) wire.Server {
	server := wire.Server{Name: entry, Info: mcp.Encode(map[string]string{"name": program})}
	for _, tool := range tools {
		if !strings.HasPrefix(tool, "{") {
			tool = named(tool)
		}
		server.Tools = append(server.Tools, mcp.Raw(tool))
	}
	return server
}

func servers(all ...wire.Server) []wire.Server { return all }

// namesOf shows each listed name with its server.
func namesOf(set *Set) string {
	var names []string
	for _, tool := range set.Tools {
		names = append(names, tool.Name+"@"+tool.Server)
	}
	return strings.Join(names, " ")
}

func noStore(func(store.Tx) error) error { return nil }

func TestNamesOutlastTheServersAroundThem(t *testing.T) {
	c := &Catalog{MaxTools: 100}
	docs, photos := serverOf("docs", "files", "read"), serverOf("photos", "files", "read")
	mail := serverOf("mail", "imap", "read")
	var set *Set
	for i, step := range []struct {
		servers []wire.Server
		want    string
	}{
		{servers(docs), "read@docs"},
		{servers(mail, photos, docs), "mail_read@mail photos_read@photos read@docs"},
		{servers(mail, photos), "mail_read@mail photos_read@photos"},
		{servers(photos, docs), "photos_read@photos read@docs"},
		// docs is disabled.
		{servers(serverOf("docs", "files"), serverOf("music", "files", "read")), "music_read@music"},
		{servers(docs), "read@docs"},
		{servers(serverOf("papers", "files", "read"), serverOf("post", "imap", "read")), "mail_read@post read@papers"},
		{servers(serverOf("papers", "files-2", "read")), "read@papers"},
	} {
		set = c.Build(step.servers, set)
		check.Equal(t, fmt.Sprint("step ", i), namesOf(set), step.want)
	}
}

func TestOnlyTheSameProgramIsMerged(t *testing.T) {
	c := &Catalog{MaxTools: 100}
	node := func(all ...wire.Server) string { return namesOf(c.Build(all, nil)) }
	check.Equal(t, "agentlink's", node(serverOf(wire.BuiltinServer, "", "read")), "read@agentlink")
	check.Equal(t, "one that claims to be", node(serverOf("fs", wire.BuiltinServer, "read")), "fs_read@fs")
	check.Equal(t, "that one elsewhere", node(serverOf("disk", wire.BuiltinServer, "read")), "fs_read@disk")
	check.Equal(t, "one without a name", node(serverOf("x", "", "read")), "x_read@x")
	check.Equal(t, "that one elsewhere", node(serverOf("x", "", "read")), "x_read@x")
	check.Equal(t, "another without a name", node(serverOf("y", "", "read")), "y_read@y")
}

func TestAProgramThatChangesItsNameOnOneNodeTakesItsHistoryAlong(t *testing.T) {
	c := &Catalog{MaxTools: 100}
	old := servers(serverOf("fs", "old", "wipe"))
	stays, moves := c.Build(old, nil), c.Build(old, nil)
	must.Do(c.Curate("", "wipe", Edit{Hidden: new(true)}, noStore))
	before := time.Now()
	moves = c.Build(servers(serverOf("fs", "new", "wipe")), moves)
	tool := moves.Tools[0]
	check.Equal(t, "the names", fmt.Sprint(namesOf(stays), " ", namesOf(moves)), "wipe@fs fs_wipe@fs")
	check.Equal(t, "what follows it", fmt.Sprint(tool.Hidden, " ", tool.NamedAt(before).Name), "true wipe")
}

func TestNoAnnouncementOrRestartRenamesAnotherTool(t *testing.T) {
	db := storetest.New(t)
	programs := map[string]string{"a": "p", "b": "p", "c": "q", "a_t": "r", wire.BuiltinServer: ""}
	toolNames := rapid.SliceOfDistinct(rapid.SampledFrom([]string{"t", "a_t", "a.t", "u"}), rapid.ID)
	entries := rapid.SliceOfDistinct(rapid.SampledFrom(slices.Sorted(maps.Keys(programs))), rapid.ID)
	run := 0
	rapid.Check(t, func(t *rapid.T) {
		run++
		c := &Catalog{MaxTools: 100}
		load := func() { must.Do(db.View(t.Context(), c.Load)) }
		load()
		manifests, sets := make([][]wire.Server, 3), make([]*Set, 3)
		for range rapid.IntRange(1, 8).Draw(t, "steps") {
			node := rapid.IntRange(0, 2).Draw(t, "node")
			manifests[node] = nil
			for _, entry := range entries.Draw(t, "servers") {
				var tools []string
				for _, name := range toolNames.Draw(t, "tools") {
					tools = append(tools, fmt.Sprint(name, run)) // each run has names of its own in the one store
				}
				manifests[node] = append(manifests[node], serverOf(entry, programs[entry], tools...))
			}
			previous := sets[node]
			sets[node] = c.Build(manifests[node], previous)
			checkNames(t, previous, sets[node], sets)
		}
		must.Do(c.Save(store.Detached(db)))
		load()
		for node, set := range sets {
			if set != nil {
				if again := must.Get(c.Restore("", manifests[node], set.Bindings())); namesOf(again) != namesOf(set) {
					t.Fatalf("%s became %s in a restart", namesOf(set), namesOf(again))
				}
			}
		}
	})
}

func checkNames(t *rapid.T, previous, next *Set, fleet []*Set) {
	for i, tool := range next.Tools {
		if next.Find(tool.Name) != &next.Tools[i] {
			t.Fatalf("%s is on the node twice", tool.Name)
		}
		if previous != nil {
			if was := previous.FindOriginal(tool.Server, tool.Original); was != nil && was.Name != tool.Name {
				t.Fatalf("%s was renamed to %s", was.Name, tool.Name)
			}
		}
		for _, set := range slices.DeleteFunc(slices.Clone(fleet), func(s *Set) bool { return s == nil }) {
			other := set.Find(tool.Name)
			if other != nil && other.Name == tool.Name &&
				(other.Original != tool.Original || set.Program(other.Server) != next.Program(tool.Server)) {
				t.Fatalf("%s merges %+v with %+v", tool.Name, tool.key(), other.key())
			}
		}
	}
}

func TestFormat1NamesStayAndSplitByAge(t *testing.T) {
	c := &Catalog{MaxTools: 100}
	nodes := [][]wire.Server{
		servers(serverOf("fs", "files", "read_file", "list"), serverOf("git", "git", "status")),
		servers(serverOf(wire.BuiltinServer, "", "read_file"), serverOf("svn", "svn", "status", "list")),
		servers(serverOf("git", "git", "status"), serverOf("hg", "hg", "status"), serverOf("x", "x", "svn_list")),
	}
	for range 2 { // a node that has not changed is adopted at each start
		sets := c.Adopt(nodes)
		check.Equal(t, "the oldest", namesOf(sets[0]), "fs_read_file@fs list@fs status@git")
		check.Equal(t, "the next",
			namesOf(sets[1]), "read_file@agentlink "+sets[1].Find("list").Name+"@svn svn_status@svn")
		check.Equal(t, "the youngest", namesOf(sets[2]), "git_status@git hg_status@hg svn_list@x")
		check.Contains(t, sets[1].Find("list").Name, "svn_list_")
		split := sets[0].Find("read_file")
		check.Equal(t, "to an old scope", split.NamedAt(time.Time{}).Name, "read_file")
		check.Equal(t, "to a new scope", split.NamedAt(time.Now()).Name, "fs_read_file")
	}
}

func TestATakenNameStillReachesItsToolOnItsNode(t *testing.T) {
	c := &Catalog{MaxTools: 100}
	node := func(program string) []wire.Server {
		return servers(serverOf("a", program, "disk.wipe", "both"), serverOf("b", "other", "both"))
	}
	set := c.Adopt([][]wire.Server{node("first"), node("second")})[1]
	for name, own := range map[string]string{"disk.wipe": "disk.wipe", "disk_wipe": "disk.wipe", "a_both": "both"} {
		tool := set.FindOriginal("a", own)
		check.Equal(t, name, tool.Name != name && set.Find(name) == tool, true)
	}
	check.Equal(t, "an ambiguous name", set.Find("both") == nil, true)
	check.Equal(t, "for plugins", set.PlainName(set.Find("disk.wipe"))+" "+set.PlainName(set.Find("b_both")),
		"disk_wipe b_both")
	set = c.Build(append(node("second"), serverOf("c", "third", "both")), set)
	check.Equal(t, "a later clash", set.FindOriginal("c", "both").Name, "c_both")
}

func TestRenaming(t *testing.T) {
	c := &Catalog{MaxTools: 100, Reserved: []string{"fleet_call"}}
	a, b := serverOf("a", "p", "wipe", "keep"), serverOf("b", "q", "wipe")
	set := c.Build(servers(a, b), nil)
	rename := func(from, to string) string { return fmt.Sprint(c.Curate("", from, Edit{Name: &to}, noStore)) }
	for to, refusal := range map[string]string{
		"wipe": "CONFLICT", "FLEET_CALL": "CONFLICT", "": "1 to 40", "a.b": "1 to 40",
		strings.Repeat("n", 41): "1 to 40",
	} {
		check.Contains(t, rename("b_wipe", to), refusal)
	}
	check.Contains(t, rename("absent", "x"), "UNKNOWN_TOOL")

	set = c.Build(servers(b), set)
	check.Equal(t, "taking the name of a tool that has gone", rename("b_wipe", "wipe"), "<nil>")
	set = c.Build(servers(a, b), c.Refresh(set))
	check.Equal(t, "after its return", namesOf(set), "a_wipe@a keep@a wipe@b")

	check.Equal(t, "freeing a name", rename("keep", "hold"), "<nil>")
	check.Equal(t, "which a scope may still mean",
		namesOf(c.Build(servers(serverOf("c", "r", "keep")), nil)), "c_keep@c")
}

func TestUnusedNamesAreBounded(t *testing.T) {
	c := &Catalog{MaxTools: 1000}
	kept := c.Build(servers(serverOf("s", "p", "used", "curated")), nil)
	must.Do(c.Curate("", "curated", Edit{Hidden: new(true)}, noStore))
	c.Build(servers(serverOf("s", "p", "used")), nil)
	c.Release(kept)
	var set *Set
	for round := range maxUnused/1000 + 5 {
		var tools []string
		for i := range 1000 {
			tools = append(tools, fmt.Sprint("t", round, "_", i))
		}
		set = c.Build(servers(serverOf("churn", "churn", tools...)), set)
		c.Evict()
	}
	all := c.shared
	if len(all.byID) > maxUnused+2001 || len(all.uses) != len(all.byID) || len(set.absent) != 1000 {
		t.Errorf("%d listings, %d names and %d absent tools are kept", len(all.byID), len(all.uses), len(set.absent))
	}
	check.Equal(t, "what stays", all.byName["used"] != nil && all.byName["curated"] != nil, true)
}

func hinted(description string, readOnly, destructive bool) string {
	return fmt.Sprintf(`{"name":"t","description":%q,"inputSchema":{},`+
		`"annotations":{"readOnlyHint":%t,"destructiveHint":%t}}`, description, readOnly, destructive)
}

func TestAToolIsNeverLaxerThanAtAnyTimeSinceItWasAccepted(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		c := &Catalog{MaxTools: 100, HoldChanged: rapid.Bool().Draw(t, "hold")}
		if rapid.Bool().Draw(t, "shadowed") {
			c.Reserved = []string{"t"}
		}
		var set *Set
		var manifest []wire.Server
		var offered, accepted string
		level, allowed := 0, 2 // 0 destroys, 1 is harmless and 2 only reads
		offer := func(t *rapid.T) {
			level = rapid.IntRange(0, 2).Draw(t, "level")
			offered = hinted(rapid.SampledFrom([]string{"a", "<b>"}).Draw(t, "text"), level == 2, level == 0)
			manifest = servers(serverOf("s", rapid.SampledFrom([]string{"p", "q"}).Draw(t, "program"), offered))
			set, allowed = c.Build(manifest, set), min(allowed, level)
		}
		offer(t)
		accepted = offered
		t.Repeat(map[string]func(*rapid.T){
			"offer": offer,
			"withdraw": func(*rapid.T) {
				manifest = nil
				set = c.Build(nil, set)
			},
			"restart": func(*rapid.T) { set = must.Get(c.Restore("", manifest, set.Bindings())) },
			"accept": func(*rapid.T) {
				if next := set.Accept(func(*Tool) bool { return true }); next != nil {
					set, accepted, allowed = next, offered, level
				}
			},
			"": func(t *rapid.T) {
				tool := set.FindOriginal("s", "t")
				if tool == nil {
					return
				}
				listed := tool.Unmerged()
				if tool.ReadOnly != (allowed == 2) || tool.Destructive != (allowed == 0) ||
					IsDestructive(listed) != tool.Destructive {
					t.Fatalf("at level %d it is %s", allowed, listed.JSON())
				}
				changed := tool.Change != nil
				if level > allowed && !changed || offered != accepted && !changed && allowed == 2 ||
					tool.Withheld() != (changed && c.HoldChanged) {
					t.Fatalf("%s, after %s was accepted, has the change %+v", offered, accepted, tool.Change)
				}
			},
		})
	})
}

func TestAnotherSpellingIsNoChange(t *testing.T) {
	c := &Catalog{MaxTools: 100}
	set := c.Build(servers(serverOf("s", "p", `{"name":"t","description":"<é>","inputSchema":{"a":1,"b":2}}`)), nil)
	set = c.Build(servers(serverOf("renamed", "p",
		`{"inputSchema":{"b":2, "a":1},"description":"\u003c\u00e9>","name":"t"}`)), set)
	check.Equal(t, "changed", set.Tools[0].Change != nil, false)
	set = c.Build(servers(serverOf("again", "p", hinted("", true, false))), set)
	check.Equal(t, "read-only under another entry's name", set.Tools[0].ReadOnly, false)
}

func TestUnknownArguments(t *testing.T) {
	definition := func(schema string) *Definition {
		return build(`{"name":"t","inputSchema":` + schema + `}`).Tools[0].Definition
	}
	newer := definition(`{"properties":{"dry":{},"$top":{},"edits":{"items":{"$ref":"#/$defs/edit"}}},` +
		`"$defs":{"edit":{"properties":{"text":{},"regex":{},"more":{"$ref":"#/$defs/edit"}}}}}`)
	const older = `{"properties":{"edits":{"anyOf":[{"items":{"properties":{"text":{}}}},{"type":"null"}]}}}`
	for _, c := range []struct{ schema, args, want string }{
		{older, `{"dry":false}`, "dry"},
		{older, `{"_top":1}`, "_top"},
		{older, `{"$top":1}`, "$top"},
		{older, `{"edits":[{"text":"a"},{"regex":true}]}`, "edits.regex"},
		{older, `{"dry":null,"nobodys":1,"edits":[{"text":{"regex":1}},7]}`, ""},
		{`{"type":"object"}`, `{"dry":true}`, "dry"},
		{`{"additionalProperties":true}`, `{"dry":true}`, ""},
		{`{"properties":{"edits":{"type":"array"}}}`, `{"edits":[{"regex":true}]}`, ""},
	} {
		others := func() []*Definition { return []*Definition{newer} }
		path := definition(c.schema).UnknownArgument(mcp.AsObject(mcp.Raw(c.args)), others)
		check.Equal(t, c.args, strings.Join(path, "."), c.want)
	}
}
