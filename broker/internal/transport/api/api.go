// Package api serves /v1. It translates requests into operations of package admin, and holds no rules.
//
// Each route is declared once, as a Route. The mux, the OpenAPI description and the commands' calls all come from that
// declaration.
package api

import (
	"bytes"
	"encoding/json"
	"net/http"
	"slices"
	"strings"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/transport/openapi"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/hostcore"
)

// API holds what the routes reach.
type API struct {
	Admin *admin.Service
	Calls *call.Pipeline
	// Fleet and BrokerID are for pairing, which has no principal yet.
	Fleet    *fleet.Fleet
	BrokerID string
	Log      zerolog.Logger
	Limits   web.BodyLimits
	OpenAPI  func() []byte
}

// ownRoutes lists the broker's own routes under /v1.
var ownRoutes = Routes{
	"nodes": {CreatePairingCode, ListNodes, GetNode, ChangeNode, RemoveNode},
	"runtime": {
		ListTasks, GetTask, DeleteTask, ListSkills, GetSkill, ListSkillFiles, GetSkillFile,
		ListServers, AddServer, GetServer, RemoveServer, EnableServer, DisableServer, RefreshServer, AuthorizeServer,
		ListVariables, SetVariable, UnsetVariable,
	},
	"access": {
		ListTokens, CreateToken, EditToken, RevokeToken, ListGrants, EditGrant, RevokeGrant,
		ListApprovals, AllowCall, DenyCall, GetOwner, ResetOwner, EndSignIn,
	},
	"tools":   {ListTools, CallTool},
	"plugins": {ListPlugins, InstallPlugin, GetPlugin, RemovePlugin, ControlPlugin, GetSettings, ChangeSettings},
	"broker":  {ListAudit, RunDoctor, GetOpenAPI},
	"link":    {PairNode, GetLinkStatus, LinkAgentlink, LinkAgentDock, ProbeLink},
}

// Describe returns the OpenAPI description of the broker's own routes and those of plugins.
func Describe(plugins Routes) []byte {
	var operations []openapi.Operation
	for _, e := range slices.Concat(endpoints(ownRoutes), endpoints(plugins)) {
		operations = append(operations, e.Operation)
	}
	return openapi.Document(operations)
}

// Paths returns the prefixes at which the broker has routes under /v1. No plugin may have them.
func Paths() (paths []string) {
	for _, e := range endpoints(ownRoutes) {
		_, path, _ := strings.Cut(e.Pattern, " ")
		paths = append(paths, hostcore.RoutePrefix(path))
	}
	return paths
}

// Register adds the management routes. authenticate guards every one of them.
func (a *API) Register(mux *web.Mux, authenticate func(*http.Request) (*authn.Principal, error)) {
	unknown := Route[None, None]{Pattern: "/v1/", serve: func(r *request, _ None) (None, error) {
		return None{}, fault.New(fault.NotFound, "The management API has no route %s %.200s.", r.Method, r.URL.Path)
	}}
	for _, e := range append(endpoints(ownRoutes), unknown.endpoint("")) {
		if e.serve == nil {
			continue
		}
		mux.Handle(e.Pattern, func(w http.ResponseWriter, r *http.Request) {
			req := &request{Request: r, api: a, w: w}
			defer req.answerMemory.Release()
			answer, err := req.run(authenticate, e)
			if err != nil {
				web.Error(w, r, err)
				return
			}
			web.LongJSON(w, r, e.Status, answer)
		})
	}
}

// request is one management request.
type request struct {
	*http.Request
	api   *API
	w     http.ResponseWriter
	actor *authn.Principal
	admin *admin.Session
	body  []byte

	bodyMemory, answerMemory memory.Reservation
}

// run frees the body before the answer is written, since a client may be slow to read that.
func (r *request) run(authenticate func(*http.Request) (*authn.Principal, error), e endpoint) (answer any, err error) {
	defer func() {
		r.body = nil
		r.bodyMemory.Release()
	}()
	if r.actor, err = authenticate(r.Request); err != nil {
		return nil, err
	}
	if r.admin, err = r.api.Admin.As(r.actor); err != nil {
		return nil, err
	}
	return e.serve(r)
}

// decode refuses unknown fields: a misspelt scope must not yield a token for everything.
func (r *request) decode(into any) error {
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

func (r *request) query(name string) string { return r.URL.Query().Get(name) }

func (r *request) runtime() admin.Runtime { return r.admin.Runtime(r.PathValue("node")) }
