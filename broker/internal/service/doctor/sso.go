package doctor

import (
	"context"
	"errors"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/core/sso"
	"github.com/nexusd/nexusd/internal/diag"
)

const ssoCheck diag.Check = "sso"

// checkProvider takes nil while single sign-on is off, and then says nothing.
func checkProvider(ctx context.Context, p *sso.Provider) findings {
	if p == nil {
		return nil
	}
	scopes, err := p.Probe(ctx)
	if refusal, ok := errors.AsType[*sso.Refusal](err); ok {
		return findings{ssoCheck.Failed(
			"Check --oidc-issuer, and that this machine reaches the provider and trusts its certificate. Passwords "+
				`and "nexusd admin recover" work meanwhile.`,
			"%s The redirect URI to register is %s", refusal.Fault.Message, p.RedirectURI)}
	}
	return findings{ssoCheck.Passed("%s answers, and is asked for the scopes %q. The redirect URI to register is %s",
		p.Issuer, strings.Join(scopes, " "), p.RedirectURI)}
}
