package upstream

import (
	"slices"

	"github.com/nexusd/nexusd/agentlink/mcp"
	"github.com/nexusd/nexusd/agentlink/wire"
)

// client is on whose behalf a request is made.
type client struct {
	wire.Client
	wantsProgress bool
	// mayAsk is set for the methods during which a server may ask its client something.
	mayAsk bool
	// notify is nil for a client that wants no notifications.
	notify wire.Notify
	// conversation is nil for a client that cannot be asked.
	conversation *conversation
	request      int64 // its id; guarded by session.mu
}

// isOwn reports whether a request is ours, printed by a server that logs its input.
func isOwn(method string) bool {
	return mcp.IsRelayed(method) || slices.Contains([]string{
		"initialize", "server/discover", mcp.Listen, "tools/list", mcp.CallTool, "logging/setLevel", "resources/subscribe", "resources/unsubscribe",
	}, method)
}

// receive takes each message that the server sends. during is the id of the
// request on whose own response it came, if it did.
func (s *session) receive(message mcp.Message, during mcp.Raw) {
	switch {
	case message.Error != nil:
		s.settle(string(message.ID), outcome{err: message.Error})
	case message.Method == "":
		s.settle(string(message.ID), outcome{result: message.Result})
	case !message.IsRequest():
		s.receiveNotice(message.Method, mcp.AsObject(message.Params), during)
	case message.Method == "ping":
		s.sendNotice(mcp.Message{ID: message.ID, Result: mcp.Raw("{}")})
	case !isOwn(message.Method):
		if refusal := s.passOn(message, during); refusal != nil {
			s.sendNotice(mcp.Message{ID: message.ID, Error: refusal})
		}
	}
}

func (s *session) passOn(message mcp.Message, during mcp.Raw) (refusal *mcp.Error) {
	q := question{Message: message}
	if during == nil {
		q.lastCause = s.lastID.Load()
	}
	c, busy := s.causeOf(during, true)
	defer func() {
		if refusal != nil && c != nil {
			c.conversation.refused()
		}
	}()
	switch {
	// All clients share this session, and some servers take roots as the folders that they may reach.
	case q.Method == "roots/list":
		return mcp.Errorf(mcp.CodeInvalidRequest, "This client has no roots.")
	case c == nil && busy:
		return mcp.Errorf(mcp.CodeInternal,
			"Several calls may have caused this question, and they may be different clients', so it is unknown whom to ask. Try again when the others have ended.")
	case c == nil || c.conversation == nil || !mcp.CanAnswer(c.Capabilities, q.Method, mcp.AsObject(q.Params)):
		return mcp.Errorf(mcp.CodeInvalidRequest, "The client does not support %.100s.", q.Method)
	case !c.conversation.ask(q):
		return mcp.Errorf(mcp.CodeInternal, "The call has ended, or has too many questions open.")
	}
	return nil
}

func (s *session) find(id mcp.Raw) *pending {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.pending[string(id)]
}

func (s *session) receiveNotice(method string, params mcp.Object, during mcp.Raw) {
	subscription := params.Object("_meta").Get(mcp.MetaSubscription)
	params = withoutMeta(params, mcp.MetaSubscription)
	switch method {
	case mcp.Progress:
		if p := s.find(params.Take("progressToken")); p != nil && p.client != nil && p.client.wantsProgress {
			p.client.notify(method, params.JSON())
		}
	case mcp.LogMessage:
		if c, busy := s.causeOf(during, false); c != nil && c.LogLevel != "" {
			c.notify(method, params.JSON())
		} else if !busy {
			s.broadcast(method, params)
		}
	case mcp.Cancelled:
		s.withdraw(params.Get("requestId"))
	case mcp.Acknowledged:
		if p := s.find(subscription); p != nil && p.acknowledged != nil {
			p.acknowledged()
		} else {
			signal(s.changed) // the list may have changed before the subscription began
		}
	case mcp.ToolsChanged:
		s.toldOfTools.Store(true)
		signal(s.changed)
	case mcp.PromptsChanged, mcp.ResourcesChanged, mcp.ResourceUpdated:
		s.broadcast(method, params)
	}
}
