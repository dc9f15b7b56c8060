package admin

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/service/trend"
	"github.com/nexusd/nexusd/internal/fault"
)

// RecentAudit returns the latest records that match, oldest first.
func (s *Session) RecentAudit(q audit.Query) (audit.Page, error) {
	parts, err := s.openLog(&q)
	if err != nil {
		return audit.Page{}, err
	}
	return parts.Audit.Recent(q)
}

// AuditAfter returns the matching records that follow the cursor of an earlier page.
func (s *Session) AuditAfter(cursor int64, q audit.Query) (audit.Page, error) {
	parts, err := s.openLog(&q)
	if err != nil {
		return audit.Page{}, err
	}
	return parts.Audit.After(cursor, q)
}

// BrowseAudit goes back through the matching records, from a page's Older or else from the newest.
func (s *Session) BrowseAudit(from string, q audit.Query) (audit.BrowseResult, error) {
	parts, err := s.openLog(&q)
	if err != nil {
		return audit.BrowseResult{}, err
	}
	return parts.Audit.Browse(from, q)
}

// openLog confines q to what the actor may read, and has it follow nodes and users across renames.
func (s *Session) openLog(q *audit.Query) (*Service, error) {
	parts, err := s.openOwn(authz.View)
	if err != nil {
		return nil, err
	}
	if node, err := s.FindNode(q.Node); err == nil {
		q.NodeID = node.ID
	}
	if q.User != "" {
		_, user, err := s.openFor(authz.View, q.User)
		if err != nil && !fault.Is(err, fault.NotFound) { // the records of a removed user stay
			return nil, err
		}
		q.UserID = user.ID
	}
	actor := s.actor.Actor()
	q.Show = func(record *audit.Record) bool {
		if !actor.Allows(authz.UsePrivate, cmp.Or(record.UserID, authz.FirstUser)) {
			hidePrivate(record)
		}
		return actor.Allows(authz.View, record.UserID)
	}
	return parts, nil
}

// ownKinds start the ids of the broker's own credentials. An id that starts otherwise is of one that a plugin issued.
var ownKinds = []string{"api", "client", "grant", "node", "plugin", "signin", "token"}

// hidePrivate also covers the records from before there were users. They have no marks, and those of plugins may name
// the first user's notes and agents.
func hidePrivate(record *audit.Record) {
	unmarked := record.UserID == ""
	if record.Private || unmarked && record.Via != "" && strings.HasPrefix(record.Action, record.Via+".") {
		record.Subject = ""
	}
	kind, _, hasKind := strings.Cut(record.WhoID, "_")
	if record.PrivateWho || unmarked && hasKind && !slices.Contains(ownKinds, kind) {
		record.Who = authn.HiddenName
	}
}

// Trend returns count periods of the whole broker's calls, the last of which holds now, and their sum.
func (s *Session) Trend(count int, each time.Duration) (periods []trend.Period, sum trend.Period, err error) {
	parts, err := s.open(authz.Inspect, "")
	if err != nil {
		return nil, sum, err
	}
	periods, sum = parts.Trend.Last(time.Now(), count, each)
	return periods, sum, nil
}

// UseOf counts the last day's use of a token or a grant.
func (s *Session) UseOf(credential authn.Token) trend.Use {
	parts, err := s.open(authz.View, credential.UserID)
	if err != nil {
		return trend.Use{}
	}
	return parts.Trend.UseBy(time.Now(), credential.ID)
}
