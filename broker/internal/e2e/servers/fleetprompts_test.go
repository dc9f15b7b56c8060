package servers

import (
	"fmt"
	"strings"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// getPrompt takes the arguments as names and values in turn.
func getPrompt(c testbed.Client, name string, arguments ...string) string {
	byName := map[string]string{}
	for i := 0; i < len(arguments); i += 2 {
		byName[arguments[i]] = arguments[i+1]
	}
	return request(c, "prompts/get", map[string]any{"name": name, "arguments": byName})
}

// promptSignatures returns each prompt as NAME(ARGUMENTS), with ? after an optional argument.
func promptSignatures(t *testing.T, session *sdk.ClientSession) string {
	var signatures []string
	for prompt, err := range session.Prompts(t.Context(), nil) {
		must.Do(err)
		var arguments []string
		for _, argument := range prompt.Arguments {
			arguments = append(arguments, argument.Name+map[bool]string{false: "?"}[argument.Required])
		}
		signatures = append(signatures, fmt.Sprintf("%s(%s)", prompt.Name, strings.Join(arguments, ",")))
	}
	return strings.Join(signatures, " ")
}

func TestOneProgramsPromptIsListedOnceAndNeedsItsNode(t *testing.T) {
	f := newLibraries(t)
	f.servers["b"].addPrompt("review", "topic", "depth")
	f.servers["b"].addPrompt("inspect", "node_id")
	for _, era := range bothEras {
		session := f.SDKSession(era, nil)
		check.Equal(t, "prompts", promptSignatures(t, session),
			"library.inspect(prompt_node_id) library.review(node_id,topic,depth?)")
		complete := func(argument, value string, context map[string]string) string {
			return fmt.Sprint(must.Get(session.Complete(t.Context(), &sdk.CompleteParams{
				Ref:      &sdk.CompleteReference{Type: "ref/prompt", Name: "library.review"},
				Argument: sdk.CompleteParamsArgument{Name: argument, Value: value},
				Context:  &sdk.CompleteContext{Arguments: context},
			})).Completion.Values)
		}
		check.Equal(t, "nodes", complete("node_id", "", nil)+complete("node_id", "B", nil), "[a b][b]")
		check.Equal(t, "before the node is known", complete("topic", "", nil), "[]")
		for node := range f.nodes {
			arguments := map[string]string{"node_id": node, "topic": "x"}
			check.Equal(t, "completed", complete("topic", "", arguments), "["+node+" review topic]")
			messages := must.Get(session.GetPrompt(t.Context(),
				&sdk.GetPromptParams{Name: "library.review", Arguments: arguments})).Messages
			check.Equal(t, "text", messages[0].Content.(*sdk.TextContent).Text, node+" review map[topic:x]")
			check.Equal(t, "link", readText(t, session, messages[1].Content.(*sdk.ResourceLink).URI), node+" "+fileURI)
		}
	}
	check.Contains(t, getPrompt(f.Client, "library.review", "topic", "x"), `"code":-32602`, "one of: a, b.")
	check.Contains(t, getPrompt(f.Client, "library.review", "node_id", "a", "depth", "2"), `no argument \"depth\"`)
	check.Contains(t, getPrompt(f.Client, "library.review", "node_id", "a", "depth", ""), "a review")
	check.Contains(t, getPrompt(f.Client, "library.inspect", "prompt_node_id", "7"), "b inspect map[node_id:7]")
	check.Contains(t, getPrompt(f.Client, "library.inspect", "node_id", "a"), "one of: b.")
	for _, name := range []string{"review", "library", "library.", "library.none", ""} {
		check.Contains(t, getPrompt(f.Client, name), `"code":-32602`, "no prompt")
	}
}

func TestNoOtherServerChangesAPromptsName(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	check.Contains(t, request(b.Client, "initialize", nil), `"prompts":{`, `"subscribe":true`, `"completions":{}`)
	session := b.SDKSession(mock.LegacyRevision, nil)
	attach(b, "a", newLibrary(t, "library", "a", mock.LegacyRevision).config)
	check.Equal(t, "alone", promptSignatures(t, session), "library.review(topic)")

	first := newLibrary(t, "archive", "first", mock.ModernRevision).config
	second := newLibrary(t, "archive", "second", mock.ModernRevision).config
	second.Name = "t"
	attach(b, "b", first, second)
	check.Equal(t, "beside another program", promptSignatures(t, session),
		"archive.review(node_id,topic) library.review(topic)")
	check.Contains(t, getPrompt(b.Client, "library.review"), "a review")
	check.Contains(t, getPrompt(b.Client, "archive.review", "node_id", "b"), "one of: b/s, b/t.")
	check.Contains(t, getPrompt(b.Client, "archive.review", "node_id", "b/t"), "second review")

	b.ChangeNode("a", fleet.Change{Enabled: new(false)})
	check.Equal(t, "without the first", promptSignatures(t, session), "archive.review(node_id,topic)")
	check.Contains(t, getPrompt(b.Client, "library.review", "node_id", "b/s"), "no prompt")
}

func TestListingOnTheFleetsEndpointServesNoCredential(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewFullNode(mock.StdioServer("s", "full-legacy"))
	for _, name := range []string{"one", "two"} {
		c := b.NamedToken(name)
		c.Listen(`{"promptsListChanged":true}`).Await(t, "acknowledged")
		check.Contains(t, request(c, "prompts/list", nil), "full.greet")
		check.Contains(t, request(c, "resources/list", nil), mock.NoteURI)
		check.Contains(t, request(c, "resources/templates/list", nil), "page://{n}")
	}
	// A server that had served those would have its log messages dropped.
	at := b.AtServer("n", "s")
	check.Contains(t, at.PostMCP(testbed.ToolCall("1", "chatter", "{}"), at.Initialize("{}")...).Body, "said at error")
}
