package sso

import (
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/internal/wire"
)

// Config holds the --oidc flags. Start from DefaultConfig. Without an Issuer, single sign-on is off.
type Config struct {
	Issuer, ClientID, ClientSecret string
	// The groups that give each role.
	AdminGroups, MemberGroups, AuditorGroups []string
	// GroupsClaim is a claim's name, or a path such as "realm_access.roles".
	GroupsClaim string
	// Scopes replace those of usualScopes that the provider lists.
	Scopes []string
	// Prompt is sent as it is. Some providers give a refresh token only with "consent", and others refuse that.
	Prompt string
	// MaxAge is how long a user keeps their access after the provider last confirmed them.
	MaxAge time.Duration
}

// DefaultConfig has single sign-on off.
func DefaultConfig() Config { return Config{GroupsClaim: "groups", MaxAge: 7 * 24 * time.Hour} }

// Check refuses half a configuration. Its errors never quote the secret, nor an issuer that may hold one.
func (c Config) Check() error {
	if c.MaxAge < time.Second || c.MaxAge > 365*24*time.Hour {
		return fmt.Errorf("--oidc-max-age is %v, but must be from 1s to 365d", c.MaxAge)
	}
	var missing []string
	for _, flag := range [][2]string{
		{"--oidc-issuer", c.Issuer}, {"--oidc-client-id", c.ClientID}, {"--oidc-client-secret", c.ClientSecret},
	} {
		if flag[1] == "" {
			missing = append(missing, flag[0])
		}
	}
	issuer, err := url.Parse(c.Issuer)
	switch {
	case len(missing) == 3 && len(c.groups())+len(c.Scopes)+len(c.Prompt) == 0:
		return nil
	case len(missing) > 0:
		return fmt.Errorf("single sign-on also needs %s", strings.Join(missing, " and "))
	case err != nil || !protected(issuer) || issuer.User != nil || strings.ContainsAny(c.Issuer, "?#"):
		return errors.New("--oidc-issuer must be an https URL with no password or query, such as " +
			"https://id.example.com; http is for loopback only")
	case strings.Contains(c.Issuer, "/.well-known/"):
		return errors.New("--oidc-issuer is the part of the URL before /.well-known/")
	case c.GroupsClaim == "":
		return errors.New("--oidc-groups-claim is empty")
	case slices.ContainsFunc(c.groups(), func(group string) bool { return strings.TrimSpace(group) == "" }):
		return errors.New("a list of --oidc groups has an empty name")
	}
	return nil
}

// protected reports whether nobody on the network can read or change what is sent to a URL.
func protected(u *url.URL) bool {
	return u.Scheme == "https" && u.Hostname() != "" || u.Scheme == "http" && wire.IsLoopback(u.Hostname())
}

func (c Config) groups() []string {
	return slices.Concat(c.AdminGroups, c.MemberGroups, c.AuditorGroups)
}

// MapsGroups reports whether any group gives a role.
func (c Config) MapsGroups() bool { return len(c.groups()) > 0 }

// roleOf returns the first of admin, member and auditor that one of the groups gives, or "".
func (c Config) roleOf(groups []string) authz.Role {
	in := func(mapped []string) bool {
		return slices.ContainsFunc(mapped, func(g string) bool { return slices.Contains(groups, strings.TrimSpace(g)) })
	}
	switch {
	case in(c.AdminGroups):
		return authz.Admin
	case in(c.MemberGroups):
		return authz.Member
	case in(c.AuditorGroups):
		return authz.Auditor
	}
	return ""
}
