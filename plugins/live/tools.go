package live

import (
	"cmp"
	"context"

	"github.com/nexusd/nexusd/plugins/live/internal/chat"
	"github.com/nexusd/nexusd/sdk"
)

const endpoint = "/api/mcp"

func (h handlers) addTools(p *sdk.Plugin) {
	p.AddEndpoint(endpoint, h.chat.KeyHolders)
	addTool(h, p, sdk.Tool{
		Name: "send_message", Harmless: true,
		Description: "Send a message to your owner or to another of their agents. " +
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
