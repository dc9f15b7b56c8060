package sso

import (
	"cmp"
	"context"
	"maps"
	"strings"

	"github.com/coreos/go-oidc/v3/oidc"
	"golang.org/x/oauth2"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
)

const (
	// maxSubject is the limit that OpenID Connect sets.
	maxSubject      = 255
	maxRefreshToken = 8 << 10
)

// Identity is what the provider says about someone. Only Issuer and Subject say who they are.
type Identity struct {
	Issuer, Subject string
	// Name is a suggestion, which its bearer may have chosen freely. It may be empty.
	Name string
	// Role is what their groups give, or "". It means nothing unless GroupsKnown is set.
	Role        authz.Role
	GroupsKnown bool
	// RefreshToken is empty if the provider gives none.
	RefreshToken string
	// Offline is set at a sign-in whose RefreshToken is meant to outlast the person's session at the provider.
	Offline bool
}

type claims map[string]any

// identify reads the ID token, which may be nil, and asks the userinfo endpoint for what that lacks.
func (p *Provider) identify(
	ctx context.Context, d *discovered, tokens *oauth2.Token, id *oidc.IDToken, subject string,
) (Identity, error) {
	said := claims{}
	if subject == "" || len(subject) > maxSubject || id != nil && (id.Subject != subject || id.Claims(&said) != nil) {
		return Identity{}, invalid("its ID token has no subject, or the wrong one")
	}
	_, hasGroups := said.groups(p.GroupsClaim)
	needsGroups := p.MapsGroups() && !hasGroups
	if d.UserInfoEndpoint() != "" && (needsGroups || said.name() == "") {
		more, err := p.userInfo(ctx, d, tokens, subject)
		if err == nil {
			maps.Copy(more, said)
			said = more
		} else if needsGroups { // an outage must not count as having no group
			return Identity{}, err
		}
	}
	groups, hasGroups := said.groups(p.GroupsClaim)
	// Providers leave an empty claim out. But one that is too long may be replaced by a reference.
	_, elsewhere := said.find("_claim_names." + p.GroupsClaim)
	return Identity{
		Issuer: p.Issuer, Subject: subject, Name: said.name(), RefreshToken: keepable(tokens.RefreshToken),
		Role: p.roleOf(groups), GroupsKnown: hasGroups || id != nil && !elsewhere,
	}, nil
}

func keepable(refreshToken string) string {
	if len(refreshToken) > maxRefreshToken {
		return ""
	}
	return refreshToken
}

func (p *Provider) userInfo(ctx context.Context, d *discovered, tokens *oauth2.Token, subject string) (claims, error) {
	said := claims{}
	info, err := d.UserInfo(ctx, oauth2.StaticTokenSource(tokens))
	if err == nil {
		err = info.Claims(&said)
	}
	if err != nil {
		return nil, p.failed("its userinfo endpoint", err)
	}
	if info.Subject != subject {
		return nil, invalid("its userinfo is about someone else")
	}
	return said, nil
}

// find takes a claim's name, which may have dots in it, or a path with dots between the names.
func (c claims) find(path string) (any, bool) {
	if value := c[path]; value != nil {
		return value, true
	}
	for i := range path {
		if inner, ok := c[path[:i]].(map[string]any); ok && path[i] == '.' {
			return claims(inner).find(path[i+1:])
		}
	}
	return nil, false
}

// groups takes a list of names or one name. That is never split, since a group's name may have spaces and commas.
func (c claims) groups(claim string) (groups []string, found bool) {
	value, found := c.find(claim)
	list, isList := value.([]any)
	if !isList {
		list = []any{value}
	}
	for _, item := range list {
		if group, ok := item.(string); ok {
			groups = append(groups, group)
		}
	}
	return groups, found
}

func (c claims) name() string {
	text := func(claim string) string {
		value, _ := c[claim].(string)
		local, _, _ := strings.Cut(value, "@")
		return strings.TrimSpace(local)
	}
	return cmp.Or(text("preferred_username"), text("email"), text("name"))
}
