package toolset

import (
	"fmt"
	"strings"

	"github.com/dustin/go-humanize/english"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
)

// Summarize tells the owner what a list leaves out, as in "1 tool of git (git_log); 9 tools of browser (a, b, c, ...)".
func Summarize(omitted []Omitted) string {
	const maxServers, maxTools = 20, 3
	var parts []string
	for _, o := range omitted[:min(len(omitted), maxServers)] {
		names := strings.Join(o.Tools[:min(len(o.Tools), maxTools)], ", ")
		if len(o.Tools) > maxTools {
			names += ", ..."
		}
		parts = append(parts,
			fmt.Sprintf("%s of %s (%s)", english.Plural(len(o.Tools), "tool", ""), catalog.Clip(o.Server, 64), names))
	}
	if more := len(omitted) - maxServers; more > 0 {
		parts = append(parts, "tools of "+english.Plural(more, "more server", ""))
	}
	return strings.Join(parts, "; ")
}
