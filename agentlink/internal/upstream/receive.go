package upstream

import (
	"slices"

	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/mcp"
)

// isOwnMethod reports whether a request is ours, printed by a server that logs its input.
func isOwnMethod(method string) bool {
	return mcp.IsRelayed(method) || slices.Contains([]string{
		"initialize", "server/discover", mcp.Listen, "tools/list", mcp.CallTool, "logging/setLevel",
		"resources/subscribe", "resources/unsubscribe", mcp.GetTask, mcp.TaskResult, mcp.UpdateTask, mcp.CancelTask,
	}, method)
}

// receive takes each message that the server sends. during is the id of the
// request on whose own response it came, if it did.
func (s *session) receive(message mcp.Message, during int64) {
	s.received.Add(1)
	switch {
	case message.Error != nil:
		s.complete(requestID(message.ID), outcome{err: message.Error})
	case message.Method == "":
		s.complete(requestID(message.ID), outcome{result: message.Result})
	case !message.IsRequest():
		s.receiveNotice(message.Method, mcp.AsObject(message.Params), during)
	case message.Method == "ping":
		s.sendNotice("", mcp.Message{ID: message.ID, Result: mcp.Raw("{}")})
	case !isOwnMethod(message.Method):
		during = s.causeOf(mcp.AsObject(message.Params), during)
		if refusal := s.forwardQuestion(message, during); refusal != nil {
			s.sendNotice("", mcp.Message{ID: message.ID, Error: refusal})
		}
	}
}

// receiveEncoded takes a message that came over HTTP, and reports whether it answered the request during.
func (s *session) receiveEncoded(data []byte, during int64) (answered bool) {
	message, malformed := mcp.ParseMessage(data)
	id := requestID(message.ID)
	switch {
	case malformed != nil:
		id = responseID(data)
		s.complete(id, outcome{err: errMalformed})
	case message.Error != nil && mcp.Absent(message.ID): // on a request's own response, it can mean no other
		id = during
		s.complete(id, outcome{err: message.Error})
	default:
		s.receive(message, during)
	}
	return during != 0 && id == during && message.Method == ""
}

func (s *session) find(id int64) *pending {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.pending[id]
}

func (s *session) receiveNotice(method string, params mcp.Object, during int64) {
	subscription := params.Object("_meta").Get(mcp.MetaSubscription)
	during = s.causeOf(params, during)
	params = withoutMeta(withoutMeta(params, mcp.MetaSubscription), mcp.MetaRelatedTask)
	switch method {
	case mcp.Progress:
		p := s.find(requestID(params.Take("progressToken")))
		if p != nil && p.client != nil && p.client.wantsProgress {
			p.client.notify(method, params.JSON())
		}
	case mcp.LogMessage:
		s.forwardLog(params, during)
	case mcp.Cancelled:
		if params.Text("reason") != cancelReason {
			s.withdraw(params.Get("requestId"))
		}
	case mcp.Acknowledged:
		if p := s.find(requestID(subscription)); p != nil && p.acknowledged != nil {
			p.acknowledged()
		} else {
			clock.Wake(s.changed) // the list may have changed before the subscription began
		}
	case mcp.TaskStatus:
		if t := s.findTask(params.Text("taskId")); t != nil {
			clock.Wake(t.wake)
		}
	case mcp.ToolsChanged:
		s.toolsNotified.Store(true)
		clock.Wake(s.changed)
	case mcp.PromptsChanged, mcp.ResourcesChanged, mcp.ResourceUpdated:
		s.broadcast(method, params)
	}
}
