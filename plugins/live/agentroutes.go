package live

import (
	"cmp"
	"io"
	"net/http"

	"github.com/nexusd/nexusd/plugins/live/internal/chat"
	"github.com/nexusd/nexusd/sdk"
)

func (d doors) addAgentRoutes(p *sdk.Plugin) {
	handle := func(pattern string, handler func(*http.Request, chat.Member) (any, error)) {
		p.Handle(pattern, route(func(r *http.Request, _ none) (any, error) {
			agent, err := d.chat.Caller(r.Context())
			if err != nil {
				return nil, err
			}
			return handler(r, agent)
		}), d.chat.KeyHolders)
	}
	handle("GET /api/agents/me", func(r *http.Request, agent chat.Member) (any, error) {
		return d.chat.Agent(r.Context(), agent.Name)
	})
	handle("POST /api/agents/presence", d.register)
	handle("GET /api/agents/events", d.events)
	handle("GET /api/agents/vault", func(r *http.Request, agent chat.Member) (any, error) {
		names, err := d.chat.SecretNames(r.Context(), agent)
		return map[string]any{"names": names}, err
	})
	p.Handle("GET /api/agents/vault/pull/{name...}", http.HandlerFunc(d.pull), d.chat.KeyHolders)
}

func (d doors) register(r *http.Request, agent chat.Member) (any, error) {
	cursor, err := numberIn(r, "cursor")
	if err != nil {
		return nil, err
	}
	return d.chat.Register(r.Context(), agent, orZero(cursor))
}

func (d doors) events(r *http.Request, agent chat.Member) (any, error) {
	if r.Method == http.MethodHead {
		return nil, sdk.Invalidf("Use GET: an answer without its body would lose messages.")
	}
	cursor, errCursor := numberIn(r, "cursor")
	wait, errWait := waitIn(r)
	if err := cmp.Or(errCursor, errWait); err != nil {
		return nil, err
	}
	return d.chat.Events(r.Context(), agent,
		chat.Poll{Cursor: cursor, PresenceID: r.URL.Query().Get("presence"), Wait: wait})
}

// pull also answers with the bare value, because a shell cannot decode JSON.
func (d doors) pull(w http.ResponseWriter, r *http.Request) {
	var value string
	agent, err := d.chat.Caller(r.Context())
	if err == nil {
		value, err = d.chat.Pull(r.Context(), agent, r.PathValue("name"))
	}
	if err != nil || r.Header.Get("Accept") != "text/plain" {
		route(func(*http.Request, none) (any, error) { return map[string]string{"value": value}, err }).ServeHTTP(w, r)
		return
	}
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	w.Header().Set("Cache-Control", "no-store")
	_, _ = io.WriteString(w, value) //nolint:gosec // it is plain text, and an error means that the client has left
}
