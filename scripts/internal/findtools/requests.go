//go:build linux

package main

import (
	_ "embed" // for the sets
	"strings"
)

var (
	//go:embed tuning.txt
	tuningSet string
	//go:embed untuned.txt
	untunedSet string
)

// request is something that a person might ask for, and the listed names of the tools that are right for it.
type request struct {
	text  string
	tools []string
}

func parseSet(text string) (requests []request) {
	var tools []string
	for line := range strings.Lines(text) {
		switch line = strings.TrimSpace(line); {
		case strings.HasPrefix(line, "["):
			tools = strings.Fields(strings.Trim(line, "[]"))
		case line != "" && !strings.HasPrefix(line, "#"):
			requests = append(requests, request{line, tools})
		}
	}
	return requests
}
