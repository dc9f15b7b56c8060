package chat

import (
	"context"
	"regexp"
	"slices"
	"strings"
)

const maxNeeds = 8

// Marker is the line by which an agent asks for a key that it lacks.
func Marker(name string) string { return "[[need-key: " + name + "]]" }

// Models like to dress such a line as code, as bold or as an item.
var markerLine = regexp.MustCompile("(?im)^[ \t*`-]*\\[\\[need-key:(.+)\\]\\][ \t\r*`.]*$")

// NeedState says whether the agent that asked for a key has it by now.
type NeedState string

// The states of a Need.
const (
	// Missing is a key that the vault lacks.
	Missing NeedState = "missing"
	// Withheld is one that it has, but not for this agent.
	Withheld NeedState = "withheld"
	Granted  NeedState = "granted"
)

// Need is a key that a message asks for.
type Need struct {
	Name string `json:"name"`
	// Agent is the id of the one that asks.
	Agent string    `json:"agent"`
	State NeedState `json:"state"`
}

// SplitMarkers returns the names that a text's markers ask for, and the text without those lines.
func SplitMarkers(text string) (names []string, rest string) {
	rest = markerLine.ReplaceAllStringFunc(text, func(line string) string {
		name := strings.TrimSpace(markerLine.FindStringSubmatch(line)[1])
		switch {
		case slices.ContainsFunc(names, func(known string) bool { return vaultKey(known) == vaultKey(name) }):
		case !isLabel(name) || len(names) == maxNeeds:
			return line
		default:
			names = append(names, name)
		}
		return ""
	})
	return names, rest
}

func needsOf(ctx context.Context, m messageRecord) (needs []Need, err error) {
	names, _ := SplitMarkers(m.Text)
	for _, name := range names {
		need := Need{name, m.From.ID, Missing}
		switch record, found, err := loadSecret(ctx, name); {
		case err != nil:
			return nil, err
		case record.allows(m.From):
			need.State = Granted
		case found:
			need.State = Withheld
		}
		needs = append(needs, need)
	}
	return needs, nil
}
