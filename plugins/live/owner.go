package live

import (
	"cmp"
	"context"
	"net/http"

	"github.com/nexusd/nexusd/plugins/live/internal/chat"
	"github.com/nexusd/nexusd/sdk"
)

// The paths of the routes by which a user manages their own chat.
const (
	AgentsPath   = "/v1/agents"
	VaultPath    = "/v1/vault"
	ThreadsPath  = "/v1/chat/threads"
	MessagesPath = "/v1/chat/messages"
	ChangesPath  = "/v1/chat/changes"
	PeoplePath   = "/v1/chat/people"
)

// The bodies of those routes. They are aliases, because OpenAPI would give a named type a schema of its own.
type (
	agentList = struct {
		Agents []Agent `json:"agents"`
	}
	newAgent = struct {
		Name string `json:"name"`
	}
	vaultList = struct {
		Entries []VaultEntry `json:"entries"`
	}
	threadList = struct {
		Threads []Thread `json:"threads"`
	}
	readMark = struct {
		Through uint64 `json:"through"`
	}
	chatVersion = struct {
		Version string `json:"version"`
	}
)

// operation adds one of those routes, which its handler's types describe.
func operation[In, Out any](p *sdk.Plugin, op sdk.Operation, handler func(*http.Request, In) (Out, error)) {
	op.Members = true
	sdk.AddOperation[In, Out](p, op, route(func(r *http.Request, in In) (any, error) { return handler(r, in) }))
}

// byPathValue is a handler whose only input is one wildcard of its pattern.
func byPathValue[Out any](
	name string, handler func(context.Context, string) (Out, error),
) func(*http.Request, none) (Out, error) {
	return func(r *http.Request, _ none) (Out, error) { return handler(r.Context(), r.PathValue(name)) }
}

func (h handlers) addOwnerRoutes(p *sdk.Plugin) {
	operation(p, sdk.Operation{Pattern: "GET " + AgentsPath, ID: "listAgents", Summary: "List the agents"},
		func(r *http.Request, _ none) (agentList, error) {
			agents, err := h.chat.Agents(r.Context())
			return agentList{agents}, err
		})
	operation(p, sdk.Operation{
		Pattern: "POST " + AgentsPath, ID: "createAgent", Summary: "Make an agent, whose key is shown only now",
		Required: []string{"name"},
	}, func(r *http.Request, in newAgent) (Invitation, error) {
		return enroller(h.chat.CreateAgent).invite(r.Context(), in.Name)
	})
	operation(p, sdk.Operation{
		Pattern: "POST " + AgentsPath + "/{agent}/key", ID: "rekeyAgent", Summary: "Replace an agent's key",
	}, byPathValue("agent", enroller(h.chat.Rekey).invite))
	operation(p, sdk.Operation{
		Pattern: "DELETE " + AgentsPath + "/{agent}", ID: "revokeAgent", Summary: "End an agent, by name or id",
	}, byPathValue("agent", h.chat.Revoke))

	operation(p, sdk.Operation{
		Pattern: "GET " + VaultPath, ID: "listVault", Summary: "List the vault's entries, without their values",
	}, func(r *http.Request, _ none) (vaultList, error) {
		entries, err := h.chat.Vault(r.Context())
		return vaultList{entries}, err
	})
	operation(p, sdk.Operation{
		Pattern: "PUT " + VaultPath + "/{name...}", ID: "setVaultEntry",
		Summary: "Set an entry's value, or who may use it",
	}, func(r *http.Request, in VaultChange) (VaultEntry, error) {
		return h.chat.SetSecret(r.Context(), r.PathValue("name"), in)
	})
	operation(p, sdk.Operation{
		Pattern: "DELETE " + VaultPath + "/{name...}", ID: "removeVaultEntry", Summary: "Delete an entry",
	}, byPathValue("name", h.chat.RemoveSecret))

	h.addChatRoutes(p)
	h.addPeopleRoutes(p)
}

func (h handlers) addChatRoutes(p *sdk.Plugin) {
	operation(p, sdk.Operation{Pattern: "GET " + ThreadsPath, ID: "listThreads", Summary: "List the threads"},
		func(r *http.Request, _ none) (threadList, error) {
			threads, err := h.chat.Threads(r.Context(), chat.Owner())
			return threadList{threads}, err
		})
	operation(p, sdk.Operation{
		Pattern: "POST " + ThreadsPath, ID: "createGroup", Summary: "Make a group",
		Required: []string{"name", "agents"},
	}, func(r *http.Request, in NewGroup) (Thread, error) {
		return h.chat.CreateGroup(r.Context(), in.Name, in.Agents)
	})
	operation(p, sdk.Operation{Pattern: "GET " + ThreadsPath + "/{thread}", ID: "getThread", Summary: "Show a thread"},
		byPathValue("thread", h.chat.Thread))
	operation(p, sdk.Operation{
		Pattern: "DELETE " + ThreadsPath + "/{thread}", ID: "deleteThread", Summary: "Delete a thread",
	}, byPathValue("thread", h.chat.DeleteThread))
	operation(p, sdk.Operation{
		Pattern: "GET " + ThreadsPath + "/{thread}/messages", ID: "listMessages",
		Summary: "Read a page of messages, oldest first",
		Params: []sdk.Param{
			{Name: "before", Type: "integer"}, {Name: "after", Type: "integer"},
			{Name: "limit", Type: "integer", Description: "Up to 200; the default is 50."},
		},
	}, h.history)
	operation(p, sdk.Operation{
		Pattern: "POST " + ThreadsPath + "/{thread}/read", ID: "markRead",
		Summary: "Mark a thread as read, through a message's id",
	}, func(r *http.Request, in readMark) (Thread, error) {
		return h.chat.MarkRead(r.Context(), r.PathValue("thread"), in.Through)
	})
	operation(p, sdk.Operation{
		Pattern: "POST " + MessagesPath, ID: "sendMessage", Summary: "Send a message as yourself",
		Required: []string{"text"},
	}, func(r *http.Request, in Draft) (Receipt, error) { return h.chat.Send(r.Context(), chat.Owner(), in) })
	operation(p, sdk.Operation{
		Pattern: "GET " + ChangesPath, ID: "awaitChatChange", Summary: "Wait for anything to change",
		Params: []sdk.Param{
			{Name: "version", Description: "That of an earlier answer."},
			{Name: "wait", Type: "number", Description: "Seconds."},
		},
	}, h.changes)
}

// NewGroup asks for a group.
type NewGroup struct {
	Name   string   `json:"name"`
	Agents []string `json:"agents"`
}

func (h handlers) history(r *http.Request, _ none) (Page, error) {
	before, errBefore := queryNumber(r, "before")
	after, errAfter := queryNumber(r, "after")
	limit, errLimit := queryNumber(r, "limit")
	if err := cmp.Or(errBefore, errAfter, errLimit); err != nil {
		return Page{}, err
	}
	return h.chat.History(r.Context(), chat.Owner(), r.PathValue("thread"),
		chat.Span{Before: orZero(before), After: after, Limit: int(orZero(limit))})
}

func (h handlers) changes(r *http.Request, _ none) (chatVersion, error) {
	wait, err := queryWait(r)
	if err != nil {
		return chatVersion{}, err
	}
	version, err := h.chat.AwaitChange(r.Context(), r.URL.Query().Get("version"), wait)
	return chatVersion{version}, err
}
