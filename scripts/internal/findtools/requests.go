//go:build linux

package main

import (
	_ "embed" // for the sets
	"strings"
)

var (
	//go:embed tuning.txt
	tuningSet string
	//go:embed direct.txt
	directSet string
	//go:embed indirect.txt
	indirectSet string
	//go:embed blind.txt
	blindSet string
)

type set struct {
	name, text string
	// least is the percentage of its requests whose tool must be in the shortlist. A set that has one is not for
	// tuning, so its misses are never shown.
	least float64
}

func ownSets() []set {
	return []set{
		{"tuning", tuningSet, 0}, {"untuned, blind", blindSet, 95}, {"untuned, direct", directSet, 95},
		{"untuned, indirect", indirectSet, 92},
	}
}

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
