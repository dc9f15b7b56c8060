package sso

import (
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
)

func (c Config) RoleOf(groups []string) authz.Role { return c.roleOf(groups) }

func (p *Provider) SetTimeout(d time.Duration) { p.timeout = d }
