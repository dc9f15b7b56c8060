// Package api serves /v1: management for the owner, and pairing for nodes. It
// also has the client that the nexusd commands use.
package api

import (
	"bytes"
	"encoding/json"
	"net/http"
	"strings"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/core/owner"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/broker/internal/service/doctor"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/internal/fault"
)

// API holds the parts that the routes reach.
type API struct {
	Fleet     *fleet.Fleet
	Access    *authn.Registry
	Calls     *call.Pipeline
	Plugins   *pluginhost.Host
	Owner     *owner.Account
	Approvals *approval.Queue
	Doctor    *doctor.Doctor
	Audit     *audit.Log
	Log       zerolog.Logger
	Limits    web.BodyLimits
	PublicURL string
	CAPin     string
	BrokerID  string
	OpenAPI   func() []byte
}

// request is a management request of the owner.
type request struct {
	*http.Request
	owner *authn.Principal
	body  []byte
	// room is for a large answer.
	room *memory.Reservation
}

// decode refuses unknown fields: a misspelt scope must not yield a token for everything.
func (r request) decode(into any) error {
	if len(bytes.TrimSpace(r.body)) == 0 {
		return nil
	}
	decoder := json.NewDecoder(bytes.NewReader(r.body))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(into); err != nil {
		return fault.New(fault.InvalidArgument,
			"The request's JSON is not what this route takes: %s.", strings.TrimPrefix(err.Error(), "json: "))
	}
	if decoder.More() {
		return fault.New(fault.InvalidArgument, "The request holds more than one JSON value.")
	}
	return nil
}

// Paths are where the routes of Register lie. No plugin may have them.
func Paths() []string {
	return []string{
		"/v1/pairing-codes", "/v1/nodes", "/v1/tokens", "/v1/tools", "/v1/audit", "/v1/plugins", "/v1/owner",
		"/v1/grants", "/v1/approvals",
	}
}

// Register adds the owner's routes. authenticate guards every one of them.
func (a *API) Register(mux *web.Mux, authenticate func(*http.Request) (*authn.Principal, error)) {
	route := func(pattern string, status int, serve func(request) (any, error)) {
		mux.Handle(pattern, func(w http.ResponseWriter, r *http.Request) {
			var bodyRoom memory.Reservation
			req := request{Request: r, room: new(memory.Reservation)}
			defer bodyRoom.Release()
			defer req.room.Release()
			var answer any
			var err error
			if req.owner, err = authenticate(r); err == nil && pattern != installPattern {
				req.body, err = a.Limits.Read(w, r, req.owner.ID, &bodyRoom)
			}
			if err == nil {
				answer, err = serve(req)
			}
			req.body = nil
			bodyRoom.Release()
			if err != nil {
				web.Error(w, r, err)
				return
			}
			web.LongJSON(w, r, status, answer)
		})
	}
	route("POST /v1/pairing-codes", http.StatusCreated, a.createPairingCode)
	route("GET /v1/nodes", http.StatusOK, a.listNodes)
	route("GET /v1/nodes/{node}", http.StatusOK, a.showNode)
	route("PATCH /v1/nodes/{node}", http.StatusOK, a.changeNode)
	route("DELETE /v1/nodes/{node}", http.StatusOK, a.removeNode)
	route("GET /v1/nodes/{node}/tasks", http.StatusOK, a.listTasks)
	route("GET /v1/nodes/{node}/tasks/{task}", http.StatusOK, a.showTask)
	route("DELETE /v1/nodes/{node}/tasks/{task}", http.StatusOK, a.deleteTask)
	route("GET /v1/nodes/{node}/skills", http.StatusOK, a.listSkills)
	route("GET /v1/nodes/{node}/skills/{skill}", http.StatusOK, a.showSkill)
	route("GET /v1/nodes/{node}/skills/{skill}/files", http.StatusOK, a.listSkillFiles)
	route("GET /v1/nodes/{node}/skills/{skill}/files/{path...}", http.StatusOK, a.showSkillFile)
	route("GET /v1/nodes/{node}/mcp", http.StatusOK, a.listServers)
	route("POST /v1/nodes/{node}/mcp", http.StatusCreated, a.addServer)
	route("GET /v1/nodes/{node}/mcp/{server}", http.StatusOK, a.showServer)
	route("DELETE /v1/nodes/{node}/mcp/{server}", http.StatusOK, a.controlServer("remove"))
	route("POST /v1/nodes/{node}/mcp/{server}/enable", http.StatusOK, a.controlServer("enable"))
	route("POST /v1/nodes/{node}/mcp/{server}/disable", http.StatusOK, a.controlServer("disable"))
	route("POST /v1/nodes/{node}/mcp/{server}/refresh", http.StatusOK, a.controlServer("refresh"))
	route("POST /v1/nodes/{node}/mcp/{server}/authorize", http.StatusOK, a.authorizeServer)
	route("GET /v1/nodes/{node}/mcp/{server}/env", http.StatusOK, a.listVariables)
	route("PUT /v1/nodes/{node}/mcp/{server}/env/{key}", http.StatusOK, a.setVariable)
	route("DELETE /v1/nodes/{node}/mcp/{server}/env/{key}", http.StatusOK, a.unsetVariable)
	route("GET /v1/tokens", http.StatusOK, a.listTokens)
	route("POST /v1/tokens", http.StatusCreated, a.createToken)
	route("PATCH /v1/tokens/{token}", http.StatusOK, a.editToken)
	route("DELETE /v1/tokens/{token}", http.StatusOK, a.revokeToken)
	route("GET /v1/grants", http.StatusOK, a.listGrants)
	route("PATCH /v1/grants/{grant}", http.StatusOK, a.editGrant)
	route("DELETE /v1/grants/{grant}", http.StatusOK, a.revokeGrant)
	route("GET /v1/approvals", http.StatusOK, a.listApprovals)
	route("POST /v1/approvals/{call}/allow", http.StatusOK, a.decide(true))
	route("POST /v1/approvals/{call}/deny", http.StatusOK, a.decide(false))
	route("GET /v1/owner", http.StatusOK, a.showOwner)
	route("PUT /v1/owner", http.StatusOK, a.resetOwner)
	route("DELETE /v1/owner/sign-ins/{id}", http.StatusOK, a.endSignIn)
	route("GET /v1/tools", http.StatusOK, a.listTools)
	route("POST /v1/tools/{tool}/call", http.StatusOK, a.callTool)
	route("GET /v1/audit", http.StatusOK, a.listAudit)
	route("POST /v1/doctor", http.StatusOK, a.runDoctor)
	route("GET /v1/openapi.json", http.StatusOK, func(request) (any, error) {
		return json.RawMessage(a.OpenAPI()), nil
	})
	route("GET /v1/plugins", http.StatusOK, a.listPlugins)
	route(installPattern, http.StatusCreated, a.installPlugin)
	route("GET /v1/plugins/{plugin}", http.StatusOK, a.showPlugin)
	route("DELETE /v1/plugins/{plugin}", http.StatusOK, a.removePlugin)
	route("POST /v1/plugins/{plugin}/{action}", http.StatusOK, a.controlPlugin)
	route("GET /v1/plugins/{plugin}/settings", http.StatusOK, a.showSettings)
	route("PATCH /v1/plugins/{plugin}/settings", http.StatusOK, a.changeSettings)
	route("/v1/", 0, func(r request) (any, error) {
		return nil, fault.New(fault.NotFound, "The management API has no route %s %.200s.", r.Method, r.URL.Path)
	})
}
