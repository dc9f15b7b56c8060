package admin

import (
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/internal/fault"
)

// Identity says which broker a credential reaches, and as whom.
type Identity struct {
	URL    string     `json:"url"`
	User   string     `json:"user"`
	UserID string     `json:"user_id"`
	Role   authz.Role `json:"role"`
	// ID is the credential's, as the audit log has it. ExpiresAt is set for that of "nexusd login".
	ID        string    `json:"id"`
	ExpiresAt time.Time `json:"expires_at,omitzero"`
	// LoginCommand signs another machine's command line in.
	LoginCommand string `json:"login_command"`
	// Now is the time on the broker's clock.
	Now time.Time `json:"now"`
}

// Identity describes the session's own credential.
func (s *Session) Identity() (Identity, error) {
	parts, err := s.openOwn(authz.View)
	if err != nil {
		return Identity{}, err
	}
	user := s.User()
	me := Identity{
		URL: parts.PublicURL, User: user.Name, UserID: user.ID, Role: user.Role, ID: s.actor.ID,
		ExpiresAt: parts.Users.LoginExpiry(s.actor), LoginCommand: "nexusd login " + parts.PublicURL,
		Now: time.Now().UTC(),
	}
	if parts.CAPin != "" {
		me.LoginCommand += " --ca-pin " + parts.CAPin
	}
	return me, nil
}

// LogOut ends the session's own login, and describes what it was.
func (s *Session) LogOut() (Identity, error) {
	me, err := s.Identity()
	if err != nil {
		return me, err
	}
	if me.ExpiresAt.IsZero() {
		return me, fault.New(fault.InvalidArgument, `This route ends only a credential of "nexusd login".`)
	}
	return me, s.EndSignIn(me.ID)
}

// PluginCommands returns what the installed plugins add to the command line. Each run is authorized by itself.
func (s *Session) PluginCommands() (pluginhost.Commands, error) {
	parts, err := s.openOwn(authz.View)
	if err != nil {
		return nil, err
	}
	return parts.Plugins.Commands(), nil
}
