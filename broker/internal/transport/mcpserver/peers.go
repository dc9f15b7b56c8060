package mcpserver

import (
	"context"

	"github.com/nexusd/nexusd/broker/internal/core/session"
	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/fault"
)

// What a legacy session has open may be on any broker. The one that asks has checked the session.
const (
	countRequests cluster.Method[messageKey, int]             = "mcp/count-requests"
	cancelRequest cluster.Method[messageKey, struct{}]        = "mcp/cancel-request"
	endSession    cluster.Method[sessionKey, struct{}]        = "mcp/end-session"
	replaceStream cluster.Method[sessionKey, session.Listing] = "mcp/replace-stream"
	hasStream     cluster.Method[sessionKey, bool]            = "mcp/has-stream"
	resubscribe   cluster.Method[sessionKey, subscribed]      = "mcp/resubscribe"
)

// sessionKey names a session at one endpoint. Key is that of its stream and its Preference.
type sessionKey struct{ ID, Tag, Key string }

func (s *Server) keyOf(sess *session.Session) sessionKey {
	return sessionKey{sess.ID, sess.Tag, sess.Key(s.endpoint.ID())}
}

// subscribed is how a session's stream has taken its changed Preference.
type subscribed struct {
	// Open is false if the session has no stream.
	Open     bool
	Accepted []string
	Failure  *fault.Error
}

func (s *Server) servePeers() {
	c := s.opts.Cluster
	countRequests.Handle(c, func(_ context.Context, key messageKey) (int, error) { return s.inFlight.count(key), nil })
	cancelRequest.Handle(c, func(_ context.Context, key messageKey) (none struct{}, _ error) {
		s.inFlight.cancel(key)
		return none, nil
	})
	endSession.Handle(c, func(_ context.Context, key sessionKey) (none struct{}, _ error) {
		s.endOwnPart(key)
		return none, nil
	})
	replaceStream.Handle(c, func(_ context.Context, key sessionKey) (session.Listing, error) {
		s.streams.end(key.Key)
		return s.sessions.Listing(key.ID), nil
	})
	hasStream.Handle(c, func(_ context.Context, key sessionKey) (bool, error) {
		return s.streams.find(key.Key) != nil, nil
	})
	resubscribe.Handle(c, func(ctx context.Context, key sessionKey) (subscribed, error) {
		return s.resubscribeOwn(ctx, key), nil
	})
}

// cancelInFlight reports whether any broker has the request. Some clients have several under one id, and stopping the
// wrong one is worse than stopping none.
func (s *Server) cancelInFlight(ctx context.Context, key messageKey) bool {
	count := s.inFlight.count(key)
	var at cluster.ID
	for _, answer := range countRequests.Gather(ctx, s.opts.Cluster, key) {
		if answer.Value > 0 {
			count, at = count+answer.Value, answer.From
		}
	}
	if count == 1 && at == 0 {
		s.inFlight.cancel(key)
	} else if count == 1 {
		_, err := cancelRequest.Ask(ctx, s.opts.Cluster, at, key)
		return err == nil
	}
	return count > 0
}

// endOwnPart ends what a deleted session has open on this broker.
func (s *Server) endOwnPart(key sessionKey) {
	s.inFlight.endSession(key.ID)
	s.streams.end(key.Key)
}

// takeStream ends the session's stream on the other brokers, and learns from them which tools its client knows.
func (s *Server) takeStream(ctx context.Context, sess *session.Session) {
	for _, answer := range replaceStream.Gather(ctx, s.opts.Cluster, s.keyOf(sess)) {
		sess.Learn(answer.Value)
	}
}

// resubscribe has the session's stream follow its Preference, wherever that stream is.
func (s *Server) resubscribe(ctx context.Context, key sessionKey) subscribed {
	if own := s.resubscribeOwn(ctx, key); own.Open || own.Failure != nil {
		return own
	}
	for _, answer := range hasStream.Gather(ctx, s.opts.Cluster, key) {
		if answer.Value {
			result, _ := resubscribe.Ask(ctx, s.opts.Cluster, answer.From, key) // the next stream reads it anew
			return result
		}
	}
	return subscribed{}
}

func (s *Server) resubscribeOwn(ctx context.Context, key sessionKey) (result subscribed) {
	open := s.streams.find(key.Key)
	if open == nil {
		return result
	}
	accepted, err := open.Subscribe(s.subscriptionOf(key))
	if err != nil {
		result.Failure = fault.Public(ctx, err)
	}
	result.Open, result.Accepted = open.Context.Err() == nil, accepted
	return result
}

func (s *Server) subscriptionOf(key sessionKey) func() toolset.Subscription {
	return func() toolset.Subscription {
		asked := s.preferences.Get(key.Key)
		return toolset.Subscription{URIs: asked.URIs, LogLevel: asked.LogLevel, Session: key.Tag}
	}
}
