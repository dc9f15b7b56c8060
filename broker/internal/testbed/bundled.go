package testbed

import (
	"fmt"

	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// AgentInvitation is what the owner gives to a live agent.
type AgentInvitation struct{ ID, Name, Key, Prompt string }

// InviteAgent runs "nexusd agent" with "create NAME" or "rekey NAME".
func (d *Daemon) InviteAgent(arguments string) AgentInvitation {
	return must.Decode[AgentInvitation](d.Sh("nexusd agent --json " + arguments))
}

// AgentSender returns a function that sends a message as an agent, and returns the answer.
func (d *Daemon) AgentSender(made AgentInvitation) func(thread, text string) string {
	return func(thread, text string) string {
		agent := d.WithToken(made.Key)
		agent.URL += "/api"
		return agent.Call("send_message", must.Encode(map[string]string{"thread": thread, "text": text})).Body
	}
}

// PrivateWords are in every part of the private notes that the tests write.
var PrivateWords = []string{"quokkafolder", "ombattitle", "numbatsummary", "dingotag", "platypustext"}

// CheckNoNoteLeaked looks for PrivateWords in the data directory, the log, the audit log and the fleet's context.
func (d *Daemon) CheckNoNoteLeaked() {
	d.T.Helper()
	for _, word := range append([]string{"AGE-SECRET-KEY-1"}, PrivateWords...) {
		check.Equal(d.T, "files with "+word, fmt.Sprint(d.FilesContaining(word)), "[]")
		check.Lacks(d.T, d.Process.Output.String(), word)
	}
	check.Lacks(d.T,
		d.Sh("nexusd audit --json --limit 1000")+d.Call("agentdock_context", "{}").Text(d.T), PrivateWords...)
}

// Journal is the path of a Recall document.
const Journal = "recall/docs/ops/journal.md"

// RecallEdit makes a confirmed change. more is further JSON members.
func (c Client) RecallEdit(action, path, more string) CallResult {
	return c.Call("recall_write",
		fmt.Sprintf(`{"target":"markdown","action":%q,"path":%q,"confirmed":true,%s}`, action, path, more))
}

// RecallRead returns a document's body.
func (c Client) RecallRead(path string) string {
	c.T.Helper()
	text := c.Call("recall_read", fmt.Sprintf(`{"path":%q}`, path)).Text(c.T)
	return must.Decode[struct{ Recall struct{ Body string } }](text).Recall.Body
}

// RecallSearch returns the answer to a search, as JSON.
func (c Client) RecallSearch(query string) string {
	c.T.Helper()
	return c.Call("recall_search", fmt.Sprintf(`{"query":%q}`, query)).Text(c.T)
}
