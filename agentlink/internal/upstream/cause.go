package upstream

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/nexusd/nexusd/agentlink/mcp"
	"github.com/nexusd/nexusd/agentlink/wire"
)

// A shared stream does not say which request made the server speak, and a request
// can still do so after it has ended. These are how long it stays a possible cause.
const (
	// endShadow keeps what follows a result from other credentials.
	endShadow = time.Second
	// cancelShadow keeps what follows a cancel from the credential's other clients.
	cancelShadow = 2 * time.Second
	// longShadow keeps that from other credentials: many servers ignore a cancel.
	longShadow = time.Minute

	maxCancelled = 1024
)

// sameClient is false for two requests without a session, which may be anyone's who has the credential.
func sameClient(a, b wire.Client) bool { return a.Session != "" && a.Session == b.Session }

type trace struct {
	wire.Client
	at time.Time
}

// shadows are the clients' requests that have ended lately.
type shadows struct {
	ended     [2]trace         // the last, and the last of any other credential
	cancelled map[string]trace // by id, until the server answers
}

func (s *shadows) end(by wire.Client) {
	if s.ended[0].Credential != by.Credential {
		s.ended[1] = s.ended[0]
	}
	s.ended[0] = trace{wire.Client{Credential: by.Credential}, time.Now()}
}

func (s *shadows) cancel(id string, by wire.Client) {
	maps.DeleteFunc(s.cancelled, func(_ string, t trace) bool { return time.Since(t.at) > longShadow })
	if len(s.cancelled) >= maxCancelled {
		id, by = "overflow", wire.Client{} // as nobody's, it counts against all
	}
	s.cancelled[id] = trace{wire.Client{Credential: by.Credential, Session: by.Session}, time.Now()}
}

// over returns how much longer the server's words may be meant for another than c.
func (s *shadows) over(c wire.Client) (left time.Duration) {
	for _, t := range s.ended {
		if t.Credential != c.Credential {
			left = max(left, time.Until(t.at.Add(endShadow)))
		}
	}
	for _, t := range s.cancelled {
		if t.Credential != c.Credential {
			left = max(left, time.Until(t.at.Add(longShadow)))
		} else if !sameClient(t.Client, c) {
			left = max(left, time.Until(t.at.Add(cancelShadow)))
		}
	}
	return left
}

// causeOf returns the client whose request made the server ask or log, if that is certain.
// busy says whether any request may have.
func (s *session) causeOf(during mcp.Raw, asks bool) (cause *client, busy bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if during != nil {
		if p := s.pending[string(during)]; p != nil {
			cause = p.client
		}
		return cause, true
	}
	running := s.running()
	if len(running) == 0 {
		return nil, false
	}
	cause = running[0]
	for _, other := range running[1:] {
		// A client without a session could otherwise never leave a question open and call again.
		quiet := asks && !other.mayAsk || other.Session == "" && other.conversation.waits()
		if !sameClient(other.Client, cause.Client) && (!quiet || other.Credential != cause.Credential || cause.conversation.waits()) {
			return nil, true
		}
	}
	if s.shadows.over(cause.Client) > 0 {
		return nil, true
	}
	return cause, true
}

// running lists the clients' requests, the likeliest to speak first. It needs s.mu.
func (s *session) running() (all []*client) {
	rank := map[*client]int{}
	for _, p := range s.pending {
		switch c := p.client; {
		case c == nil:
			continue
		case !c.mayAsk:
			rank[c] = 2
		case c.conversation.waits():
			rank[c] = 1
		}
		all = append(all, p.client)
	}
	slices.SortFunc(all, func(a, b *client) int { return cmp.Or(rank[a]-rank[b], cmp.Compare(b.request, a.request)) })
	return all
}

// mayOverhear reports whether a client may get a log message that came while no request ran.
func (s *session) mayOverhear(c wire.Client) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.shadows.over(c) <= 0
}
