package live

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/nexusd/nexusd/plugins/live/internal/chat"
	"github.com/nexusd/nexusd/sdk"
)

func (h handlers) addCommands(p *sdk.Plugin) {
	complete := sdk.Completions{
		"AGENT": h.agentNames, "--agent": h.agentNames, "--add-agent": h.agentNames, "KEY": h.keyNames,
		"THREAD": h.threadNames,
	}
	h.addAgentCommands(p, complete)
	h.addChatCommands(p, complete)
	h.addPeopleCommands(p, complete)
	h.addVaultCommands(p, complete)
}

// addCommand adds a command that each user may run, on their own chat.
func addCommand[In any](p *sdk.Plugin, c sdk.Command, run func(context.Context, *sdk.Terminal, In) error) {
	c.Members = true
	sdk.AddCommand(p, c, run)
}

func (h handlers) agentNames(ctx context.Context) (names []string, err error) {
	agents, err := h.chat.Agents(ctx)
	for _, agent := range agents {
		names = append(names, agent.Name)
	}
	return names, err
}

func (h handlers) keyNames(ctx context.Context) (names []string, err error) {
	entries, err := h.chat.Vault(ctx)
	for _, entry := range entries {
		names = append(names, entry.Name)
	}
	return names, err
}

// threadNames has the agents too, since one has no thread before the first message.
func (h handlers) threadNames(ctx context.Context) ([]string, error) {
	names, errAgents := h.agentNames(ctx)
	threads, errThreads := h.chat.Threads(ctx, chat.Owner())
	for _, thread := range threads {
		names = append(names, sdk.NameOrID(thread.Name, thread.ID))
	}
	slices.Sort(names)
	return slices.Compact(names), cmp.Or(errAgents, errThreads)
}

type (
	newAgentArgs struct {
		Name string `arg:"NAME"`
	}
	agentArgs struct {
		Agent string `arg:"AGENT"`
	}
)

func (h handlers) addAgentCommands(p *sdk.Plugin, complete sdk.Completions) {
	p.AddCommandGroup("agent", "Connect running agents, to chat with them")
	addCommand(p, sdk.Command{
		Name: "agent create", Summary: "Make an agent, and print the prompt that connects it",
		Example: "  nexusd agent create claude-laptop",
	}, sdk.Show(func(ctx context.Context, in newAgentArgs) (Invitation, error) {
		return enroller(h.chat.CreateAgent).invite(ctx, in.Name)
	}, printInvitation))
	addCommand(p, sdk.Command{
		Name: "agent list", Summary: "List the agents, and whether they are listening", Aliases: []string{"ls"},
		ReadOnly: true,
	}, sdk.Show(func(ctx context.Context, _ none) ([]Agent, error) { return h.chat.Agents(ctx) }, printAgents))
	addCommand(p, sdk.Command{
		Name: "agent rekey", Summary: "End an agent's key, and print a prompt with a new one; its threads stay",
		Complete: complete,
	}, sdk.Show(func(ctx context.Context, in agentArgs) (Invitation, error) {
		return enroller(h.chat.Rekey).invite(ctx, in.Agent)
	}, printInvitation))
	addCommand(p, sdk.Command{
		Name: "agent revoke", Summary: "End an agent, by name or id; you keep its threads", Complete: complete,
	}, sdk.Show(func(ctx context.Context, in agentArgs) (Agent, error) { return h.chat.Revoke(ctx, in.Agent) },
		func(t *sdk.Terminal, agent Agent) { t.Printf("Revoked %s (%s).\n", agent.Name, agent.ID) }))
}

func printAgents(t *sdk.Terminal, agents []Agent) {
	if len(agents) == 0 {
		t.Println(`There is no agent yet. "nexusd agent create NAME" makes one.`)
		return
	}
	rows := [][]string{{"NAME", "ID", "PRESENCE", "SEEN"}}
	for _, agent := range agents {
		rows = append(rows, []string{agent.Name, agent.ID, string(agent.Presence), t.Time(agent.SeenAt)})
	}
	t.Table(rows)
}

// printInvitation keeps standard output for the prompt, so that it can be piped to the clipboard.
func printInvitation(t *sdk.Terminal, invitation Invitation) {
	fmt.Fprint(t, invitation.Prompt)
	fmt.Fprintf(t.Stderr(), "\n---\nRead this prompt, and paste it into a session of your agent. "+
		"It holds the key of %s, and is shown only now.\nThen: nexusd chat send %[1]s Hello\n", invitation.Name)
}

type keyArgs struct {
	Key string `arg:"KEY"`
}

func (h handlers) addVaultCommands(p *sdk.Plugin, complete sdk.Completions) {
	p.AddCommandGroup("vault", "Store keys that your agents may use; no value is ever shown again")
	addCommand(p, sdk.Command{
		Name: "vault set", Complete: complete,
		Summary: "Store what standard input holds; a new key is for all agents, and a replaced one keeps its own",
		Example: "  nexusd vault set GEMINI_API_KEY\n  nexusd vault set deploy-token --agent claude < token.txt\n" +
			"  nexusd vault set deploy-token --keep-value --add-agent codex",
	}, h.setKey)
	addCommand(p, sdk.Command{
		Name: "vault remove", Summary: "Delete a key", Aliases: []string{"rm"}, Complete: complete,
	}, sdk.Show(func(ctx context.Context, in keyArgs) (VaultEntry, error) { return h.chat.RemoveSecret(ctx, in.Key) },
		func(t *sdk.Terminal, entry VaultEntry) { t.Printf("Removed %q.\n", entry.Name) }))
	addCommand(p, sdk.Command{
		Name: "vault list", Summary: "List the keys, without their values", Aliases: []string{"ls"}, ReadOnly: true,
	}, sdk.Show(func(ctx context.Context, _ none) ([]VaultEntry, error) { return h.chat.Vault(ctx) }, printVault))
}

func printVault(t *sdk.Terminal, entries []VaultEntry) {
	if len(entries) == 0 {
		t.Println(`The vault is empty. "nexusd vault set NAME" stores a key.`)
		return
	}
	rows := [][]string{{"NAME", "FOR", "CHANGED"}}
	for _, entry := range entries {
		rows = append(rows, []string{entry.Name, allowedAgents(entry), t.Time(entry.UpdatedAt)})
	}
	t.Table(rows)
}

func allowedAgents(entry VaultEntry) string {
	if entry.AllAgents {
		return "all agents"
	}
	return cmp.Or(strings.Join(entry.Agents, ", "), "no agent")
}

type setKeyArgs struct {
	Name      sdk.SecretName `arg:"NAME"`
	Agents    []string       `flag:"agent" value:"agent" help:"lend it only to this agent (repeatable)"`
	AddAgents []string       `flag:"add-agent" value:"agent" help:"lend it to this agent too (repeatable)"`
	AllAgents bool           `flag:"all-agents" help:"lend it to all agents, later ones too"`
	KeepValue bool           `flag:"keep-value" help:"change only who may use it"`
}

func (h handlers) setKey(ctx context.Context, t *sdk.Terminal, in setKeyArgs) error {
	if in.Agents != nil && len(in.Agents) == 0 || in.AddAgents != nil && len(in.AddAgents) == 0 {
		return errors.New("an agent's name is empty")
	}
	change := VaultChange{Agents: in.Agents, AddAgents: in.AddAgents}
	if in.AllAgents {
		change.AllAgents = &in.AllAgents
	}
	if !in.KeepValue {
		value, err := t.ReadSecret("Value")
		if errors.Is(err, sdk.ErrNoValue) || !utf8.ValidString(value) {
			err = errors.New("standard input must hold the value, as text; store binary data as Base64")
		}
		if err != nil {
			return err
		}
		change.Value = &value
	}
	entry, err := h.chat.SetSecret(ctx, string(in.Name), change)
	if err != nil {
		return err
	}
	return t.Print(entry, func() { t.Printf("Stored %q, for %s.\n", entry.Name, allowedAgents(entry)) })
}
