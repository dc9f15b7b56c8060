package console

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/dustin/go-humanize/english"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/internal/mcp"
)

const (
	peoplePath = homePath + "/people"

	// nodesOfPerson is how many of a user's nodes their page lists.
	nodesOfPerson = 20
)

func registerPeoplePages(add func(string, handler, actions)) {
	add(peoplePath, needs(toInspect, showPeople), nil)
	add(peoplePath+"/invite", needs(toAdminister, showInviteForm), actions{"invite": invite})
	add(peoplePath+"/{user}", needs(toInspect, showPerson), actions{
		"save": savePerson, "enable": switchPerson, "disable": switchPerson, "remove": removePerson,
		"invite": inviteAgain, "revoke": revoke, "end": endSignIn,
	})
}

// roleChoice has the words for a role.
type roleChoice struct {
	Role               authz.Role
	Label, Description string
	// Reach describes a role that has none to set.
	Reach string
}

var roleChoices = []roleChoice{
	{authz.Member, "Member", "Pairs their own machines, and connects their own clients.", ""},
	{
		authz.Admin, "Admin", "Manages the broker, its people and its plugins, and uses all that is shared.",
		"All that is shared",
	},
	{authz.Auditor, "Auditor", "Reads the state and the audit log. Calls and changes nothing.", "Calls nothing"},
}

func describeRole(role authz.Role) roleChoice {
	if at := slices.IndexFunc(roleChoices, func(c roleChoice) bool { return c.Role == role }); at >= 0 {
		return roleChoices[at]
	}
	return roleChoice{Role: role, Label: string(role)}
}

// ReachOf says in a line what a user may call.
func (r *request) ReachOf(u authz.User) string {
	if !u.Role.HasReach() {
		return describeRole(u.Role).Reach
	}
	reach := u.Reach
	parts := []string{"Own machines only"}
	if reach.AllNodes {
		parts[0] = "Own and all shared machines"
	} else if len(reach.Nodes) > 0 {
		parts[0] = "Own machines and " + r.selectorNames(reach.Nodes)
	}
	add := func(applies bool, words string, list ...string) {
		if applies {
			parts = append(parts, words+strings.Join(list, ", "))
		}
	}
	add(len(reach.Tools) > 0, "Tools: ", reach.Tools...)
	add(len(reach.Permissions) > 0, "Also ", reach.Permissions...)
	add(reach.ReadOnly, "Only reads what is shared")
	add(reach.Approve, "Asks first")
	add(len(reach.Rates) > 0, "At most ", reach.Rates...)
	return strings.Join(parts, " · ")
}

func showPeople(r *request) error {
	all, words := r.admin.Users(), r.search()
	count := len(all)
	people, pager := paginate(r, slices.DeleteFunc(all, func(u user.Info) bool {
		return !strings.Contains(strings.ToLower(u.Name), words)
	}), 50)
	return r.show("people.html", map[string]any{"People": people, "Pager": pager, "All": count})
}

// rightsChoices is the data of the part "role and reach".
func (r *request) rightsChoices(u authz.User) map[string]any {
	data := r.scopeChoices(reachFormOf(u.Reach), r.admin.ReachChoices())
	data["ForReach"], data["Roles"], data["Role"] = true, roleChoices, authz.Role(r.Submitted("role", string(u.Role)))
	return data
}

// readReach returns how the form differs from was. The form hides the reach of a role that has none, so that stays.
func (r *request) readReach(was scopeForm) (admin.ReachChange, error) {
	if !authz.Role(r.PostFormValue("role")).HasReach() {
		return admin.ReachChange{}, nil
	}
	return readScopeForm(r.PostForm).reachChangeFrom(was)
}

func showInviteForm(r *request) error {
	return r.show("invite.html", r.rightsChoices(authz.User{Role: roleChoices[0].Role}))
}

func invite(r *request) (err error) {
	wanted := admin.InviteRequest{Name: r.PostFormValue("name"), Role: authz.Role(r.PostFormValue("role"))}
	// Someone who is invited again gets what the form shows, and keeps nothing else.
	earlier, _ := r.admin.FindUser(strings.TrimSpace(wanted.Name))
	if wanted.ReachChange, err = r.readReach(reachFormOf(earlier.Reach)); err != nil {
		return err
	}
	if err := r.admit(&wanted); err != nil {
		return err
	}
	return r.showInvitation(wanted)
}

func inviteAgain(r *request) error {
	person, err := r.admin.FindUser(r.PathValue("user"))
	if err != nil {
		return err
	}
	return r.showInvitation(admin.InviteRequest{Name: person.Name})
}

func (r *request) showInvitation(wanted admin.InviteRequest) error {
	invitation, err := r.admin.InviteUser(wanted)
	if err != nil {
		return atScopeField(err)
	}
	return r.show("invitation.html", invitation)
}

func showPerson(r *request) error {
	person, err := r.admin.FindUser(r.PathValue("user"))
	if err != nil {
		return err
	}
	// Its forms must reach this user, whoever has the name by then.
	if r.Method != http.MethodPost && r.PathValue("user") != person.ID {
		return r.redirect(peoplePath + "/" + person.ID)
	}
	nodes := slices.DeleteFunc(r.admin.Nodes(), func(n admin.Node) bool { return n.Record().UserID != person.ID })
	tokens := slices.DeleteFunc(r.admin.Tokens(), func(t authn.Token) bool { return t.UserID != person.ID })
	grants := slices.DeleteFunc(r.admin.Grants(), func(g authn.Grant) bool { return g.UserID != person.ID })
	data := r.rightsChoices(person.User)
	data["Person"] = person
	data["MayEquip"] = person.Acts() && person.Status != user.Suspended && r.MayChange(person.ID)
	data["Was"] = r.Submitted("was", string(mcp.Encode(reachFormOf(person.Reach))))
	data["Loss"] = describeLoss(nodes, len(tokens), len(grants))
	shown := min(len(nodes), nodesOfPerson)
	data["TheirNodes"], data["OtherNodes"] = describe(nodes[:shown]), len(nodes)-shown
	tokens, data["Pager"] = paginate(r, tokens, 50)
	data["Tokens"], data["Grants"] = r.describeTokens(tokens), r.describeGrants(grants)
	return r.show("person.html", data)
}

// describeLoss ends a sentence about the removal of a user who has these.
func describeLoss(nodes []admin.Node, tokens, grants int) string {
	var personal int
	for _, node := range nodes {
		if node.Record().Personal {
			personal++
		}
	}
	loss := fmt.Sprintf("deletes for good their sign-ins, %s, %s, %s and all their private data, "+
		"such as notes, live agents, threads and vault keys.", english.Plural(tokens, "token", ""),
		english.Plural(grants, "OAuth grant", ""), english.Plural(personal, "personal node", ""))
	if shared := len(nodes) - personal; shared > 0 {
		loss += " An admin takes over their " + english.Plural(shared, "shared node", "") + "."
	}
	return loss
}

// savePerson sends only what differs from the form as it was opened, so that it undoes no other edit.
func savePerson(r *request) (err error) {
	var was scopeForm
	if json.Unmarshal([]byte(r.PostFormValue("was")), &was) != nil {
		return errBadForm
	}
	var change admin.UserChange
	if name := r.PostFormValue("name"); name != r.Was("name", "") {
		change.Name = &name
	}
	if role := r.PostFormValue("role"); role != r.Was("role", "") {
		change.Role = authz.Role(role)
	}
	change.ReachChange, err = r.readReach(was)
	if err := cmp.Or(err, r.admit(&change)); err != nil {
		return err
	}
	if change.IsZero() {
		return r.reload(nil, "Nothing was changed.")
	}
	const saved = "It is saved, and applies already."
	_, err = r.admin.EditUser(r.PathValue("user"), change)
	if err == nil && !r.Inspects() { // they changed their own role
		return r.finish(nil, homePath, saved)
	}
	return r.reload(atScopeField(err), saved)
}

func switchPerson(r *request) error {
	action := r.PostFormValue("do")
	person, err := r.admin.EditUser(r.PathValue("user"), admin.UserChange{Disabled: new(action == "disable")})
	return r.reload(err, person.Name+" is "+action+"d.")
}

func removePerson(r *request) error {
	person, err := r.admin.RemoveUser(r.Context(), r.PathValue("user"))
	return r.finish(err, peoplePath, person.Name+" is removed.")
}
