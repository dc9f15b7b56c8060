package authz

import (
	"fmt"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed/check"
)

func signIn(id string, role Role) Actor { return Actor{User: User{ID: id, Role: role}, Manages: true} }

func TestWhatAMemberMayChangeOfANode(t *testing.T) {
	lent := Node{ID: "lent", UserID: "ada"}
	for _, c := range []struct {
		node    Node
		edit    NodeEdit
		refusal string
	}{
		{ownNode, NodeEdit{Presents: true}, ""},
		{lent, NodeEdit{}, ""},
		{lent, NodeEdit{Presents: true}, "rename or describe a shared node"},
		{ownNode, NodeEdit{Shares: true}, "share a node"},
		{ownNode, NodeEdit{Tags: true}, "tags"},
		{ownNode, NodeEdit{Overrules: true}, "an admin has disabled"},
		{ownNode, NodeEdit{OpensShared: true}, "shared data"},
		{othersNode, NodeEdit{}, "another user's"},
	} {
		err := signIn("ada", Member).CheckEdit(c.node, c.edit)
		check.Equal(t, fmt.Sprintf("%+v is allowed", c), err == nil, c.refusal == "")
		check.Contains(t, fmt.Sprint(err), c.refusal)
		check.Equal(t, "an admin's", signIn("root", Admin).CheckEdit(c.node, c.edit), nil)
		check.Contains(t, fmt.Sprint(signIn("ada", Auditor).CheckEdit(c.node, c.edit)), "An auditor")
	}
}

func TestOnlyTheFirstAdminSeesWhatAPluginsOwnCallHolds(t *testing.T) {
	for _, id := range []string{FirstUser, "ada"} {
		for _, role := range []Role{Admin, Member, Auditor} {
			check.Equal(t, id+" as "+string(role), signIn(id, role).Allows(SeeContent, ""),
				id == FirstUser && role == Admin)
		}
	}
}
