package upstream

import (
	"slices"

	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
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
	interaction *interaction
	request     int64 // its id; guarded by session.mu
}

func (c *client) canAnswer(q question) bool {
	return c.interaction != nil && mcp.CanAnswer(c.Capabilities, q.Method, mcp.AsObject(q.Params))
}

// isOwnMethod reports whether a request is ours, printed by a server that logs its input.
func isOwnMethod(method string) bool {
	return mcp.IsRelayed(method) || slices.Contains([]string{
		"initialize", "server/discover", mcp.Listen, "tools/list", mcp.CallTool, "logging/setLevel",
		"resources/subscribe", "resources/unsubscribe",
	}, method)
}

// receive takes each message that the server sends. during is the id of the
// request on whose own response it came, if it did.
func (s *session) receive(message mcp.Message, during mcp.Raw) {
	switch {
	case message.Error != nil:
		s.complete(string(message.ID), outcome{err: message.Error})
	case message.Method == "":
		s.complete(string(message.ID), outcome{result: message.Result})
	case !message.IsRequest():
		s.receiveNotice(message.Method, mcp.AsObject(message.Params), during)
	case message.Method == "ping":
		s.sendNotice("", mcp.Message{ID: message.ID, Result: mcp.Raw("{}")})
	case !isOwnMethod(message.Method):
		if refusal := s.forwardQuestion(message, during); refusal != nil {
			s.sendNotice("", mcp.Message{ID: message.ID, Error: refusal})
		}
	}
}

func (s *session) forwardQuestion(message mcp.Message, during mcp.Raw) (refusal *mcp.Error) {
	q := question{Message: message}
	if during == nil {
		q.lastCandidate = s.lastID.Load()
	}
	candidates, unknown := s.candidatesFor(during, true)
	var c *client
	if len(candidates) > 0 {
		// Of one client's calls, any that can be asked will do.
		c = candidates[max(slices.IndexFunc(candidates, func(c *client) bool { return c.canAnswer(q) }), 0)]
	}
	defer func() {
		if refusal != nil && c != nil {
			c.interaction.delayAfterRefusal()
		}
	}()
	switch {
	// All clients share this session, and some servers take roots as the folders that they may reach.
	case q.Method == "roots/list":
		return mcp.Errorf(mcp.CodeInvalidRequest, "This client has no roots.")
	case unknown == errShared:
		s.warnShared()
		return unknown
	case unknown != nil:
		return unknown
	case c == nil || !c.canAnswer(q):
		return mcp.Errorf(mcp.CodeInvalidRequest, "The client does not support %.100s.", q.Method)
	case !c.interaction.ask(q):
		return mcp.Errorf(mcp.CodeInternal, "The call has ended, or has too many questions open.")
	}
	return nil
}

// forwardLog gives a log message to its call or, while no call runs, to the streams that may hear it.
func (s *session) forwardLog(params mcp.Object, during mcp.Raw) {
	candidates, unknown := s.candidatesFor(during, false)
	at := slices.IndexFunc(candidates, func(c *client) bool { return c.LogLevel != "" })
	switch {
	case unknown == errShared:
		s.warnShared()
	case at >= 0:
		candidates[at].notify(mcp.LogMessage, params.JSON())
	case unknown == nil && len(candidates) == 0 && during == nil:
		s.mu.Lock()
		credentialHistory := s.credentialHistory
		s.mu.Unlock()
		s.notifyWatchers(mcp.LogMessage, params, func(w *watcher) bool { return credentialHistory.allows(w.client.Credential) })
	}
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
		s.forwardLog(params, during)
	case mcp.Cancelled:
		if params.Text("reason") != cancelReason {
			s.withdraw(params.Get("requestId"))
		}
	case mcp.Acknowledged:
		if p := s.find(subscription); p != nil && p.acknowledged != nil {
			p.acknowledged()
		} else {
			signal(s.changed) // the list may have changed before the subscription began
		}
	case mcp.ToolsChanged:
		s.toolsNotified.Store(true)
		signal(s.changed)
	case mcp.PromptsChanged, mcp.ResourcesChanged, mcp.ResourceUpdated:
		s.broadcast(method, params)
	}
}
