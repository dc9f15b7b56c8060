package authz

import "github.com/nexusd/nexusd/internal/fault"

// Action is something that managing the broker needs a right for.
type Action int

// The actions. An object is a node, a token, a grant, a job, an approval, a sign-in or an audit record.
const (
	// Administer changes the broker itself: users, tags, sharing, plugins, settings, guards and the tool list.
	Administer Action = iota
	// Inspect reads what Administer changes, and the broker's health.
	Inspect
	// View sees that an object exists, and its state.
	View
	// Change makes, edits, decides or ends an object.
	Change
	// SeeContent reads a call's arguments or its result.
	SeeContent
	// UsePrivate reads or changes private data, such as notes, threads and vault keys.
	UsePrivate
	// KeepAccount changes a password or a second factor, or signs out.
	KeepAccount
	// UseHost bypasses sign-in or runs code as the broker: installing plugins, backups and account recovery.
	UseHost
)

// extent says whose objects a right covers.
type extent int

const (
	nobodys extent = iota
	own
	everybodys
)

// rights is the one table of what each role may do.
var rights = map[Role]map[Action]extent{
	Admin: {
		Administer: everybodys, Inspect: everybodys, View: everybodys, Change: everybodys, UseHost: everybodys,
		SeeContent: own, UsePrivate: own, KeepAccount: own,
	},
	Member:  {View: own, Change: own, SeeContent: own, UsePrivate: own, KeepAccount: own},
	Auditor: {Inspect: everybodys, View: everybodys, KeepAccount: own},
}

// Actor is who asks for an Action.
type Actor struct {
	User User
	// Manages is set for a sign-in, the API token and the local socket. No other credential manages anything.
	Manages bool
	// Delegated is set for a credential that someone else made for the user.
	Delegated bool
	// OnHost is set on the local socket.
	OnHost bool
}

// Allows reports whether the actor may do action to what belongs to the user with this id. What belongs to the broker
// has the id "".
func (a Actor) Allows(action Action, userID string) bool {
	if action == SeeContent && userID == "" { // a plugin's own call, which may quote anyone's
		return a.User.IsAdmin() && a.Allows(SeeContent, FirstUser)
	}
	personal := action == SeeContent || action == UsePrivate || action == KeepAccount
	if !a.Manages || a.User.Disabled || action == UseHost && !a.OnHost || personal && a.Delegated {
		return false
	}
	covers := rights[a.User.Role][action]
	return covers == everybodys || covers == own && userID == a.User.ID
}

// Check is Allows with an error that says why not. Where the actor may not even View an object, answer as if there were
// none instead.
func (a Actor) Check(action Action, userID string) error {
	switch covers := rights[a.User.Role][action]; {
	case a.Allows(action, userID):
		return nil
	case !a.Manages || a.User.Disabled:
		return fault.New(fault.Forbidden, "This credential cannot manage the broker. Sign in to do that.")
	case action == UseHost:
		return fault.New(fault.Forbidden,
			"Plugins are installed, backups made and accounts recovered on the broker's host only.")
	case a.User.Role == Auditor:
		return fault.New(fault.Forbidden, "An auditor reads the state and the audit log, and can do nothing else.")
	case covers == nobodys:
		return fault.New(fault.Forbidden, "Only an admin may do this.")
	case rights[Admin][action] == everybodys:
		return fault.New(fault.Forbidden, "Only an admin may do this for another user, or to what is another user's.")
	}
	return fault.New(fault.Forbidden, "This is private to another user.")
}

// SeesInside reports whether the actor may learn all of a node's servers and tools, beyond those that it may call.
func (a Actor) SeesInside(node Node) bool {
	return a.Allows(View, node.UserID) && (!node.Personal || node.UserID == a.User.ID)
}

// CheckRuntime says whether the actor may manage a node's servers, tasks and Skills, and read their logs.
func (a Actor) CheckRuntime(node Node) error {
	if a.Allows(Change, node.UserID) && !a.SeesInside(node) {
		return fault.New(fault.Forbidden,
			`This node is another user's, and is not shared. "nexusd node share" shares it.`)
	}
	if a.Allows(Change, node.UserID) && node.Private && node.isGuest(a.User.ID, a.Delegated) {
		return ErrPrivateNode
	}
	return a.Check(Change, node.UserID)
}

// Accepts reports whether the actor decides on the changes of a node's tools. Where others call them, an admin does.
func (a Actor) Accepts(node Node) bool {
	return a.Allows(Change, node.UserID) && a.SeesInside(node) && (node.Personal || a.Allows(Administer, ""))
}

// CheckCalls refuses a user for whom no token, grant or node could do anything.
func (u User) CheckCalls() error {
	switch {
	case u.Disabled:
		return fault.At("user", fault.New(fault.Conflict, `%q is disabled. "nexusd user enable" undoes that.`, u.Name))
	case !u.Acts():
		return fault.At("user", fault.New(fault.Conflict,
			"%q is an auditor, who can call nothing, and so has no tokens and no nodes.", u.Name))
	}
	return nil
}
