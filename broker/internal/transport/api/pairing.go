package api

import (
	"encoding/json"
	"net/http"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/throttle"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

// PairingRequest is the body of POST /v1/pairing-codes, if it has one.
type PairingRequest struct {
	// Trust gives an AgentDock node all the permissions that plugins now offer to nodes.
	Trust bool `json:"trust,omitempty"`
}

// Pairing answers POST /v1/pairing-codes.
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

func (a *API) createPairingCode(r request) (any, error) {
	var wanted PairingRequest
	if err := r.decode(&wanted); err != nil {
		return nil, err
	}
	var permissions []string
	if wanted.Trust {
		permissions = a.Plugins.NodePermissions()
	}
	code, expires, err := a.Fleet.NewPairingCode(r.owner, permissions)
	if err != nil {
		return nil, err
	}
	endpoint := a.PublicURL
	if strings.Contains(endpoint, "[") {
		endpoint = "'" + endpoint + "'" // to a shell, an IPv6 address is a pattern
	}
	arguments := " pair --endpoint " + endpoint + " --code " + code
	command := "agentlink" + arguments
	if a.CAPin != "" {
		command += " --ca-pin " + a.CAPin
	}
	return Pairing{code, a.PublicURL, expires, command, a.CAPin, "agentdock nexus" + arguments, permissions}, nil
}

const (
	failureBurst = 10
	failureEvery = 6 * time.Second
	pairTimeout  = 15 * time.Second
)

var pairLimits = web.BodyLimits{Bytes: 16 << 10, Depth: 16}

// Pair returns the route on which a node spends a pairing code.
//
// Only failures are limited, so nobody can lock the owner out; a code has too
// many bits to be guessed at any rate.
func (a *API) Pair() http.HandlerFunc {
	failures := throttle.New(failureBurst, failureEvery)
	return func(w http.ResponseWriter, r *http.Request) {
		answer, err := a.pair(w, r)
		if err == nil {
			web.JSON(w, http.StatusCreated, answer)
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
