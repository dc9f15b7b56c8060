package upstream

import (
	"slices"
	"time"

	"github.com/nexusd/nexusd/agentlink/mcp"
	"github.com/nexusd/nexusd/agentlink/wire"
)

// cancelShadow is how long a cancelled call may still be the cause of what its server sends.
const cancelShadow = 2 * time.Second

// client is on whose behalf a request is made.
type client struct {
	wire.Client
	wantsProgress bool
	// mayAsk is set for the methods during which a server may ask its client something.
	mayAsk bool
	// notify is nil for a client that wants no notifications.
	notify wire.Notify
	// ask is nil for a client that cannot be asked.
	ask func(mcp.Message) bool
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

func (s *session) passOn(question mcp.Message, during mcp.Raw) *mcp.Error {
	switch c, busy := s.causeOf(during); {
	// All clients share this session, and some servers take roots as the folders that they may reach.
	case question.Method == "roots/list":
		return mcp.Errorf(mcp.CodeInvalidRequest, "This client has no roots.")
	case c == nil && busy:
		return mcp.Errorf(mcp.CodeInternal, "Several clients have calls running on this server, so it is unknown whom to ask. Try again when they have ended.")
	case c == nil || c.ask == nil || !mcp.CanAnswer(c.Capabilities, question.Method, mcp.AsObject(question.Params)):
		return mcp.Errorf(mcp.CodeInvalidRequest, "The client does not support %.100s.", question.Method)
	case !c.ask(question):
		return mcp.Errorf(mcp.CodeInternal, "The call has ended, or has too many questions open.")
	}
	return nil
}

// causeOf returns the client whose call made the server speak. A shared stream does
// not say, so there it is known only if no other client has a call running.
func (s *session) causeOf(during mcp.Raw) (cause *client, busy bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if during != nil {
		if p := s.pending[string(during)]; p != nil {
			cause = p.client
		}
		return cause, true
	}
	for _, p := range s.pending {
		switch {
		case p.client == nil || !p.client.mayAsk:
		case cause != nil && (cause.Session == "" || cause.Session != p.client.Session):
			return nil, true
		default:
			cause = p.client
		}
	}
	if time.Since(s.cancelledAt) < cancelShadow && (cause == nil || cause.Session == "" || cause.Session != s.cancelledBy) {
		return nil, true
	}
	return cause, cause != nil
}

func (s *session) noteCancel(by *client) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if others := time.Since(s.cancelledAt) < cancelShadow && s.cancelledBy != by.Session; others {
		s.cancelledBy = ""
	} else {
		s.cancelledBy = by.Session
	}
	s.cancelledAt = time.Now()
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
		if c, busy := s.causeOf(during); c != nil && c.LogLevel != "" {
			c.notify(method, params.JSON())
		} else if !busy {
			s.broadcast(method, params)
		}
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
