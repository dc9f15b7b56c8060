package authz

import "github.com/nexusd/nexusd/internal/fault"

// NodeEdit has the parts of a change to a node that may need more than the right to Change it.
type NodeEdit struct {
	// Shares is set if it shares the node or takes that back, and Tags if it adds or removes any.
	Shares, Tags bool
	// Presents is set if it gives the node another name or description.
	Presents bool
	// Overrules is set if it enables a node that an admin has disabled.
	Overrules bool
	// OpensShared is set if it grants a permission for data that users share.
	OpensShared bool
}

// CheckEdit says whether the actor may make a change to a node. Others rely on a shared node's name, and their models
// read its description.
func (a Actor) CheckEdit(node Node, edit NodeEdit) error {
	if err := a.Check(Change, node.UserID); err != nil || a.Allows(Administer, "") {
		return err
	}
	var what string
	switch {
	case edit.Shares:
		what = "share a node, or take that back"
	case edit.Tags:
		what = "change a node's tags"
	case edit.Presents && !node.Personal:
		what = "rename or describe a shared node"
	case edit.Overrules:
		what = "enable a node that an admin has disabled"
	case edit.OpensShared:
		what = "open shared data to a node. You can open your own private data to it, once it is paired"
	default:
		return nil
	}
	return fault.New(fault.Forbidden, "Only an admin may %s.", what)
}
