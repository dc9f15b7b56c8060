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
	conversation *conversation
	request      int64 // its id; guarded by session.mu
}

func (c *client) canAnswer(q question) bool {
	return c.conversation != nil && mcp.CanAnswer(c.Capabilities, q.Method, mcp.AsObject(q.Params))
}

// isOwn reports whether a request is ours, printed by a server that logs its input.
func isOwn(method string) bool {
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
		s.settle(string(message.ID), outcome{err: message.Error})
	case message.Method == "":
		s.settle(string(message.ID), outcome{result: message.Result})
	case !message.IsRequest():
		s.receiveNotice(message.Method, mcp.AsObject(message.Params), during)
	case message.Method == "ping":
		s.sendNotice("", mcp.Message{ID: message.ID, Result: mcp.Raw("{}")})
	case !isOwn(message.Method):
		if refusal := s.passOn(message, during); refusal != nil {
			s.sendNotice("", mcp.Message{ID: message.ID, Error: refusal})
		}
	}
}

func (s *session) passOn(message mcp.Message, during mcp.Raw) (refusal *mcp.Error) {
	q := question{Message: message}
	if during == nil {
		q.lastCause = s.lastID.Load()
	}
	causes, unknown := s.causesOf(during, true)
	var c *client
	if len(causes) > 0 {
		// Of one client's calls, any that can be asked will do.
		c = causes[max(slices.IndexFunc(causes, func(c *client) bool { return c.canAnswer(q) }), 0)]
	}
	defer func() {
		if refusal != nil && c != nil {
			c.conversation.refused()
		}
	}()
	switch {
	// All clients share this session, and some servers take roots as the folders that they may reach.
	case q.Method == "roots/list":
		return mcp.Errorf(mcp.CodeInvalidRequest, "This client has no roots.")
	case unknown == errShared:
		s.noteWithheld()
		return unknown
	case unknown != nil:
		return unknown
	case c == nil || !c.canAnswer(q):
		return mcp.Errorf(mcp.CodeInvalidRequest, "The client does not support %.100s.", q.Method)
	case !c.conversation.ask(q):
		return mcp.Errorf(mcp.CodeInternal, "The call has ended, or has too many questions open.")
	}
	return nil
}

// passOnLog gives a log message to its call or, while no call runs, to the streams that may hear it.
func (s *session) passOnLog(params mcp.Object, during mcp.Raw) {
	causes, unknown := s.causesOf(during, false)
	at := slices.IndexFunc(causes, func(c *client) bool { return c.LogLevel != "" })
	switch {
	case unknown == errShared:
		s.noteWithheld()
	case at >= 0:
		causes[at].notify(mcp.LogMessage, params.JSON())
	case unknown == nil && len(causes) == 0 && during == nil:
		s.mu.Lock()
		served := s.served
		s.mu.Unlock()
		s.tell(mcp.LogMessage, params, func(w *watcher) bool { return served.allows(w.client.Credential) })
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
		s.passOnLog(params, during)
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
		s.toldOfTools.Store(true)
		signal(s.changed)
	case mcp.PromptsChanged, mcp.ResourcesChanged, mcp.ResourceUpdated:
		s.broadcast(method, params)
	}
}
