//go:build linux

package main

import (
	"path/filepath"
	"slices"

	"github.com/nexusd/nexusd/scripts/internal/peers/servers"
)

// page is all that the browser and the fetching servers load.
const page = `<!doctype html><meta charset="utf-8"><link rel="icon" href="data:,"><title>A page</title>
<h1>A page</h1><p>It has one paragraph, with <b>bold</b> text and an é.</p>`

func list(kind string) request { return request{Method: kind + "/list", Params: object{}} }

func read(uri string) request { return request{Method: "resources/read", Params: object{"uri": uri}} }

func call(tool string, arguments object) request {
	return request{Method: "tools/call", Params: object{"name": tool, "arguments": arguments}}
}

func prompt(name string, arguments object) request {
	return request{Method: "prompts/get", Params: object{"name": name, "arguments": arguments}}
}

func failing(r request) request {
	r.fails = true
	return r
}

// requestsByServer returns what each server is asked, starting with its tool list. All copies of a server share
// their data, and one copy serves every client of the tunnel, so each sequence gives the same answers when repeated.
func requestsByServer(layout servers.Layout, site string) map[string][]request {
	file := func(name string) string { return filepath.Join(layout.Files(), name) }
	repository := layout.Repository()
	smallTools := []request{
		call("add", object{"a": 2, "b": 40}),
		call("picture", object{}),
		failing(call("fail", object{})),
		failing(call("add", object{"a": "two", "b": 40})),
	}
	small := slices.Concat(smallTools, []request{
		list("prompts"), prompt("greet", object{"name": "Zoë"}), list("resources"), read("note://first"),
	})
	everything := []request{
		call("echo", object{"message": "Zoë <&> 🙂"}),
		call("get-tiny-image", object{}),
		call("get-annotated-message", object{"messageType": "error", "includeImage": true}),
		call("get-structured-content", object{"location": "Chicago"}),
		call("get-resource-links", object{"count": 2}),
		call("get-resource-reference", object{"resourceType": "Text", "resourceId": 1}),
		call("trigger-sampling-request", object{"prompt": "Say hello."}),
		call("trigger-elicitation-request", object{}),
		failing(call("get-sum", object{"a": "two", "b": 40})),
		list("prompts"), prompt("args-prompt", object{"city": "Oslo"}), failing(prompt("missing", object{})),
		list("resources"), list("resources/templates"), read("demo://resource/static/document/features.md"),
	}
	all := map[string][]request{
		"filesystem": {
			call("read_text_file", object{"path": file("hello.txt")}),
			call("write_file", object{"path": file("draft.txt"), "content": "one\ntwo\n"}),
			call("edit_file", object{"path": file("draft.txt"), "edits": []object{{"oldText": "two", "newText": "2"}}}),
			call("read_text_file", object{"path": file("draft.txt")}),
			call("read_text_file", object{"path": file("large.txt")}),
			call("read_media_file", object{"path": file("picture.png")}),
			call("list_directory", object{"path": layout.Files()}),
			failing(call("read_text_file", object{"path": file("missing.txt")})),
		},
		"memory": {
			call("create_entities", object{"entities": []object{
				{"name": "Oslo", "entityType": "city", "observations": []string{"Is cold"}},
			}}),
			call("search_nodes", object{"query": "cold"}),
			list("resources"), read("memory://knowledge-graph"),
			call("delete_entities", object{"entityNames": []string{"Oslo"}}),
			call("read_graph", object{}),
			failing(call("add_observations", object{"observations": []object{
				{"entityName": "Oslo", "contents": []string{"Is gone"}},
			}})),
		},
		"playwright": {
			call("browser_navigate", object{"url": site + "/page"}),
			call("browser_snapshot", object{}),
			call("browser_evaluate", object{"function": "() => document.title"}),
			call("browser_take_screenshot", object{}),
			failing(call("browser_evaluate", object{"function": "() => { throw 'out of paper' }"})),
			call("browser_close", object{}),
		},
		"git": {
			call("git_status", object{"repo_path": repository}),
			call("git_log", object{"repo_path": repository}),
			call("git_show", object{"repo_path": repository, "revision": "HEAD"}),
			failing(call("git_show", object{"repo_path": repository, "revision": "missing"})),
		},
		"time": {
			call("get_current_time", object{"timezone": "Asia/Tokyo"}),
			call("convert_time", object{"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}),
			failing(call("get_current_time", object{"timezone": "Nowhere/Land"})),
		},
		"fetch": {
			call("fetch", object{"url": site + "/page"}),
			call("fetch", object{"url": site + "/page", "raw": true, "max_length": 60}),
			failing(call("fetch", object{"url": site + "/missing"})),
			list("prompts"), prompt("fetch", object{"url": site + "/page"}),
		},
		"sqlite": {
			call("create_table", object{"query": "CREATE TABLE cities (name TEXT)"}),
			call("write_query", object{"query": "INSERT INTO cities VALUES ('Tromsø')"}),
			call("read_query", object{"query": "SELECT * FROM cities"}),
			call("write_query", object{"query": "DROP TABLE cities"}),
			call("read_query", object{"query": "SELECT * FROM cities"}), // it reports the error as plain text
			list("prompts"), prompt("mcp-demo", object{"topic": "cities"}), failing(prompt("missing", object{})),
			list("resources"), read("memo://insights"),
		},
		"markitdown": {
			call("convert_to_markdown", object{"uri": "file://" + file("table.csv")}),
			call("convert_to_markdown", object{"uri": site + "/page"}),
			failing(call("convert_to_markdown", object{"uri": "file://" + file("missing.txt")})),
		},
		"everything": everything, "sse": everything, "sse-bare": everything,
		"python-old": small, "python-old-http": small, "python": small, "python-http": small,
		"fastmcp": small, "rust": smallTools,
		"typescript": slices.Concat(small, []request{call("contact", object{})}),
	}
	for name, requests := range all {
		all[name] = slices.Concat([]request{list("tools")}, requests)
	}
	return all
}
