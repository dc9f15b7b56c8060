//go:build linux

package main

import (
	"fmt"
	"maps"
	"os"
	"runtime/debug"
	"slices"
	"strings"

	"github.com/aymanbagabas/go-udiff"

	"github.com/nexusd/nexusd/scripts/internal/peers/servers"
)

const (
	docPath    = "docs/internals/peers.md"
	tableStart = "<!-- The output of scripts/peers starts here. -->\n\n"
	tableEnd   = "\n<!-- The output of scripts/peers ends here. -->"
)

// table returns the results as Markdown.
func (t *trial) table(pins servers.Pins) string {
	var out strings.Builder
	fmt.Fprintf(&out, "The clients are %s (TypeScript), %s (Python) and `go-sdk` %s (Go).\n\n",
		pins.Describe("js", "@modelcontextprotocol/client"), pins.Describe("current", "mcp"), goSDKVersion())
	out.WriteString("| Server | Package | Transport | Tools | Requests | TypeScript | Python | Go |\n")
	out.WriteString("|---|---|---|--:|--:|---|---|---|\n")
	for _, s := range t.servers {
		fmt.Fprintf(&out, "| %s | %s | %s | %d | %d |", s.Name, s.Package, s.Transport,
			len(toolsByName(t.reference[s.Name].Answers[0])), len(t.requests[s.Name]))
		for _, v := range t.verdicts[s.Name] {
			fmt.Fprintf(&out, " %s |", v)
		}
		out.WriteString("\n")
	}
	out.WriteString("\n| Note | Expected difference |\n|--:|---|\n")
	for i, e := range exceptions {
		fmt.Fprintf(&out, "| %d | %s |\n", i+1, e.reason)
	}
	return out.String()
}

func (v *verdict) String() string {
	if len(v.problems) > 0 {
		return "**differs**"
	}
	text := "same"
	if v.unusable {
		text = "tunnel only"
	}
	var notes []string
	for _, i := range slices.Sorted(maps.Keys(v.excepted)) {
		notes = append(notes, fmt.Sprint(i+1))
	}
	if len(notes) > 0 {
		text += " (" + strings.Join(notes, ", ") + ")"
	}
	return text
}

func goSDKVersion() string {
	if build, ok := debug.ReadBuildInfo(); ok {
		for _, module := range build.Deps {
			if module.Path == "github.com/modelcontextprotocol/go-sdk" {
				return strings.TrimPrefix(module.Version, "v")
			}
		}
	}
	return "unknown"
}

// checkDoc fails if the page has another table, unless it may update the page.
func checkDoc(path, table string, update bool) error {
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	before, rest, _ := strings.Cut(string(text), tableStart)
	documented, after, found := strings.Cut(rest, tableEnd)
	switch {
	case !found:
		return fmt.Errorf("%s lacks the comments that mark its table", path)
	case documented == table:
		return nil
	case update:
		return os.WriteFile(path, []byte(before+tableStart+table+tableEnd+after), 0o600)
	}
	return fmt.Errorf("%s is out of date; if this change is right, run scripts/peers --update\n%s", path,
		udiff.Unified("documented", "found", documented, table))
}
