package toolsearch

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/nexusd/nexusd/internal/mcp"
)

func tool(server, name, description string, arguments ...string) Document {
	properties := map[string]any{}
	for _, argument := range arguments {
		properties[argument] = map[string]string{"type": "string"}
	}
	return define(server, name, map[string]any{
		"name": name, "description": description, "inputSchema": map[string]any{"properties": properties},
	})
}

func define(server, name string, definition map[string]any) Document {
	return Document{Name: name, Servers: []string{server}, Definition: mcp.AsObject(mcp.Encode(definition))}
}

// household has servers of other kinds than those that the ranking was tuned on.
func household() []Document {
	return []Document{
		tool("forge", "create_issue", "Create a new issue in a repository.", "title", "body"),
		tool("forge", "list_issues", "List the issues of a repository.", "state"),
		tool("forge", "merge_pull_request", "Merge a pull request.", "number"),
		tool("chat", "postMessage", "Post a message to a channel.", "channel", "text"),
		tool("chat", "addReaction", "Add a reaction to a message.", "timestamp"),
		tool("agenda", "create-event", "Create a calendar event.", "start", "attendees"),
		tool("agenda", "delete-event", "Delete a calendar event.", "id"),
		tool("house", "set_light", "Set the brightness of a light.", "room"),
		tool("house", "set_climate", "Set the target temperature.", "room"),
		tool("house", "toggle_device", "Enable or disable a device.", "id"),
		tool("post", "send_email", "Send an email.", "recipient", "subject"),
		tool("net", "http_get", "Fetch a URL.", "url"),
		tool("disk", "load_picture", "Return an image file.", "path"),
		tool("clock", "zone_offset", "Return the offset of a timezone."),
		tool("tianqi", "yubao", "查询城市的天气预报"),
		tool("ditu", "luxian", "查询气象站和天桥的路线"),
		define("shop", "manage", map[string]any{
			"annotations": map[string]string{"title": "Storefront"},
			"inputSchema": mcp.Raw(`{"properties":{"action":{"enum":["restock"]},"lines":{"items":{"anyOf":[
				{"properties":{"sku":{"description":"A barcode"}}}]}}}}`),
		}),
	}
}

func names(documents []Document, positions []int) (found []string) {
	for _, at := range positions {
		found = append(found, documents[at].Name)
	}
	return found
}

func TestTheRightToolIsFirst(t *testing.T) {
	documents := household()
	ix := NewIndex(documents)
	for _, c := range []struct{ why, query, want string }{
		{"a stem", "merging", "merge_pull_request"},
		{"a part of a camel-case name", "reaction", "addReaction"},
		{"a name without separators", "sendemail", "send_email"},
		{"a name among other words", "use list_issues to create a summary", "list_issues"},
		{"a server", "tianqi", "yubao"},
		{"an argument", "attendees", "create-event"},
		{"a title in the annotations", "storefront", "manage"},
		{"an allowed value", "restock", "manage"},
		{"a nested argument", "sku", "manage"},
		{"its description", "barcode", "manage"},
		{"a beginning", "brig", "set_light"},
		{"a missing letter", "temperatre", "set_climate"},
		{"words run together", "lightbrightness", "set_light"},
		{"swapped letters", "reactoin", "addReaction"},
		{"full-width letters", "ＥＭＡＩＬ", "send_email"},
		{"neighbouring characters", "天气", "yubao"},
		{"Chinese for an English definition", "发送邮件", "send_email"},
		{"synonyms", "make a new ticket", "create_issue"},
		{"suggestions", "dim the lamp", "set_light"},
		{"a phrase", "get rid of the meeting", "delete-event"},
		{"a verb apart from its particle", "turn the old radiator off", "toggle_device"},
		{"a URL", "https://example.org/issues", "http_get"},
		{"a file name", "holiday.jpg", "load_picture"},
		{"a time zone", "America/Lima", "zone_offset"},
		{"an email address", "ada@example.org", "send_email"},
		{"a channel", "tell #general", "postMessage"},
		{"a quotation", `email "delete the calendar event"`, "send_email"},
	} {
		if best, _ := ix.Search(c.query, nil, 3); len(best) == 0 || documents[best[0]].Name != c.want {
			t.Errorf("%s: %q found %v, want %s first", c.why, c.query, names(documents, best), c.want)
		}
	}
}

func TestAnExactNameIsFirst(t *testing.T) {
	renamed := tool("b", "read_file", "Nothing.")
	renamed.Name = "b_cat"
	documents := []Document{
		tool("a", "read_file_again", "Read a file. Read file, read file.", "read_file"),
		renamed,
		tool("a", "readFile", ""),
		tool("a", "read_file", ""),
		tool("a", "the", ""),
		tool("a", "--", ""),
	}
	ix := NewIndex(documents)
	for query, want := range map[string][]int{
		"read_file": {3, 1, 2, 0}, " readFile ": {2, 1, 3, 0}, "Read file": {1, 2, 3, 0}, "the": {4}, "--": {5},
		"": nil, "?": nil, "of a": nil, "zzzzzz": nil,
	} {
		if best, total := ix.Search(query, nil, 10); !slices.Equal(best, want) || total != len(want) {
			t.Errorf("%q found %v of %d, want %v", query, best, total, want)
		}
	}
}

func TestAQuestionPrefersAToolThatOnlyReads(t *testing.T) {
	ix := NewIndex([]Document{
		tool("a", "x", "Parcels."),
		define("a", "y", map[string]any{
			"description": "Parcels.", "annotations": map[string]bool{"readOnlyHint": true},
		}),
		tool("a", "list", "Shows letters."),
	})
	for query, want := range map[string][]int{"which parcels": {1, 0}, "parcels": {0, 1}} {
		if best, _ := ix.Search(query, nil, 10); !slices.Equal(best, want) {
			t.Errorf("%q found %v, want %v", query, best, want)
		}
	}
}

// generated returns tools of about 1 KB, whose words are the thesaurus's, some far more often than others.
func generated(count int) (documents []Document, phrase func(words int) string) {
	random := rand.New(rand.NewPCG(1, 2))
	vocabulary := strings.Fields(thesaurusText)
	phrase = func(words int) string {
		chosen := make([]string, words)
		for i := range chosen {
			chosen[i] = vocabulary[random.IntN(1+random.IntN(len(vocabulary)))]
		}
		return strings.Join(chosen, " ")
	}
	for i := range count {
		properties := map[string]any{}
		for range 4 {
			properties[phrase(1)] = map[string]string{"type": "string", "description": phrase(10)}
		}
		name := fmt.Sprint(strings.ReplaceAll(phrase(2), " ", "_"), i)
		documents = append(documents, define(fmt.Sprint("server", i/20), name, map[string]any{
			"name": name, "description": phrase(10) + ". " + phrase(50),
			"inputSchema": map[string]any{"type": "object", "properties": properties},
		}))
	}
	return documents, phrase
}

func TestLimitAndKeepSelectFromOneOrder(t *testing.T) {
	documents, phrase := generated(150)
	ix := NewIndex(append(documents, documents...))
	var searches sync.WaitGroup
	for limit := range 100 {
		query := phrase(1 + limit%6)
		searches.Go(func() {
			all, total := ix.Search(query, nil, math.MaxInt)
			if len(all) != total {
				t.Errorf("%q found %d of %d", query, len(all), total)
			}
			for at, document := range all {
				if twin := document - len(documents); twin >= 0 && !slices.Contains(all[:at], twin) {
					t.Errorf("%q has %d before its twin", query, document)
				}
			}
			kept := slices.DeleteFunc(all, func(document int) bool { return document%3 == 0 })
			best, total := ix.Search(query, func(document int) bool { return document%3 != 0 }, limit)
			if !slices.Equal(best, kept[:min(limit, len(kept))]) || total != len(kept) {
				t.Errorf("%q found %v of %d, want the first %d of %v", query, best, total, limit, kept)
			}
		})
	}
	searches.Wait()
}

func TestHugeDefinitionsAndQueriesAreCut(t *testing.T) {
	var many []string
	for i := range 20_000 {
		many = append(many, fmt.Sprint("w", i))
	}
	text := strings.Join(many, " ")
	deep := strings.Repeat(`{"items":`, 500) + `{"description":"abyss"}` + strings.Repeat("}", 500)
	ix := NewIndex([]Document{
		tool(text, text, text+". "+text, many...),
		define("a", "deep", map[string]any{"inputSchema": mcp.Raw(deep)}),
		define("a", "odd", map[string]any{"description": 1, "inputSchema": mcp.Raw(`{"properties":[],"anyOf":3}`)}),
		{},
	})
	if len(ix.terms) > int(fieldCount)*maxFieldBytes/2 || ix.terms["abyss"] != nil {
		t.Errorf("the index has %d terms, and the deepest is %v", len(ix.terms), ix.terms["abyss"])
	}
	if q := ix.parse(text); len(q.clauses) == 0 || len(q.clauses)+len(q.hints) > 4*maxQueryWords {
		t.Errorf("the query has %d clauses and %d hints", len(q.clauses), len(q.hints))
	}
}

func TestTheThesaurusIsWellFormed(t *testing.T) {
	for line := range strings.Lines(strings.ReplaceAll(thesaurusText, "\n  ", " ")) {
		if strings.HasPrefix(line, "#") {
			continue
		}
		name, _, isClass := strings.Cut(line, ": ")
		_, to, isSuggestion := strings.Cut(line, " > ")
		if isClass && classNames[name] == 0 || strings.ContainsAny(to, "_=<>") ||
			!isSuggestion && strings.ContainsAny(line, "=<>") {
			t.Errorf("this line has parts that nothing can match: %s", line)
		}
	}
	for _, kind := range valueKinds {
		if loadThesaurus().related[kind.entry] == nil {
			t.Errorf("there is no entry for %s", kind.entry)
		}
	}
}

func FuzzSearch(f *testing.F) {
	f.Add("read \"a.txt\" 天气 \xff", "Reads_a-file. 天气", `{"properties":{"a":{"enum":["b"]}}}`)
	f.Fuzz(func(t *testing.T, query, name, schema string) {
		ix := NewIndex([]Document{household()[0], {Name: name, Definition: mcp.Object{
			{Name: "description", Value: mcp.Quote(query)}, {Name: "inputSchema", Value: mcp.Raw(schema)},
		}}})
		if best, total := ix.Search(query, nil, 5); len(best) != total || total > 2 {
			t.Errorf("found %v of %d", best, total)
		}
		if name != "" && name == strings.TrimSpace(name) && len(name) <= maxQueryBytes {
			if best, _ := ix.Search(name, nil, 1); len(best) == 0 || ix.names[best[0]] != name {
				t.Errorf("its own name found %v", best)
			}
		}
	})
}

func BenchmarkNewIndex(b *testing.B) {
	documents, _ := generated(2000)
	b.ReportAllocs()
	for b.Loop() {
		NewIndex(documents)
	}
}

func BenchmarkSearch(b *testing.B) {
	for _, count := range []int{100, 2000} {
		documents, _ := generated(count)
		ix := NewIndex(documents)
		b.Run(fmt.Sprint(count), func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				ix.Search("show me the biggest files in my downloads folder", nil, 25)
			}
		})
	}
}
