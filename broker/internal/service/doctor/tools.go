package doctor

import (
	"fmt"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
)

// checkToolLists judges the two lists of a credential for everything.
func checkToolLists(tools toolset.Set) (found findings) {
	full, compact := tools.List(toolset.Endpoint{}), tools.List(toolset.Endpoint{Compact: true})
	if len(full.Omitted) > 0 {
		found = append(found, toolCheck.Warned(`Keep a tool in the list with "nexusd tool feature NAME", make room `+
			`with "nexusd tool hide NAME", or raise --max-listed-tools. "nexusd tool list" marks those left out.`,
			"The list on /mcp has no room for these, which a client must find with %s: %s.",
			toolset.SearchTool, toolset.Summarize(full.Omitted)))
	}
	if len(compact.Omitted) > 0 {
		found = append(found, toolCheck.Warned(`Make room with "nexusd tool unfeature NAME", or give a tool a `+
			`shorter text with "nexusd tool describe NAME TEXT". "nexusd tool list" has their sizes.`,
			"The compact list has no room for these featured tools: %s.", toolset.Summarize(compact.Omitted)))
	}
	if len(found) > 0 {
		return found
	}
	return findings{toolCheck.Passed("No tool is left out. The full list on /mcp takes %s, and the compact one %s.",
		humanize.IBytes(uint64(len(full.Tools))), humanize.IBytes(uint64(len(compact.Tools))))}
}

// checkToolChanges warns only of changes that keep something from clients.
func checkToolChanges(changes []fleet.ToolChange) (found findings) {
	const fix = `Read each change with "nexusd tool changes", and run "nexusd tool accept NAME".`
	var withheld, loosened, others []string
	for _, change := range changes {
		switch {
		case change.Withheld:
			withheld = append(withheld, change.Name)
		case change.Loosens:
			loosened = append(loosened, change.Name)
		default:
			others = append(others, change.Name)
		}
	}
	if len(withheld) > 0 {
		found = append(found, toolCheck.Warned(fix, "Changed, and withheld until accepted: %s.", nameTools(withheld)))
	}
	if len(loosened) > 0 {
		found = append(found, toolCheck.Warned(fix,
			"Newly claiming to be read-only or harmless, which does not count until accepted: %s.",
			nameTools(loosened)))
	}
	if len(others) > 0 {
		found = append(found, toolCheck.Passed(
			`Changed, and in use without having been accepted: %s. "nexusd tool changes" shows how.`,
			nameTools(others)))
	}
	return found
}

func nameTools(names []string) string {
	names = slices.Compact(slices.Sorted(slices.Values(names)))
	if more := len(names) - namesInSummary; more > 0 {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:namesInSummary], ", "), more)
	}
	return strings.Join(names, ", ")
}
