package corpus

import (
	"fmt"
	"math/rand/v2"
	"strings"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/internal/mcp"
)

// Every made-up tool has some of these few words, so that a request matches much of a list: the costly case.
var (
	verbs = strings.Fields("get list create update delete search read write send run")
	nouns = strings.Fields("file folder issue message page table event user branch image order note")
)

// Tool makes up a definition of about 900 bytes. It is the same for the same number.
func Tool(number int) agentlink.Tool {
	random := rand.New(rand.NewPCG(3, uint64(number)))
	zipf := rand.NewZipf(random, 1.1, 2.7, vocabulary)
	text := func(size int) string {
		words := nouns[random.IntN(len(nouns))]
		for len(words) < size {
			words += " " + wordOf(zipf.Uint64(), random)
		}
		return words[:size] + "."
	}
	properties := map[string]any{}
	for _, name := range []string{"id", "text", "limit", "format"} {
		properties[name] = map[string]string{"type": "string", "description": text(80)}
	}
	verb, noun := verbs[random.IntN(len(verbs))], nouns[random.IntN(len(nouns))]
	return agentlink.Tool{
		Name:        fmt.Sprintf("%s_%s_%04d", verb, noun, number),
		Description: fmt.Sprintf("%s a %s of the %s %s", verb, noun, text(40), text(250)),
		InputSchema: mcp.Encode(map[string]any{"type": "object", "properties": properties}),
	}
}

// ToolRequests are everyday requests for such tools.
func ToolRequests() []string {
	return []string{
		"show me the files in my downloads folder",
		"open a new ticket about the broken login page",
		"send the team a message that the meeting has moved",
		"get rid of the old pictures",
		"which customers placed an order last week",
	}
}
