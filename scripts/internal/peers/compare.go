//go:build linux

package main

import (
	"fmt"
	"maps"
	"reflect"
	"regexp"
	"slices"

	"github.com/nexusd/nexusd/internal/mcp"
)

// clockTimes matches the forms in which the servers give the present time.
var clockTimes = regexp.MustCompile(`\d{4}-\d\d-\d\dT\d\d[:-]\d\d[:-]\d\d(-\d{3}Z)?|\d+:\d\d:\d\d.[AP]M|` +
	`"day_of_week": "\w+"`)

// readsClock lists the tools whose answers have the present time.
var readsClock = []string{
	"get_current_time", "convert_time", "get-resource-reference", "browser_navigate", "browser_take_screenshot",
}

// normalize returns an answer without what depends on the client's revision or on the clock.
// It keys a list of tools by name, because the broker sorts it.
func normalize(r request, answer object) any {
	result, ok := answer["result"].(object)
	if !ok {
		return answer
	}
	result = without(result, "resultType", "ttlMs", "cacheScope")
	if meta, ok := result["_meta"].(object); ok {
		if result["_meta"] = without(meta, "io.modelcontextprotocol/serverInfo"); len(result["_meta"].(object)) == 0 {
			delete(result, "_meta")
		}
	}
	if r.Method == "tools/list" {
		tools := toolsByName(answer)
		for name, tool := range tools {
			fields, _ := tool.(object)
			tools[name] = without(fields, "execution") // whether it can be a task, which checkTasks covers
		}
		result["tools"] = tools
	}
	if name, _ := r.Params["name"].(string); slices.Contains(readsClock, name) {
		return object{"result": rewrite(result, maskTimes)}
	}
	return object{"result": result}
}

func without(value object, keys ...string) object {
	value = maps.Clone(value)
	for _, key := range keys {
		delete(value, key)
	}
	return value
}

// rewrite returns a copy of a JSON value with each scalar changed. It leaves out a field that becomes absent.
func rewrite(value any, change func(scalar any) any) any {
	switch value := value.(type) {
	case []any:
		items := make([]any, len(value))
		for i, item := range value {
			items[i] = rewrite(item, change)
		}
		return items
	case object:
		fields := object{}
		for key, field := range value {
			if changed := rewrite(field, change); changed != (absent{}) {
				fields[key] = changed
			}
		}
		return fields
	}
	return change(value)
}

func maskTimes(scalar any) any {
	if text, ok := scalar.(string); ok {
		return clockTimes.ReplaceAllString(text, "TIME")
	}
	return scalar
}

func dropEmpty(scalar any) any {
	if scalar == false || scalar == "" {
		return absent{}
	}
	return scalar
}

// toolsByName reads an answer to tools/list. A repeated name gets a suffix, so that it still shows as a difference.
func toolsByName(answer object) object {
	result, _ := answer["result"].(object)
	listed, _ := result["tools"].([]any)
	tools := object{}
	for _, tool := range listed {
		fields, _ := tool.(object)
		name := fmt.Sprint(fields["name"])
		for tools[name] != nil {
			name += " (again)"
		}
		tools[name] = tool
	}
	return tools
}

// absent stands for a field that one side lacks, which is not the same as null.
type absent struct{}

// differences describes each place where two JSON values differ, as "PATH: DIRECT became TUNNEL".
func differences(path string, direct, tunnel any) (found []string) {
	if reflect.DeepEqual(direct, tunnel) {
		return nil
	}
	switch direct := direct.(type) {
	case object:
		if tunnel, ok := tunnel.(object); ok {
			both := maps.Clone(direct)
			maps.Copy(both, tunnel)
			for _, key := range slices.Sorted(maps.Keys(both)) {
				found = append(found, differences(path+"/"+key, field(direct, key), field(tunnel, key))...)
			}
			return found
		}
	case []any:
		if tunnel, ok := tunnel.([]any); ok && len(tunnel) == len(direct) {
			for i := range direct {
				found = append(found, differences(fmt.Sprint(path, "/", i), direct[i], tunnel[i])...)
			}
			return found
		}
	}
	return []string{fmt.Sprintf("%s: %s became %s", path, show(direct), show(tunnel))}
}

func field(value object, key string) any {
	if found, ok := value[key]; ok {
		return found
	}
	return absent{}
}

func show(value any) string {
	if value == (absent{}) {
		return "nothing"
	}
	return fmt.Sprintf("%.600s", mcp.Encode(value))
}

// compare describes the differences between two sequences of answers to the same requests. If they come from two
// SDKs, it ignores fields that are false or "", which the Go SDK cannot tell from absent ones.
func compare(requests []request, direct, tunnel []object, twoSDKs bool) (found []string) {
	for i, r := range requests {
		want, got := normalize(r, direct[i]), normalize(r, tunnel[i])
		if twoSDKs {
			want, got = rewrite(want, dropEmpty), rewrite(got, dropEmpty)
		}
		found = append(found, differences(r.String()+" ", want, got)...)
	}
	return found
}
