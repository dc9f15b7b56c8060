// Package live is the bundled plugin through which the owner talks to running
// agents, and lends them keys. docs/guides/live.md is its manual.
package live

import (
	"context"
	"embed"
	"strings"
	"text/template"
	"time"

	"github.com/nexusd/nexusd/plugins/live/internal/chat"
	"github.com/nexusd/nexusd/sdk"
)

// What the owner's routes take and answer.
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
)

// The states of a key that an agent has asked for, and cannot use yet.
const (
	KeyMissing  = chat.Missing
	KeyWithheld = chat.Withheld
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
