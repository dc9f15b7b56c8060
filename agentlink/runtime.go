package agentlink

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"net/url"
	"runtime"
	"strings"
	"time"

	"github.com/nexusd/nexusd/agentlink/internal/oauth"
	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const maxRuntimeBody = 64 << 10

type answer = map[string]any

// serveRuntime answers the part of AgentDock's runtime API that applies to agentlink.
func (a *agent) serveRuntime(ctx context.Context, request string, body mcp.Raw) (mcp.Raw, error) {
	result, err := a.routeRuntime(ctx, request, body)
	if err != nil {
		return nil, err
	}
	result["ok"], result["source"] = true, "agentlink"
	return mcp.Encode(result), nil
}

func (a *agent) routeRuntime(ctx context.Context, request string, body mcp.Raw) (answer, error) {
	request, _, _ = strings.Cut(request, "?")
	method, path, _ := strings.Cut(request, " /internal/runtime/")
	area, escaped, hasName := strings.Cut(path, "/")
	switch route := method + " " + area; {
	case area == "tasks" || area == "skills":
		return nil, fault.New(fault.NotFound,
			"This node runs agentlink, which has no tasks or Skills. Only an AgentDock node has them.")
	case route == "GET status" && !hasName:
		return answer{
			"service": "agentlink", "version": a.version, "os": runtime.GOOS, "arch": runtime.GOARCH,
			"time": time.Now().UTC(),
		}, nil
	case route == "GET mcp" && !hasName:
		servers := a.servers.List()
		list := answer{"servers": servers, "count": len(servers), "allow_remote_manage": a.servers.AllowsManage()}
		if problem := a.files.lastProblem(); problem != "" {
			list["config_error"] = problem
		}
		return list, nil
	case route == "GET "+wire.LogsArea:
		name, _ := url.PathUnescape(escaped)
		text, truncated, err := a.servers.Log(name)
		return answer{"name": name, "stderr": text, "truncated": truncated}, err
	case route == "POST mcp" && escaped == "oauth/callback":
		accepted, err := a.servers.FinishSignIn(ctx, oauth.ParseAnswer(body))
		if err != nil {
			return answer{"accepted": accepted, "failure": err.Error()}, nil
		}
		a.tunnel.FlushManifest()
		return answer{"accepted": accepted}, nil
	case route == "GET mcp":
		name, _ := url.PathUnescape(escaped) // no server has the empty name
		server, config, err := a.servers.Inspect(name)
		return answer{
			"server": server, "config": config, "allow_remote_manage": a.servers.AllowsManage(), "can_edit": true,
		}, err
	case route == "POST mcp" && !hasName:
		change, err := parseServerRequest(body)
		if err != nil {
			return nil, err
		}
		result, err := a.manageServer(ctx, change)
		if err == nil {
			a.tunnel.FlushManifest()
			result["action"], result["name"] = change.Action, change.Name
		}
		return result, err
	}
	return nil, fault.New(fault.NotFound,
		"Under /internal/runtime, agentlink answers only GET /status, GET /mcp, GET /mcp/NAME, GET /logs/NAME "+
			"and POST /mcp.")
}

// serverRequest is the body of POST /internal/runtime/mcp.
type serverRequest struct {
	mcpconfig.Dynamic
	Action     string  `json:"action"`
	Key        string  `json:"key"`
	Value      *string `json:"value"`
	CallbackID string  `json:"callback_id"`

	Change mcpconfig.Change `json:"change"`
}

func parseServerRequest(body mcp.Raw) (request serverRequest, err error) {
	if len(body) > maxRuntimeBody {
		return request, fault.New(fault.InvalidArgument, "A runtime request has at most %d KiB.", maxRuntimeBody>>10)
	}
	decoder := json.NewDecoder(bytes.NewReader(body))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&request); err != nil {
		return request, fault.New(fault.InvalidArgument,
			"The request's JSON is not what this route takes: %.200s.", strings.TrimPrefix(err.Error(), "json: "))
	}
	return request, nil
}

func (a *agent) manageServer(ctx context.Context, request serverRequest) (answer, error) {
	switch name := request.Name; request.Action {
	case "add":
		server, err := a.servers.Add(ctx, request.Dynamic)
		return answer{"server": server}, err
	case "edit":
		server, err := a.servers.Edit(ctx, name, request.Change)
		return answer{"server": server}, err
	case "enable", "disable":
		server, err := a.servers.SetEnabled(ctx, name, request.Action == "enable")
		return answer{"server": server}, err
	case "refresh":
		server, tools, err := a.servers.Refresh(ctx, name)
		return answer{"server": server, "tools": mcp.Array(tools), "tool_count": len(tools)}, err
	case "remove":
		return answer{"removed": true}, a.servers.Remove(name)
	case "env_list":
		items, err := a.servers.Variables(name)
		return answer{"items": items, "count": len(items)}, err
	case "env_set":
		if request.Value == nil {
			return nil, fault.New(fault.InvalidArgument, `env_set needs a "value".`)
		}
		err := a.servers.SetVariable(ctx, name, request.Key, *request.Value)
		return answer{"key": request.Key, "configured": true}, err
	case "env_unset":
		removed, err := a.servers.UnsetVariable(ctx, name, request.Key)
		return answer{"key": request.Key, "removed": removed}, err
	case "authorize":
		return a.authorize(ctx, request)
	case "auth_clear":
		server, err := a.servers.SignOut(ctx, name)
		return answer{"server": server}, err
	}
	return nil, fault.New(fault.InvalidArgument,
		"The action %.40q is unknown. "+
			"agentlink takes add, edit, enable, disable, refresh, remove, env_list, env_set, env_unset, authorize "+
			"and auth_clear.",
		request.Action)
}

// viaBroker is the one way back for the browser, under the name that AgentDock gives it.
const viaBroker = "nexus"

func (a *agent) authorize(ctx context.Context, request serverRequest) (answer, error) {
	publicURL := a.tunnel.PublicURL()
	switch {
	case publicURL == "":
		return nil, fault.New(fault.VersionMismatch, "This broker cannot pass a sign-in to agentlink. Upgrade it.")
	case cmp.Or(request.CallbackID, viaBroker) != viaBroker:
		return nil, fault.New(fault.InvalidArgument, "A sign-in on agentlink always returns through the broker.")
	}
	address, expires, err := a.servers.Authorize(ctx, request.Name, publicURL, a.nodeID)
	return answer{
		"authorization_url": address, "callback_id": viaBroker, "expires_at": expires.Truncate(time.Second),
	}, err
}
