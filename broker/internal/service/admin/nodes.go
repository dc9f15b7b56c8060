package admin

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/fault"
)

// Node is a node as one actor sees it. It is for reading.
type Node struct {
	*fleet.Node
	viewer *authn.Principal
}

// SeenWhole reports whether the viewer sees all of the node's servers and tools.
func (n Node) SeenWhole() bool { return n.viewer.Actor().SeesInside(n.Record().Authz()) }

// Offer has, unless the node is SeenWhole, only the tools that the viewer may call, and the names of their servers.
func (n Node) Offer() *fleet.Offer {
	offer := n.Node.Offer()
	if n.SeenWhole() {
		return offer
	}
	node, scope := n.Record().Authz(), n.viewer.Scope()
	set := &catalog.Set{Servers: []catalog.Server{}, Rejected: []catalog.RejectedTool{}}
	counts := map[string]int{}
	for _, tool := range offer.Tools {
		if tool.Available() && scope.AllowsOnNode(node, &tool) {
			set.Tools = append(set.Tools, tool)
			counts[tool.Server]++
		}
	}
	for _, server := range offer.Servers {
		if count := counts[server.Name]; count > 0 {
			bare := catalog.Server{Name: server.Name, Status: server.Status, ToolCount: count}
			set.Servers = append(set.Servers, bare)
		}
	}
	return &fleet.Offer{Version: offer.Version, OS: offer.OS, Arch: offer.Arch, Set: set}
}

// Info describes the node with that Offer.
func (n Node) Info() fleet.Info { return n.InfoWith(n.Offer()) }

// sees reports whether the actor may know of a node: by managing it, or by reaching it with calls.
func (s *Session) sees(node *fleet.Node) bool {
	record := node.Record()
	return s.Allows(authz.View, record.UserID) || record.Enabled && s.actor.Scope().AllowsNode(record.Authz())
}

// Nodes lists the nodes that the actor manages or reaches.
func (s *Session) Nodes() (nodes []Node) {
	parts, err := s.openOwn(authz.View)
	if err != nil {
		return nil
	}
	for _, node := range parts.Fleet.Nodes() {
		if s.sees(node) {
			nodes = append(nodes, Node{node, s.actor})
		}
	}
	return nodes
}

// FindNode returns one of Nodes, by id or name.
func (s *Session) FindNode(idOrName string) (Node, error) {
	parts, err := s.openOwn(authz.View)
	if err != nil {
		return Node{}, err
	}
	node, err := parts.Fleet.FindAs(s.actor.Actor(), idOrName)
	if err != nil {
		return Node{}, err
	}
	if !s.sees(node) {
		return Node{}, fleet.ErrNoNode(idOrName)
	}
	return Node{node, s.actor}, nil
}

// Node describes a node, by id or name.
func (s *Session) Node(idOrName string) (fleet.Info, error) {
	node, err := s.FindNode(idOrName)
	if err != nil {
		return fleet.Info{}, err
	}
	return node.Info(), nil
}

// Describe describes those of the nodes that the actor may know of.
func (s *Session) Describe(nodes []*fleet.Node) (infos []fleet.Info) {
	for _, node := range nodes {
		if s.sees(node) {
			infos = append(infos, Node{node, s.actor}.Info())
		}
	}
	return infos
}

// openNode is open for a change to a node.
func (s *Session) openNode(idOrName string) (*Service, Node, error) {
	node, err := s.FindNode(idOrName)
	if err != nil {
		return nil, node, err
	}
	parts, err := s.open(authz.Change, node.Record().UserID)
	return parts, node, err
}

// ChangeNode changes a node. Node.Apply knows which changes need an admin.
func (s *Session) ChangeNode(idOrName string, change fleet.Change) (fleet.Info, error) {
	parts, node, err := s.openNode(idOrName)
	if err != nil {
		return fleet.Info{}, err
	}
	offered := parts.Plugins.NodePermissionNames()
	check := func(name string) error { return s.CheckGrant(node.Record(), name) }
	barred := func(name string) bool { return parts.Plugins.OpensPrivateData(name) && check(name) != nil }
	if change.AllowAll {
		change.Allow = append(change.Allow, slices.DeleteFunc(slices.Clone(offered), barred)...)
	}
	// What a removed plugin offered can still be taken back.
	held := func(name string) bool { return slices.Contains(node.Record().Permissions, name) }
	for _, name := range slices.Concat(change.Allow, slices.DeleteFunc(slices.Clone(change.Disallow), held)) {
		if !slices.Contains(offered, name) {
			return fleet.Info{}, fault.New(fault.InvalidArgument,
				"No plugin offers nodes the permission %.100q. They offer: %s.",
				name, cmp.Or(strings.Join(offered, ", "), "none"))
		}
	}
	for _, name := range change.Allow {
		if err := check(name); err != nil {
			return fleet.Info{}, err
		}
	}
	if err := node.Apply(s.actor, change); err != nil {
		return fleet.Info{}, err
	}
	return node.Info(), nil
}

// CheckGrant says whether the actor may grant a node a permission.
func (s *Session) CheckGrant(node fleet.Record, permission string) error {
	parts, err := s.open(authz.Change, node.UserID)
	switch {
	case err != nil:
		return err
	case parts.Plugins.OpensPrivateData(permission):
		return s.actor.Actor().CheckOpensPrivateData(node.Authz(), permission)
	}
	return s.actor.Actor().CheckEdit(node.Authz(), authz.NodeEdit{OpensShared: true})
}

// RemoveNode closes a node's link and forgets it.
func (s *Session) RemoveNode(idOrName string) (fleet.Info, error) {
	_, node, err := s.openNode(idOrName)
	if err == nil {
		err = node.Remove(s.actor)
	}
	if err != nil {
		return fleet.Info{}, err
	}
	return node.Info(), nil
}

// Pairing is a code that pairs one node, with the commands that spend it.
type Pairing struct {
	Code string `json:"code"`
	// User is whose node it will be.
	User      string    `json:"user"`
	Endpoint  string    `json:"endpoint"`
	ExpiresAt time.Time `json:"expires_at"`
	Command   string    `json:"command"`
	CAPin     string    `json:"ca_pin,omitempty"`
	// AgentDockCommand is Command for AgentDock, which gets the Permissions.
	AgentDockCommand string   `json:"agentdock_command"`
	Permissions      []string `json:"permissions,omitempty"`
}

// CreatePairing makes a pairing code for a user's node, or with no name for the actor's. With trust, an AgentDock gets
// every permission that plugins now offer to nodes, as far as it could use them.
func (s *Session) CreatePairing(forUser string, trust bool) (Pairing, error) {
	parts, user, err := s.actFor(forUser)
	if err != nil {
		return Pairing{}, err
	}
	pairing := Pairing{User: user.Name, Endpoint: parts.PublicURL, CAPin: parts.CAPin}
	if trust {
		future := authz.Node{UserID: user.ID}
		if err := s.actor.Actor().CheckEdit(future, authz.NodeEdit{OpensShared: true}); err != nil {
			return Pairing{}, fault.At("trust", err)
		}
		bounds := s.boundsOf(parts, s.actor.HolderFor(user.ID))
		pairing.Permissions = slices.DeleteFunc(parts.Plugins.NodePermissionNames(), bounds.exceededBy)
	}
	pairing.Code, pairing.ExpiresAt, err = parts.Fleet.NewPairingCode(s.actor, user, pairing.Permissions)
	if err != nil {
		return Pairing{}, err
	}
	endpoint := pairing.Endpoint
	if strings.Contains(endpoint, "[") {
		endpoint = "'" + endpoint + "'" // to a shell, an IPv6 address is a pattern
	}
	arguments := " pair --endpoint " + endpoint + " --code " + pairing.Code
	pairing.AgentDockCommand = "agentdock nexus" + arguments
	pairing.Command = "agentlink" + arguments
	if pairing.CAPin != "" {
		pairing.Command += " --ca-pin " + pairing.CAPin
	}
	return pairing, nil
}
