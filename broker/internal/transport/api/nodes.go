package api

import (
	"encoding/json"
	"net/http"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/core/link/agentdock"
	"github.com/nexusd/nexusd/broker/internal/platform/throttle"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/service/doctor"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/openapi"
	"github.com/nexusd/nexusd/internal/wire"
)

// PairingRequest asks for a pairing code.
type PairingRequest struct {
	// Trust gives an AgentDock node all the permissions that plugins now offer to nodes.
	Trust bool `json:"trust,omitempty"`
	// User is whose node it will be, if not the caller's.
	User string `json:"user,omitempty"`
}

// NodeList answers ListNodes.
type NodeList struct {
	Nodes []fleet.Info `json:"nodes"`
}

// The routes that manage nodes.
var (
	CreatePairingCode = Route[PairingRequest, admin.Pairing]{
		Pattern: "POST /v1/pairing-codes", ID: "createPairingCode", Summary: "Make a code that pairs one node",
		Status: http.StatusCreated,
		serve: func(r *request, body PairingRequest) (admin.Pairing, error) {
			return r.admin.CreatePairing(body.User, body.Trust)
		},
	}
	ListNodes = Route[None, NodeList]{
		Pattern: "GET /v1/nodes", ID: "listNodes", Summary: "List the nodes",
		serve: func(r *request, _ None) (NodeList, error) {
			nodes := r.admin.Nodes()
			list := NodeList{Nodes: make([]fleet.Info, len(nodes))}
			for i, node := range nodes {
				list.Nodes[i] = node.Info()
			}
			return list, nil
		},
	}
	GetNode = Route[None, fleet.Info]{
		Pattern: "GET /v1/nodes/{node}", ID: "getNode", Summary: "Show a node, by id or name",
		serve: func(r *request, _ None) (fleet.Info, error) { return r.admin.Node(r.PathValue("node")) },
	}
	ChangeNode = Route[fleet.Change, fleet.Info]{
		Pattern: "PATCH /v1/nodes/{node}", ID: "changeNode",
		Summary: "Change a node's name, state, tags, permissions or sharing",
		serve: func(r *request, change fleet.Change) (fleet.Info, error) {
			return r.admin.ChangeNode(r.PathValue("node"), change)
		},
	}
	RemoveNode = Route[None, fleet.Info]{
		Pattern: "DELETE /v1/nodes/{node}", ID: "removeNode", Summary: "Close a node's link and forget it",
		serve: func(r *request, _ None) (fleet.Info, error) { return r.admin.RemoveNode(r.PathValue("node")) },
	}
)

// The routes that nodes use. They take other credentials than the owner's, so Register leaves them out.
var (
	PairNode = Route[wire.PairRequest, wire.PairResponse]{
		Pattern: "POST " + wire.PairPath, ID: "pairNode", Summary: "Spend a pairing code on a device token",
		Required: []string{"code", "device_id", "name"}, Status: http.StatusCreated, Auth: openapi.InRequest,
	}
	GetLinkStatus = Route[None, wire.NodeStatus]{
		Pattern: "GET " + wire.StatusPath, ID: "getLinkStatus", Summary: "What the broker knows of the calling node",
		Auth: openapi.Device,
	}
	LinkAgentlink = Route[None, None]{
		Pattern: "GET " + wire.LinkPath, ID: "linkAgentlink", Summary: "agentlink's WebSocket",
		Status: http.StatusSwitchingProtocols, Auth: openapi.Device,
	}
	LinkAgentDock = Route[None, None]{
		Pattern: "GET " + agentdock.ConnectPath, ID: "linkAgentDock", Summary: "AgentDock's WebSocket",
		Status: http.StatusSwitchingProtocols, Auth: openapi.Device,
	}
	ProbeLink = Route[None, None]{
		Pattern: doctor.LinkProbePattern, ID: "probeLink",
		Summary: "The WebSocket that the doctor opens to its own broker",
		Status:  http.StatusSwitchingProtocols, Auth: openapi.InRequest,
	}
)

const (
	failureBurst = 10
	failureEvery = 6 * time.Second
	pairTimeout  = 15 * time.Second
)

var pairLimits = web.BodyLimits{Bytes: 16 << 10, Depth: 16}

// Pair returns the handler of PairNode.
//
// Only failures are limited, so nobody can lock the owner out; a code has too many bits to be guessed at any rate.
func (a *API) Pair(throttles *throttle.Set) http.HandlerFunc {
	failures := throttles.Get("pairing", failureBurst, failureEvery)
	return func(w http.ResponseWriter, r *http.Request) {
		answer, err := a.pair(w, r)
		if err == nil {
			web.JSON(w, PairNode.Status, answer)
			return
		}
		if source := throttle.Source(r); failures.Allow(source) {
			a.Log.Warn().Str("from", source).Str("code", string(fault.CodeOf(err))).Msg("pairing refused")
		} else {
			err = fault.New(fault.RateLimited,
				`Too many pairings from this address have failed. A new code from "nexusd pair" still works.`)
		}
		web.Error(w, r, err)
	}
}

func (a *API) pair(w http.ResponseWriter, r *http.Request) (wire.PairResponse, error) {
	_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(pairTimeout)) // Read reports a dead connection
	body, err := pairLimits.Read(w, r, "", nil)
	if err != nil {
		return wire.PairResponse{}, err
	}
	var request wire.PairRequest
	if json.Unmarshal(body, &request) != nil {
		return wire.PairResponse{}, fault.New(fault.InvalidArgument,
			`The body must be a JSON object with the strings "code", "device_id" and "name".`)
	}
	node, token, err := a.Fleet.Pair(request)
	if err != nil {
		return wire.PairResponse{}, err
	}
	summary := node.Summary()
	a.Log.Info().Str("node", summary.Name).Msg("node paired")
	return wire.PairResponse{Node: summary, DeviceToken: token, BrokerID: a.BrokerID}, nil
}
