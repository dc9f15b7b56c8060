package api

import (
	"cmp"
	"net/http"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/internal/openapi"
)

// TokenList answers ListTokens.
type TokenList struct {
	Tokens []authn.Token `json:"tokens"`
}

// GrantList answers ListGrants.
type GrantList struct {
	Grants []authn.Grant `json:"grants"`
}

// ApprovalList answers ListApprovals.
type ApprovalList struct {
	Approvals []approval.Call `json:"approvals"`
}

// AllowanceList answers ListAllowances.
type AllowanceList struct {
	Allowances []approval.Allowance `json:"allowances"`
}

var tokenUser = []Param{{Name: "user", Description: "Whose token the name means, if not the caller's."}}

// token returns the id of a token if the request names its user, and otherwise idOrName.
func (r *request) token(idOrName string) (string, error) {
	if r.query("user") == "" {
		return idOrName, nil
	}
	token, err := r.admin.FindToken(r.query("user"), idOrName)
	return token.ID, err
}

// The routes that manage credentials, approvals and the owner's account.
var (
	ListTokens = Route[None, TokenList]{
		Pattern: "GET /v1/tokens", ID: "listTokens", Summary: "List the MCP tokens",
		serve: func(r *request, _ None) (TokenList, error) { return TokenList{r.admin.Tokens()}, nil },
	}
	CreateToken = Route[admin.TokenRequest, admin.NewToken]{
		Pattern: "POST /v1/tokens", ID: "createToken", Summary: "Make an MCP token, which is shown only now",
		Required: []string{"name"}, Status: http.StatusCreated,
		serve: func(r *request, body admin.TokenRequest) (admin.NewToken, error) { return r.admin.CreateToken(body) },
	}
	EditToken = Route[admin.ScopeChange, authn.Token]{
		Pattern: "PATCH /v1/tokens/{token}", ID: "editToken",
		Summary: "Change a token's scope or expiry, by id or name", Params: tokenUser,
		serve: func(r *request, change admin.ScopeChange) (authn.Token, error) {
			token, err := r.token(r.PathValue("token"))
			if err != nil {
				return authn.Token{}, err
			}
			return r.admin.EditToken(token, change)
		},
	}
	RevokeToken = Route[None, authn.Token]{
		Pattern: "DELETE /v1/tokens/{token}", ID: "revokeToken", Summary: "Revoke a token, by id or name",
		Params: tokenUser,
		serve: func(r *request, _ None) (authn.Token, error) {
			token, err := r.token(r.PathValue("token"))
			if err != nil {
				return authn.Token{}, err
			}
			return r.admin.RevokeToken(token)
		},
	}
	ListGrants = Route[None, GrantList]{
		Pattern: "GET /v1/grants", ID: "listGrants", Summary: "List the OAuth grants",
		serve: func(r *request, _ None) (GrantList, error) { return GrantList{r.admin.Grants()}, nil },
	}
	EditGrant = Route[admin.ScopeChange, authn.Grant]{
		Pattern: "PATCH /v1/grants/{grant}", ID: "editGrant", Summary: "Change a grant's scope or expiry",
		serve: func(r *request, change admin.ScopeChange) (authn.Grant, error) {
			return r.admin.EditGrant(r.PathValue("grant"), change)
		},
	}
	RevokeGrant = Route[None, authn.Grant]{
		Pattern: "DELETE /v1/grants/{grant}", ID: "revokeGrant", Summary: "Revoke a grant",
		serve: func(r *request, _ None) (authn.Grant, error) { return r.admin.RevokeGrant(r.PathValue("grant")) },
	}
	ListApprovals = Route[None, ApprovalList]{
		Pattern: "GET /v1/approvals", ID: "listApprovals", Summary: "List the calls that need a decision",
		serve: func(r *request, _ None) (ApprovalList, error) { return ApprovalList{r.admin.Approvals()}, nil },
	}
	AllowCall = Route[None, approval.Call]{
		Pattern: "POST /v1/approvals/{call}/allow", ID: "allowCall",
		Summary: "Let a waiting call run or, if its client has left, the identical call once",
		serve:   func(r *request, _ None) (approval.Call, error) { return r.admin.Decide(r.PathValue("call"), true) },
	}
	DenyCall = Route[None, approval.Call]{
		Pattern: "POST /v1/approvals/{call}/deny", ID: "denyCall", Summary: "Fail a waiting call",
		serve: func(r *request, _ None) (approval.Call, error) { return r.admin.Decide(r.PathValue("call"), false) },
	}
	AllowTool = Route[None, approval.Allowance]{
		Pattern: "POST /v1/approvals/{call}/allow-tool", ID: "allowTool",
		Summary: "Let a call run, and for an hour its credential's other calls of that tool on that node",
		serve:   func(r *request, _ None) (approval.Allowance, error) { return r.admin.AllowTool(r.PathValue("call")) },
	}
	ListAllowances = Route[None, AllowanceList]{
		Pattern: "GET /v1/allowances", ID: "listAllowances", Summary: "List what credentials may call without asking",
		serve: func(r *request, _ None) (AllowanceList, error) { return AllowanceList{r.admin.Allowances()}, nil },
	}
	RevokeAllowance = Route[None, approval.Allowance]{
		Pattern: "DELETE /v1/allowances/{id}", ID: "revokeAllowance", Summary: "End an allowance",
		serve: func(r *request, _ None) (approval.Allowance, error) {
			return r.admin.RevokeAllowance(r.PathValue("id"))
		},
	}
	GetOwner = Route[None, user.Summary]{
		Pattern: "GET /v1/owner", ID: "getOwner", Summary: "Show the caller's account and sign-ins",
		serve: func(r *request, _ None) (user.Summary, error) { return r.admin.Owner(), nil },
	}
	ResetOwner = Route[user.Reset, user.Link]{
		Pattern: "PUT /v1/owner", ID: "resetOwner",
		Summary: "Set up or recover the account; with no password, get a link", Auth: openapi.Host,
		decode: func(r *request, reset *user.Reset) error {
			return cmp.Or(r.admin.Check(authz.UseHost, ""), r.decode(reset)) // a refusal outranks a bad body
		},
		serve: func(r *request, reset user.Reset) (user.Link, error) {
			return r.admin.ResetOwner(r.Context(), reset)
		},
	}
	EndSignIn = Route[None, user.Summary]{
		Pattern: "DELETE /v1/owner/sign-ins/{id}", ID: "endSignIn", Summary: "End a sign-in",
		serve: func(r *request, _ None) (user.Summary, error) {
			err := r.admin.EndSignIn(r.PathValue("id"))
			return r.admin.Owner(), err
		},
	}
)
