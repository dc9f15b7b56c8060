// Package admin holds the management rules, once, for the API and the console: who may manage the broker, what makes
// a change valid, and how it is audited.
//
// Every operation is a method of a Session, which carries the acting principal. An operation passes that principal to
// the package that stores the change, which commits the change and its audit record in one transaction.
package admin

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/broker/internal/service/members"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/broker/internal/service/trend"
	"github.com/nexusd/nexusd/internal/diag"
	"github.com/nexusd/nexusd/internal/fault"
)

// Service manages these parts of one broker.
type Service struct {
	Fleet       *fleet.Fleet
	Credentials *authn.Registry
	Users       *user.Accounts
	Calls       *call.Pipeline
	Approvals   *approval.Queue
	Plugins     *pluginhost.Host
	Audit       *audit.Log
	Trend       *trend.Trend
	Members     *members.Roster
	// Doctor checks the broker, and waits so long where a fault shows only as silence.
	Doctor    func(ctx context.Context, wait time.Duration) (diag.Report, error)
	PublicURL string
	// CAPin is empty unless the broker has its own certificate authority.
	CAPin string
}

// Session runs management operations as one principal.
type Session struct {
	actor *authn.Principal
	// open returns the broker's parts if the actor may do action to what belongs to a user, or with "" to the broker.
	// It is the only way to them, so that an operation cannot leave out its check.
	open func(action authz.Action, userID string) (*Service, error)
}

// As returns a session for actor, if it is a person's own credential. There is no other way to reach an operation.
func (s *Service) As(actor *authn.Principal) (*Session, error) {
	session := &Session{actor: actor, open: func(action authz.Action, userID string) (*Service, error) {
		if err := actor.Actor().Check(action, userID); err != nil {
			return nil, err
		}
		return s, nil
	}}
	if _, err := session.openOwn(authz.View); err != nil {
		return nil, err
	}
	return session, nil
}

// openOwn is open for the actor's own objects. With View it serves an operation that then judges each object.
func (s *Session) openOwn(action authz.Action) (*Service, error) { return s.open(action, s.User().ID) }

// User returns the user for whom the session acts.
func (s *Session) User() authz.User { return s.actor.User() }

// Allows lets a transport hide what the actor cannot use. Operations check for themselves.
func (s *Session) Allows(action authz.Action, userID string) bool {
	return s.actor.Actor().Allows(action, userID)
}

// Check is Allows with the reason, for a transport that refuses a request before parsing it.
func (s *Session) Check(action authz.Action, userID string) error {
	return s.actor.Actor().Check(action, userID)
}

// visible drops the objects that the actor may not view.
func visible[T any](s *Session, all []T, userOf func(T) string) []T {
	actor := s.actor.Actor()
	return slices.DeleteFunc(all, func(object T) bool { return !actor.Allows(authz.View, userOf(object)) })
}

// actFor returns the user for whom a token or a node is to be made. With no name that is the actor's.
func (s *Session) actFor(idOrName string) (*Service, authz.User, error) {
	parts, user, err := s.openFor(authz.Change, idOrName)
	if err == nil {
		err = user.CheckCalls()
	}
	return parts, user, err
}

// openFor is open for a user whom a request names, or with no name for the actor's. Whoever may not act on others does
// not learn who they are.
func (s *Session) openFor(action authz.Action, idOrName string) (*Service, authz.User, error) {
	user := s.User()
	if idOrName == "" || idOrName == user.ID || strings.EqualFold(idOrName, user.Name) {
		parts, err := s.open(action, user.ID)
		return parts, user, err
	}
	parts, err := s.open(action, "")
	if err != nil {
		return nil, authz.User{}, err
	}
	user, err = parts.Credentials.FindUser(idOrName)
	return parts, user, err
}

// Members describes the brokers of the cluster. A single broker has none.
func (s *Session) Members(ctx context.Context) ([]members.Info, error) {
	parts, err := s.open(authz.Inspect, "")
	if err != nil {
		return nil, err
	}
	return parts.Members.List(ctx), nil
}

// RunDoctor checks the broker, its public URL and its nodes. A wait of zero means the default.
func (s *Session) RunDoctor(ctx context.Context, waitMS int64) (diag.Report, error) {
	parts, err := s.open(authz.Inspect, "")
	if err != nil {
		return diag.Report{}, err
	}
	if maxMS := diag.MaxWait.Milliseconds(); waitMS < 0 || waitMS > maxMS {
		return diag.Report{}, fault.New(fault.InvalidArgument, "wait_ms must be from 1 to %d.", maxMS)
	}
	record := s.actor.AuditRecord("doctor", "")
	record.Time = time.Now()
	report, err := parts.Doctor(ctx, cmp.Or(time.Duration(waitMS)*time.Millisecond, diag.DefaultWait))
	record.Finish(err)
	parts.Audit.Add(record) // not Commit: a full disk must not swallow the report that names it
	return report, err
}
