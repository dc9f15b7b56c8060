package api

import (
	"cmp"
	"errors"
	"net/http"
	"strings"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

// Variable is the body of PUT /v1/nodes/{node}/mcp/{server}/env/{key}.
type Variable struct {
	Value *string `json:"value"`
}

// Authorization is the body of POST /v1/nodes/{node}/mcp/{server}/authorize.
type Authorization struct {
	CallbackID string `json:"callback_id,omitempty"`
}

const listVariablesAction = "env_list"

func (a *API) listServers(r request) (any, error) { return a.readNode(r, []string{"mcp"}) }

func (a *API) showServer(r request) (any, error) {
	return a.readNode(r, []string{"mcp", r.PathValue("server")})
}

// addServer leaves it to the node to judge the definition, which only it can run.
func (a *API) addServer(r request) (any, error) {
	var server mcpconfig.Dynamic
	if err := r.decode(&server); err != nil {
		return nil, err
	}
	server.Transport = cmp.Or(server.Transport, mcpconfig.TransportOf(server.URL))
	server.Enabled = cmp.Or(server.Enabled, new(true))
	return a.manageServer(r, "add", server.Name, mcp.AsObject(mcp.Encode(server)))
}

func (a *API) controlServer(action string) func(request) (any, error) {
	return func(r request) (any, error) { return a.manageServer(r, action, r.PathValue("server"), nil) }
}

func (a *API) authorizeServer(r request) (any, error) {
	var choice Authorization
	if err := r.decode(&choice); err != nil {
		return nil, err
	}
	return a.manageServer(r, "authorize", r.PathValue("server"), mcp.AsObject(mcp.Encode(choice)))
}

func (a *API) listVariables(r request) (any, error) {
	return a.manageServer(r, listVariablesAction, r.PathValue("server"), nil)
}

func (a *API) setVariable(r request) (any, error) {
	var variable Variable
	// The decoder's own words could quote the value.
	if r.decode(&variable) != nil || variable.Value == nil {
		return nil, fault.New(fault.InvalidArgument, `The request's JSON must be {"value": "..."}.`)
	}
	answer, err := a.changeVariable(r, "env_set", mcp.Object{{Name: "value", Value: mcp.Quote(*variable.Value)}})
	return answer, withoutValue(err, *variable.Value)
}

// withoutValue ends a node's refusal where it starts to quote the value, whose rest it may have escaped or cut.
func withoutValue(err error, value string) error {
	const telling = 6 // bytes; fewer occur in any sentence
	refusal, coded := errors.AsType[*fault.Error](err)
	value = strings.TrimSpace(value)
	if !coded || len(value) < telling {
		return err
	}
	if before, _, quoted := strings.Cut(refusal.Message, value[:telling]); quoted {
		return fault.New(refusal.Code, "%s... (the rest would show the value)", before)
	}
	return err
}

func (a *API) unsetVariable(r request) (any, error) { return a.changeVariable(r, "env_unset", nil) }

func (a *API) changeVariable(r request, action string, fields mcp.Object) (any, error) {
	if err := mcpconfig.CheckVariable(r.PathValue("key")); err != nil {
		return nil, fault.New(fault.InvalidArgument, "Nothing was sent: %v.", err)
	}
	fields.Set("key", mcp.Quote(r.PathValue("key")))
	return a.manageServer(r, action, r.PathValue("server"), fields)
}

// manageServer audits only names: a URL or a command may hold a key.
func (a *API) manageServer(r request, action, name string, fields mcp.Object) (any, error) {
	if err := CheckSegment(name); err != nil {
		return nil, err
	}
	fields.Set("action", mcp.Quote(action))
	fields.Set("name", mcp.Quote(name))
	ask := call.RuntimeRequest{Method: http.MethodPost, Target: runtimeRoot + "/mcp", Body: fields.JSON()}
	if action != listVariablesAction {
		ask.Change, ask.Subject = "node.mcp."+action, strings.TrimSpace(name+" "+fields.Text("key"))
	}
	return a.askNode(r, ask)
}
