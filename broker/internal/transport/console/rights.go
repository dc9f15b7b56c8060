package console

import (
	"crypto/sha256"
	"fmt"
	"slices"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

// Pages ask these questions to leave out what their user cannot use. Package authz answers them, and each operation
// checks again for itself.

// right says why a sign-in may not open a page, or returns nil.
type right func(*request) error

func toAdminister(r *request) error { return r.admin.Check(authz.Administer, "") }
func toInspect(r *request) error    { return r.admin.Check(authz.Inspect, "") }

// toAct is the right to have tokens and nodes of one's own, and to call tools.
func toAct(r *request) error { return r.admin.Check(authz.Change, r.Me().ID) }

// needs refuses a page without a right.
func needs(check right, serve handler) handler {
	return func(r *request) error {
		if err := check(r); err != nil {
			return err
		}
		return serve(r)
	}
}

// Me is the user who is signed in.
func (r *request) Me() authz.User { return r.admin.User() }

// Administers reports whether the user may change the broker itself.
func (r *request) Administers() bool { return r.admin.Allows(authz.Administer, "") }

// Inspects reports whether the user may read the state of the broker itself.
func (r *request) Inspects() bool { return r.admin.Allows(authz.Inspect, "") }

// Acts reports whether the user has the right toAct.
func (r *request) Acts() bool { return r.MayChange(r.Me().ID) }

// MayChange reports whether the user may change what belongs to the one with this id.
func (r *request) MayChange(userID string) bool { return r.admin.Allows(authz.Change, userID) }

// Reaches reports whether the user's calls may go to a node.
func (r *request) Reaches(node fleet.Info) bool { return r.checkReach(node.Record) == nil }

func (r *request) checkReach(node fleet.Record) error {
	if r.SignIn.Scope().AllowsNode(node.Authz()) {
		return nil
	}
	if node.Private && !node.Personal {
		return authz.ErrPrivateNode
	}
	return fault.New(fault.Forbidden, "The node %q is not shared with you.", node.Name)
}

// ManagesServers reports whether the user may ask a node for its servers, tasks and Skills.
func (r *request) ManagesServers(node fleet.Info) bool { return r.checkRuntime(node.Record) == nil }

func (r *request) checkRuntime(node fleet.Record) error {
	return r.SignIn.Actor().CheckRuntime(node.Authz())
}

// SeesTools reports whether the user is told of any of a node's tools.
func (r *request) SeesTools(node fleet.Info) bool {
	return r.SignIn.Actor().SeesInside(node.Authz()) || r.Reaches(node)
}

// Refused reports whether the page is refused to its user.
func (r *request) Refused() bool {
	return r.SignIn != nil && fault.Is(r.problem, fault.Forbidden) && r.SeveralUsers()
}

// Rights changes with the user, their role and their reach, upon which the script loads the whole page again.
func (r *request) Rights() string {
	if r.SignIn == nil {
		return ""
	}
	me := r.Me()
	sum := sha256.Sum256(mcp.Encode([]any{me.ID, me.Role, me.Reach}))
	return fmt.Sprintf("%x", sum[:8])
}

// SeveralUsers reports whether pages have a reason to mention users.
func (r *request) SeveralUsers() bool { return r.admin.SeveralUsers() }

// SeesOthers reports whether lists can hold what belongs to other users.
func (r *request) SeesOthers() bool { return r.admin.Allows(authz.View, "") && r.SeveralUsers() }

// Whose returns the name of an object's user, or nothing where all objects are the reader's own.
func (r *request) Whose(name string) string {
	if r.SeesOthers() {
		return name
	}
	return ""
}

// Belonging says whose a node is, and whether it is shared. It is empty on a broker with one user.
func (r *request) Belonging(node fleet.Info) string {
	whose := node.User
	switch {
	case !r.SeveralUsers():
		return ""
	case node.UserID == r.Me().ID:
		whose = "Yours"
	case !r.SeesOthers():
		return "Shared with you"
	}
	if node.Personal {
		return whose + ", personal"
	}
	return whose + ", shared"
}

// UserChoices are the options of the filter "user". Whatever it has chosen is among them.
func (r *request) UserChoices() (choices []choice) {
	for _, u := range r.admin.Users() {
		choices = append(choices, choice{u.ID, u.Name})
	}
	chosen := r.Query("user")
	if chosen != "" && !slices.ContainsFunc(choices, func(c choice) bool { return c.Value == chosen }) {
		choices = append(choices, choice{chosen, chosen})
	}
	return choices
}

// ofChosenUser keeps the objects of the user whom the filter "user" names, if it names one.
func ofChosenUser[T any](r *request, objects []T, userID func(T) string) []T {
	if r.Query("user") == "" {
		return objects
	}
	chosen, err := r.admin.FindUser(r.Query("user"))
	return slices.DeleteFunc(objects, func(object T) bool { return err != nil || userID(object) != chosen.ID })
}

// userPicker is the data of the part "user picker": for whom a form makes something, and for whom else it could.
type userPicker struct {
	*request
	Holder user.Info
	Others []choice
}

func (r *request) pickUser() (picker userPicker, err error) {
	picker.request = r
	if named := r.Query("user"); named == "" {
		picker.Holder, err = r.admin.Me()
	} else if picker.Holder, err = r.admin.FindUser(named); err == nil {
		err = picker.Holder.CheckCalls()
	}
	for _, u := range r.admin.Users() {
		if u.ID != picker.Holder.ID && u.Acts() && r.MayChange(u.ID) {
			picker.Others = append(picker.Others, choice{u.ID, u.Name})
		}
	}
	return picker, err
}
