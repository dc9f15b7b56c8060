package admin

import (
	"context"
	"io"
	"net/http"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/internal/mcp"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
)

// Plugins lists the plugins.
func (s *Session) Plugins() ([]pluginhost.Info, error) {
	parts, err := s.open(authz.Inspect, "")
	if err != nil {
		return nil, err
	}
	list := parts.Plugins.List()
	for i := range list {
		list[i] = s.showPlugin(list[i])
	}
	return list, nil
}

// Plugin describes a plugin.
func (s *Session) Plugin(name string) (pluginhost.Info, error) {
	parts, err := s.open(authz.Inspect, "")
	if err != nil {
		return pluginhost.Info{}, err
	}
	info, err := parts.Plugins.Info(name)
	return s.showPlugin(info), err
}

// showPlugin keeps a plugin's output for those who may read its log.
func (s *Session) showPlugin(info pluginhost.Info) pluginhost.Info {
	if !s.Allows(authz.Administer, "") {
		info.Log = []string{}
	}
	return info
}

// InstallPlugin installs or upgrades the plugin whose executable, or whose folder as a tar, is program.
func (s *Session) InstallPlugin(ctx context.Context, program io.Reader) (pluginhost.Info, error) {
	parts, err := s.open(authz.UseHost, "")
	if err != nil {
		return pluginhost.Info{}, err
	}
	return parts.Plugins.Install(ctx, s.actor, program)
}

// InspectPlugin describes what InstallPlugin would install. It runs the program, so it needs the same right.
func (s *Session) InspectPlugin(ctx context.Context, program io.Reader) (pluginhost.Info, error) {
	parts, err := s.open(authz.UseHost, "")
	if err != nil {
		return pluginhost.Info{}, err
	}
	return parts.Plugins.Inspect(ctx, s.actor, program)
}

// PluginLog returns up to limit of a plugin's newest lines of output that come after a cursor. A plugin may print
// anything, so it is for those who chose to trust the plugin.
func (s *Session) PluginLog(name string, after int64, limit int) (pluginhost.LogPage, error) {
	parts, err := s.open(authz.Administer, "")
	if err != nil {
		return pluginhost.LogPage{}, err
	}
	return parts.Plugins.Log(name, after, limit)
}

// ControlPlugin restarts, enables or disables a plugin.
func (s *Session) ControlPlugin(ctx context.Context, name, action string) (pluginhost.Info, error) {
	parts, err := s.open(authz.Administer, "")
	if err != nil {
		return pluginhost.Info{}, err
	}
	if err := parts.Plugins.Control(ctx, s.actor, name, action); err != nil {
		return pluginhost.Info{}, err
	}
	return s.Plugin(name)
}

// RemovePlugin uninstalls a plugin. With purge it deletes the plugin's data too.
func (s *Session) RemovePlugin(ctx context.Context, name string, purge bool) error {
	parts, err := s.open(authz.Administer, "")
	if err != nil {
		return err
	}
	return parts.Plugins.Remove(ctx, s.actor, name, purge)
}

// RunCommand runs a plugin's command, whose user is at terminal. The plugin's host decides who may run which.
func (s *Session) RunCommand(
	ctx context.Context, plugin string, start *pb.CommandStart, terminal hostcore.Terminal,
) error {
	parts, err := s.openOwn(authz.Change)
	if err != nil {
		return err
	}
	return parts.Plugins.RunCommand(ctx, s.actor, plugin, start, terminal)
}

// Settings returns a plugin's settings, without its secrets.
func (s *Session) Settings(plugin string) (hostcore.Settings, error) {
	parts, err := s.open(authz.Inspect, "")
	if err != nil {
		return hostcore.Settings{}, err
	}
	return parts.Plugins.Settings(plugin)
}

// ChangeSettings changes a plugin's settings; null resets one. Unless confirmed, it stops at the plugin's warning.
func (s *Session) ChangeSettings(ctx context.Context, plugin string, changes map[string]mcp.Raw, confirmed bool) error {
	parts, err := s.open(authz.Administer, "")
	if err != nil {
		return err
	}
	if err := parts.Plugins.CheckFirstUsers(s.actor, plugin, changes); err != nil {
		return err
	}
	if !confirmed {
		if err := parts.Plugins.CheckSettings(ctx, plugin, changes); err != nil {
			return err
		}
	}
	return parts.Plugins.Configure(ctx, s.actor, plugin, changes)
}

// TestsSettings reports whether the actor can have a plugin try settings before they are saved.
func (s *Session) TestsSettings(plugin string) bool {
	parts, err := s.open(authz.Administer, "")
	return err == nil && parts.Plugins.TestsSettings(plugin)
}

// TestSettings has a plugin try what ChangeSettings would save. It stops at the same warning, since a test too could
// give a stored key away.
func (s *Session) TestSettings(
	ctx context.Context, plugin string, changes map[string]mcp.Raw, confirmed bool,
) (report string, err error) {
	parts, err := s.open(authz.Administer, "")
	if err != nil {
		return "", err
	}
	if err := parts.Plugins.CheckFirstUsers(s.actor, plugin, changes); err != nil {
		return "", err
	}
	if !confirmed {
		if err := parts.Plugins.CheckSettings(ctx, plugin, changes); err != nil {
			return "", err
		}
	}
	return parts.Plugins.TestSettings(ctx, s.actor, plugin, changes)
}

// Permissions lists those that plugins offer to a protocol.Token or a protocol.Node.
func (s *Session) Permissions(holder string) []pluginhost.Permission {
	parts, err := s.openOwn(authz.View)
	if err != nil {
		return nil
	}
	return parts.Plugins.Permissions(holder)
}

// Pages lists the plugins' console pages. It needs no session, because a sign-in may lead only to a known page.
func (s *Service) Pages() []pluginhost.Page { return s.Plugins.Pages() }

// PageVersion changes when a plugin's page may have changed for the user.
func (s *Session) PageVersion(page pluginhost.Page) (string, error) {
	parts, err := s.openOwn(authz.View)
	if err != nil {
		return "", err
	}
	return parts.Plugins.PageVersion(page, s.actor)
}

// ServePage passes the request for a console page to its plugin, whose host decides who may open which.
func (s *Session) ServePage(w http.ResponseWriter, r *http.Request, page pluginhost.Page) error {
	parts, err := s.openOwn(authz.Change)
	if err != nil {
		return err
	}
	return parts.Plugins.ServePage(w, r, page, s.actor)
}
