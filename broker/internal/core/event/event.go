// Package event says what has happened in the broker, to the plugins that listen.
// An event leaves the broker, so it holds names and ids, and never an argument, a result or an error's text.
package event

import (
	"cmp"
	"fmt"
	"strconv"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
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
	// PrivateTo, if set, is the id of the only user who may be shown it.
	PrivateTo string
}

// Call names a call. Credential, User and Node are names. Node is empty unless the call runs on one node, and User is
// empty for the first user.
type Call struct{ ID, Credential, User, Tool, Node string }

// CallBy names a call as anyone may know of it.
func CallBy(caller *authn.Principal, id, tool, node string) Call {
	call := Call{ID: id, Credential: caller.PublicName(), Tool: tool, Node: node}
	if user := caller.User(); user.ID != authz.FirstUser {
		call.User = user.Name
	}
	return call
}

func (c Call) String() string {
	by := strconv.Quote(c.Credential)
	if c.User != "" {
		by += " of " + c.User
	}
	if c.Node == "" {
		return fmt.Sprintf("%q by %s", c.Tool, by)
	}
	return fmt.Sprintf("%q on %q by %s", c.Tool, c.Node, by)
}

func (c Call) details() map[string]string {
	return map[string]string{"id": c.ID, "credential": c.Credential, "user": c.User, "tool": c.Tool, "node": c.Node}
}

// ApprovalWaiting is for a call that has begun to wait for a decision.
func ApprovalWaiting(call Call) Event {
	text := fmt.Sprintf("A call of %v waits for your approval.", call)
	if call.User != "" {
		text = fmt.Sprintf("A call of %v waits for approval.", call)
	}
	return Event{Type: protocol.ApprovalWaiting, Path: "/console/activity", Details: call.details(), Text: text}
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
