package upstream

import (
	"cmp"
	"slices"

	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const isolationHint = `Set "isolation": "credential" in the server's entry, ` +
	`or give its command --isolation credential.`

// sharedWarning is shown for a server once one of its questions or log messages had to be withheld.
const sharedWarning = "It has served several credentials, so its questions are refused and its log messages dropped. " +
	isolationHint

var (
	errShared = mcp.Errorf(mcp.CodeInternal,
		"This server has served several credentials, so it is unknown whom to ask. %s", isolationHint)
	errSeveralSessions = mcp.Errorf(mcp.CodeInternal,
		"Calls of several clients of this credential are running, so it is unknown whom to ask. "+
			"Try again when the others have ended.")
)

// credentialHistory records whose requests a session has sent. A stream that all requests share does not
// say which of them caused a question or log message, and any earlier request still can. So those are
// forwarded only while the session has served a single credential.
type credentialHistory struct {
	first        string
	any, several bool
}

// add must come before the server can read the request.
func (s *credentialHistory) add(credential string) {
	if !s.any {
		s.first = credential
		s.any = true
	}
	s.several = s.several || credential != s.first
}

// allows reports whether nothing that the server says can be meant for another credential.
func (s credentialHistory) allows(credential string) bool {
	return !s.any || !s.several && s.first == credential
}

// sameClient takes a credential's requests without a session for one client's, since nothing tells them apart.
func sameClient(a, b wire.Client) bool { return a.Credential == b.Credential && a.Session == b.Session }

// candidatesFor returns the requests that may have caused a question or log message: one client's, the best first.
// during is the id of the request on whose own response it came, if it did.
func (s *session) candidatesFor(during int64, asks bool) ([]*client, *mcp.Error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if during != 0 {
		if p := s.pending[during]; p != nil && p.client != nil {
			return []*client{p.client}, nil
		}
		return nil, nil
	}
	if s.served.several {
		return nil, errShared
	}
	running := s.running()
	if asks {
		running = slices.DeleteFunc(running, func(c *client) bool { return !c.mayAsk })
	}
	if len(running) == 0 {
		return nil, nil
	}
	first := running[0]
	isOthers := func(c *client) bool { return !sameClient(c.Client, first.Client) }
	// A client that leaves its question open must not keep the credential's others from being asked.
	contends := func(c *client) bool {
		return isOthers(c) && (!c.interaction.hasOpenQuestion() || first.interaction.hasOpenQuestion())
	}
	if slices.ContainsFunc(running, contends) {
		return nil, errSeveralSessions
	}
	return slices.DeleteFunc(running, isOthers), nil
}

// running lists the clients' requests: those without an open question first, and then the newest. It needs s.mu.
func (s *session) running() (all []*client) {
	rank := map[*client]int{}
	for _, p := range s.pending {
		if p.client == nil {
			continue
		}
		if p.client.interaction.hasOpenQuestion() {
			rank[p.client] = 1
		}
		all = append(all, p.client)
	}
	slices.SortFunc(all, func(a, b *client) int { return cmp.Or(rank[a]-rank[b], cmp.Compare(b.request, a.request)) })
	return all
}

// warnShared makes sharedWarning appear.
func (s *session) warnShared() {
	if !s.withheld.Swap(true) {
		s.opts.Log.Warn().Msg("MCP server is shared. " + sharedWarning)
		s.opts.Changed()
	}
}

func (c *client) canAnswer(q question) bool {
	return c.interaction != nil && mcp.CanAnswer(c.Capabilities, q.Method, mcp.AsObject(q.Params))
}

func (s *session) forwardQuestion(message mcp.Message, during int64) (refusal *mcp.Error) {
	q := question{Message: message}
	if during == 0 {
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

// forwardLog gives a log message to its call or, while no call runs, to the streams that may receive it.
func (s *session) forwardLog(params mcp.Object, during int64) {
	candidates, unknown := s.candidatesFor(during, false)
	at := slices.IndexFunc(candidates, func(c *client) bool { return c.LogLevel != "" })
	switch {
	case unknown == errShared:
		s.warnShared()
	case at >= 0:
		candidates[at].notify(mcp.LogMessage, params.JSON())
	case unknown == nil && len(candidates) == 0 && during == 0:
		s.mu.Lock()
		served := s.served
		s.mu.Unlock()
		s.notifyWatchers(mcp.LogMessage, params, func(w *watcher) bool { return served.allows(w.client.Credential) })
	}
}
