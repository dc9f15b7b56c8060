package admin

import (
	"context"
	"io"
	"net/http"

	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/internal/mcp"
)

// Plugins lists the plugins.
func (s *Session) Plugins() []pluginhost.Info { return s.parts.Plugins.List() }

// Plugin describes a plugin.
func (s *Session) Plugin(name string) (pluginhost.Info, error) { return s.parts.Plugins.Info(name) }

// InstallPlugin installs or upgrades the plugin whose executable is program.
func (s *Session) InstallPlugin(ctx context.Context, program io.Reader) (pluginhost.Info, error) {
	if err := s.Authorize(InstallPlugin); err != nil {
		return pluginhost.Info{}, err
	}
	return s.parts.Plugins.Install(ctx, s.actor, program)
}

// ControlPlugin restarts, enables or disables a plugin.
func (s *Session) ControlPlugin(ctx context.Context, name, action string) (info pluginhost.Info, err error) {
	switch action {
	case "restart":
		err = s.parts.Plugins.Restart(ctx, s.actor, name)
	case "enable":
		err = s.parts.Plugins.Enable(ctx, s.actor, name)
	case "disable":
		err = s.parts.Plugins.Disable(ctx, s.actor, name)
	default:
		err = fault.New(fault.NotFound, "A plugin can be told to restart, enable or disable.")
	}
	if err != nil {
		return info, err
	}
	return s.Plugin(name)
}

// RemovePlugin uninstalls a plugin. With purge it deletes the plugin's data too.
func (s *Session) RemovePlugin(ctx context.Context, name string, purge bool) error {
	return s.parts.Plugins.Remove(ctx, s.actor, name, purge)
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

// Permissions lists those that plugins offer to a protocol.Token or a protocol.Node.
func (s *Session) Permissions(holder string) []pluginhost.Permission {
	return s.parts.Plugins.Permissions(holder)
}

// SharedData lists the plugins for which PLUGIN.read and PLUGIN.write open something.
func (s *Session) SharedData() []pluginhost.Offer { return s.parts.Plugins.Offers() }

// Pages lists the plugins' console pages. It needs no session, because a sign-in may lead only to a known page.
func (s *Service) Pages() []pluginhost.Page { return s.Plugins.Pages() }

// ServePage passes the request for a console page to its plugin.
func (s *Session) ServePage(w http.ResponseWriter, r *http.Request, page pluginhost.Page) error {
	return s.parts.Plugins.ServePage(w, r, page, s.actor)
}
