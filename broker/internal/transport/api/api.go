// Package api serves /v1. It translates requests into operations of package admin, and holds no rules.
//
// Each route is declared once, as a Route. The mux, the OpenAPI description and the commands' calls all come from that
// declaration.
package api

import (
	"bytes"
	"cmp"
	"encoding/json"
	"io"
	"net/http"
	"net/url"
	"reflect"
	"strings"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/broker/internal/routing/transfer"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/openapi"
)

// API holds what the routes reach.
type API struct {
	Admin *admin.Service
	Calls *call.Pipeline
	// Fleet and BrokerID are for pairing, which has no principal yet.
	Fleet     *fleet.Fleet
	BrokerID  string
	Log       zerolog.Logger
	Limits    web.BodyLimits
	OpenAPI   func() []byte
	Transfers *transfer.Service
	// KeepAlive is the time between signs of life during a long call or command.
	KeepAlive time.Duration
}

// ownRoutes lists the broker's own routes under /v1.
var ownRoutes = Routes{
	"nodes": {CreatePairingCode, ListNodes, GetNode, ChangeNode, RemoveNode, DiscardLink},
	"runtime": {
		ListTasks, GetTask, DeleteTask, ListSkills, GetSkill, ListSkillFiles, GetSkillFile,
		ListServers, AddServer, GetServer, RemoveServer, EnableServer, DisableServer, RefreshServer, AuthorizeServer,
		DeauthorizeServer, EditServer, GetServerLog,
		ListVariables, SetVariable, UnsetVariable,
	},
	"access": {
		ListTokens, CreateToken, EditToken, RevokeToken, ListGrants, EditGrant, RevokeGrant,
		ListApprovals, AllowCall, DenyCall, AllowTool, ListAllowances, RevokeAllowance,
		GetOwner, ResetOwner, EndSignIn,
	},
	"users": {GetMe, WhoAmI, LogOut, ListCommands, ListUsers, InviteUser, GetUser, EditUser, RemoveUser},
	"tools": {ListTools, CallTool, ListCatalog, EditTool, ListToolChanges, AcceptTool, PreviewTools},
	"jobs":  {ListJobs, CancelJob},
	"plugins": {
		ListPlugins, InstallPlugin, InspectPlugin, GetPlugin, GetPluginLog, RemovePlugin, ControlPlugin, GetSettings,
		ChangeSettings, RunCommand,
	},
	"broker": {ListAudit, RunDoctor, ListMembers, GetOpenAPI},
	"link":   {PairNode, GetLinkStatus, LinkAgentlink, LinkAgentDock, ProbeLink},
	"guards": {ListGuards, OrderGuards, EditGuard},
}

// Describe returns the OpenAPI description of the broker's own routes and those of plugins.
func Describe(plugins []openapi.Part) []byte {
	var operations []openapi.Operation
	for _, e := range endpoints(ownRoutes) {
		operations = append(operations, e.Operation)
	}
	return openapi.Document(operations, plugins)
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
			switch {
			case err != nil:
				web.Error(w, r, err)
			case req.begun:
				_ = web.Write(w, r, mcp.Encode(answer)) // the client has left
			case e.Status != http.StatusSwitchingProtocols:
				web.LongJSON(w, r, e.Status, answer)
			}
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
	// begun is set once keepingAlive has sent the status.
	begun bool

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

// Route declares one route, which takes a Body and gives an Answer. Each is JSON, unless it is None or an io.Reader.
type Route[Body, Answer any] struct {
	// Pattern is the method and the path, as http.ServeMux takes them.
	Pattern string
	// ID is what a generated client calls the route.
	ID, Summary string
	// Params describes the query, and those parts of the path that need it.
	Params []Param
	// Required names the members that the body must have.
	Required []string
	// Status is that of a success; the default is 200.
	Status int
	// Auth defaults to the owner's credentials.
	Auth openapi.Auth
	// Shape is a value whose type describes an Answer that passes through undecoded.
	Shape any

	// serve is nil for a route that another package serves.
	serve func(*request, Body) (Answer, error)
	// decode replaces request.decode.
	decode func(*request, *Body) error
	// query is set by WithQuery.
	query url.Values
}

// None is the Body or the Answer of a route that has none.
type None struct{}

// Param describes a parameter.
type Param = openapi.Param

// AnyRoute is a Route, whatever its types.
type AnyRoute interface{ endpoint(tag string) endpoint }

// Routes groups routes by their OpenAPI tag.
type Routes = map[string][]AnyRoute

// endpoint is a Route without its type parameters.
type endpoint struct {
	openapi.Operation
	serve func(*request) (answer any, err error) // or nil
}

func endpoints(groups Routes) (all []endpoint) {
	for tag, routes := range groups {
		for _, route := range routes {
			all = append(all, route.endpoint(tag))
		}
	}
	return all
}

func (route Route[Body, Answer]) endpoint(tag string) endpoint {
	e := endpoint{Operation: openapi.Operation{
		Pattern: route.Pattern, ID: route.ID, Summary: route.Summary, Tag: tag, Params: route.Params,
		Required: route.Required, Status: cmp.Or(route.Status, http.StatusOK), Auth: route.Auth,
		Body: describedType[Body](), Answer: cmp.Or(reflect.TypeOf(route.Shape), describedType[Answer]()),
	}}
	if route.serve != nil {
		e.serve = func(r *request) (any, error) {
			var body Body
			if err := route.read(r, &body); err != nil {
				return nil, err
			}
			return route.serve(r, body)
		}
	}
	return e
}

type anyObject = map[string]json.RawMessage

// describedType is nil for None. Undecoded JSON is described as an object.
func describedType[T any]() reflect.Type {
	switch any(new(T)).(type) {
	case *None:
		return nil
	case *mcp.Raw:
		return reflect.TypeFor[anyObject]()
	}
	return reflect.TypeFor[T]()
}

func (route Route[Body, Answer]) read(r *request, body *Body) (err error) {
	if stream, ok := any(body).(*io.Reader); ok {
		*stream = r.Body
		return nil
	}
	r.body, err = r.api.Limits.Read(r.w, r.Request, r.actor.Share(), &r.bodyMemory)
	if _, ignored := any(body).(*None); ignored || err != nil {
		return err
	}
	if route.decode != nil {
		return route.decode(r, body)
	}
	return r.decode(body)
}
