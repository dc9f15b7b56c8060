// Package live is the bundled plugin through which each user talks to their running
// agents, and lends them keys. docs/guides/live.md is its manual.
package live

import (
	"bytes"
	"cmp"
	"context"
	"embed"
	"encoding/json"
	"io"
	"math"
	"net/http"
	"strconv"
	"strings"
	"text/template"
	"time"

	"github.com/nexusd/nexusd/plugins/live/internal/chat"
	"github.com/nexusd/nexusd/sdk"
)

// What a user's routes take and answer.
type (
	// Agent is an agent and its presence.
	Agent = chat.Agent
	// Thread is a conversation.
	Thread = chat.Thread
	// Draft is a message to send.
	Draft = chat.Draft
	// Receipt says that it was sent.
	Receipt = chat.Receipt
	// Message is one of a thread.
	Message = chat.Message
	// Page is a part of a thread.
	Page = chat.Page
	// VaultEntry is a stored key, without its value.
	VaultEntry = chat.VaultEntry
	// VaultChange stores or changes one.
	VaultChange = chat.VaultChange
	// Contact is another person who is allowed or stopped.
	Contact = chat.Contact
	// Contacts lists them.
	Contacts = chat.Contacts
	// Allowance says whom a person may write to.
	Allowance = chat.Allowance
)

// Invitation is an agent with its key and connect prompt, which are shown only this once.
type Invitation struct {
	chat.Enrolment
	Prompt string `json:"prompt"`
}

// handlers translate HTTP and MCP requests into calls of the chat. They hold no rules.
type handlers struct{ chat *chat.Service }

// New returns the plugin.
func New() *sdk.Plugin { return newPlugin(time.Now) }

func newPlugin(now func() time.Time) *sdk.Plugin {
	p := sdk.New("live")
	p.Description = "A chat with your running agents, and a vault of keys to lend them."
	h := handlers{chat.Attach(p, now)}
	h.addOwnerRoutes(p)
	h.addAgentRoutes(p)
	h.addTools(p)
	h.addCommands(p)
	h.addPages(p)
	return p
}

//go:embed prompt
var promptFiles embed.FS

// prompt is the Markdown that an owner pastes into an agent's session.
var prompt = template.Must(template.ParseFS(promptFiles, "prompt/prompt.md", "prompt/agent.sh"))

// enroller is chat.CreateAgent or chat.Rekey.
type enroller func(ctx context.Context, agent string) (chat.Enrolment, error)

// invite enrols an agent, and adds its prompt.
func (enrol enroller) invite(ctx context.Context, agent string) (Invitation, error) {
	made, err := enrol(ctx, agent)
	if err != nil {
		return Invitation{}, err
	}
	var text strings.Builder
	// An agent's name is safe as a file's name and as a word of the shell. The rest goes into quoted here-documents.
	err = prompt.Execute(&text, map[string]string{
		"Name": made.Name, "Run": "sh ~/.nexusd/agents/" + made.Name + ".sh",
		"Key": made.Key, "URL": sdk.PublicURL(ctx), "CA": sdk.OwnCA(ctx), "Marker": chat.Marker("NAME"),
	})
	return Invitation{made, text.String()}, err
}

func (h handlers) addAgentRoutes(p *sdk.Plugin) {
	handle := func(pattern string, handler func(*http.Request, chat.Member) (any, error)) {
		p.Handle(pattern, route(func(r *http.Request, _ none) (any, error) {
			agent, err := h.chat.Caller(r.Context())
			if err != nil {
				return nil, err
			}
			return handler(r, agent)
		}), h.chat.KeyHolders)
	}
	handle("GET /api/agents/me", func(r *http.Request, agent chat.Member) (any, error) {
		return h.chat.Agent(r.Context(), agent.Name)
	})
	handle("POST /api/agents/presence", h.register)
	handle("GET /api/agents/events", h.events)
	handle("GET /api/agents/vault", func(r *http.Request, agent chat.Member) (any, error) {
		names, err := h.chat.SecretNames(r.Context(), agent)
		return map[string]any{"names": names}, err
	})
	p.Handle("GET /api/agents/vault/pull/{name...}", http.HandlerFunc(h.pull), h.chat.KeyHolders)
}

func (h handlers) register(r *http.Request, agent chat.Member) (any, error) {
	cursor, err := queryNumber(r, "cursor")
	if err != nil {
		return nil, err
	}
	return h.chat.Register(r.Context(), agent, orZero(cursor))
}

func (h handlers) events(r *http.Request, agent chat.Member) (any, error) {
	if r.Method == http.MethodHead {
		return nil, sdk.Invalidf("Use GET: an answer without its body would lose messages.")
	}
	cursor, errCursor := queryNumber(r, "cursor")
	wait, errWait := queryWait(r)
	if err := cmp.Or(errCursor, errWait); err != nil {
		return nil, err
	}
	return h.chat.Events(r.Context(), agent,
		chat.Poll{Cursor: cursor, PresenceID: r.URL.Query().Get("presence"), Wait: wait})
}

// pull also answers with the bare value, because a shell cannot decode JSON.
func (h handlers) pull(w http.ResponseWriter, r *http.Request) {
	var value string
	agent, err := h.chat.Caller(r.Context())
	if err == nil {
		value, err = h.chat.Pull(r.Context(), agent, r.PathValue("name"))
	}
	if err != nil || r.Header.Get("Accept") != "text/plain" {
		route(func(*http.Request, none) (any, error) { return map[string]string{"value": value}, err }).ServeHTTP(w, r)
		return
	}
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	w.Header().Set("Cache-Control", "no-store")
	_, _ = io.WriteString(w, value) //nolint:gosec // it is plain text, and an error means that the client has left
}

// defaultWait is below the idle timeout of common proxies.
const defaultWait = 25 * time.Second

// none is the body of a route that takes none.
type none = sdk.None

// route is sdk.JSON for a handler that needs the request. It refuses an unknown
// field, since a misspelt "agents" would lend a key to all of them.
func route[In any](handler func(*http.Request, In) (any, error)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		sdk.JSON(func(_ context.Context, body json.RawMessage) (any, error) {
			var in In
			decoder := json.NewDecoder(bytes.NewReader(body))
			decoder.DisallowUnknownFields()
			if err := decoder.Decode(&in); err != nil && len(body) > 0 {
				return nil, sdk.Invalidf("The request's JSON is not what this route takes: %.200s.",
					strings.TrimPrefix(err.Error(), "json: "))
			}
			return handler(r, in)
		}).ServeHTTP(w, r)
	})
}

// queryNumber returns nil for a parameter that is missing or empty.
func queryNumber(r *http.Request, name string) (*uint64, error) {
	text := strings.TrimSpace(r.URL.Query().Get(name))
	if text == "" {
		return nil, nil
	}
	number, err := strconv.ParseUint(text, 10, 63)
	if err != nil {
		return nil, sdk.Invalidf("%s must be a whole number, from 0 up.", name)
	}
	return &number, nil
}

func orZero(number *uint64) uint64 {
	if number == nil {
		return 0
	}
	return *number
}

func queryWait(r *http.Request) (time.Duration, error) {
	text := strings.TrimSpace(r.URL.Query().Get("wait"))
	if text == "" {
		return defaultWait, nil
	}
	seconds, err := strconv.ParseFloat(text, 64)
	if err != nil || seconds < 0 || math.IsNaN(seconds) {
		return 0, sdk.Invalidf("wait must be a number of seconds, from 0 up.")
	}
	return time.Duration(min(seconds, chat.MaxWait.Seconds()) * float64(time.Second)), nil
}

const endpoint = "/api/mcp"

func (h handlers) addTools(p *sdk.Plugin) {
	p.AddEndpoint(endpoint, h.chat.KeyHolders)
	addTool(h, p, sdk.Tool{
		Name: "send_message", Harmless: true,
		Description: "Send a message to your owner, to another of their agents, or to an address that allows it. " +
			"To reply, give the from and thread of the message that you answer.",
	}, h.chat.Send)
	addTool(h, p, sdk.Tool{
		Name: "list_contacts", ReadOnly: true,
		Description: "List the other agents with their presence, and the threads that you are in.",
	}, h.listContacts)
	addTool(h, p, sdk.Tool{
		Name: "read_thread", ReadOnly: true,
		Description: "Read the latest messages of one of your threads, oldest first. This does not move your cursor.",
	}, h.readThread)
}

func addTool[In, Out any](
	h handlers, p *sdk.Plugin, tool sdk.Tool, handler func(context.Context, chat.Member, In) (Out, error),
) {
	tool.Endpoint, tool.Local, tool.Lenient = endpoint, true, true
	sdk.AddTool(p, tool, func(ctx context.Context, in In) (out Out, err error) {
		agent, err := h.chat.Caller(ctx)
		if err != nil {
			return out, err
		}
		return handler(ctx, agent, in)
	})
}

type contacts struct {
	Agents  []contact   `json:"agents"`
	Threads []ownThread `json:"threads"`
}

type contact struct {
	Name     string        `json:"name"`
	Presence chat.Presence `json:"presence"`
}

// ownThread leaves out what the owner has read.
type ownThread struct {
	ID      string    `json:"id"`
	Kind    chat.Kind `json:"kind"`
	Name    string    `json:"name"`
	Members []contact `json:"members"`
	Halted  bool      `json:"halted"`
}

func (h handlers) listContacts(ctx context.Context, self chat.Member, _ none) (contacts, error) {
	others := func(agents []Agent) []contact {
		list := []contact{}
		for _, agent := range agents {
			if agent.Member != self {
				list = append(list, contact{agent.Name, agent.Presence})
			}
		}
		return list
	}
	agents, errAgents := h.chat.Agents(ctx)
	threads, errThreads := h.chat.Threads(ctx, self)
	answer := contacts{others(agents), []ownThread{}}
	for _, t := range threads {
		answer.Threads = append(answer.Threads, ownThread{t.ID, t.Kind, t.Name, others(t.Members), t.Halted})
	}
	return answer, cmp.Or(errAgents, errThreads)
}

type readInput struct {
	Thread string `json:"thread" jsonschema:"a thread's id or name"`
	Before uint64 `json:"before,omitempty" jsonschema:"read the messages before the one with this id"`
	Limit  int    `json:"limit,omitempty" jsonschema:"how many messages: 50, or up to 200"`
}

func (h handlers) readThread(ctx context.Context, self chat.Member, in readInput) (Page, error) {
	return h.chat.History(ctx, self, in.Thread, chat.Span{Before: in.Before, Limit: in.Limit})
}
