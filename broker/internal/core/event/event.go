// Package event says what has happened in the broker, to the plugins that listen.
// An event leaves the broker, so it holds names and ids, and never an argument, a result or an error's text.
package event

import (
	"cmp"
	"fmt"
	"time"

	"github.com/nexusd/nexusd/sdk/protocol"
)

// Event is one thing that has happened.
type Event struct {
	// ID and Time are set by Publish.
	ID   string
	Time time.Time
	Type string
	// Plugin is the plugin that published it, or empty for the broker.
	Plugin string
	// Text is a sentence for a person, and Path the page of the console that has more.
	Text, Path string
	// Details has names and ids for a program. Empty values are left out.
	Details map[string]string
}

// Call names a call. Credential is a name; Node is a name too, and empty unless the call runs on one node.
type Call struct{ ID, Credential, Tool, Node string }

func (c Call) String() string {
	if c.Node == "" {
		return fmt.Sprintf("%q by %q", c.Tool, c.Credential)
	}
	return fmt.Sprintf("%q on %q by %q", c.Tool, c.Node, c.Credential)
}

func (c Call) details() map[string]string {
	return map[string]string{"id": c.ID, "credential": c.Credential, "tool": c.Tool, "node": c.Node}
}

// ApprovalWaiting is for a call that has begun to wait for the owner.
func ApprovalWaiting(call Call) Event {
	return Event{
		Type: protocol.ApprovalWaiting, Path: "/console/activity", Details: call.details(),
		Text: fmt.Sprintf("A call of %v waits for your approval.", call),
	}
}

// JobFinished is for a recorded call, a task or a handle that has ended. failure is an error's code, or empty.
func JobFinished(call Call, failure string) Event {
	details := call.details()
	details["outcome"] = cmp.Or(failure, "ok")
	text := fmt.Sprintf("The call of %v has finished.", call)
	if failure != "" {
		text = fmt.Sprintf("The call of %v has ended with %s.", call, failure)
	}
	return Event{Type: protocol.JobFinished, Path: "/console/activity", Details: details, Text: text}
}
