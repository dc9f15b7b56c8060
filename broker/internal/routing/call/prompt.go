package call

import (
	"slices"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/routing/directory"
	"github.com/nexusd/nexusd/internal/mcp"
)

// promptSearch finds the servers from which the caller can get a prompt of /mcp.
type promptSearch struct {
	name, original string
	// ofProgram are the servers of the prompt's program, which may differ in their prompts.
	ofProgram []directory.Server
}

func (p *Pipeline) searchPrompt(c *state, name string) promptSearch {
	program, original := directory.SplitPromptName(name)
	isOthers := func(server directory.Server) bool { return server.Program != program || original == "" }
	return promptSearch{name, original, slices.DeleteFunc(c.tools.Servers(p.Directory, mcp.ListPrompts), isOthers)}
}

// on returns those that have the prompt, or may have it, among the servers that a node_id selects.
// definition is that of the last, if it is known.
func (s promptSearch) on(p *Pipeline, c *state, nodeID string) (found []directory.Server, definition mcp.Raw) {
	selected := s.ofProgram
	if nodeID != "" {
		nodeName, serverName, hasServer := strings.Cut(nodeID, "/")
		node := c.tools.Find(nodeName)
		selected = slices.DeleteFunc(slices.Clone(selected), func(server directory.Server) bool {
			return server.Node != node || hasServer && server.Name != serverName
		})
	}
	if len(s.ofProgram) == 1 { // there is no choice to make, and the server knows its own prompts
		return selected, nil
	}
	servers, listings := p.promptLists(c, selected)
	for i, listing := range listings {
		if entry := listing.Find(s.original); entry != nil || !listing.Known {
			found, definition = append(found, servers[i]), entry
		}
	}
	return found, definition
}

// explain says why a node_id does not select exactly one server.
func (s promptSearch) explain(p *Pipeline, c *state, nodeID string, found []directory.Server) error {
	if len(found) > 1 {
		return mcp.Errorf(mcp.CodeInvalidParams, "Several servers have the prompt %.200q. Set %s to one of: %s.",
			s.name, catalog.NodeID, directory.NameChoices(found))
	}
	if nodeID != "" {
		found, _ = s.on(p, c, "")
	}
	if len(found) == 0 {
		return mcp.Errorf(mcp.CodeInvalidParams, "There is no prompt named %.200q. List the prompts again.", s.name)
	}
	return mcp.Errorf(mcp.CodeInvalidParams, "The prompt %.200q is not on %.200q. Set %s to one of: %s.",
		s.name, nodeID, catalog.NodeID, directory.NameChoices(found))
}

// splitArguments separates node_id from the prompt's own arguments, and gives those the names that its server knows.
func splitArguments(listed mcp.Object) (nodeID string, own mcp.Object) {
	given := listed.Take(catalog.NodeID)
	if nodeID = mcp.Unquote(given); !mcp.Absent(given) && mcp.Kind(given) != '"' {
		nodeID = string(given)
	}
	for i := range listed {
		listed[i].Name = directory.OriginalArgument(listed[i].Name)
	}
	return nodeID, listed
}

func (p *Pipeline) resolvePrompt(c *state, params mcp.Object) target {
	if params.Object("arguments") == nil && !mcp.Absent(params.Get("arguments")) {
		return refuse(mcp.Errorf(mcp.CodeInvalidParams, "The arguments must be a JSON object."))
	}
	search := p.searchPrompt(c, params.Text("name"))
	nodeID, arguments := splitArguments(params.Object("arguments"))
	found, definition := search.on(p, c, nodeID)
	if len(found) != 1 {
		return refuse(search.explain(p, c, nodeID, found))
	}
	if name := unknownArgument(definition, arguments); name != "" {
		return refuse(mcp.Errorf(mcp.CodeInvalidParams, "On %s, the prompt %.200q has no argument %.100q.",
			found[0], search.name, directory.ListedArgument(name)))
	}
	return c.route(found[0],
		mcp.Member{Name: "name", Value: mcp.Quote(search.original)},
		mcp.Member{Name: "arguments", Value: arguments.JSON()})
}

// unknownArgument finds one that another version of the prompt may have, and that this one would silently ignore.
// Clients send the fields that the user left empty too.
func unknownArgument(definition mcp.Raw, arguments mcp.Object) string {
	known := map[string]bool{}
	for _, argument := range mcp.AsObject(definition).Array("arguments") {
		known[mcp.AsObject(argument).Text("name")] = true
	}
	for _, argument := range arguments {
		if definition != nil && !known[argument.Name] && string(argument.Value) != `""` {
			return argument.Name
		}
	}
	return ""
}

// resolvePromptCompletion completes node_id itself. For another argument it has no values until the node is known.
func (p *Pipeline) resolvePromptCompletion(c *state, params mcp.Object) target {
	ref, argument, context := params.Object("ref"), params.Object("argument"), params.Object("context")
	search := p.searchPrompt(c, ref.Text("name"))
	nodeID, others := splitArguments(context.Object("arguments"))
	completesNode := argument.Text("name") == catalog.NodeID
	if completesNode {
		nodeID = ""
	}
	found, _ := search.on(p, c, nodeID)
	switch {
	case len(found) == 0:
		return refuse(search.explain(p, c, nodeID, found))
	case completesNode:
		typed := strings.ToLower(argument.Text("value"))
		return completion(slices.DeleteFunc(directory.Choices(found), func(choice string) bool {
			return !strings.HasPrefix(strings.ToLower(choice), typed)
		}))
	case len(found) > 1 || !found[0].Completions:
		return completion(nil)
	}
	ref.Set("name", mcp.Quote(search.original))
	argument.Set("name", mcp.Quote(directory.OriginalArgument(argument.Text("name"))))
	context.Set("arguments", others.JSON())
	return c.route(found[0], mcp.Member{Name: "ref", Value: ref.JSON()},
		mcp.Member{Name: "argument", Value: argument.JSON()}, mcp.Member{Name: "context", Value: context.JSON()})
}
