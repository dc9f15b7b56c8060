package admin

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/fault"
)

// Nodes lists the paired nodes. The caller must not change them except through the session.
func (s *Session) Nodes() []*fleet.Node { return s.parts.Fleet.Nodes() }

// FindNode returns a node, by id or name. Like those of Nodes, it is for reading.
func (s *Session) FindNode(idOrName string) (*fleet.Node, error) { return s.parts.Fleet.Find(idOrName) }

// Node describes a node, by id or name.
func (s *Session) Node(idOrName string) (fleet.Info, error) {
	return s.withNode(idOrName, func(*fleet.Node) error { return nil })
}

// ChangeNode changes a node's name, state, tags or permissions.
func (s *Session) ChangeNode(idOrName string, change fleet.Change) (fleet.Info, error) {
	offered := s.parts.Plugins.NodePermissionNames()
	if change.AllowAll {
		change.Allow = append(change.Allow, offered...)
	}
	return s.withNode(idOrName, func(node *fleet.Node) error {
		if err := checkPermissions(change.Allow, offered, nil); err != nil {
			return err
		}
		// What a removed plugin offered can still be taken back.
		if err := checkPermissions(change.Disallow, offered, node.Record().Permissions); err != nil {
			return err
		}
		return node.Apply(s.actor, change)
	})
}

func checkPermissions(names, offered, held []string) error {
	for _, name := range names {
		if !slices.Contains(offered, name) && !slices.Contains(held, name) {
			return fault.New(fault.InvalidArgument, "No plugin offers nodes the permission %.100q. They offer: %s.",
				name, cmp.Or(strings.Join(offered, ", "), "none"))
		}
	}
	return nil
}

// RemoveNode closes a node's link and forgets it.
func (s *Session) RemoveNode(idOrName string) (fleet.Info, error) {
	return s.withNode(idOrName, func(node *fleet.Node) error { return node.Remove(s.actor) })
}

// withNode runs do on a node, and describes the node as it is afterwards.
func (s *Session) withNode(idOrName string, do func(*fleet.Node) error) (fleet.Info, error) {
	node, err := s.parts.Fleet.Find(idOrName)
	if err != nil {
		return fleet.Info{}, err
	}
	if err := do(node); err != nil {
		return fleet.Info{}, err
	}
	return node.Info(), nil
}

// Pairing is a code that pairs one node, with the commands that spend it.
type Pairing struct {
	Code      string    `json:"code"`
	Endpoint  string    `json:"endpoint"`
	ExpiresAt time.Time `json:"expires_at"`
	Command   string    `json:"command"`
	CAPin     string    `json:"ca_pin,omitempty"`
	// AgentDockCommand is Command for AgentDock, which gets the Permissions.
	AgentDockCommand string   `json:"agentdock_command"`
	Permissions      []string `json:"permissions,omitempty"`
}

// CreatePairing makes a pairing code. With trust, an AgentDock gets every permission that plugins now offer to nodes.
func (s *Session) CreatePairing(trust bool) (pairing Pairing, err error) {
	pairing = Pairing{Endpoint: s.parts.PublicURL, CAPin: s.parts.CAPin}
	if trust {
		pairing.Permissions = s.parts.Plugins.NodePermissionNames()
	}
	pairing.Code, pairing.ExpiresAt, err = s.parts.Fleet.NewPairingCode(s.actor, pairing.Permissions)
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
