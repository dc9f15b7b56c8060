package authn

import (
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

const (
	// maxHeld bounds an admin's tokens, and likewise their grants.
	maxHeld = 10_000
	// These bound the memory that another user's can take.
	maxHeldInShare = 500
	maxScopeBytes  = 8 << 10
)

func (r *Registry) hasShare(userID string) bool {
	user, _ := r.User(userID)
	return user.Share() != ""
}

// checkRoom refuses a user's next token or grant if it is too large, or they have too many of its kind. It needs
// r.changing.
func (r *Registry) checkRoom(userID string, scope authz.ScopeSpec, grant bool) error {
	held, limit := 0, maxHeld
	if r.hasShare(userID) {
		limit = maxHeldInShare
	}
	for _, c := range r.byID {
		if c.UserID == userID && c.isGrant() == grant {
			held++
		}
	}
	if held >= limit {
		return fault.New(fault.RateLimited, "This user can have %d tokens, and as many grants. Revoke some.", limit)
	}
	return r.checkSize(userID, authz.ScopeSpec{}, scope)
}

// checkSize lets a scope shrink that was written while its user was an admin.
func (r *Registry) checkSize(userID string, before, after authz.ScopeSpec) error {
	if r.hasShare(userID) && len(mcp.Encode(after)) > max(maxScopeBytes, len(mcp.Encode(before))) {
		return fault.New(fault.InvalidArgument,
			"The scope of a member's token or grant can have %d KiB. Use tags, or patterns such as read_*.",
			maxScopeBytes>>10)
	}
	return nil
}
