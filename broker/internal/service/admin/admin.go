// Package admin holds the management rules, once, for the API and the console: who may manage the broker, what makes
// a change valid, and how it is audited.
//
// Every operation is a method of a Session, which carries the acting principal. An operation passes that principal to
// the package that stores the change, which commits the change and its audit record in one transaction.
package admin

import (
	"cmp"
	"context"
	"io"
	"net/http"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/core/owner"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/broker/internal/service/trend"
	"github.com/nexusd/nexusd/internal/diag"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/internal/mcp"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
)

// Service manages these parts of one broker.
type Service struct {
	Fleet       *fleet.Fleet
	Credentials *authn.Registry
	Owner       *owner.Account
	Calls       *call.Pipeline
	Approvals   *approval.Queue
	Plugins     *pluginhost.Host
	Audit       *audit.Log
	Trend       *trend.Trend
	// Doctor checks the broker, and waits so long where a fault shows only as silence.
	Doctor    func(ctx context.Context, wait time.Duration) (diag.Report, error)
	PublicURL string
	// CAPin is empty unless the broker has its own certificate authority.
	CAPin string
}

// Session runs management operations as one principal.
type Session struct {
	parts *Service
	actor *authn.Principal
}

// As returns a session for actor, if it may manage the broker. There is no other way to reach an operation.
func (s *Service) As(actor *authn.Principal) (*Session, error) {
	session := &Session{parts: s, actor: actor}
	if err := session.Authorize(Manage); err != nil {
		return nil, err
	}
	return session, nil
}

// Action is something that a principal needs a right to do.
type Action int

// The actions. Manage covers every operation that has no action of its own.
const (
	Manage Action = iota
	// InstallPlugin runs a program as the broker's user.
	InstallPlugin
	// ResetOwner bypasses the password and the second factor.
	ResetOwner
)

// Authorize is the one place that decides what a principal may manage. Operations call it themselves; a transport
// needs it only to refuse a request before parsing it.
func (s *Session) Authorize(action Action) error {
	onHost := s.actor == s.parts.Credentials.Local()
	switch {
	case s.actor.Kind != authn.Owner:
		return fault.New(fault.Forbidden, "Only the owner manages the broker.")
	case action == InstallPlugin && !onHost:
		return fault.New(fault.Forbidden,
			`Plugins are installed on the broker's host only, with "nexusd plugin install".`)
	case action == ResetOwner && !onHost:
		return fault.New(fault.Forbidden,
			`The owner's account is set up and recovered on the broker's host only, with "nexusd admin".`)
	}
	return nil
}

// Owner describes the owner's account and its sign-ins.
func (s *Session) Owner() owner.Summary { return s.parts.Owner.Summary() }

// ResetOwner sets up or recovers the owner's account.
func (s *Session) ResetOwner(ctx context.Context, reset owner.Reset) (owner.Link, error) {
	if err := s.Authorize(ResetOwner); err != nil {
		return owner.Link{}, err
	}
	return s.parts.Owner.Reset(ctx, s.actor, reset)
}

// EndSignIn signs one browser out.
func (s *Session) EndSignIn(id string) error { return s.parts.Owner.End(s.actor, id) }

// Approvals lists the calls that need a decision.
func (s *Session) Approvals() []approval.Call { return s.parts.Approvals.List() }

// Decide lets a waiting call run, or fails it.
func (s *Session) Decide(id string, allow bool) (approval.Call, error) {
	return s.parts.Approvals.Decide(s.actor, id, allow)
}

// AllowTool lets a call run, and for an hour its credential's other calls of that tool on that node.
func (s *Session) AllowTool(id string) (approval.Allowance, error) {
	return s.parts.Approvals.AllowTool(s.actor, id)
}

// Allowances lists what credentials may call without asking.
func (s *Session) Allowances() []approval.Allowance { return s.parts.Approvals.Allowances() }

// RevokeAllowance ends an allowance.
func (s *Session) RevokeAllowance(id string) (approval.Allowance, error) {
	return s.parts.Approvals.Revoke(s.actor, id)
}

// RecentAudit returns the latest records that match, oldest first.
func (s *Session) RecentAudit(q audit.Query) (audit.Page, error) {
	return s.parts.Audit.Recent(s.acrossRenames(q))
}

func (s *Session) acrossRenames(q audit.Query) audit.Query {
	if node, err := s.parts.Fleet.Find(q.Node); err == nil {
		q.NodeID = node.ID
	}
	return q
}

// AuditAfter returns the matching records that follow the cursor of an earlier page.
func (s *Session) AuditAfter(cursor int64, q audit.Query) (audit.Page, error) {
	return s.parts.Audit.After(cursor, s.acrossRenames(q))
}

// BrowseAudit goes back through the matching records, from a page's Older or else from the newest.
func (s *Session) BrowseAudit(from string, q audit.Query) (audit.BrowseResult, error) {
	return s.parts.Audit.Browse(from, s.acrossRenames(q))
}

// RunDoctor checks the broker, its public URL and its nodes. A wait of zero means the default.
func (s *Session) RunDoctor(ctx context.Context, waitMS int64) (diag.Report, error) {
	if maxMS := diag.MaxWait.Milliseconds(); waitMS < 0 || waitMS > maxMS {
		return diag.Report{}, fault.New(fault.InvalidArgument, "wait_ms must be from 1 to %d.", maxMS)
	}
	record := audit.Record{Time: time.Now(), Who: s.actor.Name, WhoID: s.actor.ID, Action: "doctor"}
	report, err := s.parts.Doctor(ctx, cmp.Or(time.Duration(waitMS)*time.Millisecond, diag.DefaultWait))
	record.Finish(err)
	s.parts.Audit.Add(record) // not Commit: a full disk must not swallow the report that names it
	return report, err
}

// Plugins lists the plugins.
func (s *Session) Plugins() []pluginhost.Info { return s.parts.Plugins.List() }

// Plugin describes a plugin.
func (s *Session) Plugin(name string) (pluginhost.Info, error) { return s.parts.Plugins.Info(name) }

// InstallPlugin installs or upgrades the plugin whose executable, or whose folder as a tar, is program.
func (s *Session) InstallPlugin(ctx context.Context, program io.Reader) (pluginhost.Info, error) {
	if err := s.Authorize(InstallPlugin); err != nil {
		return pluginhost.Info{}, err
	}
	return s.parts.Plugins.Install(ctx, s.actor, program)
}

// InspectPlugin describes what InstallPlugin would install. It runs the program, so it needs the same right.
func (s *Session) InspectPlugin(ctx context.Context, program io.Reader) (pluginhost.Info, error) {
	if err := s.Authorize(InstallPlugin); err != nil {
		return pluginhost.Info{}, err
	}
	return s.parts.Plugins.Inspect(ctx, s.actor, program)
}

// PluginLog returns up to limit of a plugin's newest lines of output that come after a cursor.
func (s *Session) PluginLog(name string, after int64, limit int) (pluginhost.LogPage, error) {
	return s.parts.Plugins.Log(name, after, limit)
}

// ControlPlugin restarts, enables or disables a plugin.
func (s *Session) ControlPlugin(ctx context.Context, name, action string) (pluginhost.Info, error) {
	if err := s.parts.Plugins.Control(ctx, s.actor, name, action); err != nil {
		return pluginhost.Info{}, err
	}
	return s.Plugin(name)
}

// RemovePlugin uninstalls a plugin. With purge it deletes the plugin's data too.
func (s *Session) RemovePlugin(ctx context.Context, name string, purge bool) error {
	return s.parts.Plugins.Remove(ctx, s.actor, name, purge)
}

// RunCommand runs a plugin's command, whose user is at terminal.
func (s *Session) RunCommand(
	ctx context.Context, plugin string, start *pb.CommandStart, terminal hostcore.Terminal,
) error {
	return s.parts.Plugins.RunCommand(ctx, s.actor, plugin, start, terminal)
}

// Settings returns a plugin's settings, without its secrets.
func (s *Session) Settings(plugin string) (hostcore.Settings, error) {
	return s.parts.Plugins.Settings(plugin)
}

// ChangeSettings changes a plugin's settings; null resets one. Unless confirmed, it stops at the plugin's warning.
func (s *Session) ChangeSettings(ctx context.Context, plugin string, changes map[string]mcp.Raw, confirmed bool) error {
	if !confirmed {
		if err := s.parts.Plugins.CheckSettings(ctx, plugin, changes); err != nil {
			return err
		}
	}
	return s.parts.Plugins.Configure(ctx, s.actor, plugin, changes)
}

// TestsSettings reports whether a plugin can try settings before they are saved.
func (s *Session) TestsSettings(plugin string) bool { return s.parts.Plugins.TestsSettings(plugin) }

// TestSettings has a plugin try what ChangeSettings would save. It stops at the same warning, since a test too could
// give a stored key away.
func (s *Session) TestSettings(
	ctx context.Context, plugin string, changes map[string]mcp.Raw, confirmed bool,
) (report string, err error) {
	if !confirmed {
		if err := s.parts.Plugins.CheckSettings(ctx, plugin, changes); err != nil {
			return "", err
		}
	}
	return s.parts.Plugins.TestSettings(ctx, s.actor, plugin, changes)
}

// Permissions lists those that plugins offer to a protocol.Token or a protocol.Node.
func (s *Session) Permissions(holder string) []pluginhost.Permission {
	return s.parts.Plugins.Permissions(holder)
}

// SharedData lists the plugins for which PLUGIN.read and PLUGIN.write open something.
func (s *Session) SharedData() []pluginhost.Offer { return s.parts.Plugins.Offers() }

// Pages lists the plugins' console pages. It needs no session, because a sign-in may lead only to a known page.
func (s *Service) Pages() []pluginhost.Page { return s.Plugins.Pages() }

// PluginDataVersion grows with each batch that a plugin writes.
func (s *Session) PluginDataVersion(name string) (uint64, error) {
	return s.parts.Plugins.DataVersion(name)
}

// ServePage passes the request for a console page to its plugin.
func (s *Session) ServePage(w http.ResponseWriter, r *http.Request, page pluginhost.Page) error {
	return s.parts.Plugins.ServePage(w, r, page, s.actor)
}
