package live

import (
	"cmp"
	"net/http"

	"github.com/nexusd/nexusd/plugins/live/internal/chat"
	"github.com/nexusd/nexusd/sdk"
)

// The places of the owner's routes.
const (
	AgentsPath   = "/v1/agents"
	VaultPath    = "/v1/vault"
	ThreadsPath  = "/v1/chat/threads"
	MessagesPath = "/v1/chat/messages"
	ChangesPath  = "/v1/chat/changes"
)

func (d doors) addOwnerRoutes(p *sdk.Plugin) {
	handle := func(pattern string, handler http.Handler) { p.Handle(pattern, handler, sdk.Owner) }

	handle("GET "+AgentsPath, route(func(r *http.Request, _ none) (any, error) {
		agents, err := d.chat.Agents(r.Context())
		return map[string]any{"agents": agents}, err
	}))
	handle("POST "+AgentsPath, route(func(r *http.Request, in struct{ Name string }) (any, error) {
		return invite(r.Context(), d.chat.CreateAgent, in.Name)
	}))
	handle("POST "+AgentsPath+"/{agent}/key", route(func(r *http.Request, _ none) (any, error) {
		return invite(r.Context(), d.chat.Rekey, r.PathValue("agent"))
	}))
	handle("DELETE "+AgentsPath+"/{agent}", route(func(r *http.Request, _ none) (any, error) {
		return d.chat.Revoke(r.Context(), r.PathValue("agent"))
	}))

	handle("GET "+VaultPath, route(func(r *http.Request, _ none) (any, error) {
		entries, err := d.chat.Vault(r.Context())
		return map[string]any{"entries": entries}, err
	}))
	handle("PUT "+VaultPath+"/{name...}", route(func(r *http.Request, in VaultChange) (any, error) {
		return d.chat.SetSecret(r.Context(), r.PathValue("name"), in)
	}))
	handle("DELETE "+VaultPath+"/{name...}", route(func(r *http.Request, _ none) (any, error) {
		return d.chat.RemoveSecret(r.Context(), r.PathValue("name"))
	}))

	handle("GET "+ThreadsPath, route(func(r *http.Request, _ none) (any, error) {
		threads, err := d.chat.Threads(r.Context(), chat.Owner())
		return map[string]any{"threads": threads}, err
	}))
	handle("POST "+ThreadsPath, route(d.createGroup))
	handle("GET "+ThreadsPath+"/{thread}", route(func(r *http.Request, _ none) (any, error) {
		return d.chat.Thread(r.Context(), r.PathValue("thread"))
	}))
	handle("DELETE "+ThreadsPath+"/{thread}", route(func(r *http.Request, _ none) (any, error) {
		return d.chat.DeleteThread(r.Context(), r.PathValue("thread"))
	}))
	handle("GET "+ThreadsPath+"/{thread}/messages", route(d.history))
	handle("POST "+ThreadsPath+"/{thread}/read", route(func(r *http.Request, in struct{ Through uint64 }) (any, error) {
		return d.chat.MarkRead(r.Context(), r.PathValue("thread"), in.Through)
	}))
	handle("POST "+MessagesPath, route(func(r *http.Request, in Draft) (any, error) {
		return d.chat.Send(r.Context(), chat.Owner(), in)
	}))
	handle("GET "+ChangesPath, route(d.changes))
}

// NewGroup asks for a group.
type NewGroup struct {
	Name   string   `json:"name"`
	Agents []string `json:"agents"`
}

func (d doors) createGroup(r *http.Request, in NewGroup) (any, error) {
	return d.chat.CreateGroup(r.Context(), in.Name, in.Agents)
}

func (d doors) history(r *http.Request, _ none) (any, error) {
	before, errBefore := numberIn(r, "before")
	after, errAfter := numberIn(r, "after")
	limit, errLimit := numberIn(r, "limit")
	if err := cmp.Or(errBefore, errAfter, errLimit); err != nil {
		return nil, err
	}
	return d.chat.History(r.Context(), chat.Owner(), r.PathValue("thread"),
		chat.Span{Before: orZero(before), After: after, Limit: int(orZero(limit))})
}

func (d doors) changes(r *http.Request, _ none) (any, error) {
	wait, err := waitIn(r)
	if err != nil {
		return nil, err
	}
	version, err := d.chat.AwaitChange(r.Context(), r.URL.Query().Get("version"), wait)
	return map[string]string{"version": version}, err
}
