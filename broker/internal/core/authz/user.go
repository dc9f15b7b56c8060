package authz

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// FirstUser is the id of the user that every broker starts with. A stored record that names no user is theirs.
const FirstUser = protocol.FirstUser

// Role says what a user may manage, and whether a Reach limits their calls.
type Role string

// The roles.
const (
	Admin   Role = "admin"
	Member  Role = "member"
	Auditor Role = "auditor"
)

// Check refuses an unknown role.
func (r Role) Check() error {
	if r != Admin && r != Member && r != Auditor {
		return fault.At("role", fault.New(fault.InvalidArgument,
			"The role must be %s, %s or %s, not %.40q.", Admin, Member, Auditor, string(r)))
	}
	return nil
}

// HasReach reports whether a Reach limits the calls of this role.
func (r Role) HasReach() bool { return r == Member }

// User is a person, as far as decisions need to know. The zero User is nobody, and has no rights.
type User struct {
	ID        string    `json:"id"`
	Name      string    `json:"name"`
	Role      Role      `json:"role"`
	Disabled  bool      `json:"disabled"`
	CreatedAt time.Time `json:"created_at"`
	// Reach counts while the role is Member.
	Reach Reach `json:"reach"`
	// Invited is set in the Registry's copy, until they join.
	Invited bool `json:"-"`
}

// IsAdmin reports whether the user has an admin's rights at present. One who is only invited has none yet.
func (u User) IsAdmin() bool { return !u.Disabled && !u.Invited && u.Role == Admin }

// Acts reports whether anything may call tools for the user, or pair a node for them.
func (u User) Acts() bool { return !u.Disabled && (u.Role == Admin || u.Role == Member) }

// SharesNodes reports whether a node that the user pairs is shared from the start.
func (u User) SharesNodes() bool { return u.Role == Admin }

// Share is the name in which all of the user's credentials have one part of each limit together, and of the audit log.
// An admin has none, and each of their credentials has its own part.
func (u User) Share() string {
	if u.Role == Admin {
		return ""
	}
	return u.ID
}

// Suspends reports whether a node of the user's is cut off. An admin's shared nodes are the team's, and work on.
func (u User) Suspends(node Node) bool {
	return u.ID == "" || u.Disabled && (node.Personal || !u.SharesNodes())
}

// Reach is what a member may use besides their own nodes and their private data. Unlike a credential's scope, it has no
// nodes unless it names some, and no plugin's data unless it has a permission or names the tool.
type Reach struct {
	ScopeSpec
	AllNodes bool `json:"all_nodes"`
	// ToolsSetAt is when Tools was written. Its patterns mean the names that tools had then.
	ToolsSetAt time.Time `json:"tools_set_at,omitzero"`
}

func (r Reach) scope() *Scope {
	scope := r.Scope()
	scope.allNodes, scope.NamesAsOf = false, r.ToolsSetAt
	if r.AllNodes {
		scope.nodes = []string{anyNode}
	}
	return &scope
}

// Node is a node, as far as decisions need to know.
type Node struct {
	ID   string
	Tags []string
	// UserID is whose node it is. While it is Personal, nobody else reaches it.
	UserID   string
	Personal bool
	// Delegated is set once someone else has paired, shared or used it. Otherwise it is Private while it has a
	// permission for its user's private data.
	Delegated, Private bool
}

// noScope allows nothing, not even the built-in tools.
func noScope() Scope { return Scope{ReadOnly: true, excluded: []string{"*"}} }

// OnlyNode returns the scope of a request that the broker passes to one node for nobody in particular.
func OnlyNode(node Node) Scope {
	return Scope{allTools: true, nodes: []string{node.ID}, userID: node.UserID}
}

// Within returns what a credential with this scope may use when it acts for user. A delegated credential is one that
// someone else made for them.
func (s Scope) Within(user User, delegated bool) Scope {
	if !user.Acts() {
		return noScope()
	}
	s.userID, s.delegated = user.ID, delegated
	if user.Role == Admin {
		return s
	}
	s.Approve = s.Approve || user.Reach.Approve
	s.Compact = s.Compact || user.Reach.List == CompactList
	own := s
	s.own, s.reach = &own, user.Reach.scope()
	s.ReadOnly = s.ReadOnly || s.reach.ReadOnly
	s.Permissions = nil
	for _, permission := range own.Permissions {
		if s.reach.covers(permission) {
			s.Permissions = append(s.Permissions, permission)
		} else if plugin, writes := strings.CutSuffix(permission, "."+WritePermission); writes {
			if read := plugin + "." + ReadPermission; s.reach.covers(read) && !slices.Contains(own.Permissions, read) {
				s.Permissions = append(s.Permissions, read)
			}
		}
	}
	return s
}

// On returns the scope that judges the tools of a node. On a member's own node, their Reach takes nothing away.
func (s *Scope) On(node Node) *Scope {
	if s.own != nil && node.UserID == s.userID {
		return s.own
	}
	return s
}

// Widest returns the most that On returns for any node.
func (s *Scope) Widest() *Scope { return cmp.Or(s.own, s) }

// UserID returns the id of the user within whose rights the scope is, if there is one.
func (s *Scope) UserID() string { return s.userID }

// UserReaches reports whether the credential could reach a node, were its own scope wide enough.
func (s *Scope) UserReaches(node Node) bool {
	if node.Private && s.IsGuestOn(node) {
		return false
	}
	return node.UserID == s.userID || !node.Personal && (s.reach == nil || s.reach.selects(node))
}

// RunsNode reports whether the scope's user may use a node's runtime API, which can add servers to it. A member's Reach
// gives them only its tools.
func (s *Scope) RunsNode(node Node) bool { return s.reach == nil || node.UserID == s.userID }

// Private returns the scope that judges a plugin in which each user has data of their own.
func (s *Scope) Private() *Scope {
	switch {
	case s.userID == "" || s.delegated:
		return new(noScope())
	case s.own != nil:
		return s.own
	}
	return s
}
